"""A layer runs one cell along a sequence, in one direction. A recurrent operator is one layer or two.

A state that is a variable tensor is updated in place. Any other only gives the first value, as in NNAPI, and the
operator may then list an output for the last value of each state after its usual outputs.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np

from nnkiln.graph import DType, Shape, Tensor
from nnkiln.graph.frozen import frozen
from nnkiln.ops.node import Node
from nnkiln.ops.numerics.quantized import factor_of
from nnkiln.ops.numerics.rescale import Rescale, Rounding
from nnkiln.ops.recurrent.algebra import ACTIVATIONS, CellAlgebra, Rows

HYBRID_TYPES = (DType.INT8, DType.UINT8)


@frozen
class Course:
    """The inputs that a layer reads, and in which order. An input of rank 2 is a single step."""

    sequences: tuple[int, ...] = (0,)  # the main input, and maybe an auxiliary one
    time_major: bool = True
    backward: bool = False


class Layer(ABC):
    """A subclass checks its tensors when it is made, and fills in `states` and `outputs`."""

    def __init__(self, node: Node, course: Course) -> None:
        self.node = node
        self.course = course
        self.input = node.input(course.sequences[0])
        node.require_rank(self.input, 2, 3)
        self.time_axis = 0 if course.time_major or self.input.rank == 2 else 1
        self.grid = (1, *self.input.shape[:-1])[-2:]  # time and batch, in the input's order
        self.steps, self.batch = self.grid[self.time_axis], self.grid[1 - self.time_axis]
        for sequence in map(node.input, course.sequences):
            node.require_type(sequence, self.input.dtype)
            node.require(sequence.shape[:-1] == self.input.shape[:-1], f"{sequence} is not as long as {self.input}")
            node.require(sequence.shape[-1], f"{sequence} has no features")
        self.activation: str = node.options["fused_activation_function"]
        if self.activation not in ACTIVATIONS:
            node.refuse(f"the activation {self.activation} is none of {', '.join(ACTIVATIONS)}")
        self.states: dict[int, int] = {}  # the width of each, by its position
        self.outputs: list[tuple[int, DType]] = []  # the width and the type of each

    @abstractmethod
    def project(self, m: CellAlgebra, *inputs: Rows) -> list[Rows]:
        """The work that needs no state, which is done for all steps at once."""

    @abstractmethod
    def step(self, m: CellAlgebra, projected: Sequence[Rows]) -> list[Rows]:
        """Update the states from one step's rows of what `project` gave, and return the outputs."""

    def activate(self, m: CellAlgebra, x: Rows) -> Rows:
        return ACTIVATIONS[self.activation](m, x)

    def real_vector(self, m: CellAlgebra, position: int) -> Rows:
        """Float or hybrid weights as one row of floats."""
        tensor, stored = self.node.input(position), m.vector(position)
        if tensor.dtype.is_float:
            return stored
        return m.cast(stored << 24 >> 24, DType.FLOAT32) * tensor.scale

    def is_given(self, position: int) -> bool:
        return self.node.optional(position) is not None

    def all_or_none(self, positions: Iterable[int], role: str) -> bool:
        """Whether the inputs at `positions` are there."""
        given = set(map(self.is_given, positions))
        self.node.require(len(given) == 1, f"only some of its {role} are given")
        return given.pop()

    def size_of(self, position: int, axis: int) -> int:
        """One size of a matrix of weights."""
        tensor = self.node.input(position)
        self.node.require_rank(tensor, 2)
        self.node.require(tensor.size, f"{tensor} is empty")
        return tensor.shape[axis]

    def expect(self, positions: Iterable[int], shape: Shape, *dtypes: DType) -> None:
        """Check weights. Those of 8 or 16 bits need one scale, since LiteRT's cells use no more."""
        for tensor in map(self.node.input, positions):
            self.node.require(tensor.shape == shape, f"{tensor} must have the shape {list(shape)}")
            self.node.require_type(tensor, *dtypes)
            if tensor.dtype.bits <= 16:
                self.node.require_quantized(tensor)

    def weight_type(self, position: int) -> DType:
        """The type that all matrices of a float or hybrid layer share."""
        self.node.require_type(self.node.input(position), DType.FLOAT32, *HYBRID_TYPES)
        return self.node.input(position).dtype

    def add_state(self, position: int, width: int, dtype: DType) -> Tensor:
        tensor = self.node.input(position)
        self.node.require_type(tensor, dtype)
        self.node.require(
            tensor.size == self.batch * width, f"the state {tensor} must hold {self.batch} row(s) of {width}"
        )
        if dtype.is_integer:
            self.node.require_quantized(tensor)
        self.states[position] = width
        return tensor

    def factor(self, real: float | np.floating, rounding: Rounding = Rounding.TWICE) -> Rescale:
        return factor_of(self.node, float(real), rounding)

    def power_of_two(self, tensor: Tensor, least: int, greatest: int) -> int:
        """The exponent of a scale that must be close to a power of two."""
        self.node.require_quantized(tensor)
        exponent = round(math.log2(tensor.scale))
        if abs(math.log2(tensor.scale) - exponent) >= 1e-3 or not least <= exponent <= greatest:
            allowed = f"2^{least}" if least == greatest else f"a power of two from 2^{least} to 2^{greatest}"
            self.node.refuse(f"the scale of {tensor} must be {allowed}, not {tensor.scale}")
        return exponent


@frozen
class Recurrence:
    """The layers of one operator, and how their results become its outputs."""

    layers: tuple[Layer, ...]
    merged: bool = False  # the layers' outputs lie side by side in one
    last_only: bool = False  # the outputs hold just the last step

    @property
    def columns(self) -> list[tuple[int, DType]]:
        """The width and the type of each output that is not a state."""
        outputs = [output for layer in self.layers for output in layer.outputs]
        return [(sum(width for width, _ in outputs), outputs[0][1])] if self.merged else outputs

    @property
    def states(self) -> list[int]:
        return [position for layer in self.layers for position in layer.states]

    def returned_states(self, node: Node) -> list[int]:
        return self.states if len(node.outputs) > len(self.columns) else []

    def shapes(self, node: Node) -> list[Shape]:
        first = self.layers[0]
        leading = list(first.input.shape[:-1])
        if self.last_only:
            node.require(first.steps, f"{first.input} has no last step")
            leading[first.time_axis] = 1
        variables = [node.operator.inputs[p] for p in self.states if node.input(p).is_variable]
        shared = any(node.operator.inputs.count(number) > 1 for number in variables)
        node.require(not shared, "one variable tensor serves as a state and as another input")
        results = [((*leading, width), dtype) for width, dtype in self.columns]
        results += [(state.shape, state.dtype) for state in map(node.input, self.returned_states(node))]
        for output, (_, dtype) in zip(node.outputs, results, strict=False):
            node.require_type(output, dtype)
        return [shape for shape, _ in results]
