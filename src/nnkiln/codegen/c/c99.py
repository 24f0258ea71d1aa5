"""Standard C, for any compiler. It assumes IEEE 754 floats, and that >> of a negative number keeps its sign."""

from nnkiln.codegen.c.dialect import Dialect
from nnkiln.compiler.ir import Op, Type
from nnkiln.graph import DType

_FUNCTIONS = {
    Op.ABS: "fabs",
    Op.SQRT: "sqrt",
    Op.FLOOR: "floor",
    Op.CEIL: "ceil",
    Op.TRUNC: "trunc",
    Op.ROUND_EVEN: "rint",
}
_TYPES = {Type.BOOL: "int", Type.I32: "int32_t", Type.I64: "int64_t", Type.F32: "float", Type.F64: "double"}
_ELEMENTS = {DType.BOOL: "uint8_t", DType.FLOAT16: "uint16_t", DType.COMPLEX64: "int64_t", DType.UINT64: "int64_t"}

_BITCAST = """static inline {target} {name}({source} x) {{
  union {{ {source} from; {target} to; }} bits;
  bits.from = x;
  return bits.to;
}}"""
_TO_INTEGER = """static inline {target} {name}({source} x) {{
  return x >= -{limit} && x < {limit} ? ({target})x : 0;
}}"""
_LEADING_ZEROS = """static inline {signed} {name}({signed} x) {{
  {signed} count = {bits};
  {unsigned} rest;
  for (rest = ({unsigned})x; rest; rest >>= 1) --count;
  return count;
}}"""
_FROM_HALF = """static inline float from_half(uint16_t bits) {
  union { uint32_t bits; float value; } result;
  uint32_t magnitude = bits & 0x7FFFu;
  if (magnitude < 0x400u) result.value = (float)magnitude * 5.9604644775390625e-8f;
  else result.bits = (magnitude << 13) + ((uint32_t)(magnitude < 0x7C00u ? 112 : 224) << 23);
  result.bits |= (uint32_t)(bits & 0x8000u) << 16;
  return result.value;
}"""
# Adding a power of two whose last bit is the half's leaves the rounding to the adder.
_TO_HALF = """static inline uint16_t to_half(float x) {
  union { float value; uint32_t bits; } size, large;
  uint32_t sign, exponent;
  size.value = x;
  sign = size.bits >> 16 & 0x8000u;
  size.bits &= 0x7FFFFFFFu;
  if (size.bits >= 0x47800000u) return (uint16_t)(sign | (size.bits > 0x7F800000u ? 0x7E00u : 0x7C00u));
  exponent = size.bits >> 23 < 113 ? 113 : size.bits >> 23;
  large.bits = (exponent + 13) << 23;
  size.value += large.value;
  return (uint16_t)(sign | (((exponent - 113) << 10) + size.bits - large.bits));
}"""


class C99(Dialect):
    needs_mathematics = False

    def type_name(self, type: Type) -> str:
        return _TYPES[type]

    def unsigned_name(self, type: Type) -> str:
        return f"uint{type.bits}_t"

    def element_name(self, dtype: DType) -> str:
        return _ELEMENTS.get(dtype) or (_TYPES[Type.of(dtype)] if dtype.is_float else f"{dtype.numpy.name}_t")

    def function(self, op: Op, type: Type, *args: str) -> str:
        if op is Op.MUL_ADD:
            return "{} * {} + {}".format(*args)
        if op is Op.LEADING_ZEROS:
            name, signed, unsigned = f"leading_zeros{type.bits}", _TYPES[type], self.unsigned_name(type)
            definition = _LEADING_ZEROS.format(name=name, signed=signed, unsigned=unsigned, bits=type.bits)
            return self.helper(name, definition, *args)
        self.needs_mathematics = True
        return f"{_FUNCTIONS[op]}{'f' if type is Type.F32 else ''}({args[0]})"

    def _conversion(self, verb: str, template: str, value: str, source: Type, target: Type, limit: str = "") -> str:
        name = f"{verb}_{source.value}_to_{target.value}"
        return self.helper(
            name, template.format(name=name, source=_TYPES[source], target=_TYPES[target], limit=limit), value
        )

    def bitcast(self, value: str, source: Type, target: Type) -> str:
        return self._conversion("reinterpret", _BITCAST, value, source, target)

    def float_to_integer(self, value: str, source: Type, target: Type) -> str:
        return self._conversion(
            "convert", _TO_INTEGER, value, source, target, self.literal(2.0 ** (target.bits - 1), source)
        )

    def load_half(self, pointer: str, offset: str) -> str:
        return self.from_half(f"{pointer}[{offset}]")

    def from_half(self, bits: str) -> str:
        return self.helper("from_half", _FROM_HALF, bits)

    def store_half(self, pointer: str, offset: str, value: str) -> str:
        return f"{pointer}[{offset}] = {self.helper('to_half', _TO_HALF, value)}"

    def round_to_half(self, value: str) -> str:
        return self.from_half(self.helper("to_half", _TO_HALF, value))
