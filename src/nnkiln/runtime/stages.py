"""A stage is as much of a subgraph as can be planned from known shapes: compiled regions, and nodes between them.

Most models are one stage of one region. An operator whose output shapes only a run can tell ends its stage, and the
next stage is made once they are known.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import groupby
from typing import TypeAlias, TypeVar

from nnkiln import debug
from nnkiln.backends import reference
from nnkiln.backends.interface import Accelerator, Backend
from nnkiln.backends.locks import prepared
from nnkiln.graph import Array, Model, Shape, Tensor, TooLargeToCompile
from nnkiln.graph.deadlines import Holding
from nnkiln.graph.text import spelled_out
from nnkiln.ops import Node
from nnkiln.ops.state import Layout
from nnkiln.runtime import footprint
from nnkiln.runtime.costs import multiply_adds
from nnkiln.runtime.locks import Turns
from nnkiln.runtime.ordering import with_fewer_crossings
from nnkiln.runtime.placement import Fallbacks, obstacle, reason_for
from nnkiln.runtime.resizing import check_resize
from nnkiln.runtime.saved import ModelCache, SavedRegion, SavedStage, beyond_the_model, entry_name, region_kinds
from nnkiln.runtime.steps import Region, Stage
from nnkiln.transform.specialize import KEY_ELEMENTS, Call, Specializer, Unresolved, Walk

MOST_STAGES = 64  # that are kept, besides one for each operator whose shapes depend on data
# Where data decides shapes, each run may bring new ones. After this many, compiling a small stage for yet another is
# slower than the reference would be, and an input's value is no longer taken for a constant.
MOST_VARIANTS = 24
_WORTH_COMPILING = 10_000_000  # multiply-adds
_T = TypeVar("_T")
_EntryKey: TypeAlias = tuple[int, tuple[Shape, ...], Hashable, Layout]


@dataclass(eq=False)
class _Entry:
    by_value: set[int] = field(default_factory=set)
    values_seen: set[Hashable] = field(default_factory=set)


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
        self._host = host and cache(host)
        self.specializer, self.backend, self.fallbacks = specializer, backend, fallbacks
        self._stages: OrderedDict[Hashable, Stage] = OrderedDict()
        self._entries: defaultdict[int, _Entry] = defaultdict(_Entry)
        self._variants: defaultdict[tuple[int, int], int] = defaultdict(int)
        self._turns, self._making = Turns(), Turns()
        self._disk = disk or ModelCache(specializer.model)

    @property
    def model(self) -> Model:
        return self.specializer.model

    @cached_property
    def uncompiled(self) -> "Stages":
        """The same model on the reference, for what runs only once."""
        return Stages(self.specializer, None, self.fallbacks)

    def by_value(self, index: int) -> set[int]:
        """The inputs of an entry subgraph whose elements are part of the key."""
        return self._entries[index].by_value

    def entry(self, index: int, shapes: Sequence[Shape], arrays: Sequence[Array] | None, layout: Layout) -> Stage:
        """The first stage of a subgraph that the user runs. `arrays` may be left out if `by_value` is empty."""
        given = dict(zip(self.model.subgraphs[index].inputs, arrays or (), strict=False))
        if stage := self._find(self._entry_key(index, shapes, given, layout)):
            return stage
        # Copies, since the compile may outlast the call.
        given = {n: a.copy() for n, a in given.items() if a.size <= KEY_ELEMENTS or n in self.by_value(index)}
        return self._prepared(lambda: self._new_entry(index, shapes, None if arrays is None else given, layout))

    def _entry_key(self, index: int, shapes: Sequence[Shape], given: Mapping[int, Array], layout: Layout) -> _EntryKey:
        by_value = self.by_value(index)
        return index, tuple(shapes), tuple((n, a.tobytes()) for n, a in given.items() if n in by_value), layout

    def _new_entry(
        self, index: int, shapes: Sequence[Shape], given: Mapping[int, Array] | None, layout: Layout
    ) -> Stage:
        subgraph, entry = self.model.subgraphs[index], self._entries[index]
        while True:
            known = {n: array for n, array in (given or {}).items() if n in entry.by_value}
            key = _, _, values, _ = self._entry_key(index, shapes, known, layout)
            if stage := self._find(key):
                return stage
            saved_as = entry_name(self._disk, "stage", key)
            if stage := self._restored(saved_as, index):
                return self._keep(key, stage)
            takes_values = self.fallbacks.strict or len(entry.values_seen) < MOST_VARIANTS
            if not takes_values and known:
                entry.by_value = set()
                continue
            arguments = [
                subgraph.tensors[n].with_value(known[n]) if n in known else subgraph.tensors[n].with_shape(shape)
                for n, shape in zip(subgraph.inputs, shapes, strict=True)
            ]
            walk = self.specializer.walk(index, arguments, layout)
            nodes, unresolved = walk.advance()
            if takes_values and given is not None and unresolved and unresolved.needed is not None:
                wanted = walk.deciding_inputs(unresolved.needed)
                if not wanted <= known.keys():
                    entry.by_value = entry.by_value | wanted
                    continue
            check_resize(subgraph, shapes, nodes)
            if known and not self.fallbacks.strict:
                entry.values_seen.add(values)
            stage = self._make(walk, nodes, unresolved, {})
            if not known:
                self._save(saved_as, stage)
            return self._keep(key, stage)

    def called(self, index: int, arrays: Sequence[Array], constants: Sequence[Tensor], layout: Layout) -> Stage:
        """The first stage of a subgraph that an operator runs, to which it may pass some of its `constants`."""
        known = {id(tensor.value): tensor for tensor in constants}
        key = "called", index, tuple((array.shape, known.get(id(array))) for array in arrays), layout
        if stage := self._find(key):
            return stage
        subgraph = self.model.subgraphs[index]
        arguments = [
            known.get(id(array)) or subgraph.tensors[number].with_shape(array.shape)
            for number, array in zip(subgraph.inputs, arrays, strict=True)
        ]
        return self._continued(key, lambda: self.specializer.walk(index, arguments, layout))

    def after(self, stage: Stage, shapes: tuple[tuple[int, Shape], ...], layout: Layout) -> Stage:
        """The stage that follows `stage`, whose last operator has given tensors of these `shapes`."""
        key = stage, shapes, layout
        return self._find(key) or self._continued(key, lambda: stage.walk.resumed(shapes, layout))

    def _continued(self, key: Hashable, start: Callable[[], Walk]) -> Stage:
        def make() -> Stage:
            if stage := self._find(key):
                return stage
            walk = start()
            place = walk.graph.index, walk.position
            self._variants[place] += 1
            nodes, unresolved = walk.advance()
            is_restless = self._variants[place] > MOST_VARIANTS and not self.fallbacks.strict
            uncompiled = is_restless and sum(map(multiply_adds, nodes)) < _WORTH_COMPILING
            excluded = dict.fromkeys(nodes if uncompiled else (), "its shapes keep changing")
            return self._keep(key, self._make(walk, nodes, unresolved, excluded))

        return self._prepared(make)

    def _prepared(self, make: Callable[[], _T]) -> _T:
        def make_in_turn() -> _T:
            with Holding(self._making.lock):
                return make()

        made = prepared(make_in_turn)
        self.fallbacks.warn()
        return made

    def _find(self, key: Hashable) -> Stage | None:
        with self._turns.lock:
            if key not in self._stages:
                return None
            self._stages.move_to_end(key)
            return self._stages[key]

    def _keep(self, key: Hashable, stage: Stage) -> Stage:
        footprint.check_first_run(stage)
        with self._turns.lock:
            self._stages[key] = stage
            while len(self._stages) > MOST_STAGES + 2 * len(self._variants):
                self._stages.popitem(last=False)
        return stage

    def _save(self, name: str, stage: Stage) -> None:
        """Only a stage of one region that gives every output can do without its nodes and folded constants."""
        walk, region = stage.walk, stage.steps[0] if len(stage.steps) == 1 else None
        if any(other != reference.NAME for other in self.fallbacks.backends.values()):
            return  # the region may be the host's
        if isinstance(region, Region) and region.outputs.keys() >= set(walk.graph.subgraph.outputs):
            ends, shapes = (list(region.inputs), list(region.outputs)), [tensor.shape for tensor in walk.tensors]
            self._disk.write(name, SavedStage(region.saved_as, *ends, shapes, walk.layout, walk.position))

    def _restored(self, name: str, index: int) -> Stage | None:
        saved: SavedStage | None = self._disk.read(name, (SavedStage, Layout))
        if not (saved and self.backend and (compiled := self._disk.read(saved.region, region_kinds(self.backend)))):
            return None
        graph = self.specializer.graph(index)
        tensors = list(map(Tensor.with_shape, graph.subgraph.tensors, saved.shapes))
        inputs, outputs = ({n: tensors[n] for n in numbers} for numbers in (saved.inputs, saved.outputs))
        region = _loaded(self.backend, compiled, inputs, outputs, saved.region)
        return Stage([region], [()], Walk(self.specializer, graph, tensors, saved.layout, saved.position), None)

    def _make(self, walk: Walk, nodes: list[Node], unresolved: Unresolved | None, excluded: dict[Node, str]) -> Stage:
        """`excluded` has the reason for each node that must not be compiled, although it could be."""
        reasons: dict[Node, str] = {}
        if self.backend is not None:
            reasons = {node: excluded.get(node) or obstacle(node) for node in nodes}
        last = [unresolved.node] if unresolved else []
        if unresolved:
            reasons[unresolved.node] = unresolved.reason
        if self.backend is not None:
            self.fallbacks.add({(n.subgraph, n.index): reason_for(n, why) for n, why in reasons.items() if why})

        groups: list[tuple[Backend | None, list[Node]]] = []
        places = self._places([node for node in nodes if not reasons.get(node)])
        is_shared = len(set(places.values())) > 1  # between a device and the host
        ordered = with_fewer_crossings(nodes, places, walk.graph.subgraph) if is_shared else nodes
        for backend, run in groupby(ordered + last, places.get):
            group = list(run)
            groups += [(backend, group)] if backend else [(None, [node]) for node in group]
        debug.show(debug.Level.PLACEMENT, lambda: self._placement(walk, groups))
        read_later = {number for number, position in walk.graph.last_reads.items() if position >= walk.position}
        steps: list[Region | Node] = []
        releases = []
        for backend, group in reversed(groups):
            read = dict.fromkeys(number for node in group for number in node.operator.inputs)
            try:
                steps.append(self._region(backend, walk, group, list(read), read_later) if backend else group[0])
            except TooLargeToCompile as error:
                return self._make(walk, nodes, unresolved, excluded | dict.fromkeys(group, str(error)))
            releases.append([number for number in read if number not in read_later])
            read_later.update(read)
        return Stage(steps[::-1], releases[::-1], walk, unresolved.node if unresolved else None)

    def _placement(self, walk: Walk, groups: list[tuple[Backend | None, list[Node]]]) -> str:
        lines = [f"subgraph {walk.graph.index}"]
        for backend, nodes in groups:
            lines.append(f"  on {backend.name if backend else reference.NAME}:")
            for node in nodes:
                reason = self.fallbacks.reasons.get((node.subgraph, node.index))
                line = f"    {node} -> {', '.join(map(str, node.outputs))}{f', as {reason}' if reason else ''}"
                lines.append(spelled_out(line))
        return "\n".join(lines)

    def _places(self, nodes: list[Node]) -> dict[Node, Backend | None]:
        """The back end of each node that can be compiled."""
        places: dict[Node, Backend | None] = dict.fromkeys(nodes, self.backend)
        if self._host and isinstance(self.backend, Accelerator):
            for node in nodes:
                if reason := self.backend.obstacle(node):
                    host = places[node] = self._host()
                    self.fallbacks.add({(node.subgraph, node.index): reason}, host.name if host else reference.NAME)
        return places

    def _region(self, backend: Backend, walk: Walk, nodes: list[Node], read: list[int], read_later: set[int]) -> Region:
        tensors, subgraph = walk.tensors, walk.graph.subgraph
        written = dict.fromkeys(number for node in nodes for number in node.operator.outputs)
        fed = {
            n for n in read if n >= 0 and n not in written and tensors[n].data is None and not tensors[n].is_variable
        }
        # The subgraph's own order comes first: a region that is the whole of it can then be called directly.
        inputs = {n: tensors[n] for n in (*subgraph.inputs, *read) if n in fed}
        outputs = {n: tensors[n] for n in (*subgraph.outputs, *written) if n in written and n in read_later}

        def compile_region() -> SavedRegion:
            from nnkiln.compiler.lowering import lower_region  # not for a cached run

            footprint.check_compiling(nodes)
            program, states = lower_region(nodes, inputs, list(outputs), walk.graph.index)
            calls_subgraphs = any(isinstance(node, Call) for node in nodes)
            return SavedRegion(backend.compile(program), states, program.updates, calls_subgraphs)

        described = beyond_the_model(self.model, nodes), list(inputs), list(outputs)
        name = entry_name(self._disk, "region", backend.identity, *described)
        compiled = self._disk.remember(name, compile_region, region_kinds(backend))
        return _loaded(backend, compiled, inputs, outputs, name)


def _loaded(
    backend: Backend, saved: SavedRegion, inputs: Mapping[int, Tensor], outputs: Mapping[int, Tensor], name: str
) -> Region:
    return Region(backend.load(saved.image), inputs, outputs, saved.states, saved.updates, saved.calls_subgraphs, name)
