"""Which multiply instruction serves a filter, and so how its input is stored and its weights are prepared."""

import math

from nnkiln.backends.cpu.kernels.stored_packing import stored_format
from nnkiln.codegen.llvm.isa import Dot, Isa
from nnkiln.compiler.ir import Contraction, Filter, Type
from nnkiln.compiler.target import InputFormat
from nnkiln.compiler.zero_points import centred_weights, sum_type, weight_bounds
from nnkiln.graph import DType
from nnkiln.graph.sizes import at_most, is_long, typical

_SLACK_BYTES = 128  # a strip of the widest registers
_FEWEST_PIXELS_TO_PACK = 5  # weights that arrive at run time
_FEWEST_CHANNELS_TO_TRANSFORM = 12  # below this Winograd's transforms cost more than they save
_FEWEST_PRODUCTS = 16  # in an int32 partial sum, for a 64-bit sum to gain from vectors


def input_format(kernel: Filter, isa: Isa) -> InputFormat | None:
    if isinstance(kernel, Contraction) and kernel.stored:
        return stored_format(kernel, kernel.stored, isa)
    is_contraction, has_constant_weights = isinstance(kernel, Contraction), kernel.weights.is_constant
    if _is_better_as_map(kernel, isa) if isinstance(kernel, Contraction) else not has_constant_weights:
        return None
    if kernel.accumulator.type.is_float:
        if kernel.accumulator.type is not Type.F32 or kernel.input.type is not Type.F32:
            return None
        reads_past_end = not is_contraction and kernel.input.shape[3] % isa.lanes
        return InputFormat(DType.FLOAT32, halo=True, slack_bytes=_SLACK_BYTES if reads_past_end else 0)
    if kernel.input.type is not Type.I32 or not within(weight_bounds(kernel), DType.INT16):
        return None
    if needs_wide_sums(kernel) and (not is_contraction or products_per_partial_sum(kernel) < _FEWEST_PRODUCTS):
        return None
    zero_point, (least, greatest) = kernel.input_zero_point, kernel.input.buffer.bounds
    takes_bytes = has_constant_weights and kernel.input.dtype.bits == 8 and not needs_wide_sums(kernel)
    if takes_bytes and (dot := isa.byte_dot or isa.pair_dot) and _gains_from_bytes(kernel, dot):
        dtype, bias = dot.input, kernel.input.dtype.limits[0] - dot.input.limits[0]
    else:
        dtype, fits_centred = DType.INT16, within((least - zero_point, greatest - zero_point), DType.INT16)
        bias = zero_point if fits_centred or not has_constant_weights or needs_wide_sums(kernel) else 0
    if not within((min(least, zero_point) - bias, max(greatest, zero_point) - bias), dtype):
        return None
    return InputFormat(dtype, bias, halo=True, slack_bytes=_SLACK_BYTES)


def _gains_from_bytes(kernel: Filter, dot: Dot) -> bool:
    least, greatest = bounds = weight_bounds(kernel)
    is_by_lane = dot.steps_per_load > 1
    if not isinstance(kernel, Contraction):
        return is_by_lane and not dot.rotates and within(bounds, DType.INT8)
    if not dot.rotates:
        return within(bounds, DType.INT8) or (is_by_lane and greatest - least <= 255)
    run = kernel.depth * (kernel.taps[1] if kernel.groups == kernel.window.dilation[1] == 1 else 1)
    if greatest - least > 255 or 6 * (-run % 16) > run or suits_winograd(kernel):
        return False
    if least - shift_into_int8(kernel) > -128:
        return True
    # Products that are 8 apart add up in 16 bits, which only twice −128 × −128 overflows.
    is_least = (centred_weights(kernel) == least).reshape(kernel.weights.shape[0] * kernel.weights.shape[1], -1)
    return not (is_least[:, 8:] & is_least[:, :-8]).any()


def shift_into_int8(kernel: Filter) -> int:
    """What `ByLane` takes off each weight."""
    bounds = weight_bounds(kernel)
    return 0 if within(bounds, DType.INT8) else bounds[1] - 127


def suits_winograd(kernel: Contraction) -> bool:
    window, channels = kernel.window, kernel.output.shape[3]
    is_plain = kernel.taps == (3, 3) and window.stride == window.dilation == (1, 1) and kernel.groups == 1
    if not is_plain or not kernel.weights.is_constant or is_long(kernel.weights.shape[0]):
        return False
    return min(channels, kernel.depth) >= _FEWEST_CHANNELS_TO_TRANSFORM


def _is_better_as_map(kernel: Contraction, isa: Isa) -> bool:
    """A Map reads the weights where they lie, and spreads the input channels over the lanes."""
    packing_costs_more = not kernel.weights.is_constant and at_most(pixel_count(kernel), _FEWEST_PIXELS_TO_PACK - 1)
    leaves_lanes_idle = at_most(4 * kernel.output.shape[3], isa.lanes - 1) and typical(kernel.depth) >= 2 * isa.lanes
    return packing_costs_more or (leaves_lanes_idle and kernel.accumulator.type.is_float)


def pixel_count(kernel: Contraction) -> int:
    """That share one set of weights."""
    return math.prod(kernel.output.shape[:3]) // kernel.weights.shape[0]


def dot_for(kernel: Filter, isa: Isa) -> Dot:
    """For a kernel whose input is stored as `input_format` asks."""
    if kernel.accumulator.type.is_float:
        return isa.float_dot
    by_bytes = isa.byte_dot or isa.pair_dot
    return by_bytes if by_bytes and kernel.input.dtype.bits == 8 else isa.word_dot


def needs_wide_sums(kernel: Filter) -> bool:
    return sum_type(kernel) is Type.I64


def products_per_partial_sum(kernel: Filter) -> int:
    largest_input = max(abs(end - kernel.input_zero_point) for end in kernel.input.buffer.bounds)
    return Type.I32.limits[1] // max(largest_input * max(map(abs, weight_bounds(kernel))), 1)


def within(bounds: tuple[int, int], dtype: DType) -> bool:
    return dtype.limits[0] <= bounds[0] and bounds[1] <= dtype.limits[1]
