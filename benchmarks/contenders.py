"""Each runtime as one whole call from Python: arrays in, fresh arrays out, in the model's order.

LiteRT's `CompiledModel` is timed without any copy: its inputs and outputs stay in its own buffers.
"""

import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from importlib import metadata
from typing import Any

import numpy as np
from cases import Case

import nnkiln
from nnkiln.graph import Array
from nnkiln.tools.bench.litert_peer import litert_call

Call = Callable[[], Sequence[Array]]
OURS, LITERT, COMPILED, OPENVINO, ONNX = "nnkiln", "LiteRT", "CompiledModel", "OpenVINO", "ONNX Runtime"
PEERS = (LITERT, COMPILED, OPENVINO, ONNX)
_PACKAGES = {
    OURS: "nnkiln",
    LITERT: "ai-edge-litert",
    COMPILED: "ai-edge-litert",
    OPENVINO: "openvino",
    ONNX: "onnxruntime",
}


def versions() -> dict[str, str]:
    """Of those that are installed."""
    installed = {distribution.name.replace("_", "-"): distribution.version for distribution in metadata.distributions()}
    return {name: installed[package] for name, package in _PACKAGES.items() if package in installed}


def takes_part(name: str, case: Case) -> bool:
    return name != ONNX or case.path.with_suffix(".onnx").exists()


def start(name: str, case: Case, inputs: Sequence[Array], threads: int) -> Call:
    """A call that reads `inputs` anew each time. It has been made once."""
    if name == LITERT:
        return litert_call(case.model, inputs, threads)
    call = {OURS: _ours, COMPILED: _Compiled, OPENVINO: _openvino, ONNX: _onnx}[name](case, inputs, threads)
    call()
    return call


def _ours(case: Case, inputs: Sequence[Array], threads: int) -> Call:
    network = nnkiln.compile(case.model, threads=threads)
    return lambda: network.run(*inputs)


class _Compiled:
    def __init__(self, case: Case, inputs: Sequence[Array], threads: int) -> None:
        from ai_edge_litert.compiled_model import CompiledModel
        from ai_edge_litert.options import Options

        options = Options.create()
        options.cpu_options.num_threads = threads
        self._model = model = CompiledModel.from_file(str(case.path), options=options)
        self._buffers = model.create_input_buffers(0), model.create_output_buffers(0)
        self._inputs, self._like = inputs, litert_call(case.model, inputs, 1)()
        self._given, self._made = (
            _in_the_models_order(case, end, model.get_signature_by_index(0)[end], buffers)
            for end, buffers in zip(("inputs", "outputs"), self._buffers, strict=True)
        )
        self._write()

    def __call__(self) -> list[Array]:
        self._model.run_by_index(0, *self._buffers)
        return []

    def with_copies(self) -> list[Array]:
        self._write()
        self()
        return [buffer.read(y.size, y.dtype).reshape(y.shape) for buffer, y in zip(self._made, self._like, strict=True)]

    def _write(self) -> None:
        for buffer, array in zip(self._given, self._inputs, strict=True):
            buffer.write(array)


def _in_the_models_order(case: Case, end: str, names: Sequence[str], buffers: Sequence[Any]) -> list[Any]:
    numbers = getattr(case.model.subgraphs[0], end)
    named = {tensor.name: number for tensor, number in zip(case.tensors(end), numbers, strict=True)}
    named |= getattr(case.model.signatures[0], end) if case.model.signatures else {}
    by_number = {named[name]: buffer for name, buffer in zip(names, buffers, strict=True)}
    return [by_number[number] for number in numbers]


def for_checking(call: Call) -> Call:
    return call.with_copies if isinstance(call, _Compiled) else call


def _onnx(case: Case, inputs: Sequence[Array], threads: int) -> Call:
    """The same PyTorch model, through ONNX's own exporter and quantiser. Its inputs and outputs are floats."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(case.path.with_suffix(".onnx"), options, ["CPUExecutionProvider"])
    pairs = zip(inputs, case.tensors("inputs"), strict=True)
    reals = [(x.astype(np.float32) - t.zero_point) * np.float32(t.scale) if t.scale else x for x, t in pairs]
    feeds, (result,) = (
        dict(zip((port.name for port in session.get_inputs()), reals, strict=True)),
        case.tensors("outputs"),
    )
    if not result.scale:
        return lambda: session.run(None, feeds)
    return lambda: [session.run(None, feeds)[0] / result.scale + result.zero_point]


@cache
def openvino_core() -> Any:
    sys.modules["openvino_telemetry"] = None  # or importing OpenVINO reports to its makers
    import openvino

    return openvino.Core()


def openvino_compile(path: object, threads: int) -> Any:
    # Left to itself, it computes float models in bfloat16 or float16 where the CPU has them.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    return openvino_core().compile_model(str(path), "CPU", settings)


def _openvino(case: Case, inputs: Sequence[Array], threads: int) -> Call:
    # Written anew, as for LiteRT: OpenVINO cannot read weights that lie past the FlatBuffer, as the quantiser's do.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        nnkiln.save(case.model, path := f"{folder}/model.tflite")
        compiled = openvino_compile(path, threads)

    def positions(ports: Sequence[Any], end: str) -> list[int]:
        """By name, as its order need not be the model's."""
        named = {name: at for at, port in enumerate(ports) for name in port.get_names()}
        return [named.get(tensor.name, at) for at, tensor in enumerate(case.tensors(end))]

    feeds = dict(zip(positions(compiled.inputs, "inputs"), inputs, strict=True))
    order, request = positions(compiled.outputs, "outputs"), compiled.create_infer_request()

    def call() -> list[Array]:
        results = request.infer(feeds, share_inputs=True).to_tuple()
        return [results[at] for at in order]

    return call
