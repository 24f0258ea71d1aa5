"""Times the built-in networks and checks their results, for a report from a machine that we do not have."""

import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from itertools import product
from typing import Any

import numpy as np

from nnkiln._version import VERSION
from nnkiln.backends import why_no_llvm
from nnkiln.graph import Array, DType, Model
from nnkiln.runtime import Network, compile, engine_of
from nnkiln.tools.bench import litert_peer
from nnkiln.tools.bench.machine import cpu_name
from nnkiln.tools.bench.networks import NETWORKS
from nnkiln.tools.bench.samples import sample_inputs
from nnkiln.tools.bench.timing import interleave, wait_for_other_threads

_TOLERANCE = {"float32": 1e-4, "float16": 2e-2}  # of the largest output


def machine() -> dict[str, Any]:
    versions = {"nnkiln": VERSION, "Python": platform.python_version(), "NumPy": np.__version__}
    versions |= {} if why_no_llvm() else {"llvmlite": metadata.version("llvmlite")}
    return {"cpu": cpu_name(), "system": f"{platform.system()} {platform.machine()}", "versions": versions}


def rows(
    make: Callable[[Model], Network], precision: str, seconds: float, rounds: int, has_peer: bool
) -> Iterator[dict[str, Any]]:
    for name, dtype in product(NETWORKS, (DType.INT8, DType.FLOAT32)):
        model = NETWORKS[name](dtype)
        inputs, network = sample_inputs(model.subgraphs[0].tensors[:1]), make(model)
        engine = engine_of(network)
        contenders: dict[str, Callable[[], object]] = {"ours": partial(network.run, *inputs)}
        if has_peer:
            contenders["litert"] = litert_peer.litert_call(model, inputs, engine.threads or 1)
        settle = wait_for_other_threads if has_peer else None
        ours, *peers = interleave(contenders, seconds, rounds, settle=settle).values()
        (found,), (wanted,) = (each.run(*inputs) for each in (network, compile(model, "reference")))
        isa = getattr(engine.code.backend, "isa", None)
        yield {
            "model": name,
            "type": dtype.numpy.name,
            "backend": " and ".join(dict.fromkeys(place.backend for place in network.placement)),
            "target": isa.name if isa else engine.device or None,
            "threads": engine.threads or 1,
            "seconds": ours.seconds.median,
            "litert_seconds": peers[0].seconds.median if peers else None,
            "speedup": ours.speedup_over(peers[0]).median if peers else None,
            "is_right": _agrees(found, wanted, _TOLERANCE[precision]),
        }


def _agrees(found: Array, wanted: Array, tolerance: float) -> bool:
    slack = tolerance * np.abs(wanted).max() if wanted.dtype.kind == "f" else 0
    return bool(np.allclose(found, wanted, rtol=0, atol=slack))
