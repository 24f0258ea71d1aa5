"""Removes the channels that nothing needs: their readers' weights are zero, or they are constant and join a bias.

Each channel that a layer makes gets a label, which follows it through whatever treats channels one by one: depthwise
filters, pools, activations, concatenations and the like. A sum of two tensors ties their labels together. A label is
needed if any channel that bears it is, and the channels that stay hold just what they did.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnkiln.graph import Array, DType, Tensor
from nnkiln.graph.deadlines import check_time
from nnkiln.graph.sizes import is_symbolic, same
from nnkiln.ops import Node
from nnkiln.ops.movement import stored_zero
from nnkiln.ops.weighted import sums_are_wide
from nnkiln.transform.economy import constant_channels as constants
from nnkiln.transform.economy import faint_channels as faint
from nnkiln.transform.economy import kinds
from nnkiln.transform.economy.editing import Editor, Port, inputs_of, stand_in, with_ports
from nnkiln.transform.specialize import is_constant

_GLANCE = 4  # filters that show nearly every input channel to be needed, so that the others are never read
_MOST_CHANNELS = 1 << 20
_NEVER_LARGER = (*kinds.POOLS, "RELU", "RELU6", "PAD")
_EVERYTHING = 0  # the label of a channel that must stay


def without_idle_channels(editor: Editor, nodes: list[Node], multiple: int) -> list[Node]:
    layers = [node for node in nodes if kinds.is_editable(node) and kinds.is_plain(node)]
    if len(nodes) < 2 or not layers or not (any(map(_drops_channels, nodes)) or any(map(constants.has_blanks, layers))):
        return nodes
    channels = _Channels(editor)
    for node in nodes:
        check_time()
        channels.follow(node)
    channels.settle(multiple)
    return [channels.narrowed(node) for node in nodes]


def _drops_channels(node: Node) -> bool:
    """Or adds constant ones."""
    is_cut = node.name in ("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "PAD")
    return is_cut and not same(node.input(int(node.name == "SPLIT")).shape[-1:], node.output.shape[-1:])


class _Channels:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._labels: dict[int, Array] = {}  # by tensor, if any of its channels could go
        self._levels: dict[int, Array] = {}  # by tensor, if any of its channels is constant
        self._reaches: dict[int, Array] = {}  # by tensor, if it is of float32 and comes from a layer
        self._dense: dict[Node, None] = {}  # the layers that mix channels
        self._ties: list[tuple[Array, Array]] = []
        self._pinned: list[Array] = []
        self._count = _EVERYTHING + 1
        self._needed = np.ones(1, bool)  # by label

    def follow(self, node: Node) -> None:
        numbers = node.operator.inputs
        is_concerned = node.name in kinds.LAYERS or not self._labels.keys().isdisjoint(numbers)
        passed = self._pass_on(node) if is_concerned and self._suits(node) else ()
        self._pinned += [self._labels[n] for at, n in enumerate(numbers) if n in self._labels and at not in passed]

    def _suits(self, node: Node) -> bool:
        widths = [tensor.shape[-1] if tensor.rank else 0 for tensor in node.outputs]
        has_rows = not is_symbolic(*widths) and all(0 < width <= _MOST_CHANNELS for width in widths)
        is_real = all(t.dtype.is_float or t.dtype.bits in (8, 16) for t in node.outputs)
        return has_rows and is_real and kinds.is_plain(node)

    def _pass_on(self, node: Node) -> Sequence[int]:
        """Labels the outputs. Returns the positions of the inputs whose channels may go."""
        numbers, width = node.operator.inputs, node.output.shape[-1]
        labels, levels = self._labels.get(numbers[0]), self._levels.get(numbers[0])
        if node.name in _NEVER_LARGER and len(numbers) <= 2 and len(self._reaches.get(numbers[0], ())) == width:
            self._reaches[node.operator.outputs[0]] = self._reaches[numbers[0]]
        if kinds.is_editable(node):
            if node.name != "DEPTHWISE_CONV_2D":
                self._dense[node], labels = None, self._fresh(width)
            if labels is not None:
                self._note(node, labels, constants.layer_levels(node, levels))
            if node.output.dtype is DType.FLOAT32:
                self._reaches[node.operator.outputs[0]] = faint.layer_reach(node, self._reaches.get(numbers[0]))
            return [0]
        if kinds.is_elementwise(node):
            return self._pass_elementwise(node)
        if node.name == "CONCATENATION":
            return self._pass_joined(node)
        if node.name in ("SPLIT", "SPLIT_V"):
            return self._pass_split(node)
        if labels is None:
            return ()
        rank, depth = node.input(0).rank, len(labels)
        if node.name in kinds.POOLS:
            self._note(node, labels, None if levels is None else constants.pool_levels(node, levels))
        elif node.name in kinds.RESIZES:
            self._note(node, labels, levels if "NEAREST" in node.name else None)
        elif node.name in kinds.RESHAPES and width % depth == 0:
            self._note(
                node, np.tile(labels, width // depth), None if levels is None else np.tile(levels, width // depth)
            )
        elif (axes := kinds.reduced_axes(node)) is not None and rank - 1 not in axes:
            self._note(node, labels, None if levels is None else constants.evaluated_levels(node, 1, self._levels))
        elif node.name == "PAD" and len(numbers) == 2 and (borders := node.constant(1)) is not None:
            (before, after), zero = borders[-1].tolist(), stored_zero(node.output)
            levels = np.full(depth, np.nan) if levels is None else levels
            inner = np.where(levels == zero, levels, np.nan) if borders[:-1].any() else levels
            labels = np.concatenate([self._fresh(before), labels, self._fresh(after)])
            self._note(node, labels, np.pad(inner, (before, after), constant_values=zero))
        elif (box := kinds.box_of(node)) and box[-1].step == 1 and node.output.shape[-1] == len(box[-1]) > 1:
            taken = slice(box[-1].start, box[-1].stop)
            self._note(node, labels[taken], None if levels is None else levels[taken])
        else:
            return ()
        return [0]

    def _pass_elementwise(self, node: Node) -> Sequence[int]:
        width, numbers = node.output.shape[-1], node.operator.inputs
        wide = [at for at, t in enumerate(node.inputs) if t and same(t.shape[-1:], (width,)) and not is_constant(t)]
        if not wide or not all(t and not is_symbolic(*t.shape[-1:]) for t in node.inputs):
            return ()
        first, *others = (self._labels_of(node, at) for at in wide)
        self._ties += [(first, other) for other in others]
        has_levels = not self._levels.keys().isdisjoint(numbers)
        self._note(node, first, constants.evaluated_levels(node, len(numbers), self._levels) if has_levels else None)
        return wide

    def _pass_joined(self, node: Node) -> Sequence[int]:
        positions, output = range(len(node.inputs)), node.output
        if any(is_symbolic(*node.input(at).shape[-1:]) or not node.input(at).rank for at in positions):
            return ()
        parts = [self._labels_of(node, at) for at in positions]
        if node.options["axis"] % output.rank != output.rank - 1:
            self._ties += [(parts[0], other) for other in parts[1:]]
            self._note(node, parts[0], None)
            return positions
        levels = [
            self._levels[number]
            if number in self._levels and tensor and tensor.quantization == output.quantization
            else np.full(len(part), np.nan)
            for (number, tensor), part in zip(inputs_of(node), parts, strict=True)
        ]
        self._note(node, np.concatenate(parts), constants.pool_levels(node, np.concatenate(levels)))
        return positions

    def _pass_split(self, node: Node) -> Sequence[int]:
        from nnkiln.ops.families.slicing import parts

        split = parts(node)
        source = node.operator.inputs[split.position]
        if source not in self._labels or split.axis != node.output.rank - 1:
            return ()
        for known in (self._labels, self._levels):
            if source in known:
                known.update(zip(node.operator.outputs, np.split(known[source], split.starts[1:]), strict=True))
        return [split.position]

    def _labels_of(self, node: Node, position: int) -> Array:
        labels = self._labels.get(node.operator.inputs[position])
        return np.full(node.input(position).shape[-1], _EVERYTHING) if labels is None else labels

    def _fresh(self, count: int) -> Array:
        self._count += count
        return np.arange(self._count - count, self._count)

    def _note(self, node: Node, labels: Array, levels: Array | None) -> None:
        self._labels[node.operator.outputs[0]] = labels
        if levels is not None and not np.isnan(levels).all():
            self._levels[node.operator.outputs[0]] = levels

    def settle(self, multiple: int) -> None:
        """Works out which labels are needed. A channel that is kept only to fill a vector needs its inputs too."""
        roots = _roots(self._count, self._ties)
        self._labels = {number: roots[labels] for number, labels in self._labels.items()}
        needed = self._needed = np.zeros(self._count, bool)
        needed[_EVERYTHING] = True
        for labels in (*self._pinned, *(self._labels[n] for n in self._editor.wanted if n in self._labels)):
            needed[roots[labels]] = True
        seen = dict.fromkeys(self._dense, -1)  # how many of its filters were kept when its inputs were last looked at

        def spread(multiple: int) -> bool:
            before = needed.sum()
            for node in reversed(self._dense):
                check_time()
                labels = self._labels[node.operator.outputs[0]]
                idle, levels = np.flatnonzero(~needed[labels]), self._levels.get(node.operator.outputs[0])
                idle = idle if levels is None else idle[np.argsort(np.isnan(levels[idle]), kind="stable")]
                needed[labels[idle[: (len(idle) - len(labels)) % multiple]]] = True
                if seen[node] != (kept := needed[labels]).sum() and node.operator.inputs[0] in self._labels:
                    seen[node] = kept.sum()
                    needed[self._labels[node.operator.inputs[0]][self._read_by(node, kept)]] = True
            return bool(needed.sum() != before)

        while spread(1):
            pass
        while not needed[roots].all():
            for labels in self._labels.values():
                needed[labels[0]] |= not needed[labels].any()
            if not spread(multiple):
                break

    def _read_by(self, node: Node, kept: Array) -> Array:
        """The input channels without which the filters `kept` would give something else."""
        filters = constants.filters_of(node)
        zero_points, rows = constants.weight_zero_points(node), np.flatnonzero(kept)
        read: Array = (filters[rows[:_GLANCE]] != zero_points[rows[:_GLANCE]]).any((0, 1))
        if (doubtful := np.flatnonzero(~read)).size:
            read[doubtful] = (filters[:, :, doubtful][rows] != zero_points[rows]).any((0, 1))
        if (reach := self._reaches.get(node.operator.inputs[0])) is not None:
            read &= ~faint.unnoticed(node, rows, reach)
        if (levels := self._levels.get(node.operator.inputs[0])) is not None:
            centred = levels - constants.input_zero_point(node)
            joins = centred == 0 if constants.meets_padding(node) else ~np.isnan(centred)
            with np.errstate(all="ignore"):
                total = np.abs(_biases(node)) + np.abs(self._terms(node, joins)).sum((1, 2))
            if (total < _bias_type(node).finite_limits[1]).all() and (total < 2.0**52).all():
                read &= ~joins
        return read

    def _terms(self, node: Node, columns: Array) -> Array:
        """What some constant input channels add to each sum."""
        levels = self._levels[node.operator.inputs[0]]
        weights = constants.filters_of(node)[:, :, columns].astype(np.float64) - constants.weight_zero_points(node)
        return np.asarray(weights * (levels[columns] - constants.input_zero_point(node)))

    def _kept(self, number: int) -> Array | None:
        """None if all are."""
        kept = self._needed[self._labels[number]] if number in self._labels else None
        return None if kept is None or kept.all() else kept

    def _port(self, number: int, tensor: Tensor) -> tuple[int, Tensor]:
        kept = self._kept(number)
        return number, tensor if kept is None else tensor.with_shape((*tensor.shape[:-1], int(kept.sum())))

    def narrowed(self, node: Node) -> Node:
        editor, operator = self._editor, node.operator
        if all(self._kept(number) is None for number in (*operator.inputs, *operator.outputs)):
            return node
        inputs: list[Port] = [self._port(n, tensor) if tensor else (n, None) for n, tensor in inputs_of(node)]
        outputs = list(map(self._port, operator.outputs, node.outputs))
        rows, columns = self._kept(operator.outputs[0]), self._kept(operator.inputs[0])
        if node.name in kinds.LAYERS:
            masks = {3: rows} if node not in self._dense else {0: rows, -1: columns}
            weights = editor.part(node.input(1), {axis: mask for axis, mask in masks.items() if mask is not None})
            inputs[1:] = weights, self._bias(node, rows, columns if node in self._dense else None)
        elif kinds.is_elementwise(node) and rows is not None:
            for at, tensor in enumerate(node.inputs):
                if tensor and is_constant(tensor) and tensor.shape[-1:] == rows.shape:
                    inputs[at] = editor.part(tensor, {-1: rows})
        elif node.name in kinds.RESHAPES:
            return stand_in([node], "RESHAPE", inputs[:1], outputs, {"new_shape": outputs[0][1].shape})
        elif node.name == "PAD" and rows is not None:
            *borders, (before, after) = node.value(1).tolist()
            inputs[1] = editor.integers([*borders, (rows[:before].sum(), rows[len(rows) - after :].sum())])
        elif node.name in ("SPLIT", "SPLIT_V"):
            sizes = editor.integers([tensor.shape[-1] for _, tensor in outputs])
            operands = inputs[node.name == "SPLIT"], sizes, editor.integers([-1])
            return stand_in([node], "SPLIT_V", operands, outputs, {"num_splits": len(outputs)})
        elif (box := kinds.box_of(node)) and columns is not None:
            start = int(columns[: box[-1].start].sum())
            return editor.slicing(
                node, inputs[0], [*box[:-1], range(start, start + outputs[0][1].shape[-1])], outputs[0]
            )
        return with_ports(node, inputs, outputs[0])

    def _bias(self, node: Node, rows: Array | None, columns: Array | None) -> Port:
        """With what the constant channels that are gone used to add."""
        values, levels = _biases(node), self._levels.get(node.operator.inputs[0])
        dtype = _bias_type(node)
        if columns is not None and levels is not None:
            with np.errstate(all="ignore"):  # in filters that go
                added = self._terms(node, ~columns & ~np.isnan(levels)).sum((1, 2))
            values = values + (added if dtype.is_float else added.astype(np.int64))
        bias = replace(node.optional(2) or Tensor("", dtype, ()), dtype=dtype, quantization=None)
        return self._editor.new(bias.with_value((values if rows is None else values[rows]).astype(dtype.numpy)))


def _biases(node: Node) -> Array:
    wide = np.float64 if node.output.dtype.is_float else np.int64
    stated = node.constant(2)
    return np.zeros(node.output.shape[-1], wide) if stated is None else stated.reshape(-1).astype(wide)


def _bias_type(node: Node) -> DType:
    """It says how wide a quantised layer's sums are, which decides their rounding."""
    if node.output.dtype.is_float:
        return DType.FLOAT32
    bias = node.optional(2)
    return bias.dtype if bias else DType.INT64 if sums_are_wide(node, node.input(0), None) else DType.INT32


def _roots(count: int, ties: Sequence[tuple[Array, Array]]) -> Array:
    """For each label, the least one that it is tied to, however indirectly."""
    roots = np.arange(count)
    if not ties:
        return roots
    left, right = (np.concatenate(side) for side in zip(*ties, strict=True))
    while not np.array_equal(a := roots[left], b := roots[right]):
        np.minimum.at(roots, np.maximum(a, b), np.minimum(a, b))
        while not np.array_equal(shorter := roots[roots], roots):
            roots = shorter
    return roots
