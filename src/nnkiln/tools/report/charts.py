"""The page's pictures. Each mark has a tip, and links to its row of the table."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from nnkiln.runtime.profile import Profile, Row, allocations_of
from nnkiln.tools.report.groups import kind_of, stretches_of
from nnkiln.tools.report.markup import Content, Markup, joined, tag
from nnkiln.tools.report.plot import Axis, Plot, counting
from nnkiln.tools.report.units import amount, duration

_COLOURS = 7  # in the style sheet, and one more for the rest
_MOST_LISTED, _SLOWEST, _MOST_REPEATS = 24, 10, 4


@dataclass(frozen=True)
class Roofs:
    """The machine's limits, by name: multiply-adds a second, and bytes a second."""

    arithmetic: Mapping[str, float]
    bandwidth: Mapping[str, float]


@dataclass(frozen=True)
class _Layer:
    """Neighbouring kernels that work for the same operators."""

    number: int  # of its first row
    row: Row
    seconds: float
    repeats: int = 1  # of it, whose seconds are summed


class Charts:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._kinds: defaultdict[str, float] = defaultdict(float)
        for row in profile:
            self._kinds[kind_of(row)] += row.seconds
        ranked = sorted({kind_of(row) for row in profile if row.operators}, key=lambda kind: (-self._kinds[kind], kind))
        self._styles = {kind: f"c{rank}" for rank, kind in enumerate(ranked[:_COLOURS])}

    def style(self, row: Row) -> str:
        return self._styles.get(kind_of(row), "rest")

    def by_kind(self) -> Markup:
        """One bar for the whole run, which is also the key to the colours."""
        parts = [(kind, self._kinds[kind] / self._profile.seconds, style) for kind, style in self._styles.items()]
        parts.append(("all else", max(1 - sum(share for _, share, _ in parts), 0), "rest"))
        bar = (tag("i", class_=style, style=f"width:{share:.3%}", title=kind) for kind, share, style in parts)
        key = (tag("li", tag("i", class_=style), kind, tag("b", f"{share:.1%}")) for kind, share, style in parts)
        return joined([tag("div", bar, class_="whole"), tag("ul", key, class_="key")])

    def layers(self) -> Content:
        """A few layers are listed. Many become columns, and the slowest are listed."""
        layers = []
        for _, group in groupby(enumerate(self._profile), lambda entry: entry[1].op or entry[1].kernel):
            numbers, rows = zip(*group, strict=True)
            layers.append(_Layer(numbers[0], rows[0], sum(row.seconds for row in rows)))
        if len(layers) <= _MOST_LISTED:
            return self._listed(layers)
        layers.pop()  # the time outside kernels has no place in their order
        tallest = max(layer.seconds for layer in layers) or 1e-9
        across = counting("layer, in the order of execution", len(layers))
        plot = Plot(across, Axis("time", 0, 1.05 * tallest, duration), 280)
        columns = (
            _mark(
                plot.box(at - 0.5, at + 0.5, 0, layer.seconds, self.style(layer.row)),
                layer.number,
                f"{_name(layer.row)}, {layer.row.shapes}: {duration(layer.seconds)}",
            )
            for at, layer in enumerate(layers)
        )
        stretches = stretches_of(self._profile)
        summed = [
            _Layer(step.numbers[0], step.total, step.total.seconds, len(stretch.layers))
            for stretch in stretches
            for step in stretch.steps
        ]
        slowest = sorted(summed, key=lambda layer: -layer.seconds)[:_SLOWEST]
        title = f"The slowest {len(slowest)} of {len(summed):,}" + ", with repeats summed" * (len(summed) < len(layers))
        repeats = [
            f"Kernels {each.layers[0].numbers[0]:,} to {each.layers[-1].numbers[-1]:,} are one block "
            f"{len(each.layers)} times, and take {sum(layer.total.share for layer in each.layers):.1%}. "
            for each in sorted(stretches, key=lambda each: -sum(layer.total.seconds for layer in each.layers))
            if len(each.layers) > 1
        ]
        told = [tag("p", repeats[:_MOST_REPEATS])] if repeats else []
        return [plot.draw("Time per layer", columns), told, tag("h3", title), self._listed(slowest)]

    def _listed(self, layers: Sequence[_Layer]) -> Markup:
        longest = max(layer.seconds for layer in layers) or 1e-9
        lines = (
            tag(
                "a",
                tag("span", f"{layer.repeats} × " * (layer.repeats > 1), _name(layer.row), title=_name(layer.row)),
                tag("small", layer.row.shapes),
                tag("span", tag("i", class_=self.style(layer.row), style=f"width:{layer.seconds / longest:.2%}")),
                tag("b", duration(layer.seconds)),
                tag("b", f"{layer.seconds / self._profile.seconds:.1%}"),
                href=f"#row{layer.number}",
            )
            for layer in layers
        )
        return tag("div", lines, class_="bars")

    def roofline(self, roofs: Roofs | None) -> Markup:
        """Without `roofs`, the best that any kernel reached stands in for them."""
        rows = {at: row for at, row in enumerate(self._profile) if row.multiply_adds_per_second and row.bytes_moved}
        if not rows:
            return tag("p", "No kernel of this model is a convolution or a matrix product.")
        roofs = roofs or Roofs(
            {"best kernel": max(row.multiply_adds_per_second for row in rows.values())},
            {"best kernel": max(row.bytes_moved / row.seconds for row in self._profile if row.seconds)},
        )
        peak, widest = max(roofs.arithmetic.values()), max(roofs.bandwidth.values())
        points = {at: (row.multiply_adds / row.bytes_moved, row.multiply_adds_per_second) for at, row in rows.items()}
        xs = [x for x, _ in points.values()] + [peak / rate for rate in roofs.bandwidth.values()]
        left, right = min(xs) / 10, max(xs) * 10
        ys = [y for _, y in points.values()] + [peak, left * min(roofs.bandwidth.values())]
        across = Axis("multiply-adds for each byte moved", left, right, "{:g}".format, is_logarithmic=True)
        plot = Plot(across, Axis("multiply-adds a second", min(ys) / 1.5, max(ys) * 2, amount, True), 440)

        def roof(start: tuple[float, float], end: tuple[float, float], label: str, is_flat: bool) -> Content:
            x1, y1, x2, y2 = plot.x(start[0]), plot.y(start[1]), plot.x(end[0]), plot.y(end[1])
            slope = math.degrees(math.atan2(y2 - y1, x2 - x1))
            place = f"translate({x2:.1f} {y2:.1f})" if is_flat else f"translate({x1:.1f} {y1:.1f}) rotate({slope:.1f})"
            ends = {"x": "-4", "text_anchor": "end"} if is_flat else {"x": "14"}
            lift = 15 if is_flat and start[1] < peak else -5  # two flat roofs may lie close together
            return [tag("line", x1=x1, y1=y1, x2=x2, y2=y2), tag("text", label, y=lift, transform=place, **ends)]

        lines = [
            roof((max(rate / widest, left), rate), (right, rate), f"{name}: {amount(rate)}", True)
            for name, rate in roofs.arithmetic.items()
        ] + [
            roof((left, left * rate), (peak / rate, peak), f"{name}: {amount(rate, 'B/s')}", False)
            for name, rate in roofs.bandwidth.items()
        ]
        dots = []
        for at, row in sorted(rows.items(), key=lambda entry: -entry[1].seconds):  # small ones on top
            x, y = points[at]
            dot = tag("circle", cx=plot.x(x), cy=plot.y(y), r=2.5 + 22 * math.sqrt(row.share), class_=self.style(row))
            dots.append(_mark(dot, at, f"{_name(row)}, {row.shapes}: {amount(y)} a second, {row.share:.1%} of the run"))
        return plot.draw("Roofline", tag("g", lines, class_="roofs"), dots)

    def arena(self) -> Markup:
        profile = self._profile
        if not allocations_of(profile):
            return tag("p", "This run has no arena.")
        up = Axis("offset", 0, max(profile.arena_bytes, 1), lambda offset: amount(offset, "B"), finest_step=1)
        plot = Plot(counting("kernel, in the order of execution", len(profile) - 1), up, 340)
        boxes = (
            _mark(
                plot.box(a.first - 0.5, a.last + 0.5, a.offset, a.offset + a.nbytes, self.style(profile[a.first])),
                a.first,
                f"{a.name or 'temporary'}: {a.nbytes:,} bytes, kernels {a.first} to {a.last}",
            )
            for a in allocations_of(profile)
        )
        return plot.draw("Arena", tag("g", boxes, class_="arena" if len(profile) < 200 else ""))


def _name(row: Row) -> str:
    return row.op or row.kernel


def _mark(shape: Markup, row: int, tip: str) -> Markup:
    return tag("a", tag("title", tip), shape, href=f"#row{row}", tabindex=-1)
