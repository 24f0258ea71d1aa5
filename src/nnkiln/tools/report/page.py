"""A profile as one page that needs nothing else. Its content security policy lets only its own script run."""

import base64
import hashlib
from importlib import resources

from nnkiln.backends import why_no_llvm
from nnkiln.runtime.profile import HEADINGS, Profile, table_of
from nnkiln.tools.bench.machine import cpu_name
from nnkiln.tools.report.charts import Charts, Roofs
from nnkiln.tools.report.limits import HEADING, Limits, core_peaks
from nnkiln.tools.report.markup import Content, Markup, tag
from nnkiln.tools.report.units import amount, duration

_ROOFLINE = (
    "Each kernel that multiplies, with an area that grows with its time. One far below the roofs has room to gain; one "
    "near a slope waits for memory, and one near a flat roof for arithmetic."
)
_ARENA = "Each box is a tensor: where it lies, from the first kernel that touches it to the last."


def html_page(profile: Profile, title: str) -> str:
    backends = sorted({row.backend for row in profile if row.backend})
    charts = Charts(profile)
    setting = [profile.device] if profile.device else [cpu_name(), f"{profile.threads} thread(s)"]
    figures = {
        "a run": duration(profile.seconds),
        "kernels": f"{len(profile) - 1:,}",
        "multiply-adds": amount(sum(row.multiply_adds for row in profile)),
        "moved": amount(sum(row.bytes_moved for row in profile), "B"),
        "arena": amount(profile.arena_bytes, "B"),
    }
    can_measure = not (why_no_llvm() or profile.device)
    roofs = _cpu_roofs(profile.threads) if can_measure and any(row.multiply_adds for row in profile) else None
    body = [
        tag("h1", title),
        tag("p", " · ".join([*setting, f"{' and '.join(backends) or 'no'} back end", f"{profile.runs} runs"])),
        tag("ul", (tag("li", tag("b", value), name) for name, value in figures.items()), class_="figures"),
        charts.by_kind(),
        tag("section", tag("h2", "Time per layer"), charts.layers(), id="layers"),
        tag("section", tag("h2", "Roofline"), tag("p", _ROOFLINE), charts.roofline(roofs), id="roofline"),
        tag("section", tag("h2", "Arena over time"), tag("p", _ARENA), charts.arena(), id="arena"),
        tag("section", tag("h2", "Kernels"), _table(profile, charts), id="kernels"),
    ]
    return document(f"{title}: nnkiln profile", body, has_script=True)


def document(title: str, body: Content, has_script: bool = False) -> str:
    style, script = (
        Markup(resources.files(__package__).joinpath(name).read_text("utf-8")) for name in ("page.css", "page.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = [
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{policy}">'),
        tag("title", title),
        tag("style", style),
    ]
    shown = tag("body", body, tag("script", script) if has_script else ())
    return "<!DOCTYPE html>" + tag("html", tag("head", head), shown, lang="en")


def _cpu_roofs(threads: int) -> Roofs:
    from nnkiln.tools.bench.peak import bandwidth

    return Roofs(
        {f"{kind} peak": threads * core_peaks()[kind] for kind in ("float", "int8")},
        {"cache": threads * bandwidth(192 << 10), "memory, one core": bandwidth(128 << 20)},
    )


def _table(profile: Profile, charts: Charts) -> Content:
    headings = [*HEADINGS[:2], "output tensor", *HEADINGS[2:], HEADING]
    lines, limits = [], Limits(profile)
    for number, (row, texts) in enumerate(zip(profile, table_of(profile), strict=False)):
        limit = limits.of([number])
        figures = row.seconds, row.share, row.multiply_adds_per_second, row.bytes_moved, limit.share if limit else 0
        texts.append(str(limit or ""))
        cells = [
            tag("td", texts[0], class_="number", data_value=number),
            tag("td", tag("i", class_=charts.style(row)), texts[1]),
            tag("td", row.tensor, class_="tensor", title=row.tensor),
            [tag("td", text) for text in texts[2:4]],
            [tag("td", text, class_="number", data_value=key) for text, key in zip(texts[4:], figures, strict=True)],
        ]
        lines.append(tag("tr", cells, id=f"row{number}"))
    titles = (
        tag("th", tag("button", heading.removesuffix(">")), class_="number" if heading.endswith(">") else "")
        for heading in headings
    )
    search = Markup('<input type="search" placeholder="Filter by operator, tensor or kernel" aria-label="Filter">')
    return [tag("p", search, tag("output")), tag("table", tag("thead", tag("tr", titles)), tag("tbody", lines))]
