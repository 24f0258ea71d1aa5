"""Times the runs of a network, kernel by kernel.

A timed run takes the same way as a plain one, with a timer in the place of each executable. Plain runs never come here.
"""

from collections import Counter, deque
from collections.abc import Hashable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from time import perf_counter_ns
from typing import Any

import numpy as np

from nnkiln.backends import reference
from nnkiln.backends.interface import Call, Timer
from nnkiln.backends.records import Allocation, KernelRecord
from nnkiln.graph import Array, InputError
from nnkiln.ops import Node
from nnkiln.runtime.arguments import is_dense
from nnkiln.runtime.costs import multiply_adds
from nnkiln.runtime.direct import direct_call
from nnkiln.runtime.engine import Engine
from nnkiln.runtime.execution import Execution
from nnkiln.runtime.profile import OUTSIDE, Operator, Profile, Row
from nnkiln.runtime.steps import Region

_COUNTS = "multiply_adds", "bytes_moved", "weight_bytes"
_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 0.5, 3, 1000  # unless the caller says how many


def profile(engine: Engine, arrays: Sequence[Array], runs: int | None, timeout: float | None = None) -> Profile:
    if runs is not None and (not isinstance(runs, int | np.integer) or runs < 1):
        raise InputError(f"`runs` must be a positive integer or None, not {runs!r}")
    profiler = Profiler(runs or _MOST_RUNS)
    engine, arrays = engine.clone(), [array if is_dense(array) else array.copy() for array in arrays]
    out = _updating_in_place(engine, arrays, profiler.run(engine, arrays, None, timeout))  # that run compiles
    profiler.samples.clear()
    end = perf_counter_ns() + _SECONDS * 1e9
    for done in range(runs or _MOST_RUNS):
        if runs is None and done >= _FEWEST_RUNS and perf_counter_ns() > end:
            break
        profiler.run(engine, arrays, out, timeout)
    return profiler.result()


def _updating_in_place(engine: Engine, arrays: list[Array], outputs: list[Array]) -> list[Array] | None:
    """An `out` whose updated caches have replaced their inputs in `arrays`, as in a quick loop over tokens."""
    with engine.turn():
        region = engine.stage([array.shape for array in arrays], arrays).whole
    if not (region and region.updates):
        return None
    for output, input in region.updates.items():
        arrays[input] = outputs[output]
    return outputs


@dataclass
class _Sample:
    """One run. Each step is a region or a node, with the nanoseconds and calls of each of its rows."""

    steps: list[tuple[Hashable, Any]] = field(default_factory=list)
    nanoseconds: int = 0


