"""How many threads share a kernel, and in how many chunks each takes its share."""

import math
from collections.abc import Mapping

from nnkiln.graph import Array

_CYCLES_WORTH_A_THREAD = 1500  # handing work over and waiting for it costs about a thousand
CYCLES_WORTH_WAKING = 50_000  # for a whole program: waking a worker is a system call
_SMALLEST_CHUNK_CYCLES = 4000
_MOST_CHUNKS = 5
SHARING_WORDS = 3  # that a kernel's places start with: its items, threads and chunks


def share_out(places: Array, cycles: Mapping[int, float], threads: int) -> bool:
    """Fill in the threads and chunks, given the cycles of the kernel at each position. True if any is shared."""
    if threads == 1 or sum(cycles.values()) < CYCLES_WORTH_WAKING:
        return False
    for start, own in cycles.items():
        places[start + 1 : start + SHARING_WORDS] = _sharing_of(int(places[start]), own, threads)
    return any(places[start + 1] > 1 for start in cycles)


def _sharing_of(items: int, cycles: float, threads: int) -> tuple[int, int]:
    # Each further thread costs the caller time too, so their number grows with the root of the work.
    worthwhile = int(2 * math.sqrt(cycles / (2 * _CYCLES_WORTH_A_THREAD)))
    threads = min(threads, items, worthwhile)
    if threads < 2:
        return 1, 1
    pieces = min(items // threads, int(cycles / threads / _SMALLEST_CHUNK_CYCLES))
    return threads, min(max(pieces.bit_length(), 1), _MOST_CHUNKS)
