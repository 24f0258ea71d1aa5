"""Lays a contraction's weights out as its inner loop reads them: one panel for each tile of channels.

A panel is [step, channel in the tile, `Dot.depth`]. Constant weights are packed now; others by a kernel of their own.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nnkiln.backends.cpu.kernels.epilogue import channel_order, fitted_rescale
from nnkiln.backends.cpu.kernels.matrix_contraction import OnMatrixUnit, matrix_tiling
from nnkiln.backends.cpu.kernels.matrix_unit import ROWS
from nnkiln.backends.cpu.kernels.microkernels.by_lane import ByLane, InOrder
from nnkiln.backends.cpu.kernels.microkernels.paired import Paired
from nnkiln.backends.cpu.kernels.microkernels.plain import Microkernel, Tiled
from nnkiln.backends.cpu.kernels.microkernels.small_pairs import SmallPairs
from nnkiln.backends.cpu.kernels.operands import dot_for, pixel_count, within
from nnkiln.backends.cpu.kernels.tiling import Depth, Tiling, choose_tiling
from nnkiln.cache.weights import packed, packed_shapes
from nnkiln.codegen.llvm.isa import Dot, Isa
from nnkiln.compiler.ir import Buffer, Contraction, Expr, Map, Type, View, minimum, select
from nnkiln.compiler.zero_points import centred_weights, initial_sums, weight_bounds
from nnkiln.graph import Array, DType, memory
from nnkiln.graph.sizes import at_most, is_one, is_symbolic, larger, typical

_MICROKERNELS: dict[str, type[Microkernel]] = {"paired": Paired, "small_pairs": SmallPairs}
_CACHED_WEIGHTS = 128 << 10  # fewer come from the cache faster than they unpack
_WORTH_SHARING = 192 << 10  # bytes. Smaller layers, which often take the longest, get the very best tile.
_PACKED_AT_ONCE = 1 << 17  # weights, whose copies stay in the cache


def _fastest(kernel: Contraction, isa: Isa, threads: int, has_scratch: bool) -> tuple[type[Microkernel], Dot, Tiling]:
    dot = dot_for(kernel, isa)
    plain = InOrder if isa.is_in_order else ByLane if dot.steps_per_load > 1 else Microkernel
    ways = [(plain, dot)]
    if dot is isa.byte_dot and isa.matrix_dot and typical(kernel.output.shape[2]) >= isa.matrix_dot.pixels:
        ways.append((plain, isa.matrix_dot))
    if dot is isa.word_dot:
        others, run = ((_MICROKERNELS[name], own) for name, own in isa.microkernels.items()), Depth.of(kernel, dot).run
        ways += [(kind, own) for kind, own in others if kind.suits(kernel, run, has_scratch)]
    widths: set[int] = set()
    if (
        is_symbolic(pixel_count(kernel))
        and (weights := kernel.weights.value) is not None
        and weights.nbytes >= _WORTH_SHARING
    ):
        widths = {shape[3] // isa.lanes for shape in packed_shapes(weights) if len(shape) == 5}
    tilings = [(kind, own, choose_tiling(kernel, isa, own, kind.costs, threads, widths)) for kind, own in ways]
    if dot is isa.byte_dot and isa.has_matrix_unit and is_one(kernel.weights.shape[0]):
        in_parts = replace(dot, steps_at_once=ROWS)
        tilings.append((OnMatrixUnit, in_parts, matrix_tiling(kernel, in_parts, threads)))
    return min(tilings, key=lambda way: way[2].cycles)


def pack(kernel: Contraction, isa: Isa, threads: int = 1, *, has_scratch: bool = False) -> list[Map]:
    """A stage of another kernel runs on one thread, and leaves the scratch to that kernel."""
    kernel = _with_weights(kernel, kernel.weights.buffer.data_in_passing()) if kernel.weights.is_constant else kernel
    microkernel, dot, tiling = _fastest(kernel, isa, threads, has_scratch)
    depth = Depth.of(kernel, dot)
    tile, channels = tiling.vectors * isa.lanes, kernel.output.shape[3] // kernel.groups
    is_constant = kernel.weights.is_constant
    in_pack_order = is_constant and kernel.output.type is Type.I32 and kernel.output.buffer.element_bytes <= 2
    ordered = tile if is_symbolic(channels) else channels
    order = channel_order(ordered, tile, isa, in_pack_order=in_pack_order)
    order = (np.arange(kernel.groups)[:, None] * ordered + order).reshape(-1)
    lanes = kernel.weights.shape[0] * order.size * depth.total_steps * dot.depth
    memory.require(2 * typical(lanes) * dot.weight.numpy.itemsize * is_constant, "packing a layer's weights")
    weights = centred_weights(kernel) if is_constant else None
    initial = np.zeros(tile)
    if not is_symbolic(channels):
        kernel, initial = initial_sums(kernel, weights)
    if fitted := None if weights is None else fitted_rescale(kernel, isa, order, weights, initial):
        initial = initial + fitted.starts
    initial = np.broadcast_to(initial[..., order], (kernel.weights.shape[0] if is_constant else 1, order.size))
    packers: list[Map] = []
    stored, shift = dot.weight, microkernel.weight_shift(kernel)
    if weights is not None:
        weights = weights - shift if shift else weights
        stored = (
            _stored_type(kernel, isa, dot, tiling, depth, weights)
            if microkernel.widens_weights and not shift
            else stored
        )
        arranged = _constant_panels(
            weights, order, tile, depth, dot, stored, kernel.weights.value, kernel.weight_zero_points, shift
        )
        panels = Buffer.constant(arranged, kernel.weights.buffer.name)
        initial = initial - microkernel.surplus_of_weights(arranged)
        # Only their shape matters from here on, and a large model's should not be kept twice.
        kernel = _with_weights(kernel, None)
    else:
        packers.append(packer := _packing_kernel(kernel, tile, depth, dot))
        panels = packer.output.buffer
    sums = initial.astype(np.float32 if dot.input.is_float else np.int32)
    tiled = Tiled(
        microkernel=microkernel,
        dot=dot,
        depth=depth,
        tiling=tiling,
        panels=panels,
        steps_per_byte=2 if stored is DType.INT4 else 1,
        weight_shift=shift,
        in_pack_order=in_pack_order,
        order=order,
        initial_sums=Buffer.constant(sums) if sums.any() else None,
        fitted=fitted,
    )
    return [*packers, replace(kernel, schedule=tiled)]


def _with_weights(kernel: Contraction, elements: Array | None) -> Contraction:
    buffer = kernel.weights.buffer
    if elements is buffer.source:
        return kernel
    return replace(kernel, weights=replace(kernel.weights, buffer=replace(buffer, source=elements)))


def _stored_type(kernel: Contraction, isa: Isa, dot: Dot, tiling: Tiling, depth: Depth, weights: Array) -> DType:
    """Weights that are used once or twice cost mainly their trip from memory, so they stay narrow until loaded."""
    if not at_most(pixel_count(kernel), 2 * tiling.pixels):
        return dot.weight
    if weights.dtype.kind == "f":
        return DType.FLOAT16 if isa.converts_halves and _are_halves(weights) else dot.weight
    bounds, is_large = weight_bounds(kernel), weights.size > _CACHED_WEIGHTS
    if is_large and within(bounds, DType.INT4) and depth.steps % 2 == 0:
        return DType.INT4
    return DType.INT8 if within(bounds, DType.INT8) else dot.weight


def _are_halves(weights: Array) -> bool:
    with np.errstate(over="ignore"):
        return all((part.astype(np.float16) == part).all() for part in (weights[0, 0], weights))


def _constant_panels(
    weights: Array, order: Array, tile: int, depth: Depth, dot: Dot, stored: DType, *origin: Any
) -> Array:
    """`origin` is the model's own weights, and what was taken off them."""
    batch, runs, steps = weights.shape[0], depth.rows * depth.columns, depth.parts * depth.steps

    def fill(panels: Array) -> None:
        some = max(_PACKED_AT_ONCE * order.size // (tile * weights.size), 1)
        for first in range(0, panels.shape[1], some):
            by_run = weights[:, order[first * tile : (first + some) * tile]].reshape(batch, -1, runs, depth.run)
            if steps * dot.depth > depth.run:
                by_run = np.pad(by_run, [(0, 0)] * 3 + [(0, steps * dot.depth - depth.run)])
            part = np.ascontiguousarray(by_run, stored.numpy).reshape(batch, -1, tile, runs * steps, dot.depth)
            if dot.rotates:
                part = np.ascontiguousarray(dot.arranged(part.swapaxes(2, 3)).swapaxes(2, 3))
            # A step's weights move as one element, which is several times quicker.
            whole = f"V{dot.depth * part.itemsize}"
            if stored is DType.INT4:
                part = part[:, :, :, 0::2] & 15 | part[:, :, :, 1::2] << 4
            panels.view(whole)[:, first : first + some] = part.view(whole).transpose(0, 1, 3, 2, 4)

    shape = batch, order.size // tile, runs * steps // (2 if stored is DType.INT4 else 1), tile, dot.depth
    return packed(shape, stored.numpy, fill, *origin, "panels", order, depth.run, stored, dot.rotates)


def first_channel(panel: Expr, tile: int, channels: int) -> Expr:
    """Where their number comes at run time, the last panel overlaps the one before."""
    return minimum(panel * tile, larger(channels - tile, 0)) if is_symbolic(channels) else panel * tile


def _packing_kernel(kernel: Contraction, tile: int, depth: Depth, dot: Dot) -> Map:
    weights, channels = kernel.weights, kernel.output.shape[3] // kernel.groups
    tiles, steps = -(-channels // tile), depth.parts * depth.steps
    shape = (weights.shape[0], kernel.groups, tiles, depth.rows, depth.columns, steps, tile, dot.depth)

    def element(batch: Expr, group: Expr, panel: Expr, y: Expr, x: Expr, step: Expr, part: Expr, lane: Expr) -> Expr:
        channel, along = group * channels + first_channel(panel, tile, channels) + lane, step * dot.depth + part
        at = (batch, channel, y, x + along // kernel.depth, along % kernel.depth)
        weight = weights.get(at)
        if weight.type.is_integer:
            weight = kernel.centred(weight, channel % kernel.output.shape[3])
        return select(along < depth.run, weight, 0).cast(Type.of(dot.weight))

    panels = View.dense(Buffer(dot.weight, math.prod(shape)), shape)
    return Map.of(panels.transposed((0, 1, 2, 3, 4, 5, 7, 6)), element, kernel.origins)