class Profiler:
    """Gathers the last runs of one network and its clones. For one thread at a time."""

    def __init__(self, most_runs: int = _MOST_RUNS) -> None:
        self.samples: deque[_Sample] = deque(maxlen=most_runs)
        self._sample = _Sample()
        self._timers: dict[Region, Timer] = {}
        self._rows: dict[Hashable, list[Row]] = {}  # of each step, for one call
        self._inner_nanoseconds = 0  # of the steps that the running node has called
        self._engine: Engine

    def run(self, engine: Engine, arrays: Sequence[Array], out: Any, timeout: float | None) -> list[Array]:
        self._engine, self._sample = engine, _Sample()
        with engine.turn():
            region = engine.stage([array.shape for array in arrays], arrays).whole
            outputs = None
            if region and timeout is None:
                direct, inputs = direct_call(region, engine.state, None, self.timer(region)), tuple(arrays)
                started = perf_counter_ns()
                outputs = direct(inputs, out)
            if outputs is None:
                started = perf_counter_ns()
                outputs = engine.run(arrays, out, timeout, partial(_TimedExecution, self))
            self._sample.nanoseconds = perf_counter_ns() - started
        self.samples.append(self._sample)
        return outputs

    def timer(self, region: Region) -> Call:
        if region not in self._timers:
            self._timers[region], self._rows[region] = region.executable.timer(), list(self._kernel_rows(region))
        timed = self._timers[region]

        def call(arguments: tuple[Array, ...]) -> None:  # not kept: a cycle would hold the timers' arenas
            started = perf_counter_ns()
            self._sample.steps.append((region, timed(arguments)))
            self._inner_nanoseconds += perf_counter_ns() - started

        return call

    def run_node(self, node: Node, values: MutableMapping[int, Array], execution: Execution) -> None:
        """A node that calls subgraphs is charged only for what their steps do not take."""
        key = node.subgraph, node.index
        self._rows.setdefault(key, [])
        before, started = self._inner_nanoseconds, perf_counter_ns()
        reference.run_node(node, values, execution)
        taken = perf_counter_ns() - started
        self._sample.steps.append((key, (taken - (self._inner_nanoseconds - before), 1)))
        self._inner_nanoseconds = before + taken
        if not self._rows[key]:
            self._rows[key] = [self._node_row(node, values)]

    def result(self) -> Profile:
        """The mean of the middle half of the runs. Unlike medians, means add up."""
        ordered = sorted(self.samples, key=lambda sample: sample.nanoseconds)
        middle = ordered[len(ordered) // 4 : len(ordered) - len(ordered) // 4]
        seconds = sum(sample.nanoseconds for sample in middle) / len(middle) / 1e9
        totals = {key: np.zeros((len(rows), 2)) for key, rows in self._rows.items()}
        for sample in middle:
            for key, measured in sample.steps:
                totals[key] += measured
        rows: list[Row] = []
        allocations: list[Allocation] = []
        arena_bytes = 0
        for key, total in totals.items():
            if not total.any():
                continue
            owners: Sequence[int] = range(len(total))
            if isinstance(key, Region):
                owners = _owners(key.executable.image.kernels, total[:, 1])
                numbers = (len(rows) + np.unique(owners, return_inverse=True)[1]).tolist()
                allocations += (entry.moved(arena_bytes, numbers) for entry in key.executable.image.allocations)
                arena_bytes += key.executable.arena_bytes
            rows += _timed(self._rows[key], total / len(middle), owners)
        inside = sum(row.seconds for row in rows)
        seconds = max(seconds, inside)  # a device has a clock of its own
        rows.append(Row(OUTSIDE, "", seconds=seconds - inside))
        shared = tuple(replace(row, share=row.seconds / seconds) for row in rows)
        threads, device = self._engine.threads or 1, self._engine.device
        return Profile(shared, seconds, len(ordered), threads, device, arena_bytes, tuple(allocations))

    def _kernel_rows(self, region: Region) -> Iterator[Row]:
        for record in region.executable.image.kernels:
            operators = tuple(Operator(*operator) for operator in record.operators)
            yield Row(
                record.name,
                region.executable.backend_name,
                operators,
                self._output_name(operators[-1]) if operators else "",
                record.input_shapes,
                record.output_shapes,
                multiply_adds=record.multiply_adds,
                bytes_moved=record.bytes_moved,
                weight_bytes=record.weight_bytes,
                arithmetic=record.arithmetic,
            )

    def _node_row(self, node: Node, values: MutableMapping[int, Array]) -> Row:
        operator = Operator(node.subgraph, node.index, node.name)
        inputs = [tensor for tensor in node.inputs if tensor is not None]
        outputs = [values[number] for number in node.operator.outputs if number in values]
        calls_subgraphs = bool(node.operator.called_subgraphs)  # their operators have rows of their own
        traffic = sum(t.size * t.dtype.numpy.itemsize for t in inputs) + sum(array.nbytes for array in outputs)
        return Row(
            reference.NAME,
            reference.NAME,
            (operator,),
            self._output_name(operator),
            tuple(tensor.shape for tensor in inputs if tensor.data is None),
            tuple(array.shape for array in outputs),
            multiply_adds=0 if calls_subgraphs else multiply_adds(node),
            bytes_moved=0 if calls_subgraphs else traffic,
        )

    def _output_name(self, operator: Operator) -> str:
        subgraph = self._engine.code.model.subgraphs[operator.subgraph]
        return next((subgraph.tensors[number].name for number in subgraph.operators[operator.number].outputs), "")


def _owners(kernels: Sequence[KernelRecord], calls: Array) -> list[int]:
    """For each kernel, the one in whose row it counts. A fill joins the neighbour that works for its operators.

    So does a kernel that is for other sizes, where its neighbour has run in its place.
    """
    owners = list(range(len(kernels)))
    for order in (owners[::-1], owners[:]):  # the kernel before it has the last word
        nearest = None
        for number in order:
            if not kernels[number].is_fill:
                nearest = number
            elif nearest is not None and set(kernels[number].operators) <= set(kernels[nearest].operators):
                owners[number] = nearest
    for pair in pairwise(range(len(kernels))):
        idle, busy = sorted(pair, key=calls.__getitem__)
        if calls[busy] and not calls[idle] and kernels[idle].operators == kernels[busy].operators:
            owners = [owners[busy] if owner == idle else owner for owner in owners]
    return owners


def _timed(rows: Sequence[Row], totals: Array, owners: Sequence[int]) -> list[Row]:
    """`totals` has the nanoseconds and the calls of each."""
    sums: dict[int, Any] = {owner: Counter() for owner in sorted(owners)}
    for row, (nanoseconds, calls), owner in zip(rows, totals.tolist(), owners, strict=True):
        sums[owner].update({name: round(getattr(row, name) * calls) for name in _COUNTS}, seconds=nanoseconds / 1e9)
    return [replace(rows[owner], calls=float(totals[owner, 1]), **figures) for owner, figures in sums.items()]


class _TimedExecution(Execution):
    def __init__(self, profiler: Profiler, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._profiler = profiler

    def _executable(self, region: Region) -> Call:
        return self._profiler.timer(region)

    def _run_node(self, node: Node, values: MutableMapping[int, Array]) -> None:
        self._profiler.run_node(node, values, self)
