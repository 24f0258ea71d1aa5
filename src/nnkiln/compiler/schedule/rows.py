"""Chains filters to run row by row, so that the large tensors between them never leave the cache.

Expand, depthwise and project are the usual chain. Each tensor in between shrinks to a ring, in the thread's scratch,
of just the rows that one row of its reader needs. The kernels stay as they are, but for addressing the ring. Each
thread takes neighbouring bands of output rows, and recomputes the few rows that the first shares with the band above.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Contraction, Depthwise, Filter, Map, Op, Program, Role, Step, Type, View, loop_index
from nnkiln.compiler.ir.kernels import is_plain_map, transform_blocks
from nnkiln.compiler.passes.usage import Usage
from nnkiln.compiler.schedule.chains import ROW_ALIGNMENT, Chain, Ring, Span
from nnkiln.graph.sizes import is_one, is_symbolic, same, smaller, typical, whole_part

_CACHED = 0.7  # of L2: a smaller tensor stays there anyway
_NARROWEST_ROW = 24  # pixels; in a shorter one too much of the last tile is wasted
_WIDE_ROW = 48  # in a shorter one the weights are read too often, unless they stay in L2 beside the rings
_FEWEST_ROWS_PER_OVERLAP = 8  # of a band, for the rows that its neighbour computes too not to matter
_LIGHT_LAYER = 64 << 10  # bytes that it reads for each row
_BANDS_PER_THREAD = 4  # so that a thread that is done can help a slower one


def fuse_rows(program: Program, threads: int, cache_bytes: int) -> Program:
    """For a program whose storage is chosen."""
    usage = Usage(program)

    def fuse_block(block: list[Step]) -> list[Step]:
        steps: list[Step] = []
        chain: list[Filter] = []
        fills: list[Map] = []  # of the halo of the chain's last output

        def close() -> None:
            steps.extend([_chained(chain, threads)] if len(chain) > 1 else chain)
            steps.extend(fills)
            chain.clear()
            fills.clear()

        for step in block:
            if (
                chain
                and is_plain_map(step)
                and step.value.op is Op.CONST
                and step.output.buffer is chain[-1].output.buffer
            ):
                fills.append(step)
                continue
            if (
                chain
                and isinstance(step, Filter)
                and _can_follow(chain, fills, step, usage)
                and _pays(chain, step, threads, cache_bytes)
            ):
                fills.clear()
            elif chain and _may_go_first(step, [*chain, *fills]):
                steps.append(step)
                continue
            else:
                close()
            if isinstance(step, Filter):
                chain.append(step)
            else:
                steps.append(step)
        close()
        return steps

    return replace(program, steps=transform_blocks(program.steps, fuse_block))


def _may_go_first(step: Step, earlier: Sequence[Map]) -> bool:
    """Such as the pooling of a shortcut, which a file may put between any two layers of the other branch."""
    if not is_plain_map(step):
        return False
    written = {kernel.output.buffer for kernel in earlier}
    is_needed = any(step.output.buffer in kernel.reads() for kernel in earlier)
    return not is_needed and written.isdisjoint([*step.reads(), step.output.buffer])


def _can_follow(chain: Sequence[Filter], fills: Sequence[Map], reader: Filter, usage: Usage) -> bool:
    writer = chain[-1]
    written, read, link = writer.output, reader.input, writer.output.buffer
    if read.buffer is not link or not usage.is_private(link):
        return False
    if usage.readers[link] != [reader] or usage.writers[link] != [writer, *fills]:
        return False
    if link in reader.loaded or not all(map(_has_fixed_weights, (writer, reader))):
        return False
    if any(reader.output.buffer in stage.reads() for stage in chain):
        return False
    border = ir.const(reader.input_zero_point, read.type)
    return all(fill.value is border for fill in fills) and (_is_framed(written, read) if fills else read == written)


def _has_fixed_weights(kernel: Filter) -> bool:
    is_plain = not isinstance(kernel, Contraction) or (is_one(kernel.weights.shape[0]) and not kernel.stored)
    return kernel.weights.is_constant and is_plain


def _pays(chain: Sequence[Filter], reader: Filter, threads: int, cache_bytes: int) -> bool:
    writer = chain[-1]
    # A dense window has much work for its memory traffic, and gains more from Winograd's algorithm.
    if any(stage.taps != (1, 1) and stage.depth > 4 for stage in (writer, reader)):
        return False
    if not isinstance(reader, Depthwise) and (reader.taps != (1, 1) or not isinstance(writer, Depthwise)):
        return False
    batch, height = writer.output.shape[0], typical(writer.output.shape[1])
    bands = _bands(batch, threads)
    overlap = sum(stage.span[0] - stage.window.stride[0] for stage in (*chain[1:], reader))
    if bands > 1 and height // bands < max(_FEWEST_ROWS_PER_OVERLAP * overlap, 4):
        return False
    width, room = typical(reader.output.shape[2]), _CACHED * cache_bytes
    if width < _WIDE_ROW and sum(map(_held_bytes, (*chain, reader))) > room:
        return False
    is_light = not isinstance(reader, Depthwise) and _held_bytes(reader) <= _LIGHT_LAYER
    if threads > 1 and is_light and width >= _NARROWEST_ROW:
        return True  # the threads then wait for each other once, not twice
    held = typical(writer.output.buffer.nbytes)
    if width >= _WIDE_ROW:  # a narrow row's chain costs more than the second tensor's misses
        held += typical(max(writer.input, reader.output, key=lambda view: typical(view.buffer.nbytes)).buffer.nbytes)
    is_large = held // typical(batch) > room
    return is_large and width >= _NARROWEST_ROW and 3 * reader.span[0] <= height


def _held_bytes(stage: Filter) -> int:
    """Its weights, and the rows that it reads at once."""
    return (
        stage.weights.size + stage.span[0] * typical(math.prod(stage.input.shape[2:]))
    ) * stage.input.buffer.element_bytes


def _is_framed(interior: View, whole: View) -> bool:
    is_alike = same(interior.strides[1:], whole.strides[1:]) and same(interior.shape[::3], whole.shape[::3])
    if not is_alike or whole.strides[1] <= 0:
        return False
    above, left = _corner(interior, whole)
    fits = above + interior.shape[1] <= whole.shape[1] and left // whole.shape[3] + interior.shape[2] <= whole.shape[2]
    return above >= 0 and left >= 0 and whole.strides[2] == whole.shape[3] and left % whole.shape[3] == 0 and fits


def _corner(interior: View, whole: View) -> tuple[int, int]:
    """The rows above `interior`, and the elements to its left."""
    distance = interior.offset - whole.offset
    above = whole_part(distance, whole.strides[1] or 1)
    return above, distance - above * whole.strides[1]


def _bands(batch: int, threads: int) -> int:
    return threads if is_symbolic(batch) else -(-threads // batch) if batch % threads else 1


def _chained(chain: Sequence[Filter], threads: int) -> Map:
    stages, used_bytes = list(chain), -(-8 * len(chain) // ROW_ALIGNMENT) * ROW_ALIGNMENT
    for number in range(1, len(stages)):
        writer, reader = stages[number - 1 : number + 1]
        whole, slots = reader.input, reader.span[0]
        size = whole.buffer.element_bytes
        above, left = _corner(writer.output, whole)
        row = -(-whole.shape[2] * whole.strides[2] * size // ROW_ALIGNMENT) * ROW_ALIGNMENT // size
        start, strides = used_bytes // size, (0, row, *whole.strides[2:])
        buffer = replace(whole.buffer, role=Role.SCRATCH, size=start + slots * row)
        stages[number - 1] = replace(
            writer, output=Ring(buffer, writer.output.shape, strides, start + left, slots, above)
        )
        stages[number] = replace(reader, input=Ring(buffer, whole.shape, strides, start, slots))
        used_bytes = buffer.nbytes
    batch, height = chain[-1].output.shape[:2]
    bands = smaller(_bands(batch, threads) * (_BANDS_PER_THREAD if threads > 1 else 1), height)
    piece = loop_index(batch * bands)
    begin, end = ((piece % bands + later).cast(Type.I64) * height // bands for later in (0, 1))
    supplied = (Span(batch, rows=stage.output.shape[1]) for stage in stages[:-1])
    return Chain(
        name="_".join(["rows", *(type(stage).__name__.lower() for stage in stages)]),
        stages=tuple(stages),
        piece=piece,
        spans=(*supplied, Span(batch, piece // bands, height, begin, end)),
        scratch_bytes=used_bytes + max(stage.input.buffer.slack_bytes for stage in stages[1:]),
    ).kernel()
