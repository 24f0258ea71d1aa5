"""Random numbers, from the same Philox stream as LiteRT's. Each operator goes on where its last run stopped."""

import numpy as np

from nnkiln.graph import Array, DType, Tensor
from nnkiln.ops.movement import integer, shape_from
from nnkiln.ops.node import Node
from nnkiln.ops.numerics.hashes import Word, philox
from nnkiln.ops.registry import Shapes, define
from nnkiln.ops.state import ENTROPY

_SEEDS = {"seed": 0, "seed2": 0}
LEAST_UNIFORM = 1e-7  # keeps the logarithm finite


def generator_at_start(node: Node) -> Tensor:
    """The blocks drawn so far, the key and the stream. Without seeds the last two are drawn anew."""
    seeds = np.array([node.options["seed"], node.options["seed2"]], np.int64).astype(np.int32).tolist()
    start = [0, *seeds] if any(seeds) else [0, ENTROPY, ENTROPY]
    return Tensor("generator", DType.INT64, ()).with_value(np.array(start, np.int64))


def blocks_per_run(node: Node) -> int:
    """How far a run moves the stream. MULTINOMIAL skips far more than it draws, as TensorFlow's does."""
    if node.name == "MULTINOMIAL":
        rows, samples = node.output.shape
        return rows * -(-samples // 4) * 4 * 512
    return -(-node.output.size // 4)


def float32_steps(number: Word) -> Word:
    """A uniform number in [0, 1), in steps of 2^-23."""
    return number & 0x7FFFFF


def float64_steps(high: Word, low: Word) -> Word:
    """A uniform number in [0, 1), in steps of 2^-52."""
    return (high & 0xFFFFF) << 32 | low


def _draw(node: Node, count: int) -> Array:
    """The next `count` 32-bit numbers, and the rest of their last block."""
    generator = node.memory(generator_at_start(node))
    numbers = philox(generator[0] + np.arange(-(-count // 4)), generator[1], generator[2])
    generator[0] += blocks_per_run(node)
    return np.stack(numbers, axis=1).reshape(-1)


def _random_shapes(node: Node) -> Shapes:
    node.require(node.outputs, "it has no output")
    node.require_type(node.output, DType.FLOAT32)
    return [shape_from(node, 0)]


@define("RANDOM_UNIFORM", _random_shapes, types=[DType.INT32, DType.INT64], defaults=_SEEDS, pure=False)
@define("RANDOM_STANDARD_NORMAL", _random_shapes, types=[DType.INT32, DType.INT64], defaults=_SEEDS, pure=False)
def _random(node: Node, _: Array) -> Array:
    """Each two uniform numbers give two normal ones, by the method of Box and Muller."""
    values = float32_steps(_draw(node, node.output.size)) * 2.0**-23
    if node.name == "RANDOM_STANDARD_NORMAL":
        radius = np.sqrt(-2 * np.log(np.maximum(values[::2], LEAST_UNIFORM)))
        angle = (2 * np.pi * values[1::2]).astype(np.float32).astype(np.float64)
        values = np.stack([np.sin(angle) * radius, np.cos(angle) * radius], axis=1).reshape(-1)
    return np.reshape(values[: node.output.size], node.output.shape)


def _multinomial_shapes(node: Node) -> Shapes:
    logits = node.input(0)
    node.require(node.outputs, "it has no output")
    node.require_type(node.output, DType.INT32, DType.INT64)
    node.require(logits.rank == 2 and logits.shape[1], f"{logits} must have the shape [rows, one class or more]")
    samples = integer(node, 1)
    node.require(samples >= 0, f"it cannot draw {samples} samples")
    return [(logits.shape[0], samples)]


@define("MULTINOMIAL", _multinomial_shapes, types=[DType.FLOAT32], inputs=2, defaults=_SEEDS, pure=False)
def _multinomial(node: Node, logits: Array, _: Array) -> Array:
    """A logit that is not finite is never drawn. A row without any other gives the number of classes."""
    numbers, count = _draw(node, 2 * node.output.size), node.output.size
    uniform = np.reshape(float64_steps(numbers[::2], numbers[1::2])[:count] * 2.0**-52, node.output.shape)
    finite = np.where(np.isfinite(logits), logits, -np.inf).astype(np.float64)
    greatest = finite.max(axis=1, keepdims=True, initial=np.finfo(np.float32).min)
    result = np.empty(node.output.shape, np.int64)
    for row, totals in enumerate(np.cumsum(np.exp(finite - greatest), axis=1)):
        result[row] = np.searchsorted(totals, uniform[row] * totals[-1], side="right")
    return result
