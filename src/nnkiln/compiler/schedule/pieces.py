"""Takes a large batch through its first layers in pieces, so that a device works on one while the next is on its way.

The pieces end once their kernels take about as long as the copies. Later layers are smaller, and need the whole batch
to fill the device. Costs are in the time that one byte takes from a caller's array to the device.
"""

from collections.abc import Sequence
from dataclasses import replace

from nnkiln.compiler.ir import Buffer, Filter, Map, Program, Role
from nnkiln.compiler.ir.kernels import Pieces, conditions_in
from nnkiln.compiler.ir.rewrite import loads
from nnkiln.compiler.passes.usage import Usage
from nnkiln.compiler.schedule.images import Group, image_bytes, results_of, run_by_image, within_an_image
from nnkiln.graph import DType
from nnkiln.graph.sizes import is_symbolic, larger, smaller, typical

MOST_PIECES = 4
LEAST_PIECE_BYTES = 4 << 20  # of inputs and outputs
_MOST_IMAGES_TO_A_PIECE = 64  # at its least, for a batch that only a run knows. Smaller images seldom come so many.
_MOVED_IN_A_COPY, _MULTIPLY_ADDS_IN_A_COPY = 50, 500  # by a kernel, while one byte is copied
_LAUNCHES_TO_A_PIECE = 64  # take as long as the copy of the least piece, with the idle units at each one's end


def in_pieces(program: Program) -> Program:
    usage = Usage(program)
    run = run_by_image(program.steps, usage)
    if not run or program.updates:
        return program
    batch = run[0].output.shape[0]
    run, inputs = _reading_their_own_images(run, batch)
    conditions, hidden, most = set(conditions_in(program.steps)), 0.0, 0.0
    best: tuple[list[Map], list[Buffer], list[Buffer], int] | None = None
    for count, kernel in enumerate(run, 1):
        kernels, results = run[:count], results_of(run[:count], usage)
        moved = sum(image_bytes(buffer, batch) for buffer in (*kernel.reads(), kernel.output.buffer))
        hidden += moved / _MOVED_IN_A_COPY + _multiply_adds(kernel) / _MULTIPLY_ADDS_IN_A_COPY
        taken = [buffer for buffer in inputs if usage.readers[buffer][0] in kernels]
        ends = taken + [buffer for buffer in results or () if buffer.role is Role.OUTPUT]
        if results is None or any(b in conditions or not set(usage.readers[b]).issubset(kernels) for b in ends):
            continue
        if not (copied := sum(image_bytes(buffer, batch) for buffer in ends)):
            continue
        least = -(-LEAST_PIECE_BYTES // copied)
        if least > _MOST_IMAGES_TO_A_PIECE if is_symbolic(batch) else batch < 2 * least:
            continue
        pieces = larger(smaller(batch // least, MOST_PIECES), 1)
        rounds, images = (MOST_PIECES, MOST_PIECES * least) if is_symbolic(batch) else (pieces, batch)
        joined = 2 * sum(image_bytes(buffer, batch) for buffer in results) / _MOVED_IN_A_COPY
        gain = images * (min(hidden, copied) * (rounds - 1) / rounds - joined)
        gain -= count * (rounds - 1) * LEAST_PIECE_BYTES / _LAUNCHES_TO_A_PIECE
        if gain > most:
            most, best = gain, (kernels, taken, results, pieces)
    if best is None:
        return program
    kernels, taken, results, pieces = best
    group = Group(kernels, batch, larger((batch + pieces - 1) // pieces, 1), taken)
    step = Pieces(
        Buffer(DType.BOOL, 1),
        (),
        tuple(each for kernel in kernels for each in group.kernels_for(kernel)),
        batch,
        group.size,
        taken={buffer: group.shrunk[buffer] for buffer in taken},
        given={buffer: group.shrunk[buffer] for buffer in results},
    )
    return replace(program, steps=(step, *program.steps[len(kernels) :]))


def _reading_their_own_images(run: Sequence[Map], batch: int) -> tuple[list[Map], list[Buffer]]:
    """The first kernels that need not know which images they have, and the inputs that they read by image."""
    by_image: dict[Buffer, None] = {}
    whole: set[Buffer] = set()
    for count, kernel in enumerate(run):
        image, seen = kernel.indices[0], list(by_image)
        varying = [read.attr for read in loads(kernel.value) if image in read.variables]
        varying += [kernel.input.buffer] if isinstance(kernel, Filter) else []
        by_image |= dict.fromkeys(b for b in varying if b.role is Role.INPUT and b not in whole)
        value = within_an_image(kernel, set(by_image), batch)
        is_apart = value is not None and image not in value.variables
        if isinstance(kernel, Filter):
            is_apart &= [buffer in by_image for buffer in kernel.factors] == [True, False]
        if not is_apart:
            return list(run[:count]), [buffer for buffer in seen if buffer.role is Role.INPUT]
        whole.update(buffer for buffer in kernel.reads() if buffer not in by_image)
        by_image[kernel.output.buffer] = None
    return list(run), [buffer for buffer in by_image if buffer.role is Role.INPUT]


def _multiply_adds(kernel: Map) -> int:
    """For one image."""
    return typical(kernel.multiply_adds) // typical(kernel.output.shape[0])
