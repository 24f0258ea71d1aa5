"""Fusion: a tensor with one writer and one reader never reaches memory if the two can be one kernel.

An element-wise writer is inlined into its reader, and so is a statistic of each row: a layer norm becomes one kernel.
Any other writer takes an element-wise reader as its epilogue, which is how activations, residual adds and the copies
of a concatenation disappear into a convolution.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from nnkiln.compiler.ir import Buffer, Expr, Filter, Map, Op, Program, Role, Step, as_stored, unravel
from nnkiln.compiler.ir.kernels import (
    copied_buffer,
    is_plain_map,
    kernels_in,
    origins_of,
    transform_blocks,
    transform_kernels,
)
from nnkiln.compiler.ir.rewrite import loads, steps_by_one, substitute, walk
from nnkiln.compiler.ir.views import View
from nnkiln.compiler.passes.layout import follow_input_layouts
from nnkiln.compiler.passes.usage import Usage
from nnkiln.graph import DType
from nnkiln.graph.deadlines import check_time
from nnkiln.graph.sizes import is_long, typical
from nnkiln.ops.numerics.rescale import Rounding

# Past this size an expression spills registers, and its copies in an unrolled tile take long to compile.
_MAX_NODES = 160
_MAX_ROW_NODES = 400  # of a kernel with reductions, which is never unrolled
# Code generators recurse over an expression, with up to four of Python's thousand frames for each level.
_MAX_DEPTH, _RESCALE_DEPTH, _EMULATED_DEPTH = 160, 12, 32
_MAX_BUFFERS = 48  # a small GPU takes 1,024 bytes of arguments
_CHEAP_REPEATS = 3  # one operation done this often costs less than a store and its loads
_LONG_CHAIN, _MANY_ROWS = 40, 16  # of operations for each row: in a kernel of their own, they take many rows at once
_LARGEST_FLOAT = DType.FLOAT32.finite_limits[1]


def fuse(program: Program) -> Program:
    program = follow_input_layouts(program)
    usage = Usage(program)
    steps = transform_blocks(program.steps, lambda block: _fuse(block, usage, _joined, _MAX_NODES))
    return _write_outputs_in_place(replace(program, steps=steps))


def fuse_reductions(program: Program) -> Program:
    """For a device on which a launch costs more than a row's terms computed again: a softmax becomes one kernel."""

    def join(writer: Map, reader: Map) -> Map | None:
        is_wanted = is_plain_map(writer) and is_plain_map(reader) and _reductions(writer.value)
        return _inline(writer, reader, may_repeat=True) if is_wanted else None

    usage = Usage(program)
    return replace(program, steps=transform_blocks(program.steps, lambda b: _fuse(b, usage, join, _MAX_ROW_NODES)))


def _joined(writer: Map, reader: Map) -> Map | None:
    return _inline(writer, reader) or _append_epilogue(writer, reader)


def _fuse(block: list[Step], usage: Usage, join: Callable[[Map, Map], Map | None], most_nodes: int) -> list[Step]:
    placed: dict[int, Step] = {}
    last_write: dict[Buffer, int] = {}

    def movable_writer(buffer: Buffer, reader: Map) -> Map | None:
        """The kernel that fills `buffer` for `reader` alone, if it can just as well run when `reader` does."""
        if not usage.is_private(buffer) or len(usage.readers[buffer]) != 1 or len(usage.writers[buffer]) != 1:
            return None
        writer = placed.get(last_write.get(buffer, -1))
        if not isinstance(writer, Map) or not writer.output.is_whole:
            return None
        if isinstance(reader, Filter) and buffer in reader.factors:
            return None
        changed = (last_write.get(read, -1) >= last_write[buffer] for read in writer.reads())
        return None if any(changed) or reader.output.buffer in writer.reads() else writer

    def absorb_one(reader: Map) -> Map | None:
        # The latest writer comes first: the others then need not move.
        for buffer in sorted(reader.reads(), key=lambda buffer: -last_write.get(buffer, -1)):
            writer = movable_writer(buffer, reader)
            if writer is None or len(_nodes(writer)) + len(_nodes(reader)) > most_nodes:
                continue
            if not (fused := join(writer, reader)):
                continue
            fused = replace(fused, origins=origins_of((writer, reader)))
            if len(fused.reads()) <= _MAX_BUFFERS and _depth(fused.value) <= _MAX_DEPTH:
                del placed[last_write[buffer]]
                usage.merge((writer, reader), fused)
                return fused
        return None

    for position, step in enumerate(block):
        check_time()
        while isinstance(step, Map) and (fused := absorb_one(step)):
            step = fused
        placed[position] = step
        for kernel in kernels_in([step]):
            last_write.update(dict.fromkeys(kernel.writes(), position))
    return list(placed.values())


def _nodes(kernel: Map) -> list[Expr]:
    return [node for node in walk(kernel.value) if node.args and not _stops_at_largest_float(node)]


def _depth(value: Expr) -> int:
    """With its rescales spelled out."""
    depths: dict[Expr, int] = {}
    for node in walk(value):
        own = 1
        if node.op is Op.RESCALE:
            own = _EMULATED_DEPTH if node.attr.rounding is Rounding.FLOAT64 else _RESCALE_DEPTH
        depths[node] = own + max(map(depths.__getitem__, node.args), default=0)
    return depths[value]


def _stops_at_largest_float(node: Expr) -> bool:
    """Every float sum and product ends so, and counts as one operation with it."""
    return node.op in (Op.MIN, Op.MAX) and node.args[1].op is Op.CONST and abs(node.args[1].attr) == _LARGEST_FLOAT


