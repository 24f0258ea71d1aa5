"""What the short integer vectors that place a slice hold, in terms of scalars that only a run can tell.

It needs no shapes, so it holds at any size. A vector is a row of runs, since the length of one that FILL builds from a
tensor's rank is as unknown as that rank.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache, cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from nnkiln import ops
from nnkiln.graph import OMITTED, DType, Error, Model, Operator, Subgraph
from nnkiln.graph.frozen import frozen
from nnkiln.ops.families.control_flow import BRANCHES, LOOPS, callees
from nnkiln.transform.liveness import producers_of

_MOST_ELEMENTS, _MOST_DEPTH = 32, 24
_PICKING = ("STRIDED_SLICE", "SLICE", "GATHER", "PAD", "REVERSE_V2", "UNPACK", "SPLIT_V")


@frozen
class Sum:
    """Multiples of unknowns, and a constant. An unknown is a tensor's index, or that and one of its axes."""

    constant: int = 0
    terms: frozenset[tuple[Hashable, int]] = frozenset()

    @staticmethod
    def of(unknown: Hashable) -> "Sum":
        return Sum(0, frozenset([(unknown, 1)]))

    def __add__(self, other: "Sum") -> "Sum":
        terms = Counter(dict(self.terms))
        terms.update(dict(other.terms))
        return Sum(self.constant + other.constant, frozenset(term for term in terms.items() if term[1]))

    def __sub__(self, other: "Sum") -> "Sum":
        return self + other.times(-1)

    def times(self, factor: int) -> "Sum":
        return Sum() + Sum(self.constant * factor, frozenset((unknown, n * factor) for unknown, n in self.terms))


class Run(NamedTuple):
    element: Sum
    is_single: bool = True  # else it stands any number of times, perhaps none


Vector: TypeAlias = tuple[Run, ...]


def is_plain(operator: Operator, subgraph: Subgraph) -> bool:
    """Whether it has all its inputs, reads no state and has no activation."""
    is_given = not any(number == OMITTED or subgraph.tensors[number].is_variable for number in operator.inputs)
    return is_given and operator.options.get("fused_activation_function", "NONE") == "NONE"


