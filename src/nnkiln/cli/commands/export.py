"""`nnkiln export`: a model as a static library or as C source, with the memory that it needs."""

import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from nnkiln.cli import display, options
from nnkiln.cli.destinations import check_apart, load_model

_TARGETS = (
    "cortex-m0plus, cortex-m4, cortex-m7, cortex-m33, cortex-m55, cortex-m55f, cortex-m85, cortex-m85f, rv32, rv32f, "
    "rv32v, aarch64, x86-64, x86-64-v3, wasm32 or c."
)
_LEAST = -1  # a goal of RAM that no plan meets, and none is refused for
_MOST_ROWS, _BAR_WIDTH = 40, 20
_SEEDS = (0, 1)  # a second run shows what the first left behind


def _size(text: str) -> int:
    if text.lower() == "least":
        return _LEAST
    found = re.fullmatch(r"(\d{1,18})\s*(?:([km])(?:i?b)?)?", text.replace(",", "").replace("_", "").lower())
    if not found:
        raise typer.BadParameter("give a number of bytes, such as 40000, 64K or 1M, or the word least")
    return int(found[1]) << {None: 0, "k": 10, "m": 20}[found[2]]


def _shapes(texts: list[str], names: list[str]) -> dict[str, tuple[int, ...]]:
    """`names` are those of the model's inputs."""
    shapes = {}
    for text in texts:
        name, named, sizes = text.rpartition("=")
        if not re.fullmatch(r"\d{1,18}(\s*[,x]\s*\d{1,18})*", sizes.strip()):
            raise typer.BadParameter(f"give sizes such as input=1,96,96,3, not {text!r}", param_hint="--shape")
        if not named and len(names) != 1:
            raise typer.BadParameter(f"put one of {', '.join(names)} and = before the sizes", param_hint="--shape")
        if (name := name if named else names[0]) in shapes:
            raise typer.BadParameter(f"{name!r} is given twice", param_hint="--shape")
        shapes[name] = tuple(map(int, re.findall(r"\d+", sizes)))
    return shapes


def export(
    model_path: options.ModelPath,
    target: Annotated[str, typer.Option("--target", "-t", metavar="TARGET", help=_TARGETS)],
    folder: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")],
    input_files: options.InputFiles = None,
    prefix: Annotated[str, typer.Option(metavar="NAME", help="Starts the name of each file and symbol.")] = "model",
    kind: Annotated[
        str | None, typer.Option("--package", metavar="KIND", help="As a library of arduino, cmake, esp-idf or zephyr.")
    ] = None,
    ram: Annotated[
        int | None, typer.Option(parser=_size, metavar="BYTES", help="The most that the arena may take, or least.")
    ] = None,
    stream_input: Annotated[
        bool, typer.Option("--stream-input", help="Take the first input row by row from a callback.")
    ] = False,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="[NAME=]N,N,...", help="An input's shape, in place of the file's.")
    ] = None,
    keep_inputs: Annotated[bool, typer.Option("--keep-inputs", help="Never overwrite the inputs.")] = False,
    no_fpu: Annotated[bool, typer.Option("--no-fpu", help="On a Cortex-M, do float arithmetic in software.")] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Run it in QEMU or Node, on INPUT files or seeded ones, against the host.")
    ] = False,
    mean: options.Mean = None,
    std: options.Std = None,
    rate: options.Rate = None,
    signature: options.Signature = None,
    as_json: options.AsJson = False,
) -> None:
    """Compile a model for a microcontroller, or for any program without Python."""
    from nnkiln.backends.firmware.targets import find_target
    from nnkiln.export import export_model, verification
    from nnkiln.export.build_systems import find_build_system
    from nnkiln.export.folder import names_for
    from nnkiln.export.header import describe, offset_of
    from nnkiln.tools.bench.samples import sample_inputs
    from nnkiln.tools.inputs.ports import ports_of
    from nnkiln.tools.inputs.reading import paths_in, read_inputs

    if input_files and not verify:
        raise typer.BadParameter("input files are only for --verify", param_hint="INPUT")
    system = None if kind is None else find_build_system(kind, find_target(target))
    model, model_files = load_model(model_path)
    ports = ports_of(model, signature, rate)
    check_apart(
        (folder / name for name in names_for(prefix)), [*model_files, *paths_in(input_files or [], ports.inputs)]
    )
    shapes = _shapes(shape or [], [port.name for port in ports.inputs])
    package = export_model(
        model,
        target,
        prefix=prefix,
        signature=signature,
        shapes=shapes,
        keep_inputs=keep_inputs,
        fpu=not no_fpu,
        ram_bytes=ram,
        stream_input=stream_input,
    )
    if ram is not None and ram != _LEAST:
        package.check_fits(ram)
    verdict, notes = None, list[str]()
    if verify:
        inputs = [sample_inputs((end.tensor for end in package.inputs), seed) for seed in _SEEDS]
        if input_files:
            sized = zip(ports.inputs, package.inputs, strict=True)
            ports = replace(ports, inputs=tuple(replace(port, tensor=end.tensor) for port, end in sized))
            given = [window.arrays for window in read_inputs(input_files, ports, options.scaling(mean, std), notes)]
            inputs = given if len(given) > 1 else given * len(_SEEDS)
        verdict = asdict(verification.verify(package, model, inputs, signature))
    firmware = package.firmware
    ends = {
        role: [
            {
                "name": end.tensor.name,
                "dtype": str(end.tensor.dtype),
                "shape": end.tensor.shape,
                "offset": offset_of(end, firmware),
            }
            for end in group
        ]
        for role, group in (("inputs", package.inputs), ("outputs", package.outputs))
    }
    files, folder_notes = package.write(folder, system)
    timings, costs = package.target.timings, [layer.cost for layer in firmware.layers if layer.cost]
    result = {
        "target": package.target.name,
        "prefix": prefix,
        "files": list(map(str, files)),
        "arena_bytes": package.arena_bytes,
        "arena_alignment": firmware.alignment,
        "flash_bytes": firmware.flash_bytes,
        "stack_bytes": firmware.stack_bytes,
        "peak": package.peak,
        "uses_fpu": firmware.uses_fpu,
        "libgcc": firmware.helpers,
        **ends,
        "verified": verdict,
        "notes": notes + folder_notes,
        "estimated_cycles": round(sum(cost.cycles for cost in costs)) if timings else None,
        "timings_of": timings.core if timings else None,
        "layers": [
            {
                "operators": describe(layer.origins) or "a copy",
                "ram_bytes": layer.ram_bytes,
                "by_rows": layer.by_rows,
                "estimated_cycles": round(layer.cost.cycles) if layer.cost else None,
            }
            for layer in firmware.layers
        ],
    }
    (display.as_json if as_json else _show)(result)


