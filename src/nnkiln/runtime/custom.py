"""Custom operators that the user writes in Python."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from nnkiln.graph import CUSTOM_PREFIX, Array, ExecutionError, InputError
from nnkiln.ops import Definition, Node
from nnkiln.ops.registry import MANY, redefine
from nnkiln.runtime.arguments import convert, describe

_Function = TypeVar("_Function", bound=Callable[..., Any])

PYTHON_OPERATORS: set[str] = set()  # the names registered so far


def custom_operator(name: str) -> Callable[[_Function], _Function]:
    """Register the decorated function as the custom operator `name`, for all models that are compiled afterwards.

        @nnkiln.custom_operator("Scale")
        def scale(x, options):
            return x * options["factor"]

    It gets a read-only array for each input (None for an omitted one), and returns an array, or a tuple or list with
    one for each output, of the types that the model declares and of any shape. If it has a parameter `options`, that
    gets the operator's custom options: a dict if they are a FlexBuffers map or absent, else their bytes.
    """
    if not isinstance(name, str):
        raise InputError('custom_operator takes the name of the operator: @nnkiln.custom_operator("Name")')

    def register(function: _Function) -> _Function:
        takes_options = "options" in _parameters(function)

        def reference(node: Node, *inputs: Array | None) -> list[Array]:
            keywords = {"options": _options(node.operator.custom_options)} if takes_options else {}
            try:
                return _results(node, function(*map(_read_only, inputs), **keywords))
            except ExecutionError:
                raise
            except Exception as error:
                raise node.fault(f"{type(error).__name__}: {error}").error(ExecutionError) from error

        def shapes(node: Node) -> list[None]:
            return [None] * len(node.outputs)

        redefine(Definition(CUSTOM_PREFIX + name, shapes, reference, (), (0, MANY), pure=False, is_python=True))
        PYTHON_OPERATORS.add(name)
        return function

    return register


def _parameters(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # some functions written in C do not say
        return []


def _options(stored: bytes) -> dict[str, Any] | bytes:
    from flatbuffers import flexbuffers

    try:
        options = flexbuffers.Loads(stored) if stored else {}
    except Exception:  # the bytes can be in any format, and the reader has no error of its own
        return stored
    return options if isinstance(options, dict) else stored


def _read_only(array: Array | None) -> Array | None:
    if array is not None:
        array = array.view()
        array.flags.writeable = False
    return array


def _results(node: Node, returned: Any) -> list[Array]:
    values = [] if returned is None else returned if isinstance(returned, tuple | list) else [returned]
    if len(values) != len(node.outputs):
        node.fail(f"its function returned {len(values)} array(s) for {len(node.outputs)} output(s)")
    results = [convert(value, tensor.dtype.numpy) for value, tensor in zip(values, node.outputs, strict=True)]
    for result, tensor in zip(results, node.outputs, strict=True):
        if result.dtype != tensor.dtype.numpy:
            node.fail(f"its function returned {describe(result)} for the {tensor.dtype} output {tensor.name!r}")
    return [result.copy() for result in results]  # the function may keep them and write to them again
