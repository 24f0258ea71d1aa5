"""An operator together with its tensors: what a shape rule, a reference and a lowering rule all look at."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np

from nnkiln.graph import Array, DType, ExecutionError, Fault, ModelError, Operator, Subgraph, Tensor, UnsupportedError
from nnkiln.graph.frozen import frozen
from nnkiln.ops.state import OPERATOR, State


class ValueNeeded(Exception):
    """A shape rule needs the elements of an input that will only be known at run time."""

    def __init__(self, position: int) -> None:
        super().__init__(position)
        self.position = position


class Host(Protocol):
    """The run that an impure operator's reference is part of."""

    @property
    def state(self) -> State: ...

    def call(self, node: "Node", subgraph: int, arguments: Sequence[Array]) -> list[Array]: ...


class Constants(Sequence[Array | None]):
    """The elements of those of a node's inputs that are constants. Each is unpacked when it is first asked for."""

    def __init__(self, inputs: Sequence[Tensor | None]) -> None:
        self._inputs = inputs
        self._values: list[Array | None] = [None] * len(inputs)

    def __len__(self) -> int:
        return len(self._inputs)

    def __getitem__(self, position: Any) -> Any:
        if self._values[position] is None and (tensor := self._inputs[position]) and not tensor.is_variable:
            self._values[position] = tensor.value
        return self._values[position]

    def __iter__(self) -> Iterator[Array | None]:
        return map(self.__getitem__, range(len(self._inputs)))


@frozen(eq=False)
class Node:
    operator: Operator
    index: int  # of the operator in its subgraph
    options: Mapping[str, Any]  # the operator's own, over its definition's defaults
    inputs: tuple[Tensor | None, ...]  # with this run's shapes; None where an optional input is left out
    outputs: tuple[Tensor, ...]  # their shapes are the file's until the shape rule has run
    values: Sequence[Array | None]  # each input's elements, where they are known already
    intermediates: tuple[Tensor, ...] = ()
    subgraphs: Sequence[Subgraph] = ()  # all of the model's; empty while the model is still being built
    subgraph: int = 0  # the one that the operator is in
    host: Host | None = None  # during a run

    @property
    def name(self) -> str:
        return self.operator.name

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def input(self, position: int) -> Tensor:
        tensor = self.optional(position)
        if tensor is None:
            self.reject(f"input {position} is missing")
        return tensor

    def constant(self, position: int) -> Array | None:
        """An input's elements if they are known, and None if not."""
        return self.values[position] if position < len(self.values) else None

    def value(self, position: int) -> Array:
        """The elements of an input that the output's shape depends on. They are objects if one is a Size."""
        tensor, value = self.input(position), self.values[position]
        if tensor.sizes is not None:
            return np.array(tensor.sizes, object).reshape(tensor.shape)
        if value is None:
            raise ValueNeeded(position)
        return value

    @property
    def state(self) -> State:
        assert self.host is not None, "only an impure operator's reference has state"
        return self.host.state

    @property
    def memory_key(self) -> tuple[str, int, int]:
        return OPERATOR, self.subgraph, self.index

    def memory(self, initial: Tensor) -> Array:
        """This operator's own array, which lasts between runs. `Lowering.memory` is the same storage."""
        return self.state.array(self.memory_key, initial)

    def call(self, subgraph: int, arguments: Sequence[Array]) -> list[Array]:
        """Run a subgraph, from an impure operator's reference."""
        assert self.host is not None
        return self.host.call(self, subgraph, arguments)

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            self.reject(problem)

    def require_rank(self, tensor: Tensor, *ranks: int) -> None:
        if tensor.rank not in ranks:
            self.reject(f"{tensor} must have rank {' or '.join(map(str, ranks))}")

    def require_type(self, tensor: Tensor, *dtypes: DType) -> None:
        if tensor.dtype not in dtypes:
            self.refuse(f"{tensor} must be {' or '.join(map(str, dtypes))}")

    def require_quantized(self, *tensors: Tensor) -> None:
        """Each of `tensors` has one usable scale and a zero point within its type."""
        for tensor in tensors:
            quantization = tensor.quantization
            if quantization is None or quantization.per_channel or not 0 < quantization.scale < float("inf"):
                self.reject(f"{tensor} needs one positive scale and one zero point")
            least, greatest = tensor.dtype.limits
            if not least <= quantization.zero_point <= greatest:
                self.reject(f"{tensor} has the zero point {quantization.zero_point}, which its type cannot hold")

    def axis(self, axis: int, rank: int) -> int:
        """`axis` counted from the front."""
        self.require(-rank <= axis < rank, f"axis {axis} does not exist at rank {rank}")
        return axis % rank

    def fault(self, problem: str) -> Fault:
        return Fault(((self.subgraph, self.index, self.name),), problem)

    def reject(self, problem: str) -> NoReturn:
        """The model is wrong."""
        raise self.fault(problem).error(ModelError)

    def refuse(self, problem: str) -> NoReturn:
        """The model may be right, but nnkiln does not implement this."""
        raise self.fault(problem).error(UnsupportedError)

    def fail(self, problem: str) -> NoReturn:
        """This run's data is wrong."""
        raise self.fault(problem).error(ExecutionError)

    def __str__(self) -> str:
        return f"{self.name} (operator {self.index})"
