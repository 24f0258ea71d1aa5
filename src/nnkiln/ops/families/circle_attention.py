"""Circle's operators for language models: rotary positions, and one decoding step of attention.

ROPE turns each pair (a, b) along the last axis into (a cos − b sin, b cos + a sin), with tables as wide as that axis.
GPT_NEOX pairs the first half with the second, and GPT_J pairs neighbours.
"""

from enum import IntEnum

import numpy as np

from nnkiln.graph import Array, DType, Tensor
from nnkiln.ops.movement import check_indices, single
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define


def pair_distance(node: Node, width: int) -> int:
    """How far apart the two elements of a pair lie."""
    mode = node.options.get("mode", "GPT_NEOX")
    if mode not in ("GPT_NEOX", "GPT_J"):
        node.refuse(f"the mode {mode} is neither GPT_NEOX nor GPT_J")
    node.require(width > 0 and width % 2 == 0, f"{width} elements do not form pairs")
    return width // 2 if mode == "GPT_NEOX" else 1


def _rope_shapes(node: Node) -> Shapes:
    x = node.input(0)
    pair_distance(node, x.shape[node.axis(-1, x.rank)])
    node.require_type(node.output, DType.FLOAT32)
    for table in (node.input(1), node.input(2)):
        node.require_type(table, DType.FLOAT32)
        sizes = zip(table.shape[::-1], x.shape[::-1], strict=False)
        fits = table.rank <= x.rank and table.shape[-1:] == x.shape[-1:] and all(a in (1, b) for a, b in sizes)
        node.require(fits, f"the table {table} does not broadcast to the rows of {x}")
    return [x.shape]


@define("ROPE", _rope_shapes, types=[DType.FLOAT32], inputs=3, defaults={"mode": "GPT_NEOX"})
def _rotate(node: Node, x: Array, sines: Array, cosines: Array) -> Array:
    pairs = x.reshape(-1, 2, pair_distance(node, x.shape[-1]))
    return np.asarray(x * cosines + np.stack([-pairs[:, 1], pairs[:, 0]], axis=1).reshape(x.shape) * sines)


class Attention(IntEnum):
    """The positions of ATTENTION's inputs."""

    TOKEN = 0  # [1, 1, heads × depth]
    QUERY_WEIGHTS = 1
    KEY_WEIGHTS = 2
    VALUE_WEIGHTS = 3
    OUTPUT_WEIGHTS = 4
    COSINES = 5  # [depth], for this position
    SINES = 6
    MASK = 7  # added to the scores
    KEYS = 8  # a cache of [1, positions, heads, depth]
    VALUES = 9
    POSITION = 10  # in the caches, of this token


CACHES = Attention.KEYS, Attention.VALUES


def context_length(node: Node) -> int:
    """How many positions the token attends to, before the mask."""
    return min(node.input(Attention.MASK).size, node.input(Attention.KEYS).shape[1])


def _attention_shapes(node: Node) -> Shapes:
    token, keys, mask = (node.input(at) for at in (Attention.TOKEN, Attention.KEYS, Attention.MASK))
    node.require_rank(token, 3)
    node.require_rank(keys, 4)
    if token.shape[:2] != (1, 1):
        node.refuse(f"it decodes one token of one sequence, not {token}")
    _, positions, heads, depth = keys.shape
    width = heads * depth
    pair_distance(node, depth)
    node.require(token.size == width > 0, f"{token} is not as wide as the heads of {keys}")

    def require_shape(tensor: Tensor, *shape: int) -> None:
        node.require_type(tensor, *(dtype for dtype in DType if dtype.numpy == np.float32))
        node.require(tensor.shape == shape, f"{tensor} must have the shape {list(shape)}")

    for position in range(Attention.QUERY_WEIGHTS, Attention.OUTPUT_WEIGHTS + 1):
        require_shape(node.input(position), width, width)
    for row, size in ((node.input(Attention.COSINES), depth), (node.input(Attention.SINES), depth), (mask, mask.size)):
        require_shape(row, *[1] * (row.rank - 1), size)
    for position in CACHES:
        require_shape(node.input(position), 1, positions, heads, depth)
        is_shared = node.operator.inputs.count(node.operator.inputs[position]) > 1
        node.require(not (is_shared and node.input(position).is_variable), "a cache also serves as another input")
    node.require(context_length(node), "its cache or its mask is empty")
    single(node, Attention.POSITION, DType.INT64, DType.INT32)
    for output in node.outputs:
        node.require_type(output, DType.FLOAT32)
    return [token.shape]


@define(
    "ATTENTION",
    _attention_shapes,
    types=[DType.FLOAT32],
    inputs=len(Attention),
    pure=False,
    note="one token; its key and value stay in a cache only if that is a variable tensor",
)
def _attend(node: Node, *inputs: Array) -> Array:
    token, *weights, cosines, sines, mask, keys, values, position = inputs
    context, heads_shape = context_length(node), keys.shape[2:]
    check_indices(node, position, context)
    query, key, value = ((matrix @ token.reshape(-1)).reshape(heads_shape) for matrix in weights[:3])
    query, key = (_rotate(node, x, sines.reshape(-1), cosines.reshape(-1)) for x in (query, key))
    keys, values = (inputs[at] if node.input(at).is_variable else inputs[at].copy() for at in CACHES)
    keys[0, position.item()], values[0, position.item()] = key, value
    scores = np.einsum("hd,phd->hp", query, keys[0, :context]) * heads_shape[1] ** -0.5 + mask.reshape(-1)[:context]
    shares = np.exp(scores.astype(np.float64) - scores.max(axis=1, keepdims=True))
    mixed = np.einsum("hp,phd->hd", shares / shares.sum(axis=1, keepdims=True), values[0, :context])
    return np.asarray(weights[3] @ mixed.astype(np.float32).reshape(-1)).reshape(token.shape)
