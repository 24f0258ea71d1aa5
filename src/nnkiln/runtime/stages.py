"""A stage is as much of a subgraph as can be planned from known shapes: compiled regions, and nodes between them.

Most models are one stage of one region. An operator whose output shapes only a run can tell ends its stage, and the
next stage is made once they are known.
"""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import count, groupby

from nnkiln import debug
from nnkiln.backends import reference
from nnkiln.backends.interface import Accelerator, Backend
from nnkiln.graph import Model, Tensor, TooLargeToCompile
from nnkiln.graph.formulas import Formulas
from nnkiln.graph.sizes import Scope, is_symbolic, typical
from nnkiln.graph.text import spelled_out
from nnkiln.ops import Node
from nnkiln.runtime import footprint
from nnkiln.runtime.costs import multiply_adds
from nnkiln.runtime.ordering import with_fewer_crossings
from nnkiln.runtime.placement import Fallbacks, compiled_pause, grows_compiled, obstacle, reason_for
from nnkiln.runtime.saved import ModelCache, SavedRegion, beyond_the_model, entry_name, region_kinds
from nnkiln.runtime.steps import Region, Stage
from nnkiln.transform.specialize import Call, Unresolved, Walk, is_known

_WORTH_A_TRIP = 10_000_000  # multiply-adds, for which a device is waited for again once data has given the sizes


