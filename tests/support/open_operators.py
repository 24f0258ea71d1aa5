"""The operators of convolutional nets and transformers, with open sizes and the arithmetic on those."""

from dataclasses import replace

import numpy as np

import nnkiln
from nnkiln.graph import DType
from support.flow import floats, ints
from support.guard import guarded, guarded_garbage
from support.layers import window
from support.models import boolean, f32, i8, i32, i64, random_array, weights
from support.oracle import assert_matches

# What N, H and W stand for in turn: a batch, and two sides or lengths.
SIZES = [(1, 4, 4), (2, 5, 7), (1, 16, 33), (3, 9, 4), (5, 37, 6)]
N, H, W = -1, -2, -3


def opened(like, *shape):
    return like.with_shape(shape)


def shape_of(b, x):
    return b.apply("SHAPE", x, like=i32(), out_type=DType.INT32)


def size_of(b, x, axis):
    return b.apply("STRIDED_SLICE", shape_of(b, x), *(ints(b, [n]) for n in (axis, axis + 1, 1)), shrink_axis_mask=1)


def vector(b, *parts):
    """Each part is a number, or the index of a scalar in a list."""
    scalars = [part[0] if isinstance(part, list) else ints(b, part) for part in parts]
    return b.apply("PACK", *scalars, values_count=len(scalars), axis=0)


def positions(b, x, axis=1):
    return b.apply("RANGE", ints(b, 0), size_of(b, x, axis), ints(b, 1))


def filters(b, *shape, like=f32):
    return b.add(weights(like(*shape)))


def hybrid(*shape):
    return i8(*shape, scale=0.01, span=(-127, 127))


def causal_mask(b, x):
    at = positions(b, x)
    mask = b.apply("LESS_EQUAL", at, b.apply("EXPAND_DIMS", at, ints(b, 1)), like=boolean())
    return b.apply("SELECT_V2", mask, b.apply("BATCH_MATMUL", x, x, adj_y=True), floats(b, -9), like=f32())


def shifted(b, x):
    """x[:, :length - 1] + x[:, 1:]"""
    end = vector(b, 0, [b.apply("SUB", size_of(b, x, 1), ints(b, 1))], 0)
    early = b.apply("STRIDED_SLICE", x, ints(b, [0, 0, 0]), end, ints(b, [1, 1, 1]), begin_mask=7, end_mask=5)
    return b.apply("ADD_N", early, b.apply("SLICE", x, ints(b, [0, 1, 0]), ints(b, [-1, -1, -1])))


def padded_to_blocks(b, x):
    """As TensorFlow writes a dilated convolution."""
    ends = [b.apply("FLOOR_MOD", b.apply("NEG", size_of(b, x, axis)), ints(b, 2)) for axis in (1, 2)]
    pads, crops = (
        b.apply("RESHAPE", vector(b, *(p for end in ends for p in (n, [b.apply("ADD", end, ints(b, n))]))), square)
        for square in [ints(b, [2, 2])]
        for n in (2, 0)
    )
    y = b.apply("SPACE_TO_BATCH_ND", x, ints(b, [2, 2]), pads)
    y = b.apply("CONV_2D", y, filters(b, 5, 3, 3, 3), filters(b, 5), **window(padding="VALID"))
    return b.apply("BATCH_TO_SPACE_ND", y, ints(b, [2, 2]), crops)


def conv_1d(b, x):
    y = b.apply("CONV_2D", b.apply("EXPAND_DIMS", x, ints(b, -3)), filters(b, 9, 1, 3, 8), filters(b, 9), **window())
    return b.apply("SQUEEZE", y, squeeze_dims=(-3,))


def conv_3d(b, x):
    steps = {f"{kind}_{axis}{end}": 1 for axis in "dhw" for kind, end in (("stride", ""), ("dilation", "_factor"))}
    return b.apply("CONV_3D", x, filters(b, 3, 3, 3, 3, 5), padding="SAME", **steps)


def flattened(b, x):
    """As TensorFlow writes a dense layer over a sequence."""
    outer = b.apply("GATHER", shape_of(b, x), ints(b, [0, 1]))
    rows = b.apply("RESHAPE", x, vector(b, [b.apply("REDUCE_PROD", outer, ints(b, [0]))], 8))
    y = b.apply("FULLY_CONNECTED", rows, filters(b, 5, 8, like=hybrid), filters(b, 5))
    return b.apply("RESHAPE", y, b.apply("CONCATENATION", outer, ints(b, [5]), axis=0))


