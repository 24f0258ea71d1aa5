"""IF, WHILE and their kin, compiled wherever their shapes are fixed."""

from dataclasses import replace

import numpy as np
import pytest
from support import BACKENDS, boolean, check, check_fails, check_refused, f32, given, i8, i32, model_of, weights
from support.flow import counted_loop, floats, graph, ints, loop

import nnkiln
from nnkiln.compiler import ir

falls_back = pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")
IF_OPTIONS = {"then_subgraph_index": 1, "else_subgraph_index": 2}


def choice(then, otherwise, condition=None, x=None):
    x = x or f32(2, 3)

    def main(g, flag, x):
        chosen = flag if condition is None else g.constant(condition)
        return g.apply_many("IF", [chosen, x], [g.tensors[x]], **IF_OPTIONS)

    return model_of(graph([boolean(1), x], main), graph([x], then), graph([x], otherwise))


def negated(g, x):
    return g.apply("NEG", x)


def doubled_rows(g, x):
    return g.apply("CONCATENATION", x, x, axis=0)


@pytest.mark.parametrize("otherwise", [lambda g, x: g.apply("MUL", x, x), lambda g, x: x])
def test_if(otherwise):
    check(choice(negated, otherwise), runs=6)


def test_a_branch_may_give_a_constant():
    model = choice(negated, lambda g, x: floats(g, np.ones((2, 3))))
    check(model, runs=6, expected=lambda flag, x: np.where(flag, -x, 1))


def test_a_constant_condition_takes_one_branch_whatever_the_others_shape():
    check(choice(negated, doubled_rows, condition=[False]))


def test_branches_of_different_shapes():
    check(choice(negated, doubled_rows), runs=6)


@pytest.mark.parametrize("index", [-1, 0, 1, 2, 3])
def test_case_takes_the_last_branch_when_out_of_range(index):
    main = graph(
        [given(index), f32(3)],
        lambda g, i, x: g.apply_many("STABLEHLO_CASE", [i, x], [f32(3)], branch_subgraph_indices=(1, 2, 3)),
    )
    branches = [graph([f32(3)], lambda g, x, by=by: g.apply("MUL", x, floats(g, by))) for by in (2, 3, 4)]
    check(model_of(main, *branches), expected=lambda i, x: x * {0: 2, 1: 3}.get(index, 4))


def test_a_composite_runs_its_decomposition_on_constant_weights():
    def main(g, x):
        inputs = [x, g.add(weights(f32(5, 3)))]
        return g.apply_many("STABLEHLO_COMPOSITE", inputs, [f32(2, 5)], decomposition_subgraph_index=1, name="a.b")

    check(
        model_of(
            graph([f32(2, 3)], main),
            graph([f32(2, 3), f32(5, 3)], lambda g, x, w: g.apply("FULLY_CONNECTED", x, w, None)),
        )
    )


@pytest.mark.parametrize("count", [0, 1, 5])
def test_while(count):
    def step(g, i, x, total):
        return g.apply("MUL", x, floats(g, 0.5)), g.apply("ADD", total, x)

    x = np.arange(3, dtype=np.float32)
    check(counted_loop([f32(3), f32(3)], step), [count, x, x + 1])


def test_carried_values_may_trade_places_and_be_views_of_themselves():
    def step(g, i, a, b, c):
        return b, a, g.apply("TRANSPOSE", c, ints(g, [1, 0]))

    check(counted_loop([f32(4), f32(4), f32(3, 3)], step, count=3), expected=lambda a, b, c: [b, a, c.T])


def test_a_carried_value_is_read_before_it_is_replaced():
    def fibonacci(g, i, a, b):
        return g.apply("ADD", a, b), g.apply("NEG", g.apply("NEG", a))

    check(counted_loop([i32(9), i32(9)], fibonacci, count=7))


def test_quantised_values_are_carried():
    like = i8(7, scale=0.1, zero_point=3)
    check(counted_loop([like], lambda g, i, x: [g.apply("ADD", x, g.add(weights(replace(like, span=(-9, 9)))))], 4))


def test_loops_and_branches_nest():
    def inner_loop(g, i, x):
        return loop(g, [ints(g, 0), i, x], test=6, body=3)[2:]

    def inner_body(g, j, limit, x):
        is_first = g.apply("LESS", j, ints(g, 1), like=boolean())
        (x,) = g.apply_many("IF", [is_first, x], [f32(2)], then_subgraph_index=4, else_subgraph_index=5)
        return g.apply("ADD", j, ints(g, 1)), limit, x

    outer = counted_loop([f32(2)], inner_loop, count=4)
    plus_one = graph([f32(2)], lambda g, x: g.apply("ADD", x, floats(g, 1)))
    check(
        model_of(
            *outer.subgraphs,
            graph([i32(), i32(), f32(2)], inner_body),
            graph([f32(2)], negated),
            plus_one,
            outer.subgraphs[1],
        )
    )


