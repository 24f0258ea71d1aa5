"""What a model's graph tells of its inputs and outputs, where its metadata is silent."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nnkiln.graph import CUSTOM_PREFIX, Array, Operator, Subgraph
from nnkiln.tools.inputs.scaling import PIXEL_RANGES, Scaling, covering, real_range

_CARRIERS = ("CAST", "DEQUANTIZE", "EXPAND_DIMS", "QUANTIZE", "RESHAPE", "SQUEEZE")  # they keep the real values
_PICTURE_CARRIERS = (*_CARRIERS, "PAD", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "TRANSPOSE")
_EXACT_SHARE = 0.98
_RAW_RANGES = 3  # the first of PIXEL_RANGES: no model normalises what has been normalised for it


def pixel_scaling(graph: Subgraph, number: int) -> Scaling | None:
    """From what is first done to the input `number`: it is brought to a usual range, or quantised to one."""
    chain = list(_chain(graph, number))
    ends = [np.array(usual.ends) for usual in PIXEL_RANGES[:_RAW_RANGES]]
    for operator, source in chain:
        if operator.name not in _PICTURE_CARRIERS:
            if (changed := _applied(graph, operator, source, ends)) is None:
                break
            ends = changed
            reached = (covering(now.min(), now.max(), _EXACT_SHARE) for now in ends)
            fitting = [raw for raw, usual in zip(PIXEL_RANGES, reached, strict=False) if usual not in (None, raw)]
            if len(fitting) == 1:
                return fitting[0].scaling("as the model's first operators imply")
    tensors = [graph.tensors[number]]
    for operator, _ in chain:
        if operator.name not in _PICTURE_CARRIERS:
            break
        tensors.append(graph.tensors[operator.outputs[0]])
    extent = next(filter(None, map(real_range, tensors)), None)
    usual = extent and covering(*extent)
    return usual.scaling("as the input's quantisation implies") if usual else None


def sample_rate(graph: Subgraph, number: int) -> int | None:
    """That which the operators state that make features of the input `number`."""
    reached, rates = {number}, set()
    for operator in graph.operators:
        if reached.intersection(operator.inputs):
            reached.update(operator.outputs)
            if operator.name == f"{CUSTOM_PREFIX}Mfcc" and len(operator.inputs) == 2:
                value = _constant(graph, operator.inputs[1])
                rates.add(0 if value is None or value.size != 1 else value.item())
            elif operator.name == f"{CUSTOM_PREFIX}AudioMicrofrontend":
                rates.add(_options(operator).sample_rate)
    return int(rate) if len(rates) == 1 and 0 < (rate := rates.pop()) < np.inf else None


def detected_classes(graph: Subgraph, number: int) -> int | None:
    """How many classes a detector has, without its background, if the output `number` holds their numbers."""
    for operator in reversed(graph.operators):
        if number in operator.outputs:
            if operator.name not in _CARRIERS or not operator.inputs:
                is_detector = operator.name == f"{CUSTOM_PREFIX}TFLite_Detection_PostProcess"
                holds_classes = is_detector and operator.outputs.index(number) == 1
                return (_options(operator).num_classes or None) if holds_classes else None
            number = operator.inputs[0]
    return None


@dataclass(frozen=True)
class _Options:
    sample_rate: int = 0
    num_classes: int = 0


def _options(operator: Operator) -> _Options:
    from nnkiln.ops.custom_options import stated_options

    return stated_options(operator, _Options) or _Options()


def _chain(graph: Subgraph, number: int) -> Iterator[tuple[Operator, int]]:
    """Each operator that is the only one to use what the one before gave, with that tensor."""
    users: dict[int, list[Operator]] = {}
    for operator in graph.operators:
        for source in operator.inputs if operator.name != "SHAPE" else ():
            users.setdefault(source, []).append(operator)
    while len(found := users.pop(number, [])) == 1 and found[0].outputs:
        yield found[0], number
        number = found[0].outputs[0]


def _applied(graph: Subgraph, operator: Operator, source: int, ends: list[Array]) -> list[Array] | None:
    """What arithmetic with one constant, or with one for each channel, makes of each of `ends`."""
    function = {"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply, "DIV": np.divide}.get(operator.name)
    if function is None or len(operator.inputs) != 2:
        return None
    is_first = operator.inputs[0] == source
    constant = _constant(graph, operator.inputs[is_first])
    if constant is None or constant.size not in (1, 3) or not (is_first or operator.name in ("ADD", "MUL")):
        return None
    with np.errstate(all="ignore"):
        return [function(each.reshape(2, -1), constant.reshape(-1)) for each in ends]


def _constant(graph: Subgraph, number: int) -> Array | None:
    """The real values of a small one, also if they are stored in a narrower type."""
    widening = (op for op in graph.operators if op.name == "DEQUANTIZE" and op.outputs == (number,) and op.inputs)
    tensor = graph.tensors[next((operator.inputs[0] for operator in widening), number)]
    if tensor.size > 3 or tensor.dtype.numpy.kind not in "iuf" or tensor.value is None:
        return None
    values: Array = tensor.value.astype(np.float64)
    return (values - tensor.zero_point) * tensor.scale if tensor.dtype.is_integer and tensor.scale else values
