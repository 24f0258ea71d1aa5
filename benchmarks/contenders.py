"""Each runtime as one whole call from Python: arrays in, fresh arrays out, in the model's order."""

import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from importlib import metadata
from typing import Any

from cases import Case

import nnkiln
from nnkiln.graph import Array
from nnkiln.tools.bench.litert_peer import litert_call

Call = Callable[[], Sequence[Array]]
OURS, LITERT, OPENVINO = "nnkiln", "LiteRT", "OpenVINO"
PEERS = (LITERT, OPENVINO)
_PACKAGES = {OURS: "nnkiln", LITERT: "ai-edge-litert", OPENVINO: "openvino"}


def versions() -> dict[str, str]:
    """Of those that are installed."""
    installed = {distribution.name.replace("_", "-"): distribution.version for distribution in metadata.distributions()}
    return {name: installed[package] for name, package in _PACKAGES.items() if package in installed}


def start(name: str, case: Case, inputs: Sequence[Array], threads: int) -> Call:
    """A call that reads `inputs` anew each time. It has been made once."""
    if name == LITERT:
        return litert_call(case.model, inputs, threads)
    call = (_ours if name == OURS else _openvino)(case, inputs, threads)
    call()
    return call


def _ours(case: Case, inputs: Sequence[Array], threads: int) -> Call:
    network = nnkiln.compile(case.model, threads=threads)
    return lambda: network.run(*inputs)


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
