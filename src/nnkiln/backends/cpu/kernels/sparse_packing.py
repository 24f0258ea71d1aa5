"""Lists the weights of a pruned pointwise layer that are not zero, where the cost model expects that to pay.

A *word* is the 32 bits that one step of a `Dot` takes: a float, or two or four neighbouring integers. A word of zeros
is left out, so pruning in blocks along the input channels gains most.
"""

from dataclasses import replace

import numpy as np

from nnkiln.backends.cpu.kernels.epilogue import channel_order, strips_of
from nnkiln.backends.cpu.kernels.operands import dot_for, needs_wide_sums, pixel_count
from nnkiln.backends.cpu.kernels.tiling import Costs, choose_tiling
from nnkiln.codegen.llvm.isa import Dot, Isa
from nnkiln.compiler.ir import Buffer, Contraction, Type
from nnkiln.compiler.ir.kernels import Schedule
from nnkiln.compiler.zero_points import centred_weights, initial_sums
from nnkiln.graph import Array, memory
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import is_symbolic

QUAD = 4  # words that are turned together
_VECTORS_IN_A_CHUNK = 4
_MOST_VECTORS = 6
_MOST_DENSITY = 0.6  # no denser layer gains, whatever its shape
_MOST_CYCLES = 0.85  # of the dense kernel's, as neither model is that exact
_L1_BYTES, _L2_BYTES = 28 << 10, 256 << 10
_TURNING_CYCLES = 3.0  # for each register of inputs, and of sums
_WITH_MATRIX_UNIT = 0.3  # of the cycles that vectors take for a dense layer
_BYTES_TO_LIST = 32  # for each weight, at most
_LOOP_CYCLES = 12  # to begin and to end a team


