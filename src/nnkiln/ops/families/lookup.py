"""Operators that fetch whole rows of a table: embeddings by their number, and values by their key."""

import math

import numpy as np

from nnkiln.graph import Array, DType
from nnkiln.ops.families.gathering import flat_indices
from nnkiln.ops.movement import MOVABLE, TABLES, check_indices, index_vector, moved, row_types, shape_from
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define

_HYBRID_TABLES = (DType.INT8, DType.UINT8, DType.INT4, DType.INT2)


def row_scales(node: Node) -> Array | None:
    """For a table that EMBEDDING_LOOKUP dequantises, its scales as [rows or 1, the equal runs of a row]."""
    table, output = node.input(1), node.output
    if output.dtype in row_types(table):
        return None
    node.require_type(output, table.dtype, DType.FLOAT32, DType.FLOAT16)
    node.require_type(table, output.dtype, *_HYBRID_TABLES)
    quantization = table.quantization
    if quantization is None or quantization.zero_points.any():
        node.refuse(f"{table} needs a scale and no zero point to give floats")
    rows, scales = table.shape[0], quantization.scales
    if quantization.block_size:
        fits = table.shape[-1] % quantization.block_size == 0 and scales.size * quantization.block_size == table.size
    else:
        fits = scales.size == 1 or (quantization.axis == 0 and scales.size == rows)
    node.require(fits, f"{table} must have one scale, or one for each row or each whole block")
    return scales.reshape(min(rows, scales.size) or 1, -1)


def _embedding_shapes(node: Node) -> Shapes:
    ids, table = index_vector(node, 0), node.input(1)
    node.require(table.rank >= 2, f"{table} must have at least two axes")
    node.require(table.shape[0] or not ids.size, f"{table} is empty, so every index is out of range")
    row_scales(node)
    return [(ids.size, *table.shape[1:])]


@define(
    "EMBEDDING_LOOKUP",
    _embedding_shapes,
    types=TABLES,
    inputs=2,
    typed_input=1,
    note="Gives floats from int8, int4 and int2 tables with a scale for the table, each row or each block.",
)
def _embedding_lookup(node: Node, ids: Array, table: Array) -> Array:
    if not node.output.size:
        return np.empty(node.output.shape, table.dtype)
    check_indices(node, ids, len(table))
    scales, rows = row_scales(node), table[ids]
    if scales is None:
        return rows
    runs = rows.view(np.int8).reshape(ids.size, scales.shape[1], -1)  # old converters stored int8 as uint8
    return np.reshape(runs * scales[ids if len(scales) > 1 else [0], :, None], rows.shape)


def _sparse_embedding_shapes(node: Node) -> Shapes:
    ids, places, weights, table = index_vector(node, 0), node.input(1), node.input(3), moved(node, 4)
    node.require_type(places, DType.INT32, DType.INT64)
    node.require_type(weights, DType.FLOAT32)
    node.require(node.options["combiner"] in ("SUM", "MEAN", "SQRTN"), "the combiner is none of SUM, MEAN, SQRTN")
    node.require(table.rank >= 2, f"{table} must have at least two axes")
    sparse_shape = shape_from(node, 2)
    fits = sparse_shape and places.shape == (ids.size, len(sparse_shape)) and weights.shape == ids.shape
    node.require(fits, f"{ids}, {places} and {weights} are no sparse tensor of the shape {list(sparse_shape)}")
    bags = sparse_shape[:-1]
    node.require(not ids.size or (table.shape[0] and math.prod(bags)), "every index is out of an empty range")
    return [(*bags, *table.shape[1:])]


@define(
    "EMBEDDING_LOOKUP_SPARSE",
    _sparse_embedding_shapes,
    types=[DType.FLOAT32],
    inputs=5,
    typed_input=4,
    defaults={"combiner": "SUM"},
)
def _sparse_embedding_lookup(node: Node, ids: Array, places: Array, _: Array, weights: Array, table: Array) -> Array:
    """Each run of entries for one bag is added to that bag, which is then divided by the run's weight."""
    result, combiner = np.zeros(node.output.shape, np.float32), node.options["combiner"]
    if not (ids.size and result.size):
        return result
    check_indices(node, ids, len(table))
    bags = flat_indices(node, places, result.shape[: places.shape[1] - 1])
    sums, rows = result.reshape(-1, table[0].size), table.reshape(len(table), -1)
    for run in np.split(np.arange(ids.size), np.flatnonzero(np.diff(bags)) + 1):
        bag, total = sums[bags[run[0]]], np.float32(0)
        for row, weight in zip(ids[run], weights[run], strict=True):
            bag += rows[row] * weight
            total += weight * weight if combiner == "SQRTN" else weight
        if combiner != "SUM":
            bag /= np.sqrt(total) if combiner == "SQRTN" else total
    return result


def _hashtable_lookup_shapes(node: Node) -> Shapes:
    wanted, keys, table = index_vector(node, 0), index_vector(node, 1), node.input(2)
    node.require_type(keys, wanted.dtype)
    node.require(table.shape[:1] == keys.shape and keys.size, f"{table} must have a row for each of {keys}, and some")
    node.require(len(node.outputs) == 2, "it must have two outputs")
    node.require_type(node.output, table.dtype)
    node.require_type(node.outputs[1], DType.UINT8)
    return [(wanted.size, *table.shape[1:]), wanted.shape]


@define("HASHTABLE_LOOKUP", _hashtable_lookup_shapes, types=MOVABLE, inputs=3, typed_input=2)
def _hashtable_lookup(node: Node, wanted: Array, keys: Array, table: Array) -> list[Array]:
    """The keys should be sorted. The search is `std::lower_bound` step by step, so it agrees where they are not."""
    low, high = np.zeros(wanted.shape, np.int64), np.full(wanted.shape, keys.size)
    for _ in range(keys.size.bit_length()):
        middle = np.minimum((low + high) // 2, keys.size - 1)
        is_later = (low < high) & (keys[middle] < wanted)
        low, high = np.where(is_later, middle + 1, low), np.where(is_later, high, middle)
    found = np.minimum(low, keys.size - 1)
    rows, hits = table[found], keys[found] == wanted
    rows[~hits] = b"" if table.dtype == object else 0
    return [rows, hits]
