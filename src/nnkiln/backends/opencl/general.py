"""Prints what only a general program has. Each size that a kernel uses is one of its arguments."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nnkiln.codegen.c import Dialect, Printer
from nnkiln.compiler.ir import Expr, Op, Type, const
from nnkiln.graph.sizes import at_most, is_one, is_symbolic, narrow, same


class GeneralPrinter(Printer):
    def __init__(self, dialect: Dialect) -> None:
        super().__init__(dialect)
        self.numbers: dict[int, str] = {}

    def number(self, size: int) -> str:
        """The name of an `int` argument that holds the low 32 bits of `size`."""
        return self.numbers.setdefault(size, f"n{len(self.numbers)}")

    def quotient(self, dividend: Expr, divisor: int) -> str:
        """The C that divides by a multiplication, as no GPU has an instruction for it. Exact for 31 bits."""
        bits = (divisor - 1).bit_length()
        reciprocal = ((1 << 31 + bits) - 1) // divisor + 1
        factor = f"(uint){self.number(reciprocal)}" if is_symbolic(reciprocal) else f"{reciprocal}u"
        return f"mul_hi((uint){self.value(dividend)} << 1, {factor}) >> {self.value(const(bits))}"

    @contextmanager
    def summing(self, total: str, combine: Op, is_long: bool) -> Iterator[Callable[[Expr], None]]:
        """A float sum of any length is Kahan's, since many devices have no float64."""
        if not is_long:
            with super().summing(total, combine, is_long) as add:
                yield add
            return
        lost = self.declare(Type.F32, "0")

        def add_and_keep_the_error(term: Expr) -> None:
            part = self.declare(Type.F32, f"{self.value(term)} - {lost}")
            following = self.declare(Type.F32, f"{total} + {part}")
            self.line(f"{lost} = isfinite({following}) ? ({following} - {total}) - {part} : 0;")
            self.line(f"{total} = {following};")

        yield add_and_keep_the_error

    def _compute(self, node: Expr) -> str:
        if node.op is Op.SIZE:
            low = self.number(node.attr)
            return low if node.type is Type.I32 else f"upsample({self.number(node.attr >> 32)}, (uint){low})"
        if node.op is Op.LINEAR and is_symbolic(*node.attr[0], node.attr[1], *node.span):
            return self.declare(node.type, self._linear(node))
        if node.op in (Op.FLOOR_DIV, Op.MOD) and _has_reciprocal(*node.args):
            dividend, divisor = node.args
            quotient = self.declare(Type.I32, self.quotient(dividend, divisor.attr))
            if node.op is Op.FLOOR_DIV:
                return quotient
            return self.declare(Type.I32, f"{self.value(dividend)} - {quotient} * {self.value(divisor)}")
        return super()._compute(node)

    def _linear(self, node: Expr) -> str:
        """In signed arithmetic where no partial sum wraps, so that a compiler can step an address through a loop."""
        (coefficients, constant), type = node.attr, node.type
        pairs = list(zip(node.args, coefficients, strict=True))
        rises = all(arg.bounds[0] >= 0 and at_most(0, factor) for arg, factor in pairs)
        is_safe = rises and type is Type.I32 and node.bounds != type.limits
        is_safe = is_safe and narrow(sum(factor * arg.span[1] for arg, factor in pairs))
        cast = "" if is_safe else f"({self.dialect.unsigned_name(type)})"
        terms = [
            f"{cast}{self.value(arg)}" + ("" if is_one(factor) else f" * {self.value(const(factor, type))}")
            for arg, factor in pairs
        ]
        text = " + ".join(terms if same(constant, 0) else [*terms, self.value(const(constant, type))])
        return text if is_safe else f"({self.dialect.type_name(type)})({text})"


def _has_reciprocal(dividend: Expr, divisor: Expr) -> bool:
    return divisor.op is Op.SIZE and divisor.type is Type.I32 and dividend.bounds[0] >= 0 and divisor.attr > 0