class Cutter:
    """Cuts a walk's nodes into regions and what lies between them, and has the regions compiled."""

    def __init__(
        self,
        model: Model,
        backend: Backend | None,
        fallbacks: Fallbacks,
        disk: ModelCache,
        host: Callable[[], Backend | None] | None,
    ) -> None:
        self.model, self.backend, self.fallbacks = model, backend, fallbacks
        self._disk, self._host = disk, host and cache(host)

    @property
    def has_one_back_end(self) -> bool:
        """If not, a region may be the host's."""
        return {reference.NAME, self.backend and self.backend.name}.issuperset(self.fallbacks.backends.values())

    def restored(self, name: str, inputs: Mapping[int, Tensor], outputs: Mapping[int, Tensor]) -> Region | None:
        saved = self.backend and self._disk.read(name, region_kinds(self.backend))
        return _loaded(self.backend, saved, inputs, outputs, name) if self.backend and saved else None

    def cut(
        self,
        walk: Walk,
        nodes: list[Node],
        unresolved: Unresolved | None,
        scope: Scope,
        excluded: dict[Node, str],
        follows_data: bool = False,
    ) -> Stage:
        """`excluded` has the reason for each node that must not be compiled, although it could be."""
        given, pause, grows = (walk, nodes, unresolved), None, False
        reasons: dict[Node, str] = {}
        if self.backend is not None:
            if unresolved and unresolved.node not in excluded:
                walk, nodes, pause = compiled_pause(walk, nodes, unresolved) or (walk, nodes, None)
                grows = grows_compiled(unresolved, self.backend)
            reasons = {node: excluded.get(node) or obstacle(node) for node in nodes}
        walk.fix_sizes_behind(n for node, why in reasons.items() if why for n in node.operator.inputs if n >= 0)
        last = [unresolved.node] if unresolved and not pause else []
        if unresolved and not (pause or grows):
            reasons[unresolved.node] = unresolved.reason
        if self.backend is not None:
            self.fallbacks.add({(n.subgraph, n.index): reason_for(n, why) for n, why in reasons.items() if why})

        groups: list[tuple[Backend | None, list[Node]]] = []
        places = self._places([node for node in nodes if not reasons.get(node)], follows_data)
        if unresolved and pause and pause.counted and not places[nodes[-1]]:
            return self.cut(*given, scope, excluded | {unresolved.node: unresolved.reason}, follows_data)
        is_shared = len(set(places.values())) > 1  # between a device and the host
        ordered = with_fewer_crossings(nodes, places, walk.graph.subgraph) if is_shared else nodes
        for backend, run in groupby(ordered + last, places.get):
            group = list(run)
            groups += [(backend, group)] if backend else [(None, [node]) for node in group]
        debug.show(debug.Level.PLACEMENT, lambda: self._placement(walk, groups))
        read_later = {number for number, position in walk.graph.last_reads.items() if position >= walk.position}
        read_later.update(pause.awaited if pause else ())
        steps: list[Region | Node] = []
        releases = []
        for backend, group in reversed(groups):
            read = dict.fromkeys(number for node in group for number in node.operator.inputs)
            try:
                steps.append(self._region(backend, walk, group, list(read), read_later, scope) if backend else group[0])
            except TooLargeToCompile as error:
                too_large = [node if node in given[1] or not unresolved else unresolved.node for node in group]
                return self.cut(*given, scope, excluded | dict.fromkeys(too_large, str(error)), follows_data)
            releases.append([number for number in read if number not in read_later])
            read_later.update(read)
        return Stage(steps[::-1], releases[::-1], walk, unresolved.node if unresolved else None, pause, grows)

    def _placement(self, walk: Walk, groups: list[tuple[Backend | None, list[Node]]]) -> str:
        lines = [f"subgraph {walk.graph.index}"]
        for backend, nodes in groups:
            lines.append(f"  on {backend.name if backend else reference.NAME}:")
            for node in nodes:
                reason = self.fallbacks.reasons.get((node.subgraph, node.index))
                line = f"    {node} -> {', '.join(map(str, node.outputs))}{f', as {reason}' if reason else ''}"
                lines.append(spelled_out(line))
        return "\n".join(lines)

    def _places(self, nodes: list[Node], follows_data: bool) -> dict[Node, Backend | None]:
        """The back end of each node that can be compiled."""
        places: dict[Node, Backend | None] = dict.fromkeys(nodes, self.backend)
        if self._host and isinstance(self.backend, Accelerator):
            is_light = follows_data and sum(typical(multiply_adds(node)) for node in nodes) <= _WORTH_A_TRIP
            is_left = is_light and not self.fallbacks.strict and self._host() is not None
            for node in nodes:
                if reason := "its shapes depend on data" if is_left else self.backend.obstacle(node):
                    host = places[node] = self._host()
                    self.fallbacks.add({(node.subgraph, node.index): reason}, host.name if host else reference.NAME)
        return places

    def _region(
        self, backend: Backend, walk: Walk, nodes: list[Node], read: list[int], read_later: set[int], scope: Scope
    ) -> Region:
        tensors, subgraph = walk.tensors, walk.graph.subgraph
        written = dict.fromkeys(number for node in nodes for number in node.operator.outputs)
        fed = {
            n for n in read if n >= 0 and n not in written and not is_known(tensors[n]) and not tensors[n].is_variable
        }
        # The subgraph's own order comes first: a region that is the whole of it can then be called directly.
        inputs = {n: tensors[n] for n in (*subgraph.inputs, *read) if n in fed}
        outputs = {n: tensors[n] for n in (*subgraph.outputs, *written) if n in written and n in read_later}

        def compile_region() -> SavedRegion:
            from nnkiln.compiler.lowering import lower_region  # not for a cached run
            from nnkiln.transform.economy import with_less_work

            footprint.check_compiling(nodes)
            lighter = with_less_work(nodes, outputs)
            program, states = lower_region(lighter, inputs, list(outputs), walk.graph.index, backend.bits_by_bytes)
            calls_subgraphs = any(isinstance(node, Call) for node in nodes)
            return SavedRegion(
                backend.compile(program), states, program.updates, calls_subgraphs, Formulas.of_conditions(scope)
            )

        described = beyond_the_model(self.model, nodes), list(inputs), list(outputs)
        symbols = scope.atoms[: len(scope.arguments)]
        if is_symbolic(*scope.arguments):
            described = Formulas.of(described), [symbol.typical for symbol in symbols]  # type: ignore[assignment]
        else:
            scope = Scope()  # its code is the same whatever was assumed on the way here
        for variant in count():  # any process may have put code for other sizes under a name, even a moment ago
            name = entry_name(self._disk, "region", backend.identity, described, variant)
            compiled = self._disk.remember(name, compile_region, region_kinds(backend))
            if compiled.conditions.hold_at([symbol.sample for symbol in symbols]):
                break
        return _loaded(backend, compiled, inputs, outputs, name)


def _loaded(
    backend: Backend, saved: SavedRegion, inputs: Mapping[int, Tensor], outputs: Mapping[int, Tensor], name: str
) -> Region:
    return Region(
        backend.load(saved.image),
        inputs,
        outputs,
        saved.states,
        saved.updates,
        saved.calls_subgraphs,
        name,
        saved.conditions,
    )
