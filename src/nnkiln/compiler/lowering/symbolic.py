"""The algebra of formulas, over expressions. An expression in the loop indices `at` stands for a whole tensor."""

import math
from collections.abc import Callable, Sequence

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op, Type, Value, View
from nnkiln.compiler.ir.rewrite import substitute
from nnkiln.compiler.lowering.emitter import Emitter
from nnkiln.compiler.lowering.numerics import transcendental
from nnkiln.graph import Array, DType, Shape
from nnkiln.graph.sizes import is_one, same, typical
from nnkiln.ops import Node
from nnkiln.ops.algebra import Algebra, Combination
from nnkiln.ops.numerics.rescale import Rescale

_MANY_ROOTS = 1 << 13
_COMBINING = {"sum": Op.ADD, "product": Op.MUL, "max": Op.MAX, "min": Op.MIN}


class Symbolic(Algebra):
    def __init__(self, node: Node, emitter: Emitter, shape: Shape = ()) -> None:
        super().__init__(node, shape)
        self.emitter = emitter
        self.at = [ir.const(0) if is_one(size) else ir.loop_index(size) for size in shape]
        self._reduced: set[Expr] = set()

    select = staticmethod(ir.select)
    minimum = staticmethod(ir.minimum)
    maximum = staticmethod(ir.maximum)
    divide_toward_zero = staticmethod(ir.divide_toward_zero)
    leading_zeros = staticmethod(ir.leading_zeros)
    mul_add = staticmethod(ir.mul_add)
    floor = staticmethod(ir.floor)
    ceil = staticmethod(ir.ceil)
    round_even = staticmethod(ir.round_even)
    round_half_away = staticmethod(ir.round_half_away)
    sqrt = staticmethod(ir.sqrt)
    fmod = staticmethod(transcendental.fmod)
    exp = staticmethod(transcendental.exp)
    fast_exp = staticmethod(transcendental.fast_exp)
    expm1 = staticmethod(transcendental.expm1)
    log = staticmethod(transcendental.log)
    tanh = staticmethod(transcendental.tanh)
    logistic = staticmethod(transcendental.logistic)
    gelu = staticmethod(transcendental.gelu)
    sin = staticmethod(transcendental.sin)
    cos = staticmethod(transcendental.cos)
    atan2 = staticmethod(transcendental.atan2)
    power = staticmethod(transcendental.power)

    def rsqrt(self, x: Expr) -> Expr:
        """Newton's way keeps up with memory, but takes longer for a lone number, such as a norm has for each row."""
        is_long = self.shape and typical(self.shape[-1]) > 1 and typical(math.prod(self.shape)) >= _MANY_ROOTS
        return transcendental.rsqrt(x) if is_long else 1 / ir.sqrt(x)

    def read(self, view: View) -> Expr:
        return view.broadcast_to(self.shape)[self.at] if view.size else ir.const(0, view.type)

    def write(self, output: View, x: Expr) -> None:
        """Fill a dense view. It has the shape of the operands, less the axes that `x` was reduced along."""
        shape = self.shape
        if not same(output.size, math.prod(shape)):
            shape = tuple(1 if index in self._reduced else size for index, size in zip(self.at, shape, strict=True))
        self.emitter.map(View.dense(output.buffer, shape), lambda *at: self._moved(x, range(len(shape)), at))

    def rescale(self, x: Expr, factors: Rescale) -> Expr:
        return ir.rescale(x, factors, self.at[-1] if factors.factors.size > 1 else 0)

    def constant(self, values: Array) -> Expr:
        return self.read(View.constant(values))

    def lookup(self, table: Array, index: Expr) -> Expr:
        return View.constant(table)[index]

    def require(self, condition: Expr, value: Expr, problem: str) -> Expr:
        return ir.require(condition, value, problem)

    def cast(self, x: Value, dtype: DType) -> Expr:
        return ir.const(x).cast(Type.of(dtype))

    def is_narrow(self, x: Expr) -> bool:
        return x.type is Type.I32

    def bitcast(self, x: Expr, dtype: DType) -> Expr:
        return x.bitcast(Type.of(dtype))

    def complex(self, real: Expr, imaginary: Expr) -> Expr:
        low, high = (part.bitcast(Type.I32).cast(Type.I64) for part in (real, imaginary))
        return low & 0xFFFFFFFF | high << 32

    def parts(self, x: Expr) -> tuple[Expr, Expr]:
        return x.cast(Type.I32).bitcast(Type.F32), (x >> 32).cast(Type.I32).bitcast(Type.F32)

    def equal(self, a: Expr, b: Value) -> Expr:
        return a.equals(b)

    def index(self, axis: int) -> Expr:
        return self.at[axis]

    def keep(self, x: Expr) -> Expr:
        kept = self._room_for(x, ())
        return self.read(self.emitter.map(kept, lambda *at: self._moved(x, range(len(self.shape)), at)))

    def reduce(self, how: Combination, x: Expr, axes: Sequence[int]) -> Expr:
        self._reduced.update(self.at[axis] for axis in axes)
        sizes = [self.shape[axis] for axis in axes]
        if not all(sizes):
            return ir.identity_of(_COMBINING[how], x.type)
        return ir.reduce(_COMBINING[how], sizes, lambda *at: self._moved(x, axes, at))

    def fold(self, step: Callable[[Expr, Expr], Expr], x: Expr, axes: Sequence[int]) -> Expr:
        self._reduced.update(self.at[axis] for axis in axes)
        result, sizes = self._room_for(x, axes), [self.shape[axis] for axis in sorted(axes)]
        with self.emitter.routine() as routine, routine.loop(result.size) as flat:
            outer = ir.unravel(flat, result.shape)

            def element(position: Expr) -> Expr:
                along = self._moved(x, sorted(axes), ir.unravel(position, sizes))
                return self._moved(along, range(len(self.shape)), outer)

            total = routine.local(element(ir.const(0)))
            if math.prod(sizes) > 1:
                with routine.loop(math.prod(sizes) - 1) as position:
                    routine.assign(total, step(total, element(position + 1)))
            routine.store(result, outer, total)
        return self.read(result)

    def window_sum(self, x: Expr, radius: int) -> Expr:
        depth = self.shape[-1]
        radius = min(radius, depth - 1)
        terms = self.emitter.compute(DType.FLOAT32, self.shape, lambda *at: self._moved(x, range(len(self.shape)), at))
        return ir.reduce(Op.ADD, [2 * radius + 1], lambda tap: terms.get([*self.at[:-1], self.at[-1] + tap - radius]))

    def _room_for(self, x: Expr, without: Sequence[int]) -> View:
        """A temporary with the axes that `x` varies along."""
        varying = x.variables.difference(self.at[axis] for axis in without)
        shape = [size if index in varying else 1 for index, size in zip(self.at, self.shape, strict=True)]
        dtype = DType.of(x.type.numpy)
        if without or not x.type.is_integer:
            return self.emitter.temporary(dtype, shape)
        narrower = (DType.UINT8, DType.INT16) if x.type is Type.I32 else ()
        return self.emitter.temporary(next((t for t in narrower if x.within(*t.limits)), dtype), shape, x.bounds)

    def _moved(self, x: Expr, axes: Sequence[int], indices: Sequence[Expr]) -> Expr:
        """`x` at other indices along `axes`."""
        moves = {self.at[axis]: index for axis, index in zip(axes, indices, strict=True) if self.at[axis].op is Op.VAR}
        return substitute(x, moves)
