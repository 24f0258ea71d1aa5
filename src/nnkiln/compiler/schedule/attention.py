"""Finds float attention by what it computes, and makes it one kernel that visits only the places that its mask shows.

The pattern is a batched product, any element-wise work (scale, cap, mask), a softmax and a second product. The mask is
what that work adds or selects. A place is hidden where it lies `_HIDING` below the row's greatest, so that its share is
exactly zero for any ordinary scores. A row whose greatest score is not ordinary visits all places after all.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Buffer, Contraction, Expr, Map, Op, Program, Step, Type, View, const, loop_index
from nnkiln.compiler.ir.kernels import Schedule, is_plain_map, kernels_in, origins_of, transform_blocks
from nnkiln.compiler.ir.rewrite import loads, rebuild, substitute, walk
from nnkiln.compiler.lowering.numerics.transcendental import fast_exp
from nnkiln.compiler.passes.usage import Usage
from nnkiln.compiler.target import Target
from nnkiln.graph import DType, Shape
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import at_most, exact_quotient, is_long, is_one, is_symbolic, same, typical

_HIDING = 9000  # exporters write −10,000 or less
ORDINARY_SCORE = 1000
_MOST_MAPS = 4  # between the first product and the softmax
_SHORTEST_HEAD = 4
_ROWS_FOR_A_COPY = 256  # of the keys and values, which every few rows read again
_PLACES_WORTH_LAUNCHES = 128  # to find those that are shown
_SLACK_BYTES = 512  # a tile's rows


@frozen(eq=False, kw_only=True)
class Attention(Schedule):
    """The kernel's output is [head, 1, row, column], and its value uses `mixed`: Σ share × value over the places."""

    queries: View  # [head, row, depth]
    keys: View  # [head, place, depth]
    values: View  # [head, column, place]
    at: tuple[Expr, Expr, Expr]  # a head, a row and a place
    product: Expr  # the variable for a query times a key
    score: Expr  # of those; the shares are the softmax of `beta` times it
    beta: float
    mixed: Expr
    shown: tuple[Expr, Expr]  # of a head and a row: its first place, and the one after its last
    has_rows_in_lanes: bool  # `score` then reads neighbouring rows side by side, and may read past the last
    row_groups: int  # of a head, if not

    def reads(self, kernel: Map) -> list[Buffer]:
        operands = (view.buffer for view in (self.queries, self.keys, self.values))
        return list(dict.fromkeys([*operands, *(node.attr for node in loads(self.score, *self.shown)), *kernel.loaded]))

    def multiply_adds(self, defined: int) -> int:
        return self.queries.shape[1] * (self.keys.size + self.values.size)


def fuse_attention(program: Program, target: Target) -> Program:
    usage = Usage(program)
    return replace(program, steps=transform_blocks(program.steps, lambda b: _Block(usage, target).fused(b)))


