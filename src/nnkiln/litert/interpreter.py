"""The classes and functions of `ai_edge_litert.interpreter`, with the same names, arguments and exception types."""

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any, NoReturn

import numpy as np

from nnkiln.formats import load
from nnkiln.graph import Array, ExecutionError, InputError, ModelError, Signature, UnsupportedError
from nnkiln.graph.model import signature_named, subgraph_at
from nnkiln.litert.details import Details, operator_details
from nnkiln.litert.engines import Engines
from nnkiln.litert.tensors import Tensors
from nnkiln.runtime.arguments import shared_array
from nnkiln.runtime.settings import Settings

_INVALID = "The model is not a valid Flatbuffer buffer"
_NO_DELEGATES = "nnkiln compiles the whole model itself and takes no delegate. Leave out experimental_delegates."


class OpResolverType(Enum):
    """BUILTIN_REF picks nnkiln's reference back end, and the others its CPU back end."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class _NoDelegate(InputError, OSError):
    """LiteRT raises the one where a delegate cannot start, and the other where its library is missing."""


def load_delegate(library: str, options: Mapping[str, Any] | None = None) -> NoReturn:
    """Raise the error on which programs go on without their delegate."""
    raise _NoDelegate(f"Failed to load delegate from {library}\n{_NO_DELEGATES}")


class Delegate:
    """There for annotations and imports. Making one fails as `load_delegate` does."""

    def __init__(self, library: str, options: Mapping[str, Any] | None = None) -> None:
        load_delegate(library, options)


class Interpreter:
    """Runs a model as LiteRT's class of this name does. Like that, one is for one thread at a time."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Any] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: Enum = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        # These tune LiteRT's delegates and storage, and change no result.
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
    ) -> None:
        resolver = getattr(experimental_op_resolver_type, "name", None)  # LiteRT's own enumeration will do too
        if resolver not in OpResolverType.__members__:
            raise InputError(f"Unrecognized passed in op resolver type: {experimental_op_resolver_type}")
        if num_threads is not None and not isinstance(num_threads, int):
            raise InputError(f"type of num_threads should be int, not {type(num_threads).__name__}")
        if num_threads is not None and num_threads < 1:
            raise InputError(f"num_threads should >= 1, and is {num_threads}")
        source = model_path or model_content
        if not source:
            raise InputError("`model_path` or `model_content` must be specified.")
        if model_path and model_content:
            raise InputError("Can't both provide `model_path` and `model_content`")
        if experimental_delegates:
            raise InputError(_NO_DELEGATES)
        try:
            model = self._model = load(os.fsdecode(model_path) if model_path else source)
        except (ModelError, UnsupportedError) as error:
            failure = f"Could not open '{os.fsdecode(model_path)}'" if model_path else _INVALID
            raise ModelError(f"{failure}: {error}") from None
        self._compresses_zero_points = experimental_compress_quantization_zero_points
        engines = Engines(model, Settings("reference" if resolver == "BUILTIN_REF" else "cpu", num_threads or 1))
        self._subgraphs = [
            Tensors(engines, at, experimental_preserve_all_tensors) for at in range(len(model.subgraphs))
        ]
        self._main = self._subgraphs[0]
        self._loans: weakref.WeakSet[_Loan] | None = None

    @property
    def experimental_compress_quantization_zero_points(self) -> bool:
        return self._compresses_zero_points

    def allocate_tensors(self) -> None:
        """Compile the model for the inputs' present sizes."""
        self._ensure_safe()
        self._main.allocate()

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int] | Array, strict: bool = False) -> None:
        self._ensure_safe()
        self._main.resize(input_index, tensor_size, strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        target = self._main.at_hand.get(tensor_index)  # a call more would be a tenth of a small model's run
        if (
            target is not None
            and type(value) is np.ndarray
            and value.dtype is target.dtype
            and value.shape == target.shape
        ):
            target[...] = value
            self._main.holds_last_inputs = False
        else:
            self._main.set(tensor_index, value)

    def invoke(self) -> None:
        if self._loans is not None:
            self._ensure_safe()
        self._main.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Any:
        """A copy of a tensor's elements."""
        array = self._main.at_hand.get(tensor_index)
        if array is not None and array.ndim and not subgraph_index:
            return array.copy()
        return self._tensors_of(subgraph_index).get(tensor_index)

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives a view of a tensor. Drop each view before the next `invoke` or `allocate_tensors`."""

        def view() -> Array:
            loan = _Loan(self._main.lend(tensor_index))
            self._loans = self._loans or weakref.WeakSet()
            self._loans.add(loan)
            return np.asarray(loan)

        return view

    def reset_all_variables(self) -> None:
        self._main.reset_variables()

    def num_subgraphs(self) -> int:
        return len(self._subgraphs)

    def get_input_details(self) -> list[Details]:
        return list(map(self._main.details, self._model.subgraphs[0].inputs))

    def get_output_details(self) -> list[Details]:
        return list(map(self._main.details, self._model.subgraphs[0].outputs))

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        tensors = self._tensors_of(subgraph_index)
        return list(map(tensors.details, range(len(tensors))))

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        signatures = self._get_full_signature_list().items()
        return {key: {end: sorted(names) for end, names in ends.items()} for key, ends in signatures}

    def get_signature_runner(self, signature_key: str | None = None) -> "SignatureRunner":
        signatures = self._model.signatures
        if signature_key is None and len(signatures) != 1:
            raise InputError(f"signature_key may be None only with one signature, and the model has {len(signatures)}")
        return SignatureRunner(self, signatures[0].key if signature_key is None else signature_key)

    # These five are private in LiteRT too, but many programs call them.

    def _get_ops_details(self) -> list[Details]:
        return list(map(self._get_op_details, range(len(self._model.subgraphs[0].operators))))

    def _get_op_details(self, op_index: int) -> Details:
        main = self._model.subgraphs[0]
        if not 0 <= op_index < len(main.operators):
            raise InputError(f"Invalid node index {op_index}, where the model has {len(main.operators)} operators")
        return operator_details(main, int(op_index))

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> Details:
        tensors = self._tensors_of(subgraph_index)
        if not 0 <= tensor_index < len(tensors):
            raise InputError(f"Tensor with no shape found. The index is {tensor_index}, and there are {len(tensors)}.")
        return tensors.details(int(tensor_index))

    def _safe_to_run(self) -> bool:
        return not self._loans

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        signatures = sorted(self._model.signatures, key=lambda signature: signature.key)
        return {s.key: {"inputs": dict(s.inputs), "outputs": dict(s.outputs)} for s in signatures}

    def _tensors_of(self, index: int) -> Tensors:
        if not 0 <= index < len(self._subgraphs):
            raise InputError(f"subgraph_index is out of range: {index}, where the model has {len(self._subgraphs)}")
        subgraph_at(self._model, index)
        return self._subgraphs[index]

    def _ensure_safe(self) -> None:
        if self._loans:
            raise ExecutionError(
                "There is at least 1 reference to internal data in the interpreter in the form of a numpy array or "
                "slice. Hold only the function that tensor() returns, and not the arrays that it gives."
            )


class InterpreterWithCustomOps(Interpreter):
    """The registerers add C++ kernels to LiteRT, so none is called.

    The model runs if nnkiln has its custom operators, or `nnkiln.custom_operator` has added them. If not,
    `allocate_tensors` names those that are missing.
    """

    def __init__(self, custom_op_registerers: Sequence[Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)


class SignatureRunner:
    """Runs one signature on inputs by name. All runners of an interpreter share its variables."""

    def __init__(self, interpreter: Interpreter, signature_key: str) -> None:
        signatures = {signature.key: signature for signature in interpreter._model.signatures}
        if signature_key not in signatures:
            raise InputError(f'Invalid signature_key provided: "{signature_key}". The model has {sorted(signatures)}.')
        self._signature: Signature = signature_named(interpreter._model, signature_key)
        self._tensors = interpreter._subgraphs[self._signature.subgraph]

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        numbers, tensors = self._signature.inputs, self._tensors
        if inputs.keys() != numbers.keys():
            raise InputError(f"The signature takes the inputs {sorted(numbers)}, but got {sorted(inputs)}")
        inputs = {name: shared_array(value) for name, value in inputs.items()}
        for name, value in inputs.items():
            tensors.resize(numbers[name], np.shape(value), strict=False)
        tensors.allocate()
        for name, value in inputs.items():
            tensors.set(numbers[name], value)
        tensors.invoke()
        return {name: tensors.get(number) for name, number in sorted(self._signature.outputs.items())}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._tensors.details(number) for name, number in sorted(self._signature.inputs.items())}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._tensors.details(number) for name, number in sorted(self._signature.outputs.items())}


class _Loan:
    """The base of a view that `tensor` gave out: it keeps the memory alive, and lives as long as any slice of that."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__
