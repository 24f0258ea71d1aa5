"""The most stack that any call can take, from the unwinding directives in LLVM's assembly listing."""

import re
from collections.abc import Collection

# For a routine of libgcc with its callees. The deepest are the conversions from float64 to int64 on a Cortex-M0+.
HELPER_BYTES = 160

_FUNCTION = re.compile(r"^\t\.type\t([\w.]+),[@%]function$(.*?)^\t\.size\t\1,", re.MULTILINE | re.DOTALL)
_SAVES = re.compile(r"^\t\.(v?)save\t\{(.*)\}", re.MULTILINE)
_PADS = re.compile(r"^\t\.pad\t#(\d+)", re.MULTILINE)
_OFFSETS = re.compile(r"^\t\.cfi_(def|adjust)_cfa_offset (-?\d+)", re.MULTILINE)
_VECTORS = re.compile(r"# sp \+ \d+ \+ (\d+) \* vlenb")  # RISC-V's spilled registers, whose length is the chip's
_MOST_VECTOR_BYTES = 64


def functions_in(assembly: str) -> dict[str, str]:
    return dict(_FUNCTION.findall(assembly))


def stack_bytes(assembly: str, helpers: Collection[str], return_address_bytes: int) -> int:
    bodies = functions_in(assembly)

    def depth(name: str) -> int:
        if name in helpers:
            return HELPER_BYTES
        callees = set(re.findall(r"[\w.]+", bodies[name])) & {*bodies, *helpers} - {name}
        return _frame_bytes(bodies[name], return_address_bytes) + max(map(depth, callees), default=0)

    return max(map(depth, bodies))


def _frame_bytes(body: str, offset: int) -> int:
    """`offset` is what the call itself has pushed."""
    saved = sum((8 if is_double else 4) * (registers.count(",") + 1) for is_double, registers in _SAVES.findall(body))
    deepest = offset + saved + sum(map(int, _PADS.findall(body)))
    for kind, number in _OFFSETS.findall(body):
        offset = int(number) + (offset if kind == "adjust" else 0)
        deepest = max(deepest, offset)
    return deepest + _MOST_VECTOR_BYTES * max(map(int, _VECTORS.findall(body)), default=0)
