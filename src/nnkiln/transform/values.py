"""A subgraph under construction, and its tensors as values that arithmetic can be written on.

A size that only a run can tell is stored as 1, and marked in the tensor's `shape_signature`.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from nnkiln.graph import (
    OMITTED,
    Array,
    DType,
    ExecutionError,
    ModelError,
    Operator,
    Quantization,
    Shape,
    Subgraph,
    Tensor,
)
from nnkiln.graph.frozen import frozen
from nnkiln.graph.limits import MAX_RANK
from nnkiln.ops.builder import GraphBuilder
from nnkiln.ops.effort import evaluate
from nnkiln.ops.node import Node, ValueNeeded
from nnkiln.ops.registry import bind, definition_of, output_shapes

Sizes: TypeAlias = tuple[int | None, ...] | None  # None for a size, or for the rank, that is not known
Argument: TypeAlias = "Value | ArrayLike | None"

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_SHAPE_POSITIONS = {"RESHAPE": 1, "BROADCAST_TO": 1, "FILL": 0, "TRANSPOSE_CONV": 0}  # of the output's shape
_ELEMENTWISE = frozenset(
    {"ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "PRELU", "RELU", "RELU6", "RELU_N1_TO_1", "LOGISTIC", "TANH"}
    | {"HARD_SWISH", "ELU", "ABS", "NEG", "EXP", "SQRT", "RSQRT", "CAST", "QUANTIZE", "DEQUANTIZE"}
)


def element(dtype: DType, scale: float = 0.0, zero_point: int = 0) -> Tensor:
    """A tensor that stands for a type and a quantisation."""
    return Tensor("", dtype, (), Quantization.of(scale, zero_point) if scale else None)


FLOAT, INTEGER, BOOLEAN = element(DType.FLOAT32), element(DType.INT32), element(DType.BOOL)


def is_static(tensor: Tensor) -> bool:
    return tensor.has_rank and tensor.shape_signature is None


def with_sizes(tensor: Tensor, sizes: Sizes) -> Tensor:
    guesses = tensor.shape if sizes and tensor.rank == len(sizes) else (1,) * len(sizes or ())
    shape = tuple(guess if size is None else size for size, guess in zip(sizes or (), guesses, strict=True))
    signature = tuple(-1 if size is None else size for size in sizes) if sizes and None in sizes else None
    return replace(tensor, shape=shape, shape_signature=signature, has_rank=sizes is not None)


@frozen
class Value:
    builder: "ValueBuilder"
    index: int

    __array_ufunc__ = None  # an array on the left of an operator leaves the work to the value

    @property
    def tensor(self) -> Tensor:
        return self.builder.tensors[self.index]

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def is_quantized(self) -> bool:
        return self.tensor.quantization is not None and self.dtype is not DType.INT32

    @property
    def sizes(self) -> Sizes:
        tensor = self.tensor
        if tensor.shape_signature is None:
            return tensor.shape if tensor.has_rank else None
        return tuple(None if size < 0 else size for size in tensor.shape_signature)

    def apply(self, name: str, *others: Argument, like: Tensor | None = None, **options: Any) -> "Value":
        """The output of an operator that takes this value first. It has this value's type, or that of `like`."""
        return self.builder.emit(name, [self, *others], [like or self.tensor], **options)[0]

    def cast(self, dtype: DType) -> "Value":
        """The stored numbers in another type, whatever the quantisation says."""
        return self if dtype is self.dtype else self.apply("CAST", like=element(dtype))

    def real(self) -> "Value":
        return self.apply("DEQUANTIZE", like=FLOAT) if self.is_quantized else self

    def quantized(self, like: Tensor) -> "Value":
        """The same real numbers in the type and scale of `like`, if that is quantised."""
        is_there = (like.dtype, like.quantization) == (self.dtype, self.tensor.quantization)
        if is_there or like.quantization is None or like.dtype is DType.INT32:
            return self
        if like.dtype is not DType.UINT16:
            return self.apply("QUANTIZE", like=like)
        steps = (self.real() / like.scale + (like.zero_point + 0.5)).clamp(*like.dtype.limits)
        return steps.apply("CAST", like=like)  # QUANTIZE does not give uint16

    def shape(self) -> "Value":
        if is_static(self.tensor):
            return self.builder.constant_value(np.array(self.tensor.shape, np.int32))
        return self.apply("SHAPE", like=INTEGER, out_type=DType.INT32)

    def reshape(self, *shape: int) -> "Value":
        return self.apply("RESHAPE", np.array(shape, np.int32))

    def transpose(self, *axes: int) -> "Value":
        twins = self.builder.nhwc_twins
        if axes == TO_NHWC and self in twins:
            return twins[self]
        result = self if list(axes) == sorted(axes) else self.apply("TRANSPOSE", axes)
        if axes == TO_NCHW:
            twins[result] = self
        return result

    def split(self, parts: int, axis: int) -> list["Value"]:
        return self.builder.emit("SPLIT", [axis, self], [self.tensor] * parts, num_splits=parts)

    def join(self, *others: "Value", axis: int) -> "Value":
        return self.apply("CONCATENATION", *others, axis=axis)

    def take(self, indices: Argument, axis: int = 0) -> "Value":
        return self.apply("GATHER", indices, axis=axis)

    def crop(self, before: Sequence[int], after: Sequence[int]) -> "Value":
        """Without so many elements at the two ends of each axis."""
        if not any(before) and not any(after):
            return self
        whole = sum(1 << axis for axis, width in enumerate(after) if not width)
        return self.apply("STRIDED_SLICE", before, [-width for width in after], [1] * len(before), end_mask=whole)

    def reduce(self, name: str, *axes: int, keep: bool = False) -> "Value":
        return self.apply(name, axes, keep_dims=keep)

    def compare(self, name: str, other: Argument) -> "Value":
        return self.apply(name, self._alike(other), like=BOOLEAN)

    def where(self, condition: "Value", otherwise: Argument) -> "Value":
        return condition.apply("SELECT_V2", self, self._alike(otherwise), like=self.tensor)

    def maximum(self, other: Argument) -> "Value":
        return self.apply("MAXIMUM", self._alike(other))

    def minimum(self, other: Argument) -> "Value":
        return self.apply("MINIMUM", self._alike(other))

    def clamp(self, low: Argument, high: Argument) -> "Value":
        return self.maximum(low).minimum(high)

    def __add__(self, other: Argument) -> "Value":
        return self.apply("ADD", self._alike(other))

    def __sub__(self, other: Argument) -> "Value":
        return self.apply("SUB", self._alike(other))

    def __rsub__(self, other: ArrayLike) -> "Value":
        return self._alike(other) - self

    def __mul__(self, other: Argument) -> "Value":
        return self.apply("MUL", self._alike(other))

    def __truediv__(self, other: Argument) -> "Value":
        return self.apply("DIV", self._alike(other))

    def __rtruediv__(self, other: ArrayLike) -> "Value":
        return self._alike(other) / self

    def __invert__(self) -> "Value":
        return self.apply("LOGICAL_NOT")

    def __and__(self, other: "Value") -> "Value":
        return self.apply("LOGICAL_AND", other)

    def __abs__(self) -> "Value":
        return self.apply("ABS")

    def _alike(self, other: Argument) -> "Value":
        return other if isinstance(other, Value) else self.builder.constant_value(np.array(other), self.tensor)


