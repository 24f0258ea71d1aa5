"""Circle's Huffman-coded bytes.

Two little-endian 64-bit numbers count the bits of the tree and of the codes. Those bits follow without a gap, each
byte's highest first. The tree is in preorder: a 1 and two subtrees, or a 0 and the eight bits of a leaf's value. In a
code, 0 goes to the first subtree.
"""

import struct
from collections.abc import Iterator

import numpy as np

from nnkiln.graph import Array, ModelError, memory

_HEADER = struct.Struct("<2Q")
_MOST_TREE_BITS = 255 + 256 * 9
_LEAF = 256  # a child from here up is a leaf, with its value added; any other is a fork's number


def decode(coded: bytes, count: int) -> Array:
    """Exactly `count` bytes."""
    tree_bits, code_bits = _HEADER.unpack_from(coded[: _HEADER.size].ljust(_HEADER.size, b"\xff"))
    body, end = memoryview(coded)[_HEADER.size :], tree_bits + code_bits
    if end > 8 * len(body):
        raise ModelError("its Huffman codes are cut short")
    if tree_bits > _MOST_TREE_BITS:
        raise ModelError("its Huffman tree has more than 256 values")
    root, children = _tree(_bits(body, 0, tree_bits))
    if root >= _LEAF and not code_bits:  # the only value needs no bit
        memory.require(count, "Huffman-coded weights, unpacked")
        return np.frombuffer(bytes([root - _LEAF]) * count, np.uint8)
    if root >= _LEAF:
        raise ModelError("it has Huffman codes, but its tree has just one value")
    memory.require(2 * code_bits, "Huffman-coded weights, unpacked")

    def follow(fork: int, bits: Iterator[int]) -> tuple[bytes, int]:
        found = []
        for bit in bits:
            if (fork := children[2 * fork + bit]) >= _LEAF:
                found.append(fork - _LEAF)
                fork = root
        return bytes(found), fork

    # A byte at a time, through a table of what each gives from each fork, which fills as it is needed.
    first = min(tree_bits + -tree_bits % 8, end)
    last = max(end - end % 8, first)
    piece, fork = follow(root, _bits(body, tree_bits, first))
    values, steps = bytearray(piece), dict[int, tuple[bytes, int]]()
    for byte in body[first // 8 : last // 8]:
        if (key := fork << 8 | byte) not in steps:
            steps[key] = follow(fork, (byte >> shift & 1 for shift in range(7, -1, -1)))
        piece, fork = steps[key]
        values += piece
    piece, fork = follow(fork, _bits(body, last, end))
    values += piece
    if fork != root:
        raise ModelError("its last Huffman code is cut short")
    if len(values) != count:
        raise ModelError(f"its Huffman codes give {len(values):,} values, but its shape needs {count:,}")
    return np.frombuffer(bytes(values), np.uint8)


def _bits(body: memoryview, start: int, end: int) -> Iterator[int]:
    return (body[at >> 3] >> (7 - at % 8) & 1 for at in range(start, end))


def _tree(bits: Iterator[int]) -> tuple[int, list[int]]:
    """The root, and the two children of each fork."""
    children, unfilled = [0] * (2 * _LEAF + 1), [-1]  # the last place is the root's
    forks = 0
    try:
        while unfilled and forks < _LEAF:
            place = unfilled.pop()
            if next(bits):
                children[place] = forks
                unfilled += 2 * forks + 1, 2 * forks
                forks += 1
            else:
                children[place] = _LEAF + sum(
                    [next(bits) << shift for shift in range(7, -1, -1)]
                )  # a generator would hide the end of `bits`
    except StopIteration:
        raise ModelError("its Huffman tree is cut short") from None
    if unfilled or next(bits, None) is not None:
        raise ModelError("its Huffman tree is damaged")
    return children[-1], children
