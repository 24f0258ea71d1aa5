"""Small networks to run at many sizes."""

from dataclasses import replace

import numpy as np

import nnkiln
from nnkiln.graph import DType
from support import assert_matches, i32, model_of, random_array
from support.flow import graph, ints
from support.guard import guarded, guarded_garbage
from support.layers import SCHEMES, activations, layer, window

PICTURES = [(1, 1, 1), (1, 2, 3), (2, 5, 7), (1, 11, 12), (3, 13, 1), (1, 6, 25), (1, 17, 49)]
SENTENCES = [(1, 1), (2, 3), (1, 7), (1, 12), (3, 13), (1, 16), (1, 17), (2, 37)]


def weighted(b, scheme, name, x, shape, **options):
    _, w, bias, y = layer(scheme, b.tensors[x], shape, axis=3 * ("DEPTHWISE" in name), seed=x)
    y = replace(y, quantization=y.quantization and replace(y.quantization, zero_points=np.array([y.dtype.limits[0]])))
    return b.apply(name, x, b.add(w), b.add(bias), like=y, **options)


def mobile(scheme):
    """Large enough in its file for its layers to be chained by rows."""

    def build(b, x):
        x = weighted(b, scheme, "CONV_2D", x, (16, 3, 3, 3), **window(activation="RELU"))
        x = weighted(b, scheme, "CONV_2D", x, (96, 1, 1, 16), **window(activation="RELU"))
        x = weighted(b, scheme, "DEPTHWISE_CONV_2D", x, (1, 3, 3, 96), depth_multiplier=1, **window(stride=(2, 2)))
        x = weighted(b, scheme, "CONV_2D", x, (144, 1, 1, 96), **window(activation="RELU"))
        x = b.apply("AVERAGE_POOL_2D", x, filter_height=3, filter_width=3, **window(stride=(2, 2), dilation=None))
        x = weighted(b, scheme, "CONV_2D", x, (40, 1, 1, 144), **window())
        return x, b.apply("MEAN", x, ints(b, [1, 2]))

    return model_of(graph([activations(SCHEMES[scheme].input, 1, 112, 112, 3)], build))


def attention(scheme):
    """With an open length, and the arithmetic on it that converters write."""
    dtype = SCHEMES[scheme].input

    def build(b, x):
        shape = b.apply("SHAPE", x, like=i32(), out_type=DType.INT32)
        outer = b.apply("STRIDED_SLICE", shape, *(ints(b, [n]) for n in (0, 2, 1)))
        by_head = b.apply("CONCATENATION", outer, ints(b, [4, 8]), axis=0)
        q, k, v = (
            b.apply("TRANSPOSE", b.apply("RESHAPE", projected, by_head), ints(b, [0, 2, 1, 3]))
            for projected in (
                weighted(b, scheme, "FULLY_CONNECTED", b.apply("RESHAPE", x, shape), (32, 32), keep_num_dims=True)
                for _ in "qkv"
            )
        )
        scores = b.apply("BATCH_MATMUL", q, k, like=activations(dtype, reach=20), adj_y=True)
        shares = b.apply("SOFTMAX", scores, like=activations(dtype, reach=0.5 / 1.03, zero_point=-128), beta=0.3)
        mixed = b.apply("TRANSPOSE", b.apply("BATCH_MATMUL", shares, v, like=b.tensors[v]), ints(b, [0, 2, 1, 3]))
        return b.apply("RESHAPE", mixed, shape)

    return model_of(graph([replace(activations(dtype, 1, 1, 32), shape_signature=(-1, -1, 32))], build))


def residual(scheme):
    def build(b, x):
        return weighted(b, scheme, "CONV_2D", x, (32, 3, 3, 32), **window(activation="RELU"))

    return model_of(graph([activations(SCHEMES[scheme].input, 1, 40, 40, 32)], build))


def check_sizes(net, model, outer_sizes):
    reference, rng = nnkiln.compile(model, "reference"), np.random.default_rng(0)
    stated = model.subgraphs[0].tensors[0]
    for sizes in outer_sizes:
        x = random_array(stated.with_shape((*sizes, stated.shape[-1])), rng)
        expected = reference.run(x)
        for actual, wanted in zip(net.run(guarded(x), out=list(map(guarded_garbage, expected))), expected, strict=True):
            assert_matches(actual, wanted, atol=1e-4, what=f"at {sizes}")  # several layers deep
    return {row.kernel for row in net.profile(x, runs=1).rows}
