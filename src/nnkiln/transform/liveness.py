"""Which operators of a subgraph must run, and which one gives each tensor. No shapes are needed."""

from collections.abc import Iterable

from nnkiln.graph import Operator, Subgraph
from nnkiln.ops import definitions


def has_effect(operator: Operator, subgraph: Subgraph) -> bool:
    """Whether an operator must run even if nothing reads its outputs."""
    definition = definitions().get(operator.name)
    writes_state = any(subgraph.tensors[number].is_variable for number in operator.outputs)
    return definition is None or not definition.pure or writes_state or not operator.outputs


def live_operators(subgraph: Subgraph, operators: Iterable[int], wanted: Iterable[int]) -> list[int]:
    """Those of `operators` that have an effect or lead to the tensors `wanted`."""
    needed, live = set(wanted), []
    for index in sorted(operators, reverse=True):
        operator = subgraph.operators[index]
        if not needed.isdisjoint(operator.outputs) or has_effect(operator, subgraph):
            live.append(index)
            needed.update(operator.inputs)
    return live[::-1]


def producers_of(subgraph: Subgraph) -> dict[int, Operator]:
    tensors = subgraph.tensors
    return {n: operator for operator in subgraph.operators for n in operator.outputs if not tensors[n].is_variable}
