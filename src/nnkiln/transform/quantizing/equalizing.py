"""Equalisation across layers: a weak channel is amplified by the layers that write it, and damped by those that read it.

An activation has one scale for all its channels, so weak ones get few codes. Weights have a scale for each output
channel, so the writers lose nothing by this, and nor does a depthwise reader. Other readers' weights grow uneven, which
limits how far it pays.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nnkiln.graph import Array, Operator
from nnkiln.transform.quantizing.editing import Links, joined
from nnkiln.transform.quantizing.layers import Layer
from nnkiln.transform.quantizing.observations import Observed, Patches

# f(s x) = s f(x) for a positive s in each channel, as long as they keep the channels as they are.
_PASSING = {"ADD", "SUB", "RELU", "PRELU", "LEAKY_RELU", "MAX_POOL_2D", "AVERAGE_POOL_2D", "PAD", "MEAN"}
_PASSING |= {"RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "RESHAPE", "SQUEEZE"}
# RELU6 may stay, as no channel is amplified beyond its tensor's range, where it would be clipped anyway.
_ACTIVATIONS = ("NONE", "RELU", "RELU6")
_STRENGTHS = (0, 0.25, 0.5, 0.75)  # 1 would leave no channel room for what the samples did not show
_GREATEST_FACTOR = 16
_LEFT_BY_COMPENSATION = 0.3  # of the weights' noise


def equalize(
    links: Links, layers: dict[int, Layer], observed: Mapping[int, Observed], patches: Mapping[int, Patches]
) -> None:
    """Changes the layers, and what was observed to suit."""
    graph = links.graph
    passing = {index for index, op in enumerate(graph.operators) if _passes(op, links)}
    ties = [links.activations((*graph.operators[i].inputs, *graph.operators[i].outputs)) for i in sorted(passing)]
    for space in joined([*([graph.operators[index].outputs[0]] for index in layers), *ties]):
        writers = {links.producer.get(number, -1) for number in space} - passing
        readers = {index for number in space for index in links.readers[number]} - passing
        seen = [observed[number] for number in space if number in observed]
        if not (
            readers and writers <= layers.keys() and readers <= patches.keys() and set(space).isdisjoint(graph.outputs)
        ):
            continue
        widths = [graph.tensors[graph.operators[index].inputs[0]].shape[-1:] for index in readers]
        if widths != [(layers[index].groups * layers[index].depth,) for index in readers]:
            continue
        if not all(_is_homogeneous(graph.operators[index]) for index in writers):
            continue
        if any(observed[n].extremes.shape[1:] != graph.tensors[n].shape[-1:] for n in space if n in observed):
            continue
        if not all(np.isfinite(each.extremes).all() for each in seen):
            continue
        inputs = {index: observed[graph.operators[index].inputs[0]] for index in sorted(readers)}
        factors = _best_factors(
            seen, [(layers[index], x) for index, x in inputs.items()], max(graph.tensors[n].shape[-1] for n in space)
        )
        if (factors == 1).all():
            continue
        for each in seen:
            each.scale(factors[: each.extremes.shape[1]])
        for index in writers:
            layer, own = layers[index], factors[: len(layers[index].bias)]
            amplified = layer.weights * own.reshape(-1, *[1] * (layer.weights.ndim - 1 - layer.axis))
            layers[index] = replace(layer, weights=amplified, bias=layer.bias * own)
        for index in readers:
            layer, own = layers[index], factors[: layers[index].groups * layers[index].depth]
            damped = layer.matrices / own.reshape(layer.groups, 1, -1, 1)
            layers[index] = replace(layer, weights=layer.arranged(damped))
            patches[index].scale(own)


def _is_homogeneous(op: Operator) -> bool:
    return op.options.get("fused_activation_function", "NONE") in _ACTIVATIONS


def _passes(op: Operator, links: Links) -> bool:
    tensors, data = links.graph.tensors, op.inputs[: 2 if op.name in ("ADD", "SUB") else 1]
    if op.name not in _PASSING or not _is_homogeneous(op) or links.activations(op.inputs) != list(data):
        return False
    x, ends = tensors[data[0]], [tensors[n].shape_signature or tensors[n].shape for n in (*data, op.outputs[0])]
    if not all(shape and shape[-1] > 0 for shape in ends):
        return False
    if op.name == "PAD":  # more channels may follow the old ones
        widths = tensors[op.inputs[1]].value
        return widths is not None and not widths[-1, 0]
    if len({shape[-1] for shape in ends}) > 1:
        return False
    if op.name == "MEAN":
        axes = tensors[op.inputs[1]].value
        return axes is not None and not (axes % x.rank == x.rank - 1).any()
    return True


def _best_factors(seen: Sequence[Observed], readers: Sequence[tuple[Layer, Observed]], channels: int) -> Array:
    """Those under which the readers' outputs get the least noise."""
    used = [each.extremes / np.array([[min(each.low, -1e-30)], [max(each.high, 1e-30)]], np.float32) for each in seen]
    shares = np.max([np.pad(each.max(0), (0, channels - each.shape[1])) for each in used], axis=0)
    room = 1 / np.where(shares > 1e-6, shares, 1)  # a channel that the samples never woke is left alone
    trials = [np.minimum(room**strength, _GREATEST_FACTOR).astype(np.float32) for strength in _STRENGTHS]
    noises = np.array([_noises(layer, x, trials) for layer, x in readers])
    return trials[int((noises / np.maximum(noises[:, :1], 1e-300)).sum(0).argmin())]


def _noises(layer: Layer, x: Observed, trials: Sequence[Array]) -> list[float]:
    shape, matrices = (layer.groups, layer.depth), layer.matrices
    gains = np.square(matrices).sum((1, 3)) * (x.rows != 0).mean(0).reshape(shape) * ((x.high - x.low) / 255) ** 2
    peaks, powers = np.abs(matrices).max(3) / 127, np.square(x.rows, dtype=np.float64).mean(0).reshape(shape)
    noises = []
    for factors in (trial[: layer.groups * layer.depth].reshape(shape) for trial in trials):
        of_weights = np.square((peaks / factors[:, None]).max(2)).sum(1) @ (powers * factors**2).sum(1) * layer.taps
        noises.append(float((gains / factors**2).sum() + _LEFT_BY_COMPENSATION * of_weights))
    return noises