@dataclass
class _Block:
    usage: Usage
    target: Target
    steps: dict[Step, int] = field(default_factory=dict)  # so far, with their positions
    last_writes: dict[Buffer, int] = field(default_factory=dict)
    position: int = 0
    indices: dict[Shape, tuple[Expr, Expr, Expr]] = field(default_factory=dict)
    # What all layers derive from one mask is computed once: by its expression, the load of that and since when.
    kept: dict[tuple[Expr, bool], tuple[Expr, int]] = field(default_factory=dict)

    def fused(self, block: list[Step]) -> list[Step]:
        for step in block:
            self._add((isinstance(step, Contraction) and self._attention(step)) or step)
        return list(self.steps)

    def _add(self, step: Step) -> None:
        self.position += 1
        self.steps[step] = self.position
        for kernel in kernels_in([step]):
            self.last_writes.update(dict.fromkeys(kernel.writes(), self.position))

    def _is_unchanged(self, buffers: Sequence[Buffer], since: int) -> bool:
        return all(self.last_writes.get(buffer, 0) < since for buffer in buffers)

    def _writer(self, read: Expr) -> Map | None:
        """The one kernel that fills the buffer of a load, if it could just as well run now."""
        if read.op is not Op.LOAD or len(read.args) > 1 or not self.usage.is_private(read.attr):
            return None
        writer = next(iter(writers := self.usage.writers[read.attr]), None)
        if (
            len(writers) != 1
            or not isinstance(writer, Map)
            or writer not in self.steps
            or writer.output.dtype is not DType.FLOAT32
        ):
            return None
        return writer if writer.output.is_whole and self._is_unchanged(writer.reads(), self.steps[writer]) else None

    def _inlined(self, read: Expr, stages: list[Map]) -> Expr | None:
        if not (writer := self._writer(read)) or not is_plain_map(writer):
            return None
        stages.append(writer)
        return _element(writer, read)

    def _attention(self, last: Contraction) -> Map | None:
        if not _is_float_product(last) or last.weights.is_constant or last.output.buffer in last.loaded:
            return None
        heads, _, rows, places = last.input.shape
        if (key := (heads, rows, places)) not in self.indices:
            self.indices[key] = loop_index(heads), loop_index(rows), loop_index(places)
        head, row, place = at = self.indices[key]
        stages: list[Map] = [last]
        share = self._inlined(last.input[head, 0, row, place], stages)
        total = None if share is None else _over_places(share, Op.ADD, place)
        if not total or share is not total[1] * (1 / total[0]) or (power := self._inlined(total[1], stages)) is None:
            return None
        if not ((top := _over_places(power, Op.MAX, place)) and (beta := _beta(power, top[1] - top[0]))):
            return None
        if not (found := self._from_a_product(top[1], at, stages, _MOST_MAPS)):
            return None
        first, score = found
        is_internal = all(set(self.usage.readers[stage.output.buffer]) <= set(stages) for stage in stages[1:])
        inner = {stage.output.buffer for stage in stages[1:]}
        if not is_internal or inner.intersection([last.weights.buffer, *last.loaded, *(n.attr for n in loads(score))]):
            return None
        if any(node.op in (Op.REDUCE, Op.REQUIRE) for node in walk(score)):
            return None  # each would be computed again for every tile, or not at all
        sizes = first.depth, last.output.shape[3]
        if is_symbolic(*sizes) or min(sizes) < _SHORTEST_HEAD or max(sizes) > self.target.widest_head:
            return None
        for stage in dict.fromkeys(stages[1:]):
            del self.steps[stage]
        return self._kernel(first, last, at, score, beta, origins_of(stages))

    def _from_a_product(
        self, score: Expr, at: tuple[Expr, Expr, Expr], stages: list[Map], maps: int
    ) -> tuple[Contraction, Expr] | None:
        """The product that `score` is an element-wise function of, and the score over that one's accumulator."""
        for read in loads(score):
            writer = self._writer(read)
            if isinstance(writer, Contraction) and _is_float_product(writer):
                shape = at[0].extent, 1, at[1].extent, at[2].extent
                if same(writer.output.shape, shape) and read is writer.output[at[0], 0, at[1], at[2]]:
                    stages.append(writer)
                    return writer, substitute(score, {read: _element(writer, read)})
            elif writer and is_plain_map(writer) and maps:
                inlined = substitute(score, {read: _element(writer, read)})
                if found := self._from_a_product(inlined, at, stages, maps - 1):
                    stages.append(writer)
                    return found
        return None

    def _kernel(
        self, first: Contraction, last: Contraction, at: tuple[Expr, Expr, Expr], score: Expr, beta: float, origins: Any
    ) -> Map:
        heads, rows, places = (index.extent for index in at)
        keys, values = (k.weights.at(2, 0).at(2, 0) for k in (first, last))
        keys, values = (view.broadcast_to((heads, *view.shape[1:])) for view in (keys, values))
        fills_lanes = all(exact_quotient(n, self.target.lanes) is not None for n in (*keys.shape[1:], values.shape[1]))
        is_dense = all(any(map(is_one, view.strides[1:])) for view in (keys, values))
        is_narrow = fills_lanes and is_dense and not is_symbolic(rows) and at_most(rows, self.target.lanes)
        is_scalar, groups = self.target.lanes == 1, 1  # a GPU reads operands where they lie, and pays for each launch
        is_short = is_scalar and at_most(places, _PLACES_WORTH_LAUNCHES)
        shown = None if is_short else self._shown(_mask(score, first.accumulator), at, beta, origins)
        if not (is_narrow or is_scalar):
            score = substitute(score, {part: self._kept(part, at, origins) for part in _by_row(score, first, at[1])})
            if typical(rows) >= max(typical(places), _ROWS_FOR_A_COPY):
                keys = self._by_head(keys, origins)
                values = self._by_head(values.transposed((0, 2, 1)), origins).transposed((0, 2, 1))
        elif is_narrow and not is_symbolic(heads):
            groups = next((n for n in range(1, rows) if rows % n == 0 and heads * n % self.target.threads == 0), rows)
        attention = Attention(
            queries=first.input.at(1, 0),
            keys=keys,
            values=values,
            at=at,
            product=first.accumulator,
            score=score,
            beta=beta,
            mixed=last.accumulator,
            shown=shown or (const(0), const(places)),
            has_rows_in_lanes=not (is_narrow or is_scalar),
            row_groups=groups,
        )
        return Map(output=last.output, indices=last.indices, value=last.value, origins=origins, schedule=attention)

    def _by_head(self, view: View, origins: Any) -> View:
        """[head, place, element]. With other heads between its places, one would fill few of the cache sets."""
        if not is_one(view.strides[2]) or not at_most(view.shape[2] + 1, view.strides[1]):
            return view
        copy = View.dense(Buffer(view.dtype, view.size), view.shape)
        self._add(Map.of(copy, lambda *at: view[at], origins))
        return copy

    def _shown(self, mask: Expr, at: tuple[Expr, Expr, Expr], beta: float, origins: Any) -> tuple[Expr, Expr] | None:
        place, places = at[2], at[2].extent
        if place not in mask.variables:
            return None

        def over_places(combine: Op, term: Expr) -> Expr:
            reduced = lambda: ir.reduce(combine, [places], lambda p: substitute(term, {place: p}))  # noqa: E731
            return self._kept(term, at[:2], origins, reduced)

        is_hidden = mask < over_places(Op.MAX, mask) - _HIDING / min(beta, 1)
        first = over_places(Op.MIN, ir.select(is_hidden, places - 1, place))
        return first, over_places(Op.MAX, ir.select(is_hidden, 1, place + 1))

    def _kept(self, term: Expr, at: Sequence[Expr], origins: Any, reduced: Callable[[], Expr] | None = None) -> Expr:
        """A load of `term`, or of its reduction, from a kernel of its own. Rows lie side by side."""
        known = self.kept.get(key := (term, reduced is None))
        if known and self._is_unchanged([node.attr for node in loads(term)], known[1]):
            return known[0]
        own = [index for index in (at[0], *at[2:], at[1]) if index in term.variables and is_long(index.extent)]
        shape, value = tuple(index.extent for index in own), reduced() if reduced else term
        buffer = Buffer(DType.of(term.type.numpy), math.prod(shape), slack_bytes=_SLACK_BYTES)
        view = View.dense(buffer, shape)
        self._add(Map.of(view, lambda *new: substitute(value, dict(zip(own, new, strict=True))), origins))
        self.kept[key] = view[own], self.position
        return view[own]


