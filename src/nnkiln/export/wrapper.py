"""The header-only C++ class of a package. It needs C++11, and no standard library."""

from collections.abc import Iterator, Sequence

from nnkiln._version import VERSION
from nnkiln.export.lowering import End
from nnkiln.graph import DType


def class_name(prefix: str) -> str:
    """It ends in Model, so that no macro of a board's has that name."""
    name = "".join(word[:1].upper() + word[1:] for word in prefix.split("_"))
    return name if name.endswith("Model") else f"{name}Model"


def has_reals(end: End) -> bool:
    """Whether the class converts its elements from and to floats."""
    quantization, dtype = end.tensor.quantization, end.view.dtype
    if quantization and dtype.is_integer:
        return not quantization.per_channel and dtype.bits <= 16
    return dtype is DType.FLOAT32


def wrapper(prefix: str, inputs: Sequence[End], outputs: Sequence[End], *, streams: bool) -> str:
    macro, name = prefix.upper(), class_name(prefix)
    run = f"int run() {{ return {prefix}_run(arena_); }}"
    if streams:
        call = f"{prefix}_run_streamed(arena_, reader, context)"
        run = f"int run({prefix}_row_reader reader, void *context = nullptr) {{ return {call}; }}"
    members = [
        f"{name}() {{ reset(); }}",
        f"void reset() {{ {prefix}_init(arena_); }}",
        "",
        f"/* Returns 0, or a status that {prefix}.h explains. Fill all inputs before each run. */",
        run,
        *(line for at, end in enumerate(inputs) for line in _input(prefix, at, end, is_stored=bool(at) or not streams)),
        *(line for at, end in enumerate(outputs) for line in _output(prefix, at, end)),
    ]
    lines = [
        f"/* Written by nnkiln {VERSION}. */",
        f"#ifndef {macro}_NNKILN_HPP",
        f"#define {macro}_NNKILN_HPP",
        "",
        f'#include "{prefix}.h"',
        "",
        "namespace nnkiln {",
        "",
        "/* It holds its arena, so make it a global or a static rather than a local. */",
        f"class {name} {{",
        " public:",
        *(f"  {member}".rstrip() for member in members),
        "",
        " private:",
        f"  alignas({macro}_ARENA_ALIGNMENT) unsigned char arena_[{macro}_ARENA_BYTES];",
        "};",
        "",
        "}  // namespace nnkiln",
        "#endif",
    ]
    return "\n".join(lines) + "\n"


def _input(prefix: str, at: int, end: End, *, is_stored: bool) -> Iterator[str]:
    port, macro = f"input{at}", f"{prefix.upper()}_INPUT{at}"
    element = f"{prefix}_{port}_t"
    yield ""
    yield f"static constexpr long {port}_size() {{ return {macro}_ELEMENTS; }}"
    if is_stored:
        yield f"{element} *{port}() {{ return {prefix}_{port}(arena_); }}"
    if not has_reals(end):
        return
    if end.view.dtype.is_float:
        yield f"static {element} as_{port}(float real) {{ return real; }}"
    else:
        least, greatest = end.view.dtype.limits
        yield f"static {element} as_{port}(float real) {{ /* rounded and saturated; NaN gives the least */"
        yield f"  const float steps = real / {macro}_SCALE;"
        yield f"  if (!(steps > {least}.0f - {macro}_ZERO_POINT)) return {least};"
        yield f"  if (steps >= {greatest}.0f - {macro}_ZERO_POINT) return {greatest};"
        yield "  const long nearest = static_cast<long>(steps + (steps < 0 ? -0.49999997f : 0.49999997f));"
        yield f"  return static_cast<{element}>(nearest + {macro}_ZERO_POINT);"
        yield "}"
    if is_stored:
        yield f"void set_{port}(long at, float real) {{ {port}()[at] = as_{port}(real); }}"


def _output(prefix: str, at: int, end: End) -> Iterator[str]:
    port, macro = f"output{at}", f"{prefix.upper()}_OUTPUT{at}"
    yield ""
    yield f"static constexpr long {port}_size() {{ return {macro}_ELEMENTS; }}"
    yield f"const {prefix}_{port}_t *{port}() {{ return {prefix}_{port}(arena_); }}"
    if has_reals(end):
        real = f"{macro}_SCALE * (static_cast<float>({port}()[at]) - {macro}_ZERO_POINT)"
        yield f"float real_{port}(long at) {{ return {f'{port}()[at]' if end.view.dtype.is_float else real}; }}"
