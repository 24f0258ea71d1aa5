"""Chooses the code for a call: exact code for the shapes that are worth it, and a general program for all others.

Which that is follows from the shapes alone, so a result never depends on what ran before.
"""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from nnkiln.backends.interface import Backend
from nnkiln.backends.locks import prepared
from nnkiln.graph import Array, DType, Model, Shape, Tensor
from nnkiln.graph.deadlines import Holding
from nnkiln.graph.formulas import Formulas, Word
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import Scope, is_symbolic
from nnkiln.ops import Node
from nnkiln.ops.families.control_flow import BRANCHES, LOOPS, callees
from nnkiln.ops.state import Layout
from nnkiln.runtime import footprint
from nnkiln.runtime.general import (
    FIXED,
    Plan,
    StartOver,
    Symbol,
    generalized,
    inner_symbols_of,
    symbols_of,
    with_inner_shape,
)
from nnkiln.runtime.locks import Turns
from nnkiln.runtime.placement import Fallbacks
from nnkiln.runtime.resizing import check_resize
from nnkiln.runtime.saved import Form, ModelCache, SavedStage, entry_name
from nnkiln.runtime.stages import Cutter
from nnkiln.runtime.steps import Region, Stage
from nnkiln.transform.size_arithmetic import holding
from nnkiln.transform.specialize import Specializer, Walk, is_constant

_MOST_PLANS = 128  # that stay in memory, with their code and arenas
_MOST_STAGES = 4096  # each is a plan at some sizes, and is small
_VALUE = Symbol(typical=8, least=0)  # an element of a tensor that gives shapes
_COUNT = Symbol(typical=64)


@frozen
class _Request:
    key: tuple[Hashable, ...]  # all that tells one stage from another, but for `numbers`
    numbers: tuple[int, ...]
    symbols: tuple[Symbol, ...]
    make: Callable[[Scope], Stage]
    saved_index: int | None = None  # the subgraph, if the key is plain data that can name an entry on disk