def last_steps(b, x):
    """x[range(batch), length - 1]"""
    rows = positions(b, x, 0)
    last = b.apply("FILL", shape_of(b, rows), b.apply("SUB", size_of(b, x, 1), ints(b, 1)))
    return b.apply("GATHER_ND", x, b.apply("PACK", rows, last, values_count=2, axis=1))


def scattered(b, x):
    rows = b.apply("EXPAND_DIMS", b.apply("REVERSE_V2", positions(b, x, 0), ints(b, [0])), ints(b, 1))
    return b.apply("SCATTER_ND", rows, x, shape_of(b, x), like=f32())


def halves(b, x):
    sizes = vector(b, [b.apply("FLOOR_DIV", size_of(b, x, 1), ints(b, 2))], -1)
    return b.apply_many("SPLIT_V", [x, sizes, ints(b, 1)], [f32(), f32()], num_splits=2)


def to_multiple(b, x):
    extra = b.apply("FLOOR_MOD", b.apply("NEG", size_of(b, x, 1)), ints(b, 4))
    y = b.apply("PAD", x, b.apply("RESHAPE", vector(b, 0, 0, 0, [extra], 0, 0), ints(b, [3, 2])))
    return b.apply("RESHAPE", y, vector(b, [size_of(b, x, 0)], -1, 32))


def doubled(b, x):
    sides = b.apply("STRIDED_SLICE", shape_of(b, x), *(ints(b, [n]) for n in (1, 3, 1)))
    return b.apply("MUL", sides, ints(b, 2))


def upsampled(b, x):
    size = b.apply("CONCATENATION", vector(b, [size_of(b, x, 0)]), doubled(b, x), ints(b, [5]), axis=0)
    return b.apply(
        "TRANSPOSE_CONV", size, filters(b, 5, 3, 3, 3), x, like=f32(), padding="SAME", stride_h=2, stride_w=2
    )


def shuffled(b, x):
    y = b.apply("DEPTH_TO_SPACE", x, block_size=2)
    return y, b.apply("SPACE_TO_DEPTH", b.apply("NEG", y), block_size=2)


def int64_sizes(b, x):
    """As PyTorch's converter writes them."""
    sizes = b.apply("SHAPE", x, like=i64(), out_type=DType.INT64)
    batch, length, _ = b.apply_many("SPLIT", [ints(b, 0), sizes], [i64()] * 3, num_splits=3)
    wanted = b.apply("CONCATENATION", b.apply("MUL", batch, length), b.constant(np.int64([-1])), axis=0)
    return b.apply("NEG", b.apply("RESHAPE", x, b.apply("CAST", wanted, like=i32())))


def expanded(b, x):
    """PyTorch's `expand`, in which -1 keeps a size."""
    wanted = vector(b, [size_of(b, x, 0)], -1, -1)
    keeps = b.apply("EQUAL", wanted, ints(b, -1), like=boolean())
    ones = b.apply("FILL", shape_of(b, wanted), ints(b, 1))
    size = b.apply("BROADCAST_ARGS", b.apply("SELECT", keeps, ones, wanted, like=i32()), ints(b, [1, 1, 8]))
    return b.apply("CONCATENATION", b.apply("BROADCAST_TO", filters(b, 1, 1, 8), size), x, axis=1)


def longest_side(b, x):
    side = b.apply("REDUCE_MAX", b.apply("SLICE", shape_of(b, x), ints(b, [1]), ints(b, [2])), ints(b, [0]))
    return b.apply("RESIZE_BILINEAR", x, vector(b, [side], [side]), half_pixel_centers=True)


def float_sizes(b, x):
    """As a resize by a scale is written."""
    sides = b.apply("CAST", b.apply("SLICE", shape_of(b, x), ints(b, [1]), ints(b, [2])), like=f32())
    size = b.apply("CAST", b.apply("MUL", sides, floats(b, [2, 2])), like=i32())
    return b.apply("RESIZE_NEAREST_NEIGHBOR", x, size)


