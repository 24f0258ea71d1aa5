"""State: `reset`, `clone`, signatures and threads."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import const, f32, i8, model_of, single_op, variable
from support.flow import accumulator, graph

import nnkiln
from nnkiln.graph import Operator

ONES = np.ones(2, np.float32)


@pytest.fixture
def net(backend):
    return nnkiln.compile(accumulator(), backend, strict=True)


def total(net):
    return net.run(ONES)[0].tolist()


def test_reset_goes_back_to_the_start(net):
    assert [total(net), total(net)] == [[2, 3], [3, 4]]
    net.reset()
    assert [total(net), total(net)] == [[2, 3], [3, 4]]


def test_a_clone_goes_on_alone_from_the_same_state(net):
    total(net)
    twin = net.clone()
    assert [total(twin), total(twin), total(net)] == [[3, 4], [4, 5], [3, 4]]
    twin.reset()
    assert [total(twin), total(net)] == [[2, 3], [4, 5]]


def test_reset_and_clone_compile_nothing(builds):
    net = nnkiln.compile(accumulator())
    total(net)
    net.reset()
    assert total(net.clone()) == total(net)
    assert len(builds) == 1


def test_signatures_share_variables_and_use_their_own_names(backend):
    add = nnkiln.compile(accumulator(), backend, signature="add", strict=True)
    scaled = add.signature("scaled")
    assert [info.name for info in (*add.inputs, *add.outputs, *scaled.inputs)] == ["x", "total", "by"]
    add.run(x=ONES)
    assert scaled.run(by=2 * ONES)[0].tolist() == [4, 6]
    scaled.reset()
    assert (total(add), total(scaled)) == ([2, 3], [2, 3])
    with pytest.raises(nnkiln.InputError, match="no signature 'mul'; it has 'add', 'scaled'"):
        add.signature("mul")


def test_the_main_subgraph_takes_both_tensor_and_signature_names(net):
    assert net.inputs[0].name == "input_0"
    assert net.run(input_0=ONES)[0][0] + 1 == net.run(x=ONES)[0][0]


def test_a_refused_call_leaves_the_state_alone(net):
    with pytest.raises(nnkiln.InputError):
        net.run(ONES, out=[np.zeros(3, np.float32)])
    assert total(net) == [2, 3]


def test_threads_take_turns(net):
    with ThreadPoolExecutor(8) as pool:
        firsts = sorted(first for first, _ in pool.map(lambda _: total(net), range(200)))
    assert firsts == list(range(2, 202))


@pytest.mark.unix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("backend", ["reference", "cpu"])  # OpenCL refuses a forked child
def test_a_forked_child_does_not_wait_for_its_parents_thread(net):
    holder = threading.Thread(target=net._engine.turns.lock.acquire)
    holder.start()
    holder.join()
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if net._engine.turns.lock.acquire(timeout=5) and total(net) == [2, 3] else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_variable_tensor_starts_at_zero_and_may_be_an_operators_output():
    def build(g, x):
        state, quantized = g.add(variable(f32(2))), g.add(variable(i8(2, scale=1, zero_point=5)))
        before = g.apply("RESHAPE", state, new_shape=(2,))
        g.append(Operator("ADD", (state, x), (state,)))
        return before, state, quantized

    net = nnkiln.compile(model_of(graph([f32(2)], build)), "reference")
    first, second = net.run(ONES), net.run(ONES)
    assert [array[0] for array in (*first, *second)] == [0, 1, 5, 1, 2, 5]


def test_an_unseeded_generator_draws_its_seed_with_the_state_and_not_with_the_code(backend):
    net = nnkiln.compile(single_op("RANDOM_UNIFORM", [const([8])], f32(), seed=0, seed2=0), backend)
    (first,) = net.run()
    net.reset()
    assert net.run()[0].tolist() != first.tolist()
