"""Finds the loops that fill a list. Tensors and operators keep their indices, which messages name."""

from dataclasses import replace

from nnkiln.graph import Model, Operator, Subgraph
from nnkiln.ops.families.control_flow import LIST_SET_ITEM
from nnkiln.transform.index_vectors import IndexVectors, Run, Sum, Vector, is_plain
from nnkiln.transform.liveness import producers_of

_ZERO, _ONE, _TO_THE_END = Sum(0), Sum(1), Sum(-1)


def rewrite_tensor_lists(model: Model, index: int) -> Subgraph:
    """TensorFlow's converter spells `items[i] = item` as concatenate(items[:i], item, items[i + 1 :]).

    The shapes of those slices depend on `i`, but that of the result does not. One operator for all three lets such a
    loop be compiled. The converter may follow it with a CAST to the same type, which is skipped so that the list can
    be updated in place.
    """
    subgraph = model.subgraphs[index]
    if not any(operator.name == "SLICE" for operator in subgraph.operators):
        return subgraph
    matcher = _ListMatcher(subgraph, IndexVectors(model, index))
    operators = tuple(matcher.set_item(operator) or operator for operator in subgraph.operators)
    lists = {operator.outputs[0] for operator in operators if operator.name == LIST_SET_ITEM}
    outputs = (source if (source := matcher.before_casts(n)) in lists else n for n in subgraph.outputs)
    return replace(subgraph, operators=operators, outputs=tuple(outputs))


class _ListMatcher:
    def __init__(self, subgraph: Subgraph, vectors: IndexVectors) -> None:
        self._subgraph, self._vectors = subgraph, vectors
        self._producers = producers_of(subgraph)

    def before_casts(self, number: int) -> int:
        while (cast := self._producers.get(number)) and self._is(cast, "CAST", 1) and self._alike(number, *cast.inputs):
            number = cast.inputs[0]
        return number

    def set_item(self, join: Operator) -> Operator | None:
        if not self._is(join, "CONCATENATION", 3):
            return None
        head, tail = (self._producers.get(self.before_casts(number)) for number in join.inputs[::2])
        if not (head and tail and self._is(head, "SLICE", 3) and self._is(tail, "SLICE", 3)):
            return None
        items = self.before_casts(head.inputs[0])
        is_along_items = join.options.get("axis", 0) in (0, -self._subgraph.tensors[items].rank)
        if not is_along_items or items != self.before_casts(tail.inputs[0]):
            return None
        match self._rows(head), self._rows(tail):
            case (start, index), (restart, count) if start == _ZERO and restart == index + _ONE:
                holder = self._vectors.holders.get(index)
                is_rest = count in (_TO_THE_END, self._extent(tail, 0) - restart)
                if holder is not None and is_rest and self._alike(items, *join.inputs, *join.outputs):
                    return Operator(LIST_SET_ITEM, (items, join.inputs[1], holder), join.outputs)
        return None

    def _rows(self, cut: Operator) -> tuple[Sum, Sum] | None:
        """Where a SLICE starts along the first axis, and its size there, if it takes the other axes whole."""
        begin, size = map(self._vectors.of, cut.inputs[1:])
        if not (begin and size) or any(run.element != _ZERO for run in begin[1:]):
            return None
        for axis, run in enumerate(size[1:], 1):
            is_placed = all(earlier.is_single for earlier in size[:axis])
            if run.element != _TO_THE_END and not (is_placed and run == Run(self._extent(cut, axis))):
                return None
        start, count = _first(begin, _ZERO), _first(size, _TO_THE_END)
        return None if start is None or count is None else (start, count)

    def _extent(self, cut: Operator, axis: int) -> Sum:
        return Sum.of((cut.inputs[0], axis))

    def _alike(self, *numbers: int) -> bool:
        tensors = self._subgraph.tensors
        return len({(tensors[number].dtype, tensors[number].quantization) for number in numbers}) == 1

    def _is(self, operator: Operator, name: str, inputs: int) -> bool:
        ends = len(operator.inputs), len(operator.outputs)
        return operator.name == name and ends == (inputs, 1) and is_plain(operator, self._subgraph)


def _first(vector: Vector, rest: Sum) -> Sum | None:
    """A run of any length gives the first element only if it is like the `rest`, as it may cover all axes or none."""
    element, is_single = vector[0]
    return element if is_single or all(run.element == rest for run in vector) else None
