"""Float models and samples for the quantiser's tests."""

import warnings
from dataclasses import replace

import numpy as np

import nnkiln
from nnkiln.graph import Signature
from support.flow import floats, graph
from support.models import f32, model_of

SAME = {"padding": "SAME", "stride_h": 1, "stride_w": 1}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def layer(b, name, x, weights, activation="NONE", bias=None, **options):
    channels = weights.shape[3 if name == "DEPTHWISE_CONV_2D" else 0]
    bias = floats(b, normal(channels) / 10 if bias is None else bias)
    return b.apply(name, x, floats(b, weights), bias, fused_activation_function=activation, **options)


def dense(b, x, channels, activation="NONE", seed=0):
    depth = b.tensors[x].shape[-1]
    return layer(
        b, "FULLY_CONNECTED", x, normal(channels, depth, seed=seed) / depth**0.5, activation, keep_num_dims=True
    )


def signed(inputs, build, **more):
    """A model of one subgraph, with a signature."""
    main = graph(inputs, build)
    ends = ({f"{role}{at}": n for at, n in enumerate(ns)} for role, ns in (("x", main.inputs), ("y", main.outputs)))
    return replace(model_of(main, signatures=(Signature("serve", 0, *ends),)), **more)


def small_cnn(**more):
    def build(b, x):
        x = b.apply("RELU", layer(b, "CONV_2D", x, normal(16, 3, 3, 3) / 5, **SAME))
        y = layer(b, "DEPTHWISE_CONV_2D", x, normal(1, 3, 3, 32) / 3, "RELU6", depth_multiplier=2, **SAME)
        x = b.apply("ADD", x, layer(b, "CONV_2D", y, normal(16, 1, 1, 32) / 6, **SAME))
        x = b.apply("AVERAGE_POOL_2D", x, **SAME | {"padding": "VALID"}, filter_height=16, filter_width=16)
        return dense(b, dense(b, b.apply("RESHAPE", x, b.constant(np.int32([1, 16]))), 64, "RELU"), 10)

    return signed([f32(1, 16, 16, 3)], build, **more)


def samples_for(model, count=60, seed=0):
    """Each float input has a part that all its elements share, as real data does."""
    random, main = np.random.default_rng(seed), model.subgraphs[0]

    def sample(x):
        values = random.normal(size=x.shape) + random.normal() if x.dtype.is_float else random.integers(0, 2, x.shape)
        return np.asarray(values, x.dtype.numpy)

    return [tuple(sample(main.tensors[number]) for number in main.inputs) for _ in range(count)]


def quietly(*arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", nnkiln.QuantizationWarning)
        return nnkiln.quantize(*arguments, threads=1, **options)


def error_of(result, model, samples):
    """The worst output's, on the reference back end."""
    networks = [nnkiln.compile(each, "reference") for each in (result, model)]
    actual, expected = (map(np.stack, zip(*(net.run(*x) for x in samples), strict=True)) for net in networks)
    return max(
        np.linalg.norm((y - x).ravel()) / np.linalg.norm(x.ravel()) for y, x in zip(actual, expected, strict=True)
    )


def types_of(model, name, position=None):
    """Of the first output, or of an input, of each operator of that name."""
    pairs = ((g, op) for g in model.subgraphs for op in g.operators if op.name == name)
    return [str(g.tensors[op.outputs[0] if position is None else op.inputs[position]].dtype) for g, op in pairs]
