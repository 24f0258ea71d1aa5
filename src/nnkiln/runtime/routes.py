"""The way through a model whose shapes depend on data, as one script over all the plans that runs have needed so far.

It does what an `Execution` does, with no Python between two stages or two rounds of a growing loop. Where none of its
plans serves the sizes that turn up, it hands the run over to one, which makes another plan for the next script.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from nnkiln.backends.cpu.host.calling import CallingScript, Described, Room
from nnkiln.backends.cpu.host.executable import Context, CpuExecutable
from nnkiln.backends.cpu.host.script import Cell, Label, Number, cell_in, value_of
from nnkiln.backends.cpu.host.script_code import Code
from nnkiln.graph import Array, Tensor
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import is_one
from nnkiln.ops import Node
from nnkiln.ops.families.control_flow import callees
from nnkiln.ops.state import State
from nnkiln.runtime.choosing import Stages
from nnkiln.runtime.execution import Execution, state_arguments
from nnkiln.runtime.general import Plan
from nnkiln.runtime.steps import Region, Stage

_MOST_PLANS = 96  # in a script
_CALLS_TO_LEARN, _MOST_RESTARTS = 32, 4
_Rest: TypeAlias = tuple[Stage, dict[int, Array]]  # of a run: what is left of its stage, and its tensors


class Route:
    """From one first plan, for the state as it lies now. Several threads may use it at once."""

    def __init__(self, stages: Stages, first: Plan, state: State, valued: Sequence[int]) -> None:
        """The elements of the inputs `valued` are the last of the first plan's symbols."""
        self._stages, self._first, self._state, self._valued = stages, first, state, valued
        self.layout = state.layout
        self._idle: list[_Way] = []

    def run(
        self, numbers: tuple[int, ...], inputs: tuple[Array, ...], loop_timeout: float | None = None
    ) -> list[Array] | None:
        """New arrays; None, before anything has run, if the inputs' values need another first plan.

        `inputs` are dense, and `numbers` are the first plan's for their shapes.
        """
        restarts = 0
        while True:
            try:
                way = self._idle.pop()
            except IndexError:
                way = _Way(self._stages, self._first, self._state, numbers, self._valued)
            if way.numbers is not numbers:
                way.symbols[:], way.numbers = list(numbers), numbers
            execution = None if loop_timeout is None else _Learning(self._stages, self._state, loop_timeout)
            outputs: list[Array] | _Rest | None = (
                execution.in_a_loop(partial(way.run, inputs)) if execution else way.run(inputs)
            )
            if not isinstance(outputs, tuple):
                self._idle.append(way)
                return outputs
            execution, (stage, values) = execution or _Learning(self._stages, self._state), outputs
            if stage.steps and restarts < _MOST_RESTARTS and not self._state.arrays:
                execution.watch(stage.unresolved, way.plans_made)
            try:
                outputs = [array.copy() for array in execution.go_on(stage, values)[0]]
            except _Learnt:
                restarts += 1
                continue
            if way.plans_made == self._stages.plans_made:
                self._idle.append(way)
            return outputs


class _Learnt(Exception):
    """A loop has the plans that it lacked, and a new script will be sooner done with all of it than Python."""


class _Learning(Execution):
    _loop: Node | None = None

    def watch(self, loop: Node | None, plans_in_script: int) -> None:
        self._loop, self._plans_in_script, self._plans_made, self._calls_since = loop, plans_in_script, -1, 0

    def call(self, node: Node, subgraph: int, arguments: Sequence[Array]) -> list[Array]:
        if self._loop and node.operator is self._loop.operator:
            plans_made = self._stages.plans_made
            self._plans_made, self._calls_since = plans_made, (self._calls_since + 1) * (plans_made == self._plans_made)
            if self._calls_since > _CALLS_TO_LEARN and plans_made != self._plans_in_script:
                raise _Learnt
        return super().call(node, subgraph, arguments)


def is_native(plan: Plan, state: State) -> bool:
    """Whether a script can do all of its stage."""
    stage, subgraph = plan.stage, plan.stage.walk.graph.subgraph
    ends = [subgraph.tensors[number] for number in (*subgraph.inputs, *subgraph.outputs)]
    if stage.grows and stage.unresolved:
        ends += [*filter(None, stage.unresolved.inputs), *stage.unresolved.outputs]
    steps = stage.steps[:-1] if stage.grows else stage.steps
    return (
        all(isinstance(step, Region) and isinstance(step.executable, CpuExecutable) for step in steps)
        and not any(tensor.is_variable or tensor.dtype.numpy.hasobject for tensor in ends)
        and stage.walk.layout == state.layout
    )


