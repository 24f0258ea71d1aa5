"""Times single operators against LiteRT with XNNPACK: whole calls from Python on one thread, in CPU time, by turns.

    python benchmarks/operators.py [WORD...] [--all]

The types and shapes are those of the corpus's models and of common networks. It prints Markdown: the means, and
each case that loses, or with --all every one. The exit status is 1 if nnkiln's result is not the reference's.
"""

import argparse
import math
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from report import table

import nnkiln
from nnkiln.backends.cpu.isa.choice import chosen_isa
from nnkiln.graph import Array, DType, Model, Quantization, Shape, Tensor
from nnkiln.ops.builder import GraphBuilder
from nnkiln.tools.bench.litert_peer import litert_call, litert_title
from nnkiln.tools.bench.machine import cpu_name
from nnkiln.tools.bench.timing import interleave

F32, I8, U8, I16, I32 = DType.FLOAT32, DType.INT8, DType.UINT8, DType.INT16, DType.INT32
USUAL = F32, I8
IMAGES = (1, 112, 112, 16), (1, 28, 28, 96), (1, 7, 7, 1280)
TOKENS, PHOTO, ROW = (1, 128, 384), (1, 192, 192, 3), (1, 128)
_CLOSE, _LONGER = 1.1, 5  # a case that is no further ahead is timed anew, for so many times as long
_SUBNORMAL = 1e-39


def real(dtype: DType, shape: Shape = (), least: float = -3.7, greatest: float = 4.4) -> Tensor:
    """A tensor for the numbers in that range."""
    if dtype not in (I8, U8, I16):
        return Tensor("", dtype, shape)
    if dtype is I16:
        return Tensor("", dtype, shape, Quantization.of(max(-least, greatest) / 32768))
    scale = (greatest - least) / 256
    return Tensor("", dtype, shape, Quantization.of(scale, dtype.limits[0] + round(-least / scale)))


def sample(tensor: Tensor, rng: np.random.Generator, span: tuple[float, float] = (-4, 4)) -> Array:
    if tensor.dtype is DType.BOOL:
        return rng.random(tensor.shape) < 0.5
    if tensor.dtype.is_float:
        return rng.uniform(*span, tensor.shape).astype(tensor.dtype.numpy)
    least, greatest = tensor.dtype.limits if tensor.dtype.bits <= 16 else (1, 50)
    return rng.integers(least, greatest, tensor.shape, tensor.dtype.numpy, endpoint=True)


@dataclass
class Case:
    """An operand is an input, a constant tensor, or the integers of one."""

    name: str
    operands: Sequence[Any]
    results: Sequence[Tensor] = ()  # by default one, like the first input
    options: dict[str, Any] = field(default_factory=dict)
    span: tuple[float, float] = (-4, 4)  # of float inputs
    remark: str = ""
    family: str = ""

    @property
    def inputs(self) -> list[Tensor]:
        return [each for each in self.operands if isinstance(each, Tensor) and each.data is None]

    def __str__(self) -> str:
        def spelled(operand: Any) -> str:
            return "×".join(map(str, operand.shape)) or "1" if isinstance(operand, Tensor) else str(operand)

        operands = ", ".join(map(spelled, self.operands[:2]))
        return f"{self.inputs[0].dtype} {operands} {self.remark}".strip()

    def model(self) -> Model:
        builder = GraphBuilder()

        def add(operand: Any) -> int:
            if not isinstance(operand, Tensor):
                return builder.constant(operand, I32)
            named = replace(operand, name=f"operand_{len(builder.tensors)}")
            return builder.input(named) if operand.data is None else builder.add(named)

        operands, results = list(map(add, self.operands)), self.results or self.inputs[:1]
        return Model((builder.finish(*builder.apply_many(self.name, operands, results, **self.options)),))


def constant(tensor: Tensor, span: tuple[float, float] = (-4, 4)) -> Tensor:
    return tensor.with_value(sample(tensor, np.random.default_rng(1), span))


