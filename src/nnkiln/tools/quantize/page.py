"""A quantisation's report as one page."""

from nnkiln.tools.bench.machine import cpu_name
from nnkiln.tools.quantize.report import Report, Table, percent
from nnkiln.tools.report.markup import Content, tag
from nnkiln.tools.report.page import document

_MOST_BARS = 15


def html_page(report: Report, title: str) -> str:
    figures = (
        tag("li", tag("b", f"{before} → {after}"), f"{name} {gain}")
        for name, before, after, gain in report.summary()[1]
    )
    body = [
        tag("h1", title),
        tag("p", f"from float to {report.scheme} · {cpu_name()}"),
        tag("ul", figures, class_="figures"),
        [tag("p", f"Note: {note}") for note in report.notes],
        _bars(report),
        [tag("section", tag("h2", heading), _table(table)) for heading, table in report.sections(len(report.layers))],
    ]
    return document(f"{title}: nnkiln quantize", body)


def _bars(report: Report) -> Content:
    costs = [(layer, min(layer.error, 1e9)) for layer in report.layers[:_MOST_BARS] if layer.error]
    bars = [
        tag(
            "a",
            tag("span", layer.operator),
            tag("small", layer.tensor, title=layer.tensor),
            tag(
                "span",
                tag(
                    "i",
                    class_="c0" if layer.precision == report.scheme else "c2",
                    style=f"width: {cost / costs[0][1]:.1%}",
                ),
            ),
            tag("b", percent(cost)),
            tag("b", layer.precision),
        )
        for layer, cost in costs
    ]
    return tag("section", tag("h2", "Where the error comes from"), tag("div", bars, class_="bars")) if bars else ()


def _table(table: Table) -> Content:
    headings, rows = table
    kinds = ["number" if heading.endswith(">") else "" for heading in headings]

    def line(cell: str, texts: list[str]) -> Content:
        return tag("tr", (tag(cell, text, class_=kind) for text, kind in zip(texts, kinds, strict=True)))

    titles = line("th", [heading.removesuffix(">") for heading in headings])
    return tag("table", tag("thead", titles), tag("tbody", (line("td", row) for row in rows)))
