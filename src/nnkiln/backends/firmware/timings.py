"""Cycles for each kind of instruction, where that is not one. A range is taken at its middle."""

from dataclasses import replace

from nnkiln.graph.frozen import frozen


@frozen
class Timings:
    core: str  # whose they are
    slow: tuple[tuple[str, int], ...]  # by the start of the instruction's name
    refill: int  # more for a branch that is taken
    load_use: int = 0  # more for an instruction that needs what the one before it loads
    pipelines_loads: bool = False  # one that follows another takes a cycle
    vector: int = 2  # for each 128 bits
    overlaps_vectors: bool = False  # by half, where they use different units
    # A rough allowance of instructions for each of libgcc's routines.
    helpers: tuple[tuple[str, int], ...] = (("ldiv|(div|mod)di", 150), ("_d|df", 100), ("mul|div", 45), ("", 35))


CORTEX_M0PLUS = Timings(
    "Cortex-M0+",
    (("ldr|str|b$|bx", 2), ("bl", 3)),
    refill=1,
    helpers=(("lmul", 42), ("ldiv", 400), ("_d", 200), ("div|fmul", 110), ("fadd|fsub", 70), ("", 35)),
)
CORTEX_M4 = Timings(
    "Cortex-M4",
    (("ldrd|strd|b$|b\\.|bl|bx|vn?ml[as]|vfn?m[as]", 3), ("v?ldr", 2), ("[su]div", 7), ("vdiv|vsqrt", 14)),
    refill=2,
    pipelines_loads=True,
)
CORTEX_M55 = replace(
    CORTEX_M4,
    core="Cortex-M55",
    slow=(("b$|b\\.|bl|bx", 3), ("[su]div", 7), ("vdiv|vsqrt", 14)),
    load_use=1,
    overlaps_vectors=True,
)
CV32E40P = Timings("CV32E40P", (("mulh", 5), ("j|ret|call", 2), ("div|rem|fdiv|fsqrt", 19)), refill=2, load_use=1)
