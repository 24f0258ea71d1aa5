"""Chains kernels to run a row at a time, where memory is scarce: of each tensor between them only a few lines exist.

No row is computed twice. Branches and shortcuts may lie within a chain, and it may end in a sum over the whole image.
Its order is worked out here, row by row: a stage runs when a later one lacks what it writes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Buffer, Expr, Filter, Map, Op, Step, View, Window, const, loop_index
from nnkiln.compiler.ir.functions import reduction
from nnkiln.compiler.ir.kernels import is_plain_map
from nnkiln.compiler.ir.rewrite import loads, substitute, walk
from nnkiln.compiler.schedule.chains import Chain
from nnkiln.graph import Array, DType
from nnkiln.graph.frozen import frozen

WORD_BYTES = 4  # lines move by whole words
_MOST_ROWS = 2048  # each is a record in flash


@frozen(eq=False, kw_only=True)
class Supply(Map):
    """The caller's function, which hands over an input's rows in order."""


@frozen(eq=False)
class Stage:
    kernel: Map
    needs: Mapping[Buffer, Array]  # for each row: the first byte that it reads, and the one after its last
    finish: Map | None = None  # if the rows add up to totals: what turns those into the result

    @property
    def rows(self) -> int:
        return self.kernel.output.shape[row_axis(self.kernel)]

    @property
    def output(self) -> Buffer:
        return self.kernel.output.buffer


@frozen(eq=False, kw_only=True)
class Lines(Chain):
    """A chain whose pieces are single rows of single stages. Its scratch holds the lines, and moves them as it must."""

    order: Array  # the stage of each piece
    # For each buffer in the scratch, from the lowest: the bytes [first, end) of it that exist during each piece.
    held: Mapping[Buffer, tuple[Array, Array]]
    source: Buffer | None  # moves into the scratch at the start, and frees its room as it is read
    result: Buffer | None  # grows in the scratch, and moves out at the end


def row_axis(kernel: Map) -> int:
    return 1 if isinstance(kernel, Filter) else next((a for a, size in enumerate(kernel.output.shape) if size > 1), 0)


def as_stage(step: Step) -> Stage | None:
    if not isinstance(step, Map) or step.schedule or not step.output.is_whole or not step.output.size:
        return None
    if step.output.buffer in step.reads() or any(b.element_bytes > WORD_BYTES for b in _variables(step)):
        return None
    if is_plain_map(step) and (totals := _as_totals(step)):
        return totals
    if isinstance(step, Filter) and step.output.shape[1] == 1:
        step = _upright(step)
    if not step.indices or not 1 < step.output.shape[row_axis(step)] <= _MOST_ROWS:
        return None
    if isinstance(step, Filter) and (step.output.shape[0] > 1 or not step.weights.is_constant):
        return None
    return Stage(step, _needs(step))


def _upright(kernel: Filter) -> Filter:
    """A sequence that lies along x, as rows of one pixel."""
    swap, rank, window = (0, 2, 1, 3), len(kernel.weights.shape), kernel.window
    return replace(
        kernel,
        input=kernel.input.transposed(swap),
        output=kernel.output.transposed(swap),
        indices=tuple(kernel.indices[axis] for axis in swap),
        weights=kernel.weights.transposed((*range(rank - 3), rank - 2, rank - 3, rank - 1)),
        window=Window(window.stride[::-1], window.dilation[::-1], window.padding[::-1]),
    )


def _variables(kernel: Map) -> list[Buffer]:
    return [buffer for buffer in (*kernel.reads(), *kernel.writes()) if buffer.source is None]


def _needs(kernel: Map) -> dict[Buffer, Array]:
    row = kernel.indices[row_axis(kernel)]
    found: dict[Buffer, list[Array]] = {}
    for node in loads(kernel.value):
        if node.attr.source is None:
            bounds = [substitute(node.args[0], {row: const(y)}).bounds for y in range(row.extent)]
            found.setdefault(node.attr, []).append(np.array(bounds, np.int64))
    if isinstance(kernel, Filter) and kernel.input.buffer.source is None:
        source, top = kernel.input, np.arange(row.extent) * kernel.window.stride[0] - kernel.window.padding[0]
        ends = np.clip([top, top + kernel.span[0] - 1], 0, source.shape[1] - 1).T * source.strides[1]
        across = np.multiply(np.subtract(source.shape[2:], 1), source.strides[2:])
        reach = [np.minimum(across, 0).sum(), np.maximum(across, 0).sum()]
        found.setdefault(source.buffer, []).append(np.sort(ends) + reach + source.offset)
    needs = {}
    for buffer, ranges in found.items():
        first, last = np.min(ranges, axis=0)[:, 0], np.max(ranges, axis=0)[:, 1]
        from_then_on = np.minimum.accumulate(first[::-1])[::-1]
        needs[buffer] = np.clip([from_then_on, last + 1], 0, buffer.size).T * buffer.element_bytes
    return needs


def _as_totals(kernel: Map) -> Stage | None:
    """Of a kernel that reduces over all the rows of an image, as a global pool does."""
    found = [node for node in walk(kernel.value) if node.op is Op.REDUCE]
    if len(found) != 1 or found[0].attr[0] not in (Op.ADD, Op.MAX) or found[0].type.bits != 32:
        return None
    (node,), reads = found, [read for read in loads(found[0]) if read.attr.source is None]
    (combine, indices), body = node.attr, node.args[0]
    if len(reads) != 1:
        return None
    strides = reads[0].args[0].linear()[0]
    row = max(indices, key=lambda index: strides.get(index, 0))
    if strides.get(row, 0) * row.extent != reads[0].attr.size or row.extent > _MOST_ROWS:
        return None
    bounds = (min(node.bounds[0], body.bounds[0], 0), max(node.bounds[1], 0)) if node.type.is_integer else None
    buffer = Buffer(DType.of(node.type.numpy), kernel.output.size, name="totals", promised_bounds=bounds)
    totals = View.dense(buffer, kernel.output.shape)
    finish = replace(kernel, value=substitute(kernel.value, {node: totals[kernel.indices]}))
    if any(read.source is None and read is not buffer for read in finish.reads()):
        return None
    others = tuple(index for index in indices if index is not row)
    part = reduction(combine, others, body)
    so_far = ir.select(row.equals(0), ir.identity_of(combine, node.type), totals[kernel.indices])
    adding = Map(
        output=totals.broadcast_to((row.extent, *totals.shape)),
        indices=(row, *kernel.indices),
        value=so_far + part if combine is Op.ADD else ir.maximum(so_far, part),
        origins=kernel.origins,
    )
    return Stage(adding, {reads[0].attr: _needs(adding)[reads[0].attr]}, finish)


def supply_of(view: View) -> Supply:
    return Supply(output=view, indices=tuple(map(loop_index, view.shape)), value=const(0, view.type))


def row_variable(rows: int) -> Expr:
    """The number that a stage is called with."""
    return ir.load(Buffer(DType.INT32, 1, name="number", promised_bounds=(0, rows - 1)), const(0))


class Timeline:
    """The order in which some stages do their rows. It holds for any chain of the last few of them."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        self.order = np.array(self._by_demand())
        self._started: dict[int, Array] = {}

    def _by_demand(self) -> list[int]:
        stages, order, done = self.stages, list[int](), [0] * len(self.stages)
        writers = {stage.output: number for number, stage in enumerate(stages)}
        wanted = [
            [
                (writers[buffer], (-(-ranges[:, 1] * stages[writers[buffer]].rows // buffer.nbytes)).tolist())
                for buffer, ranges in stage.needs.items()
                if buffer in writers
            ]
            for stage in stages
        ]

        def run(number: int, rows: int) -> None:
            while done[number] < rows:
                for writer, counts in wanted[number]:
                    run(writer, counts[done[number]])
                order.append(number)
                done[number] += 1

        read = {buffer for stage in stages for buffer in stage.needs}
        last = [number for number, stage in enumerate(stages) if stage.output not in read]
        for _, number, rows in sorted((y / stages[n].rows, n, y + 1) for n in last for y in range(stages[n].rows)):
            run(number, rows)
        for number in reversed(range(len(stages))):  # rows that a stride leaves out
            run(number, stages[number].rows)
        return order

    def _done_before(self, number: int) -> Array:
        if number not in self._started:
            self._started[number] = np.cumsum(self.order == number) - (self.order == number)
        return self._started[number]

    def held(self, buffer: Buffer, first: int, *, is_result: bool = False) -> tuple[Array, Array]:
        """The bytes of `buffer` that exist during each piece, in a chain that starts with the stage `first`."""
        start = np.full(self.order.shape, 0 if is_result else buffer.nbytes)
        end = np.full(self.order.shape, buffer.nbytes)
        for number, stage in enumerate(self.stages[first:], first):
            if stage.output is buffer:
                before, row_bytes = self._done_before(number), buffer.nbytes // stage.rows
                start, end = np.minimum(start, before * row_bytes), (before + (self.order == number)) * row_bytes
            elif buffer in stage.needs:
                start = np.minimum(
                    start, np.append(stage.needs[buffer][:, 0], buffer.nbytes)[self._done_before(number)]
                )
        return start // WORD_BYTES * WORD_BYTES, -(-end // WORD_BYTES) * WORD_BYTES
