"""A variable that is read, changed in part and assigned back stays where it is, unless its old value is needed."""

import pytest
from support.flow import assign, call_once, floats, graph, read
from support.models import f32, i32, model_of
from support.oracle import check

import nnkiln
from nnkiln.compiler.lowering import context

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


@pytest.mark.parametrize(
    "step",
    [
        plain,
        old_value_used_later,
        read_again_before_the_assignment,
        assigned_again_before_the_last_use,
        assigned_to_two_variables,
    ],
)
def test_results(step):
    check(with_cache(step), runs=3)


def test_the_cache_is_not_copied(monkeypatch):
    programs, original = [], context.update_states_in_place
    monkeypatch.setenv("NNKILN_CACHE_MB", "0")
    monkeypatch.setattr(context, "update_states_in_place", lambda p: programs.append(original(p)) or programs[-1])
    nnkiln.compile(with_cache(plain), threads=1)
    (program,) = programs
    writers = [kernel for kernel in program.kernels() if program.states[0] in kernel.writes()]
    assert [type(kernel).__name__ for kernel in writers] == ["Routine"]