def layer(name: str, dtype: DType, x: Shape, weights: Shape, remark: str = "", **options: Any) -> Case:
    axis = 3 if name == "DEPTHWISE_CONV_2D" else 0
    channels, input = weights[axis], real(dtype, x)
    reach = math.sqrt(channels / math.prod(weights))
    w, bias = constant(Tensor("", F32, weights), (-reach, reach)), constant(Tensor("", F32, (channels,)))
    if dtype is not F32:
        scales = np.linspace(0.5, 1, 1 if dtype is U8 or len(weights) == 2 else channels) * reach / 127
        w = constant(Tensor("", U8 if dtype is U8 else I8, weights, Quantization.of(scales, 128 * (dtype is U8), axis)))
        w = w.with_value(np.maximum(w.value, -127)) if dtype is not U8 else w
        wide = DType.INT64 if dtype is I16 else I32
        bias = constant(Tensor("", wide, (channels,), Quantization.of(scales * input.scale)))
    return Case(name, [input, w, bias], [real(dtype, (), -8.3, 7.6)], options, remark=remark)


def window(stride: int, padding: str = "SAME") -> dict[str, Any]:
    return {"stride_h": stride, "stride_w": stride, "padding": padding}


def weighted_cases() -> Iterator[Case]:
    convolutions = [(PHOTO, 32, 3, 2), ((1, 56, 56, 24), 144, 1, 1), ((1, 7, 7, 960), 160, 1, 1)]
    convolutions += [((1, 28, 28, 128), 128, 3, 1), ((1, 1, 1, 96), 24, 1, 1), ((1, 64, 64, 16), 1, 1, 1)]
    depthwise = [((1, 112, 112, 32), 3, 1), ((1, 56, 56, 144), 3, 2), ((1, 14, 14, 384), 5, 1), ((1, 48, 48, 8), 3, 1)]
    for dtype in (*USUAL, U8):
        for x, channels, taps, stride in convolutions:
            yield layer("CONV_2D", dtype, x, (channels, taps, taps, x[3]), f"stride {stride}", **window(stride))
        for x, taps, stride in depthwise:
            options = window(stride) | {"depth_multiplier": 1}
            yield layer("DEPTHWISE_CONV_2D", dtype, x, (1, taps, taps, x[3]), f"stride {stride}", **options)
    for dtype in (*USUAL, I16):
        for rows, depth, channels in (1, 1280, 1000), (1, 128, 128), (128, 384, 384), (1, 256, 2):
            options = {"quantized_bias_type": DType.INT64} if dtype is I16 else {}
            yield layer("FULLY_CONNECTED", dtype, (rows, depth), (channels, depth), **options)
    for dtype in USUAL:
        for x, channels, taps in ((1, 32, 32, 64), 32, 4), ((1, 128, 128, 16), 1, 2):
            case = layer("TRANSPOSE_CONV", dtype, x, (channels, taps, taps, x[3]), **window(2))
            input, w, bias = case.operands
            yield replace(case, operands=[[1, 2 * x[1], 2 * x[2], channels], w, input, bias])
        for left, right in ((12, 128, 32), (12, 32, 128)), ((2, 64, 400), (2, 400, 400)):
            yield Case("BATCH_MATMUL", [real(dtype, left), real(dtype, right)], [real(dtype, (), -200, 200)])


