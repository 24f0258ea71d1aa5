"""The engine behind every front door: `Network`, `Interpreter`, NNAPI, export, the profiler and the commands.

A model passes through here once, from top to bottom. `SharedCode` loads it and picks its back end. An `Engine` takes
one entry point, runs its initialisation, surveys it, and asks `stages` for the code of some input shapes.
"""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnkiln.backends import reference
from nnkiln.backends.interface import Backend
from nnkiln.backends.locks import before_any_fork, prepared
from nnkiln.formats import Source, load
from nnkiln.graph import (
    Array,
    Error,
    Fault,
    InputError,
    Model,
    ModelError,
    OutOfMemory,
    Shape,
    Tensor,
    limits,
    mapping,
    memory,
    validate,
)
from nnkiln.graph.deadlines import Holding, within
from nnkiln.graph.model import has_mx_tensors, signature_named, sources_of, subgraph_at, usable_signatures
from nnkiln.ops import bind, output_shapes
from nnkiln.ops.state import Layout, State
from nnkiln.runtime import footprint
from nnkiln.runtime.arguments import check_targets, chosen_shapes, describe, given_for_both, is_dense, is_open, spelled
from nnkiln.runtime.choosing import Stages
from nnkiln.runtime.direct import Direct, decline, direct_call, rewired_call, routed_call
from nnkiln.runtime.execution import Execution
from nnkiln.runtime.locks import Turns
from nnkiln.runtime.placement import Fallbacks, Placement
from nnkiln.runtime.saved import ModelCache, entry_name
from nnkiln.runtime.settings import Settings
from nnkiln.runtime.steps import Region, Stage
from nnkiln.runtime.survey import OperatorSummary, Survey, survey
from nnkiln.transform.liveness import has_effect
from nnkiln.transform.specialize import Specializer, is_short_vector

if TYPE_CHECKING:
    from nnkiln.runtime.routes import Route

_USUAL_OPEN_SIZE = 64
_MOST_DIRECTS, _MOST_ROUTES = 256, 8
_QUICKLY_COPIED_BYTES = 1 << 19


class SharedCode:
    """A model on one back end, with all that is compiled for it. The engines of its clones and signatures share it."""

    def __init__(
        self, model: Model | Source, settings: Settings, cache_dir: Path | None = None, backend: Backend | None = None
    ) -> None:
        """`cache_dir` takes the place of the user's disk cache, and `backend` of the one that `settings` would give."""
        with before_any_fork():
            if not isinstance(model, Model):
                model = load(model)
            elif mapping.LOST or not sources_of(model):
                validate(model)
            if has_mx_tensors(model):
                from nnkiln.transform.microscaling import with_floats_for_mx

                model = with_floats_for_mx(model)
        self.model, self.settings = model, settings
        chosen, host = partial(settings.chosen_backend, cache_dir), partial(settings.cpu_backend, cache_dir)
        self.backend, why_another = (backend, "") if backend or settings.backend == reference.NAME else prepared(chosen)
        self.fallbacks = Fallbacks(model, settings.backend, settings.strict and settings.backend != reference.NAME)
        if why_another:
            places = ((index, at) for index, graph in enumerate(model.subgraphs) for at in range(len(graph.operators)))
            self.fallbacks.add(
                dict.fromkeys(places, why_another), self.backend.name if self.backend else reference.NAME
            )
        self.specializer = Specializer(model)
        self._disk = ModelCache(model, self.backend, cache_dir)
        self._surveys: dict[Hashable, Survey] = {}
        self.stages = Stages(self.specializer, self.backend, self.fallbacks, self._disk, host)

    def survey(self, index: int, shapes: tuple[Shape, ...], layout: Layout) -> Survey:
        def look_over() -> Survey:
            footprint.check_decoding(self.model, index)
            return survey(self.specializer, index, shapes, layout, self.backend)

        if (key := (index, shapes, layout)) not in self._surveys:
            name, kinds = entry_name(self._disk, "survey", *key), (Survey, OperatorSummary)
            self._surveys[key] = prepared(lambda: self._disk.remember(name, look_over, kinds))
        return self._surveys[key]


