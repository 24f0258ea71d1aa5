"""The features of projection networks: word n-grams, and the signs of hashes of them."""

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from nnkiln.graph import Array, DType, encoding, memory
from nnkiln.ops.movement import moved, single
from nnkiln.ops.node import Node
from nnkiln.ops.numerics.hashes import fingerprint
from nnkiln.ops.registry import Shapes, define

SEED_BYTES = 4
_MOST_GRAMS = 1 << 22  # their number can grow exponentially with the sentence
_HASHABLE = [dtype for dtype in DType if dtype.bits == 8 * dtype.numpy.itemsize and dtype is not DType.RESOURCE]


def _projection_shapes(node: Node) -> Shapes:
    seeds, items, weights, kind = node.input(0), node.input(1), node.optional(2), node.options["type"]
    node.require_type(seeds, DType.FLOAT32)
    node.require_type(node.output, DType.INT32)
    node.require_rank(seeds, 2)
    node.require(seeds.size and seeds.shape[1] <= 32, f"{seeds} must have some rows of 1 to 32 seeds")
    node.require(items.rank and items.shape[0], f"{items} must have at least one row")
    if weights is not None:
        node.require_type(weights, DType.FLOAT32)
        node.require(weights.shape == items.shape[:1], f"{weights} must have a weight for each row of {items}")
    node.require(kind in ("SPARSE", "DENSE"), f"the type {kind} is neither SPARSE nor DENSE")
    return [(seeds.shape[0] if kind == "SPARSE" else seeds.size,)]


@define(
    "LSH_PROJECTION",
    _projection_shapes,
    types=(*_HASHABLE, DType.STRING),
    inputs=(2, 3),
    typed_input=1,
    defaults={"type": "UNKNOWN"},
    note="Rows of float16, or of more than 1,024 bytes, run on the reference.",
)
def _projection(node: Node, seeds: Array, items: Array, weights: Array | None = None) -> Array:
    """A bit for each seed: whether the weighted sum of the hashes of (seed, row), over all rows, is positive.

    A row is an equal share of the tensor's stored bytes, which for strings include their table of offsets.
    """
    stored = encoding.encode(items, node.input(1).dtype)
    rows = stored[: stored.size - stored.size % len(items)].reshape(len(items), stored.size // len(items))
    keys = np.empty((seeds.size, len(rows), SEED_BYTES + rows.shape[1]), np.uint8)
    keys[..., :SEED_BYTES], keys[..., SEED_BYTES:] = encoding.encode(seeds, DType.FLOAT32).reshape(-1, 1, 4), rows

    def fetch(offset: int, count: int) -> Array:
        return keys[..., offset : offset + count].copy().view(f"<u{count}")[..., 0].astype(np.int64)

    terms = fingerprint(fetch, keys.shape[2]).astype(np.float64) * (1 if weights is None else weights)
    bits: Array = np.cumsum(terms, axis=1)[:, -1] > 0
    if node.options["type"] == "DENSE":
        return bits
    functions, width = seeds.shape
    signatures = (bits.reshape(seeds.shape) << np.arange(width)[::-1]).sum(axis=1)
    return np.asarray(signatures + (np.arange(functions) << width))


def _words(sentence: bytes) -> list[bytes]:
    """As in LiteRT, a space at the very start is taken for part of a word, which is dropped unless it is the last."""
    pieces = re.split(rb"(?<!\A)\s", sentence)
    return [piece for number, piece in enumerate(pieces, 1) if piece[:1].strip() or (piece and number == len(pieces))]


def _grams(words: int, size: int, skip: int, shorter_too: bool) -> Iterator[list[int]]:
    """The positions of each gram's words, depth first, with a gram after those that extend it."""
    gram: list[int] = []
    following = 0
    while True:
        room = words if shorter_too else words - (size - len(gram) - 1)
        if len(gram) < size and following < room and (not gram or following - gram[-1] <= skip + 1):
            gram.append(following)
            following += 1
        elif gram:
            if shorter_too or len(gram) == size:
                yield gram
            following = gram.pop() + 1
        else:
            return


def _skip_gram_shapes(node: Node) -> Shapes:
    single(node, 0, moved(node).dtype)
    return [None]


@define(
    "SKIP_GRAM",
    _skip_gram_shapes,
    types=[DType.STRING],
    defaults={"ngram_size": 0, "max_skip_size": 0, "include_all_ngrams": False},
    note="The output's shape depends on the data.",
)
def _skip_gram(node: Node, sentence: Array) -> Array:
    words, size = _words(sentence.item()), node.options["ngram_size"]
    if len(words) < size:
        return np.empty(0, object)
    grams = _grams(len(words), size, node.options["max_skip_size"], node.options["include_all_ngrams"])
    joined = []
    for gram in islice(grams, _MOST_GRAMS + 1):
        joined.append(b" ".join(words[position] for position in gram))
        memory.require(len(joined[-1]), lambda: f"the grams of {node}")
    if len(joined) > _MOST_GRAMS:
        node.fail(f"a sentence of {len(words):,} words has more than {_MOST_GRAMS:,} such grams")
    return np.array(joined, object)
