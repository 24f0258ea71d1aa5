"""All that is known of one subgraph: which operators can take integers, what was observed, and what follows from it."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from nnkiln import ops
from nnkiln.graph import Array, DType, Operator, Quantization, Subgraph
from nnkiln.transform.quantizing import ranges
from nnkiln.transform.quantizing.editing import Links, joined
from nnkiln.transform.quantizing.equalizing import equalize
from nnkiln.transform.quantizing.kinds import (
    ACTIVATION_TYPES,
    AVERAGING,
    COMPUTING,
    LSTM,
    MOVING,
    STEEP,
    Scheme,
    is_plain_lstm,
)
from nnkiln.transform.quantizing.layers import LAYERS, layers_of
from nnkiln.transform.quantizing.observations import Observed, Patches

_MASKED = -1000.0  # no real score before a softmax is this low
_WIDEST_RANGE = 1e15


class Study:
    def __init__(self, graph: Subgraph) -> None:
        self.graph, self.links, self.layers = graph, Links(graph), layers_of(graph)
        self.observed: dict[int, Observed] = {}  # by tensor
        self.patches: dict[int, Patches] = {}  # by operator
        self._random = np.random.default_rng(0)
        self._chosen: dict[tuple[int, DType], Quantization] = {}
        # Why an operator on floats cannot take integers.
        self.obstacles = {i: why for i, op in enumerate(graph.operators) if (why := self._obstacle(i, op))}
        self._keep_variances_float()

    def floats_of(self, index: int) -> list[int]:
        """The activations that an operator reads or writes, without its state."""
        op = self.graph.operators[index]
        return self.links.activations((*op.inputs[: 1 if op.name == LSTM else None], *op.outputs))

    def is_moving(self, index: int) -> bool:
        return self.graph.operators[index].name in MOVING and index not in self.obstacles

    def watch(self, samples: int, for_integers: bool) -> list[int]:
        """The tensors that `observe` needs from each of so many samples."""
        for index, layer in self.layers.items():
            if layer.name != "TRANSPOSE_CONV":
                node = ops.bind(self.graph.operators[index], index, self.graph.tensors)
                self.patches[index] = Patches(node, layer, samples)
        inputs = {self.graph.operators[index].inputs[0] for index in self.patches}
        touched = {n for index in range(len(self.graph.operators)) for n in self.floats_of(index)}
        for number in sorted(touched if for_integers else inputs):
            if not self.graph.tensors[number].is_variable and self._is_used(number):
                self.observed[number] = Observed(samples, self._may_be_negative(number), self._is_image_like(number))
        return sorted({*self.observed, *inputs})

    def observe(self, tensors: Mapping[int, Array]) -> None:
        for number, observed in self.observed.items():
            observed.add(tensors[number], self._random)
        for index, patches in self.patches.items():
            patches.add(tensors[self.graph.operators[index].inputs[0]], self._random)

    def conclude(self, scheme: Scheme) -> None:
        """After the last sample."""
        self.patches = {i: patches for i, patches in self.patches.items() if patches.reach < _WIDEST_RANGE}
        unbounded = {n for n, seen in self.observed.items() if not np.abs(seen.extremes).max() < _WIDEST_RANGE}
        for numbers, why in (
            (self._masked(), "it meets a mask, which would take up the whole range"),
            (unbounded, "its values have no bounds"),
        ):
            touching = (i for n in numbers for i in (*self.links.readers[n], self.links.producer.get(n)))
            self.obstacles = {index: why for index in touching if index is not None} | self.obstacles
            for number in numbers:
                self.observed.pop(number, None)
        while scheme in ACTIVATION_TYPES and (blind := self._without_ranges()):
            self.obstacles |= dict.fromkeys(blind, "no range could be observed for it")
        own = {index: layer for index, layer in self.layers.items() if len(self.sharers[index]) == 1}
        equalize(self.links, own, self.observed, {i: self.patches[i] for i in own if i in self.patches}, scheme)
        self.layers |= own

    @cached_property
    def families(self) -> dict[int, list[int]]:
        """For each activation, all that must share its scale."""
        moved = [self.floats_of(index) for index in range(len(self.graph.operators)) if self.is_moving(index)]
        alone = [[number] for number in self.links.activations(range(len(self.graph.tensors)))]
        return {number: family for family in joined([*moved, *alone]) for number in family}

    @cached_property
    def sharers(self) -> dict[int, list[int]]:
        """For each layer, all that have its very weights, as the steps of an unrolled loop do."""
        found: dict[object, list[int]] = {}
        for index, layer in self.layers.items():
            found.setdefault((layer.name, layer.groups, layer.weights.shape, layer.weights.ctypes.data), []).append(
                index
            )
        return {index: indices for indices in found.values() for index in indices}

    def guide(self, index: int) -> Array | None:
        """The patches to round a layer's weights by. Those that share them must get the same codes."""
        seen = [self.patches[each].rows for each in self.sharers[index] if each in self.patches]
        return np.concatenate([rows[:: len(seen)] for rows in seen]) if seen[1:] else next(iter(seen), None)

    def has_range(self, number: int) -> bool:
        return bool(self.observed) and number in self.families and bool(self._uses(number))

    def quantization(self, number: int, dtype: DType) -> Quantization:
        if (key := (self.families[number][0], dtype)) not in self._chosen:
            writers = (self.links.producer.get(member) for member in self.families[number])
            names = {"" if index is None else self.graph.operators[index].name for index in writers} - MOVING
            is_share = names == {"SOFTMAX"}  # another mask may leave all to one place
            self._chosen[key] = ranges.covering(0, 1, dtype) if is_share else ranges.chosen(self._uses(number), dtype)
        return self._chosen[key]

    def as_read(self, number: int, rows: Array) -> Array:
        reader = self.links.sole_reader(number)
        return ranges.through(reader.name if reader else "", rows)

    def _may_be_negative(self, number: int) -> bool:
        producer = self.links.producer.get(number)
        options = (
            {}
            if producer is None or self.graph.operators[producer].name not in LAYERS
            else self.graph.operators[producer].options
        )
        return options.get("fused_activation_function") not in ("RELU", "RELU6")

    def _is_image_like(self, number: int) -> bool:
        """Whether it is a convolution's result that the caller never sees."""
        return (
            self.links.producer.get(number) in self.layers
            and number not in self.graph.outputs
            and all(self.graph.operators[index].name not in MOVING for index in self.links.readers[number])
        )

    def _without_ranges(self) -> list[int]:
        vars(self).pop("families", None)  # an operator that stays float ties no scales
        rest = (index for index in range(len(self.graph.operators)) if index not in self.obstacles)
        return [index for index in rest if not all(map(self.has_range, self.floats_of(index)))]

    def _is_used(self, number: int) -> bool:
        """Whether its values matter as they are. What is only moved on is judged where it arrives."""
        readers = self.links.readers[number]
        is_only_moved = all(self.is_moving(i) and self.graph.operators[i].name not in AVERAGING for i in readers)
        producer = self.links.producer.get(number)
        is_state = producer is not None and self.graph.operators[producer].name == LSTM
        return not (readers and is_only_moved) or is_state or number in self.graph.outputs

    def _uses(self, number: int) -> list[ranges.Use]:
        uses = []
        for member in self.families[number]:
            if member in self.observed:
                reader = self.links.sole_reader(member)
                name, beta = (reader.name, reader.options.get("beta", 1)) if reader else ("", 1)
                is_whole = member in self.graph.outputs or name in ("ARG_MAX", "ARG_MIN", "TOPK_V2")
                uses.append(ranges.Use(self.observed[member], name, beta, is_whole))
        return uses

    def _obstacle(self, index: int, op: Operator) -> str:
        tensors, floats = self.graph.tensors, self.links.floats((*op.inputs, *op.outputs))
        if not floats or index in self.layers or is_plain_lstm(op, self.links):
            return ""
        if op.name in STEEP:
            return "even steps are too coarse for it"
        if op.name in LAYERS:
            return "its weights are not finite float32 constants"
        is_mixed = op.name == "BATCH_MATMUL" and len(floats) < 3
        if op.name not in MOVING | COMPUTING or is_mixed or any(tensors[n].is_variable for n in floats):
            return "LiteRT has no integer kernel for it"
        if op.options.get("fused_activation_function", "NONE") != "NONE" and op.name == "CONCATENATION":
            return "LiteRT has no integer kernel for it"
        constants = [value for n in floats if (value := tensors[n].value) is not None]
        if op.name in COMPUTING and not all(np.abs(value).max(initial=0) < _WIDEST_RANGE for value in constants):
            return "its values have no bounds"
        return "it has a NaN" if any(np.isnan(value).any() for value in constants) else ""

    def _keep_variances_float(self) -> None:
        """From a square to the root of its sum, as in a layer norm."""
        squares: set[int] = set()
        for index, op in enumerate(self.graph.operators):
            inputs = self.links.activations(op.inputs)
            follows = op.name in ("MEAN", "SUM", "ADD", "RESHAPE", "ARG_MIN", "ARG_MAX") and squares.issuperset(inputs)
            is_square = op.name in ("SQUARED_DIFFERENCE", "SQUARE") or (op.name == "MUL" and len({*op.inputs}) == 1)
            if inputs and (follows or is_square):
                squares.update(op.outputs)
                self.obstacles[index] = "squares need more bits"

    def _masked(self) -> set[int]:
        """The tensors from a mask to its softmax. The samples need not have used the mask."""
        operators, tensors = self.graph.operators, self.graph.tensors
        carriers = MOVING | {"ADD", "SUB", "MUL", "SELECT", "SELECT_V2"}
        before = {op.inputs[0] for op in operators if op.name == "SOFTMAX"}
        for op in reversed(operators):
            if op.name in carriers and not before.isdisjoint(op.outputs):
                before.update(self.links.floats(op.inputs))
        masked = {n for n in before if n in self.observed and self.observed[n].low <= _MASKED}
        masked |= {n for n in before if (value := tensors[n].value) is not None and value.min(initial=0) <= _MASKED}
        for op in operators:
            if op.name in carriers and not masked.isdisjoint(op.inputs):
                masked.update(before.intersection(op.outputs))
        return masked
