"""Resource variables, CALL_ONCE and hash tables."""

import numpy as np
import pytest
from support import (
    boolean,
    c64,
    check,
    check_fails,
    check_refused,
    f16,
    f32,
    given,
    i8,
    i16,
    i32,
    i64,
    model_of,
    string,
    tensor,
    u8,
    weights,
)
from support.flow import accumulator, assign, call_once, counted_loop, floats, graph, read

import nnkiln
from nnkiln.graph import DType, Operator

falls_back = pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")


def initialized(inputs, build, **values):
    def main(g, *numbers):
        call_once(g, 1)
        return build(g, *numbers)

    def initialize(g):
        return [n for name, value in values.items() for n in assign(g, name, g.add(value))]

    return model_of(graph(inputs, main), graph([], initialize))


def test_a_variable_accumulates():
    check(accumulator(), runs=3)


@pytest.mark.parametrize(
    "like", [f32(2, 3), f32(), f16(3), i8(5, scale=1), u8(5), i16(2), i32(2), i64(2), boolean(4), c64(2)]
)
def test_a_read_keeps_the_value_from_before_an_assignment(like):
    def delay(g, x):
        before = read(g, "v", like)
        assign(g, "v", x)
        return before, read(g, "v", like)

    check(initialized([like], delay, v=weights(like)), runs=3)


def test_variables_may_trade_values():
    def swap(g, x):
        a, b = read(g, "a", f32(3)), read(g, "b", f32(3))
        assign(g, "a", b)
        assign(g, "b", g.apply("REVERSE_V2", a, g.constant(np.array([0], np.int32))))
        return g.apply("ADD", a, x)

    check(initialized([f32(3)], swap, a=weights(f32(3), 1), b=weights(f32(3), 2)), runs=5)


def test_a_variable_may_be_first_assigned_by_the_run():
    check(model_of(graph([f32(2)], lambda g, x: [*assign(g, "v", x), g.apply("NEG", read(g, "v", f32(2)))])), runs=3)


def test_a_loop_updates_a_variable():
    def step(g, i, x):
        return [x, *assign(g, "v", g.apply("ADD", read(g, "v", f32(2)), x))]

    main, test, body = counted_loop([f32(2)], step, count=3).subgraphs

    def outer(g, x):
        assign(g, "v", floats(g, [1, 2]))
        g.apply_many("STABLEHLO_COMPOSITE", [x], [f32(2)], decomposition_subgraph_index=3)
        return read(g, "v", f32(2))

    check(model_of(graph([f32(2)], outer), test, body, main), runs=2, expected=lambda x: x + np.float32([1, 2]) + x + x)


@falls_back
def test_a_variable_may_grow():
    def append(g, x):
        longer = g.apply("CONCATENATION", read(g, "v", f32(1)), x, axis=0)
        assign(g, "v", longer)
        return g.apply("NEG", read(g, "v", f32(2)))

    history = [[7.0]]
    model = initialized([f32(1)], append, v=weights(given([7.0])))
    check(model, runs=4, compiled=False, expected=lambda x: history.append(x) or -np.concatenate(history))


@falls_back
def test_reading_needs_a_value_of_the_right_type():
    check_fails(model_of(graph([], lambda g: read(g, "v", f32(1)))), match="not been assigned")
    check_fails(initialized([], lambda g: read(g, "v", f32(1)), v=weights(i32(1))), match="holds int32, not float32")


@falls_back
def test_a_late_call_once_runs_in_its_place_and_only_once():
    def main(g, x):
        assign(g, "v", x)
        call_once(g, 1)
        return read(g, "v", f32(1))

    model = model_of(graph([f32(1)], main), graph([], lambda g: assign(g, "v", floats(g, [9]))))
    check(model, runs=3, compiled=False)


def table(g, keys, values):
    options = {"table_id": 3, "key_dtype": keys, "value_dtype": values}
    return g.apply_many("HASHTABLE", [], [tensor(DType.RESOURCE, 1)], **options)[0]


def lookup(keys, values, default, queries):
    types = DType.of(keys.dtype), DType.of(values.dtype)

    def fill(g):
        for contents in (values, values[::-1]):
            g.operators.append(
                Operator("HASHTABLE_IMPORT", (table(g, *types), g.constant(keys), g.constant(contents)), ())
            )
        return []

    def main(g, wanted):
        call_once(g, 1)
        handle, found = table(g, *types), g.add(tensor(types[1], *queries.shape))
        g.operators.append(Operator("HASHTABLE_FIND", (handle, wanted, g.constant(default)), (found,)))
        return found, g.apply("HASHTABLE_SIZE", handle, like=i64(1))

    return model_of(graph([given(queries)], main), graph([], fill))


NUMBERS, WORDS = np.array([5, -1, 1 << 40, 5]), np.array([b"five", b"minus", b"large", b"again"], object)


@falls_back
def test_hash_tables():
    found, size = check(
        lookup(NUMBERS, WORDS, np.array([b"?"]), np.array([[5, 6], [1 << 40, -1]])), compiled=False, runs=2
    )
    assert (found.tolist(), size.tolist()) == ([[b"five", b"?"], [b"large", b"minus"]], [3])
    found, _ = check(
        lookup(WORDS, NUMBERS, np.array([-7], np.int64), np.array([b"large", b"small"], object)), compiled=False
    )
    assert found.tolist() == [1 << 40, -7]


def test_tables_of_other_types_are_refused():
    check_refused(lookup(NUMBERS, NUMBERS, np.array([0]), NUMBERS), "int64 keys with string values")


def test_a_table_must_be_filled_first():
    def main(g, keys):
        return g.apply("HASHTABLE_FIND", table(g, DType.STRING, DType.INT64), keys, g.constant([0]), like=i64())

    with pytest.raises(nnkiln.ExecutionError, match="not been filled"):
        nnkiln.compile(model_of(graph([string(1)], main)), "reference").run(["a"])
