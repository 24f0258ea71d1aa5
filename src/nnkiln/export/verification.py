"""Holds an export to the numeric contract: runs it on a board, and compares its outputs with the host's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnkiln.backends import reference
from nnkiln.export.boards import Board, board_for
from nnkiln.export.emulation import FILLS, emulate
from nnkiln.export.package import Package
from nnkiln.graph import Array, ExecutionError, Model
from nnkiln.runtime import compile
from nnkiln.tools.compare.gaps import FLOAT_TOLERANCE, largest_gap, magnitude, unequal

# The last bit of a computed float may move it by a step when it is quantised, and later layers spread that.
_REQUANTISED_LIMIT = 0.025


@dataclass(frozen=True)
class Verdict:
    board: str
    runs: int
    instructions: int | None  # of the first run
    identical: bool
    largest_difference: float  # as a part of its output's largest magnitude


def verify(
    package: Package,
    model: Model,
    inputs: Sequence[Sequence[Array]],
    signature: str | None = None,
    board: Board | None = None,
) -> Verdict:
    """Raises ExecutionError if the runs on `inputs`, one after another, do not give the reference's outputs."""
    board = board or board_for(package.target)
    board.check_installed()
    host = compile(model, reference.NAME, signature=signature, shapes=package.shapes)
    expected = [host.run(*arrays) for arrays in inputs]
    passes = emulate(package, board, inputs)
    identical, largest = True, 0.0
    for fill, runs in zip(FILLS, passes, strict=True):
        for number, (run, wanted) in enumerate(zip(runs, expected, strict=True), 1):
            when = f"on {board.name}, in run {number} with the arena prefilled with {fill:#04x},"
            if run.status:
                raise ExecutionError(f"{when} the code returned the status {run.status}")
            for end, ours, theirs in zip(package.outputs, run.outputs, wanted, strict=True):
                difference = largest_gap(ours, theirs) / _scale(theirs)
                if difference > _limit(theirs, package.requantises):
                    raise ExecutionError(
                        f"{when} the output {end.tensor.name!r} differs from the host's in "
                        f"{unequal(ours, theirs).sum():,} of {ours.size:,} elements, "
                        f"by up to {difference:.3g} of its largest magnitude"
                    )
                identical, largest = identical and ours.tobytes() == theirs.tobytes(), max(largest, difference)
    return Verdict(board.name, len(inputs), passes[0][0].instructions, identical, largest)


def _limit(expected: Array, requantises: bool) -> float:
    if expected.dtype.kind in "fc":
        return max(_REQUANTISED_LIMIT if requantises else FLOAT_TOLERANCE, float(np.finfo(expected.dtype).eps))
    if not requantises or expected.dtype.kind == "b":
        return 0
    return max(_REQUANTISED_LIMIT, 1 / _scale(expected))  # at least a step


def _scale(expected: Array) -> float:
    return max(magnitude(expected), float(np.finfo(np.float32).tiny) if expected.dtype.kind in "fc" else 1)
