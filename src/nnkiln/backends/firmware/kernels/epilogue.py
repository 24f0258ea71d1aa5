"""From finished sums to stored outputs, one at a time or, with Helium, four channels in a vector."""

from collections.abc import Callable, Sequence

import numpy as np

from nnkiln.backends.firmware.rescaling import rounds_twice, signed_rescales, with_scalar_rescales
from nnkiln.codegen.llvm.builder import Value
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.lanes import Lanes
from nnkiln.codegen.llvm.stores import store
from nnkiln.compiler.ir import Buffer, Expr, Filter, Op, Type, load, per_channel, variable
from nnkiln.compiler.ir.rewrite import stride_along, substitute, walk
from nnkiln.graph import Array, DType

Narrow = Callable[[Expr], Expr]


class Epilogue:
    def __init__(self, kernel: Filter, narrow: Narrow) -> None:
        self._kernel, self._narrow = kernel, narrow
        self._scalar = narrow(with_scalar_rescales(kernel.value))

    def _at(self, pixel: Sequence[Expr], channel: Expr) -> dict[Expr, Expr]:
        return dict(zip(self._kernel.indices, (*pixel, channel), strict=True))

    def store(self, scope: Evaluator, pixel: Sequence[Expr], first_channel: Expr, sums: Sequence[Value]) -> None:
        kernel = self._kernel
        for number, value in enumerate(sums):
            total = variable(Type.I32, kernel.accumulator.bounds)
            scope.known[total] = value
            place = self._at(pixel, first_channel + number) | {kernel.accumulator: total}
            store(scope, kernel.output.buffer, substitute(kernel.offset, place), substitute(self._scalar, place))

    @property
    def suits_vectors(self) -> bool:
        kernel = self._kernel
        channel = kernel.indices[3]

        def suits(node: Expr) -> bool:
            if not node.variables & {channel, kernel.accumulator}:
                return True
            if node.op is Op.LOAD and (
                stride_along(node.args[0], channel) != 1 or node.args[0].variables & {kernel.accumulator}
            ):
                return False
            if node.op is Op.RESCALE:
                return rounds_twice(node) and node.attr.fixed_point[0].min() >= 0
            return node.type in (Type.I32, Type.BOOL) and node.op not in (Op.FLOOR_DIV, Op.MOD, Op.REDUCE)

        return kernel.output.strides[3] == 1 and all(map(suits, walk(kernel.value)))

    def store_vector(self, scope: Evaluator, pixel: Sequence[Expr], first_channel: Expr, sums: Value) -> None:
        kernel, lanes = self._kernel, Lanes.natural(sums.lanes)
        inner = scope.scope(lanes=lanes)
        # An expression is a vector if it depends on the lane, so the sums pose as a load.
        total = load(Buffer(DType.INT32, sums.lanes, promised_bounds=kernel.accumulator.bounds), lanes.index)
        inner.known[total] = sums
        place = self._at(pixel, first_channel + lanes.index) | {kernel.accumulator: total}
        value = self._narrow(substitute(kernel.value, place))
        signed = signed_rescales(value)
        for node in walk(value):
            if node.op is Op.RESCALE and inner.is_vector(node):
                inner.known[node] = self._rescaled(inner, node, node.attr in signed)
        store(inner, kernel.output.buffer, substitute(kernel.offset, place), value)

    def _rescaled(self, scope: Evaluator, node: Expr, is_signed: bool) -> Value:
        """VQRDMULH is the first rounding. VRSHL rounds ties up, so values below zero first lose one."""
        b, (multiplier, shift) = scope.b, node.attr.fixed_point

        def row(values: Array) -> Value:
            return scope.vector(self._narrow(per_channel(values, node.args[1], Type.I32)))

        x, right = scope.vector(node.args[0]), row(np.minimum(shift, 0))
        if shift.max() > 0:
            x = b.binary("shl", x, row(np.maximum(shift, 0)))
        high = b.call("llvm.arm.mve.vqrdmulh.v4i32", "i32", 4, x, row(multiplier))
        if is_signed:
            high = b.binary(
                "add", high, b.binary("ashr", high if shift.max() < 0 else b.binary("and", high, right), 31)
            )
        options = (Value("i32", 1, flag) for flag in ("0", "1", "0"))  # not saturating, rounding, signed
        return b.call("llvm.arm.mve.vshl.vector.v4i32.v4i32", "i32", 4, high, right, *options)
