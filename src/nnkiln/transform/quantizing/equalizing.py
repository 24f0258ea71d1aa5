"""Equalisation across layers: the layers that write a channel multiply it by a factor, and its readers divide by that.

An activation has one scale for all its channels, so weak ones get few codes. Weights have a scale for each output
channel, so the writers lose nothing by this, and nor does a depthwise reader. Other readers' weights grow uneven, which
limits how far it pays. Where the weights are the coarser part, the factors even out those instead.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nnkiln.graph import Array, Operator
from nnkiln.transform.quantizing.editing import Links, joined
from nnkiln.transform.quantizing.kinds import Scheme
from nnkiln.transform.quantizing.layers import Layer
from nnkiln.transform.quantizing.observations import Observed, Patches

# f(s x) = s f(x) for a positive s in each channel, as long as they keep the channels as they are.
_PASSING = {"ADD", "SUB", "RELU", "PRELU", "LEAKY_RELU", "MAX_POOL_2D", "AVERAGE_POOL_2D", "PAD", "MEAN"}
_PASSING |= {"RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "PADV2", "RESHAPE", "SQUEEZE"}
_ACTIVATIONS = ("NONE", "RELU", "RELU6")
_STRENGTHS = (0, 0.25, 0.5, 0.75)  # 1 would leave no channel room for what the samples did not show
_WEIGHT_STRENGTHS = (0, 0.5, 1)
_GREATEST_FACTOR = 16
# The steps across an activation's range, and across a row of weights.
_STEPS = {"int8": (255, 255), "int16x8": (16384, 255), "dynamic": (512, 255), "int4": (4096, 15)}
_LEFT_BY_COMPENSATION = 0.3  # of the weights' noise


def equalize(
    links: Links,
    layers: dict[int, Layer],
    observed: Mapping[int, Observed],
    patches: Mapping[int, Patches],
    scheme: Scheme,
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
        if any(graph.operators[index].inputs[0] not in observed for index in readers):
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
        # RELU6 bears factors that keep each channel within the tensor's range, where int8 would clip it anyway.
        is_capped = any(
            graph.operators[links.producer[n]].options.get("fused_activation_function") == "RELU6" for n in space
        )
        if is_capped and scheme != "int8":
            continue
        pairs = [(layers[index], observed[graph.operators[index].inputs[0]]) for index in sorted(readers)]
        shares = _shares(seen, max(graph.tensors[n].shape[-1] for n in space))
        factors = _best_factors(shares, pairs, is_capped, _STEPS[scheme])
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
    if op.name == "PADV2" and not _pads_for_a_maximum(op, links):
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


def _pads_for_a_maximum(op: Operator, links: Links) -> bool:
    fill = links.graph.tensors[op.inputs[2]].value
    return fill is not None and bool((fill < -1e30).all())


def _widened(values: Array, channels: int) -> Array:
    return np.pad(values, (0, channels - len(values)))


def _shares(seen: Sequence[Observed], channels: int) -> Array:
    """How much of its tensor's range each channel takes up, at most."""
    used = (each.extremes / np.array([[min(each.low, -1e-30)], [max(each.high, 1e-30)]], np.float32) for each in seen)
    return np.asarray(np.max([_widened(each.max(0), channels) for each in used], axis=0))


def _best_factors(
    shares: Array, readers: Sequence[tuple[Layer, Observed]], is_capped: bool, steps: tuple[int, int]
) -> Array:
    """Those under which the readers' outputs get the least noise."""
    room = 1 / np.where(shares > 1e-6, shares, 1)  # a channel that the samples never woke is left alone
    trials = [np.minimum(room**strength, _GREATEST_FACTOR) for strength in _STRENGTHS]
    peaks = [np.abs(layer.matrices).max(3) for layer, _ in readers]
    dense = [each / np.maximum(each.max(2, keepdims=True), 1e-30) for each in peaks if each.shape[2] > 1]
    if dense and not is_capped:
        columns = np.max([_widened(np.square(each).mean(1).reshape(-1), len(shares)) for each in dense], axis=0) ** 0.5
        columns = np.maximum(columns / max(columns.max(), 1e-30), 1 / _GREATEST_FACTOR)
        trials = [trial * columns**strength for strength in _WEIGHT_STRENGTHS for trial in trials]
        trials = [trial / max((trial * shares).max(), 1 / _GREATEST_FACTOR) for trial in trials]  # the range stays
    noises = np.array([_noises(*reader, each, trials, steps) for reader, each in zip(readers, peaks, strict=True)])
    best = (noises / np.maximum(noises[:, :1], 1e-300)).sum(0).argmin()
    return np.asarray(trials[best] if shares.any() else np.ones_like(shares), np.float32)


def _noises(layer: Layer, x: Observed, peaks: Array, trials: Sequence[Array], steps: tuple[int, int]) -> list[float]:
    """`peaks` has the largest of each channel's taps."""
    shape, noises = (layer.groups, layer.depth), []
    gains = np.square(layer.matrices).sum((1, 3)) * (x.rows != 0).mean(0).reshape(shape)
    powers = np.square(x.rows, dtype=np.float64).mean(0).reshape(shape) * layer.taps
    for factors in (trial[: layer.groups * layer.depth].reshape(shape) for trial in trials):
        of_inputs = (gains / factors**2).sum() * ((x.high - x.low) / steps[0]) ** 2
        of_weights = np.square((peaks / factors[:, None]).max(2) * 2 / steps[1]).sum(1) @ (powers * factors**2).sum(1)
        noises.append(float(of_inputs + _LEFT_BY_COMPENSATION * of_weights))
    return noises
