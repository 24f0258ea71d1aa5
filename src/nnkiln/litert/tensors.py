"""LiteRT's view of one subgraph: numbered tensors that are resized, allocated, filled, and then invoked on.

LiteRT raises ValueError for a bad argument and RuntimeError for a failed step. InputError and ExecutionError are those.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnkiln.graph import Array, DType, Error, ExecutionError, InputError, Shape, Tensor, memory
from nnkiln.litert.details import Details, tensor_details
from nnkiln.litert.engines import Engines, Recording
from nnkiln.ops.state import State
from nnkiln.runtime.arguments import convert, shared_array
from nnkiln.runtime.direct import Direct, decline
from nnkiln.runtime.engine import Engine
from nnkiln.transform.exposing import inner_tensors, with_more_outputs

_copy = np.ndarray.copy
_MOST_REPLAYS = 2  # of one call. A program that asks for more tensors may want all, and one replay then gives them.
_MOST_REMEMBERED = 64  # sets of input sizes
_Route: TypeAlias = Callable[[tuple[Array, ...]], list[Array] | None]


class _Prepared(NamedTuple):
    """What the engine has made of some input sizes."""

    tensors: Sequence[Tensor]
    ends: dict[int, Shape]  # of the inputs and outputs
    nbytes: int  # of those
    is_fixed: bool  # the outputs have those shapes, and an array each
    direct: Direct
    route: _Route | None


class Tensors:
    def __init__(self, engines: Engines, index: int, keeps_all: bool = False) -> None:
        self._engines, self._index = engines, index
        self._subgraph = subgraph = engines.model.subgraphs[index]
        self._engine: Engine | None = None
        self._planned: Sequence[Tensor] = subgraph.tensors
        self._resized: dict[int, Shape] = {}  # since the last allocation
        self._prepared: dict[tuple[Shape, ...], _Prepared] = {}
        self._arrays: dict[int, Array] = {}
        self.at_hand: dict[int, Array] = {}  # the same, while they hold numbers and are all that there is to know
        self._is_allocated = False
        self._direct: Direct = decline
        self._route: _Route | None = None
        self._inputs: tuple[Array, ...] = ()
        self._outputs: list[Array] | None = None  # that the engine can write straight to
        self._variables = [number for number, tensor in enumerate(subgraph.tensors) if tensor.is_variable]
        # An inner tensor that is asked for is computed by a replay of the last call, and is an output of later ones.
        self._kept: list[int] = []
        self._asked: list[int] = []  # since the last call
        self._replayed: dict[int, Array] = {}
        self._recording: Recording | None = None  # that ends with the last call
        self._has_run = self._has_results = self.holds_last_inputs = False  # ever, and since the last allocation
        self._needs_preamble = True
        self._keep(self._inner if keeps_all else [])

    @cached_property
    def _inner(self) -> list[int]:
        return inner_tensors(self._engines.model, self._index)

    def _keep(self, numbers: Sequence[int]) -> None:
        self._kept = sorted([*self._kept, *numbers])
        self._subgraph = subgraph = with_more_outputs(self._engines.model, self._index, self._kept).subgraphs[
            self._index
        ]
        self._engine, self._prepared = None, {}
        ends = (subgraph.tensors[number] for number in (*subgraph.inputs, *subgraph.outputs))
        self._has_plain_ends = not any(tensor.is_variable or tensor.dtype.numpy.hasobject for tensor in ends)

    def __len__(self) -> int:
        return len(self._subgraph.tensors)

    def details(self, index: int) -> Details:
        return tensor_details(self._tensor(index), index, self._shape(index))

    def resize(self, index: int, size: Any, strict: bool) -> None:
        tensor, sizes = self._tensor(index), np.array(size, np.int32)
        if sizes.ndim != 1:
            raise InputError(f"Shape should be 1D instead of {sizes.ndim}.")
        shape, present = tuple(sizes.tolist()), self._shape(index)
        if shape and min(shape) < 0:
            raise InputError(f"Cannot resize tensor {index} to {list(shape)}: a size is negative.")
        allowed = tensor.shape_signature or present
        if strict and (
            len(shape) != len(allowed) or any(a not in (-1, s) for a, s in zip(allowed, shape, strict=True))
        ):
            raise ExecutionError(f"Cannot resize tensor {index} to {list(shape)}: its signature is {list(allowed)}.")
        if shape == present:
            return
        if tensor.data is not None:
            raise ExecutionError(f"Cannot resize tensor {index}: it is a constant.")
        self._resized[index], self._is_allocated, self._route, self.at_hand = shape, False, None, {}
        self._engines.recording = None

    def allocate(self) -> None:
        if not self._is_allocated:
            self._bind()
            self._replayed, self._has_results, self._needs_preamble = {}, False, True
            self.reset_variables()

    def _bind(self) -> None:
        subgraph, arrays = self._subgraph, self._arrays
        shapes = tuple(map(self._shape, subgraph.inputs))
        self._planned, ends, nbytes, is_fixed, direct, route = self._prepared.get(shapes) or self._prepare(shapes)
        memory.require(nbytes, "the interpreter's inputs and outputs")
        for number, shape in ends.items():
            if number not in arrays or arrays[number].shape != shape:
                arrays[number] = _blank(subgraph.tensors[number], shape)
        self._inputs = tuple(map(arrays.__getitem__, subgraph.inputs))
        self._outputs = list(map(arrays.__getitem__, subgraph.outputs)) if is_fixed else None
        self._resized, self._is_allocated, self._direct, self._route = {}, True, direct, route
        self.at_hand = arrays if self._has_plain_ends else {}

    def _prepare(self, shapes: tuple[Shape, ...]) -> _Prepared:
        subgraph, numbers = self._subgraph, (*self._subgraph.inputs, *self._subgraph.outputs)
        try:
            engine = self._engine = self._engine or self._engines.make(self._index, self._kept)
            stage = engine.prepare(shapes)
        except Error as error:
            raise ExecutionError(str(error)) from error
        tensors = stage.walk.tensors if stage else self._planned
        counted = stage.pause.counted if stage and stage.pause else ()
        ends = {n: tensors[n].shape if stage and n not in counted else self._shape(n) for n in numbers}
        nbytes = sum(subgraph.tensors[number].with_shape(shape).nbytes for number, shape in ends.items())
        is_fixed = bool(stage and not stage.unresolved) and len({*subgraph.outputs}) == len(subgraph.outputs)
        route = engine.bare_route(stage) if stage else None
        prepared = _Prepared(tensors, ends, nbytes, is_fixed, engine.direct, route)
        if stage and engine.turns is None:  # or the state may change the shapes
            self._prepared = (self._prepared if len(self._prepared) < _MOST_REMEMBERED else {}) | {shapes: prepared}
        return prepared

    def invoke(self) -> None:
        if self._needs_preamble:
            recording = self._recording
            if recording and recording.room and recording is self._engines.recording:
                recording.room -= 1
                recording.calls.append([*map(_copy, self._inputs)])
            elif self._is_allocated:
                self._preamble()
        self.holds_last_inputs = True
        engine, arrays, outputs = self._engine, self._arrays, self._subgraph.outputs
        try:
            if self._route and (results := self._route(self._inputs)) is not None:
                position = 0
                for result in results:
                    if outputs[position] not in self._subgraph.inputs:
                        arrays[outputs[position]] = result
                    position += 1  # noqa: SIM113 (cheaper than zip or enumerate)
                return
            if engine is None or not self._is_allocated:
                raise ExecutionError("Invoke called on model that is not ready. Call allocate_tensors() first.")
            if self._outputs is not None and self._direct(self._inputs, self._outputs) is not None:
                return
            results, self._direct = engine.run(self._inputs), engine.direct
        except ExecutionError:
            raise
        except Error as error:
            raise ExecutionError(str(error)) from error
        for number, result in zip(outputs, results, strict=True):
            if arrays[number].shape == result.shape:
                arrays[number][...] = result
            else:
                arrays[number], self._outputs = result, None

    def _preamble(self) -> None:
        """Keeps what has been asked for, and records the call if its inputs alone might not repeat it.

        A program that gives the next inputs before it reads a tensor does so from its first call, so that is recorded.
        """
        if self._asked:
            self._keep(self._asked)
            self._asked, self._replayed, self._is_allocated = [], {}, False
            self._bind()
        assert self._engine is not None
        is_stateful, self._has_results = self._engine.survey.is_stateful, True
        if self._has_run and not is_stateful:
            self._recording, self._needs_preamble = None, False
        else:
            self._recording = Recording(self._engine.state, self._inputs)
            self._engines.recording, self._has_run = self._recording if is_stateful else None, True

    def _recall(self, index: int) -> Array:
        """An inner tensor as the last call computed it."""
        engine, recording, tensor = self._engine, self._recording, self._tensor(index)
        assert engine is not None
        if index not in self._asked:
            self._asked.append(index)
            self._needs_preamble, self._engines.recording = True, None
        if index not in self._replayed and not self._has_results:
            self._replayed[index] = _blank(tensor, self._shape(index))
        if index not in self._replayed:
            if recording and recording.state:
                state, calls = recording.state, recording.calls
            elif self.holds_last_inputs and not engine.survey.is_stateful:
                state, calls = State(), [self._inputs]
            else:
                raise InputError(
                    f"Tensor {index} {tensor.name!r} was not kept, and the inputs or the state have changed since it "
                    "was computed. It is kept from the next invoke() on."
                )
            wanted = self._inner if len(self._asked) > _MOST_REPLAYS else [*self._kept, *self._asked]
            try:
                self._replayed = self._engines.replay(self._index, wanted, state, calls)
            except Error as error:
                self._asked.remove(index)
                raise ExecutionError(f"Tensor {index} {tensor.name!r} cannot be kept: {error}") from error
        return self._replayed[index]

    def reset_variables(self) -> None:
        """Variable tensors only: LiteRT leaves resource variables as they are."""
        if self._engine is not None and self._variables:
            self._engines.recording = None
            self._engine.state.forget([(self._engine.index, number) for number in self._variables])

    def array(self, index: int) -> Array:
        """The tensor's own storage."""
        tensor, array = self._tensor(index), self._arrays.get(index)
        if tensor.is_variable and self._engine is not None and index not in self._subgraph.inputs:
            return self._engine.state.array((self._engine.index, index), tensor)
        if array is not None and array.shape == self._shape(index):
            return array
        if tensor.value is not None:
            return tensor.value
        if not self._is_allocated:
            raise InputError(f"Tensor {index} {tensor.name!r} is unallocated. Call allocate_tensors() first.")
        if index not in self._inner:
            raise InputError(f"Tensor data is null: no operator gives tensor {index} {tensor.name!r} a lasting value.")
        return self._recall(index)

    @property
    def engine(self) -> Engine | None:
        """None until the tensors are allocated."""
        return self._engine if self._is_allocated else None

    @property
    def arrays(self) -> Mapping[int, Array]:
        return self._arrays

    def storage(self, index: int) -> tuple[Shape, Array | None]:
        """A tensor's shape, and its memory if it has any now."""
        tensor, shape = self._tensor(index), self._shape(index)
        is_there = tensor.data is not None or (self._is_allocated and (tensor.is_variable or index in self._arrays))
        return shape, np.require(self.array(index), requirements="C") if is_there else None

    def keep(self, index: int) -> None:
        """Make an inner tensor an output at once, for a caller whose runs go past `invoke`.

        Without state, it starts with the value that follows from the present inputs.
        """
        if index in self._kept or index not in self._inner:
            return
        self._keep([index])
        if self._is_allocated:
            self._is_allocated = False
            self._bind()
            if self._engine and not self._engine.survey.is_stateful:
                with suppress(Error):  # the inputs may not be filled in yet
                    self._arrays[index] = self._engine.run(self._inputs)[self._subgraph.outputs.index(index)]
                    self._bind()

    def lend(self, index: int) -> Array:
        """The same, for a caller who may write to it."""
        array = self.array(index)
        if index in self._subgraph.inputs:
            self.holds_last_inputs = False
        elif index in self._variables:
            self._engines.recording = None
        return array

    def get(self, index: int) -> Any:
        """A copy of the tensor; a NumPy scalar if it is one number."""
        array = self.array(index)
        return array.copy() if array.ndim or array.dtype.hasobject else array[()]

    def set(self, index: int, value: Any) -> None:
        target = self.lend(index)
        if type(value) is not np.ndarray or value.dtype != target.dtype or target.dtype.hasobject:
            value = self._converted(index, value)
        if value.shape != target.shape:
            raise InputError(
                f"Cannot set tensor: Dimension mismatch. Got {list(value.shape)} but expected {list(target.shape)} "
                f"for input {index}, name: {self._tensor(index).name}"
            )
        try:
            target[...] = value
        except ValueError:
            raise InputError(f"Cannot set tensor {index}: it is a constant.") from None

    def _converted(self, index: int, value: Any) -> Array:
        tensor = self._tensor(index)
        if isinstance(value, np.ndarray) and value.dtype.kind == "S" and not value.ndim:
            value = value.tobytes()  # with its trailing null bytes
        try:
            is_text = tensor.dtype is DType.STRING
            array = convert(value, tensor.dtype.numpy) if is_text else np.asarray(shared_array(value))
        except (TypeError, ValueError) as error:
            raise InputError(f"Cannot set tensor {index}, name: {tensor.name}: {error}") from None
        if array.dtype != tensor.dtype.numpy:
            raise InputError(
                f"Cannot set tensor: Got value of type {array.dtype.name.upper()} but expected type "
                f"{tensor.dtype.name} for input {index}, name: {tensor.name}"
            )
        return array

    def _shape(self, index: int) -> Shape:
        if index in self._resized:
            return self._resized[index]
        return self._arrays[index].shape if index in self._arrays else self._planned[index].shape

    def _tensor(self, index: int) -> Tensor:
        if not 0 <= index < len(self._subgraph.tensors):
            raise InputError(f"Invalid tensor index {index} exceeds max tensor index {len(self) - 1}")
        return self._subgraph.tensors[index]


def _blank(tensor: Tensor, shape: Shape) -> Array:
    dtype = tensor.dtype.numpy
    return np.full(shape, b"", object) if dtype.hasobject else np.zeros(shape, dtype)
