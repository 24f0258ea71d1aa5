"""Operators that repeat, reverse or shuffle elements in a fixed pattern."""

import math
from itertools import chain

import numpy as np

from nnkiln.graph import Array, Shape
from nnkiln.graph.frozen import frozen
from nnkiln.ops.families.padding import borders, pad
from nnkiln.ops.movement import (
    INDICES,
    MOVABLE,
    box,
    check_indices,
    index_vector,
    integers,
    moved,
    moved_unscaled,
    require_zero,
    zero_element,
)
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define


def _tile_shapes(node: Node) -> Shapes:
    source = moved(node)
    multiples = integers(node, 1, source.rank)
    node.require(all(count >= 0 for count in multiples), f"the multiples {multiples} must not be negative")
    return [tuple(size * multiple for size, multiple in zip(source.shape, multiples, strict=True))]


@define("TILE", _tile_shapes, types=MOVABLE, inputs=2)
def _tile(node: Node, x: Array, multiples: Array) -> Array:
    return np.tile(x, multiples.tolist()) if node.output.size else np.empty(node.output.shape, x.dtype)


def _reverse_shapes(node: Node) -> Shapes:
    source, axes = moved(node), node.input(1)
    node.require_type(axes, *INDICES)
    node.require_rank(axes, 0, 1)
    node.require(axes.size <= source.rank, f"{axes} names more axes than {source} has")
    for axis in () if axes.value is None else axes.value.reshape(-1).tolist():
        node.axis(axis, source.rank)
    return [source.shape]


@define("REVERSE_V2", _reverse_shapes, types=MOVABLE, inputs=2)
def _reverse(node: Node, x: Array, axes: Array) -> Array:
    named = axes.reshape(-1).tolist()
    if not all(-x.ndim <= axis < x.ndim for axis in named):
        node.fail(f"one of the axes {named} is out of range at rank {x.ndim}")
    return np.flip(x, tuple({axis % x.ndim for axis in named})) if named else x


def sequence_axes(node: Node) -> tuple[int, int]:
    """The axis along which sequences run, and the one that has a length for each index."""
    rank = node.input(0).rank
    along, batch = node.axis(node.options["seq_dim"], rank), node.axis(node.options["batch_dim"], rank)
    node.require(along != batch, f"axis {along} is both the sequence and the batch")
    return along, batch


def _reverse_sequence_shapes(node: Node) -> Shapes:
    source = moved(node)
    index_vector(node, 1, source.shape[sequence_axes(node)[1]])
    return [source.shape]


@define("REVERSE_SEQUENCE", _reverse_sequence_shapes, types=MOVABLE, inputs=2, defaults={"seq_dim": 0, "batch_dim": 0})
def _reverse_sequence(node: Node, x: Array, lengths: Array) -> Array:
    along, batch = sequence_axes(node)
    result = x.copy()
    if x.size:
        check_indices(node, lengths, x.shape[along] + 1)
        for sequence, length in zip(np.moveaxis(result, (batch, along), (0, 1)), lengths, strict=True):
            sequence[:length] = sequence[:length][::-1].copy()
    return result


@frozen
class Shuffle:
    """See a tensor in the shape `split`, put those axes in the order `axes`, and see the result as `merged`."""

    split: Shape
    axes: Shape
    merged: Shape

    def apply(self, x: Array) -> Array:
        return x.reshape(self.split).transpose(self.axes).reshape(self.merged)


def depth_shuffle(node: Node) -> Shuffle:
    source, block = moved(node), node.options["block_size"]
    node.require_rank(source, 4)
    node.require(block > 0, f"the block size {block} must be positive")
    batch, height, width, channels = source.shape
    if node.name == "DEPTH_TO_SPACE":
        split = batch, height, width, block, block, channels // block**2
        merged = batch, height * block, width * block, channels // block**2
        divides = channels % block**2 == 0
    else:
        split = batch, height // block, block, width // block, block, channels
        merged = batch, height // block, width // block, channels * block**2
        divides = height % block == width % block == 0
    node.require(divides, f"{source} does not divide into blocks of {block} × {block}")
    return Shuffle(split, (0, 1, 3, 2, 4, 5), merged)


