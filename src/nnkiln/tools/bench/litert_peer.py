"""LiteRT as a contender, used the way that its own documentation shows, with its default XNNPACK delegate."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from typing import Any

import numpy as np

from nnkiln.formats import serialize
from nnkiln.formats.converting import convert
from nnkiln.graph import Array, BackendError, Model
from nnkiln.graph.entries import readable
from nnkiln.graph.model import usable_signatures


def litert_title() -> str:
    return f"LiteRT {metadata.version('ai-edge-litert')}"


def litert_call(
    model: Model, inputs: Sequence[Array], threads: int, signature: str | None = None
) -> Callable[[], list[Array]]:
    """One inference: set_tensor, invoke and get_tensor. `inputs` are in the subgraph's order."""
    with _interpreter(model, threads) as interpreter:
        if signature is None:
            call = _main_call(interpreter, inputs)
        else:
            call = _signature_call(interpreter, model, signature, inputs)
        call()
    return call


def litert_outputs(model: Model, inputs: Sequence[Array], threads: int, reference: bool) -> list[Array]:
    """Those of a first inference; with `reference`, by LiteRT's reference kernels."""
    with _interpreter(model, threads, "BUILTIN_REF" if reference else "AUTO") as interpreter:
        outputs = map(np.asarray, _main_call(interpreter, inputs)())
        return [array.astype(object) if array.dtype.kind == "S" else array for array in outputs]


@contextmanager
def _interpreter(model: Model, threads: int, resolver: str = "AUTO") -> Iterator[Any]:
    try:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType
    except ImportError:
        raise BackendError("LiteRT is not installed; `pip install ai-edge-litert` to compare with it") from None
    sound = Model(model.subgraphs, tuple(usable_signatures(model)), metadata=readable(model.metadata))
    contents = serialize(convert(sound).model, "tflite")  # parts that no run needs may be damaged
    try:
        yield Interpreter(
            model_content=contents, num_threads=threads, experimental_op_resolver_type=OpResolverType[resolver]
        )
    except (ValueError, RuntimeError) as error:
        raise BackendError(f"LiteRT cannot run this model: {' '.join(str(error).split())}") from None


def _main_call(interpreter: Any, inputs: Sequence[Array]) -> Callable[[], list[Array]]:
    feeds = []
    for detail, array in zip(interpreter.get_input_details(), inputs, strict=True):
        if tuple(detail["shape"]) != array.shape:
            interpreter.resize_tensor_input(detail["index"], array.shape)
        feeds.append((detail["index"], array))
    interpreter.allocate_tensors()
    outputs = [detail["index"] for detail in interpreter.get_output_details()]

    def call() -> list[Array]:
        for index, array in feeds:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return call


def _signature_call(interpreter: Any, model: Model, key: str, inputs: Sequence[Array]) -> Callable[[], list[Array]]:
    """Only a signature runner reaches another subgraph than the first."""
    signature = next(entry for entry in model.signatures if entry.key == key)
    by_tensor = dict(zip(model.subgraphs[signature.subgraph].inputs, inputs, strict=True))
    named = {name: by_tensor[index] for name, index in signature.inputs.items()}
    runner = interpreter.get_signature_runner(key)
    return lambda: list(runner(**named).values())
