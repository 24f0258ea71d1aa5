"""The compiler's intermediate form: buffers, views of them, scalar expressions, kernels and programs."""

from nnkiln.compiler.ir.buffers import Buffer, Role
from nnkiln.compiler.ir.expr import Expr, Op, Type, Value, const, loop_index, variable
from nnkiln.compiler.ir.functions import (
    as_stored,
    ceil,
    checked_index,
    clamp,
    copy_sign,
    divide_toward_zero,
    floor,
    identity_of,
    leading_zeros,
    load,
    maximum,
    minimum,
    mul_add,
    reduce,
    require,
    round_even,
    round_half_away,
    select,
    sqrt,
    trunc,
)
from nnkiln.compiler.ir.kernels import (
    Contraction,
    Depthwise,
    Filter,
    If,
    Kernel,
    Map,
    Origin,
    Program,
    Routine,
    Step,
    While,
    Window,
)
from nnkiln.compiler.ir.rescaling import per_channel, rescale
from nnkiln.compiler.ir.statements import RoutineBuilder
from nnkiln.compiler.ir.views import View, ravel, unravel

__all__ = [
    "Buffer", "Contraction", "Depthwise", "Expr", "Filter", "If", "Kernel", "Map", "Op", "Origin", "Program", "Role",
    "Routine", "RoutineBuilder", "Step", "Type", "Value", "View", "While", "Window", "as_stored", "ceil",
    "checked_index", "clamp", "const", "copy_sign", "divide_toward_zero", "floor", "identity_of", "leading_zeros",
    "load", "loop_index", "maximum", "minimum", "mul_add", "per_channel", "ravel", "reduce", "require", "rescale",
    "round_even", "round_half_away", "select", "sqrt", "trunc", "unravel", "variable",
]  # fmt: skip
