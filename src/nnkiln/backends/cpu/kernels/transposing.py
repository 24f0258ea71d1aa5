"""A Map that reads across its rows: square tiles are loaded along the input's rows, and turned in registers."""

import math
from collections.abc import Sequence

from nnkiln.codegen.llvm.builder import Builder, Value, element_of
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.function import KernelCode, KernelFunction
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.codegen.llvm.lanes import Lanes
from nnkiln.codegen.llvm.stores import store
from nnkiln.compiler.ir import Buffer, Expr, Map, Op, load, loop_index, minimum, unravel
from nnkiln.compiler.ir.rewrite import is_scattered, loads, substitute, walk
from nnkiln.compiler.passes.loops import merge_loops
from nnkiln.graph.sizes import interval, is_one, same, typical

_TILE_BYTES = 16  # of a row: every instruction set interleaves this many in one step
_MOST_NODES = 16  # each row of a tile repeats them


def generate_transposing(kernel: Map, isa: Isa) -> KernelCode | None:
    """None unless just one load is scattered, and an outer axis steps through its neighbours."""
    nodes = [node for node in walk(kernel.value) if node.args]
    is_light = len(nodes) <= _MOST_NODES and all(node.op is not Op.REDUCE for node in nodes)
    if isa.lanes == 1 or not is_light or not kernel.loaded or kernel.output.buffer in kernel.loaded:
        return None
    kernel = merge_loops(kernel)
    if len(kernel.indices) < 2 or not is_one(kernel.output.strides[-1]):
        return None
    along = kernel.indices[-1]
    scattered = [node for node in loads(kernel.value) if is_scattered(node.args[0], along)]
    if len(scattered) != 1 or len((read := scattered[0]).args) > 1:
        return None
    strides = read.args[0].linear()[0]
    across = next((index for index in kernel.indices if same(strides.get(index), 1)), None)
    if across is None or not strides.keys() <= set(kernel.indices):
        return None
    shortest = max(min(interval(along.extent)[0], interval(across.extent)[0]), 1)
    side = min(_TILE_BYTES // read.attr.element_bytes, 1 << shortest.bit_length() - 1)
    return _generate(kernel, isa, read, across, side) if side >= 4 else None


def _generate(kernel: Map, isa: Isa, read: Expr, across: Expr, side: int) -> KernelCode:
    function, (*outer, along), lanes = KernelFunction(isa), kernel.indices, Lanes.natural(side)
    b, source = function.b, read.attr
    counts = [-(-index.extent // side) if index is across else index.extent for index in outer]
    item, tile = loop_index(math.prod(counts)), loop_index(-(-along.extent // side))
    # The last tile of each axis overlaps the one before.
    corner = dict(zip(outer, unravel(item, counts), strict=True))
    corner |= {
        across: minimum(corner[across] * side, across.extent - side),
        along: minimum(tile * side, along.extent - side),
    }
    # Loads from this buffer are never emitted: they only give each turned row a node of its own.
    registers = Buffer(source.dtype, side * side, promised_bounds=read.bounds)

    def emit_tile(scope: Evaluator) -> None:
        start, stride = substitute(read.args[0], corner), read.args[0].linear()[0].get(along, 0)
        element = element_of(source.dtype.numpy)
        columns = [b.load(scope.address(source, start, k * stride), element, side) for k in range(side)]
        inner = scope.scope(lanes=lanes)
        for k, row in enumerate(_turned(b, columns)):
            stand_in = load(registers, lanes.index + k * side)
            inner.known[stand_in] = inner.widen(row, source.dtype)
            at = corner | {across: corner[across] + k, along: corner[along] + lanes.index}
            value = substitute(kernel.value, {**at, read: stand_in})
            store(inner, kernel.output.buffer, substitute(kernel.offset, at), value)

    def emit_item(counter: Value) -> None:
        scope = Evaluator(function).scope({item: counter})
        scope.hoist([corner[index] for index in outer], [])
        b.for_each(0, tile.extent, lambda at: emit_tile(scope.scope({tile: at})))

    b.for_each(function.begin, function.end, emit_item)
    return function.finish(
        f"map_{kernel.output.dtype}_{side}x{side}", item.extent, 3 * typical(kernel.output.size) / side
    )


def _turned(b: Builder, rows: Sequence[Value]) -> Sequence[Value]:
    """Each round interleaves the first half of the rows with the second."""
    side = len(rows)
    halves = [[lane // 2 + start + lane % 2 * side for lane in range(side)] for start in (0, side // 2)]
    for _ in range(side.bit_length() - 1):
        rows = [b.shuffle(rows[k], picks, rows[k + side // 2]) for k in range(side // 2) for picks in halves]
    return rows
