"""Totals that a routine adds to one term at a time. Long float ones carry their rounding error on, as Kahan's do."""

import math
from collections.abc import Sequence

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, RoutineBuilder, View
from nnkiln.compiler.ir.sums import LONGEST_RUNNING_SUM
from nnkiln.compiler.lowering.emitter import Emitter
from nnkiln.graph import DType
from nnkiln.graph.sizes import at_most


def drifts(dtype: DType, terms: int) -> bool:
    return dtype is DType.FLOAT16 or (dtype is DType.FLOAT32 and not at_most(terms, LONGEST_RUNNING_SUM))


def compensated_add(routine: RoutineBuilder, total: Expr, excess: Expr, term: Expr, dtype: DType) -> tuple[Expr, Expr]:
    """The new total as `dtype` holds it, and by how much that is too large."""
    corrected = routine.local(term - excess)
    result = routine.local(ir.as_stored(total + corrected, dtype))
    return result, routine.local(ir.select(abs(result) < math.inf, result - total - corrected, 0))


class Totals:
    """The elements of `view`, to each of which at most `terms` are added. Make it before the routine begins."""

    def __init__(self, emitter: Emitter, view: View, terms: int) -> None:
        self._view = view
        self._excess = emitter.compute(DType.FLOAT32, view.shape, lambda *_: 0) if drifts(view.dtype, terms) else None

    def add(self, routine: RoutineBuilder, at: Sequence[Expr], term: Expr) -> None:
        view = self._view
        if self._excess is None:
            routine.store(view, at, view[at] | term if term.type is ir.Type.BOOL else view[at] + term)
            return
        total, excess = compensated_add(routine, view[at], self._excess[at], term, view.dtype)
        routine.store(view, at, total)
        routine.store(self._excess, at, excess)
