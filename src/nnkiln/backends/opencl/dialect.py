"""OpenCL C 1.2 as a dialect of C, with float arithmetic held to IEEE 754 where OpenCL would let it stray."""

import math

import numpy as np

from nnkiln.backends.opencl.devices import ARM_DOT, KHRONOS_DOT, NVIDIA_DOT, Device
from nnkiln.codegen.c import Dialect
from nnkiln.compiler.ir import Op, Type
from nnkiln.graph import DType

_TYPES = {Type.BOOL: "bool", Type.I32: "int", Type.I64: "long", Type.F32: "float", Type.F64: "double"}
_FUNCTIONS = {
    Op.ABS: "fabs", Op.SQRT: "sqrt", Op.FLOOR: "floor", Op.CEIL: "ceil", Op.TRUNC: "trunc", Op.ROUND_EVEN: "rint",
    Op.LEADING_ZEROS: "clz", Op.MUL_ADD: "fma",
}  # fmt: skip

# OpenCL allows division to be 2.5 ULP off, and sqrt 3, but fma is exact. A Newton step comes within one ULP, and the
# exact remainders then choose between neighbours. Both work on significands, so that no remainder underflows.
EXACT_DIVIDE = """static inline float exact_divide(float a, float b) {
  int a_exponent, b_exponent;
  float x = frexp(fabs(a), &a_exponent), y = frexp(fabs(b), &b_exponent), q = x / y;
  q += fma(-q, y, x) / y;
  float rest = fma(-q, y, x), other = as_float(as_int(q) + (rest > 0 ? 1 : -1));
  q = ldexp(fabs(fma(-other, y, x)) < fabs(rest) ? other : q, a_exponent - b_exponent);
  return isfinite(a) && isfinite(b) && a != 0 && b != 0 ? ((a < 0) != (b < 0) ? -q : q) : a / b;
}"""
EXACT_SQRT = """static inline float exact_sqrt(float a) {
  int exponent;
  float x = frexp(a, &exponent);
  x = exponent & 1 ? x + x : x;
  float s = sqrt(x);
  s += fma(-s, s, x) / (s + s);
  float below = as_float(as_int(s) - 1), above = as_float(as_int(s) + 1);
  s = fma(s, above, -x) < 0 ? above : fma(s, below, -x) >= 0 ? below : s;
  return isfinite(a) && a > 0 ? ldexp(s, exponent >> 1) : sqrt(a);
}"""
_ROUND_TO_HALF = """static inline float round_to_half(float x) {
  ushort bits;
  vstore_half_rte(x, 0, (__private half *)&bits);
  return vload_half(0, (const __private half *)&bits);
}"""

_PLAIN_DOT = "int4 p = convert_int4(as_char4(a)) * convert_int4(as_char4(b)); sum += p.x + p.y + p.z + p.w;"
_CLANGS_DOT = _PLAIN_DOT.replace("convert_int4(", "__builtin_convertvector(").replace("))", "), int4)")
# The sum of the products of four signed bytes, by each extension that has an instruction for it.
_DOTS = {
    NVIDIA_DOT: 'asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));',
    ARM_DOT: "sum += arm_dot(as_char4(a), as_char4(b));",
    KHRONOS_DOT: f"""#if defined({KHRONOS_DOT}) && defined(__opencl_c_integer_dot_product_input_4x8bit_packed)
  sum += dot_4x8packed_ss_int(as_uint(a), as_uint(b));
#else
  {_PLAIN_DOT}
#endif""",
}
_ENABLED = ("cl_khr_fp64", "cl_khr_fp16", ARM_DOT)


class OpenClC(Dialect):
    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device
        self._calls_are_slow = device.platform == "Portable Computing Language"  # it may inline no built-in function

    def preamble(self) -> str:
        enabled = [f"#pragma OPENCL EXTENSION {name} : enable" for name in _ENABLED if name in self.device.extensions]
        return "\n".join(["#pragma OPENCL FP_CONTRACT OFF", *enabled, *self.helpers.values()])

    def type_name(self, type: Type) -> str:
        return _TYPES[Type.I64 if self._is_soft(type) else type]

    def literal(self, value: float, type: Type) -> str:
        if type is Type.F32 and math.isfinite(value):
            text = f"{np.float32(value)!s}f"  # the fewest digits that read back exactly
            return text if text[0].isdigit() else f"({text})"
        if self._is_soft(type):
            return super().literal(int(np.float64(value).view(np.int64)), Type.I64)
        return super().literal(value, type)

    def _is_soft(self, type: Type) -> bool:
        """See `soft_doubles`."""
        return type is Type.F64 and not self.device.has_double

    def unsigned_name(self, type: Type) -> str:
        return f"u{_TYPES[type]}"

    def element_name(self, dtype: DType) -> str:
        kind, width = dtype.numpy.kind, dtype.numpy.itemsize
        if kind == "f":
            return {2: "half", 4: "float", 8: "double"}[width]
        return ("u" if kind in "ub" else "") + {1: "char", 2: "short", 4: "int", 8: "long"}[width]

    def function(self, op: Op, type: Type, *args: str) -> str:
        if op is Op.SQRT and type is Type.F32 and not self.device.divides_exactly:
            return self.helper("exact_sqrt", EXACT_SQRT, *args)
        if op is Op.MUL_ADD and type is Type.F32 and self.device.has_fma and self._calls_are_slow:
            return self.helper("fmaf", "#define fmaf __builtin_fmaf", *args)
        name = "mad" if op is Op.MUL_ADD and not self.device.has_fma else _FUNCTIONS[op]
        return f"{name}({', '.join(args)})"

    def select(self, type: Type, condition: str, if_true: str, if_false: str) -> str:
        """Mesa crashes on the `?:` form between a constant and what was a byte, and Oclgrind on one that is `abs`."""
        if type is Type.I32 and not self._calls_are_slow:
            return f"select({if_false}, {if_true}, (int){condition})"
        return super().select(type, condition, if_true, if_false)

    def extremum(self, op: Op, type: Type, a: str, b: str) -> str:
        """Mesa miscompiles the `?:` form for a widened int."""
        is_call = type.is_integer and not self._calls_are_slow
        return f"{op.name.lower()}({a}, {b})" if is_call else super().extremum(op, type, a, b)

    def divide(self, type: Type, a: str, b: str) -> str:
        if type is Type.F32 and not self.device.divides_exactly:
            return self.helper("exact_divide", EXACT_DIVIDE, a, b)
        return super().divide(type, a, b)

    def bitcast(self, value: str, source: Type, target: Type) -> str:
        return f"as_{_TYPES[target]}({value})"

    def float_to_integer(self, value: str, source: Type, target: Type) -> str:
        return f"convert_{_TYPES[target]}_sat({value})"

    def load_half(self, pointer: str, offset: str) -> str:
        return f"vload_half({offset}, {pointer})"

    def store_half(self, pointer: str, offset: str, value: str) -> str:
        return f"vstore_half_rte({value}, {offset}, {pointer})"

    def round_to_half(self, value: str) -> str:
        return self.helper("round_to_half", _ROUND_TO_HALF, value)

    def dot(self, a: str, b: str, total: str) -> str:
        """`total` plus the products of the four signed bytes in the words `a` and `b`."""
        body = _DOTS.get(self.device.dot_product, _CLANGS_DOT if self._calls_are_slow else _PLAIN_DOT)
        definition = f"static inline int dot4(int a, int b, int sum) {{\n{body}\nreturn sum;\n}}"
        return self.helper("dot4", definition, a, b, total)
