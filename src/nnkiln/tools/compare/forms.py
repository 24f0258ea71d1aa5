"""How far two forms of one model lie apart, on the reference back end and on seeded inputs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nnkiln import runtime
from nnkiln.graph import Array, DType, Model, Tensor
from nnkiln.graph.model import usable_signatures
from nnkiln.tools.bench.samples import sample_inputs
from nnkiln.tools.compare.gaps import FLOAT_TOLERANCE, largest_gap, magnitude

_RUNS = 3  # state carries on from one to the next
_QUANTIZED_SHARE = 1 / 128  # of a type's range: a step that is rounded the other way grows in the layers after it


@dataclass(frozen=True)
class Difference:
    output: str
    largest: float  # in steps for integers; infinite if the shapes differ
    allowed: float

    @property
    def is_acceptable(self) -> bool:
        return self.largest <= self.allowed


def differences(original: Model, other: Model) -> list[Difference]:
    """One for each output of the main subgraph, and of each other that has a signature."""
    entries = {0: None} | {entry.subgraph: entry.key for entry in usable_signatures(original)}
    return [each for subgraph, key in entries.items() for each in _compare(original, other, subgraph, key)]


def _compare(original: Model, other: Model, number: int, key: str | None) -> Iterator[Difference]:
    subgraph = original.subgraphs[number]
    networks = [runtime.compile(model, backend="reference", signature=key) for model in (original, other)]
    inputs = [sample_inputs((subgraph.tensors[n] for n in subgraph.inputs), seed) for seed in range(_RUNS)]
    expected, actual = ([network.run(*arrays) for arrays in inputs] for network in networks)
    for position, port in enumerate(networks[0].outputs):
        pairs = [(a[position], b[position]) for a, b in zip(expected, actual, strict=True)]
        allowed = max(_allowed(subgraph.tensors[subgraph.outputs[position]], a) for a, _ in pairs)
        yield Difference(
            f"{key}: {port.name}" if key else port.name, max(largest_gap(*pair) for pair in pairs), allowed
        )


def _allowed(tensor: Tensor, expected: Array) -> float:
    if expected.dtype.kind in "fc":
        share = max(FLOAT_TOLERANCE, 2 * float(np.finfo(expected.dtype).eps))
        return share * magnitude(expected)
    is_quantized = tensor.quantization and tensor.dtype in (DType.INT8, DType.UINT8, DType.INT16, DType.UINT16)
    return 2**tensor.dtype.bits * _QUANTIZED_SHARE if is_quantized else 0.0