def _guessed_shape(name: str, inputs: Sequence[Value]) -> Shape | None:
    """A shape of the right rank for an output whose sizes only a run can tell.

    To LiteRT a tensor without a rank is a scalar, and its SELECT_V2 keeps that shape if it selects a single element.
    """
    if name == "RANGE":
        return (1,)
    if name in ("TOPK_V2", "TILE", "SLICE", "PAD", "PADV2") and inputs[0].tensor.has_rank:
        return inputs[0].tensor.shape
    if name not in _SHAPE_POSITIONS or len(inputs) <= _SHAPE_POSITIONS[name]:
        return None
    wanted = inputs[_SHAPE_POSITIONS[name]].tensor
    if wanted.value is not None:
        return tuple(max(int(size), 1) for size in wanted.value.flat)
    return (1,) * wanted.size if is_static(wanted) and wanted.size <= MAX_RANK else None


class ValueBuilder(GraphBuilder):
    def __init__(self, name: str = "") -> None:
        super().__init__(name)
        self.pinned: set[Operator] = set()  # these stay, whether or not an output needs them
        self.nhwc_twins: dict[Value, Value] = {}  # so that transposes between NCHW layers cancel

    def record(self, operator: Operator) -> None:
        """Add `operator` as it is, unchecked."""
        self.operators.append(operator)

    def constant_value(self, array: ArrayLike, like: Tensor | None = None) -> Value:
        """Without `like`, numbers become int32 or float32."""
        array = np.asarray(array)
        like = like or {"f": FLOAT, "b": BOOLEAN}.get(array.dtype.kind, INTEGER)
        return Value(self, self.constant(array.astype(like.dtype.numpy, copy=False), like.dtype, like.quantization))

    def emit(
        self,
        name: str,
        arguments: Sequence[Argument],
        like: Sequence[Tensor],
        intermediates: Sequence[Tensor] = (),
        **options: Any,
    ) -> list[Value]:
        """Add an operator, or just its results if its inputs are constants. Outputs take their types from `like`."""
        inputs = [x if x is None or isinstance(x, Value) else self.constant_value(x) for x in arguments]
        given = [x for x in inputs if x is not None]
        if name in _ELEMENTWISE and (twins := self._in_nhwc(given)):
            return [self.emit(name, twins, like, **options)[0].transpose(*TO_NCHW)]
        label = name.rpartition(":")[2].lower()
        outputs = tuple(
            self.add(Tensor(f"{label}_{len(self.tensors)}", t.dtype, (), t.quantization, has_rank=False)) for t in like
        )
        numbers = tuple(OMITTED if x is None else x.index for x in inputs)
        operator = Operator(name, numbers, outputs, options, intermediates=tuple(map(self.add, intermediates)))
        node = bind(operator, len(self.operators), self.tensors)
        if not (self._infer(node, given) and self._fold(node, given)):
            self.record(operator)
        return [Value(self, number) for number in outputs]

    def copy(self, value: Value) -> Value:
        """The same elements in a tensor that an operator writes."""
        shape, number = value.shape(), self.add(replace(value.tensor, data=None))
        self.record(Operator("RESHAPE", (value.index, shape.index), (number,)))
        return Value(self, number)

    def needed(self, outputs: Sequence[Value]) -> list[Operator]:
        """The operators that `outputs` depend on, in order."""
        read, kept = {output.index for output in outputs}, []
        for operator in reversed(self.operators):
            if operator in self.pinned or not read.isdisjoint(operator.outputs):
                read.update(operator.inputs)
                kept.append(operator)
        return kept[::-1]

    def pruned(self, outputs: Sequence[Value]) -> Subgraph:
        """The subgraph without what `outputs` do not need."""
        kept = self.needed(outputs)
        used = {number for op in kept for number in (*op.inputs, *op.outputs, *op.intermediates)}
        order = sorted({*used, *self.inputs, *(output.index for output in outputs)} - {OMITTED})
        numbers = {old: new for new, old in enumerate(order)} | {OMITTED: OMITTED}

        def renumbered(olds: Sequence[int]) -> tuple[int, ...]:
            return tuple(numbers[old] for old in olds)

        operators = tuple(
            replace(
                op,
                inputs=renumbered(op.inputs),
                outputs=renumbered(op.outputs),
                intermediates=renumbered(op.intermediates),
            )
            for op in kept
        )
        ends = renumbered(self.inputs), renumbered([output.index for output in outputs])
        return Subgraph(tuple(self.tensors[number] for number in order), operators, *ends, self.name)

    def _in_nhwc(self, inputs: Sequence[Value]) -> list[Value]:
        """The inputs of an element-wise operator in NHWC, if that takes no transpose at run time."""
        if not any(x in self.nhwc_twins for x in inputs):
            return []
        twins = []
        for x in inputs:
            if x in self.nhwc_twins:
                twins.append(self.nhwc_twins[x])
            elif x.tensor.value is not None and x.tensor.rank <= 4:
                array = x.tensor.value.reshape((1,) * (4 - x.tensor.rank) + x.tensor.shape)
                twins.append(self.constant_value(array.transpose(TO_NHWC), x.tensor))
            else:
                return []
        return twins

    def _infer(self, node: Node, inputs: Sequence[Value]) -> bool:
        """Check the operator and give its outputs what is known of their shapes. Returns whether that is all."""
        is_exact = all(is_static(x.tensor) for x in inputs)
        shapes = None
        try:
            if all(x.tensor.has_rank for x in inputs):
                shapes = output_shapes(node)
        except ValueNeeded:
            pass
        except ModelError:
            if is_exact:  # a guessed size need not suit the operator
                raise
        if shapes is None:
            shapes, is_exact = [_guessed_shape(node.name, inputs)] * len(node.outputs), False
        for number, shape in zip(node.operator.outputs, shapes, strict=True):
            if shape is not None:
                sizes = shape if is_exact or node.name == "SHAPE" else (None,) * len(shape)
                self.tensors[number] = with_sizes(self.tensors[number].with_shape(shape), sizes)
        return is_exact and None not in shapes

    def _fold(self, node: Node, inputs: Sequence[Value]) -> bool:
        """Compute an operator on constants now, unless that would make the model larger."""
        if any(x.tensor.data is None or x.tensor.is_variable for x in inputs) or not definition_of(node.name).pure:
            return False
        outputs = node.operator.outputs
        if not 0 < sum(self.tensors[number].size for number in outputs) <= sum(x.tensor.size for x in inputs):
            return False
        results: list[Array] = []
        with suppress(ExecutionError):  # it may be in a branch that never runs
            results = evaluate(node)
        for number, result in zip(outputs, results, strict=False):
            self.tensors[number] = self.tensors[number].with_value(result)
        return bool(results)