@falls_back
def test_a_loop_whose_shapes_grow():
    model = counted_loop([f32(1, 2)], lambda g, i, x: [negated(g, doubled_rows(g, x))], count=3)
    assert check(model, compiled=False)[0].shape == (8, 2)
    assert nnkiln.compile(model, strict=True).placement[0].backend == "cpu"


def tensor_list(count=None, after=1, reads_old=False, skipped=0):
    """items[i] = row × i, as TensorFlow's converter writes it."""

    def step(g, i, items, row):
        def vector(first, rest):
            return g.apply("CONCATENATION", g.apply("RESHAPE", first, ints(g, [1])), ints(g, [rest]), axis=0)

        i = g.apply("ADD", i, ints(g, skipped)) if skipped else i
        head = g.apply("SLICE", items, ints(g, [0, 0]), vector(i, -1))
        tail = g.apply("SLICE", items, vector(g.apply("ADD", i, ints(g, after)), 0), ints(g, [-1, -1]))
        item = g.apply("EXPAND_DIMS", g.apply("MUL", row, g.apply("CAST", i, like=f32())), ints(g, 0))
        updated = g.apply("CAST", g.apply("CONCATENATION", head, item, tail, axis=0))
        return updated, g.apply("ADD", row, g.apply("GATHER", items, i)) if reads_old else row

    return counted_loop([f32(4, 3), f32(3)], step, count)


@pytest.mark.parametrize("reads_old", [False, True])
def test_a_tensor_list_has_a_fixed_shape(reads_old):
    check(tensor_list(count=4, reads_old=reads_old))
    check(tensor_list(count=2, reads_old=reads_old, skipped=1))


@pytest.mark.parametrize("rows", [1, 2, 64])
def test_a_loop_updates_a_slice_in_place(rows, builds):
    def step(g, i, items, row):
        at = g.apply("PACK", i, ints(g, 0), values_count=2)
        return g.apply("DYNAMIC_UPDATE_SLICE", items, row, at), g.apply("ADD", row, row)

    check(counted_loop([f32(rows, 3), f32(1, 3)], step, count=3))
    (repeated,) = (step for step in builds[0].steps if isinstance(step, ir.While))
    assert not any(isinstance(kernel, ir.Map) and kernel.output.size == 64 * 3 for kernel in repeated.body)


def test_a_tensor_list_index_is_checked():
    check_fails(tensor_list(count=5), match=r"^[^(]*\(operator \d+\): a list index is out of range")


@falls_back
def test_slices_that_only_look_like_a_tensor_list_keep_their_meaning():
    assert check(tensor_list(count=2, after=0), compiled=False)[0].shape == (6, 3)


@falls_back
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("step", [negated, lambda g, x: g.apply("RESHAPE", x, ints(g, [-1, 1]))])
def test_an_endless_loop_times_out(backend, step):
    carried = [f32(1)]
    main, body = graph(carried, lambda g, x: loop(g, [x])), graph(carried, step)
    test = graph(carried, lambda g, x: g.apply("NOT_EQUAL", x, floats(g, 0), like=boolean()))
    net = nnkiln.compile(model_of(main, test, body), backend)
    with pytest.raises(TimeoutError, match=r"its timeout of 0\.02 s"):
        net.run(np.ones(1, np.float32), timeout=0.02)
    assert net.run(np.zeros(1, np.float32), timeout=60)[0].item() == 0


def test_callees_must_fit_their_caller():
    check_refused(
        choice(negated, lambda g, x: g.apply("CAST", x, like=i32())), r"subgraph 2 must give \(float32\), not \(int32\)"
    )
    check_refused(choice(negated, lambda g, x: [x, x]), "subgraph 2 must give")
    main, test, body = counted_loop([f32(1)], lambda g, i, x: [x], count=1).subgraphs
    check_refused(model_of(main, body, body), r"subgraph 1 must give \(bool\)")
    check_refused(model_of(main, test, graph([f32(1)], negated)), "subgraph 2 must take")


@falls_back
def test_a_condition_has_one_element():
    test = graph([f32(2)], lambda g, x: g.apply("LESS", x, x, like=boolean()))
    check_fails(
        model_of(graph([f32(2)], lambda g, x: loop(g, [x])), test, graph([f32(2)], negated)), match="one element"
    )


def test_calls_that_double_at_each_level_are_not_all_inlined(monkeypatch):
    monkeypatch.setattr("nnkiln.transform.specialize._MOST_INLINED", 20)

    def level(callee):
        def choose(g, flag, x):
            branches = {"then_subgraph_index": callee, "else_subgraph_index": callee}
            return g.apply_many("IF", [flag, flag, x], [f32(1)], **branches)

        return graph([boolean(), f32(1)], choose)

    model = model_of(*map(level, range(1, 12)), graph([boolean(), f32(1)], lambda g, flag, x: negated(g, x)))
    with pytest.warns(nnkiln.FallbackWarning, match="too many operators"):
        assert nnkiln.compile(model).run(True, [2])[0] == -2
