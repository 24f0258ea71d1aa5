"""What a network keeps in the disk cache.

A region's entry holds its code and refers to its weights, and serves any model: with several regions, loops or state.
A stage that is one region also gets a small entry that points to it. With that and the survey's, a new process can run
a model without loading an operator's definition or any part of the compiler.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from nnkiln import debug
from nnkiln.backends.interface import Backend
from nnkiln.cache import DiskCache
from nnkiln.cache.disk import digest_of
from nnkiln.cache.weights import WeightStore
from nnkiln.graph import Array, Model, Quantization, Shape, SparseLevel, Sparsity, Tensor
from nnkiln.graph.formulas import Formulas, Word
from nnkiln.graph.frozen import frozen
from nnkiln.graph.model import sources_of
from nnkiln.ops import Node
from nnkiln.ops.state import Layout
from nnkiln.runtime.custom import PYTHON_OPERATORS
from nnkiln.transform.specialize import Call

Form: TypeAlias = tuple[Shape, tuple[int, ...] | None]  # a tensor's shape and its `sizes`


@frozen
class SavedRegion:
    image: object  # the back end's
    states: Mapping[Hashable, Tensor]
    updates: Mapping[int, int]
    calls_subgraphs: bool
    conditions: Formulas  # on the run-time sizes


@frozen
class SavedStage:
    region: str  # the name of its entry
    inputs: Sequence[int]
    outputs: Sequence[int]
    conditions: Sequence[Formulas]
    formulas: Formulas
    forms: Sequence[Form]
    form_numbers: Array  # for every tensor
    layout: Layout
    position: int


class ModelCache:
    """The disk cache for one model on one back end, with the model's weight store. That works without a disk too."""

    def __init__(self, model: Model, backend: Backend | None = None, folder: Path | None = None) -> None:
        is_off = backend is None or backend.identity is None or debug.level()  # what is not compiled cannot be shown
        self._disk = DiskCache()
        if not is_off:
            self._disk = DiskCache(
                [digest_of(data, folder) for data in sources_of(model)] or model.subgraphs, folder=folder
            )
        self._backend = backend and self._disk.name(backend.name, backend.identity)
        weights = WeightStore(model, self._disk)
        self.read, self.write, self.remember = weights.read, self._disk.write, weights.remember

    def name(self, *key: object) -> str:
        return self._disk.name(self._backend, *key)


def entry_name(cache: ModelCache, *key: object) -> str:
    """A Python function may take an operator's place at any time, and that changes what is compiled."""
    return cache.name(PYTHON_OPERATORS, *key)


def region_kinds(backend: Backend) -> tuple[type, ...]:
    return SavedRegion, Formulas, Word, Tensor, Quantization, Sparsity, SparseLevel, *backend.image_kinds


def beyond_the_model(model: Model, nodes: Iterable[Node]) -> list[object]:
    """All that `nodes` hold and the model does not say: which operators they are, their shapes, and folded values."""

    def specialized(subgraph: int, tensors: Iterable[tuple[int, Tensor | None]]) -> list[object]:
        originals = model.subgraphs[subgraph].tensors
        return [t and (t.shape, t.sizes, t.data is None or t.data is originals[n].data or t.data) for n, t in tensors]

    described: list[object] = []
    for node in nodes:
        numbers = (*node.operator.inputs, *node.operator.outputs)
        tensors = specialized(node.subgraph, zip(numbers, (*node.inputs, *node.outputs), strict=True))
        bodies = [
            (body.index, specialized(body.index, enumerate(body.tensors)), beyond_the_model(model, body.nodes))
            for body in (node.bodies if isinstance(node, Call) else ())
        ]
        described.append((node.subgraph, node.index, tensors, bodies))
    return described
