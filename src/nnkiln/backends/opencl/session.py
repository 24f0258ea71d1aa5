"""What one run at a time needs: a queue, an arena, pinned memory to copy through, and kernels with arguments set."""

import os
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nnkiln.backends.interface import Arguments
from nnkiln.backends.opencl import driver
from nnkiln.backends.opencl.image import LONG_WORK, Branch, Command, Image, Launch, Loop, Repeat, launches_in
from nnkiln.backends.opencl.memory import DeviceArray
from nnkiln.backends.opencl.pacing import Pacer, work_of
from nnkiln.graph import Array
from nnkiln.graph.deadlines import check_time

_STATUS_BYTES = 4
_FIXED_PARAMETERS = 4  # of a kernel, before its offsets
_SHORT_RUN_SECONDS = 0.5
_CHUNK_BYTES = 2 << 20  # a large input goes in pieces, each on its way while the next is copied


def waits_for_each() -> bool:
    return os.environ.get("NNKILN_OPENCL_WAIT", "") not in ("", "0")


def new_arena(queue: Any, nbytes: int) -> Any:
    cl = driver.pyopencl()
    return cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, nbytes)


class Session:
    is_timed = False

    def __init__(self, image: Image, context: Any, program: Any, weights: Any) -> None:
        cl = self._cl = driver.pyopencl()
        self.image = image
        sent = image.status + _STATUS_BYTES
        fetched = [(a.offset, a.offset + a.nbytes) for a in image.arguments if a.is_fetched]
        self._fetch_from = min([image.status, *(start for start, _ in fetched)])
        shared_bytes = max([sent, *(end for _, end in fetched)])
        with driver.reporting("make room for the activations"):
            properties = cl.command_queue_properties.PROFILING_ENABLE if self.is_timed else 0
            self.queue = cl.CommandQueue(context, properties=properties)
            self._arena = new_arena(self.queue, image.arena_bytes)
            pinned = cl.Buffer(context, cl.mem_flags.ALLOC_HOST_PTR, shared_bytes)
            both_ways = cl.map_flags.READ | cl.map_flags.WRITE
            self._host: Array = cl.enqueue_map_buffer(self.queue, pinned, both_ways, 0, shared_bytes, np.uint8)[0]
            launches = list(launches_in(image.commands))
            kernels = {launch.number: self._kernel(launch, program, weights) for launch in launches}
            self._launches = {launch.number: self._launcher(launch, kernels[launch.number]) for launch in launches}
        # A run that may be long is paced until one that launched every kernel has proved short.
        is_long = work_of(image.commands) > LONG_WORK and not self.is_timed
        self._pacer = Pacer(self.queue, kernels, self._launches) if is_long else None
        self._unlaunched = set(kernels) if is_long else set()
        self._status = self._host[image.status : sent].view(np.int32)
        self._places = [self._host[a.offset : a.offset + a.nbytes] for a in image.arguments]
        self._state_parameters = [
            (kernels[launch.number], position, state)
            for launch in launches
            for position, state in enumerate(launch.states, _FIXED_PARAMETERS + len(launch.offsets + launch.numbers))
        ]
        self._states: list[weakref.ref[DeviceArray]] = []  # that the kernels have now
        self._copies: list[Any] = []  # pyopencl waits for a copy when its event is dropped

    def _kernel(self, launch: Launch, program: Any, weights: Any) -> Any:
        kernel = self._cl.Kernel(program, launch.function)
        numbers = np.array([launch.number, *launch.offsets, *launch.numbers], np.int64).astype(np.uint32)
        for position, value in enumerate([weights, self._arena, self._arena, *numbers]):
            kernel.set_arg(position, value)
        return kernel

    def _launcher(self, launch: Launch, kernel: Any) -> Callable[[], object]:
        return driver.launcher(self.queue, kernel, *launch.sizes)

    def run(self, arguments: Arguments) -> None:
        flat = [array.reshape(-1).view(np.uint8) for array in arguments[: len(self._places)]]
        states: Sequence[DeviceArray] = arguments[len(flat) :]
        try:
            if states:
                self._take(states)
            self._send(flat)
            if self._pacer:
                self._perform_paced(self._pacer)
            else:
                self._perform(self.image.commands)
            self._fetch(self._fetch_from, self._host.size, is_blocking=True)
            for state in states:
                state.abandoned = None
        except self._cl.Error as error:
            raise driver.failure("run the model", error) from None
        finally:
            self._copies.clear()
        self._check_status()
        for argument, place, array in zip(self.image.arguments, self._places, flat, strict=True):
            if argument.is_fetched:
                array[:] = place

    def _take(self, states: Sequence[DeviceArray]) -> None:
        for state in states:
            state.settle()
            state.abandoned = self.queue  # unless the run comes to its end
        if [reference() for reference in self._states] != list(states):
            self._states = []
            for kernel, position, number in self._state_parameters:
                kernel.set_arg(position, states[number].buffer)
            self._states = list(map(weakref.ref, states))

    def _send(self, arrays: Sequence[Array]) -> None:
        sent = 0
        for argument, place, array in zip(self.image.arguments, self._places, arrays, strict=True):
            for start in range(0, argument.nbytes if argument.is_sent else 0, _CHUNK_BYTES):
                if start:
                    self._write(sent, sent := argument.offset + start)
                    self.queue.flush()
                place[start : start + _CHUNK_BYTES] = array[start : start + _CHUNK_BYTES]
        self._status[0] = 0
        self._write(sent, self.image.status + _STATUS_BYTES)

    def _write(self, start: int, stop: int) -> None:
        source = self._host[start:stop]
        self._copies.append(self._cl.enqueue_copy(self.queue, self._arena, source, dst_offset=start, is_blocking=False))

    def _fetch(self, start: int, stop: int, is_blocking: bool) -> None:
        target = self._host[start:stop]
        self._copies.append(
            self._cl.enqueue_copy(self.queue, target, self._arena, src_offset=start, is_blocking=is_blocking)
        )

    def _perform_paced(self, pacer: Pacer) -> None:
        started = time.perf_counter()
        self._perform(self.image.commands)
        pacer.wait()
        if time.perf_counter() - started < _SHORT_RUN_SECONDS and not self._unlaunched:
            self._pacer = None

    def _perform(self, commands: Sequence[Command]) -> None:
        for command in commands:
            if type(command) is Launch:
                if self._pacer:
                    self._unlaunched.discard(command.number)
                    self._pacer.launch(command)
                else:
                    self._launches[command.number]()
            elif isinstance(command, Repeat):
                for _ in range(command.count):
                    self._perform(command.body)
            elif isinstance(command, Branch):
                self._perform(command.then if self._is_set(command.condition) else command.otherwise)
            elif isinstance(command, Loop):
                while self._goes_on(command):
                    self._perform(command.body)

    def _goes_on(self, loop: Loop) -> bool:
        check_time()
        self._perform(loop.test)
        return self._is_set(loop.condition)

    def _is_set(self, offset: int) -> bool:
        if self._pacer:
            self._pacer.wait()
        flag = np.zeros(1, np.uint8)
        self._fetch(self.image.status, self.image.status + _STATUS_BYTES, is_blocking=False)
        self._cl.enqueue_copy(self.queue, flag, self._arena, src_offset=offset)
        self._copies.clear()
        self._check_status()
        return bool(flag[0])

    def _check_status(self) -> None:
        if status := self._status[0]:
            raise self.image.kernels[status - 1].error()


