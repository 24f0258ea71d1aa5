"""The little float64 that quantising a row takes, in integers, for a device that has none.

A value is its bits in a `long`. Results are IEEE 754's, but that a subnormal one is zero: no quotient of floats is.
"""

from collections.abc import Sequence

from nnkiln.codegen.c import Dialect
from nnkiln.compiler.ir import Expr, Op, Type

_HELPERS = """#define SOFT_SIZE(x) ((x) & LONG_MAX)
#define SOFT_POWER(x) ((int)((x) >> 52) & 2047)
#define SOFT_DIGITS(x) (SOFT_POWER(x) ? ((ulong)(x) & 0xFFFFFFFFFFFFFUL) | 1UL << 52 : 0)
#define SOFT_INFINITY 0x7FF0000000000000L
#define SOFT_NAN 0x7FF8000000000000L
static inline ulong soft_shift(ulong m, int bits) {
  return (m >> bits) + ((m & ((1UL << bits) - 1)) + (m >> bits & 1) > 1UL << (bits - 1));
}
static inline long soft_round(long sign, ulong m, int power) {
  int zeros = (int)clz(m), e = power + 1086 - zeros;
  long size = !m || e < 1 ? 0 : e > 2046 ? SOFT_INFINITY : ((long)(e - 1) << 52) + (long)soft_shift(m << zeros, 11);
  return (sign & LONG_MIN) | size;
}
static inline long soft_add(long x, long y) {
  long a = SOFT_SIZE(x) < SOFT_SIZE(y) ? y : x, b = a ^ x ^ y;
  if (SOFT_POWER(a) == 2047) return (a ^ b) == LONG_MIN ? SOFT_NAN : a;
  int gap = min(SOFT_POWER(a) - SOFT_POWER(b), 63);
  ulong large = SOFT_DIGITS(a) << 10, small = SOFT_DIGITS(b) << 10;
  small = small >> gap | (small >> gap << gap != small);
  ulong m = (a ^ b) < 0 ? large - small : large + small;
  return soft_round(m ? a : a & b, m, SOFT_POWER(a) - 1085);
}
static inline long soft_divide(long a, long b) {
  long x = SOFT_SIZE(a), y = SOFT_SIZE(b), sign = (a ^ b) & LONG_MIN;
  if (x > SOFT_INFINITY || y > SOFT_INFINITY || (x == y && (!x || x == SOFT_INFINITY))) return SOFT_NAN;
  if (x == SOFT_INFINITY || !SOFT_POWER(y)) return sign | SOFT_INFINITY;
  ulong rest = y == SOFT_INFINITY ? 0 : SOFT_DIGITS(x), divisor = SOFT_DIGITS(y), m = 0;
  for (int step = 0; step < 6; ++step) {
    ulong digit = (rest << 10) / divisor;
    m = (m << 10) + digit;
    rest = (rest << 10) - digit * divisor;
  }
  return soft_round(sign, m | (rest != 0), SOFT_POWER(x) - SOFT_POWER(y) - 60);
}
static inline int soft_order(long a, long b) {
  long x = a < 0 ? -SOFT_SIZE(a) : a, y = b < 0 ? -SOFT_SIZE(b) : b;
  return SOFT_SIZE(a) > SOFT_INFINITY || SOFT_SIZE(b) > SOFT_INFINITY ? 1 : (x > y) - (x < y);
}
static inline long soft_trunc(long a) {
  int fraction = 1075 - SOFT_POWER(a);
  return fraction > 52 ? a & LONG_MIN : fraction > 0 ? a & -(1L << fraction) : a;
}
static inline long soft_widen(float a) {
  uint bits = as_uint(a), e = bits >> 23 & 255, m = bits & 0x7FFFFF;
  long sign = (long)((ulong)(bits >> 31) << 63);
  return e == 255 ? sign | SOFT_INFINITY | (long)m << 29 : soft_round(sign, e ? m | 0x800000 : m, max((int)e, 1) - 150);
}
static inline float soft_narrow(long a) {
  int e = SOFT_POWER(a) - 897;
  ulong size = ((ulong)max(e, 0) << 23) + soft_shift(SOFT_DIGITS(a), clamp(29 - e, 29, 63));
  uint bits = SOFT_SIZE(a) > SOFT_INFINITY ? 0x7FC00000 : size < 0x7F800000 ? (uint)size : 0x7F800000;
  return as_float(bits | (uint)((ulong)a >> 63) << 31);
}"""

_OPERATIONS = {
    Op.ADD: "soft_add({0}, {1})",
    Op.SUB: "soft_add({0}, {1} ^ LONG_MIN)",
    Op.DIV: "soft_divide({0}, {1})",
    Op.LT: "soft_order({0}, {1}) < 0",
    Op.LE: "soft_order({0}, {1}) <= 0",
    Op.EQ: "soft_order({0}, {1}) == 0",
    Op.MIN: "soft_order({1}, {0}) < 0 ? {1} : {0}",
    Op.MAX: "soft_order({0}, {1}) < 0 ? {1} : {0}",
    Op.SELECT: "{0} ? {1} : {2}",
    Op.TRUNC: "soft_trunc({0})",
    Op.ABS: "SOFT_SIZE({0})",
    Op.BITCAST: "{0}",
}
_CASTS = {(Type.F32, Type.F64): "soft_widen({0})", (Type.F64, Type.F32): "soft_narrow({0})"}


def has_doubles(node: Expr) -> bool:
    return node.op is not Op.CONST and any(part.type is Type.F64 for part in (node, *node.args))


def can_emulate(node: Expr) -> bool:
    return bool(_template(node))


def emulated(dialect: Dialect, node: Expr, args: Sequence[str]) -> str:
    dialect.helpers.setdefault("soft doubles", _HELPERS)
    return _template(node).format(*args)


def _template(node: Expr) -> str:
    return _CASTS.get((node.args[0].type, node.type), "") if node.op is Op.CAST else _OPERATIONS.get(node.op, "")