@frozen
class _Leg:
    """A plan at its place in a script."""

    script: CallingScript
    plan: Plan
    symbols: list[Number]
    fill: Callable[[Any], Any]
    addresses: dict[int, Number]  # of the tensors that have been computed and are still needed

    def tensor(self, number: int) -> Tensor:
        return self.plan.stage.walk.tensors[number]

    def shape(self, number: int) -> Sequence[Number]:
        return tuple(self.fill(self.plan.forms[number][0]))

    def nbytes(self, number: int) -> Number:
        return self.script.nbytes(self.shape(number), self.tensor(number).dtype.numpy)

    def address(self, number: int) -> Number:
        tensor = self.tensor(number)
        if number in self.addresses:
            return self.addresses[number]
        if tensor.value is not None:
            return self.script.kept(np.require(tensor.value, requirements=["C", "A"]))
        return self.script.stored(self.fill(self.plan.forms[number][1]), tensor.dtype.numpy)

    def described(self, number: int) -> Described:
        return self.address(number), self.shape(number), self.tensor(number).dtype.numpy


class _Way:
    """Writes a script. The plans that may follow one are tried in turn, each with all that may follow it."""

    def __init__(
        self, stages: Stages, first: Plan, state: State, numbers: tuple[int, ...], valued: Sequence[int]
    ) -> None:
        self._stages, self._state, self._script = stages, state, CallingScript()
        self.plans_made, self._room_for_plans = stages.plans_made, _MOST_PLANS
        self._rooms: dict[tuple[object, ...], Room] = {}  # plans for the same operators share theirs
        self._last_call: tuple[CpuExecutable, Context] | None = None
        self.numbers, self.symbols = numbers, (Cell * len(numbers))(*numbers)
        symbols: list[Number] = [
            cell_in(self.symbols, 8 * at) if symbol.typical else numbers[at] for at, symbol in enumerate(first.symbols)
        ]
        inputs = first.stage.walk.graph.subgraph.inputs
        addresses = {number: self._script.argument(at) for at, number in enumerate(inputs)}
        if valued:
            values = self._elements([(addresses[number], first.stage.walk.tensors[number]) for number in valued])
            symbols[len(symbols) - len(values) :] = values
            self._choose([first], symbols, lambda plan: self._go_on(self._leg(plan, symbols, addresses)))
            self._script.jump(self._script.stop(lambda: None))
        else:
            self._go_on(self._leg(first, symbols, addresses))
        self._script.finish()
        self.run = self._script.run

    def _leg(self, plan: Plan, symbols: list[Number], given: Mapping[int, Number], *owner: int) -> _Leg:
        """Run the regions of a plan that serves `symbols`."""
        script = self._script
        leg = _Leg(script, plan, symbols, script.filler(plan.formulas, symbols), dict(given))
        for region, releases in zip(plan.stage.steps, plan.stage.releases, strict=True):
            if isinstance(region, Region) and isinstance(region.executable, CpuExecutable):
                inputs = [leg.addresses[number] for number in region.inputs]
                outputs = [self._room(leg.nbytes(n), *owner, n).address for n in region.outputs]
                for output, input in region.updates.items():
                    script.copy(outputs[output], inputs[input], leg.nbytes(list(region.outputs)[output]))
                states = [script.kept(np.asarray(array)) for array in state_arguments(region, self._state)]
                self._last_call = (
                    region.executable,
                    script.call(region.executable, symbols, [*inputs, *outputs, *states]),
                )
                leg.addresses.update(zip(region.outputs, outputs, strict=True))
                for number in releases:
                    leg.addresses.pop(number, None)
        return leg

    def _elements(self, tensors: Sequence[tuple[Number, Tensor]]) -> list[Number]:
        return [self._script.load(at, tensor.dtype.numpy, n) for at, tensor in tensors for n in range(tensor.size)]

    def _room(self, nbytes: Number | None, *key: object) -> Room:
        room = self._rooms.setdefault(key, Room(Cell(), Cell(-1)))
        if nbytes is not None:
            self._script.make_room(room, nbytes)
        return room

    def _choose(self, plans: Sequence[Plan], symbols: list[Number], take: Callable[[Plan], None]) -> None:
        """`take` must end in a jump. The rows after these are reached if no plan serves."""
        script = self._script
        for plan in plans:
            if self._room_for_plans and len(plan.symbols) == len(symbols) and is_native(plan, self._state):
                self._room_for_plans -= 1
                other = script.otherwise = Label()
                for conditions in plan.conditions:
                    script.require(conditions, symbols)
                script.otherwise = script.never
                take(plan)
                script.here(other)

    def _go_on(self, leg: _Leg) -> None:
        stage, script = leg.plan.stage, self._script
        if stage.unresolved is None:
            script.deliver(list(map(leg.described, stage.walk.graph.subgraph.outputs)))
            return
        addresses = dict(leg.addresses)
        if stage.pause:
            found = self._elements([(leg.addresses[number], leg.tensor(number)) for number in stage.pause.awaited])
            hand_over: Callable[[], None] = partial(self._hand_over, leg, (), found[0] if found else 0)
        else:
            carried, shapes, hand_over = self._loop(leg, stage.unresolved)
            found = [size for shape in shapes for size in shape]
            addresses = {n: at for n, at in addresses.items() if n not in stage.releases[-1]}
            addresses.update(zip(stage.unresolved.operator.outputs, carried, strict=True))
        symbols, plans = leg.symbols + found, self._stages.plans_after(leg.plan, self._state.layout)
        self._choose(plans, symbols, lambda plan: self._go_on(self._leg(plan, symbols, addresses)))
        hand_over()

    def _loop(self, leg: _Leg, node: Node) -> tuple[list[Cell], list[list[Cell]], Callable[[], None]]:
        """Returns the addresses and the shapes of the results, and how to hand over after the loop."""
        script, inputs = self._script, node.operator.inputs
        carried, shapes = [Cell() for _ in inputs], [[Cell() for _ in leg.tensor(number).shape] for number in inputs]
        sizes = [size for shape in shapes for size in shape]
        script.move([*carried, *sizes], [*map(leg.address, inputs), *(size for n in inputs for size in leg.shape(n))])
        known = self._stages.constant_arguments(node, leg.plan.stage.walk.tensors)
        top, middle, end, lost = script.here(), Label(), Label(), Label()

        def called(index: int) -> list[Plan]:
            plans = self._stages.plans_called(index, known, self._state.layout)
            ranks = list(map(len, shapes))
            return [plan for plan in plans if not plan.stage.unresolved and _fits_loop(plan, ranks, index == body)]

        def round_of(plan: Plan) -> _Leg:
            given = dict(zip(plan.stage.walk.graph.subgraph.inputs, carried, strict=True))
            return self._leg(plan, list(sizes), given, node.index, plan.stage.walk.graph.index)

        def take_test(plan: Plan) -> None:
            (result,) = plan.stage.walk.graph.subgraph.outputs
            script.check(Code.UNEQUAL, script.load(round_of(plan).address(result), np.dtype(bool)), 0, end)
            script.jump(middle)

        def take_body(plan: Plan) -> None:
            """What it has written must last through the next round, which therefore gets other rooms."""
            subgraph, inner = plan.stage.walk.graph.subgraph, round_of(plan)
            keys = [
                (node.index, body, n) for step in plan.stage.steps if isinstance(step, Region) for n in step.outputs
            ]
            results: dict[int, Number] = {}
            for at, number in enumerate(subgraph.outputs):
                if number in subgraph.inputs and number != subgraph.inputs[at]:
                    keys.append((node.index, body, ~at))
                    results[at] = self._room(inner.nbytes(number), *keys[-1]).address
                    script.copy(results[at], inner.address(number), inner.nbytes(number))
            following = [results[at] if at in results else inner.address(n) for at, n in enumerate(subgraph.outputs)]
            script.move([*carried, *sizes], [*following, *(size for n in subgraph.outputs for size in inner.shape(n))])
            for one, other in ((self._room(None, *key), self._room(None, *key, "spare")) for key in keys):
                script.move(
                    [one.address, one.nbytes, other.address, other.nbytes],
                    [other.address, other.nbytes, one.address, one.nbytes],
                )
            assert self._last_call
            script.poll(*self._last_call)
            script.jump(top)

        test, body = callees(node.operator)
        self._choose(called(test), list(sizes), take_test)
        script.jump(lost)
        script.here(middle)
        self._choose(called(body), list(sizes), take_body)
        script.here(lost)
        described = [
            (at, shape, leg.tensor(n).dtype.numpy) for at, shape, n in zip(carried, shapes, inputs, strict=True)
        ]
        self._hand_over(leg, described)
        script.here(end)
        return carried, shapes, lambda: script.jump(lost)

    def _hand_over(self, leg: _Leg, carried: Sequence[Described] = (), count: Number = 0) -> None:
        """At the end of a leg's regions. A loop starts anew from what it has `carried` so far."""
        pause = leg.plan.stage.pause

        def described(number: int) -> Described:
            address, shape, dtype = leg.described(number)
            return address, (count, *shape[1:]) if pause and number in pause.counted else shape, dtype

        @lru_cache(maxsize=1)  # the stages that follow one are remembered under it
        def ended(numbers: tuple[int, ...]) -> Stage:
            return replace(leg.plan.at(numbers), steps=[], releases=[])

        def rest(arrays: Sequence[Array]) -> _Rest:
            stage = ended(tuple(map(value_of, leg.symbols)))
            if stage.unresolved and not pause:
                node = replace(stage.unresolved, values=tuple(arrays[: len(carried)]))
                stage = replace(stage, steps=[node], releases=leg.plan.stage.releases[-1:])
            return stage, dict(zip(leg.addresses, arrays[len(carried) :], strict=True))

        self._script.deliver([*carried, *map(described, leg.addresses)], rest)


def _fits_loop(plan: Plan, ranks: Sequence[int], is_body: bool) -> bool:
    """A body must keep the ranks and have a program, which can look up for Ctrl-C. A test may be run twice."""
    tensors, subgraph = plan.stage.walk.tensors, plan.stage.walk.graph.subgraph
    inputs, outputs = ([tensors[number] for number in ends] for ends in (subgraph.inputs, subgraph.outputs))
    if [tensor.rank for tensor in inputs] != ranks:
        return False
    if is_body:
        return bool(plan.stage.steps) and [tensor.rank for tensor in outputs] == ranks
    return is_one(outputs[0].size) and not any(isinstance(step, Region) and step.states for step in plan.stage.steps)
