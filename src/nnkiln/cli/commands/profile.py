"""`nnkiln profile`: where the time of one inference goes."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnkiln.cli import display, options
from nnkiln.cli.destinations import check_apart, load_model

if TYPE_CHECKING:
    from nnkiln.runtime.profile import Profile, Row
    from nnkiln.tools.report.groups import Group
    from nnkiln.tools.report.limits import Limit, Limits

_MOST_LISTED = 200  # rows; more are grouped


@options.with_compiling()
def profile(
    model_path: options.ModelPath,
    input_files: options.InputFiles = None,
    trace: Annotated[Path | None, typer.Option(readable=False, help="Write a .json trace, for Perfetto.")] = None,
    html: Annotated[Path | None, typer.Option(readable=False, help="Write an .html page with charts.")] = None,
    runs: Annotated[int | None, typer.Option(min=1, help="How many runs to time; by default, half a second's.")] = None,
    every_row: Annotated[bool, typer.Option("--all", help="List each kernel, however many there are.")] = False,
    mean: options.Mean = None,
    std: options.Std = None,
    rate: options.Rate = None,
    *,
    compiling: options.Compiling,
    as_json: options.AsJson = False,
) -> None:
    """Time each kernel of a model, on the given inputs or on seeded random ones."""
    from nnkiln.runtime.profile import HEADINGS, table_of
    from nnkiln.tools.inputs.files import write_text
    from nnkiln.tools.inputs.ports import ports_of
    from nnkiln.tools.inputs.reading import paths_in
    from nnkiln.tools.report.limits import HEADING, Limits
    from nnkiln.tools.report.page import html_page
    from nnkiln.tools.report.trace import chrome_trace

    for option, path, suffixes in (("--trace", trace, (".json",)), ("--html", html, (".html", ".htm"))):
        if path is not None and path.suffix.lower() not in suffixes:  # it may be an input, taken for the option's value
            raise typer.BadParameter(f"its suffix must be {' or '.join(suffixes)}", param_hint=option)
    model, model_files = load_model(model_path)
    ports = ports_of(model, compiling.signature, rate)
    check_apart([trace, html], [*model_files, *paths_in(input_files or [], ports.inputs)])
    inputs, notes = options.inputs_to_time(input_files, ports, mean, std)
    network = compiling.compile(model)
    result = network.profile(*inputs, runs=runs)
    for path, render in ((trace, chrome_trace), (html, html_page)):
        if path is not None:
            write_text(path, render(result, model_path.name))
    notes += display.fallback_notes(network, compiling.backend)
    limits = Limits(result)
    if as_json:
        summary = {name: getattr(result, name) for name in ("seconds", "runs", "threads", "arena_bytes")}
        summary["device"] = result.device or None  # as `bench` gives it
        rows = {"rows": [_to_json(row, limits.of([at])) for at, row in enumerate(result)], **_groups_to_json(result)}
        display.as_json({"backend": compiling.backend, **summary, **rows, "notes": notes})
    elif every_row or len(result) <= _MOST_LISTED:
        display.notes(notes)
        cells = [*(limits.cell([at]) for at in range(len(result))), limits.cell(range(len(result)))]
        display.table([*HEADINGS, HEADING], ([*line, cell] for line, cell in zip(table_of(result), cells, strict=True)))
    else:
        display.notes([*notes, f"the {len(result) - 1:,} kernels are grouped; --all lists each"])
        _show_groups(result, limits)


def _show_groups(profile: "Profile", limits: "Limits") -> None:
    from nnkiln.runtime.profile import HEADINGS, cells_of, table_of
    from nnkiln.tools.report.groups import kinds_of, stretches_of
    from nnkiln.tools.report.limits import HEADING

    def figures(group: "Group") -> list[object]:
        return [len(group.numbers), *cells_of(0, group.total)[4:], limits.cell(group.numbers)]

    lines: list[list[object]] = []
    for stretch in stretches_of(profile):
        if is_repeated := len(stretch.layers) > 1:
            times = sorted(1e6 * layer.total.seconds for layer in stretch.layers)
            lines.append(["", f"{len(times)} layers alike, of {times[0]:,.1f} to {times[-1]:,.1f} us each:"])
        for step in stretch.steps:
            number, operators, *described = cells_of(step.numbers[0], step.total)[:4]
            lines.append([number, "| " * is_repeated + operators, *described, *figures(step)])
    lines += ([*cells[:4], "", *cells[4:]] for cells in table_of(profile)[-2:])
    display.table([*HEADINGS[:3], "slowest kernel", "kernels>", *HEADINGS[4:], HEADING], lines)
    display.line()
    kinds = kinds_of(profile).items()
    display.table(["kind", "kernels>", *HEADINGS[4:], HEADING], ([kind, *figures(group)] for kind, group in kinds))


def _groups_to_json(profile: "Profile") -> dict[str, Any]:
    from nnkiln.tools.report.groups import kinds_of, stretches_of

    def summed(group: "Group") -> dict[str, Any]:
        figures = {name: getattr(group.total, name) for name in ("seconds", "share", "multiply_adds", "bytes_moved")}
        return {"rows": group.numbers, **figures}

    repeated = (stretch for stretch in stretches_of(profile) if len(stretch.layers) > 1)
    return {
        "kinds": [{"kind": kind, **summed(group)} for kind, group in kinds_of(profile).items()],
        "repeats": [{"layers": [*map(summed, each.layers)], "steps": [*map(summed, each.steps)]} for each in repeated],
    }


def _to_json(row: "Row", limit: "Limit | None") -> dict[str, Any]:
    operators = [operator._asdict() for operator in row.operators]
    figures = {"multiply_adds_per_second": row.multiply_adds_per_second, "limit": limit and limit._asdict()}
    return asdict(row) | {"operators": operators, **figures}
