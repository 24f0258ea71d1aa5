"""The exponential in float64, for where LiteRT uses that to choose an index: a float32 one would choose others."""

import math

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Type

_LN2_HIGH = 0.6931471803691238  # short enough that its product with an exponent is exact
_LN2_LOW = 1.9082149292705877e-10
_TERMS = 14  # of the Taylor series, which leave less than 2^-57 within ±ln 2 / 2


def double_exp(x: Expr) -> Expr:
    """Zero below 1e-308 and infinite above 1e308: at the ends of the clamp the power of two has those bits."""
    x = ir.clamp(x.cast(Type.F64), -709.0, 710.0)
    exponent = ir.round_even(x * (1 / math.log(2)))
    rest = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    series = ir.const(0, Type.F64)
    for degree in reversed(range(_TERMS)):
        series = series * rest + 1 / math.factorial(degree)
    return series * (exponent.cast(Type.I32).cast(Type.I64) + 1023 << 52).bitcast(Type.F64)
