"""`nnkiln inspect`: what a model takes, gives and costs. The text is a view of the JSON."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnkiln.cli import display, options
from nnkiln.graph import Model, ModelError, OutOfMemory, Subgraph, UnsupportedError
from nnkiln.graph.entries import readable

if TYPE_CHECKING:
    from nnkiln.formats.bundles import Bundle
    from nnkiln.runtime import Network
    from nnkiln.tools.inputs.ports import Port


@options.with_compiling("strict")
def inspect(
    model_path: Annotated[Path | None, options.MODEL_ARGUMENT] = None,
    devices: Annotated[bool, typer.Option("--devices", help="List the OpenCL devices instead.")] = False,
    *,
    compiling: options.Compiling,
    as_json: options.AsJson = False,
) -> None:
    """Describe a model: its inputs, outputs and operators, what each costs and where it runs."""
    from nnkiln.formats.loading import find, loading, model_in
    from nnkiln.tools.inputs.ports import ports_of

    if devices != (model_path is None):
        raise typer.BadParameter("give either a model or --devices", param_hint="MODEL")
    if model_path is None:
        _list_devices(as_json)
        return
    with loading(model_path):
        found, part = find(model_path)
        parts = {} if isinstance(found, tuple) else {"parts": _parts(found, part)}
        if parts and not (part or any(entry["is_shown"] for entry in parts["parts"])):
            (display.as_json if as_json else _show_parts)(parts)
            return
        try:
            model = model_in(found, part)
        except (ModelError, UnsupportedError):
            if parts:
                (display.as_json if as_json else _show_parts)(parts)
            raise
    ports = ports_of(model, compiling.signature)
    report: dict[str, Any] = {
        **parts,
        "description": model.description,
        "metadata": dict(ports.about),
        "files": {name: len(contents) for name, contents in readable(model.files).items()},
        "signatures": [entry.key for entry in model.signatures],
        "subgraphs": len(model.subgraphs),
        "inputs": [_port(port) for port in ports.inputs],
        "outputs": [_port(port) for port in ports.outputs],
        "weight_bytes": _weight_bytes(model),
    }
    refusal = None
    try:
        network = compiling.compile(model)
        report |= _compiled(network)
    except (ModelError, OutOfMemory, UnsupportedError) as error:
        report |= _uncompiled(model.subgraphs[ports.subgraph])
        refusal = error
    report |= {"notes": list(ports.notes), "error": refusal and str(refusal)}
    (display.as_json if as_json else _show)(report)
    if refusal:
        raise refusal


def _list_devices(as_json: bool) -> None:
    from nnkiln.backends.opencl import devices

    facts = "index", "name", "platform", "version", "kind", "compute_units", "memory_bytes", "features"
    if as_json:
        display.as_json({"devices": [{fact: getattr(device, fact) for fact in facts} for device in devices()]})
        return
    rows = [
        (d.index, d.name, d.platform, d.kind, d.compute_units, f"{d.memory_bytes // 10**6:,}", ", ".join(d.features))
        for d in devices()
    ]
    display.table(["#>", "device", "platform", "kind", "compute units>", "MB>", "has"], rows)


def _parts(bundle: "Bundle", chosen: str | None) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "kind": part.kind.value,
            "bytes": part.size,
            "is_shown": name == (chosen or bundle.main),
            "remark": bundle.unused(part),
        }
        for name, part in bundle.parts.items()
    ]


def _port(port: "Port") -> dict[str, Any]:
    tensor, quantization, metadata = port.tensor, port.tensor.quantization, port.metadata
    return {
        "name": port.name,
        "dtype": str(tensor.dtype),
        "shape": tensor.shape,
        "shape_signature": tensor.shape_signature or tensor.shape,
        "scales": quantization.scales.tolist() if quantization else [],
        "zero_points": quantization.zero_points.tolist() if quantization else [],
        "description": metadata.description,
        "mean": metadata.mean,
        "std": metadata.std,
        "labels": metadata.axis_labels or metadata.value_labels or None,
    }


def _weight_bytes(model: Model) -> int:
    constants = [tensor.data for graph in model.subgraphs for tensor in graph.tensors if tensor.data is not None]
    return sum({data.ctypes.data: data.size for data in constants if data.size}.values())  # shared ones count once


def _compiled(network: "Network") -> dict[str, Any]:
    from nnkiln.runtime import engine_of

    engine = engine_of(network)
    arena_bytes = engine.arena_bytes()
    operators = [
        {
            "op": placed.op,
            "output_shapes": cost.output_shapes,
            "multiply_adds": cost.multiply_adds,
            "backend": placed.backend,
            "reason": placed.reason,
        }
        for placed, cost in zip(network.placement, engine.survey.operators, strict=True)
    ]
    total = sum(cost.multiply_adds for cost in engine.survey.operators)
    return {"operators": operators, "multiply_adds": total, "arena_bytes": arena_bytes}


def _uncompiled(subgraph: Subgraph) -> dict[str, Any]:
    operators = [
        {
            "op": operator.name,
            "output_shapes": [subgraph.tensors[index].shape for index in operator.outputs],
            "multiply_adds": None,
            "backend": None,
            "reason": "",
        }
        for operator in subgraph.operators
    ]
    return {"operators": operators, "multiply_adds": None, "arena_bytes": None}


def _show_parts(report: dict[str, Any]) -> None:
    rows = [(part["name"], part["kind"], f"{part['bytes']:,}", part["remark"]) for part in report["parts"]]
    display.table(["part", "kind", "bytes>", ""], rows)
    if any(part["kind"] == "model" and not part["is_shown"] for part in report["parts"]):
        display.line("to pick a model, put a slash and its name after the bundle's path")


def _show(report: dict[str, Any]) -> None:
    display.notes(report["notes"])
    if "parts" in report:
        _show_parts(report)
        display.line()
    facts = {
        "part": "".join(part["name"] for part in report.get("parts", ()) if part["is_shown"]),
        "written by": report["description"],
        **report["metadata"],
        "signatures": ", ".join(report["signatures"]),
        "embedded files": ", ".join(f"{name} ({size:,} bytes)" for name, size in report["files"].items()),
    }
    for title, text in facts.items():
        if text:
            display.line(f"{title}: {text}")
    for role in ("input", "output"):
        display.line()
        display.table([role, "type", "shape", "details"], map(_port_row, report[f"{role}s"]))
    display.line()
    operators = report["operators"]
    display.table(
        ["#>", "operator", "output shape", "multiply-adds>", "runs on"], map(_operator_row, enumerate(operators))
    )
    display.line()
    places = Counter(entry["backend"] for entry in operators if entry["backend"])
    where = "".join(f"; {count} on {name}" for name, count in places.items())
    others = f"; {report['subgraphs']} subgraphs in all" if report["subgraphs"] > 1 else ""
    display.line(f"operators: {len(operators)}{where}{others}")
    for title, key, unit in (
        ("multiply-adds", "multiply_adds", ""),
        ("weights", "weight_bytes", " bytes"),
        ("arena", "arena_bytes", " bytes"),
    ):
        if report[key] is not None:
            display.line(f"{title}: {report[key]:,}{unit}")


def _port_row(port: dict[str, Any]) -> tuple[object, ...]:
    details = [
        f"{title} {_numbers(port[key])}"
        for title, key in (("scale", "scales"), ("zero point", "zero_points"), ("mean", "mean"), ("std", "std"))
        if port[key]
    ]
    if port["labels"]:
        details.append(f"labels in {port['labels']}")
    shape = ", ".join("?" if size < 0 else str(size) for size in port["shape_signature"])
    return port["name"], port["dtype"], f"[{shape}]", ", ".join(details)


def _numbers(values: list[float]) -> str:
    return " ".join(f"{value:g}" for value in values[:4]) + (" ..." if len(values) > 4 else "")


def _operator_row(numbered: tuple[int, dict[str, Any]]) -> tuple[object, ...]:
    number, entry = numbered
    shapes = " ".join("?" if shape is None else str(list(shape)) for shape in entry["output_shapes"])
    place = f"{entry['backend']} ({entry['reason']})" if entry["reason"] else entry["backend"] or ""
    return number, entry["op"], shapes, f"{entry['multiply_adds']:,}" if entry["multiply_adds"] else "", place