@define("DEPTH_TO_SPACE", lambda node: [depth_shuffle(node).merged], types=MOVABLE, defaults={"block_size": 0})
@define("SPACE_TO_DEPTH", lambda node: [depth_shuffle(node).merged], types=MOVABLE, defaults={"block_size": 0})
def _shuffle_depth(node: Node, x: Array) -> Array:
    return depth_shuffle(node).apply(x)


@frozen
class Blocks:
    """How the two operators see a tensor: as [batch, the axes that have blocks, channels].

    With its border, such a tensor has the shape `whole`. Each position within a block has its own batch of images in
    the other form, which is [*block, batch, *counts, channels].
    """

    block: Shape
    before: Shape  # the border, for every axis
    after: Shape
    whole: Shape

    @property
    def counts(self) -> Shape:
        return tuple(size // block for size, block in zip(self.whole[1:], self.block, strict=False))

    @property
    def channels(self) -> Shape:
        return self.whole[1 + len(self.block) :]

    @property
    def as_batches(self) -> Shape:
        return (*self.block, self.whole[0], *self.counts, *self.channels)

    def to_space(self) -> Shuffle:
        axes = len(self.block)
        pairs = chain.from_iterable((axes + 1 + axis, axis) for axis in range(axes))
        return Shuffle(self.as_batches, (axes, *pairs, *range(2 * axes + 1, len(self.as_batches))), self.whole)

    def to_batch(self) -> Shuffle:
        back = self.to_space()
        merged = (math.prod(self.block) * self.whole[0], *self.counts, *self.channels)
        return Shuffle(tuple(back.split[axis] for axis in back.axes), tuple(np.argsort(back.axes).tolist()), merged)


def blocks(node: Node) -> Blocks:
    source, block = moved_unscaled(node), tuple(integers(node, 1))
    node.require(0 < len(block) < source.rank, f"{source} has no batch axis and {len(block)} more to put blocks on")
    node.require(min(block) > 0, f"the block shape {list(block)} must be positive")
    others = (0,) * (source.rank - 1 - len(block))
    before, after = ((0, *widths, *others) for widths in borders(node, 2, len(block)))
    if node.name == "SPACE_TO_BATCH_ND":
        whole = tuple(map(sum, zip(before, source.shape, after, strict=True)))
        divides = not any(size % step for size, step in zip(whole[1:], block, strict=False))
    else:
        spread = (size * step for size, step in zip(source.shape[1:], block, strict=False))
        whole = (source.shape[0] // math.prod(block), *spread, *source.shape[1 + len(block) :])
        divides = source.shape[0] % math.prod(block) == 0
    node.require(divides, f"{source} does not divide into blocks of {list(block)}")
    return Blocks(block, before, after, whole)


def _space_to_batch_shapes(node: Node) -> Shapes:
    require_zero(node)
    return [blocks(node).to_batch().merged]


@define("SPACE_TO_BATCH_ND", _space_to_batch_shapes, types=MOVABLE, inputs=3)
def _space_to_batch(node: Node, x: Array, *_: Array) -> Array:
    layout = blocks(node)
    return layout.to_batch().apply(pad(x, layout.before, layout.whole, zero_element(node.output)))


def _batch_to_space_shapes(node: Node) -> Shapes:
    layout = blocks(node)
    shape = tuple(size - a - b for size, a, b in zip(layout.whole, layout.before, layout.after, strict=True))
    node.require(all(size >= 0 for size in shape), f"the crops take more than the shape {list(layout.whole)} has")
    return [shape]


@define("BATCH_TO_SPACE_ND", _batch_to_space_shapes, types=MOVABLE, inputs=3)
def _batch_to_space(node: Node, x: Array, *_: Array) -> Array:
    if not node.output.size:
        return np.empty(node.output.shape, x.dtype)
    layout = blocks(node)
    return layout.to_space().apply(x)[box(layout.before, node.output.shape)]
