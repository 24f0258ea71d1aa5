"""A Map: loops over the outer axes, and vectors along the innermost."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from nnkiln.codegen.llvm.builder import Value
from nnkiln.codegen.llvm.evaluator import SHUFFLED_STRIDES, Evaluator, contiguous_index
from nnkiln.codegen.llvm.function import KernelCode, KernelFunction
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.codegen.llvm.lanes import Lanes
from nnkiln.codegen.llvm.narrow import is_short_arithmetic, picked_type, picks
from nnkiln.codegen.llvm.stores import store, store_interleaved
from nnkiln.codegen.llvm.tables import is_table_lookup
from nnkiln.compiler.ir import Expr, Map, Op, const, loop_index, unravel
from nnkiln.compiler.ir.rewrite import is_scattered, loads, steps_by_one, stride_along, substitute, walk
from nnkiln.compiler.ir.statements import Write
from nnkiln.compiler.ir.views import dense_strides
from nnkiln.compiler.passes.loops import merge_loops
from nnkiln.compiler.schedule.traffic import operations
from nnkiln.graph.sizes import at_most, is_symbolic, same, typical

_ENOUGH_ITEMS = 32  # to share among threads
_LONG_ROW = 1024
_MOST_UNROLLED_NODES = 400


def generate_map(kernel: Map, isa: Isa, fewest_items: int = _ENOUGH_ITEMS) -> KernelCode:
    kernel = merge_loops(kernel)
    function, work = KernelFunction(isa), typical(operations(kernel))
    for _ in (short := _short_axes(kernel, isa)):
        kernel = replace(kernel, output=kernel.output.at(-1, 0), indices=kernel.indices[:-1])
    scope, width = Evaluator(function), _vector_width(kernel, isa, short)
    outer = kernel.indices[:-1] if width > 1 else kernel.indices
    if width > 1 and not outer:
        items = emit_row(scope, _last_loop(kernel), width, (function.begin, function.end), short)
    else:
        counts = (typical(math.prod(kernel.output.shape[:n])) for n in range(len(outer)))
        shared = next((n for n, count in enumerate(counts) if count >= typical(fewest_items)), len(outer))
        items = math.prod(kernel.output.shape[:shared])
        item = loop_index(items)

        def emit_item(counter: Value) -> None:
            position = scope.scope({item: counter})
            coordinates = map(position.index, unravel(item, kernel.output.shape[:shared]))
            _emit_nest(scope.scope(dict(zip(outer, coordinates, strict=False))), kernel, shared, width, short)

        scope.hoist([kernel.value], [*kernel.indices, *short])
        function.b.expect(typical(items))
        function.b.for_each(function.begin, function.end, emit_item)
    return function.finish(f"map_{kernel.output.dtype}_x{width}", items, work / width / 2)


def _emit_nest(scope: Evaluator, kernel: Map, axis: int, width: int, short: Sequence[Expr]) -> None:
    remaining = kernel.indices[axis:]
    if not remaining:
        store(scope, kernel.output.buffer, kernel.offset, kernel.value)
    elif len(remaining) == 1 and width > 1:
        emit_row(scope, _last_loop(kernel), width, None, short)
    else:
        scope.hoist([kernel.value], [*remaining, *short])
        scope.b.for_each(
            0,
            remaining[0].extent,
            lambda at: _emit_nest(scope.scope({remaining[0]: at}), kernel, axis + 1, width, short),
        )


def _last_loop(kernel: Map) -> tuple[Expr, Write]:
    return kernel.indices[-1], Write(kernel.output.buffer, kernel.offset, kernel.value)


def emit_row(
    scope: Evaluator,
    loop: tuple[Expr, Write],
    width: int,
    share: tuple[Value, Value] | None = None,
    short: Sequence[Expr] = (),
) -> int:
    """An innermost loop, or the steps `share` of it, with any `_short_axes` within. Returns how many steps it has."""
    b, (along, write) = scope.b, loop
    whole_steps, rest = divmod(along.extent, width)
    scope.hoist([write.value], [along, *short])

    def emit_step(start: Value, active: int) -> None:
        first, lanes = loop_index(along.extent - active + 1), Lanes.natural(active) if active > 1 else None
        position = {along: first + lanes.index if lanes else first}
        inner = scope.scope({first: start}, lanes)
        offset, value = substitute(write.offset, position), substitute(write.value, position)
        if short:
            places = itertools.product(*(map(const, range(index.extent)) for index in short))
            values = [substitute(value, dict(zip(short, at, strict=True))) for at in places]
            store_interleaved(inner, write.buffer, offset, values)
        else:
            store(inner, write.buffer, offset, value)

    # A last step that overlaps the one before it needs no code of its own, but must not read what it writes.
    may_overlap, is_whole = all(load.attr is not write.buffer for load in loads(write.value)), same(rest, 0)

    def emit_any_step(step: Value) -> None:
        start = b.binary("mul nuw nsw", step, width)
        if is_symbolic(rest) and same(whole_steps, 0):  # such as the first few of a count
            b.for_each(start, b.number(along.extent), lambda at: emit_step(at, 1))
        elif is_whole or same(whole_steps, 0):
            emit_step(start, width if is_whole else rest)
        elif may_overlap and at_most(width, along.extent):
            emit_step(b.intrinsic("umin", start, along.extent - width), width)
        elif is_symbolic(along.extent):
            fits = b.compare("sle", b.number(0) if may_overlap else start, along.extent - width)
            b.when(
                fits,
                lambda: emit_step(b.intrinsic("umin", start, along.extent - width), width),
                lambda: b.for_each(start, b.number(along.extent), lambda at: emit_step(at, 1)),
            )
        else:
            b.when(b.compare("ult", step, whole_steps), lambda: emit_step(start, width), lambda: emit_step(start, rest))

    steps = -(-along.extent // width)
    b.for_each(share[0] if share else 0, share[1] if share else steps, emit_any_step)
    return steps


def _short_axes(kernel: Map, isa: Isa) -> Sequence[Expr]:
    """The last, if they are so short that they are better unrolled, with the vectors along the one before."""
    count = 2 if same(kernel.output.shape[-2:], (2, 2)) else 1
    if len(kernel.indices) <= count or isa.lanes == 1 or kernel.output.buffer in kernel.loaded:
        return ()
    (along, *short), shape = kernel.indices[-count - 1 :], kernel.output.shape[-count - 1 :]
    if is_symbolic(*shape[1:]) or math.prod(shape[1:]) not in SHUFFLED_STRIDES or typical(shape[0]) < 2 * isa.lanes:
        return ()
    is_dense = same(kernel.output.strides[-count - 1 :], dense_strides(shape))
    if not is_dense or len(walk(kernel.value)) * math.prod(shape[1:]) > _MOST_UNROLLED_NODES:
        return ()
    for load in loads(kernel.value):
        stride, is_guarded = stride_along(load.args[0], along), len(load.args) > 1
        is_regular = any(same(stride, each) for each in (0, 1, *SHUFFLED_STRIDES))
        is_gathered_anyway = loads(load.args[0]) and not steps_by_one(load.args[0], short[-1])
        if not (is_regular or is_gathered_anyway) or (is_guarded and along in load.args[1].variables):
            return ()
    return short


def _vector_width(kernel: Map, isa: Isa, short: Sequence[Expr]) -> int:
    """How many elements a step of the innermost loop takes: 1 if its reductions make better use of the lanes."""
    if not kernel.indices or isa.lanes == 1:
        return 1
    along, dtype = kernel.indices[-1], picked_type(kernel.value)
    if short:
        return isa.lanes * (2 if dtype or kernel.output.buffer.element_bytes < 4 else 1)
    nodes = [node for node in walk(kernel.value) if along in node.variables and node.args]
    reductions = [node for node in nodes if node.op is Op.REDUCE]
    if any(
        _gathers(node, along, isa) and contiguous_index(node.args[0], node.attr[1]) is not None for node in reductions
    ):
        return 1
    registers = 1 if _gathers(kernel.value, along, isa) or len(nodes) > 60 else 4 if len(nodes) < 6 else 2
    if dtype is kernel.output.dtype and picks(kernel.value) and not _gathers(kernel.value, along, isa):
        registers = 8 // kernel.output.buffer.element_bytes
    elif is_short_arithmetic(kernel.value):
        registers = 4
    candidates = [isa.lanes * count for count in (8, 4, 2, 1) if count <= registers]
    if is_symbolic(along.extent):  # a row that is shorter than a step goes element by element
        is_safe = typical(along.extent) >= _LONG_ROW
        return next((width for width in candidates if is_safe or at_most(width, along.extent)), isa.lanes)
    # The widest that redoes little of the row in its last step.
    return next((width for width in candidates if -along.extent % width * 8 <= along.extent), isa.lanes)


def _gathers(value: Expr, along: Expr, isa: Isa) -> bool:
    scattered = (load for load in loads(value) if is_scattered(load.args[0], along))
    return not all(is_table_lookup(load, isa) for load in scattered)