class TimedSession(Session):
    """Takes each kernel's time from the device's clock; or, if it waits for each, from the host's."""

    is_timed = True

    def __init__(self, image: Image, context: Any, program: Any, weights: Any) -> None:
        super().__init__(image, context, program, weights)
        self._waits = waits_for_each()
        self._totals = np.zeros((len(image.kernels), 2), np.int64)
        self._events: list[tuple[int, Any]] = []

    def timed(self, arguments: Arguments) -> Array:
        """For each kernel, its nanoseconds and its launches in one run."""
        self._totals, self._events = np.zeros_like(self._totals), []
        self.run(arguments)
        with driver.reporting("tell the kernels' times"):
            for number, event in self._events:
                self._totals[number] += event.profile.end - event.profile.start, 1
        return self._totals

    def _launcher(self, launch: Launch, kernel: Any) -> Callable[[], None]:
        enqueue = partial(self._cl.enqueue_nd_range_kernel, self.queue, kernel, *launch.sizes)
        operators = ", ".join(f"{name} (operator {n})" for _, n, name in self.image.kernels[launch.number].operators)

        def launch_and_wait() -> None:
            self.queue.finish()
            started = time.perf_counter_ns()
            with driver.reporting(f"run {operators}"):
                enqueue().wait()
            self._totals[launch.number] += time.perf_counter_ns() - started, 1

        return lambda: launch_and_wait() if self._waits else self._events.append((launch.number, enqueue()))
