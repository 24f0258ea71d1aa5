"""Every real model, on every back end, within the numeric contract."""

from functools import cache

import numpy as np
import pytest
from support import BACKENDS, COMPILED, corpus, signals, wide
from support.oracle import invoke, litert_interpreter

import nnkiln
from nnkiln.formats import serialize
from nnkiln.graph.errors import filtered_warnings

pytestmark = pytest.mark.slow

RUNNABLE = corpus.cases(name for name in corpus.MANIFEST if name != "refuse_edgetpu")
EXPORTED = corpus.cases(sorted(path.stem for path in corpus.CIRCLE.glob("*.circle")))
RELATIVE = 1e-4  # of an output's largest magnitude
GROWING = {"one_while"}  # its body changes a carried tensor's shape


def compiled(model, backend, **options):
    with filtered_warnings("ignore", nnkiln.FallbackWarning):
        return nnkiln.compile(model, backend, **options)


def inputs_for(name, network, run):
    """Real data where there is some: on noise, near ties decide what a detector gives."""
    answers = corpus.MANIFEST[name].get("known_answers", [])
    if answers:
        return [corpus.known_input(answers[run % len(answers)], network.inputs[0].dtype)]
    rng = np.random.default_rng(run)

    def noise(info):
        if info.dtype.kind == "f":
            return rng.uniform(-1, 1, info.shape)
        if info.quantization:
            return rng.integers(np.iinfo(info.dtype).min, np.iinfo(info.dtype).max, info.shape, endpoint=True)
        return rng.integers(0, 1 if info.dtype.kind == "b" else 16, info.shape)

    return [np.asarray(noise(info), info.dtype) for info in network.inputs]


def runs_of(name):
    return 3 if corpus.MANIFEST[name]["stateful"] else 1


@cache
def reference_runs(name):
    network = compiled(corpus.path(name), "reference")
    inputs = [inputs_for(name, network, run) for run in range(runs_of(name))]
    return [(arrays, network.run(*arrays)) for arrays in inputs]


def tolerance_of(name):
    """A hybrid model quantises computed floats, whose last bit may move the result by a step.

    Its kernels are checked on equal inputs elsewhere; here it must be as near as LiteRT's two paths are to each other.
    """
    entry = corpus.MANIFEST[name]
    if entry["kind"] != "hybrid":
        return RELATIVE
    return min(output["relative"] for output in entry["litert"]["xnnpack_vs_reference"])


def assert_within_contract(actual, expected, relative=RELATIVE):
    assert [(array.dtype, array.shape) for array in actual] == [(array.dtype, array.shape) for array in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        if ours.dtype.kind == "f":
            limit = relative * np.abs(theirs).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=limit)
        else:
            np.testing.assert_array_equal(ours, theirs)


def assert_known_answers(name, network):
    for answer in corpus.MANIFEST[name].get("known_answers", []):
        network.reset()
        corpus.assert_known_answer(answer, network.run(corpus.known_input(answer, network.inputs[0].dtype)))


@pytest.mark.parametrize(
    "name", corpus.cases(name for name in corpus.MANIFEST if name not in ("refuse_edgetpu", "one_while"))
)
def test_the_reference_agrees_with_litert(name):
    entry = corpus.MANIFEST[name]
    # LiteRT reads neither Circle nor one file's wrong field, but it reads the same models as nnkiln writes them.
    contents = corpus.path(name).read_bytes() if entry["litert"]["runs"] else serialize(nnkiln.load(corpus.path(name)))
    interpreter = litert_interpreter(contents, "AUTO" if name == "selfie_segment_f16" else "BUILTIN_REF")
    for inputs, outputs in reference_runs(name):
        assert_within_contract(outputs, invoke(interpreter, inputs), tolerance_of(name))


@pytest.mark.parametrize(
    "name", corpus.cases(name for name in corpus.MANIFEST if "known_answers" in corpus.MANIFEST[name])
)
def test_the_reference_gives_the_known_answers(name):
    assert_known_answers(name, compiled(corpus.path(name), "reference"))


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize("name", RUNNABLE)
def test_compiled_code_agrees_with_the_reference(name, backend):
    network = compiled(corpus.path(name), backend)
    for inputs, outputs in reference_runs(name):
        assert_within_contract(network.run(*inputs), outputs, tolerance_of(name))
    assert_known_answers(name, network)
    fallen = {place.op for place in network.placement if place.backend != backend}
    assert not fallen
    assert name in GROWING or network._engine.prepare().whole


# A hybrid model's steps and a codebook's near ties leave no tolerance to test against.
CONTINUOUS = corpus.cases(
    name
    for name, entry in corpus.MANIFEST.items()
    if entry["litert"]["runs"] and entry["kind"] != "hybrid" and name != "lyra_quantizer_f32"
)


@pytest.mark.parametrize("name", CONTINUOUS)
def test_silence_flat_pictures_tones_and_outliers(name):
    model, rng, entry = nnkiln.load(corpus.path(name)), np.random.default_rng(0), corpus.MANIFEST[name]
    reference, network = compiled(model, "reference"), compiled(model, "cpu")
    has_float64 = entry["kind"] in ("float32", "float16") and not entry["stateful"]
    for kind in signals.KINDS:
        inputs = inputs_for(name, network, 0)
        inputs[0] = signals.signal(kind, network.inputs[0], rng)
        results, expected = network.run(*inputs), reference.run(*inputs)
        if not has_float64:
            assert_within_contract(results, expected)
            continue
        for result, wanted, exact in zip(results, expected, wide.run_in_float64(model, inputs), strict=True):
            assert wide.excess(result, wanted, exact) <= 1, kind


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", EXPORTED)
def test_exported_circle_models_agree_with_pytorch(name, backend):
    network, saved = compiled(corpus.path(name), backend, strict=True), np.load(corpus.CIRCLE / f"{name}.npz")
    for position, output in enumerate(network.run(saved["input_0"])):
        expected = saved[f"output_{position}"]
        assert (output.dtype, output.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(output, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_codec_works_through_both_its_signatures(backend):
    path = corpus.path("lyra_quantizer_f32")
    inputs = {"input_frames": np.random.default_rng(0).uniform(-1, 1, (1, 1, 64)).astype(np.float32)}
    inputs["num_quantizers"] = np.array(30, np.int32)
    expected = litert_interpreter(path.read_bytes()).get_signature_runner("encode")(**inputs)
    encode = compiled(path, backend, signature="encode", strict=True)
    assert_within_contract(encode.run(**inputs), [expected[info.name] for info in encode.outputs])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_new_batch_size_gives_the_same_bytes_row_by_row(backend):
    network = compiled(corpus.path("tiny_kws_int8"), backend, strict=True)
    rows = [inputs_for("tiny_kws_int8", network, run)[0] for run in range(3)]
    assert_within_contract(network.run(np.concatenate(rows)), [np.concatenate([network.run(row)[0] for row in rows])])


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_edge_tpu_model_is_refused_with_the_way_out(backend):
    with pytest.raises(nnkiln.UnsupportedError, match=r"edgetpu-custom-op.*Edge TPU.*before edgetpu_compiler"):
        nnkiln.compile(corpus.path("refuse_edgetpu"), backend)
