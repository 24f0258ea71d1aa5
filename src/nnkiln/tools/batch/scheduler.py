"""Hands inputs to workers in chunks, and gives the results back in order.

Only a few chunks for each worker are on their way at a time, which bounds the memory. Results do not depend on how the
inputs were cut into chunks.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from nnkiln.graph import BackendError
from nnkiln.tools.batch.job import Done, Job
from nnkiln.tools.batch.sources import Item, Source
from nnkiln.tools.batch.workers import WorkerLost, Workers

_CHUNKS_PER_WORKER = 4
_CHUNK_SECONDS = 0.1  # long enough to hide the cost of a hand-over, and short enough for all workers to end together
_CHUNK_BYTES = 2 << 20  # of the inputs, and of the results
_FATAL = "its worker died on it, twice; it may need more memory than there is"


def results(source: Source, start: int, job: Job, workers: Workers) -> Iterator[Done]:
    waiting: deque[tuple[list[Item], Callable[[], Done]]] = deque()
    size, position = 1, start
    while waiting or position < len(source):
        count = workers.count
        while len(waiting) < _CHUNKS_PER_WORKER * count and position < len(source):
            fair_share = -(-(len(source) - position) // (2 * count))
            items = source.items(position, _chunk_end(source, position, min(size, fair_share)))
            waiting.append((items, workers.submit(items)))
            position += len(items)
        items, wait = waiting.popleft()
        try:
            done = wait()
        except WorkerLost:
            workers.recover()
            position -= sum(len(later) for later, _ in waiting)
            waiting.clear()
            yield from (alone(item, job, workers) for item in items)
        else:
            by_time = _CHUNK_SECONDS / max(done.seconds, 1e-6)
            by_size = _CHUNK_BYTES / max(sum(map(len, [*done.parts, *(file for _, file in done.drawings)])), 1)
            size = max(int(done.count * min(by_time, by_size, 8)), 1)
            yield done


def _chunk_end(source: Source, start: int, most: int) -> int:
    total = 0
    for position in range(start, start + most):
        total += source.stamp(position)[1]
        if total >= _CHUNK_BYTES:
            return position + 1
    return start + most


def alone(item: Item, job: Job, workers: Workers) -> Done:
    """With no other on its way, an input is blamed for a worker's death only if it is the cause."""
    item = item.stamped()
    assert item.stamp
    done = _attempt([item], workers) or _attempt([item], workers)
    if done is None and _attempt([], workers) is None:
        raise BackendError("the workers die even without an input; run the same command again to go on from here")
    return done or Done([item.stamp], job.encoding.failure(item.name, _FATAL), [(item.name, _FATAL)])


def _attempt(items: Sequence[Item], workers: Workers) -> Done | None:
    try:
        return workers.submit(items)()
    except WorkerLost:
        workers.recover()
        return None
