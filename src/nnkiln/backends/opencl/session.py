"""What one run at a time needs: a queue, an arena, an exchange with the host, and kernels with their arguments set.

A session serves every size of its program. It keeps the largest arena that it has needed. Nothing that it holds refers
back to it, since Python's collector does not see a device's memory run out.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nnkiln.backends.interface import Arguments
from nnkiln.backends.opencl import driver
from nnkiln.backends.opencl.bound import BoundKernel
from nnkiln.backends.opencl.exchange import Exchange
from nnkiln.backends.opencl.image import (
    ALIGNMENT,
    LONG_WORK,
    STATUS_ARGUMENT,
    WEIGHTS_ARGUMENT,
    Branch,
    Command,
    Image,
    Launch,
    Loop,
    Pieces,
    Place,
    Repeat,
    launches_in,
)
from nnkiln.backends.opencl.memory import FEWEST_BORROWED_BYTES, DeviceArray
from nnkiln.backends.opencl.pacing import Pacer, work_of
from nnkiln.backends.opencl.queues import Launcher, Queue
from nnkiln.backends.opencl.streaming import Stream
from nnkiln.graph import Array, memory
from nnkiln.graph.deadlines import check_time

_SHORT_RUN_SECONDS = 0.5


def waits_for_each() -> bool:
    return os.environ.get("NNKILN_OPENCL_WAIT", "") not in ("", "0")


class Session:
    is_timed = False

    def __init__(self, image: Image, kernel_named: Callable[[str], Any], weights: Sequence[DeviceArray]) -> None:
        self._cl, self._home = driver.pyopencl(), weights[0].home
        self._weights = weights  # a kernel does not keep its buffers alive
        launches = list(launches_in(image.commands))
        with driver.reporting("make the kernels"):
            self.queue = Queue(self._home.index, self.is_timed)
            self._stream = Stream(self._home.index, self.queue) if Pieces in map(type, image.commands) else None
            self._kernels = {x.number: BoundKernel(kernel_named(x.function), x, weights[0].buffer) for x in launches}
        self._users: defaultdict[int, list[tuple[BoundKernel, int]]] = defaultdict(list)  # of each argument
        for launch in launches:
            for slot, position in enumerate(launch.arguments):
                self._users[position].append((self._kernels[launch.number], slot))
        self._exchange = Exchange.on(self._home, self.queue)
        self._arena: Any = None
        self._launchers: dict[int, Launcher] = {}
        self._groups: dict[int, int] = {}  # that each launcher has
        self._serials: list[int] | None = None  # of the arguments that the kernels have now; 0 for the host's
        self._places: dict[int, tuple[object, int]] = {}  # the same by position: a serial or a buffer, and an offset
        self._short_work = LONG_WORK  # a run that may be long is paced until one with as much work has proved short
        for number, held in enumerate(weights):
            self._bind(WEIGHTS_ARGUMENT - number, held.serial, held.buffer, 0)
        self.fit(image)

    def fit(self, image: Image) -> None:
        """To the sizes of `image`."""
        self.image, self._serials = image, None
        launches = [launch for launch in launches_in(image.commands) if launch.groups]
        with driver.reporting("make room for the activations"):
            self._grow_arena(max(image.arena_bytes, ALIGNMENT))
            for launch in launches:
                self._kernels[launch.number].set_numbers(launch)
                if self._groups.get(launch.number) != launch.groups:
                    self._launchers[launch.number], self._groups[launch.number] = self._launcher(launch), launch.groups
        is_straight = all(type(command) is Launch for command in image.commands)
        self._straight = [self._launchers[launch.number] for launch in launches] if is_straight else None
        self._work = work_of(image.commands)
        is_long = self._work > self._short_work and not self.is_timed
        self._pacer = Pacer(self.queue, self._kernels) if is_long else None
        self._unlaunched = {launch.number for launch in launches} if is_long else set()
        large = (at for at, argument in enumerate(image.arguments) if argument.nbytes >= FEWEST_BORROWED_BYTES)
        self._borrowable = list(large) if self._home.is_the_hosts else []

    def _grow_arena(self, needed: int) -> None:
        nbytes = 0 if self._arena is None else self._arena.size
        if needed > nbytes:
            self._arena, nbytes = None, self.queue.grown(nbytes, needed)
            memory.require(nbytes * self._home.is_the_hosts, "the arena of a run")
            self._arena = self.queue.allocate(nbytes)
            for kernel in self._kernels.values():
                kernel.set_arena(self._arena)

    def _launcher(self, launch: Launch) -> Launcher:
        return self.queue.launcher(self._kernels[launch.number].raw, launch.groups, launch.items)

    def run(self, arguments: Arguments) -> None:
        """After an exception, the session is of no more use."""
        exchange, borrowed = self._exchange, {}
        try:
            if self._borrowable and (borrowed := self._borrow(arguments)):
                arguments = tuple(borrowed.get(at, argument) for at, argument in enumerate(arguments))
            self._take(arguments)
            exchange.fill(arguments)
            exchange.send()
            if self._pacer:
                self._perform_paced(self._pacer, arguments)
            elif self._straight is None:
                self._perform(self.image.commands, arguments)
            else:
                for launcher in self._straight:
                    if status := launcher():
                        raise driver.failure("launch a kernel", status)
            if self._stream:
                self._stream.collect()
            if borrowed:
                self._give_back(borrowed)
            self._check(exchange.fetch(arguments))
        except BaseException as error:
            self._abandon(arguments, bool(borrowed))
            if isinstance(error, self._cl.Error):
                raise driver.failure("run the model", error) from None
            raise

    def _borrow(self, arguments: Arguments) -> dict[int, DeviceArray]:
        found: dict[int, DeviceArray] = {}
        for at in self._borrowable:
            array, argument = arguments[at], self.image.arguments[at]
            if type(array) is DeviceArray or not (argument.is_sent or argument.is_fetched):
                continue
            is_alone = not any(np.may_share_memory(array, arguments[other]) for other in found)  # as OpenCL demands
            if is_alone and (held := self._home.borrowed(array, argument.is_fetched)):
                found[at] = held
        return found

    def _give_back(self, borrowed: dict[int, DeviceArray]) -> None:
        """Only a mapping promises that the host sees what the kernels wrote."""
        for at, held in borrowed.items():
            if self.image.arguments[at].is_fetched:
                self.queue.unmap(self.queue.map(held.buffer, held.nbytes))

    def _take(self, arguments: Arguments) -> None:
        serials = []
        for argument in arguments:
            if type(argument) is DeviceArray:
                serials.append(argument.serial)
                if argument.abandoned:
                    argument.settle()
            else:
                serials.append(0)
        if serials == self._serials:
            return
        exchange = self._exchange
        exchange.lay_out({at: each for at, each in enumerate(self.image.arguments) if not serials[at]})
        for at, offset in exchange.offsets.items():
            self._bind(at, exchange.buffer, exchange.buffer, offset)
        for at, serial in enumerate(serials):
            if serial:
                self._bind(at, serial, arguments[at].buffer, 0)
        self._serials = serials

    def _bind(self, position: int, identity: object, buffer: Any, offset: int) -> None:
        if self._places.get(position) != (identity, offset):
            for kernel, slot in self._users[position]:
                kernel.set_argument(slot, buffer, offset)
            self._places[position] = identity, offset

    def _abandon(self, arguments: Arguments, has_borrowed: bool) -> None:
        self._exchange.abandon()
        if self._stream:
            self._stream.abandon()
        for argument in arguments:
            if type(argument) is DeviceArray:
                argument.abandoned.append(self.queue)
        if has_borrowed:  # the caller may free that memory, or count on it to stay as it is
            with driver.reporting("run the model"):
                self.queue.finish()

    def _perform_paced(self, pacer: Pacer, arguments: Arguments) -> None:
        started = time.perf_counter()
        self._perform(self.image.commands, arguments)
        pacer.wait()
        if time.perf_counter() - started < _SHORT_RUN_SECONDS and not self._unlaunched:
            self._pacer, self._short_work = None, self._work

    def _perform(self, commands: Sequence[Command], arguments: Arguments) -> None:
        for command in commands:
            if type(command) is Launch:
                if command.groups and self._pacer:
                    self._unlaunched.discard(command.number)
                    self._pacer.launch(command, self._launch)
                elif command.groups:
                    self._launch(command)
            elif isinstance(command, Repeat):
                for _ in range(command.count):
                    self._perform(command.body, arguments)
            elif isinstance(command, Pieces) and self._stream:
                self._stream.perform(command, arguments, self._arena, partial(self._perform, command.body, arguments))
            elif isinstance(command, Branch):
                is_set = self._is_set(command.condition, arguments)
                self._perform(command.then if is_set else command.otherwise, arguments)
            elif isinstance(command, Loop):
                while self._goes_on(command, arguments):
                    self._perform(command.body, arguments)

    def _launch(self, launch: Launch) -> None:
        if status := self._launchers[launch.number]():
            raise driver.failure(f"launch {launch.function}", status)

    def _goes_on(self, loop: Loop, arguments: Arguments) -> bool:
        check_time()
        self._perform(loop.test, arguments)
        return self._is_set(loop.condition, arguments)

    def _is_set(self, place: Place, arguments: Arguments) -> bool:
        if self._pacer:
            self._pacer.wait()
        exchange, words = self._exchange, np.zeros(2, np.int32)
        if place.argument is None:
            buffer, offset = self._arena, place.offset
        elif place.argument in exchange.offsets:
            buffer, offset = exchange.buffer, exchange.offsets[place.argument]
        else:
            buffer, offset = arguments[place.argument].buffer, 0
        try:
            self.queue.read(exchange.buffer, exchange.offsets[STATUS_ARGUMENT], words[:1])
            self.queue.read(buffer, offset, words[1:].view(np.uint8)[:1], waits=True)
        except BaseException:  # Ctrl-C between the two, when the first has yet to write to `words`
            self.queue.finish()
            raise
        self._check(words[0])
        return bool(words[1])

    def _check(self, status: int) -> None:
        if status:
            raise self.image.kernels[status - 1].error()


class TimedSession(Session):
    """Takes each kernel's time from the device's clock; or, if it waits for each, from the host's."""

    is_timed = True

    def __init__(self, image: Image, kernel_named: Callable[[str], Any], weights: Sequence[DeviceArray]) -> None:
        self._totals = np.zeros((len(image.kernels), 2), np.int64)
        self._events: list[tuple[int, Any]] = []
        super().__init__(image, kernel_named, weights)

    def timed(self, arguments: Arguments) -> Array:
        """For each kernel, its nanoseconds and its launches in one run."""
        self._totals.fill(0)
        self._events.clear()
        self.run(arguments)
        with driver.reporting("tell the kernels' times"):
            for number, event in self._events:
                self._totals[number] += event.profile.end - event.profile.start, 1
        return self._totals.copy()

    def _launcher(self, launch: Launch) -> Launcher:
        kernel, queue, totals, events = self._kernels[launch.number].raw, self.queue, self._totals, self._events
        enqueue = partial(self._cl.enqueue_nd_range_kernel, queue.raw, kernel, *launch.sizes)
        operators = ", ".join(f"{name} (operator {n})" for _, n, name in self.image.kernels[launch.number].operators)

        def launch_and_wait() -> None:
            queue.finish()
            started = time.perf_counter_ns()
            with driver.reporting(f"run {operators}"):
                enqueue().wait()
            totals[launch.number] += time.perf_counter_ns() - started, 1

        return launch_and_wait if waits_for_each() else lambda: events.append((launch.number, enqueue()))
