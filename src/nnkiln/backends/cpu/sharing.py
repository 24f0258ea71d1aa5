"""How many threads share a kernel, and in how many chunks each takes its share."""

import math
from typing import NamedTuple

_CYCLES_WORTH_A_THREAD = 1500  # handing work over and waiting for it costs about a thousand
_CYCLES_WORTH_WAKING = 50_000  # for a whole program: waking a worker is a system call
_SMALLEST_CHUNK_CYCLES = 4000
_MOST_CHUNKS = 5


class Sharing(NamedTuple):
    threads: int
    chunks: int


ALONE = Sharing(1, 1)


def threads_for(program_cycles: float, threads: int) -> int:
    return threads if program_cycles >= _CYCLES_WORTH_WAKING else 1


def sharing_of(items: int, cycles: float, threads: int) -> Sharing:
    # Each further thread costs the caller time too, so their number grows with the root of the work.
    worthwhile = int(2 * math.sqrt(cycles / (2 * _CYCLES_WORTH_A_THREAD)))
    threads = min(threads, items, worthwhile)
    if threads < 2:
        return ALONE
    pieces = min(items // threads, int(cycles / threads / _SMALLEST_CHUNK_CYCLES))
    return Sharing(threads, min(max(pieces.bit_length(), 1), _MOST_CHUNKS))
