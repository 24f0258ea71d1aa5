"""Layers share functions and launches."""

import importlib
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support import check, f32, i32, model_of, opencl, single_op
from support.flow import graph
from support.layers import separable

import nnkiln
from nnkiln.backends.opencl import OpenClBackend, backend
from nnkiln.backends.opencl.image import launches_in
from nnkiln.backends.opencl.sharing import shared
from nnkiln.backends.opencl.writer import KernelCode
from nnkiln.graph import DType, Tensor
from nnkiln.ops.builder import GraphBuilder


class Generated(Exception):
    """With the image, before the driver sees it."""


@pytest.fixture
def image_of(monkeypatch):
    def stop(self, image, code):
        raise Generated(image)

    def generate(model):
        with pytest.raises(Generated) as stopped, monkeypatch.context() as patch:
            patch.setattr(OpenClBackend, "_build", stop)
            nnkiln.compile(model, "opencl", strict=True)
        return stopped.value.args[0]

    return generate


def test_a_kernels_arguments_fit_in_the_least_room_that_opencl_promises(image_of):
    image = image_of(single_op("ADD_N", [i32(8)] * 200, i32()))
    kernels = re.findall(r"\nvoid \w+\((.*)\) \{", image.source)
    assert max(sum(8 if "*" in parameter else 4 for parameter in each.split(",")) for each in kernels) <= 1024


def code(*lines, numbers=()):
    parameters = "(int number" + "".join(f", int n{at}" for at in range(len(numbers)))
    definition = "\n".join([f"{parameters}, __global uchar *restrict own0, uint from0) {{", *lines, "}"])
    return KernelCode("map", definition, (), numbers, (), 1, 1, (), 0)


def test_numbers_that_differ_become_arguments():
    first, second = shared(
        [
            code(
                "int v1 = v0 * 24 - 5;",
                "float v2 = v3.s0 * 1e-05f + 24;",
                "v4 = mul_hi(v1, 4000000000u);",
                numbers=(9,),
            ),
            code("int v1 = v0 * 7 + 5;", "float v2 = v3.s0 * (-2.0f) + 7;", "v4 = mul_hi(v1, 3u);", numbers=(8,)),
        ]
    )
    assert first.definition == second.definition
    assert "int n0, int s0, int s1, int s2, int s4, __global" in first.definition
    assert "v0 * s0 + s1;\nfloat v2 = v3.s0 * as_float(s2) + s0;\nv4 = mul_hi(v1, (uint)s4);" in first.definition
    small, large = np.float32([1e-5, -2]).view(np.int32)
    assert (first.numbers, second.numbers) == ((9, 24, -5, small, 4000000000 - 2**32), (8, 7, 5, large, 3))


@pytest.mark.parametrize(
    "line",
    [
        "  float b0[{}];",
        "  __local int b0[{}] __attribute__((aligned(32)));",
        "  for (int v0 = 0; v0 < {}; ++v0) v1 += v0;",
        "  #pragma unroll {}",
        "  int v1 = (int)((uint)v0 / (uint){});",
        "  long v1 = v0 + (long)500000000{};",
        "  double v1 = v0 * 1e-0{};",
        "  float v1 = v0.s{};",
    ],
)
def test_what_a_compiler_must_know_stays_in_the_text(line):
    codes = [code(line.format(number)) for number in (2, 3)]
    assert shared(codes) == codes


def test_layers_of_other_sizes_run_right_on_one_function(built):
    def layers(b, x):
        for channels, activation in (12, "RELU6"), (28, "RELU_N1_TO_1"), (20, "RELU6"), (40, "RELU6"), (8, "RELU6"):
            rng, depth = np.random.default_rng(channels), b.tensors[x].shape[-1]
            constants = (b.constant(rng.normal(0, 0.3, s).astype(np.float32)) for s in ((channels, depth), channels))
            x = b.apply("FULLY_CONNECTED", x, *constants, fused_activation_function=activation)
        return x

    check(model_of(graph([f32(70, 16)], layers)))
    assert built[0].count("__kernel") == 3  # the first and the last take the caller's arrays


def test_a_depthwise_filter_that_is_read_again_is_stored(image_of):
    model = separable(DType.FLOAT32, (1, 4, 4, 8), (3, 3), 1, 12)
    [subgraph] = model.subgraphs
    both = model_of(replace(subgraph, outputs=(*subgraph.outputs, subgraph.operators[0].outputs[0])))
    assert [len(image_of(each).kernels) for each in (model, both)] == [1, 2]
    check(both)


def test_a_wide_projection_is_not_fed(image_of):
    assert len(image_of(separable(DType.FLOAT32, (1, 4, 4, 8), (5, 5), 1, 512)).kernels) == 2


@pytest.mark.parametrize(("side", "channels", "launches"), [(40, 128, 3), (40, 8, 1), (512, 128, 1)])
def test_winograd_is_for_deep_layers_whose_planes_are_not_huge(side, channels, launches, image_of, monkeypatch):
    opencl.pretend(monkeypatch, opencl.as_gpu)
    b = GraphBuilder()
    x, weights = b.input(Tensor("", DType.FLOAT32, (1, side, side, channels))), np.ones((channels, 3, 3, channels), "f")
    assert len(image_of(model_of(b.finish(b.apply("CONV_2D", x, b.constant(weights), None)))).kernels) == launches


DEVICES = {
    "cpu": (lambda device: replace(device, kind="cpu", compute_units=2, has_local_memory=False), 54_000),
    "phone": (opencl.as_gpu, 90_000),
    "card": (partial(opencl.as_gpu, compute_units=132, local_bytes=49152, group_items=1024), 90_000),
}


@pytest.mark.parametrize("device", DEVICES)
def test_mobilenet_has_few_launches_and_a_short_source(device, image_of, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    change, most_bytes = DEVICES[device]
    opencl.pretend(monkeypatch, change)
    image = image_of(importlib.import_module("gpu_networks").Network("MobileNetV2", 1).model)
    assert len(list(launches_in(image.commands))) <= 40
    assert len(image.source) <= most_bytes


def test_only_a_model_with_integers_waits_for_the_known_answers(image_of, monkeypatch):
    monkeypatch.setattr(backend, "_miscompiled_operator", lambda index: "ADD")
    image_of(separable(DType.FLOAT32, (1, 4, 4, 8), (3, 3), 1, 8))
    with pytest.raises(nnkiln.BackendError, match="wrong result for ADD"):
        image_of(separable(DType.INT8, (1, 4, 4, 8), (3, 3), 1, 8))
