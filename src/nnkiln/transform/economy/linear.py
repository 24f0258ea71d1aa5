"""Rearranges float32 neighbours that are linear, wherever that leaves fewer multiply-adds. Only rounding changes."""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from nnkiln.graph import OMITTED, Array, DType, Tensor
from nnkiln.graph.deadlines import check_time
from nnkiln.graph.sizes import same, typical
from nnkiln.ops import Node
from nnkiln.transform.economy import kinds
from nnkiln.transform.economy.editing import Editor, Port, inputs_of, output_of, stand_in, with_ports

_ACTIVATION = "fused_activation_function"
_MOVABLE = ("CONV_2D", "FULLY_CONNECTED", "CONCATENATION", *kinds.RESIZES)
_SECOND = ("CONV_2D", "FULLY_CONNECTED", "MEAN", "AVERAGE_POOL_2D")
_MOST_LEFT = 0.75  # of the work, to repay a kernel more or weights that are not the file's
_LARGEST_PRODUCT = 1 << 28  # multiply-adds, while compiling
_MOST_CANCELLED = 256  # times the merged weights' size. Past that, the two layers' rounding errors are their result.


def merged(editor: Editor, nodes: list[Node]) -> list[Node]:
    readers = Counter(number for node in nodes for number in node.operator.inputs)
    done: dict[Node, None] = {}
    producers: dict[int, Node] = {}

    def feeder(node: Node, position: int = 0) -> Node | None:
        """The linear node whose one result only this input is."""
        number = node.operator.inputs[position]
        producer = producers.get(number) if readers[number] <= 1 and number not in editor.wanted else None
        is_linear = producer and producer.name in _MOVABLE and producer.options.get(_ACTIVATION, "NONE") == "NONE"
        return producer if producer and is_linear and kinds.is_plain(producer) else None

    pending = nodes[::-1]
    while pending:
        check_time()
        node = pending.pop()
        is_real = len(node.outputs) == 1 and node.output.dtype is DType.FLOAT32
        first = feeder(node) if is_real and node.name in _SECOND else None
        if first and (change := _rearranged(editor, first, node, feeder)):
            for gone in change[0]:
                del done[gone], producers[gone.operator.outputs[0]]
            pending += change[1][::-1]
        else:
            done[node] = None
            producers |= {node.operator.outputs[0]: node} if is_real else {}
    return list(done)


def _rearranged(
    editor: Editor, first: Node, second: Node, feeder: Callable[[Node, int], Node | None]
) -> tuple[list[Node], list[Node]] | None:
    """The earlier nodes that go, and those that take the place of them and `second`."""
    if _averages(second) and _is_dense(first) and kinds.is_pointwise(first):
        return [first], _average_first(editor, first, second)
    if second.name not in kinds.LAYERS or not kinds.is_pointwise(second):
        return None
    if first.name in kinds.LAYERS and _is_dense(first) and _is_dense(second):
        return ([first], [product]) if (product := _product(editor, first, second)) else None
    if first.name in kinds.RESIZES and _repays_mixing_first(first, second) and _is_dense(second):
        return [first], _mix_first(editor, first, second)
    if first.name == "CONCATENATION" and first.options["axis"] in (3, -1) and len(first.inputs) > 1:
        for position in range(len(first.inputs)):
            spread = feeder(first, position)
            if (
                spread
                and spread.name in kinds.RESIZES
                and same(spread.input(0).shape[1:3], (1, 1))
                and _is_dense(second)
            ):
                return [first, spread], _mix_once(editor, spread, first, position, second)
    return None


def _is_dense(node: Node) -> bool:
    is_float32 = node.name in ("CONV_2D", "FULLY_CONNECTED") and node.input(1).dtype is DType.FLOAT32
    return is_float32 and kinds.is_plain(node) and kinds.is_editable(node)


def _averages(node: Node) -> bool:
    if node.name == "MEAN":
        axes = kinds.reduced_axes(node)
        return bool(axes and node.input(0).rank - 1 not in axes and node.options["keep_dims"])
    return node.name == "AVERAGE_POOL_2D" and typical(node.output.size) <= _MOST_LEFT * typical(node.input(0).size)


def _with_channels(tensor: Tensor, count: int) -> Tensor:
    return tensor.with_shape((*tensor.shape[:-1], count))


def _bias_of(node: Node) -> Array:
    bias = node.constant(2)
    return np.zeros(node.output.shape[-1]) if bias is None else bias.reshape(-1).astype(np.float64)


