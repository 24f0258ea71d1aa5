"""`get_tensor` of a tensor that is no output."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import f32, model_of
from support.flow import accumulator, assign, call_once, floats, graph, read

from nnkiln.formats import serialize
from nnkiln.litert import Interpreter, engines

X = np.arange(3, dtype=np.float32).reshape(1, 3)


def squares(b, x):
    """Tensor n is (x + 1) to the power n, from 2 to 6."""
    base = power = b.apply("ADD", x, floats(b, 1))
    for _ in range(5):
        power = b.apply("MUL", power, base)
    return b.apply("NEG", power)


def doubled_total(b, x):
    call_once(b, 1)
    total = b.apply("ADD", read(b, "total", f32(2)), x)
    assign(b, "total", total)
    return b.apply("ADD", total, total)


POWERS = model_of(graph([f32(1, 3, shape_signature=(-1, 3))], squares))
TOTAL = model_of(graph([f32(2)], doubled_total), graph([], lambda b: assign(b, "total", floats(b, [1, 2]))))
BASE = POWERS.subgraphs[0].operators[0].outputs[0]
SUM = TOTAL.subgraphs[0].operators[-1].inputs[0]


def opened(model):
    interpreter = Interpreter(model_content=serialize(model))
    interpreter.allocate_tensors()
    return interpreter


def invoke(interpreter, x):
    interpreter.set_tensor(0, x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


@pytest.mark.parametrize("calls_before", [1, 3])
def test_only_what_is_asked_for_is_kept_and_costs_one_compile(calls_before, builds):
    interpreter = opened(POWERS)
    for step in range(calls_before):
        invoke(interpreter, X + step)
    assert_array_equal(interpreter.get_tensor(BASE + 1), (X + calls_before) ** 2)
    for x in (X, 2 * X):
        assert_array_equal(invoke(interpreter, x), -((x + 1) ** 6))
        assert_array_equal(interpreter.get_tensor(BASE + 1), (x + 1) ** 2)
    assert [len(program.outputs) for program in builds] == [1, 2]
    assert len(interpreter.get_output_details()) == 1


def test_reading_every_tensor_takes_a_few_compiles(builds):
    interpreter = opened(POWERS)
    for x in (X, 2 * X):
        invoke(interpreter, x)
        for power in range(1, 7):
            assert_array_equal(interpreter.get_tensor(BASE + power - 1), (x + 1) ** power)
    assert len(builds) == 4


def test_a_kept_tensor_follows_a_resize():
    interpreter = opened(POWERS)
    assert interpreter.get_tensor(BASE).shape == (1, 3)  # before any call
    assert_array_equal((invoke(interpreter, X), interpreter.tensor(BASE)().copy())[1], X + 1)
    interpreter.resize_tensor_input(0, [2, 3])
    interpreter.allocate_tensors()
    invoke(interpreter, np.vstack([X, 2 * X]))
    assert_array_equal(interpreter.get_tensor(BASE), np.vstack([X, 2 * X]) + 1)


def test_it_is_that_of_the_last_call_even_if_the_next_input_is_given():
    interpreter = opened(POWERS)
    for x in (X, 2 * X, 3 * X):
        invoke(interpreter, x)
        interpreter.set_tensor(0, -X)
        assert_array_equal(interpreter.get_tensor(BASE), x + 1)


@pytest.mark.parametrize("write", [lambda i: i.set_tensor(0, -X), lambda i: i.tensor(0)().fill(7)])
def test_what_can_no_longer_be_computed_is_an_error_and_not_a_wrong_value(write):
    interpreter = opened(POWERS)
    invoke(interpreter, X)
    invoke(interpreter, X)
    write(interpreter)
    with pytest.raises(ValueError, match="kept from the next invoke"):
        interpreter.get_tensor(BASE)
    invoke(interpreter, X)
    assert_array_equal(interpreter.get_tensor(BASE), X + 1)


@pytest.mark.parametrize("calls", [1, 128, 129, 300])
def test_state_is_replayed_and_does_not_move(calls):
    interpreter, total = opened(TOTAL), np.array([1, 2], np.float32)
    for step in range(calls + 2):
        total += step
        assert_array_equal(invoke(interpreter, np.full(2, step, np.float32)), 2 * total)
        if step + 1 >= calls:
            assert_array_equal(interpreter.get_tensor(SUM), total)


def test_a_large_state_is_not_copied(monkeypatch):
    monkeypatch.setattr(engines, "_MOST_RECORDED_BYTES", 4)
    interpreter, ones = opened(TOTAL), np.ones(2, np.float32)
    invoke(interpreter, ones)
    with pytest.raises(ValueError, match="kept from the next invoke"):
        interpreter.get_tensor(SUM)
    invoke(interpreter, ones)
    assert interpreter.get_tensor(SUM).tolist() == [3, 4]


def test_a_replay_sees_what_another_signature_did_to_the_state():
    model, ones = accumulator(), np.ones(2, np.float32)
    interpreter = opened(model)
    add, scaled = map(interpreter.get_signature_runner, ("add", "scaled"))
    for _ in range(2):
        add(x=ones)
        scaled(by=2 * ones)
    add(x=ones)
    assert interpreter.get_tensor(model.subgraphs[1].operators[-1].inputs[0], 1).tolist() == [3, 4]
    assert scaled(by=ones)["product"].tolist() == [4, 5]
