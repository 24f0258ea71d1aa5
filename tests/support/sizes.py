"""Runs a test's model on general programs, at its own sizes and at others.

One model in `ONE_IN` is, by its contents, and an eighth of those on OpenCL too. `NNKILN_TEST_SIZES=1` takes all.
"""

import os
import zlib

import numpy as np

import nnkiln
from nnkiln.graph.errors import filtered_warnings
from nnkiln.runtime.engine import Engine, SharedCode
from nnkiln.runtime.settings import Settings

ONE_IN = int(os.environ.get("NNKILN_TEST_SIZES", "6"))
EDGES = (1, 2, 3, 5, 7, 8, 13, 15, 16, 17, 31, 32, 33, 37)  # primes, and each side of a tile or a vector
_MOST_ELEMENTS = 200_000


class _GeneralEngine(Engine):
    def is_exact(self, shapes):
        return False


def give_up_loudly(error):
    """In place of `general.give_up`: the product falls back on exact code whatever goes wrong."""
    if not isinstance(error, nnkiln.Error):
        raise error


def is_sampled(contents, backend="cpu"):
    return zlib.crc32(contents) % (8 * ONE_IN if backend == "opencl" and ONE_IN > 1 else ONE_IN) == 0


def general_network(model, threads=1, backend="cpu"):
    """One that has exact code for no shapes, the file's included."""
    with filtered_warnings("ignore", nnkiln.FallbackWarning):
        return nnkiln.Network(_GeneralEngine(SharedCode(nnkiln.load(model), Settings(backend, threads))))


def resized(array, shape):
    """With the same values, repeated or cut."""
    return np.resize(array, shape) if array.size else np.zeros(shape, array.dtype)


def variations(arrays, rng, count=6):
    """The arrays themselves, and then with some sizes replaced, each alike wherever it stands."""
    yield arrays
    places = sorted({(axis, size) for array in arrays for axis, size in enumerate(array.shape)})
    for attempt in range(count if places else 0):
        chosen = [places[number] for number in rng.choice(len(places), 1 + attempt % 2)]
        new = {place: 0 if rng.random() < 0.04 else int(rng.choice(EDGES)) for place in chosen}
        if attempt >= count // 2:  # along any axis, as the two sides of a product need
            new = {(axis, size): to for (_, size), to in new.items() for axis in range(16) if size > 1}
        shapes = [tuple(new.get(place, place[1]) for place in enumerate(array.shape)) for array in arrays]
        if max(map(np.prod, shapes)) <= _MOST_ELEMENTS:
            yield list(map(resized, arrays, shapes))
