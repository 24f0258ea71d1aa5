"""An estimate of each function's cycles, from LLVM's listing and a table of the core's timings.

The builder has put into each block's name how often it runs. Memory is taken to have no wait states.
"""

import re
from collections.abc import Mapping

from nnkiln.backends.firmware.bare_metal import runs_of
from nnkiln.backends.firmware.firmware import Cost
from nnkiln.backends.firmware.stack import functions_in
from nnkiln.backends.firmware.timings import Timings

_BLOCK = re.compile(r"^(?:\.LBB\d+_\d+:|[@#] %bb\.\d+:)(?: *[@#] %(\S+))?.*$", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\t([a-z][\w.]*)\t?([^@\n]*)", re.MULTILINE)
_CONDITIONAL = re.compile(r"(b(eq|ne|[lg][te]|hi|hs|lo|ls|mi|pl|cc|cs)[uz]?|cbn?z|le)(\.[nw])?")
_LOAD = re.compile(r"v?ldr(?!d)\S*|f?l[bhw]u?")
_GROUPING = re.compile(r"\be(\d+), m(f?\d)")


def costs_of(assembly: str, timings: Timings) -> Mapping[str, Cost]:
    """Of one call of each function. That includes libgcc's routines, but not the others that it calls."""
    return {name.split(".")[0]: _function_cost(body, timings) for name, body in functions_in(assembly).items()}


def _function_cost(body: str, timings: Timings) -> Cost:
    _, *parts = _BLOCK.split(body)
    known = [runs_of(name) if name else None for name in parts[::2]]
    runs = [1.0]
    for at, count in enumerate(known):  # a block that LLVM made lies on an edge between two others
        runs.append(min(runs[-1], next((n for n in known[at:] if n is not None), 1)) if count is None else count)
    total, core = Cost(), _Pipeline(timings)
    for block, count, following in zip(parts[1::2], runs[1:], [*runs[2:], 0], strict=False):
        taken = 1 - min(following / count, 1) if count else 0
        for name, operands in _INSTRUCTION.findall(block):
            total += core.cost(name, operands, taken) * count
            count *= 1 - taken if _CONDITIONAL.fullmatch(name) else 1
    return total


class _Pipeline:
    """What an instruction's time depends on: the one before it, and how many registers a vector spans."""

    def __init__(self, timings: Timings) -> None:
        self._timings, self._loaded, self._unit, self._group = timings, "", "", 1

    def cost(self, name: str, operands: str, taken: float) -> Cost:
        timings, words = self._timings, re.findall(r"[\w.]+", operands)
        loaded, self._loaded = self._loaded, words[0] if _LOAD.fullmatch(name) else ""
        unit, self._unit = self._unit, ""
        if name in ("bl", "call", "tail") and words[0].startswith("__"):
            length = next(count for pattern, count in timings.helpers if re.search(pattern, words[0]))
            return Cost(length, 1.3 * length)
        if _CONDITIONAL.fullmatch(name):
            return Cost(1, 1 + taken * (0 if name == "le" else timings.refill))
        if name.startswith("vset") and (found := _GROUPING.search(operands)):
            self._group = 1 if found[2].startswith("f") else int(found[2])
        elif name.startswith("v") and re.search(r"\b[qv]\d", operands):
            self._unit = (
                "memory" if re.match("v(ld|st|le|se)", name) else "multiply" if re.search("mul|ml|ma", name) else "add"
            )
            beats = timings.vector * self._group * (2 if name.startswith("vw") else 1)
            return Cost(1, beats / 2 if timings.overlaps_vectors and unit not in ("", self._unit) else beats)
        if listed := re.search(r"\{(.*)\}", operands):
            return Cost(1, 2 + listed[1].count(",") + timings.refill * ("pc" in words))
        if self._loaded and loaded and timings.pipelines_loads:
            return Cost(1, 1)
        cycles = next((cycles for pattern, cycles in timings.slow if re.match(pattern, name)), 1)
        return Cost(1, cycles + timings.load_use * (loaded in words[1:]))