def elementwise_cases() -> Iterator[Case]:
    pairs = (IMAGES[1], IMAGES[1]), (IMAGES[1], (1, 1, 1, 96)), (TOKENS, (1, 128, 1)), (PHOTO, (3,)), (ROW, ROW)
    for left, right in pairs:
        for dtype in USUAL:
            for name in ("ADD", "SUB", "MUL", "SQUARED_DIFFERENCE", "MAXIMUM"):
                result = real(dtype) if name == "MAXIMUM" else real(dtype, (), -7.3, 9.1)
                yield Case(name, [real(dtype, left), real(dtype, right)], [result])
        yield Case("DIV", [real(F32, left), real(F32, right)], span=(1, 4))
    for dtype in (U8, I16, I32):
        for name in ("ADD", "MUL"):
            options = {"pot_scale_int16": False} if name == "ADD" else {}
            yield Case(name, [real(dtype, TOKENS)] * 2, [real(dtype, (), -7.3, 9.1)], options)
    yield Case("POW", [real(F32, TOKENS), Tensor("", F32, ()).with_value(np.array(3, np.float32))])
    yield Case("POW", [real(F32, TOKENS)] * 2, span=(0.1, 4))
    for name in ("FLOOR_DIV", "FLOOR_MOD"):
        yield Case(name, [real(I32, (128, 17)), 48])
    for shape in IMAGES[1], ROW:
        for name in ("RELU", "RELU6", "HARD_SWISH", "LEAKY_RELU", "GELU", "ELU", "ABS"):
            options = {"alpha": 0.1} if name == "LEAKY_RELU" else {}
            yield from (Case(name, [real(dtype, shape)], options=options) for dtype in USUAL)
        for dtype in (*USUAL, I16):
            yield Case("LOGISTIC", [real(dtype, shape)], [real(dtype, (), 0, 1)])
            yield Case("TANH", [real(dtype, shape)], [real(dtype, (), -1, 1)])
        yield from (Case(name, [real(F32, shape)]) for name in ("EXP", "SIN", "COS", "NEG", "SQUARE", "FLOOR", "ROUND"))
        yield from (Case(name, [real(F32, shape)], span=(0.1, 9)) for name in ("LOG", "SQRT", "RSQRT"))
    yield Case("GELU", [real(F32, TOKENS)], options={"approximate": True}, remark="by tanh")
    yield Case("SIN", [real(F32, (512, 64))], span=(0, 4096), remark="of positions")
    for dtype in USUAL:
        yield Case("PRELU", [real(dtype, IMAGES[0]), constant(real(dtype, (1, 1, 16), -1, 1), (-1, 1))])
        yield Case("GREATER", [real(dtype, TOKENS), constant(real(dtype))], [real(DType.BOOL)])
        choices = [real(DType.BOOL, TOKENS), real(dtype, TOKENS), real(dtype, TOKENS)]
        yield Case("SELECT_V2", choices, [real(dtype)], remark=f"of {dtype}")
    for source, target in (F32, I8), (F32, U8), (F32, I16), (U8, I8), (I8, I8), (I8, U8), (I16, I8):
        result = real(target) if source is not target else real(target, (), -7.3, 9.1)
        yield Case("QUANTIZE", [real(source, PHOTO)], [result], remark=f"to {target}")
    yield from (Case("DEQUANTIZE", [real(dtype, PHOTO)], [real(F32)]) for dtype in (I8, U8, I16, DType.FLOAT16))
    for source, target in (U8, F32), (I32, F32), (F32, I32), (DType.BOOL, F32):
        yield Case("CAST", [Tensor("", source, PHOTO)], [real(target)], remark=f"to {target}")


def reducing_cases() -> Iterator[Case]:
    axes = [(IMAGES[2], [1, 2]), (IMAGES[0], [1, 2]), (TOKENS, [2]), (TOKENS, [1]), ((1, 3350, 80), [2])]
    axes += [(PHOTO, [3]), (PHOTO, [1, 2]), ((1, 64, 64, 8), [3]), ((1, 96, 14, 14), [2, 3])]
    for dtype in (*USUAL, U8):
        for shape, along in axes:
            yield Case("MEAN", [real(dtype, shape), along], [real(dtype, (), -2.9, 4.7)])
            if dtype is not U8:
                yield Case("SUM", [real(dtype, shape), along], [real(dtype, (), -300, 500)])
                yield Case("REDUCE_MAX", [real(dtype, shape), along])
        for shape in (1, 2), (1, 10), (1, 1001), (12, 128, 128), (1, 128, 128, 2), (1917, 91), (1, 64, 64, 21):
            yield Case("SOFTMAX", [real(dtype, shape)], [real(dtype, (), 0, 1)], {"beta": 1.0})
    for dtype in USUAL:
        pools = (IMAGES[0], 2, 2), ((1, 112, 112, 64), 3, 2), ((1, 20, 20, 128), 5, 1), (IMAGES[2], 7, 7), (PHOTO, 2, 2)
        for shape, taps, stride in pools:
            options = window(stride) | {"filter_height": taps, "filter_width": taps}
            for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
                yield Case(name, [real(dtype, shape)], options=options, remark=f"by {taps}×{taps}, stride {stride}")
        for shape, axis in ((1, 1001), 1), ((1, 129, 129, 21), 3), ((1, 2304, 17), 1), ((1, 32000), 1):
            yield Case("ARG_MAX", [real(dtype, shape), axis], [real(I32)], {"output_type": I32})
        for shape, count in ((1, 1001), 5), ((1, 8400), 300), ((1, 32000), 40), ((128, 8), 2), ((100, 80), 1):
            yield Case("TOPK_V2", [real(dtype, shape), count], [real(dtype), real(I32)])
        for shape in (1, 512), (896, 16):
            yield Case("L2_NORMALIZATION", [real(dtype, shape)], [real(dtype, (), -1, 1)])
    for shape in (1, 1001), (50, 20), (64, 5000):
        yield Case("LOG_SOFTMAX", [real(F32, shape)])
    for dtype in F32, I32:
        for shape, axis in ((1, 512), 1), ((1, 32000), 1), (TOKENS, 2), (TOKENS, 1):
            yield Case("CUMSUM", [real(dtype, shape), axis])


