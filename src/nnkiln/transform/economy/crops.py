"""Computes only the rows and pixels that a slice or a stride keeps: a transformer's last layer for one token, say.

Going backward, each tensor gets a *box*: a range for every axis but the last, around all that its readers take. A node
that can give just its box asks for one of each input in turn. The last axis is left to `channels`.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

from nnkiln.graph import Tensor
from nnkiln.graph.deadlines import check_time
from nnkiln.graph.sizes import is_symbolic, same
from nnkiln.ops import Node
from nnkiln.ops.weighted import Hybrid
from nnkiln.ops.windows import Slide, slides
from nnkiln.transform.economy import kinds
from nnkiln.transform.economy.editing import Editor, Port, inputs_of, output_of, stand_in, with_ports

Box: TypeAlias = tuple[range, ...]

_MOST_KEPT = 0.875  # a thinner margin does not repay what a view costs
_ROW_BY_ROW = ("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION")
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_LONGEST_STRIDE = 1 << 14


def cropped(editor: Editor, nodes: list[Node]) -> list[Node]:
    if not any(node.name in ("SLICE", "STRIDED_SLICE") or _skips_pixels(node) for node in nodes[1:]):
        return nodes
    demands: dict[int, Box | None] = dict.fromkeys(editor.wanted)  # None is all of a tensor
    boxes: dict[int, Box] = {}  # of the tensors that are made only in part
    reads: dict[Node, dict[int, Box]] = {}
    for node in reversed(nodes):
        check_time()
        if _suits(node):
            number, whole = node.operator.outputs[0], _whole(node.output)
            box = demands.get(number) or whole
            box = box if _size(box) <= _MOST_KEPT * _size(whole) else whole
            if (read := _read_for(node, box)) is not None:
                reads[node] = read
                boxes |= {number: box} if box != whole else {}
        for position, number in enumerate(node.operator.inputs):
            box_read = reads.get(node, {}).get(position)
            earlier = demands.get(number, box_read)
            demands[number] = None if box_read is None or earlier is None else tuple(map(_hull, earlier, box_read))
    edited = []
    for node in nodes:
        is_touched = not boxes.keys().isdisjoint((*node.operator.inputs, *node.operator.outputs))
        edited += _in_part(editor, node, reads[node], boxes) if is_touched else [node]
    return edited


def _skips_pixels(node: Node) -> bool:
    return node.name in _CONVOLUTIONS and same(node.input(1).shape[1:3], (1, 1)) and max(kinds.strides_of(node)) > 1


def _suits(node: Node) -> bool:
    sizes = [size for tensor in (*node.inputs, *node.outputs) if tensor for size in tensor.shape]
    return len(node.outputs) == 1 and not is_symbolic(*sizes) and kinds.is_plain(node)


def _whole(tensor: Tensor) -> Box:
    return tuple(map(range, tensor.shape[:-1]))


def _size(box: Box) -> int:
    return math.prod(map(len, box))


def _span(start: int, count: int, step: int) -> range:
    return range(start, start + (count - 1) * step + 1, step if count > 1 else 1)


def _hull(a: range, b: range) -> range:
    step = math.gcd(a.step * (len(a) > 1), b.step * (len(b) > 1), a.start - b.start)
    return range(min(a.start, b.start), max(a[-1], b[-1]) + 1, step or 1)


def _within(inner: range, outer: range) -> range:
    """Where the indices `inner` stand among `outer`."""
    return _span(outer.index(inner.start), len(inner), inner.step // outer.step)


def _read_for(node: Node, box: Box) -> dict[int, Box] | None:
    """By position, the boxes of the inputs that give `box`. None if the node cannot give a part."""
    if kinds.is_elementwise(node):
        shapes = {at: tensor.shape[:-1] for at, tensor in enumerate(node.inputs) if tensor}
        return {
            at: tuple(taken if size > 1 else range(1) for taken, size in zip(box[len(box) - len(shape) :], shape))  # noqa: B905
            for at, shape in shapes.items()
        }
    source = node.optional(0)
    if source is None or not source.rank or not node.output.rank:
        return None
    is_of_rows = node.name in _ROW_BY_ROW or kinds.reduced_axes(node) == {source.rank - 1}
    if node.name == "FULLY_CONNECTED":
        is_of_rows = source.shape[-1] == node.input(1).shape[1]
    if is_of_rows or (node.name in kinds.RESHAPES and source.shape[-1] == node.output.shape[-1]):
        return _with_other_unit_axes(box, node.output.shape[:-1], source.shape[:-1])
    if node.name in _CONVOLUTIONS and not isinstance(kinds.arithmetic_of(node), Hybrid):  # whose scale is an image's
        pixels = list(map(_pixels, _window(node), box[1:]))
        inside = [_inside(each, size) for each, size in zip(pixels, source.shape[1:3], strict=True)]
        is_sound = all(inside) and all(s.stride * r.step < _LONGEST_STRIDE for s, r in zip(_window(node), box[1:]))  # noqa: B905
        return {0: (box[0], *inside)} if is_sound else None
    if (taken := kinds.box_of(node)) and len(taken[-1]) == node.output.shape[-1]:
        parts = _with_other_unit_axes(box, node.output.shape[:-1], tuple(map(len, taken[:-1])))
        return parts and {0: tuple(_span(t[p.start], len(p), t.step * p.step) for t, p in zip(taken, parts[0]))}  # noqa: B905
    return None


def _with_other_unit_axes(box: Box, shape: Sequence[int], other: Sequence[int]) -> dict[int, Box] | None:
    if [size for size in shape if size > 1] != [size for size in other if size > 1]:
        return None
    long = (taken for taken, size in zip(box, shape, strict=True) if size > 1)
    return {0: tuple(next(long) if size > 1 else range(1) for size in other)}


def _window(node: Node) -> tuple[Slide, ...]:
    return slides(node, node.input(0).shape[1:3], node.input(1).shape[1:3])


def _pixels(slide: Slide, steps: range) -> range:
    """That the filter passes over at those steps, on the image or off it."""
    first = steps.start * slide.stride - slide.padding
    if slide.taps == 1:
        return _span(first, len(steps), slide.stride * steps.step)
    return range(first, steps[-1] * slide.stride - slide.padding + (slide.taps - 1) * slide.dilation + 1)


def _inside(pixels: range, size: int) -> range:
    return range(max(pixels.start, 0), min(pixels.stop, size), pixels.step)


def _in_part(editor: Editor, node: Node, reads: dict[int, Box], boxes: dict[int, Box]) -> list[Node]:
    def shrunk(tensor: Tensor, box: Box) -> Tensor:
        return tensor.with_shape((*map(len, box), *tensor.shape[-1:]))

    nodes, inputs, (number, output) = list[Node](), inputs_of(node), output_of(node)
    box, taken = boxes.get(number, _whole(output)), kinds.box_of(node)
    result = number, shrunk(output, box)
    for position, read in reads.items():
        tensor, made = node.input(position), boxes.get(node.operator.inputs[position], _whole(node.input(position)))
        source: Port = node.operator.inputs[position], shrunk(tensor, made)
        if taken:
            return [editor.slicing(node, source, [*map(_within, read, made), taken[-1]], result)]
        inputs[position] = source if read == made else (part := editor.new(_computed(shrunk(tensor, read))))
        nodes += [] if read == made else [editor.slicing(node, source, list(map(_within, read, made)), part)]
    if node.name in kinds.RESHAPES:
        return [*nodes, stand_in([node], "RESHAPE", inputs[:1], [result], {"new_shape": result[1].shape})]
    if node.name not in _CONVOLUTIONS:
        return [*nodes, with_ports(node, inputs, result)]
    window = _window(node)
    pixels, x = list(map(_pixels, window, box[1:])), shrunk(node.input(0), reads[0])
    borders = [(inner.start - outer.start, outer[-1] - inner[-1]) for inner, outer in zip(reads[0][1:], pixels)]  # noqa: B905
    if any(map(any, borders)):
        padded = editor.new(_computed(shrunk(x, (box[0], *pixels))))
        nodes.append(stand_in([node], "PAD", [inputs[0], editor.integers([(0, 0), *borders, (0, 0)])], [padded], {}))
        inputs[0] = padded
    height, width = (1 if s.taps == 1 else s.stride * steps.step for s, steps in zip(window, box[1:], strict=True))
    return [*nodes, with_ports(node, inputs, result, padding="VALID", stride_h=height, stride_w=width)]


def _computed(tensor: Tensor) -> Tensor:
    return Tensor(tensor.name, tensor.dtype, tensor.shape, tensor.quantization)
