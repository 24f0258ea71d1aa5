"""What differs between kinds of C: the names of types, and the operations that have no operator."""

import math
import struct
from abc import ABC, abstractmethod

from nnkiln.compiler.ir import Op, Type
from nnkiln.graph import DType


class Dialect(ABC):
    """Operands are names or literals. One object serves one source file, and collects the helpers that it calls.

    The source must be compiled so that float operations are never contracted or reassociated.
    """

    def __init__(self) -> None:
        self.helpers: dict[str, str] = {}  # definitions by name, each after those that it calls

    def helper(self, name: str, definition: str, *args: str) -> str:
        """A call to a function of our own."""
        self.helpers.setdefault(name, definition)
        return f"{name}({', '.join(args)})"

    @abstractmethod
    def type_name(self, type: Type) -> str: ...

    @abstractmethod
    def unsigned_name(self, type: Type) -> str: ...

    @abstractmethod
    def element_name(self, dtype: DType) -> str:
        """The type of an element in memory. A complex64 is its 64 bits, and a bool is a byte."""

    @abstractmethod
    def function(self, op: Op, type: Type, *args: str) -> str:
        """LEADING_ZEROS, or for floats one of ABS, SQRT, FLOOR, CEIL, TRUNC, ROUND_EVEN and MUL_ADD."""

    @abstractmethod
    def bitcast(self, value: str, source: Type, target: Type) -> str: ...

    @abstractmethod
    def float_to_integer(self, value: str, source: Type, target: Type) -> str:
        """Toward zero. What does not fit gives any integer, but not undefined behaviour."""

    @abstractmethod
    def load_half(self, pointer: str, offset: str) -> str: ...

    @abstractmethod
    def store_half(self, pointer: str, offset: str, value: str) -> str: ...

    @abstractmethod
    def round_to_half(self, value: str) -> str: ...

    def select(self, type: Type, condition: str, if_true: str, if_false: str) -> str:
        return f"{condition} ? {if_true} : {if_false}"

    def extremum(self, op: Op, type: Type, a: str, b: str) -> str:
        """MIN or MAX. NaN in `a` passes, and NaN in `b` is ignored."""
        return f"{b} < {a} ? {b} : {a}" if op is Op.MIN else f"{a} < {b} ? {b} : {a}"

    def divide(self, type: Type, a: str, b: str) -> str:
        """Of floats, correctly rounded."""
        return f"{a} / {b}"

    def literal(self, value: float, type: Type) -> str:
        if type is Type.BOOL:
            return str(value)
        if type.is_integer:
            text = f"{value + 1} - 1" if value == type.limits[0] else str(value)
            text = text if type is Type.I32 else f"({self.type_name(type)}){text}"
        elif math.isfinite(value):
            text = repr(float(value)) if type is Type.F64 else f"{value:.8e}f"  # enough digits to read back exactly
        else:
            packed, bits = (
                (struct.pack("<f", value), Type.I32) if type is Type.F32 else (struct.pack("<d", value), Type.I64)
            )
            return self.bitcast(self.literal(int.from_bytes(packed, "little", signed=True), bits), bits, type)
        return text if text[0].isdigit() else f"({text})"