def moving_cases() -> Iterator[Case]:
    for dtype in USUAL:
        for shape in (1, 24, 24, 64), (1, 128, 128, 4), (1, 90, 160, 12):
            yield Case("DEPTH_TO_SPACE", [real(dtype, shape)], options={"block_size": 2})
        yield Case("DEPTH_TO_SPACE", [real(dtype, (1, 90, 160, 27))], options={"block_size": 3})
        for shape in PHOTO, IMAGES[1], (1, 256, 256, 1):
            yield Case("SPACE_TO_DEPTH", [real(dtype, shape)], options={"block_size": 2})
            yield Case("PAD", [real(dtype, shape), [[0, 0], [1, 1], [1, 1], [0, 0]]])
            yield Case(
                "MIRROR_PAD", [real(dtype, shape), [[0, 0], [1, 1], [1, 1], [0, 0]]], options={"mode": "REFLECT"}
            )
        yield Case("PAD", [real(dtype, (1, 64, 64, 24)), [[0, 0], [0, 0], [0, 0], [0, 4]]])
        yield Case("PAD", [real(dtype, PHOTO), [[0, 0], [0, 0], [0, 0], [0, 1]]])
        orders = [(PHOTO, [0, 3, 1, 2]), ((1, 3, 192, 192), [0, 2, 3, 1]), (IMAGES[1], [0, 3, 1, 2])]
        orders += [((1, 128, 12, 32), [0, 2, 1, 3]), ((1, 8400, 84), [0, 2, 1]), ((1, 28, 28, 2, 58), [0, 1, 2, 4, 3])]
        yield from (Case("TRANSPOSE", [real(dtype, shape), order]) for shape, order in orders)
        for shape, axis in ((1, 40, 40, 64), 3), ((1, 512, 16), 1), (PHOTO, 3), ((1, 8400, 1), 2):
            yield Case("CONCATENATION", [real(dtype, shape)] * 2, options={"axis": axis})
        yield Case("PACK", [real(dtype, (1, 8400))] * 2, options={"axis": 2, "values_count": 2})
        yield Case("UNPACK", [real(dtype, (8400, 4))], [real(dtype)] * 4, {"axis": 1, "num": 4})
        yield Case("SPLIT", [3, real(dtype, IMAGES[1])], [real(dtype)] * 2, {"num_splits": 2})
        yield Case("SLICE", [real(dtype, (1, 80, 80, 64)), [0, 0, 0, 32], [1, 80, 80, 32]])
        yield Case("SLICE", [real(dtype, (1, 8400, 6)), [0, 0, 0], [1, 8400, 4]])
        yield Case("STRIDED_SLICE", [real(dtype, PHOTO), [0] * 4, PHOTO, [1, 2, 2, 1]])
        yield Case("RESHAPE", [real(dtype, IMAGES[1]), [1, -1, 96]])
        yield from (Case("REVERSE_V2", [real(dtype, shape), [axis]]) for shape, axis in ((TOKENS, 1), (PHOTO, 3)))
        yield Case("TILE", [real(dtype, (1, 1, 384)), [1, 128, 1]])
        yield Case("GATHER", [constant(real(dtype, (2000, 384))), real(I32, ROW)], [real(dtype)], remark=str(dtype))
        yield Case("GATHER", [real(dtype, (8400, 4)), real(I32, (300,))])
        yield Case("GATHER_ND", [real(dtype, (64, 64, 34)), real(I32, (17, 2))])
        for shape, side in ((1, 33, 33, 21), 257), ((1, 24, 24, 48), 48), ((1, 64, 64, 1), 256), (PHOTO, 96):
            for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
                yield Case(name, [real(dtype, shape), [side, side]], options={"half_pixel_centers": True})