def _irregular_loads(value: Expr) -> int:
    """How many loads divide a loop index, which tends to turn a vector load into a gather."""
    offsets = (load.args[0] for load in loads(value))
    return sum(any(term.op in (Op.FLOOR_DIV, Op.MOD) for term in offset.linear()[0]) for offset in offsets)


def _inline(writer: Map, reader: Map, may_repeat: bool = False) -> Map | None:
    reads = [load for load in loads(reader.value) if load.attr is writer.output.buffer]
    if isinstance(writer, Filter) or (isinstance(reader, Filter) and _reductions(writer.value)):
        return None
    if any(len(load.args) > 1 or loads(load.args[0]) for load in reads):
        return None  # a guarded or data-dependent offset would spoil the writer's own loads
    per_element = [node for node in _nodes(writer) if _evaluations(node, writer) == _elements(writer)]
    work = sum(node.op not in (Op.LOAD, Op.LINEAR) for node in per_element)
    is_copy = writer.value.op in (Op.LOAD, Op.CONST)
    repeats = sum(_evaluations(load, reader) for load in reads) / _elements(writer)
    if not is_copy and repeats > (_CHEAP_REPEATS if work <= 1 or may_repeat else 1):
        return None
    if not may_repeat and work > _LONG_CHAIN and _elements(reader) > _elements(writer) >= _MANY_ROWS:
        return None
    stored = as_stored(writer.value, writer.output.dtype)
    replacements = {
        load: substitute(stored, dict(zip(writer.indices, unravel(load.args[0], writer.output.shape), strict=True)))
        for load in reads
    }
    if any(_irregular_loads(value) > _irregular_loads(stored) for value in replacements.values()):
        return None
    fused = replace(reader, value=substitute(reader.value, replacements))
    # A reduction moves only as a statistic of each of the reader's rows, and is computed no more often than before.
    moved, rows = _reductions(*replacements.values()), [index for index in reader.indices if is_long(index.extent)][:-1]
    if any(not node.variables <= set(rows) or not _runs_along_memory(node) for node in moved):
        return None
    before = sum(_evaluations(node, writer) for node in _reductions(stored))
    return fused if sum(_evaluations(node, fused) for node in moved) <= before else None


def _runs_along_memory(reduction: Expr) -> bool:
    """If not, it fills vectors only by computing several results at once, which takes a kernel of its own."""
    indices = reduction.attr[1]
    reads = [load for load in loads(reduction) if load.variables.intersection(indices)]
    return all(any(steps_by_one(load.args[0], index) for index in indices) for load in reads)


def _reductions(*values: Expr) -> list[Expr]:
    return [node for node in walk(*values) if node.op is Op.REDUCE]


def _evaluations(node: Expr, kernel: Map) -> int:
    """How often `kernel` evaluates `node`, given that it is hoisted out of the loops that it does not depend on."""
    depth = max((axis + 1 for axis, index in enumerate(kernel.indices) if index in node.variables), default=0)
    enclosing = set(kernel.indices[:depth])
    if not node.variables <= enclosing:
        reductions = (reduction.attr[1] for reduction in _reductions(kernel.value))
        enclosing.update(*(indices for indices in reductions if node.variables.intersection(indices)))
    return _iterations(enclosing)


def _elements(kernel: Map) -> int:
    return _iterations(kernel.indices)


def _iterations(indices: Iterable[Expr]) -> int:
    return typical(math.prod(index.extent for index in indices))


def _append_epilogue(writer: Map, reader: Map) -> Map | None:
    reads = [load for load in loads(reader.value) if load.attr is writer.output.buffer]
    if isinstance(reader, Filter) or _reductions(reader.value) or len(reads) != 1 or len(reads[0].args) > 1:
        return None
    offset = reads[0].args[0]
    strides = [offset.linear()[0].get(index, 0) for index in reader.indices]
    read_view = View(writer.output.buffer, reader.output.shape, tuple(strides))
    order = sorted(range(len(strides)), key=lambda axis: -typical(strides[axis]))
    if read_view.offset_of(reader.indices) is not offset or not read_view.transposed(order).is_whole:
        return None  # it does not read each element once
    reordered = reader.output.transposed(order)
    output = reordered.reshaped(writer.output.shape)
    if output is None or (output.shape and not output.has_adjacent_channels):
        return None
    indices = dict(zip((reader.indices[axis] for axis in order), unravel(writer.offset, reordered.shape), strict=True))
    value = substitute(reader.value, {**indices, reads[0]: as_stored(writer.value, writer.output.dtype)})
    if _irregular_loads(value) > _irregular_loads(writer.value) + _irregular_loads(reader.value):
        return None
    return replace(writer, output=output, value=value)


def _write_outputs_in_place(program: Program) -> Program:
    """Where an output is a plain copy of a temporary, the temporary's writers fill the output instead."""
    usage = Usage(program)
    renamed: dict[Buffer, Buffer] = {}
    copies = set()
    for step in program.steps:
        if isinstance(step, Map) and step.output.buffer.role is Role.OUTPUT:
            source = copied_buffer(step)
            if source and usage.is_private(source) and source not in renamed:
                renamed[source] = step.output.buffer
                copies.add(step)
    if not renamed:
        return program
    return transform_kernels(program, lambda kernel: [] if kernel in copies else [kernel.with_buffers(renamed)])
