"""Runs on arrays whose elements may lie on a device, and cross only when the other side needs them.

A run goes on as ever, with the host's arrays. Where one stands for a mirror, a region on a device gets the device's.
"""

import threading
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from functools import partial

import numpy as np

from nnkiln.backends.interface import Arguments, Call
from nnkiln.graph import Array, Error
from nnkiln.ops import Node
from nnkiln.ops.state import Held, Home
from nnkiln.runtime.engine import Engine
from nnkiln.runtime.execution import Execution
from nnkiln.runtime.steps import Region, Stage


class Mirror:
    """Bytes that lie in `host`, on a device, or in both. Several threads may read them at once."""

    def __init__(self, host: Array) -> None:
        self.host, self.is_on_host = host, True
        self._held: Held | None = None
        self._spare: Held | None = None  # of a mirror that one run both reads and writes
        self._is_on_device = False
        self._lock = threading.Lock()

    def fetch(self) -> None:
        with self._lock:
            if self._held and not self.is_on_host:
                self._held.read(self.host)
                self.is_on_host = True

    def held_by(self, home: Home, elements: Array) -> Held:
        """`elements` are the host's bytes, as the network should see them."""
        with self._lock:
            if not (self._held and self._is_on_device):
                self._held = self.room_in(home)
                self._held.write(elements)
                self._is_on_device = True
            return self._held

    def room_in(self, home: Home, is_read: bool = False) -> Held:
        """For new contents. It is apart from the present ones if those are still to be read."""
        if self._held and not is_read:
            return self._held
        spare, self._spare = self._spare, None
        return spare or home.empty(self.host.shape, self.host.dtype)

    def written(self, held: Held | None = None) -> None:
        """By the host, or else to `held`."""
        if held and held is not self._held:
            self._held, self._spare = held, self._held
        self.is_on_host, self._is_on_device = held is None, held is not None

    def copy_to(self, other: "Mirror") -> None:
        if self._held and not self.is_on_host:
            room = other.room_in(self._held.home)
            room.write(self._held)
            other.written(room)
        else:
            self.copy_into(other.host)
            other.written()

    def copy_into(self, host: Array) -> None:
        if self._held and not self.is_on_host:
            self._held.read(host)
        else:
            host[:] = self.host


def run_mirrored(
    engine: Engine,
    arrays: Sequence[Array],
    loop_timeout: float | None,
    sources: Sequence[Mirror | None],
    targets: Sequence[Mirror | None],
) -> tuple[list[Array], set[int]]:
    """The outputs, and the positions of those that went to their target on a device: these arrays tell only shapes.

    Each source is the mirror of an input, whose array is a view of its `host` unless that is up to date.
    """
    mirrors = {id(array): mirror for array, mirror in zip(arrays, sources, strict=True) if mirror}
    with engine.turn():
        stage = _first_stage(engine, arrays, sources)
        if stage.unresolved is None:
            execution = _Mirrored(engine, loop_timeout, stage, mirrors, targets)
            return execution.outputs_for(arrays)
    for mirror in mirrors.values():
        mirror.fetch()
    return engine.run(arrays, None, loop_timeout), set()


def _first_stage(engine: Engine, arrays: Sequence[Array], sources: Sequence[Mirror | None]) -> Stage:
    """Making it may show that the elements of more inputs decide shapes. It has then read stale ones."""
    by_value = engine.code.stages.by_value(engine.index)
    while True:
        known = set(by_value)
        for number, mirror in zip(engine.subgraph.inputs, sources, strict=True):
            if mirror and number in known:
                mirror.fetch()
        try:
            stage = engine.stage([array.shape for array in arrays], arrays)
        except Error:
            if known == by_value:
                raise
        else:
            if known == by_value:
                return stage


class _Mirrored(Execution):
    def __init__(
        self,
        engine: Engine,
        loop_timeout: float | None,
        stage: Stage,
        mirrors: dict[int, Mirror],
        targets: Sequence[Mirror | None],
    ) -> None:
        super().__init__(engine.code.stages, engine.state, loop_timeout)
        self._stage, self._targets = stage, targets
        self._mirrors = mirrors  # by the id of an array, which is kept alive
        self._made: dict[int, tuple[Array, Held]] = {}  # by the output's position
        self._positions = {number: at for at, number in enumerate(engine.subgraph.outputs) if targets[at]}
        self._in_use = set(mirrors.values())

    def outputs_for(self, arrays: Sequence[Array]) -> tuple[list[Array], set[int]]:
        results, fresh = self.run(self._stage, arrays)
        for at, result in enumerate(results):
            if at not in self._made:
                self._fetch([result])
                results[at] = result if id(result) in fresh else result.copy()
        for at, target in enumerate(self._targets):
            if target and at in self._made:
                target.written(self._made[at][1])
        return results, set(self._made)

    def _fetch(self, arrays: Iterable[object]) -> None:
        for array in arrays:
            if mirror := self._mirrors.get(id(array)):
                mirror.fetch()

    def _run_node(self, node: Node, values: MutableMapping[int, Array]) -> None:
        self._fetch(values.get(number) for number in node.operator.inputs)
        super()._run_node(node, values)

    def _call(
        self, region: Region, values: Mapping[int, Array], spent: Collection[tuple[int, int]]
    ) -> dict[int, Array]:
        if not self._home_of(region):
            self._fetch(values[number] for number in region.inputs)
        return super()._call(region, values, spent)

    def _home_of(self, region: Region) -> Home | None:
        return region.executable.home if region in self._stage.steps and not region.updates else None

    def _executable(self, region: Region) -> Call:
        home = self._home_of(region)
        return partial(self._call_on, home, region) if home else region.executable

    def _call_on(self, home: Home, region: Region, arguments: Arguments) -> None:
        given = list(arguments)
        for at, array in enumerate(arguments[: len(region.inputs)]):
            if mirror := self._mirrors.get(id(array)):
                given[at] = mirror.held_by(home, array)
        for at, number in enumerate(region.outputs, len(region.inputs)):
            array, position = arguments[at], self._positions.get(number)
            target = None if position is None else self._targets[position]
            if position is not None and target and target.host.nbytes == array.nbytes:
                given[at] = target.room_in(home, target in self._in_use)
                self._in_use.add(target)
                self._made[position] = array, given[at]
                mirror = self._mirrors[id(array)] = Mirror(array.reshape(-1).view(np.uint8))
                mirror.written(given[at])
        region.executable(tuple(given))