class Stages:
    """Makes stages on demand, and keeps those last used. Clones and signatures of a network share this."""

    def __init__(
        self,
        specializer: Specializer,
        backend: Backend | None,
        fallbacks: Fallbacks,
        disk: ModelCache | None = None,
        host: Callable[[], Backend | None] | None = None,
    ) -> None:
        """`host` gives the back end for what an accelerator declines."""
        self.specializer, self.backend, self.fallbacks = specializer, backend, fallbacks
        self._disk = disk or ModelCache(specializer.model)
        self._cutter = Cutter(specializer.model, backend, fallbacks, self._disk, host)
        self._stages: OrderedDict[Hashable, Stage] = OrderedDict()
        self._plans: OrderedDict[Plan, tuple[Hashable, ...]] = OrderedDict()
        self._by_value: defaultdict[int, set[int]] = defaultdict(set)
        self._turns, self._making = Turns(), Turns()
        self._is_general = bool(backend and backend.takes_run_time_sizes)
        self.plans_made = 0

    @property
    def model(self) -> Model:
        return self.specializer.model

    @cached_property
    def uncompiled(self) -> "Stages":
        """The same model on the reference, for what runs only once."""
        return Stages(self.specializer, None, self.fallbacks)

    def by_value(self, index: int) -> set[int]:
        """The inputs of an entry subgraph whose elements give shapes."""
        return self._by_value[index]

    def entry(
        self, index: int, shapes: Sequence[Shape], arrays: Sequence[Array] | None, layout: Layout, exact: bool
    ) -> Stage:
        """The first stage of a subgraph that the user runs. `arrays` may be left out if `by_value` is empty."""
        subgraph, by_value = self.model.subgraphs[index], self.by_value(index)
        given = {n: array for n, array in zip(subgraph.inputs, arrays or (), strict=False) if n in by_value}
        call = index, tuple(shapes), tuple(array.tobytes() for array in given.values()), len(by_value), layout, exact
        if stage := self._find(call):
            return stage
        given = {number: array.copy() for number, array in given.items()}  # the compile may outlast the call
        try:
            return self._stage(call, self._entry_request(index, shapes, given, layout, exact, arrays is not None))
        except StartOver:
            return self.entry(index, shapes, arrays, layout, exact)

    def _entry_request(
        self, index: int, shapes: Sequence[Shape], given: dict[int, Array], layout: Layout, exact: bool, may_ask: bool
    ) -> _Request:
        """Its numbers are the inputs' sizes, and then the elements of the integers that are `given` by value."""
        subgraph, is_general = self.model.subgraphs[index], self._is_general
        counted = [n for n in given if subgraph.tensors[n].dtype in (DType.INT32, DType.INT64)]
        is_prefill = is_general and not exact and bool(self.specializer.graph(index).prompt_length)
        symbols = [
            symbols_of(subgraph.tensors[n], shape, only_changed=is_prefill)
            if is_general and not exact and n not in given
            else (FIXED,) * len(shape)
            for n, shape in zip(subgraph.inputs, shapes, strict=True)
        ] + [(_VALUE if is_general else FIXED,) * given[number].size for number in counted]
        groups = [*shapes, *(tuple(given[number].reshape(-1).tolist()) for number in counted)]

        def make(scope: Scope) -> Stage:
            parts = _grouped(scope.arguments, groups)
            tensors = {n: subgraph.tensors[n].with_shape(next(parts)) for n in subgraph.inputs}
            tensors |= {n: tensors[n].with_value(array) for n, array in given.items()}
            tensors |= {n: holding(tensors[n], np.array(next(parts), object).reshape(given[n].shape)) for n in counted}
            walk = self.specializer.walk(index, list(tensors.values()), layout)
            nodes, unresolved = walk.advance()
            needed = unresolved.needed if unresolved and may_ask else None
            if needed is not None and not (wanted := walk.deciding_inputs(needed)) <= given.keys():
                self.by_value(index).update(wanted)
                raise StartOver
            check_resize(subgraph, list(tensors.values()), nodes)
            return self._cutter.cut(walk, nodes, unresolved, scope, {})

        others = tuple((n, array.tobytes()) for n, array in given.items() if n not in counted)
        key = "entry", index, others, tuple(counted), layout
        return self._request(key, groups, symbols, make, None if given else index)

    def called(self, index: int, arrays: Sequence[Array], known: tuple[Tensor | None, ...], layout: Layout) -> Stage:
        """The first stage of a subgraph that an operator runs. `known` is from `constant_arguments`."""
        key, shapes = ("called", index, known, layout), tuple(array.shape for array in arrays)
        if stage := self._find((key, shapes)):
            return stage
        subgraph = self.model.subgraphs[index]
        stated = [subgraph.tensors[number] for number in subgraph.inputs]

        def make(scope: Scope) -> Stage:
            tensors = map(with_inner_shape, stated, _grouped(scope.arguments, shapes))
            arguments = [constant or tensor for constant, tensor in zip(known, tensors, strict=True)]
            return self._advanced(self.specializer.walk(index, arguments, layout), scope, [scope.arguments])

        symbols = [
            inner_symbols_of(constant or t, shape) for constant, t, shape in zip(known, stated, shapes, strict=True)
        ]
        return self._stage((key, shapes), self._request(key, shapes, symbols, make))

    def constant_arguments(self, node: Node, tensors: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        """Those that are constants among a plan's `tensors`, and that a loop passes on from round to round."""
        passed = [tensors[number] for number in node.operator.inputs[node.name in BRANCHES :]]
        lasts = [True] * len(passed)
        if node.name in LOOPS:
            body = self.specializer.graph(callees(node.operator)[1]).subgraph
            lasts = [before == after for before, after in zip(body.inputs, body.outputs, strict=True)]
        return tuple(t if is_lasting and is_constant(t) else None for t, is_lasting in zip(passed, lasts, strict=True))

    def after(self, stage: Stage, found: tuple[tuple[int, ...], ...], layout: Layout) -> Stage:
        """The stage that follows `stage`, given the numbers of its pause, or the shapes that its last operator gave."""
        if following := self._find((stage, found, layout)):
            return following
        (plan, numbers), pause, tensors = stage.source, stage.pause, stage.walk.graph.subgraph.tensors
        groups, outputs = [numbers, *found], stage.given_by_reference
        symbols: list[tuple[Symbol, ...]]
        if pause and pause.counted:
            symbols = [(_COUNT,)]
        elif pause:
            kinds = [FIXED if tensors[number].dtype is DType.BOOL else _VALUE for number in pause.awaited]
            symbols = [(kind,) * len(elements) for kind, elements in zip(kinds, found, strict=True)]
        else:
            symbols = [inner_symbols_of(tensors[number], shape) for number, shape in zip(outputs, found, strict=True)]

        def make(scope: Scope) -> Stage:
            earlier, *new = _grouped(scope.arguments, groups)
            walk = plan.walk_at(earlier)
            if pause:
                return self._advanced(pause.resumed(walk, new, layout), scope, new)
            shapes = [(n, with_inner_shape(tensors[n], shape).shape) for n, shape in zip(outputs, new, strict=True)]
            return self._advanced(walk.resumed(shapes, layout), scope, new)

        return self._stage(
            (stage, found, layout), self._request((plan, layout), groups, [plan.symbols, *symbols], make)
        )

    def plans_after(self, plan: Plan, layout: Layout) -> list[Plan]:
        """Those that `after` has made, the last used first. Their conditions tell which it gives for any numbers."""
        return self._plans_for((plan, layout))

    def plans_called(self, index: int, known: tuple[Tensor | None, ...], layout: Layout) -> list[Plan]:
        return self._plans_for(("called", index, known, layout))

    def _plans_for(self, key: Hashable) -> list[Plan]:
        with self._turns.lock:
            return [plan for plan, (own, *_) in reversed(self._plans.items()) if own == key]

    def _advanced(self, walk: Walk, scope: Scope, found: Sequence[Sequence[int]]) -> Stage:
        """`found` has the numbers that only the run could tell."""
        return self._cutter.cut(walk, *walk.advance(), scope, {}, is_symbolic(*itertools.chain(*found)))

    def _request(
        self,
        key: Hashable,
        groups: Sequence[Sequence[int]],
        symbols: Sequence[Sequence[Symbol]],
        make: Callable[[Scope], Stage],
        saved_index: int | None = None,
    ) -> _Request:
        numbers, flat = tuple(itertools.chain(*groups)), tuple(itertools.chain(*symbols))
        if not self._is_general:
            flat = (FIXED,) * len(flat)
        constants = tuple(number for number, symbol in zip(numbers, flat, strict=True) if not symbol.typical)
        return _Request(
            (key, tuple(map(len, groups)), tuple(map(tuple, flat)), constants), numbers, flat, make, saved_index
        )

    def _stage(self, call: Hashable, request: _Request) -> Stage:
        def plan_in_turn() -> Plan:
            with Holding(self._making.lock):
                return self._plan_in_memory(request) or self._new_plan(request)

        plan = self._plan_in_memory(request) or prepared(plan_in_turn)
        self.fallbacks.warn()
        stage = plan.at(request.numbers)
        footprint.check_first_run(stage)
        with self._turns.lock:
            self._stages[call] = stage
            if len(self._stages) > _MOST_STAGES:
                self._stages.popitem(last=False)
        return stage

    def _find(self, call: Hashable) -> Stage | None:
        with self._turns.lock:
            if (stage := self._stages.get(call)) is not None:
                self._stages.move_to_end(call)
                if stage.source[0] in self._plans:
                    self._plans.move_to_end(stage.source[0])
            return stage

    def _plan_in_memory(self, request: _Request) -> Plan | None:
        with self._turns.lock:
            plans = [plan for plan, key in self._plans.items() if key == request.key]
        return next((plan for plan in plans if plan.serves(request.numbers)), None)

    def _new_plan(self, request: _Request) -> Plan:
        plan, name = self._restored(request)
        if plan is None:
            stage, scope = generalized(request.make, request.symbols, request.numbers)
            plan = Plan.of(stage, scope, request.symbols)
            self._save(name, plan)
            if stage.steps and not stage.unresolved and all(isinstance(step, Region) for step in stage.steps):
                stage.walk.forget_folded()
        with self._turns.lock:
            self._plans[plan] = request.key
            self.plans_made += 1
            if len(self._plans) > _MOST_PLANS:
                dropped = self._plans.popitem(last=False)[0]
                for call in [call for call, stage in self._stages.items() if stage.source[0] is dropped]:
                    del self._stages[call]
        return plan

    def _save(self, name: str, plan: Plan) -> None:
        """Only a stage of one region that gives every output can do without its nodes and folded constants."""
        walk, region = plan.stage.walk, plan.stage.steps[0] if len(plan.stage.steps) == 1 else None
        is_whole = isinstance(region, Region) and region.outputs.keys() >= set(walk.graph.subgraph.outputs)
        if name and isinstance(region, Region) and is_whole and not plan.stage.pause and self._cutter.has_one_back_end:
            inputs, outputs = list(region.inputs), list(region.outputs)
            forms: dict[Form, int] = {}
            numbers = np.array([forms.setdefault(form, len(forms)) for form in plan.forms], np.int32)
            general = plan.conditions, plan.formulas, list(forms), numbers
            self._disk.write(name, SavedStage(region.saved_as, inputs, outputs, *general, walk.layout, walk.position))

    def _restored(self, request: _Request) -> tuple[Plan | None, str]:
        """The plan from the disk; or else the name to save it under, if it can have one."""
        if request.saved_index is None:
            return None, ""
        for variant in itertools.count():
            name = entry_name(self._disk, "stage", request.key, variant)
            saved: SavedStage | None = self._disk.read(name, (SavedStage, Layout, Formulas, Word))
            if saved is None or all(conditions.hold_at(request.numbers) for conditions in saved.conditions):
                break
        if saved is None:
            return None, name
        graph = self.specializer.graph(request.saved_index)
        forms = [saved.forms[number] for number in saved.form_numbers.tolist()]
        pairs = zip(graph.subgraph.tensors, forms, strict=True)
        tensors = [tensor if tensor.shape == shape else replace(tensor, shape=shape) for tensor, (shape, _) in pairs]
        inputs, outputs = ({n: tensors[n] for n in numbers} for numbers in (saved.inputs, saved.outputs))
        region = self._cutter.restored(saved.region, inputs, outputs)
        if region is None or region.conditions not in saved.conditions:  # it has since been made for other sizes
            return None, name
        stage = Stage([region], [()], Walk(self.specializer, graph, tensors, saved.layout, saved.position), None)
        return Plan(stage, request.symbols, saved.conditions, saved.formulas, forms), name


def _grouped(numbers: Sequence[int], like: Sequence[Sequence[int]]) -> Iterator[Shape]:
    remaining = iter(numbers)
    return (tuple(itertools.islice(remaining, len(group))) for group in like)
