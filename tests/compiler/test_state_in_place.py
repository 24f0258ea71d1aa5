"""A variable that is read, changed in part and assigned back stays where it is, unless its old value is needed."""

import pytest
from support.flow import assign, call_once, floats, graph, ints, read
from support.models import f32, i32, model_of, weights
from support.oracle import check

import nnkiln

CACHE = f32(40, 3)


def with_cache(step):
    def main(b, row, at):
        call_once(b, 1)
        old = read(b, "cache", CACHE)
        return step(b, old, lambda cache: b.apply("DYNAMIC_UPDATE_SLICE", cache, row, at))

    start = graph([], lambda b: assign(b, "cache", floats(b, [[n, -n, 1] for n in range(40)])))
    return model_of(graph([f32(1, 3), i32(2, span=(0, 39))], main), start)


def plain(b, old, update):
    new = update(old)
    assign(b, "cache", new)
    return b.apply("NEG", new)


def old_value_used_later(b, old, update):
    new = update(old)
    assign(b, "cache", new)
    return b.apply("SUB", new, old)


def read_again_before_the_assignment(b, old, update):
    new = update(old)
    again = read(b, "cache", CACHE)
    assign(b, "cache", new)
    return b.apply("SUB", new, again)


def assigned_again_before_the_last_use(b, old, update):
    new = update(old)
    assign(b, "cache", new)
    assign(b, "cache", b.apply("NEG", new))
    return b.apply("ABS", b.apply("ADD", new, read(b, "cache", CACHE)))


def assigned_to_two_variables(b, old, update):
    new = update(old)
    assign(b, "cache", new)
    assign(b, "other", new)
    return new, read(b, "other", CACHE)


def updated_twice(b, old, update):
    first = update(old)
    total = b.apply("SUM", first, ints(b, [0]))
    assign(b, "cache", b.apply("DYNAMIC_UPDATE_SLICE", first, floats(b, [[7, 8, 9]]), ints(b, [5, 0])))
    return total, read(b, "cache", CACHE)


def multiplied_before_and_after(b, old, update):
    layer = b.add(weights(f32(4, 3)))
    before, new = b.apply("FULLY_CONNECTED", old, layer, None), update(old)
    assign(b, "cache", new)
    return before, b.apply("FULLY_CONNECTED", new, layer, None)


def read_before_and_used_after(b, old, update):
    assign(b, "cache", update(read(b, "cache", CACHE)))
    return b.apply("NEG", old)


@pytest.mark.parametrize(
    "step",
    [
        plain,
        updated_twice,
        multiplied_before_and_after,
        read_before_and_used_after,
        old_value_used_later,
        read_again_before_the_assignment,
        assigned_again_before_the_last_use,
        assigned_to_two_variables,
    ],
)
def test_results(step):
    check(with_cache(step), runs=3)


@pytest.mark.parametrize(("step", "updates"), [(plain, 1), (lambda b, old, update: b.apply("NEG", old), 0)])
def test_the_cache_is_not_copied(step, updates, builds):
    nnkiln.compile(with_cache(step), threads=1)
    (program,) = builds
    users = [kernel for kernel in program.kernels() if program.states[0] in (*kernel.reads(), *kernel.writes())]
    assert [type(kernel).__name__ for kernel in users] == ["Routine"] * updates + ["Map"]
    assert [origin.name for origin in users[-1].origins] == ["NEG"]