def instance_norm(b, x):
    centred = b.apply("SUB", x, b.apply("MEAN", x, ints(b, [1, 2]), keep_dims=True))
    return b.apply(
        "DIV", centred, b.apply("SQRT", b.apply("MEAN", b.apply("SQUARE", x), ints(b, [1, 2]), keep_dims=True))
    )


def applied(name, *constants, **options):
    return lambda b, *inputs: b.apply(name, *inputs, *(ints(b, value) for value in constants), **options)


PICTURE, SEQUENCE = opened(f32(), N, H, W, 3), opened(f32(), N, H, 8)
TOKENS = opened(i32(span=(0, 3)), N, H)
CASES = {
    "a causal mask": ([SEQUENCE], causal_mask),
    "computed ends": ([SEQUENCE], shifted),
    "the last step": ([SEQUENCE], applied("STRIDED_SLICE", [0, -1], [0, 0], [1, 1], end_mask=1, shrink_axis_mask=2)),
    "every other step": ([SEQUENCE], applied("STRIDED_SLICE", [0, 1], [0, 0], [1, 2], end_mask=3)),
    "the first steps": ([SEQUENCE], applied("STRIDED_SLICE", [0, 0], [0, 8], [1, 1], end_mask=1)),
    "backwards": ([SEQUENCE], applied("STRIDED_SLICE", [0, 0], [0, 0], [1, -1], begin_mask=3, end_mask=3)),
    "a dilated convolution": ([PICTURE], padded_to_blocks),
    "a 1-D convolution": ([SEQUENCE], conv_1d),
    "a 3-D convolution": ([opened(f32(), N, W, H, W, 3)], conv_3d),
    "a hybrid convolution": (
        [PICTURE],
        lambda b, x: b.apply("CONV_2D", x, filters(b, 5, 3, 3, 3, like=hybrid), filters(b, 5), **window()),
    ),
    "a hybrid dense layer": ([SEQUENCE], flattened),
    "gathered points": ([SEQUENCE], last_steps),
    "scattered rows": ([SEQUENCE], scattered),
    "halves": ([SEQUENCE], halves),
    "padding to a multiple": ([SEQUENCE], to_multiple),
    "a transposed convolution": ([PICTURE], upsampled),
    "a bilinear resize": ([PICTURE], lambda b, x: b.apply("RESIZE_BILINEAR", x, doubled(b, x), align_corners=True)),
    "a resize to a fixed size": ([PICTURE], applied("RESIZE_BILINEAR", [9, 9], half_pixel_centers=True)),
    "a resize to a square": ([PICTURE], longest_side),
    "depth and space": ([opened(f32(), N, H, W, 12)], shuffled),
    "int64 sizes": ([SEQUENCE], int64_sizes),
    "a class token": ([SEQUENCE], expanded),
    "an instance norm": ([PICTURE], instance_norm),
    "INSTANCE_NORM": ([PICTURE], lambda b, x: b.apply("INSTANCE_NORM", x, filters(b, 3), filters(b, 3), epsilon=0.1)),
    "RMS_NORM": ([SEQUENCE], lambda b, x: b.apply("RMS_NORM", x, filters(b, 8), epsilon=0.1)),
    "a quantised mean": ([opened(i8(scale=0.1), N, H, W, 3)], applied("MEAN", [1, 2])),
    "a quantised sum": ([opened(i8(scale=0.1), N, H, 8)], applied("SUM", [1], like=i8(scale=0.7))),
    "a quantised softmax": (
        [opened(i8(scale=0.1), N, H)],
        applied("SOFTMAX", like=i8(scale=2**-8, zero_point=-128), beta=1.0),
    ),
    "LOG_SOFTMAX": ([opened(f32(), N, H)], applied("LOG_SOFTMAX")),
    "L2_NORMALIZATION": ([opened(f32(), N, H)], applied("L2_NORMALIZATION")),
    "TOPK_V2": ([opened(f32(), N, H)], lambda b, x: b.apply_many("TOPK_V2", [x, ints(b, 3)], [f32(), i32()])),
    "a sort": ([opened(f32(), N, H)], lambda b, x: b.apply_many("TOPK_V2", [x, size_of(b, x, 1)], [f32(), i32()])),
    "ARG_MAX": ([SEQUENCE], applied("ARG_MAX", 1, like=i32(), output_type=DType.INT32)),
    "an embedding": ([TOKENS], lambda b, x: b.apply("GATHER", filters(b, 4, 8), x)),
    "EMBEDDING_LOOKUP": (
        [TOKENS],
        lambda b, x: b.apply("EMBEDDING_LOOKUP", b.apply("RESHAPE", x, ints(b, [-1])), filters(b, 4, 8), like=f32()),
    ),
    "a position embedding": (
        [SEQUENCE],
        lambda b, x: b.apply("ADD", x, b.apply("GATHER", filters(b, 99, 8), positions(b, x))),
    ),
    "a batched gather": ([SEQUENCE, TOKENS], applied("GATHER", axis=1, batch_dims=1)),
    "the first token": ([SEQUENCE], applied("GATHER", 0, axis=1)),
    "ONE_HOT": (
        [TOKENS],
        lambda b, x: b.apply("ONE_HOT", x, size_of(b, x, 1), floats(b, 1), floats(b, 0), like=f32(), axis=-1),
    ),
    "CUMSUM": ([SEQUENCE], applied("CUMSUM", 1)),
    "TILE": ([SEQUENCE], lambda b, x: b.apply("TILE", x, vector(b, 2, [size_of(b, x, 0)], 1))),
    "MIRROR_PAD": ([PICTURE], applied("MIRROR_PAD", [[0, 0], [2, 2], [3, 1], [0, 0]], mode="REFLECT")),
    "REVERSE_SEQUENCE": ([SEQUENCE, opened(TOKENS, N)], applied("REVERSE_SEQUENCE", seq_dim=1, batch_dim=0)),
    "a masked select": ([opened(boolean(), N), SEQUENCE, SEQUENCE], applied("SELECT", like=f32())),
    "a masked mean": (
        [SEQUENCE, opened(f32(), N, H, 1)],
        lambda b, x, m: b.apply("SUM", b.apply("MUL", x, m), ints(b, [1])),
    ),
    "ADD_N": ([SEQUENCE, SEQUENCE], applied("ADD_N")),
    "MATRIX_DIAG": ([opened(f32(), N, H)], applied("MATRIX_DIAG")),
    "a cache that grows": ([SEQUENCE, opened(f32(), N, W, 8)], applied("CONCATENATION", axis=1)),
    "a cache that is updated": (
        [opened(f32(), N, 70, 8), SEQUENCE, i32(3, span=(0, 50))],
        applied("DYNAMIC_UPDATE_SLICE"),
    ),
    "cross attention": ([SEQUENCE, opened(f32(), N, W, 8)], applied("BATCH_MATMUL", adj_y=True)),
    "MAX_POOL_2D": (
        [PICTURE],
        applied("MAX_POOL_2D", filter_height=2, filter_width=2, **window(stride=(2, 2), dilation=None)),
    ),
    "a local response": ([PICTURE], applied("LOCAL_RESPONSE_NORMALIZATION", radius=1, bias=1.0, alpha=1.0, beta=0.5)),
    "RFFT2D": ([opened(f32(), N, H, 1, 16)], applied("RFFT2D", [1, 16], like=replace(f32(), dtype=DType.COMPLEX64))),
    "UNPACK": ([PICTURE], lambda b, x: b.apply_many("UNPACK", [b.apply("NEG", x)], [f32()] * 3, num=3, axis=3)),
}


def at(tensor, sizes):
    return tensor.with_shape(tuple(sizes[~size] if size < 0 else size for size in tensor.shape))


def in_a_file(tensor):
    return replace(at(tensor, (2, 8, 8)), shape_signature=tuple(max(size, -1) for size in tensor.shape))


def check_sizes(model, inputs, backend="cpu"):
    net, reference = nnkiln.compile(model, backend, threads=1, strict=True), nnkiln.compile(model, "reference")
    rng = np.random.default_rng(0)
    for sizes in SIZES:
        arrays = [random_array(at(tensor, sizes), rng) for tensor in inputs]
        expected = reference.run(*arrays)
        results = net.run(*map(guarded, arrays), out=list(map(guarded_garbage, expected)))
        for actual, wanted in zip(results, expected, strict=True):
            assert_matches(actual, wanted, what=f"at {sizes}")
