"""Compares two sides layer by layer, in two ways.

The accumulated error is that of two whole runs. For a layer's own error, both models are cut at every tensor that they
share, and each layer is fed what the second side computed: so one more run gives the own errors of all layers.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nnkiln.graph import Array, InputError, Shape
from nnkiln.tools.compare.differences import Difference, converted, difference
from nnkiln.tools.compare.gaps import FLOAT_TOLERANCE
from nnkiln.tools.compare.matching import match_ports, match_tensors
from nnkiln.tools.compare.sides import Side, Values
from nnkiln.tools.inputs.arrays import is_inner_path


@dataclass(frozen=True)
class Layer:
    """One output of an operator of the first side."""

    index: int
    op: str
    tensor: str
    dtype: str
    shape: Shape
    twin_index: int  # of the second side's operator
    accumulated: Difference
    own: Difference  # given equal inputs


@dataclass(frozen=True)
class Output:
    name: str
    error: Difference


@dataclass(frozen=True)
class Comparison:
    layers: list[Layer]
    outputs: list[Output]  # of the models as they are, where layers may be fused
    unmatched: int  # activations of the first side that the second lacks
    rounding: float  # a smaller error of floats is no difference
    tensors: dict[str, Array]

    def differs(self, error: Difference) -> bool:
        return error.relative > (self.rounding if error.steps is None else 0)

    @property
    def largest_error(self) -> float:
        errors = [*(layer.accumulated for layer in self.layers), *(output.error for output in self.outputs)]
        return max((error.relative for error in errors), default=0)

    @property
    def first_different(self) -> Layer | None:
        """Where a difference arises. Rounding may pile up past the limit without any layer being to blame."""
        own = (layer for layer in self.layers if self.differs(layer.own))
        return next(own, None) or next((layer for layer in self.layers if self.differs(layer.accumulated)), None)


def input_source(first: Side, second: Side) -> Side:
    """The side for which inputs should be read. What a quantised input holds, a float one can hold too."""
    counts = [sum(port.tensor.dtype.is_integer for port in side.ports.inputs) for side in (first, second)]
    return second if counts[1] > counts[0] else first


def compare(first: Side, second: Side, inputs: Sequence[Array]) -> Comparison:
    """`inputs` are for the side that `input_source` gives."""
    source = input_source(first, second)
    our_inputs, their_inputs = (_inputs_for(side, source, inputs) for side in (first, second))
    order = match_ports(first.ports.outputs, second.ports.outputs, "output")
    our_outputs, their_outputs = first.outputs(our_inputs), second.outputs(their_inputs)
    outputs = [
        Output(port.name, difference(array, port.tensor, their_outputs[at], second.ports.outputs[at].tensor))
        for port, array, at in zip(first.ports.outputs, our_outputs, order, strict=True)
    ]

    ours, theirs = first.activations(our_inputs), second.activations(their_inputs)
    order = match_ports(first.ports.inputs, second.ports.inputs, "input")
    entries = {number: second.graph.inputs[at] for number, at in zip(first.graph.inputs, order, strict=True)}
    twins = match_tensors(first, second, ours, theirs, entries)
    pairs = {number: (first.graph.tensors[number], second.graph.tensors[twin]) for number, twin in twins.items()}
    # There and back, so that both sides get values that both can hold.
    our_feed = {n: converted(theirs[twins[n]], their_tensor, tensor) for n, (tensor, their_tensor) in pairs.items()}
    their_feed = {twins[number]: converted(our_feed[number], *pair) for number, pair in pairs.items()}
    our_own = ours if _are_fed_already(our_feed, ours) else first.activations(our_inputs, our_feed)
    their_own = theirs if _are_fed_already(their_feed, theirs) else second.activations(their_inputs, their_feed)

    layers = []
    for number, (tensor, their_tensor) in pairs.items():
        index, twin = first.producers[number], twins[number]
        accumulated = difference(ours[number], tensor, theirs[twin], their_tensor)
        own = difference(our_own[number], tensor, their_own[twin], their_tensor)
        described = first.graph.operators[index].name, tensor.name, str(tensor.dtype), ours[number].shape
        layers.append(Layer(index, *described, second.producers[twin], accumulated, own))
    tensors = dict([*_named("first", first, our_inputs, ours), *_named("second", second, their_inputs, theirs)])
    rounding = 0 if first.runner is second.runner else FLOAT_TOLERANCE
    return Comparison(layers, outputs, len(ours) - len(twins), rounding, tensors)


def _inputs_for(side: Side, source: Side, inputs: Sequence[Array]) -> list[Array]:
    arrays = []
    for port, at in zip(side.ports.inputs, match_ports(side.ports.inputs, source.ports.inputs, "input"), strict=True):
        given = source.ports.inputs[at]
        if port.tensor.size != given.tensor.size:
            raise InputError(f"the models cannot be compared: one takes {given}, and the other {port}")
        arrays.append(converted(inputs[at], given.tensor, port.tensor))
    return arrays


def _are_fed_already(feed: Values, computed: Values) -> bool:
    return all(array is computed[number] or np.array_equal(array, computed[number]) for number, array in feed.items())


def _named(folder: str, side: Side, inputs: Sequence[Array], activations: Values) -> Iterator[tuple[str, Array]]:
    """Inputs, activations and constants. A name that is shared, or no good path, gives way to `#index`."""
    graph = side.graph
    arrays = dict(zip(graph.inputs, inputs, strict=True)) | dict(activations)
    uses = Counter(tensor.name for tensor in graph.tensors)
    for number, tensor in enumerate(graph.tensors):
        is_fit = uses[tensor.name] == 1 and is_inner_path(f"{folder}/{tensor.name}") and not tensor.name.startswith("#")
        if (array := arrays.get(number, tensor.value)) is not None:
            yield f"{folder}/{tensor.name if is_fit else f'#{number}'}", array
