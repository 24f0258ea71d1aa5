"""The figures of `speed.py` as geometric means, Markdown tables and an SVG chart."""

import math
import statistics
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from cases import BYTE_KINDS, FLOAT_KINDS, OUTSIDE_THE_MEANS
from contenders import LITERT, OURS, PEERS

Row = dict[str, Any]
FASTEST = "the fastest peer"
_GROUPS = {"int8 and uint8": BYTE_KINDS, "float": FLOAT_KINDS, "hybrid and int16x8": ("hybrid", "int16x8")}
_COLOURS = {LITERT: "#2b6cb0", FASTEST: "#dd8a1f"}


def speedups(row: Row) -> dict[str, float]:
    """A peer's time over ours, for each that counts."""
    ratios = {name: spread["median"] for name, spread in row["speedup"].items()}
    return ratios | {FASTEST: min(ratios.values())} if ratios else {}


def means(rows: Sequence[Row]) -> list[Row]:
    results, rows = [], [row for row in rows if row["model"] not in OUTSIDE_THE_MEANS]
    for threads in dict.fromkeys(row["threads"] for row in rows):
        for group, kinds in _GROUPS.items():
            members = [speedups(row) for row in rows if row["threads"] == threads and row["kind"] in kinds]
            for against in (LITERT, FASTEST):
                if ratios := [member[against] for member in members if against in member]:
                    figures = {"models": len(ratios), "mean": statistics.geometric_mean(ratios), "least": min(ratios)}
                    results.append({"threads": threads, "group": group, "against": against} | figures)
    return results


def table(header: Sequence[str], rows: Iterable[Sequence[object]], texts: int = 1) -> str:
    """The columns after the first `texts` hold numbers."""
    rule = ["---"] * texts + ["--:"] * (len(header) - texts)
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in (header, rule, *rows))


def markdown(results: Row) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    rates = ", ".join(f"{rate / 1e9:.0f} G in {name}" for name, rate in results["peak"].items())
    parts = [
        f"{results['cpu']}, {results['cores']} cores, {results['instruction_set']}. {versions}.",
        f"One core's peak of multiply-adds a second: {rates}.",
        table(
            ["models", "against", "threads", "count", "geometric mean", "least"],
            (
                (m["group"], m["against"], m["threads"], m["models"], _times(m["mean"]), _times(m["least"]))
                for m in results["means"]
            ),
            texts=2,
        ),
    ]
    for threads in dict.fromkeys(row["threads"] for row in results["rows"]):
        rows = _in_order(results, threads)
        times = [f"{name} ms" for name in (OURS, *PEERS)]
        header = ["model", "kind", *times, f"against {LITERT}", f"against {FASTEST}", "share of peak"]
        parts += [f"### {threads} thread{'s' * (threads > 1)}", table(header, map(_cells, rows), texts=2)]
        notes = [f"- {row['model']}: {name} {why}." for row in rows for name, why in row["left_out"].items()]
        parts += ["\n".join(notes)] if notes else []
    return "\n\n".join(parts)


def _in_order(results: Row, threads: int) -> list[Row]:
    """By group, and within it from the least work to the most."""
    rows = sorted((row for row in results["rows"] if row["threads"] == threads), key=lambda row: row["multiply_adds"])
    return [row for kinds in _GROUPS.values() for row in rows if row["kind"] in kinds]


def _cells(row: Row) -> list[str]:
    spreads, ratios = row["seconds"], speedups(row)
    times = [_milliseconds(spreads[name]["median"]) if name in spreads else "-" for name in (OURS, *PEERS)]
    against = [_times(ratios[name]) if name in ratios else "-" for name in (LITERT, FASTEST)]
    return [row["model"], row["kind"], *times, *against, f"{row['share_of_peak']:.0%}" if OURS in spreads else "-"]


def _times(ratio: float) -> str:
    return f"{ratio:.2f}×"


def _milliseconds(seconds: float) -> str:
    """To three digits."""
    return f"{seconds * 1e3:.{max(0, -1 - math.floor(math.log10(seconds)))}f}"


def chart(results: Row, threads: int) -> str:
    """Bars from 1× on a logarithmic axis, so that twice as fast and half as fast look equally large."""
    rows = _in_order(results, threads)
    doublings = [math.log2(ratio) for row in rows for ratio in speedups(row).values()]
    first, last = math.floor(min([-1, *doublings])), math.ceil(max([1, *doublings]))
    left, width, top, pitch, bar = 220, 480, 64, 28, 10
    bottom = top + pitch * len(rows)

    def x_of(ratio: float) -> float:
        return round(left + width * (math.log2(ratio) - first) / (last - first), 1)

    def text(x: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{x:g}" y="{y}" {style}>{escape(words)}</text>'

    def box(x: float, y: float, length: float, peer: str) -> str:
        return f'<rect x="{x:g}" y="{y}" width="{length:.1f}" height="{bar}" fill="{_COLOURS[peer]}"/>'

    title = f"How many times as fast nnkiln is: {threads} thread{'s' * (threads > 1)}, {results['cpu']}"
    parts = [f"<title>{escape(title)}</title>", '<rect width="100%" height="100%" fill="#fff"/>']
    parts.append(text(12, 22, title, 'font-size="14" font-weight="bold"'))
    for number, peer in enumerate(_COLOURS):
        parts += [box(left + 160 * number, 38, bar, peer), text(left + 160 * number + 16, 47, f"against {peer}")]
    for ratio in (2.0**power for power in range(first, last + 1)):
        parts.append(f'<path d="M{x_of(ratio)} {top - 4}V{bottom}" stroke="{"#222" if ratio == 1 else "#ddd"}"/>')
        parts.append(text(x_of(ratio), bottom + 16, f"{ratio:g}×", 'text-anchor="middle"'))
    for y, row in zip(range(top, bottom, pitch), rows, strict=True):
        parts.append(text(left - 12, y + 15, row["model"], 'text-anchor="end"'))
        for at, peer in zip((y, y + bar + 1), _COLOURS, strict=True):
            if ratio := speedups(row).get(peer):
                start, end = sorted((x_of(1), x_of(ratio)))
                parts += [box(start, at, end - start, peer), text(end + 4, at + 9, _times(ratio), 'font-size="10"')]
    size = f'viewBox="0 0 {left + width + 60} {bottom + 28}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">'
    return "\n".join([opening, *parts, "</svg>\n"])
