"""The header that a program includes."""

from collections.abc import Iterator, Sequence

import numpy as np

from nnkiln._version import VERSION
from nnkiln.backends.firmware.firmware import Firmware, Job
from nnkiln.backends.firmware.scripts import STOPPED
from nnkiln.backends.firmware.targets import Target
from nnkiln.codegen.c import quoted
from nnkiln.codegen.c.c99 import C99
from nnkiln.compiler.ir import Origin, Type
from nnkiln.export.lowering import End
from nnkiln.runtime.placement import where

_INTERFACE_VERSION = 1  # of the header's names and what they mean


def offset_of(end: End, firmware: Firmware) -> int | None:
    """None for a streamed input."""
    if end.view.buffer not in firmware.plan.offsets:
        return None
    return firmware.plan.offsets[end.view.buffer] + end.view.offset * end.view.buffer.element_bytes


def describe(origins: Sequence[Origin]) -> str:
    return " + ".join(where(origin.name, origin.subgraph, origin.index) for origin in origins)


def header(job: Job, target: Target, firmware: Firmware, inputs: Sequence[End], outputs: Sequence[End]) -> str:
    prefix, macro = job.prefix, job.prefix.upper()
    stack = [] if firmware.stack_bytes is None else [f"#define {macro}_STACK_BYTES {firmware.stack_bytes}"]
    needs_coprocessor = target.is_cortex and firmware.needs_coprocessor(target)
    lines = [
        f"/* Written by nnkiln {VERSION} for the target {target.name}. */",
        f"#ifndef {macro}_NNKILN_H",
        f"#define {macro}_NNKILN_H",
        "",
        "#include <stdint.h>",
        "",
        "#ifdef __cplusplus",
        'extern "C" {',
        "#endif",
        "",
        f"#define {macro}_INTERFACE_VERSION {_INTERFACE_VERSION}",
        "",
        "/* The arena is all the RAM that the model uses but for the stack, inputs and outputs included. */",
        f"#define {macro}_ARENA_BYTES {firmware.arena_bytes}",
        f"#define {macro}_ARENA_ALIGNMENT {firmware.alignment}",
        *stack,
        f"#define {macro}_INPUT_COUNT {len(inputs)}",
        f"#define {macro}_OUTPUT_COUNT {len(outputs)}",
        "",
        "/* Call it before the first run in an arena, and again to reset the model's state. It returns 0. */",
        f"int {prefix}_init(void *arena);",
        "",
        "/* Runs the model once. "
        + (
            "The inputs keep their values."
            if job.keep_inputs
            else "That overwrites the inputs, so fill them all before each run.\n"
            "   Filling them may overwrite the outputs, so read those first."
        ),
        *["   Coprocessors 10 and 11 must be enabled in CPACR, as start-up code for an FPU does."] * needs_coprocessor,
        "   It returns 0" + (", or else the number of a check that the data failed:" if firmware.failures else "."),
        *(
            f"     {status}  {quoted(describe(failure.origins) + ': ' + ' or '.join(failure.problems))}"
            for status, failure in enumerate(firmware.failures, 1)
        ),
        *(_streaming(prefix, inputs[0]) if job.streamed else ["*/", f"int {prefix}_run(void *arena);"]),
        *(line for at, end in enumerate(inputs) for line in _port(f"{prefix}_input{at}", end, firmware)),
        *(line for at, end in enumerate(outputs) for line in _port(f"{prefix}_output{at}", end, firmware)),
        "",
        "#ifdef __cplusplus",
        "}",
        "#endif",
        "#endif",
    ]
    return "\n".join(lines) + "\n"


def _streaming(prefix: str, end: End) -> list[str]:
    rows, macro = rows_of(end), f"{prefix.upper()}_INPUT0"
    return [
        "   Input 0 is never stored whole. `reader` is called once for each of its rows, in order, with `context`. It",
        f"   writes {macro}_ROW_BYTES to `to` and returns 0, or else the run ends there and returns {STOPPED}.",
        "   The stack that it takes comes on top of the model's.",
        "*/",
        f"typedef int (*{prefix}_row_reader)(void *context, int row, void *to);",
        f"int {prefix}_run_streamed(void *arena, {prefix}_row_reader reader, void *context);",
        f"#define {macro}_ROWS {rows}",
        f"#define {macro}_ROW_BYTES {end.nbytes // rows}",
    ]


def rows_of(end: End) -> int:
    return next(size for size in end.view.shape if size > 1)


def _port(name: str, end: End, firmware: Firmware) -> Iterator[str]:
    tensor, macro, dialect = end.tensor, name.upper(), C99()
    element = "uint64_t" if tensor.dtype.numpy == np.uint64 else dialect.element_name(end.view.dtype)
    yield ""
    meaning = ", real = scale * (stored - zero point)" if tensor.quantization else ""
    yield f"/* {tensor.dtype}{list(tensor.shape)}{meaning} */"
    yield f"#define {macro}_NAME {quoted(tensor.name)}"
    if (offset := offset_of(end, firmware)) is not None:
        yield f"#define {macro}_OFFSET {offset}"
    yield f"#define {macro}_BYTES {end.nbytes}"
    yield f"#define {macro}_ELEMENTS {end.view.size}"
    yield f"#define {macro}_RANK {len(tensor.shape)}"
    if tensor.shape:
        yield f"#define {macro}_SHAPE {{{', '.join(map(str, tensor.shape))}}}"
    if quantization := tensor.quantization:
        scales = ", ".join(dialect.literal(scale, Type.F32) for scale in quantization.scales.tolist())
        zero_points = ", ".join(dialect.literal(point, Type.I32) for point in quantization.zero_points.tolist())
        if quantization.per_channel:
            yield f"#define {macro}_QUANTIZED_AXIS {quantization.axis}"
            yield f"#define {macro}_SCALES {{{scales}}}"
            yield f"#define {macro}_ZERO_POINTS {{{zero_points}}}"
        else:
            yield f"#define {macro}_SCALE {scales}"
            yield f"#define {macro}_ZERO_POINT {zero_points}"
    yield f"typedef {element} {name}_t;"
    if offset is None:
        return
    yield f"static inline {name}_t *{name}(void *arena) {{"
    yield f"  return ({name}_t *)(void *)((unsigned char *)arena + {macro}_OFFSET);"
    yield "}"
