"""LiteRT's `CompiledModel`, with the same names, arguments and exception types. Its failures are RuntimeErrors."""

import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nnkiln.backends import reference
from nnkiln.backends.cpu.memory import aligned_zeros
from nnkiln.formats import Source, load
from nnkiln.graph import Array, BackendError, Error, ExecutionError, InputError, Shape, Signature, Tensor, memory
from nnkiln.graph.model import subgraph_at, usable_signatures
from nnkiln.litert.options import Environment, HardwareAccelerator, Options, settings_to_try
from nnkiln.litert.tensor_buffer import TensorBuffer
from nnkiln.runtime import FallbackWarning
from nnkiln.runtime.arguments import describe, is_dense, shared_array, spelled
from nnkiln.runtime.engine import Engine, SharedCode

_UNNAMED = "<placeholder signature>"  # LiteRT's key in a model that has no signatures
_HOST_MEMORY = 1


class CompiledModel:
    """Runs a model on the caller's buffers. Like LiteRT's, one is for one thread at a time."""

    def __init__(self, code: SharedCode, environment: Environment) -> None:
        """Programs get one from `from_file` or `from_buffer`."""
        self._environment = environment
        signatures: Sequence[Signature | None] = usable_signatures(code.model)
        engines: list[Engine] = []
        self._open: list[_Entry] | None = [_Entry(code, each, engines) for each in signatures or [None]]
        self._open[0].shapes()  # which compiles it; the others wait until they are used

    @classmethod
    def from_file(
        cls,
        model_path: str | os.PathLike[str],
        hardware_accel: HardwareAccelerator | None = None,
        environment: Environment | None = None,
        options: Options | None = None,
    ) -> "CompiledModel":
        return cls._from(os.fsdecode(model_path), hardware_accel, environment, options)

    @classmethod
    def from_buffer(
        cls,
        model_data: bytes,
        hardware_accel: HardwareAccelerator | None = None,
        environment: Environment | None = None,
        options: Options | None = None,
    ) -> "CompiledModel":
        return cls._from(model_data, hardware_accel, environment, options)

    @classmethod
    def _from(
        cls,
        source: Source,
        wanted: HardwareAccelerator | None,
        environment: Environment | None,
        options: Options | None,
    ) -> "CompiledModel":
        if options is not None and wanted is not None:
            raise InputError("Pass either options or hardware_accel, not both.")
        environment = (environment or Environment.create()).capsule
        folder = Path(name) if (name := environment.options.compiler_cache_dir) else None
        *better, last = settings_to_try(options or Options(HardwareAccelerator.CPU if wanted is None else wanted))
        with _as_runtime_error():
            model = load(source)
            for settings in better:
                try:
                    return cls(SharedCode(model, settings, folder), environment)
                except BackendError as error:
                    if settings.precision == "float32":
                        warnings.warn(f"the model runs on the CPU, as the GPU cannot: {error}", FallbackWarning, 3)
            return cls(SharedCode(model, last, folder), environment)

    def __enter__(self) -> "CompiledModel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._open = None

    @property
    def environment(self) -> Environment:
        return self._environment

    def get_num_signatures(self) -> int:
        return len(self._entries())

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {e.key: {"inputs": list(e.inputs), "outputs": list(e.outputs)} for e in self._entries()}

    def get_signature_by_index(self, index: int) -> dict[str, Any]:
        entry = self._at(index)
        return {"key": entry.key, "inputs": list(entry.inputs), "outputs": list(entry.outputs)}

    def get_signature_index(self, key: str) -> int:
        """-1 if there is none. An empty key stands for the first."""
        return next((index for index, entry in enumerate(self._entries()) if entry.key == key or not key), -1)

    def get_input_tensor_details(self, signature_key: str) -> dict[str, Any]:
        entry = self._named(signature_key)
        return {name: entry.details(number) for name, number in entry.inputs.items()}

    def get_output_tensor_details(self, signature_key: str) -> dict[str, Any]:
        entry = self._named(signature_key)
        return {name: entry.details(number) for name, number in entry.outputs.items()}

    def get_input_buffer_requirements(self, input_index: int, signature_index: int = 0) -> dict[str, Any]:
        entry = self._at(signature_index)
        return entry.requirements(_number_at(entry.inputs, input_index, "Input"))

    def get_output_buffer_requirements(self, output_index: int, signature_index: int = 0) -> dict[str, Any]:
        entry = self._at(signature_index)
        return entry.requirements(_number_at(entry.outputs, output_index, "Output"))

    def is_fully_accelerated(self) -> bool:
        """Whether every operator is compiled for the best of the accelerators that could be used."""
        engines = [entry.engine for entry in self._entries()]
        return all(p.backend != reference.NAME and not p.reason for engine in engines for p in engine.placement)

    def create_input_buffer_by_name(self, signature_key: str, input_name: str) -> TensorBuffer:
        entry = self._named(signature_key)
        return entry.buffer(_number_named(entry.inputs, input_name, "Input"))

    def create_output_buffer_by_name(self, signature_key: str, output_name: str) -> TensorBuffer:
        entry = self._named(signature_key)
        return entry.buffer(_number_named(entry.outputs, output_name, "Output"))

    def create_input_buffers(self, signature_index: int) -> list[TensorBuffer]:
        entry = self._at(signature_index)
        return list(map(entry.buffer, entry.inputs.values()))

    def create_output_buffers(self, signature_index: int) -> list[TensorBuffer]:
        entry = self._at(signature_index)
        return list(map(entry.buffer, entry.outputs.values()))

    def resize_input_tensor(
        self, input_index: int, dims: Sequence[int], signature_index: int = 0, strict: bool = True
    ) -> None:
        entry = self._at(signature_index)
        entry.resize(_number_at(entry.inputs, input_index, "Input"), tuple(map(int, dims)), strict)

    def resize_input_tensor_by_name(
        self, signature_key: str, input_name: str, dims: Sequence[int], strict: bool = True
    ) -> None:
        entry = next((entry for entry in self._entries() if entry.key == signature_key), None)
        if entry is None:
            raise InputError(f"Unknown signature: {signature_key}")
        if input_name not in entry.inputs:
            raise InputError(f"Unknown input '{input_name}' for signature '{signature_key}'")
        entry.resize(entry.inputs[input_name], tuple(map(int, dims)), strict)

    def run_by_name(self, signature_key: str, input_map: Mapping[str, Any], output_map: Mapping[str, Any]) -> None:
        entry = self._named(signature_key)
        try:
            inputs, outputs = [input_map[name] for name in entry.inputs], [output_map[name] for name in entry.outputs]
        except KeyError as error:
            raise ExecutionError(f"The given map is missing the TensorBuffer {error}") from None
        entry.run(inputs, outputs)

    def run_by_index(self, signature_index: int, input_buffers: Sequence[Any], output_buffers: Sequence[Any]) -> None:
        """A NumPy or DLPack array serves as a buffer too."""
        self._at(signature_index).run(input_buffers, output_buffers)

    def _entries(self) -> "list[_Entry]":
        if self._open is None:
            raise ExecutionError("the CompiledModel has been closed")
        return self._open

    def _at(self, index: int) -> "_Entry":
        entries = self._entries()
        if not 0 <= index < len(entries):
            raise ExecutionError(f"Signature index is out of range: {index}, where the model has {len(entries)}")
        return entries[index]

    def _named(self, key: str) -> "_Entry":
        if (index := self.get_signature_index(key)) < 0:
            raise ExecutionError(f"Signature not found: {key}. The model has {list(self.get_signature_list())}.")
        return self._at(index)


