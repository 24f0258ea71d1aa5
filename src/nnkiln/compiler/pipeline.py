"""The passes between lowering and code generation, in their one order. A `Target` says which it wants."""

from collections.abc import Callable
from functools import partial

from nnkiln import debug
from nnkiln.compiler.ir import Kernel, Program
from nnkiln.compiler.ir.kernels import is_plain_map, transform_kernels
from nnkiln.compiler.ir.printing import format_program
from nnkiln.compiler.passes.deep_filters import with_short_sums
from nnkiln.compiler.passes.filter_kinds import as_convolution, as_depthwise
from nnkiln.compiler.passes.fusion import fuse, fuse_reductions
from nnkiln.compiler.passes.half_storage import with_half_storage
from nnkiln.compiler.passes.integer_rescale import without_double_rescales
from nnkiln.compiler.passes.loops import lengthen_short_rows
from nnkiln.compiler.passes.rescale_rules import without_doubles
from nnkiln.compiler.passes.storage import choose_storage
from nnkiln.compiler.passes.usage import drop_dead_kernels
from nnkiln.compiler.schedule.attention import fuse_attention
from nnkiln.compiler.schedule.feeding import feed_projections
from nnkiln.compiler.schedule.heads import fuse_heads
from nnkiln.compiler.schedule.images import loop_over_images
from nnkiln.compiler.schedule.pieces import in_pieces
from nnkiln.compiler.schedule.rows import fuse_rows
from nnkiln.compiler.target import Pass, Target


def prepare(program: Program, target: Target) -> Program:
    """A freshly lowered program, made ready for the target's kernel generators."""

    def each(change: Callable[[Kernel], list[Kernel]]) -> Callable[[Program], Program]:
        return partial(transform_kernels, change=change)

    passes: dict[Pass, Callable[[Program], Program]] = {
        Pass.REDUCTIONS: fuse_reductions,
        Pass.DEPTHWISE: each(as_depthwise),
        Pass.ONE_CHANNEL: each(as_convolution),
        Pass.RESCALE_RULES: each(lambda kernel: [kernel.rewritten(without_doubles)]),
        Pass.INTEGER_RESCALES: without_double_rescales,
        Pass.HALF_STORAGE: with_half_storage,
        Pass.IMAGES: partial(loop_over_images, threads=target.threads, cache_bytes=target.cache_bytes),
        Pass.PIECES: in_pieces,
        Pass.FEEDING: feed_projections,
        Pass.STORAGE: partial(choose_storage, target=target),
        Pass.ROWS: partial(fuse_rows, threads=target.threads, cache_bytes=target.cache_bytes),
        Pass.HEADS: partial(fuse_heads, threads=target.threads),
        Pass.LONG_ROWS: each(lambda k: [lengthen_short_rows(k, target.lanes) if is_plain_map(k) else k]),
    }
    program = fuse(drop_dead_kernels(program))
    if Pass.ATTENTION in target.passes:
        program = fuse_attention(program, target)
    program = transform_kernels(program, with_short_sums)
    for name, run in passes.items():
        program = run(program) if name in target.passes else program
    if target.schedule:
        program = transform_kernels(program, target.schedule)
    debug.show(debug.Level.KERNELS, lambda: format_program(program))
    return program
