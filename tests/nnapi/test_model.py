"""Building a model: what is refused, with which code, and at which call."""

import numpy as np
import pytest
from nnapi.models import BOOLS, CONDITION, F16, F32, I32, S8, U8, Net, compiled, counter, doubler, fails, floats
from support import run_litert

import nnkiln
from nnkiln import nnapi
from nnkiln.nnapi import OperandCode, OperandType, OperationCode
from nnkiln.nnapi.translation.scope import RULES

PER_CHANNEL = OperandCode.TENSOR_QUANT8_SYMM_PER_CHANNEL


def test_every_operation_has_a_translation():
    assert set(RULES) == set(OperationCode)
    assert len(RULES) == 106


@pytest.mark.parametrize(
    ("type", "message"),
    [
        ((16,), "no OperandCode"),
        ((OperandCode.INT32, [1]), "scalar"),
        ((F32, [2], 1.0), "scale"),
        ((F32, [-1]), "negative"),
        ((F32, [1.5]), "integers"),
        ((F32, [1 << 16, 1 << 14]), "4 GiB"),
        ((U8, [2]), "positive"),
        ((U8, [2], float("nan")), "positive"),
        ((U8, [2], 1.0, 256), "from 0 to 255"),
        ((S8, [2], 1.0, 128), "from -128 to 127"),
        ((OperandCode.TENSOR_QUANT8_SYMM, [2], 1.0, 1), "zero point"),
        ((OperandCode.TENSOR_QUANT16_ASYMM, [2], 1.0, -1), "zero point"),
        ((PER_CHANNEL, [2], 1.0), "scale"),
    ],
)
def test_a_bad_operand_type_is_refused(type, message):
    with fails("BAD_DATA", message):
        nnapi.Model().add_operand(*type)


@pytest.mark.parametrize(
    ("type", "value", "message"),
    [
        ((F32, [2]), bytes(4), "takes 8 bytes, not 4"),
        ((F32, [0]), bytes(4), "not known"),
        ((F32, [2]), np.zeros(2), "not float64"),
        ((F32, [2, 3]), floats(3, 2), "shape"),
        ((F32, [2]), "text", "takes an array"),
        ((OperandCode.INT32,), 1.5, "cannot hold"),
        ((U8, [1], 1.0), [256], "cannot hold"),
        ((OperandCode.MODEL,), bytes(4), "from a model"),
    ],
)
def test_a_bad_value_is_refused(type, value, message):
    model = nnapi.Model()
    with fails("BAD_DATA", f"operand 0 .*{message}"):
        model.set_operand_value(model.add_operand(*type), value)


@pytest.mark.parametrize(
    ("code", "axis", "scales"),
    [(PER_CHANNEL, 2, [1, 1]), (PER_CHANNEL, 0, [1]), (PER_CHANNEL, 0, [1, 0]), (F32, 0, [1, 1])],
)
def test_bad_channel_scales_are_refused(code, axis, scales):
    model = nnapi.Model()
    with fails("BAD_DATA", "operand 0"):
        model.set_operand_symm_per_channel_quant_params(model.add_operand(code, [2, 3]), axis, scales)


def test_small_values_are_copied_at_once_and_large_ones_at_the_finish():
    net, small, large = Net(), np.ones(1, np.float32), np.ones(64, np.float32)
    a, b = net.operand(OperandType(F32, [1])), net.operand(OperandType(F32, [64]))
    net.model.set_operand_value(a, small)
    net.model.set_operand_value(b, large)
    small[:], large[:] = 10, 20
    model = net.finish(net.op("ADD", [a, b, net.input(OperandCode.INT32)], F32))
    large[:] = 30
    assert compiled(model).run(0)[0].tolist() == [21] * 64


