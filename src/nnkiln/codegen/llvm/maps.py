"""A Map: loops over the outer axes, and vectors along the innermost."""

import math

from nnkiln.codegen.llvm.builder import Value
from nnkiln.codegen.llvm.evaluator import Evaluator, contiguous_index
from nnkiln.codegen.llvm.function import KernelCode, KernelFunction
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.codegen.llvm.lanes import Lanes
from nnkiln.codegen.llvm.stores import store
from nnkiln.codegen.llvm.tables import is_table_lookup
from nnkiln.compiler.ir import Expr, Map, Op, loop_index, unravel
from nnkiln.compiler.ir.rewrite import is_scattered, loads, substitute, walk
from nnkiln.compiler.ir.statements import Write
from nnkiln.compiler.passes.loops import merge_loops
from nnkiln.compiler.schedule.traffic import operations
from nnkiln.graph.sizes import at_most, is_symbolic, same, typical

_ENOUGH_ITEMS = 32  # to share among threads
_LONG_ROW = 1024


def generate_map(kernel: Map, isa: Isa, fewest_items: int = _ENOUGH_ITEMS) -> KernelCode:
    kernel = merge_loops(kernel)
    function = KernelFunction(isa)
    scope, width = Evaluator(function), _vector_width(kernel, isa)
    outer = kernel.indices[:-1] if width > 1 else kernel.indices
    if width > 1 and not outer:
        items = emit_row(scope, _last_loop(kernel), width, (function.begin, function.end))
    else:
        counts = (typical(math.prod(kernel.output.shape[:n])) for n in range(len(outer)))
        shared = next((n for n, count in enumerate(counts) if count >= typical(fewest_items)), len(outer))
        items = math.prod(kernel.output.shape[:shared])
        item = loop_index(items)

        def emit_item(counter: Value) -> None:
            position = scope.scope({item: counter})
            coordinates = map(position.index, unravel(item, kernel.output.shape[:shared]))
            _emit_nest(scope.scope(dict(zip(outer, coordinates, strict=False))), kernel, shared, width)

        scope.hoist([kernel.value], kernel.indices)
        function.b.for_each(function.begin, function.end, emit_item)
    return function.finish(f"map_{kernel.output.dtype}_x{width}", items, typical(operations(kernel)) / width / 2)


def _emit_nest(scope: Evaluator, kernel: Map, axis: int, width: int) -> None:
    remaining = kernel.indices[axis:]
    if not remaining:
        store(scope, kernel.output.buffer, kernel.offset, kernel.value)
    elif len(remaining) == 1 and width > 1:
        emit_row(scope, _last_loop(kernel), width)
    else:
        scope.hoist([kernel.value], remaining)
        scope.b.for_each(
            0, remaining[0].extent, lambda at: _emit_nest(scope.scope({remaining[0]: at}), kernel, axis + 1, width)
        )


def _last_loop(kernel: Map) -> tuple[Expr, Write]:
    return kernel.indices[-1], Write(kernel.output.buffer, kernel.offset, kernel.value)


def emit_row(scope: Evaluator, loop: tuple[Expr, Write], width: int, share: tuple[Value, Value] | None = None) -> int:
    """An innermost loop, or the steps `share` of it. Returns how many steps it has."""
    b, (along, write) = scope.b, loop
    whole_steps, rest = divmod(along.extent, width)
    scope.hoist([write.value], [along])

    def emit_step(start: Value, active: int) -> None:
        first, lanes = loop_index(along.extent - active + 1), Lanes.natural(active) if active > 1 else None
        position = {along: first + lanes.index if lanes else first}
        inner = scope.scope({first: start}, lanes)
        store(inner, write.buffer, substitute(write.offset, position), substitute(write.value, position))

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


def _vector_width(kernel: Map, isa: Isa) -> int:
    """How many elements a step of the innermost loop takes: 1 if its reductions make better use of the lanes."""
    if not kernel.indices or isa.lanes == 1:
        return 1
    along = kernel.indices[-1]
    nodes = [node for node in walk(kernel.value) if along in node.variables and node.args]
    reductions = [node for node in nodes if node.op is Op.REDUCE]
    if any(
        _gathers(node, along, isa) and contiguous_index(node.args[0], node.attr[1]) is not None for node in reductions
    ):
        return 1
    registers = 1 if _gathers(kernel.value, along, isa) or len(nodes) > 60 else 4 if len(nodes) < 6 else 2
    candidates = [isa.lanes * count for count in (4, 2, 1) if count <= registers]
    if is_symbolic(along.extent):  # a row that is shorter than a step goes element by element
        is_safe = typical(along.extent) >= _LONG_ROW
        return next((width for width in candidates if is_safe or at_most(width, along.extent)), isa.lanes)
    # The widest that redoes little of the row in its last step.
    return next((width for width in candidates if -along.extent % width * 8 <= along.extent), isa.lanes)


def _gathers(value: Expr, along: Expr, isa: Isa) -> bool:
    scattered = (load for load in loads(value) if is_scattered(load.args[0], along))
    return not all(is_table_lookup(load, isa) for load in scattered)
