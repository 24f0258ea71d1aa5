"""Whole models between the formats: what is kept, what is left alone, and who runs the result."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support import assert_matches, const, corpus, f32, i8, model_of, run_litert, single_op, weights
from support.conversions import RESOLVERS, check_converted, operator_names
from support.extras import folder_of
from support.flow import assign, counted_loop, graph
from support.graphs import everything, plain

import nnkiln
from nnkiln.formats import converting
from nnkiln.graph import Signature
from nnkiln.tools.compare.forms import differences
from nnkiln.transform.litert.versions import version_of

FLOAT_CIRCLES = ["cnn", "encoder_block", "instance_norm_net", "llama_block", "mlp_dynamic_batch", "rms_norm"]


def normalized(b, x):
    return b.apply("RMS_NORM", x, b.add(weights(f32(4))), epsilon=1e-3)


def test_a_rewrite_keeps_everything_around_it():
    model = everything()
    subgraph = graph([f32(2, 4), f32(2, 4)], lambda b, x, y: [b.apply("NEG", y), normalized(b, x), *assign(b, "v", y)])
    signature = Signature("normal", 2, {"y": 1, "x": 0}, {"z": subgraph.outputs[1]})
    model = replace(model, subgraphs=(*model.subgraphs, subgraph), signatures=(*model.signatures, signature))
    converted, lacking = converting.convert(model).model, converting.convert(model).lacking
    assert [text[:26] for text in lacking] == ["a form of FULLY_CONNECTED ", "the custom operator 'Mine'"]
    assert (converted.metadata, converted.files) == (model.metadata, model.files)
    assert plain(converted.subgraphs[0].tensors) == plain(model.subgraphs[0].tensors)
    assert converted.subgraphs[0].operators[1].custom_options == model.subgraphs[0].operators[1].custom_options
    assert "ASSIGN_VARIABLE" in operator_names(converted)
    named = converted.subgraphs[2].tensors[converted.signatures[2].outputs["z"]]
    assert plain(named) == plain(subgraph.tensors[subgraph.outputs[1]])


def test_operators_within_a_loop_are_rewritten():
    check_converted(counted_loop([f32(2, 4)], lambda b, _, x: [normalized(b, x)], count=3))


def test_circle_keeps_its_own_operators():
    model = model_of(graph([f32(2, 4)], normalized))
    assert converting.convert(model, "circle").model is model


def test_an_operator_that_nnkiln_lacks_is_refused_and_the_old_file_stays(tmp_path):
    (tmp_path / "m.tflite").write_bytes(b"old")
    with pytest.raises(nnkiln.UnsupportedError, match="TFLite has no operator BCQ_GATHER"):
        nnkiln.save(single_op("BCQ_GATHER", [f32(1)], f32()), tmp_path / "m.tflite")
    with pytest.raises(nnkiln.ModelError, match=r"RMS_NORM.*each of 3 channel"):
        nnkiln.save(single_op("RMS_NORM", [f32(2, 3), f32(2)], f32()), tmp_path / "m.tflite")
    assert (tmp_path / "m.tflite").read_bytes() == b"old"


@pytest.mark.parametrize(
    ("model", "version"),
    [
        (single_op("CONV_2D", [f32(1, 1, 1, 4), f32(2, 1, 1, 4), f32(2)], f32()), 1),
        (single_op("CONV_2D", [f32(1, 1, 1, 4), f32(2, 1, 1, 2), f32(2)], f32()), 6),
        (single_op("CONV_2D", [f32(1, 1, 1, 4), i8(2, 1, 1, 4, scale=[1, 2]), f32(2)], f32()), 5),
        (single_op("DEPTHWISE_CONV_2D", [f32(1, 3, 3, 1), f32(1, 2, 2, 1), f32(1)], f32(), dilation_h_factor=2), 2),
        (single_op("FULLY_CONNECTED", [f32(1, 4), f32(2, 4), f32(2)], f32(), keep_num_dims=True), 5),
        (single_op("TRANSPOSE", [f32(1, 1, 1, 1, 1), const([0, 1, 2, 3, 4])], f32()), 4),
        (single_op("SPLIT", [const(0), i8(2, scale=1)], [i8(scale=1)] * 2, num_splits=2), 2),
    ],
)
def test_versions(model, version):
    main = model.subgraphs[0]
    assert version_of(main.operators[0], main.tensors) == version


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::nnkiln.ConversionWarning")
@pytest.mark.parametrize("name", corpus.cases(corpus.MANIFEST))
def test_a_real_model_comes_back_from_circle_as_it_was(name, tmp_path):
    model = original = nnkiln.load(corpus.path(name))
    for suffix in ("circle", "tflite"):
        nnkiln.save(model, tmp_path / f"m.{suffix}")
        model = nnkiln.load(tmp_path / f"m.{suffix}")
    assert plain(model) == plain(original)


@pytest.mark.parametrize("name", corpus.cases([*FLOAT_CIRCLES, "linear_w4a16", "linear_w8a8"]))
def test_samsungs_models_run_in_stock_litert(name, tmp_path):
    original, arrays = nnkiln.load(corpus.path(name)), np.load(corpus.CIRCLE / f"{name}.npz")
    nnkiln.save(original, tmp_path / "m.tflite")
    for resolver in RESOLVERS:
        for position, y in enumerate(run_litert((tmp_path / "m.tflite").read_bytes(), [arrays["input_0"]], resolver)):
            assert_matches(y, arrays[f"output_{position}"], steps=1)  # the tolerance that comes with them
    assert all(each.is_acceptable for each in differences(original, nnkiln.load(tmp_path / "m.tflite")))


def cnn(b, x):
    def constants(*shapes):
        return [b.add(weights(f32(*shape, span=(-0.5, 0.5)), len(b.tensors))) for shape in shapes]

    window = {"padding": "SAME", "stride_h": 1, "stride_w": 1}
    x = b.apply("CONV_2D", x, *constants((8, 3, 3, 3), (8,)), fused_activation_function="RELU", **window)
    x = b.apply("ADD", x, b.apply("DEPTHWISE_CONV_2D", x, *constants((1, 3, 3, 8), (8,)), depth_multiplier=1, **window))
    x = b.apply("MAX_POOL_2D", x, padding="VALID", stride_h=2, stride_w=2, filter_height=2, filter_width=2)
    x = b.apply("RESHAPE", x, b.add(const([1, 128])))
    return b.apply("SOFTMAX", b.apply("FULLY_CONNECTED", x, *constants((5, 128), (5,))), beta=0.1)


ONERT = """
import sys, numpy, onert
numpy.save("y.npy", onert.infer.session(sys.argv[1], "cpu").infer([numpy.load("x.npy")])[0])
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m.circle", "m.nnpackage", "m.tflite"])
def test_onert_runs_what_we_write(name, tmp_path):
    folder_of("onert", extra="onert")
    model = converting.from_nnapi(model_of(graph([f32(1, 8, 8, 3)], cnn)))  # which states ADD's options
    x = np.random.default_rng(0).random((1, 8, 8, 3), np.float32)
    nnkiln.save(model, tmp_path / name)
    np.save(tmp_path / "x.npy", x)
    subprocess.run([sys.executable, "-c", ONERT, name], cwd=tmp_path, check=True)  # it exits on any error
    assert_matches(np.load(tmp_path / "y.npy").reshape(1, 5), run_litert(model, [x])[0])