@pytest.mark.parametrize(
    ("name", "inputs", "output", "message"),
    [
        ("ADD", [[1.0], [1.0]], F32, "no form with 2 input"),
        ("ADD", [[1.0], [1], 0], F32, r"input 1, operand 1 \(TENSOR_INT32\[1\]\), must be TENSOR_FLOAT32"),
        ("ADD", [[1.0], [1.0], 0.0], F32, "input 2, .* must be INT32"),
        ("ADD", [[1.0], [1.0], 0], F16, "output 0, .* must be TENSOR_FLOAT32"),
        ("RELU", [floats(1, 1, 1, 1, 1)], F32, "must have rank 1 to 4"),
        ("SOFTMAX", [np.ones(2, np.float32), 1], F32, "must be FLOAT32"),
        ("CAST", [[True]], F32, "must be TENSOR_BOOL8"),
        ("CAST", [[1.0]], OperandType(I32, [2]), "same shape"),
        ("FULLY_CONNECTED", [floats(1, 3), floats(2, 3), floats(3), 0], F32, "bias"),
        ("FULLY_CONNECTED", [floats(1, 4), floats(2, 3), floats(2), 0], F32, "rows"),
        ("CONV_2D", [floats(1, 1, 1, 1)] * 2 + [[0.0], 1, 1, 1, 0, False, 1], F32, "no form with 9"),
        ("IF", [[1.0], doubler(1), doubler(1), [1.0]], F32, "condition"),
        ("IF", [[True], doubler(1), doubler(2), [1.0]], F32, "inputs of the else model"),
        ("IF", [[True], doubler(1), 0, [1.0]], F32, "must be a MODEL"),
        ("WHILE", [doubler(1), doubler(1), [1.0]], F32, "condition"),
    ],
)
def test_a_bad_operation_is_refused_when_it_is_added(name, inputs, output, message):
    with fails("BAD_DATA", f"{name} \\(operation 0\\): .*{message}"):
        Net().op(name, inputs, output)


def test_scales_are_checked_where_android_does_so_at_once():
    net = Net()
    x = net.input(U8, 1, 2, 2, 2, scale=1.0)
    with fails("BAD_DATA", "same scale"):
        net.op("REVERSE", [x, [0]], OperandType(U8, [], 2.0))
    weights = net.constant(np.ones((2, 1, 1, 2), np.int8), PER_CHANNEL)
    net.model.set_operand_symm_per_channel_quant_params(weights, 3, [1, 1])
    with fails("BAD_DATA", "along dimension 0"):
        net.op("CONV_2D", [x, weights, [0, 0], 1, 1, 1, 0], OperandType(U8, [], 1.0))


def test_bad_indices_are_refused_and_leave_the_model_usable():
    net = Net()
    x, constant = net.input(F32, 2), net.constant([1.0])
    for call in (
        lambda: net.model.set_operand_value(-1, None),
        lambda: net.model.add_operation(OperationCode.RELU, [x], [9]),
        lambda: net.model.add_operation(106, [x], [x]),
        lambda: net.model.identify_inputs_and_outputs([x], [x]),
        lambda: net.model.identify_inputs_and_outputs([x, constant], []),
    ):
        with fails("BAD_DATA"):
            call()
    assert compiled(net.finish(net.op("NEG", [x], F32))).run([1, 2])[0].tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([], "no operation"),
        ([(1, 2)], "operand 1 .* no operation writes it"),
        ([(0, 1)], "operand 2 .* no operation writes it"),
        ([(0, 2), (0, 2)], "writes too"),
        ([(0, 2), (2, 0)], "which is an input"),
        ([(2, 1), (1, 2)], "cycle"),
    ],
)
def test_a_bad_graph_is_refused_at_the_finish_for_good(edges, message):
    model = nnapi.Model()
    for _ in range(3):
        model.add_operand(F32, [1])
    for source, target in edges:
        model.add_operation(OperationCode.RELU, [source], [target])
    model.identify_inputs_and_outputs([0], [2])
    with fails("BAD_DATA", message):
        model.finish()
    for call in (model.finish, lambda: model.add_operand(F32), lambda: nnapi.Compilation(model)):
        with fails("BAD_STATE"):
            call()


def test_operations_may_come_in_any_order():
    model = nnapi.Model()
    x, t, y = (model.add_operand(F32, [2]) for _ in range(3))
    model.add_operation(OperationCode.RELU, [t], [y])
    model.add_operation(OperationCode.NEG, [x], [t])
    model.identify_inputs_and_outputs([x], [y])
    model.finish()
    assert compiled(model).run([1, -2])[0].tolist() == [0, 2]


