"""NNAPI models as .tflite: from Python, through NNKILN_NNAPI_DUMP, and from two outside clients."""

from collections import defaultdict
from contextlib import closing

import numpy as np
import pytest
from nnapi import conformance
from nnapi.clients import random_input, run_client, through_the_delegate
from nnapi.models import F16, F32, I32, S8, U8, Net, compiled, counter, doubler, floats
from support import assert_matches, corpus, run_litert
from support.conversions import RESOLVERS, check_converted, operator_names
from support.extras import folder_of
from transform import stock_litert

import nnkiln
from nnkiln.formats import serialize
from nnkiln.nnapi import OperandCode, OperandType

needs_cases = pytest.mark.skipif(not conformance.CASES.exists(), reason="the conformance cases are absent")


@pytest.fixture
def dumped(tmp_path, monkeypatch):
    """Gives the files so far, in order."""
    monkeypatch.setenv("NNKILN_NNAPI_DUMP", str(tmp_path / "new/folder"))
    return lambda: sorted(tmp_path.glob("new/folder/*"))


def test_each_model_is_written_once_when_it_is_compiled(dumped, capsys):
    first, second = doubler(2, 3), doubler(4)
    first.to_graph([floats(2, 3)])
    assert not dumped()
    for model in (first, second, first):
        compiled(model)
    assert capsys.readouterr().err.splitlines() == [f"nnkiln: wrote {path}" for path in dumped()]
    for path, x in zip(dumped(), (floats(2, 3), floats(4)), strict=True):
        np.testing.assert_array_equal(run_litert(path.read_bytes(), [x])[0], x + x)


def test_open_shapes_are_those_of_the_first_execution(dumped):
    compilation = compiled(doubler(0, 3))
    assert not dumped()
    for rows in (5, 2):
        compilation.run(floats(rows, 3))
    (path,) = dumped()
    assert nnkiln.compile(path, backend="reference").inputs[0].shape == (5, 3)


def test_an_omitted_input_is_dropped_and_a_frozen_one_is_named(dumped, capsys):
    net = Net()
    turned = net.op("TRANSPOSE", [net.input(F32, 2, 3), net.input(I32, 2)], F32)
    compiled(net.finish(turned)).run(floats(2, 3), None)
    assert len(nnkiln.load(dumped()[0]).subgraphs[0].inputs) == 1
    net = Net()
    compiled(net.finish(net.op("SQUEEZE", [net.input(F32, 1, 3), net.input(I32, 1)], F32))).run(floats(1, 3), [0])
    assert "only for this execution's value of operand 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "code", "settings"),
    [
        ("SQUEEZE", I32, ([0], [2])),
        ("SOFTMAX", OperandCode.FLOAT32, (1.0, 2.0)),
        ("SPACE_TO_DEPTH", OperandCode.BOOL, (False, True)),
    ],
)
def test_a_file_refuses_another_value_of_what_it_has_fixed(dumped, name, code, settings):
    net, x = Net(), floats(1, 2, 1, 2)
    inputs = [net.input(F32, *x.shape), *[1][: name == "SPACE_TO_DEPTH"], net.input(code, *np.shape(settings[0]))]
    model = net.finish(net.op(name, inputs, F32))
    same, other = (np.array(setting, OperandType(code).dtype) for setting in settings)
    (expected,) = compiled(model).run(x, same)
    for contents in (dumped()[0].read_bytes(), serialize(model.to_graph([x, same]))):
        runtimes = [nnkiln.compile(contents, backend).run for backend in ("reference", "cpu")]
        runtimes += [lambda *xs, how=how, contents=contents: run_litert(contents, xs, how) for how in RESOLVERS]
        for run in runtimes:
            assert_matches(run(x, same)[0], expected)
            with pytest.raises((nnkiln.ExecutionError, RuntimeError), match="GATHER"):
                run(x, other)


