"""Which tensor of one model is which of another.

A converter adds QUANTIZE and DEQUANTIZE, renames tensors and reorders branches. So a tensor's twin is, first of all,
what the same operator makes of its inputs' twins.
"""

from collections import defaultdict
from collections.abc import Sequence

from nnkiln.graph import InputError
from nnkiln.tools.compare.differences import difference
from nnkiln.tools.compare.sides import Side, Values
from nnkiln.tools.inputs.ports import Port

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE", "CAST")


def match_ports(ours: Sequence[Port], theirs: Sequence[Port], kind: str) -> list[int]:
    """The position among `theirs` of each of `ours`: by name if both have the same ones, else by size and order."""
    if len(ours) != len(theirs):
        raise InputError(f"the models cannot be compared: one has {len(ours)} {kind}(s), and the other {len(theirs)}")
    names = [port.name for port in theirs]
    if len(set(names)) == len(names) and {port.name for port in ours} == set(names):
        return [names.index(port.name) for port in ours]
    free, order = list(range(len(theirs))), []
    for port in ours:
        order.append(next((at for at in free if theirs[at].tensor.size == port.tensor.size), free[0]))
        free.remove(order[-1])
    return order


def match_tensors(first: Side, second: Side, ours: Values, theirs: Values, inputs: dict[int, int]) -> dict[int, int]:
    """For each activation of `first` that has one, its twin. `inputs` are the twins among the models' inputs."""
    if _wiring(first) == _wiring(second):
        return {number: number for number in first.producers}
    twins, free = dict(inputs), defaultdict(list)
    for number, array in theirs.items():
        free[array.size].append(number)
    for number, array in ours.items():
        name, tensor = _operator_name(first, number), first.graph.tensors[number]
        if name in _CONVERSIONS:
            continue
        wanted = sorted(twins.get(source, -1) for source in _sources(first, number))
        ranks = {}
        for other in free[array.size]:
            is_alike = _operator_name(second, other) == name and theirs[other].shape == array.shape
            is_namesake = bool(tensor.name) and second.graph.tensors[other].name == tensor.name
            if is_alike or (is_namesake and _operator_name(second, other) not in _CONVERSIONS):
                ranks[other] = (
                    is_alike and sorted(_sources(second, other)) == wanted,
                    is_alike and is_namesake,
                    is_alike,
                )
        if ranks:
            # Siblings, such as attention's three projections, differ only in their values.
            best = max(ranks.values())
            tied = [other for other, rank in ranks.items() if rank == best or (rank[0] and best[0])]
            errors = [difference(array, tensor, theirs[other], second.graph.tensors[other]).rms for other in tied]
            twins[number] = tied[errors.index(min(errors))]
            free[array.size].remove(twins[number])
    return {number: twin for number, twin in twins.items() if number in ours}


def _wiring(side: Side) -> list[object]:
    return [side.graph.inputs, *((op.name, op.inputs, op.outputs) for op in side.graph.operators)]


def _operator_name(side: Side, number: int) -> str:
    return side.graph.operators[side.producers[number]].name


def _sources(side: Side, number: int) -> list[int]:
    """The activations and model inputs that `number` is made from, seen through conversions."""
    sources = []
    for source in side.graph.operators[side.producers[number]].inputs:
        while source in side.producers and _operator_name(side, source) in _CONVERSIONS:
            source = side.graph.operators[side.producers[source]].inputs[0]
        if source in side.producers or source in side.graph.inputs:
            sources.append(source)
    return sources