def test_each_call_needs_its_state():
    done, fresh = doubler(2), nnapi.Model()
    for call in (
        done.finish,
        lambda: done.add_operand(F32),
        lambda: done.set_operand_value(0, None),
        lambda: done.add_operation(OperationCode.RELU, [0], [1]),
        lambda: done.identify_inputs_and_outputs([], []),
        lambda: done.relax_computation_float32_to_float16(True),
        fresh.to_graph,
        lambda: fresh.supported_operations(nnapi.devices()),
        lambda: fresh.set_operand_value_from_model(fresh.add_operand(OperandCode.MODEL), nnapi.Model()),
    ):
        with fails("BAD_STATE"):
            call()


def test_devices_tell_what_they_run_themselves():
    cpu, reference = nnapi.devices()[:2]
    net = Net()
    scores = net.op("RELU", [net.input(F32, 1, 2)], OperandType(F32, [1, 2]))
    kept = net.op("BOX_WITH_NMS_LIMIT", [scores, floats(1, 8), [0], 0.0, -1, 0, 0.5, 1.0, 0.0], F32, F32, I32, I32)
    impossible = net.op("RESHAPE", [scores, [3]], F32)
    model = net.finish(kept[0], impossible)
    for devices in ([cpu], [reference], [cpu, reference]):
        assert model.supported_operations(devices) == [True, True, False]
    assert counter().supported_operations([cpu]) == [True]
    for chosen in ([], [cpu, cpu], ["cpu"]):
        with fails("BAD_DATA", "devices"):
            model.supported_operations(chosen)


def _nchw_block():
    net = Net()
    x = net.input(F32, 0, 3, 5, 5)
    for seed in range(2):
        y = net.op("CONV_2D", [x, floats(3, 3, 3, 3, seed=seed), floats(3), 2, 0, 1, 1, 1, 1, 0, True], F32)
        x = net.op("RELU6", [net.op("MUL", [y, floats(3, 1, 1), 0], F32)], F32)
    return net.finish(x)


def test_the_graph_runs_in_litert_and_its_transposes_cancel():
    model, x = _nchw_block(), floats(2, 3, 5, 5)
    graph = model.to_graph([x])
    assert [operator.name for operator in graph.subgraphs[0].operators].count("TRANSPOSE") == 2
    np.testing.assert_allclose(run_litert(graph, [x])[0], compiled(model).run(x)[0], atol=1e-5)


def test_a_forgotten_to_graph_is_named(tmp_path):
    for call in (nnkiln.compile, lambda model: nnkiln.save(model, tmp_path / "m.tflite")):
        with pytest.raises(nnkiln.InputError, match=r"to_graph\(\)"):
            call(nnapi.Model())


def test_the_graph_keeps_open_what_the_model_leaves_open():
    model, x = _nchw_block(), floats(2, 3, 5, 5)
    graph = model.to_graph()
    assert graph.subgraphs[0].tensors[graph.subgraphs[0].inputs[0]].shape_signature == (-1, 3, 5, 5)
    np.testing.assert_allclose(nnkiln.compile(graph).run(x)[0], compiled(model).run(x)[0], atol=1e-5)


def test_the_graph_takes_options_and_omissions_from_example_inputs():
    net = Net()
    x = net.op("TRANSPOSE", [net.input(F32, 2, 1), net.input(I32, 2)], F32)
    model = net.finish(net.op("ADD", [x, x, net.input(OperandCode.INT32)], F32))
    with fails("BAD_DATA", "the value of operand 3 .* example inputs"):
        model.to_graph()
    network = nnkiln.compile(model.to_graph([floats(2, 1), None, nnapi.FuseCode.FUSED_RELU]), "reference")
    assert network.run(np.float32([[-1], [2]]), np.int32(1))[0].tolist() == [[0, 4]]


def test_any_byte_but_zero_is_true():
    net = Net()
    model = net.finish(net.op("LOGICAL_AND", [net.input(BOOLS, 1), np.uint8([4]).view(bool)], CONDITION))
    execution, y = nnapi.Execution(compiled(model)), bytearray(1)
    execution.set_input(0, b"\x02")
    execution.set_output(0, y)
    execution.compute()
    assert y == b"\x01"