def _is_float_product(kernel: Contraction) -> bool:
    types = {kernel.input.dtype, kernel.weights.dtype}
    is_float = types == {DType.FLOAT32} and kernel.accumulator.type is Type.F32 and not kernel.stored
    is_matrix = same((kernel.input.shape[:3], kernel.input.shape[1]), (kernel.output.shape[:3], 1))
    is_plain = same(kernel.taps, (1, 1)) and kernel.window == ir.Window() and same(kernel.depth, kernel.input.shape[3])
    return is_float and is_matrix and is_plain


def _element(writer: Map, read: Expr) -> Expr:
    return substitute(
        writer.value, dict(zip(writer.indices, ir.unravel(read.args[0], writer.output.shape), strict=True))
    )


def _over_places(value: Expr, combine: Op, place: Expr) -> tuple[Expr, Expr] | None:
    """The one reduction in `value`, if it is over a row's places; and its term at `place`."""
    reductions = [node for node in walk(value) if node.op is Op.REDUCE]
    if len(reductions) != 1 or place in (node := reductions[0]).variables or node.attr[0] is not combine:
        return None
    index, *others = node.attr[1]
    return None if others or not same(index.extent, place.extent) else (node, substitute(node.args[0], {index: place}))


def _beta(power: Expr, gap: Expr) -> float | None:
    """The positive β for which `power` is e^(β × gap)."""
    factors = [node.args[1] for node in walk(power) if node.op is Op.MUL and node.args[0] is gap]
    beta: float = factors[0].attr if factors and factors[0].op is Op.CONST else 1.0
    return beta if 0 < beta < math.inf and power is fast_exp(gap * beta) else None


def _mask(score: Expr, product: Expr) -> Expr:
    """What `score` adds to some function of the product, or takes in its place."""
    if product not in score.variables:
        return score
    first, *others = score.args or [score]
    is_by_a_number = bool(others) and others[0].op is Op.CONST
    is_float_limit = is_by_a_number and abs(others[0].attr) == DType.FLOAT32.finite_limits[1]
    keeps_order = is_by_a_number if score.op in (Op.MUL, Op.DIV) else is_float_limit and score.op in (Op.MIN, Op.MAX)
    if score.op is Op.SELECT and product not in first.variables:
        return ir.select(first, *(_mask(arg, product) for arg in others))
    if score.op in (Op.ADD, Op.SUB) or keeps_order:
        return rebuild(score, tuple(_mask(arg, product) for arg in score.args))
    return const(0.0)


def _by_row(score: Expr, first: Contraction, row: Expr) -> list[Expr]:
    """The largest parts of a score that differ from row to row, and do not depend on the product."""
    users = [node for node in walk(score) if first.accumulator in node.variables]
    parts = (arg for node in users for arg in node.args) if users else [score]
    return [part for part in parts if row in part.variables and first.accumulator not in part.variables]
