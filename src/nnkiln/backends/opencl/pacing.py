"""Feeds a long run to the device a little at a time. OpenCL cannot take back what was enqueued, nor end a wait."""

import time
from collections.abc import Callable, Iterable, Mapping

from nnkiln.backends.opencl import driver
from nnkiln.backends.opencl.bound import BoundKernel
from nnkiln.backends.opencl.image import LONG_WORK, Branch, Command, Launch, Loop, Pieces, Repeat
from nnkiln.backends.opencl.queues import Queue
from nnkiln.graph.deadlines import check_time

_LEAST_WORK = LONG_WORK >> 10  # that a launch counts for
_SLICE_SECONDS, _MOST_GROWTH = 0.1, 4
_LONGEST_NAP = 0.02  # seconds


class Pacer:
    def __init__(self, queue: Queue, kernels: Mapping[int, BoundKernel]) -> None:
        self._queue, self._kernels = queue, kernels
        self._unawaited_work = 0
        self._groups: dict[int, int] = {}  # in a slice of each long launch

    def launch(self, launch: Launch, whole: Callable[[Launch], None]) -> None:
        if launch.work < LONG_WORK:
            whole(launch)
            self._unawaited_work += max(launch.work, _LEAST_WORK)
            if self._unawaited_work > LONG_WORK:
                self.wait()
            return
        done, groups = 0, self._groups.get(launch.number) or max(launch.groups * LONG_WORK // launch.work, 1)
        while done < launch.groups:
            count = min(groups, launch.groups - done)
            sizes = (count * launch.items,), (launch.items,), (done * launch.items,)
            driver.pyopencl().enqueue_nd_range_kernel(self._queue.raw, self._kernels[launch.number].raw, *sizes)
            done, seconds = done + count, self.wait()
            if count == groups:
                # A slice too small to fill the device is no quicker than a larger one, so none shrinks.
                groups = min(int(groups * min(max(_SLICE_SECONDS / seconds, 1), _MOST_GROWTH)), launch.groups)
        self._groups[launch.number] = groups

    def wait(self) -> float:
        """For all that was enqueued. Returns how many seconds that took."""
        cl, started = driver.pyopencl(), time.perf_counter()
        marker = self._queue.mark()
        while True:
            check_time()
            is_done = marker.command_execution_status <= cl.command_execution_status.COMPLETE  # or has failed
            seconds = time.perf_counter() - started
            if is_done:
                self._unawaited_work = 0
                return max(seconds, 1e-9)
            time.sleep(min(seconds / 64, _LONGEST_NAP))


def work_of(commands: Iterable[Command]) -> int:
    """With both sides of each branch, and one round of each loop whose count is not known."""

    def work(command: Command) -> int:
        match command:
            case Repeat(count, body):
                return count * work_of(body)
            case Pieces():
                return len(command.starts) * work_of(command.body)
            case Branch(_, first, second) | Loop(_, first, second):
                return work_of(first + second)
        return max(command.work, _LEAST_WORK) if command.groups else 0

    return sum(map(work, commands))