def _product(editor: Editor, first: Node, second: Node) -> Node | None:
    """Two layers with no activation between them are one."""
    inner, outer = first.value(1), second.value(1).reshape(second.output.shape[-1], -1)
    depth, (channels, middle) = inner[0].size, outer.shape
    if channels * depth > _MOST_LEFT * middle * (depth + channels) or channels * middle * depth > _LARGEST_PRODUCT:
        return None
    with np.errstate(all="ignore"):
        wide = inner.reshape(middle, depth).astype(np.float64)
        weights = (outer.astype(np.float64) @ wide).astype(np.float32)
        bias = (outer @ _bias_of(first) + _bias_of(second)).astype(np.float32)
        uncancelled = np.abs(outer) @ np.abs(wide).sum(1)
        is_sound = np.isfinite(weights).all() and (uncancelled <= _MOST_CANCELLED * np.abs(weights).sum(1)).all()
    if not (is_sound and np.isfinite(bias).all()):
        return None
    values = weights.reshape(channels, *inner.shape[1:]), bias
    constants = [editor.new(Tensor(second.input(1).name, DType.FLOAT32, ()).with_value(each)) for each in values]
    options = {**first.options, _ACTIVATION: second.options[_ACTIVATION]}
    return stand_in([first, second], first.name, [inputs_of(first)[0], *constants], [output_of(second)], options)


def _average_first(editor: Editor, layer: Node, average: Node) -> list[Node]:
    small = editor.new(_with_channels(average.output, layer.input(0).shape[-1]))
    activation = {_ACTIVATION: average.options.get(_ACTIVATION, "NONE")}
    return [
        with_ports(average, [inputs_of(layer)[0], *inputs_of(average)[1:]], small, **{_ACTIVATION: "NONE"}),
        with_ports(layer, [small, *inputs_of(layer)[1:]], output_of(average), **activation),
    ]


def _repays_mixing_first(resize: Node, layer: Node) -> bool:
    """Resizing an element takes about as long as 16 multiply-adds."""
    before, after = (typical(math.prod(tensor.shape[:-1])) for tensor in (resize.input(0), resize.output))
    depth, channels = typical(resize.output.shape[-1]), typical(layer.output.shape[-1])
    return before * depth * channels + 16 * after * channels <= _MOST_LEFT * after * depth * (channels + 16)


def _mix_first(editor: Editor, resize: Node, layer: Node) -> list[Node]:
    """The channels are mixed while the image is small, and the activation comes last."""
    small = editor.new(_with_channels(resize.input(0), layer.output.shape[-1]))
    mixing = with_ports(layer, [inputs_of(resize)[0], *inputs_of(layer)[1:]], small, **{_ACTIVATION: "NONE"})
    if (activation := layer.options[_ACTIVATION]) == "NONE":
        return [mixing, with_ports(resize, [small, inputs_of(resize)[1]], output_of(layer))]
    large = editor.new(layer.output)
    resizing = with_ports(resize, [small, inputs_of(resize)[1]], large)
    return [mixing, resizing, stand_in([layer], activation, [large], [output_of(layer)], {})]


def _mix_once(editor: Editor, spread: Node, join: Node, position: int, layer: Node) -> list[Node]:
    """One pixel that is spread over a whole image, as in atrous pyramid pooling, adds the same to every pixel."""
    widths = [join.input(at).shape[3] for at in range(len(join.inputs))]
    is_spread = np.repeat(np.arange(len(widths)) == position, widths)
    others = [port for at, port in enumerate(inputs_of(join)) if at != position]
    rest = editor.new(_with_channels(join.output, sum(widths) - widths[position]))
    once, each = editor.new(_with_channels(spread.input(0), layer.output.shape[-1])), editor.new(layer.output)
    bias: Port = inputs_of(layer)[2] if layer.optional(2) else (OMITTED, None)
    options = {**layer.options, _ACTIVATION: "NONE"}
    first = [inputs_of(spread)[0], editor.part(layer.input(1), {-1: is_spread}), bias]
    joining = [with_ports(join, others, rest)] if len(others) > 1 else []
    second = [rest if joining else others[0], editor.part(layer.input(1), {-1: ~is_spread})]
    return [
        stand_in([spread, layer], layer.name, first, [once], options),
        *joining,
        stand_in([layer, join], layer.name, second, [each], options),
        stand_in([layer], "ADD", [each, once], [output_of(layer)], {_ACTIVATION: layer.options[_ACTIVATION]}),
    ]