class IndexVectors:
    """Of one subgraph. A constant that every caller passes in is known too."""

    def __init__(self, model: Model, index: int, others: "Callable[[int], IndexVectors] | None" = None) -> None:
        self._model, self._index, self._subgraph = model, index, model.subgraphs[index]
        self._producers = producers_of(self._subgraph)
        self._vectors: dict[int, Vector | None] = {}
        self._others: Callable[[int], IndexVectors]
        self._others = others or cache(lambda other: IndexVectors(model, other, self._others))
        self.holders: dict[Sum, int] = {}  # a tensor that is just that element, among those looked at

    def of(self, number: int, depth: int = 0) -> Vector | None:
        """The elements of a tensor in row-major order; None if they cannot be told."""
        tensor = self._subgraph.tensors[number]
        is_index = tensor.dtype in (DType.INT32, DType.INT64) and not tensor.is_variable
        if not is_index or tensor.size > _MOST_ELEMENTS or depth > _MOST_DEPTH:
            return None
        if number not in self._vectors:
            self._vectors[number] = None
            vector = self._worked_out(number, depth + 1)
            if vector is None and tensor.size == 1 and -1 not in (tensor.shape_signature or ()):
                vector = (Run(Sum.of(number)),)
            if vector and len(vector) == 1 and vector[0].is_single:
                self.holders.setdefault(vector[0].element, number)
            self._vectors[number] = vector if vector is None or len(vector) <= _MOST_ELEMENTS else None
        return self._vectors[number]

    def _worked_out(self, number: int, depth: int) -> Vector | None:
        tensors, operator = self._subgraph.tensors, self._producers.get(number)
        if (value := tensors[number].value) is not None:
            return tuple(Run(Sum(element)) for element in value.ravel().tolist())
        if operator is None:
            return self._argument(number, depth)
        if not (operator.inputs and is_plain(operator, self._subgraph)):
            return None
        source, rank = tensors[operator.inputs[0]], tensors[number].rank
        if operator.name == "SHAPE":
            return tuple(Run(Sum.of((operator.inputs[0], axis))) for axis in range(source.rank)) or None
        parts = [self.of(part, depth) for part in operator.inputs[:_MOST_ELEMENTS]]
        match operator.name, parts:
            case "RESHAPE" | "EXPAND_DIMS" | "SQUEEZE", [vector, *_]:
                return vector
            case "CAST", [vector] if source.dtype.bits <= tensors[number].dtype.bits:
                return vector
            case "CONCATENATION" | "PACK", _ if None not in parts and len(parts) == len(operator.inputs):
                is_in_order = operator.options.get("axis", 0) in (0, -rank)
                return tuple(run for part in parts for run in part or ()) if is_in_order else None
            case ("FILL", [shape, (Run(element, True),)]) | ("BROADCAST_TO", [(Run(element, True),), shape]):
                match _constants(shape):
                    case [count] if 0 <= count <= _MOST_ELEMENTS:
                        return (Run(element),) * count
                return (Run(element, is_single=False),)
            case "ZEROS_LIKE", [vector]:
                return tuple(Run(Sum(), run.is_single) for run in vector or [Run(Sum(), is_single=False)])
            case "NEG", [tuple() as vector]:
                return _combined("SUB", (Run(Sum()),), vector)
            case "ADD" | "SUB" | "MUL", [tuple() as left, tuple() as right] if rank <= 1:
                return _combined(operator.name, left, right)
            case name, [tuple() as vector, *_] if name in _PICKING and source.rank == 1:
                return self._picked(operator, number, vector, parts[1:])
        return None

    def _picked(self, operator: Operator, number: int, vector: Vector, settings: list[Vector | None]) -> Vector | None:
        """The operator's own reference moves the elements' places, among which 0 is for padding."""
        tensors = {
            at: self._subgraph.tensors[at] for at in (*operator.inputs, *operator.outputs, *operator.intermediates)
        }
        values = list(map(_constants, settings))
        if None in values or not all(run.is_single for run in vector) or operator.inputs[0] in operator.inputs[1:]:
            return None
        try:
            for at, value in zip(operator.inputs, [range(1, len(vector) + 1), *values], strict=True):
                shape = (-1,) if at == operator.inputs[0] else tensors[at].shape
                tensors[at] = tensors[at].with_value(np.array(value, tensors[at].dtype.numpy).reshape(shape))
            node = ops.bind(operator, 0, tensors)
            if any(np.prod(shape or ()) > _MOST_ELEMENTS for shape in ops.output_shapes(node)):
                return None
            places = ops.evaluate(node)[operator.outputs.index(number)]
        except (Error, ValueError, OverflowError, ops.ValueNeeded):
            return None
        return tuple((Run(Sum()), *vector)[place] for place in places.ravel().tolist())

    @cached_property
    def _callers(self) -> list[tuple[int, Operator]]:
        model = self._model
        if self._index in (0, *(signature.subgraph for signature in model.signatures)):
            return []
        operators = ((at, operator) for at, graph in enumerate(model.subgraphs) for operator in graph.operators)
        return [(at, operator) for at, operator in operators if self._index in operator.called_subgraphs]

    def _argument(self, number: int, depth: int) -> Vector | None:
        if number not in self._subgraph.inputs:
            return None
        position, given = self._subgraph.inputs.index(number), set[Vector | None]()
        for at, caller in self._callers:
            passed = caller.inputs[caller.name in BRANCHES :][position : position + 1]
            given.add(self._others(at).of(passed[0], depth) if passed and passed[0] != OMITTED else None)
            if caller.name in LOOPS:  # later rounds get what the body gives
                given |= self._given_back(callees(caller), position)
        vector = given.pop() if len(given) == 1 else None
        return None if vector is None or any(run.element.terms for run in vector) else vector

    def _given_back(self, called: tuple[int, ...], position: int) -> set[Vector | None]:
        """Nothing for what the body passes on as it is."""
        body = self._model.subgraphs[called[-1]] if len(called) == 2 else None
        if body is None or position >= min(len(body.inputs), len(body.outputs)):
            return {None}
        result = body.outputs[position]
        if result == body.inputs[position]:
            return set()
        return {None if body.tensors[result].data is None else self._others(called[-1]).of(result)}


def _constants(vector: Vector | None) -> list[int] | None:
    if vector is None or any(run.element.terms or not run.is_single for run in vector):
        return None
    return [run.element.constant for run in vector]


def _combined(name: str, left: Vector, right: Vector) -> Vector | None:
    """Element by element, where one side is a scalar or neither has a run of unknown length."""
    if len(left) == 1 and left[0].is_single:
        left = tuple(Run(left[0].element, run.is_single) for run in right)
    elif len(right) == 1 and right[0].is_single:
        right = tuple(Run(right[0].element, run.is_single) for run in left)
    elif len(left) != len(right) or not all(run.is_single for run in (*left, *right)):
        return None
    results = []
    for (a, is_single), (b, _) in zip(left, right, strict=True):
        if name != "MUL":
            results.append(Run(a + b if name == "ADD" else a - b, is_single))
        elif a.terms and b.terms:
            return None
        else:
            results.append(Run(a.times(b.constant) if a.terms else b.times(a.constant), is_single))
    return tuple(results)
