"""StableHLO's random bits: Philox 4×32 or Threefry 2×32 (Salmon et al., 2011) of a counter, under a key.

The state is the key and then the counter. Each count gives one block of bits. Like `nnkiln.ops.numerics.hashes`, this
takes NumPy's arrays and the compiler's expressions alike.
"""

from collections.abc import Sequence

import numpy as np

from nnkiln.graph import Array, DType
from nnkiln.ops.node import Node
from nnkiln.ops.numerics.hashes import LOW_HALF, Word, philox, shift_right
from nnkiln.ops.registry import Shapes, define

_STATE_SIZES = {"DEFAULT": (2, 3), "PHILOX": (2, 3), "THREEFRY": (2,)}
_THREEFRY_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def _threefry(key: Word, counter: Word) -> list[Word]:
    key_0, key_1, a, b = key & LOW_HALF, shift_right(key, 32), counter & LOW_HALF, shift_right(counter, 32)
    keys = key_0, key_1, key_0 ^ key_1 ^ 0x1BD11BDA
    a, b = a + key_0 & LOW_HALF, b + key_1 & LOW_HALF
    for group in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            a = a + b & LOW_HALF
            b = (b << rotation | b >> 32 - rotation) & LOW_HALF ^ a
        a, b = a + keys[group % 3] & LOW_HALF, b + keys[(group + 1) % 3] + group & LOW_HALF
    return [a, b]


def block_size(node: Node) -> int:
    """In elements of the output."""
    return (64 if node.options["algorithm"] == "THREEFRY" else 128) // node.outputs[1].dtype.bits


def block_count(node: Node) -> int:
    return -(-node.outputs[1].size // block_size(node))


def random_block(node: Node, state: Sequence[Word], number: Word) -> list[Word]:
    """The elements of the block that comes `number` counts after `state`."""
    if node.options["algorithm"] == "THREEFRY":
        words = _threefry(state[0], state[1] + number)
    else:
        words = philox(state[1] + number, state[0], state[2 if len(state) == 3 else 0])
    if node.outputs[1].dtype.bits == 32:
        return words
    return [low | high << 32 for low, high in zip(words[::2], words[1::2], strict=True)]


def _shapes(node: Node) -> Shapes:
    state, algorithm = node.input(0), node.options["algorithm"]
    node.require(len(node.outputs) == 2, "it must have two outputs: the next state and the bits")
    if algorithm not in _STATE_SIZES:
        node.refuse(f"the algorithm {algorithm} is none of {', '.join(_STATE_SIZES)}")
    node.require_rank(state, 1)
    sizes = _STATE_SIZES[algorithm]
    node.require(state.size in sizes, f"the state {state} must have {' or '.join(map(str, sizes))} elements")
    node.require_type(node.outputs[0], DType.UINT64)
    node.require_type(node.outputs[1], DType.INT32, DType.UINT32, DType.INT64, DType.UINT64)
    return [state.shape, node.outputs[1].shape]


@define("STABLEHLO_RNG_BIT_GENERATOR", _shapes, types=[DType.UINT64], defaults={"algorithm": "DEFAULT"})
def _random_bits(node: Node, state: Array) -> list[Array]:
    bits, count, next_state = node.outputs[1], block_count(node), state.astype(np.int64)
    blocks = np.stack(random_block(node, list(next_state), np.arange(count, dtype=np.int64)), axis=1)
    next_state[1] += count
    return [next_state.view(np.uint64), blocks.reshape(-1)[: bits.size].reshape(bits.shape).astype(bits.dtype.numpy)]