def _show(result: dict[str, Any]) -> None:
    display.notes(result["notes"])
    display.line(f"wrote {', '.join(result['files'])} for {result['target']}")
    _show_layers(result["layers"], result["arena_bytes"])
    is_source = result["stack_bytes"] is None
    helpers = f", besides {len(result['libgcc'])} of libgcc's routines" if result["libgcc"] else ""
    rows = [
        ("RAM", f"{result['arena_bytes']:,}", f"the arena, with inputs and outputs; its peak is at {result['peak']}"),
        (
            "flash",
            f"{result['flash_bytes']:,}",
            "constants, without the code" if is_source else f"code and constants{helpers}",
        ),
        ("stack", "?", "your C compiler decides") if is_source else ("stack", f"{result['stack_bytes']:,}", "at most"),
    ]
    display.table(["", "bytes>", ""], rows)
    if core := result["timings_of"]:
        basis = f"with a {core}'s timings and no wait states"
        display.line(f"an estimate, not a measurement: {result['estimated_cycles']:,} cycles for one run, {basis}")
    if verdict := result["verified"]:
        near = f"within {verdict['largest_difference']:.1e} of the host's, relative to their largest magnitude"
        outcome = "the same bytes as on the host" if verdict["identical"] else near
        display.line(f"verified on {verdict['board']}: the outputs are {outcome}")
        if verdict["instructions"]:
            display.line(f"one run executed {verdict['instructions']:,} instructions, which are not cycles")


def _show_layers(layers: list[dict[str, Any]], arena_bytes: int) -> None:
    """In a long model, each row stands for several neighbours, with their greatest RAM."""
    size, rows = -(-len(layers) // _MOST_ROWS) or 1, []
    has_cycles = any(layer["estimated_cycles"] is not None for layer in layers)
    for group in (layers[at : at + size] for at in range(0, len(layers), size)):
        name = group[0]["operators"] + (f" and {len(group) - 1} more" if group[1:] else "")
        fullest = max(group, key=lambda layer: layer["ram_bytes"])
        bar = ("=" if fullest["by_rows"] else "#") * -(-_BAR_WIDTH * fullest["ram_bytes"] // arena_bytes)
        cycles = [f"{sum(layer['estimated_cycles'] for layer in group):,}"] if has_cycles else []
        rows.append((name, *cycles, f"{fullest['ram_bytes']:,}", bar))
    if rows:
        key = "= runs by rows" * any(layer["by_rows"] for layer in layers)
        display.table(["layer", *["cycles, estimated>"] * has_cycles, "RAM>", key], rows)
        display.line()