def subnormal_cases() -> Iterator[Case]:
    """As a signal that has died away gives them, and weights that training has let decay."""
    tiny = -_SUBNORMAL, _SUBNORMAL
    for case in (
        layer("CONV_2D", F32, IMAGES[1], (24, 1, 1, 96), **window(1)),
        layer("FULLY_CONNECTED", F32, (1, 512), (512, 512)),
    ):
        x, w, bias = case.operands
        yield replace(case, span=tiny, remark="on subnormal numbers")
        yield replace(case, operands=[x, constant(w, tiny), bias], remark="with subnormal weights")
    yield Case("MUL", [real(F32, TOKENS), constant(real(F32, (384,)))], span=tiny, remark="on subnormal numbers")
    yield Case("SOFTMAX", [real(F32, TOKENS)], options={"beta": 1.0}, span=(-100, 0), remark="to subnormal numbers")


FAMILIES = {
    "layers and matrix products": weighted_cases,
    "element-wise": elementwise_cases,
    "reductions, pools, softmax and ranking": reducing_cases,
    "moving and resizing": moving_cases,
    "subnormal floats": subnormal_cases,
}


def all_cases() -> list[Case]:
    return [replace(case, family=name) for name, cases in FAMILIES.items() for case in cases()]


def is_right(actual: Array, expected: Array) -> bool:
    """By the numeric contract."""
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    return np.allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max() + np.finfo(np.float32).tiny)


def time_case(case: Case, seconds: float, rounds: int) -> tuple[float, float, float] | None:
    """Our seconds, LiteRT's and the speed-up; None if our result is wrong."""
    model, rng = case.model(), np.random.default_rng(0)
    inputs = [sample(tensor, rng, case.span) for tensor in case.inputs]
    network, expected = nnkiln.compile(model, threads=1, strict=True), nnkiln.compile(model, "reference").run(*inputs)
    if not all(map(is_right, network.run(*inputs), expected)):
        return None
    calls = {"ours": lambda: network.run(*inputs), "theirs": litert_call(model, inputs, 1)}
    ours, theirs = interleave(calls, seconds, rounds, time.thread_time).values()
    if ours.speedup_over(theirs).median < _CLOSE:
        ours, theirs = interleave(calls, _LONGER * seconds, _LONGER * rounds, time.thread_time).values()
    return ours.seconds.median, theirs.seconds.median, ours.speedup_over(theirs).median


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", metavar="WORD", help="time only the cases with one in their description")
    parser.add_argument("--all", action="store_true", help="print each case")
    parser.add_argument("--seconds", type=float, default=0.015, help="for each runtime and case")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    rows, ratios, status = [], defaultdict(list), 0
    for case in all_cases():
        if any(word in f"{case.name} {case}" for word in arguments.only or [""]):
            if (figures := time_case(case, arguments.seconds, arguments.rounds)) is None:
                print(f"{case.name} {case}: nnkiln disagrees with the reference", file=sys.stderr)
                status = 1
                continue
            ours, theirs, ratio = figures
            ratios[case.family].append(ratio)
            if arguments.all or ratio < 1:
                rows.append((case.name, case, f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", f"{ratio:.2f}×"))
    summaries = (
        (family, len(each), f"{statistics.geometric_mean(each):.2f}×", f"{min(each):.2f}×", sum(r < 0.9 for r in each))
        for family, each in ratios.items()
    )
    print(f"{cpu_name()}, {chosen_isa().name}, against {litert_title()}.\n")
    print(table(["operators", "cases", "geometric mean", "least", "below 0.9×"], summaries), end="\n\n")
    print(table(["operator", "case", "nnkiln µs", "LiteRT µs", "against LiteRT"], rows, texts=2))
    return status


if __name__ == "__main__":
    sys.exit(main())
