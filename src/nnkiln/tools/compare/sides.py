"""One side of a comparison: a model and what runs it. It gives any of its tensors, from any tensors fed to it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from nnkiln.graph import Array, DType, Model, Subgraph
from nnkiln.tools.inputs.ports import Ports
from nnkiln.transform.exposing import with_more_inputs
from nnkiln.transform.liveness import has_effect

Runner: TypeAlias = Callable[[Model, Sequence[Array]], list[Array]]  # once, from a fresh state
Values: TypeAlias = Mapping[int, Array]  # by tensor index

_OPAQUE = (DType.RESOURCE, DType.VARIANT)
_MEASURES = ("SHAPE", "RANK")


@dataclass(frozen=True, eq=False)
class Side:
    name: str
    model: Model
    ports: Ports
    runner: Runner

    @property
    def graph(self) -> Subgraph:
        return self.model.subgraphs[self.ports.subgraph]

    @cached_property
    def producers(self) -> dict[int, int]:
        """The operator that makes each activation, in order. What follows from constants and shapes alone is none."""
        graph, producers = self.graph, {}
        varying = {*graph.inputs, *(number for number, tensor in enumerate(graph.tensors) if tensor.is_variable)}
        for index, operator in enumerate(graph.operators):
            if has_effect(operator, graph) or (operator.name not in _MEASURES and varying & set(operator.inputs)):
                varying.update(operator.outputs)
                for number in operator.outputs:
                    if graph.tensors[number].dtype not in _OPAQUE and not graph.tensors[number].is_variable:
                        producers[number] = index
        return producers

    def outputs(self, inputs: Sequence[Array]) -> list[Array]:
        """From the model as it is, with all that a back end fuses."""
        return self._run(self.graph, inputs)

    def activations(self, inputs: Sequence[Array], fed: Values | None = None) -> dict[int, Array]:
        """Every activation. An operator that reads a tensor of `fed` gets that array instead of what was computed."""
        graph, fed = self.graph, fed or {}
        read = {number for operator in graph.operators for number in operator.inputs}
        given = sorted(read & fed.keys())
        cut = replace(with_more_inputs(graph, {n: fed[n].shape for n in given}), outputs=tuple(self.producers))
        arrays = self._run(cut, [*inputs, *(fed[number] for number in given)]) if self.producers else []
        return dict(zip(self.producers, arrays, strict=True))

    def _run(self, graph: Subgraph, inputs: Sequence[Array]) -> list[Array]:
        return self.runner(Model((graph, *self.model.subgraphs[1:])), inputs)
