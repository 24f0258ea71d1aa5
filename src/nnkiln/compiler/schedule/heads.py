"""Runs quantised attention, and what else is like it, head by head, so that only one head's scores exist at a time.

The pattern is a batched product, Maps that work within each of its matrices (scale, mask, softmax), and a second
batched product. The tensors in between shrink to one matrix each, in the thread's scratch.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from nnkiln.compiler.ir import (
    Buffer,
    Contraction,
    Expr,
    If,
    Kernel,
    Map,
    Op,
    Program,
    Role,
    Step,
    View,
    While,
    load,
    loop_index,
)
from nnkiln.compiler.ir.kernels import is_plain_map, transform_blocks
from nnkiln.compiler.ir.rewrite import loads, rewrite
from nnkiln.compiler.passes.usage import Usage
from nnkiln.compiler.schedule.chains import ROW_ALIGNMENT, Chain, Span, is_balanced
from nnkiln.graph.sizes import exact_quotient, interval, same, typical

_CACHED_BYTES = 128 << 10  # smaller scores gain nothing
_FARTHEST_STEP = 16  # from the first product to the second


def fuse_heads(program: Program, threads: int) -> Program:
    """For a program whose storage is chosen."""
    usage = Usage(program)

    def fuse_block(block: list[Step]) -> list[Step]:
        replacements: dict[Step, list[Step]] = {}
        for position, step in enumerate(block):
            if isinstance(step, Contraction) and step not in replacements and _pays(step, threads):
                stages = _stages(step, block[position + 1 : position + _FARTHEST_STEP], usage)
                if stages and not any(stage in replacements for stage in stages):
                    for stage in stages:
                        replacements[stage] = [_joined(stages)] if stage is stages[-1] else []
        return [new for step in block for new in replacements.get(step, [step])]

    return replace(program, steps=transform_blocks(program.steps, fuse_block))


def _pays(scores: Contraction, threads: int) -> bool:
    heads = interval(scores.weights.shape[0])[0]
    return heads > 1 and is_balanced(heads, threads) and typical(scores.output.buffer.nbytes) > _CACHED_BYTES


def _stages(first: Contraction, following: Sequence[Step], usage: Usage) -> list[Map] | None:
    """The kernels from `first` to the second product, if they can all run when that one does."""
    heads = first.weights.shape[0]
    stages: list[Map] = [first]
    for step in following:
        inner = {stage.output.buffer for stage in stages}
        if isinstance(step, If | While) or any(
            written in stage.reads() for stage in stages for written in step.writes()
        ):
            return None
        if inner.isdisjoint(step.reads()):
            continue
        if is_plain_map(step) and _stays_within_heads(step, inner, heads):
            stages.append(step)
            continue
        if not isinstance(step, Contraction) or not same(step.weights.shape[0], heads) or not step.input.is_whole:
            return None
        if not inner.isdisjoint([step.weights.buffer, *step.loaded]):
            return None
        return [*stages, step] if all(_is_internal(stage, [*stages, step], usage) for stage in stages) else None
    return None


def _is_internal(stage: Map, stages: Sequence[Kernel], usage: Usage) -> bool:
    buffer = stage.output.buffer
    is_own = usage.is_private(buffer) and usage.writers[buffer] == [stage] and stage.output.is_whole
    return is_own and all(reader in stages for reader in usage.readers[buffer])


def _stays_within_heads(kernel: Map, inner: set[Buffer], heads: int) -> bool:
    counts = accumulate(kernel.output.shape[:-1], operator.mul)
    if not any(same(count, heads) for count in counts) or same(kernel.output.size, heads):
        return False
    head = kernel.offset // (kernel.output.size // heads)
    reads = (read for read in loads(kernel.value) if read.attr in inner)
    return all(len(read.args) == 1 and read.args[0] // (read.attr.size // heads) is head for read in reads)


def _joined(stages: Sequence[Map]) -> Map:
    heads, used_bytes = stages[0].output.shape[0], 0
    matrices: dict[Buffer, View] = {}
    for buffer in (stage.output.buffer for stage in stages[:-1]):
        start, size = used_bytes // buffer.element_bytes, buffer.size // heads
        matrices[buffer] = View(replace(buffer, role=Role.SCRATCH, size=start + size), (size,), (1,), start)
        used_bytes += -(-(size * buffer.element_bytes + buffer.slack_bytes) // ROW_ALIGNMENT) * ROW_ALIGNMENT

    def moved_view(view: View) -> View:
        if (matrix := matrices.get(view.buffer)) is None:
            return view
        strides = tuple(stride if exact_quotient(stride, matrix.size) is None else 0 for stride in view.strides)
        return View(matrix.buffer, view.shape, strides, matrix.offset)

    def moved_load(node: Expr) -> Expr | None:
        matrix = matrices.get(node.attr) if node.op is Op.LOAD else None
        return None if matrix is None else load(matrix.buffer, node.args[0] % matrix.size + matrix.offset)

    def moved(stage: Map) -> Map:
        stage = replace(stage, output=moved_view(stage.output), value=rewrite(stage.value, moved_load))
        return replace(stage, input=moved_view(stage.input)) if isinstance(stage, Contraction) else stage

    head = loop_index(heads)
    spans = (Span(heads, head),) * len(stages)
    chain = Chain(name="heads", stages=tuple(map(moved, stages)), piece=head, spans=spans, scratch_bytes=used_bytes)
    return chain.kernel()
