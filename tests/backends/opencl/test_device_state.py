"""State stays on the device, and crosses only when the host asks for it."""

import pickle

import numpy as np
import pytest
from support import assert_matches, boolean, f32, i32, model_of, opencl
from support.flow import accumulator, assign, call_once, floats, graph, ints, loop, read

import nnkiln

CACHE, ONES = f32(512, 64), np.ones(2, np.float32)


def test_a_cache_does_not_cross(way, traffic):
    def main(b, row, at):
        call_once(b, 1)
        cache = b.apply("DYNAMIC_UPDATE_SLICE", read(b, "cache", CACHE), row, at)
        assign(b, "cache", cache)
        return b.apply("SUM", cache, ints(b, [0]))

    start = graph([], lambda b: assign(b, "cache", floats(b, np.zeros(CACHE.shape))))
    net = nnkiln.compile(model_of(graph([f32(1, 64), i32(2)], main), start), "opencl", strict=True)
    net.run(np.zeros((1, 64), np.float32), np.int32([0, 0]))
    traffic.clear()
    for step in (1, 2, 3):
        assert (net.run(np.ones((1, 64), np.float32), np.int32([step, 0]))[0] == step).all()
        net = net.clone() if step == 2 else net
    assert 0 < traffic.crossed <= 3 * 2048


def test_clones_take_turns_in_one_session_and_a_pickle_has_the_state():
    net = nnkiln.compile(accumulator(), "opencl", strict=True)
    net.run(ONES)
    twin, restored = net.clone(), pickle.loads(pickle.dumps(net))
    net.profile(ONES, runs=2)
    firsts = [each.run(ONES)[0][0] for each in (net, twin, twin, net, restored, net)]
    assert firsts == [3, 3, 4, 4, 3, 5]


@pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")
def test_the_host_and_the_device_may_both_use_a_variable(monkeypatch):
    def main(b, x):
        call_once(b, 1)
        assign(b, "v", b.apply("ADD", read(b, "v", f32(2)), x))
        b.apply_many("IF", [b.constant([True])], [], then_subgraph_index=2, else_subgraph_index=2)
        return read(b, "v", f32(2))

    start = graph([], lambda b: assign(b, "v", floats(b, [1, 2])))
    root = graph([], lambda b: assign(b, "v", b.apply("POW", read(b, "v", f32(2)), floats(b, 0.7))))
    model = model_of(graph([f32(2)], main), start, root)
    opencl.pretend(monkeypatch, opencl.without("cl_khr_fp64"))
    net, reference = nnkiln.compile(model, "opencl"), nnkiln.compile(model, "reference")
    assert {place.backend for place in net.placement} == {"opencl", "cpu"}
    for _ in range(3):
        assert_matches(net.run(ONES)[0], reference.run(ONES)[0])


def test_state_can_be_used_after_a_timeout():
    def main(b, goes_on):
        call_once(b, 3)
        loop(b, [goes_on])
        return read(b, "rounds", i32())

    def body(b, goes_on):
        assign(b, "rounds", b.apply("ADD", read(b, "rounds", i32()), ints(b, 1)))
        return goes_on

    test, start = graph([boolean()], lambda b, x: x), graph([], lambda b: assign(b, "rounds", ints(b, 0)))
    net = nnkiln.compile(model_of(graph([boolean()], main), test, graph([boolean()], body), start), "opencl")
    assert net.run(False)[0] == 0
    with pytest.raises(TimeoutError):
        net.run(True, timeout=0.2)
    assert net.clone().run(False)[0] == net.run(False)[0] > 0
    net.reset()
    assert net.run(False)[0] == 0