def test_a_folder_that_cannot_be_written_does_not_stop_the_program(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NNKILN_NNAPI_DUMP", str(tmp_path / "file"))
    np.testing.assert_array_equal(compiled(doubler(2)).run(np.float32([1, 2]))[0], [2, 4])
    assert "cannot write model" in capsys.readouterr().err


def test_transposes_cancel_between_layers_and_float16_is_cast():
    net = Net()
    x = net.input(F16, 1, 2, 6, 6)
    for seed in range(2):
        filter, bias = (
            net.constant(floats(*shape, seed=seed).astype(np.float16), F16) for shape in ((2, 3, 3, 2), (2,))
        )
        x = net.op("RELU", [net.op("CONV_2D", [x, filter, bias, 2, 0, 1, 1, 1, 1, 0, True], F16)], F16)
    converted = check_converted(net.finish(x).to_graph())
    assert operator_names(converted).count("TRANSPOSE") == 2


def test_a_loop():
    check_converted(counter().to_graph(), [np.float32([0.75]), np.float32([4])])


def test_operators_get_their_versions():
    net, like = Net(), OperandType(S8, [2, 2], 0.5, 1)
    x = net.input(S8, 2, 2, scale=0.5, zero_point=1)
    model = net.finish(net.op("MUL", [net.op("ADD", [x, x, 0], like), x, 0], OperandType(S8, [2, 2], 0.375, 0)))
    assert [operator.version for operator in model.to_graph().subgraphs[0].operators] == [2, 2]


def test_local_response_normalization_is_right_in_litert_s_reference_kernels_too():
    net = Net()
    model, x = (
        net.finish(net.op("LOCAL_RESPONSE_NORMALIZATION", [net.input(F32, 2, 7), 2, 1.5, 3.0, 0.75], F32)),
        floats(2, 7),
    )
    converted = check_converted(model.to_graph(), [x])
    assert_matches(run_litert(converted, [x])[0], compiled(model).run(x)[0])


@pytest.mark.slow
@needs_cases
@pytest.mark.parametrize("part", range(2))
def test_a_sample_of_the_conformance_cases(nn, part):
    """For each set of operations, cases that are evenly spread over it. stock_litert.py runs them all."""
    groups = defaultdict(list)
    for case in stock_litert.valid_cases():
        groups[frozenset(conformance.operations_of(case) - {"ADD"})].append(case)
    sample = [case for cases in groups.values() for case in cases[:: -(-len(cases) // 7)]]
    assert len(sample) > 500
    with closing(stock_litert.Runner(nn)) as runner:
        for case in sample[part::2]:
            failures = runner.failures(case)
            excused = stock_litert.RESOLVERS if stock_litert.subject(case) in stock_litert.REASONS else ()
            assert failures.keys() <= set(excused), (case["name"], failures)


@pytest.mark.slow
@needs_cases
def test_the_runner_notices_a_wrong_answer(nn):
    case = next(case for case in conformance.load_cases(stop=20) if case["name"] == "add")
    case["main"]["operands"][case["main"]["outputs"][0]]["data"] = "AAAAAAAAAAA="
    with closing(stock_litert.Runner(nn)) as runner:
        assert list(runner.failures(case)) == stock_litert.RUNTIMES


@pytest.mark.slow
@pytest.mark.parametrize("name", corpus.cases(["tiny_ad_int8", "tiny_ic_int8", "tiny_kws_int8", "tiny_vww_int8"]))
def test_what_tensorflow_lite_delegates_gives_the_same_bytes(nn, tmp_path, dumped, name):
    original = corpus.path(name)
    x = random_input(original)
    through_the_delegate(original, x, nn.path.parent, tmp_path)
    (path,) = dumped()
    for sample in (x, x // 4, x[..., ::-1].copy()):
        np.testing.assert_equal(*(run_litert(each.read_bytes(), [sample]) for each in (path, original)))


@pytest.mark.slow
def test_what_pytorch_compiles_matches_pytorch(nn, tmp_path, dumped):
    folder_of("torch")
    names = run_client("torch_client.py", tmp_path, library_folder=nn.path.parent).split()
    for name, path in zip(names, dumped(), strict=True):
        arrays = np.load(tmp_path / f"{name}.npz").values()
        is_nhwc = name.endswith("channels_last")
        x, *expected = (array.transpose(0, 2, 3, 1) if is_nhwc and array.ndim == 4 else array for array in arrays)
        for resolver in RESOLVERS:
            for pair in zip(run_litert(path.read_bytes(), [x], resolver), expected, strict=True):
                assert_matches(*pair)


def test_the_basic_lstm_leaves_its_first_state_alone():
    net, rng, codes = Net(), np.random.default_rng(0), (U8, 1 / 128, 128)
    cell = OperandType(OperandCode.TENSOR_QUANT16_SYMM, [1, 4], 2**-11)
    matrices = [net.constant(rng.integers(0, 256, (4, 4), np.uint8), *codes) for _ in range(8)]
    biases = [net.constant(np.zeros(4, np.int32), I32, 2**-14) for _ in range(4)]
    states = (
        net.constant(np.int16([[900, -70, 5, 3000]]), cell.code, cell.scale),
        net.constant([[9, 99, 199, 0]], *codes),
    )
    inputs = [net.input(U8, 1, 4, scale=1 / 128, zero_point=128), *matrices, *biases, *states]
    outputs = net.op("QUANTIZED_16BIT_LSTM", inputs, cell, OperandType(U8, [1, 4], 1 / 128, 128))
    check_converted(net.finish(*outputs).to_graph(), runs=3, steps=1)  # LiteRT rounds ties in its sums otherwise


def test_a_bias_of_open_length_takes_its_filters_scales():
    net = Net()
    filters = net.constant(np.int8([1, -2, 3]).reshape(3, 1, 1, 1), OperandCode.TENSOR_QUANT8_SYMM_PER_CHANNEL)
    net.model.set_operand_symm_per_channel_quant_params(filters, 0, [1, 2, 3])
    inputs = [net.input(S8, 1, 1, 1, 1, scale=1), filters, net.input(I32, 0), 1, 1, 1, 0]
    graph = net.finish(net.op("CONV_2D", inputs, OperandType(S8, scale=1))).to_graph()
    (y,) = run_litert(graph, [np.int8([[[[2]]]]), np.int32([1, 1, 1])])
    assert y.ravel().tolist() == [3, -6, 21]


def test_a_cell_with_weights_of_open_shapes_is_not_spelled_out_for_guessed_ones(tmp_path):
    net, arrays = Net(), [floats(*shape) for shape in ((2, 3), (4, 3), (4, 4), (4,), (2, 4))]
    model = net.finish(*net.op("RNN", [*(net.input(F32, *[0] * x.ndim) for x in arrays), 1], F32, F32))
    with pytest.warns(nnkiln.ConversionWarning, match="RNN .*left open"):
        nnkiln.save(model.to_graph(), tmp_path / "cell.tflite")
    saved = nnkiln.compile(tmp_path / "cell.tflite", backend="reference")
    assert_matches(saved.run(*arrays)[1], compiled(model).run(*arrays)[1])