@frozen(eq=False, kw_only=True)
class Sparse(Schedule):
    """Output channels go in chunks, and within a chunk in *teams* that have about equally many weights."""

    dot: Dot
    vectors: int  # of pixels, in a tile
    team: int  # channels
    chunk: int  # channels
    words: int  # of an input pixel
    teams: Buffer  # for each: its first entry and its steps; then each member's place in its chunk, and initial sum
    entries: Buffer  # for each step and member: the offset of its inputs in a turned tile, and its word of weights
    in_pack_order: bool
    order: Array  # the channel at each place
    cycles: float

    def reads(self, kernel: Contraction) -> list[Buffer]:
        return [kernel.input.buffer, self.teams, self.entries, *kernel.loaded]

    def multiply_adds(self, defined: int) -> int:
        return defined * (self.entries.size // 2) // (self.words * (int(self.order.max()) + 1))


def with_sparsity(kernel: Contraction, isa: Isa) -> list[Contraction] | None:
    """None unless it pays. The model is x86's, whose multiplications take an operand from memory for nothing."""
    if isa.architecture != "x86_64" or is_symbolic(*kernel.input.shape, *kernel.output.shape):
        return None
    dot, pixels, (weights, channels) = (
        dot_for(kernel, isa),
        pixel_count(kernel),
        (kernel.weights, kernel.output.shape[3]),
    )
    is_pointwise = weights.is_constant and weights.shape == (1, channels, 1, 1, kernel.input.shape[3])
    if not is_pointwise or pixels < isa.lanes or kernel.depth < QUAD * dot.depth or needs_wide_sums(kernel):
        return None
    if (first := weights.sliced(1, channels // 2, 1).value) is None or _density(kernel, first) > (
        1 + _MOST_DENSITY
    ) / 2:
        return None
    memory.require(_BYTES_TO_LIST * weights.size, "packing a layer's weights")
    centred = centred_weights(kernel)
    padded = np.pad(centred.reshape(channels, -1), [(0, 0), (0, -kernel.depth % dot.depth)])
    words = np.ascontiguousarray(padded, dot.weight.numpy).view(np.int32)
    is_kept = np.asarray(padded.reshape(*words.shape, dot.depth).any(2))
    if is_kept.mean() > _MOST_DENSITY:
        return None
    most = min(pixels // isa.lanes, _MOST_VECTORS)
    cycles, vectors = min((_cycles(is_kept, pixels, vectors, isa, dot), vectors) for vectors in range(1, most + 1))
    if cycles > _MOST_CYCLES * _dense_cycles(kernel, isa, dot):
        return None
    kernel, initial = initial_sums(kernel, centred)
    starts = np.reshape(initial, -1).astype(np.float32 if dot.input.is_float else np.int32).view(np.int32)
    chunk, team = _VECTORS_IN_A_CHUNK * isa.lanes, _team(vectors)
    in_pack_order = kernel.output.type is Type.I32 and kernel.output.buffer.element_bytes <= 2
    order = channel_order(channels, chunk, isa, in_pack_order=in_pack_order)
    in_use = np.zeros(chunk, bool)  # the places of the last chunk
    for strip in strips_of((channels - 1) % chunk + 1, isa, in_pack_order=in_pack_order):
        in_use[strip.start + np.array(strip.lanes.to_memory)] = True
    teams, entries = _tables(words, is_kept, starts, order.reshape(-1, chunk), in_use, team, 4 * vectors * isa.lanes)
    schedule = Sparse(
        dot=dot,
        vectors=vectors,
        team=team,
        chunk=chunk,
        words=words.shape[1],
        teams=Buffer.constant(teams),
        entries=Buffer.constant(entries, weights.buffer.name),
        in_pack_order=in_pack_order,
        order=order,
        cycles=cycles,
    )
    return [replace(kernel, schedule=schedule)]


def _density(kernel: Contraction, middle_filter: Array) -> float:
    zero_point = kernel.weight_zero_points[len(kernel.weight_zero_points) // 2]
    return float((middle_filter != zero_point).mean())


def _team(vectors: int) -> int:
    """Enough sums to hide the latency of each."""
    return 4 if vectors <= 3 else 2


def _cycles(is_kept: Array, pixels: int, vectors: int, isa: Isa, dot: Dot) -> float:
    (channels, words), tile_bytes = is_kept.shape, is_kept.shape[1] * 4 * vectors * isa.lanes
    loads_a_cycle = 2 if tile_bytes <= _L1_BYTES else 1 if tile_bytes <= _L2_BYTES else 0.25
    step = max(vectors / loads_a_cycle + 1, dot.latency / _team(vectors))
    turning = _TURNING_CYCLES * vectors * (words + channels) * isa.lanes / 8
    finishing = vectors * channels * (1 if dot.input.is_float else 3)
    tile = 1.05 * is_kept.sum() * step + _LOOP_CYCLES * channels / _team(vectors) + turning + finishing
    return float(tile * -(-pixels // (vectors * isa.lanes)))


def _dense_cycles(kernel: Contraction, isa: Isa, dot: Dot) -> float:
    share = _WITH_MATRIX_UNIT if dot is isa.byte_dot and isa.has_matrix_unit else 1
    return share * choose_tiling(kernel, isa, dot, Costs()).cycles


def _tables(
    words: Array, is_kept: Array, starts: Array, order: Array, in_use: Array, team: int, word_bytes: int
) -> tuple[Array, Array]:
    """A member with fewer weights than its team's steps goes on with zeros. Every team takes at least one step."""
    counts = is_kept.sum(1)[order]
    counts[-1, ~in_use] = -1  # so that idle places come last, where no team runs for them
    places = np.argsort(-counts, 1, kind="stable")
    members = np.take_along_axis(order, places, 1).reshape(-1, team)
    steps = np.maximum(np.take_along_axis(counts, places, 1).reshape(-1, team)[:, 0], 1)
    columns = np.argsort(~is_kept, 1, kind="stable")[:, : steps.max()]  # those that are kept come first
    pairs = np.stack([columns * word_bytes, np.take_along_axis(words, columns, 1)], 2).astype(np.int32)
    entries = pairs[members].transpose(0, 2, 1, 3)[np.arange(steps.max()) < steps[:, None]]
    firsts = (np.cumsum(steps) - steps) * team
    teams = np.column_stack([firsts, steps, places.reshape(-1, team), starts[members]])
    return teams.astype(np.int32), entries