class _Entry:
    """One signature, with the present shapes of its inputs."""

    def __init__(self, code: SharedCode, signature: Signature | None, engines: list[Engine]) -> None:
        """`engines` are those of the model so far, which share their variables."""
        self._code, self._signature, self._engines = code, signature, engines
        self._subgraph = subgraph = subgraph_at(code.model, signature.subgraph if signature else 0)
        self.key = signature.key if signature else _UNNAMED
        self.inputs = self._names(subgraph.inputs, signature.inputs if signature else None)
        self.outputs = self._names(subgraph.outputs, signature.outputs if signature else None)
        self._input_shapes = {number: subgraph.tensors[number].shape for number in subgraph.inputs}
        self._shapes: dict[int, Shape] = {}  # of the inputs and outputs, once they are worked out
        self._is_fixed = False  # no output's shape depends on data
        self._memories: list[Array] = []  # of the last run
        self._arguments: tuple[tuple[Array, ...], list[Array]] = (), []  # those, as the engine takes them

    def _names(self, numbers: Sequence[int], stated: Mapping[str, int] | None) -> dict[str, int]:
        if stated is not None:
            return dict(stated)
        named: dict[str, int] = {}
        for at, number in enumerate(numbers):
            name = self._subgraph.tensors[number].name
            named[f"{name}:{at}" if name in named else name] = number
        return named

    @cached_property
    def engine(self) -> Engine:
        with _as_runtime_error():
            sibling = self._engines[0] if self._engines else None
            self._engines.append(Engine(self._code, self._signature.key if self._signature else None, sibling=sibling))
        return self._engines[-1]

    def shapes(self) -> dict[int, Shape]:
        if not self._shapes:
            engine, subgraph, shapes = self.engine, self._subgraph, tuple(self._input_shapes.values())
            is_placeholder = shapes == engine.shapes and engine.survey.contradiction
            with _as_runtime_error():
                stage = None if is_placeholder else engine.prepare(shapes)
            tensors = stage.walk.tensors if stage else subgraph.tensors
            self._is_fixed = bool(stage and not stage.unresolved)
            self._shapes = {number: tensors[number].shape for number in subgraph.outputs} | self._input_shapes
        return self._shapes

    def details(self, number: int) -> dict[str, Any]:
        tensor = self._tensor(number)
        return {"name": tensor.name, "index": number, "dtype": tensor.dtype.numpy.name, "shape": list(tensor.shape)}

    def requirements(self, number: int) -> dict[str, Any]:
        return {"buffer_size": self._tensor(number).nbytes, "supported_types": [_HOST_MEMORY]}

    def buffer(self, number: int) -> TensorBuffer:
        tensor = self._tensor(number)
        if tensor.dtype.numpy.hasobject:
            raise ExecutionError(f"a TensorBuffer holds only numbers, and {tensor} is {tensor.dtype}; use Interpreter")
        nbytes = math.prod(tensor.shape) * tensor.dtype.numpy.itemsize
        memory.require(nbytes, "a tensor buffer")
        return TensorBuffer(aligned_zeros([nbytes]).view(tensor.dtype.numpy).reshape(tensor.shape))

    def resize(self, number: int, shape: Shape, strict: bool) -> None:
        tensor = self._subgraph.tensors[number]
        if min(shape, default=0) < 0:
            raise ExecutionError(f"Dimensions must be nonnegative, not {list(shape)}.")
        if strict and not _allows(tensor, shape):
            raise ExecutionError(f"New shape {list(shape)} is not compatible with {spelled(tensor)}.")
        if shape != self._input_shapes[number]:
            self._input_shapes[number], self._shapes, self._memories = shape, {}, []

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if len(inputs) != len(self.inputs) or len(outputs) != len(self.outputs):
            raise ExecutionError(
                f"Buffer count mismatch: the signature has {len(self.inputs)} input(s) and {len(self.outputs)} "
                f"output(s), but got {len(inputs)} and {len(outputs)}"
            )
        memories = [each.capsule if type(each) is TensorBuffer else _view_of(each) for each in (*inputs, *outputs)]
        try:
            if list(map(id, memories)) == list(map(id, self._memories)):
                if self.engine.direct(*self._arguments) is None:
                    self.engine.run(*self._arguments)
            else:
                self._run_anew(memories)
        except ExecutionError:
            raise
        except Error as error:
            raise ExecutionError(str(error)) from error

    def _run_anew(self, memories: list[Array]) -> None:
        given = dict(zip(self.inputs.values(), memories, strict=False))
        wanted = list(zip(self.outputs.values(), memories[len(self.inputs) :], strict=True))
        for number, array in given.items():  # as in LiteRT, a buffer's shape decides the sizes that are open
            if _allows(self._subgraph.tensors[number], array.shape):
                self.resize(number, array.shape, strict=True)
        if unnamed := [number for number in self._subgraph.inputs if number not in given]:
            raise ExecutionError(f"the signature has no name for the input {self._subgraph.tensors[unnamed[0]]}")
        shapes, numbers = self.shapes(), self._subgraph.outputs
        arrays = tuple(self._laid_over(given[number], number, shapes[number]) for number in self._subgraph.inputs)
        if not all(array.flags.writeable for _, array in wanted):
            raise ExecutionError("an output's buffer lies in read-only memory")
        if self._is_fixed and sorted(self.outputs.values()) == sorted({*numbers}) == sorted(numbers):
            out = [self._laid_over(dict(wanted)[number], number, shapes[number]) for number in numbers]
            self.engine.run(arrays, out)
            self._memories, self._arguments = memories, (arrays, out)
            return
        results = dict(zip(numbers, self.engine.run(arrays), strict=True))
        shapes.update({number: result.shape for number, result in results.items()})
        for number, array in wanted:
            self._laid_over(array, number, shapes[number])[...] = results[number]

    def _laid_over(self, array: Array, number: int, shape: Shape) -> Array:
        """The start of a buffer, as the tensor."""
        tensor, count = self._subgraph.tensors[number], math.prod(shape)
        if array.dtype != tensor.dtype.numpy or array.size < count:
            raise ExecutionError(
                f"the buffer for {tensor.name!r} is {describe(array)}, and cannot hold {tensor.dtype}{list(shape)}"
            )
        return array.reshape(-1)[:count].reshape(shape)

    def _tensor(self, number: int) -> Tensor:
        shapes = self._input_shapes if number in self._input_shapes else self.shapes()
        return self._subgraph.tensors[number].with_shape(shapes[number])


def _allows(tensor: Tensor, shape: Shape) -> bool:
    stated = tensor.shape_signature or tensor.shape
    return len(shape) == len(stated) and all(size in (-1, given) for size, given in zip(stated, shape, strict=True))


def _view_of(value: Any) -> Array:
    """A new object each time, as the caller may have reshaped its own."""
    array = shared_array(value)
    if not isinstance(array, np.ndarray) or not is_dense(array):
        raise InputError("a buffer must be a TensorBuffer, or a NumPy or DLPack array that is C-contiguous and aligned")
    return array.view()


def _number_at(numbers: Mapping[str, int], index: int, role: str) -> int:
    if not 0 <= index < len(numbers):
        raise ExecutionError(f"{role} index out of range: {index}, where the signature has {len(numbers)}")
    return list(numbers.values())[index]


def _number_named(numbers: Mapping[str, int], name: str, role: str) -> int:
    if name not in numbers:
        raise ExecutionError(f"{role} tensor not found: {name}. The signature has {list(numbers)}.")
    return numbers[name]


@contextmanager
def _as_runtime_error() -> Iterator[None]:
    try:
        yield
    except Error as error:
        if isinstance(error, RuntimeError):
            raise
        raise ExecutionError(str(error)) from error