class Engine:
    """One entry point of a model, with its state. Making one refuses what cannot run, and compiles nothing yet."""

    # Under the names that the user knows, with the shapes that were chosen, or else those in the file.
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    def __init__(
        self,
        code: SharedCode,
        signature: str | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        sibling: "Engine | None" = None,
    ) -> None:
        """It shares the variables of its `sibling`, which is for another signature."""
        main = next((each for each in usable_signatures(code.model) if each.subgraph == 0), None)
        entry = main if signature is None else signature_named(code.model, signature)
        self.code, self.signature, self.index = code, signature, entry.subgraph if entry else 0
        self.subgraph = subgraph = subgraph_at(code.model, self.index)
        self.state: State = sibling.state if sibling else State()
        self.turns: Turns | None = sibling.turns if sibling else None
        self.direct: Direct = decline  # the short way to run the shapes that were last used
        self._directs: dict[tuple[Shape, ...], Direct] = {}
        self._routes: dict[object, Route] = {}  # from each first plan

        names = (entry.inputs, entry.outputs) if entry and signature is not None else ({}, {})
        self._stated = self._named(subgraph.inputs, names[0])
        self.positions = {subgraph.tensors[number].name: at for at, number in enumerate(subgraph.inputs)}
        self.positions |= {name: subgraph.inputs.index(n) for name, n in (entry.inputs if entry else {}).items()}
        self.positions |= {tensor.name: at for at, tensor in enumerate(self._stated)}
        chosen = chosen_shapes(self._stated, self.positions, {} if shapes is None else shapes)
        self.chosen = {name: chosen[self.positions[name]] for name in shapes or ()}
        self.inputs = tuple(
            replace(tensor, shape=chosen[at], shape_signature=None) if at in chosen else tensor
            for at, tensor in enumerate(self._stated)
        )
        self.shapes = tuple(tensor.shape for tensor in self.inputs)

        self.survey = self._surveyed()
        if self.survey.is_stateful and not sibling:
            self.turns = Turns()
        code.fallbacks.add(self.survey.fallbacks)
        code.fallbacks.warn()
        code.stages.by_value(self.index).update(self.survey.by_value)
        is_open_yet = not chosen or any(map(is_open, self.inputs))
        self.outputs = tuple(
            replace(tensor, shape=shape, shape_signature=_open_sizes(tensor, shape) if is_open_yet else None)
            for tensor, shape in zip(self._named(subgraph.outputs, names[1]), self.survey.output_shapes, strict=True)
        )

    def is_exact(self, shapes: Sequence[Shape]) -> bool:
        """Whether these input shapes are worth code of their own: those that were chosen, and those in the file.

        Where the file leaves any size open but the batch, what it states is a placeholder.
        """
        return any(
            tuple(shapes) == tuple(tensor.shape for tensor in inputs)
            and not any(-1 in (tensor.shape_signature or ())[1:] for tensor in inputs)
            for inputs in (self.inputs, self._stated)
        )

    def prepare(self, shapes: Sequence[Shape] | None = None) -> Stage | None:
        """Compile for `shapes`, or for the engine's own, unless that takes the inputs' values."""
        if self.code.stages.by_value(self.index):
            return None
        if shapes is None and not self.is_exact(self.shapes):
            with suppress(InputError, OutOfMemory):
                return self.prepare([_in_place_of_placeholders(tensor) for tensor in self.inputs])
        if shapes is None and self.survey.contradiction:
            return None
        with self.turn(), _compiling_within_memory():
            stage = self.stage(self.shapes if shapes is None else shapes, None)
        footprint.check_first_run(stage, (stage.walk.tensors[number] for number in self.subgraph.inputs))
        return stage

    def stage(self, shapes: Sequence[Shape], arrays: Sequence[Array] | None) -> Stage:
        """The first stage of a run. Call it in the engine's turn."""
        if self.turns is not None:
            self._initialize()  # another signature's engine may have reset the state
        stages, layout = self.code.stages, self.state.layout
        try:
            stage = stages.entry(self.index, shapes, arrays, layout, self.is_exact(shapes))
        except ModelError as error:
            raise self.refusal(shapes, error) from None
        if stage.walk.layout == layout and (direct := self._direct_for(stage)):
            self.direct = self._directs[tuple(shapes)] = direct
            if len(self._directs) > _MOST_DIRECTS:
                self._directs = {tuple(shapes): direct}
        return stage

    def bare_route(self, stage: Stage) -> Callable[[tuple[Array, ...]], list[Array] | None] | None:
        """Where data decides shapes: a run that checks nothing, for dense arrays that `stage` is the first for."""
        route = self._route_from(stage) if self.turns is None and not self.code.stages.by_value(self.index) else None
        return partial(route.run, stage.source[1]) if route else None

    def repeater(self, arrays: Sequence[Array], out: list[Array]) -> Callable[[], object]:
        """`run` for these very arrays, whose shapes must stay. It checks them once, which tells with a hundred."""
        checked: list[tuple[Array, ...]] = []
        region = self.stage([array.shape for array in arrays], arrays).whole if self.turns is None else None
        if region and all(out[output] is arrays[input] for output, input in region.updates.items()):
            direct_call(region, self.state, None, checked.append)(tuple(arrays), out)
        return partial(region.executable, checked[0]) if region and checked else partial(self.run, arrays, out)

    def _direct_for(self, stage: Stage) -> Direct | None:
        if region := stage.whole:
            return direct_call(region, self.state, self.turns)
        if route := self._route_from(stage):
            return routed_call(route.run, stage, self.state, self.turns)
        return None if self.code.stages.by_value(self.index) else rewired_call(stage, self.state, self.turns)

    def _route_from(self, stage: Stage) -> "Route | None":
        """It copies the outputs, which for large ones takes longer than to look up an input's values in Python."""
        by_value = self.code.stages.by_value(self.index)
        is_worthwhile = stage.pause or stage.grows or (by_value and stage.transient_bytes[0] < _QUICKLY_COPIED_BYTES)
        if not (is_worthwhile and self.code.backend and self.code.backend.name == "cpu"):
            return None
        from nnkiln.runtime.routes import Route, is_native  # few models need it

        plan, route = stage.source[0], self._routes.get(stage.source[0])
        if not (route and route.layout is self.state.layout):
            valued = [number for number in self.subgraph.inputs if number in by_value]
            if not (is_native(plan, self.state) and all(is_short_vector(stage.walk.tensors[n]) for n in valued)):
                return None
            route = Route(self.code.stages, plan, self.state, valued)
            self._routes = (self._routes if len(self._routes) < _MOST_ROUTES else {}) | {plan: route}
        return route

    def run(
        self,
        arrays: Sequence[Array],
        out: Any = None,
        loop_timeout: float | None = None,
        execution: Callable[..., Execution] = Execution,
    ) -> list[Array]:
        """Run on one array of the right type and rank for each input."""
        is_plain = loop_timeout is None and execution is Execution
        shapes = tuple([array.shape for array in arrays])
        if is_plain and (direct := self._directs.get(shapes)) and (outputs := direct(tuple(arrays), out)) is not None:
            self.direct = direct
            return outputs
        with self.turn():
            try:
                stage = self.stage(shapes, arrays)
                spent = []
                if out is not None:  # refuse it before the state moves on, if that can be told
                    made = [stage.walk.tensors[n].shape for n in stage.walk.graph.subgraph.outputs]
                    targets = check_targets(self.outputs, out, None if stage.unresolved else made)
                    if any(isinstance(step, Region) and step.updates for step in stage.steps):
                        spent = given_for_both(stage.walk.graph.subgraph, arrays, targets)
                results = None
                if execution is Execution and not spent and stage.unresolved and (route := self._route_from(stage)):
                    dense = tuple(array if is_dense(array) else array.copy() for array in arrays)
                    results = route.run(stage.source[1], dense, loop_timeout)
                    fresh = set(map(id, results or ()))
                if results is None:
                    results, fresh = execution(self.code.stages, self.state, loop_timeout).run(stage, arrays, spent)
            except OutOfMemory:
                raise
            except MemoryError:
                raise OutOfMemory(f"there is not enough memory to run on {', '.join(map(describe, arrays))}") from None
        copied = []
        for result in results:
            copied.append(id(result) not in fresh)
            fresh.discard(id(result))
        memory.require(sum(result.nbytes for result in compress(results, copied)), "the outputs")
        owned = [result.copy() if is_copied else result for result, is_copied in zip(results, copied, strict=True)]
        if out is None:
            return owned
        targets = check_targets(self.outputs, out, [result.shape for result in owned])
        for target, result in zip(targets, owned, strict=True):
            target[...] = result
        return targets

    def reset(self) -> None:
        with self.turn():
            self.state.clear()
            self._initialize()

    def clone(self) -> "Engine":
        twin = copy.copy(self)
        if self.turns is not None:
            with self.turns.lock:
                twin.state, twin.turns, twin.direct = self.state.copy(), Turns(), decline
                twin._directs, twin._routes = {}, {}
        return twin

    def turn(self) -> AbstractContextManager[None]:
        """Threads take turns with the state, if there is any."""
        return nullcontext() if self.turns is None else Holding(self.turns.lock)

    @property
    def placement(self) -> list[Placement]:
        chosen, fallbacks = self.code.backend.name if self.code.backend else reference.NAME, self.code.fallbacks
        keyed = (((self.index, at), operator) for at, operator in enumerate(self.subgraph.operators))
        return [Placement(op.name, fallbacks.backends.get(k, chosen), fallbacks.reasons.get(k, "")) for k, op in keyed]

    @property
    def threads(self) -> int | None:
        """None where the back end has none of its own."""
        return getattr(self.code.backend, "threads", None)

    @property
    def device(self) -> str:
        """Empty for the CPU."""
        return str(getattr(self.code.backend, "device", ""))

    def arena_bytes(self) -> int:
        stage = self.prepare(None if self.survey.contradiction else self.shapes)
        return sum(step.executable.arena_bytes for step in (stage.steps if stage else ()) if isinstance(step, Region))

    def refusal(self, shapes: Sequence[Shape], error: ModelError) -> InputError:
        """For a contradiction that arose at these input shapes, and not at those in the file."""
        resized = [
            f"input {tensor.name!r} is {tensor.dtype}{list(shape)} where the model has {spelled(tensor)}"
            for tensor, shape in zip(self._stated, shapes, strict=True)
            if shape != tensor.shape
        ]
        by_value = self.code.stages.by_value(self.index)
        deciding = [repr(t.name) for t, n in zip(self.inputs, self.subgraph.inputs, strict=True) if n in by_value]
        if resized:
            blame = f"{' and '.join(resized)}, and it cannot be resized to that"
        else:
            blame = "the model cannot run" + f" with these values of {', '.join(deciding)}" * bool(deciding)
        return Fault.of(error).error(InputError, " ".join([f"{blame}: {error}", *getattr(error, "__notes__", ())]))

    def _named(self, numbers: Sequence[int], names: Mapping[str, int]) -> tuple[Tensor, ...]:
        unused, tensors = list(names.items()), []
        for number in numbers:
            tensor = self.subgraph.tensors[number]
            at = next((at for at, (_, named) in enumerate(unused) if named == number), None)
            tensors.append(tensor if at is None else replace(tensor, name=unused.pop(at)[0]))
        return tuple(tensors)

    def _surveyed(self) -> Survey:
        def look_over() -> Survey:
            found = self.code.survey(self.index, self.shapes, self.state.layout)
            # A size that the author left open is stored as 1, which the model need not accept.
            if found.contradiction and not any(map(is_open, self.inputs)):
                error, stated = ModelError(found.contradiction), tuple(tensor.shape for tensor in self._stated)
                raise error if self.shapes == stated else self.refusal(self.shapes, error)
            return found

        with self.turn(), _compiling_within_memory():
            try:
                self._initialize()
            except Error:  # the survey can say more: it lists all that is wrong with the model
                look_over()
                raise
            return look_over()

    def _initialize(self) -> None:
        """Run the CALL_ONCE operators that come before any other effect: the code depends on the shapes they give."""
        subgraph, state = self.subgraph, self.state
        if all(operator.name != "CALL_ONCE" for operator in subgraph.operators):
            return  # without loading the operators' definitions
        for index, operator in enumerate(subgraph.operators):
            if operator.name != "CALL_ONCE":
                if has_effect(operator, subgraph):
                    return
            elif not state.layout.called_once.issuperset(operator.called_subgraphs):
                node = bind(operator, index, subgraph.tensors, self.code.model.subgraphs, self.index)
                output_shapes(node)  # refuses one with inputs, which have no values yet
                seconds = limits.MAX_INITIALIZATION_SECONDS
                work = partial(reference.run_node, node, {}, Execution(self.code.stages.uncompiled, state))
                within(seconds, f"{node} was still running after {seconds:g} s", work)


def _in_place_of_placeholders(tensor: Tensor) -> Shape:
    """A size of 1 tends to be a special case, whose general program would serve no other."""
    sizes = zip(tensor.shape_signature or tensor.shape, tensor.shape, strict=True)
    return tuple(
        _USUAL_OPEN_SIZE if axis and stated == -1 and size == 1 else size for axis, (stated, size) in enumerate(sizes)
    )


def _open_sizes(tensor: Tensor, shape: Shape) -> Shape | None:
    """`shape`, with -1 wherever the file has that."""
    stated = tensor.shape_signature
    if stated is None or len(stated) != len(shape):
        return None
    return tuple(-1 if before == -1 else size for before, size in zip(stated, shape, strict=True))


@contextmanager
def _compiling_within_memory() -> Iterator[None]:
    try:
        yield
    except OutOfMemory:
        raise
    except MemoryError:
        raise OutOfMemory("there is not enough memory to compile this model") from None
