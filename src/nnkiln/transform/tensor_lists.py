"""Finds the loops that fill a list. Tensors and operators keep their indices, which messages name."""

from dataclasses import replace
from typing import TypeAlias

from nnkiln.graph import OMITTED, DType, Operator, Subgraph
from nnkiln.ops.families.control_flow import LIST_SET_ITEM
from nnkiln.transform.liveness import producers_of

_Element: TypeAlias = tuple[int | None, int]  # the element of a one-element tensor, if any, plus a constant
_MOST_ELEMENTS, _MOST_PARTS = 32, 6


def rewrite_tensor_lists(subgraph: Subgraph) -> Subgraph:
    """TensorFlow's converter spells `items[i] = item` as concatenate(items[:i], item, items[i + 1 :]).

    The shapes of those slices depend on `i`, but that of the result does not. One operator for all three lets such a
    loop be compiled. The converter follows it with a CAST to the same type, which is skipped so that the list can be
    updated in place.
    """
    if not any(operator.name == "SLICE" for operator in subgraph.operators):
        return subgraph
    matcher = _ListMatcher(subgraph)
    operators = tuple(matcher.set_item(operator) or operator for operator in subgraph.operators)
    lists = {operator.outputs[0] for operator in operators if operator.name == LIST_SET_ITEM}

    def without_cast(number: int) -> int:
        cast = matcher.producer(number, "CAST", 1)
        return cast.inputs[0] if cast and cast.inputs[0] in lists and matcher.alike(number, *cast.inputs) else number

    return replace(subgraph, operators=operators, outputs=tuple(map(without_cast, subgraph.outputs)))


class _ListMatcher:
    def __init__(self, subgraph: Subgraph) -> None:
        self._tensors = subgraph.tensors
        self._producers = producers_of(subgraph)
        self._holders: dict[_Element, int] = {}  # a tensor that is just that element

    def producer(self, number: int, name: str, inputs: int | None = None) -> Operator | None:
        operator = self._producers.get(number)
        return operator if operator and self._is_plain(operator, name, inputs) else None

    def alike(self, *numbers: int) -> bool:
        return len({(self._tensors[number].dtype, self._tensors[number].quantization) for number in numbers}) == 1

    def set_item(self, join: Operator) -> Operator | None:
        if not self._is_plain(join, "CONCATENATION", 3) or join.options.get("axis", 0) != 0:
            return None
        before, item, after = join.inputs
        head, tail = self.producer(before, "SLICE", 3), self.producer(after, "SLICE", 3)
        if not (head and tail and head.inputs[0] == tail.inputs[0]):
            return None
        items = head.inputs[0]
        head_begin, head_size, tail_begin, tail_size = map(self._elements, (*head.inputs[1:], *tail.inputs[1:]))
        if not head_size or not self.alike(items, *join.inputs, *join.outputs):
            return None
        index, rest = head_size[0], len(head_size) - 1
        zeros: list[_Element] = [(None, 0)] * (1 + rest)
        to_end: list[_Element] = [(None, -1)] * (1 + rest)
        idiom = zeros, [index, *to_end[1:]], [(index[0], index[1] + 1), *zeros[1:]], to_end
        if index not in self._holders or (head_begin, head_size, tail_begin, tail_size) != idiom:
            return None
        return Operator(LIST_SET_ITEM, (items, item, self._holders[index]), join.outputs)

    def _is_plain(self, operator: Operator, name: str, inputs: int | None) -> bool:
        return (
            operator.name == name
            and len(operator.outputs) == 1
            and inputs in (None, len(operator.inputs))
            and not any(number == OMITTED or self._tensors[number].is_variable for number in operator.inputs)
            and operator.options.get("fused_activation_function", "NONE") == "NONE"
        )

    def _elements(self, number: int, depth: int = 6) -> list[_Element]:
        """The elements of a short integer vector; none if they cannot be told."""
        tensor = self._tensors[number]
        if tensor.dtype not in (DType.INT32, DType.INT64) or tensor.is_variable or tensor.size > _MOST_ELEMENTS:
            return []
        if tensor.value is not None:
            return [(None, element) for element in tensor.value.ravel().tolist()]
        operator = self._producers.get(number)
        if (
            operator
            and depth
            and 0 < len(operator.inputs) <= _MOST_PARTS
            and self._is_plain(operator, operator.name, None)
        ):
            parts = [self._elements(source, depth - 1) for source in operator.inputs]
            if operator.name in ("RESHAPE", "EXPAND_DIMS"):
                return parts[0]
            if operator.name in ("CONCATENATION", "PACK") and tensor.rank == 1 and all(parts):
                return [element for part in parts for element in part]
            if operator.name == "ADD" and list(map(len, parts)) == [1, 1]:
                (left, left_offset), (right, right_offset) = parts[0][0], parts[1][0]
                if left is None or right is None:
                    return self._held(number, (right if left is None else left, left_offset + right_offset))
        return self._held(number, (number, 0)) if tensor.size == 1 else []

    def _held(self, number: int, element: _Element) -> list[_Element]:
        self._holders.setdefault(element, number)
        return [element]
