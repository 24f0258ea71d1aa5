"""`items[i] = item` is compiled however its slices' vectors are spelled, and nothing else is taken for it."""

from dataclasses import replace

import numpy as np
import pytest
from support import boolean, check, f32, i32, i64, model_of
from support.flow import graph, ints, loop

from nnkiln.graph import Signature
from nnkiln.ops.families.control_flow import LIST_SET_ITEM
from nnkiln.transform.tensor_lists import rewrite_tensor_lists

CARRIED = (0, 1, -1)  # constants that the loop passes from round to round


def filling(spell, rounds=4, give_back=lambda g, carried: carried):
    """items[i] = row × i. `spell` gives the begin and the size of the slice before the item, then of the one after."""
    inside = [i32(), f32(4, 2, 3), f32(2, 3), *[i32()] * len(CARRIED)]

    def main(g, items, row):
        return loop(g, [ints(g, 0), items, row, *(ints(g, constant) for constant in CARRIED)])[1]

    def body(g, i, items, row, *carried):
        item = g.apply("MUL", row, g.apply("CAST", i, like=f32()))
        head_begin, head_size, tail_begin, tail_size = spell(g, i, items, item, *carried)
        head, tail = g.apply("SLICE", items, head_begin, head_size), g.apply("SLICE", items, tail_begin, tail_size)
        updated = g.apply("CONCATENATION", head, g.apply("EXPAND_DIMS", item, ints(g, 0)), tail, axis=0)
        return [g.apply("ADD", i, ints(g, 1)), updated, row, *give_back(g, carried)]

    test = graph(inside, lambda g, i, *_: g.apply("LESS", i, ints(g, rounds), like=boolean()))
    return model_of(graph(inside[1:3], main), test, graph(inside, body))


def joined(g, first, rest):
    return g.apply("CONCATENATION", g.apply("EXPAND_DIMS", first, ints(g, 0)), rest, axis=0)


def filled_by_rank(g, i, items, item, zero, one, to_end):
    """As the converter lowers a list before it folds anything."""
    rank = g.apply("EXPAND_DIMS", g.apply("RANK", item, like=i32()), zero)
    zeros, ends = (g.apply("FILL", rank, value) for value in (zero, to_end))
    for number in (zeros, ends):
        g.tensors[number] = replace(g.tensors[number], shape=(1,), shape_signature=(-1,))
    return [joined(g, *parts) for parts in ((zero, zeros), (i, ends), (g.apply("ADD", i, one), zeros), (to_end, ends))]


def filled_whole(g, i, items, item, zero, one, to_end):
    rank = g.apply("SHAPE", g.apply("SHAPE", items, like=i32(), out_type=i32().dtype), out_type=i32().dtype)
    zeros, ends = (g.apply("FILL", rank, value) for value in (zero, to_end))
    return zeros, joined(g, i, ints(g, [-1, -1])), joined(g, g.apply("SUB", i, to_end), ints(g, [0, 0])), ends


def packed_in_64_bits(g, i, items, item, *carried):
    i, zero, one, to_end = (g.apply("CAST", number, like=i64()) for number in (i, *carried))
    vectors = (zero, zero, zero), (i, to_end, to_end), (g.apply("ADD", one, i), zero, zero), (to_end,) * 3
    return [g.apply("PACK", *vector, values_count=3) for vector in vectors]


def by_vector_arithmetic(g, i, *_):
    place = g.apply("PAD", g.apply("RESHAPE", i, ints(g, [1])), ints(g, [[0, 2]]))
    size, after = g.apply("SUB", place, ints(g, [0, 1, 1])), g.apply("ADD", place, ints(g, [1, 0, 0]))
    return g.apply("ZEROS_LIKE", place), size, after, ints(g, [-1] * 3)


def by_the_lists_shape(g, i, items, *_):
    shape = g.apply("SHAPE", items, like=i32(), out_type=i32().dtype)
    others = g.apply("STRIDED_SLICE", shape, ints(g, [1]), ints(g, [0]), ints(g, [1]), end_mask=1)
    after = joined(g, g.apply("ADD", i, ints(g, 1)), ints(g, [0, 0]))
    return ints(g, [0] * 3), joined(g, i, others), after, g.apply("SUB", shape, after)


def is_rewritten(model):
    return any(operator.name == LIST_SET_ITEM for operator in rewrite_tensor_lists(model, 2).operators)


@pytest.mark.parametrize(
    "spell", [filled_by_rank, filled_whole, packed_in_64_bits, by_vector_arithmetic, by_the_lists_shape]
)
def test_a_spelling_is_compiled(spell):
    check(filling(spell))


def test_the_body_may_give_the_same_constants_back():
    check(filling(filled_by_rank, give_back=lambda g, carried: [ints(g, constant) for constant in CARRIED]))


@pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")
@pytest.mark.parametrize("step", [lambda g, one: ints(g, 0), lambda g, one: g.apply("SUB", one, ints(g, 1))])
def test_a_carried_value_that_changes_is_no_constant(step):
    model = filling(filled_by_rank, 2, lambda g, carried: [carried[0], step(g, carried[1]), carried[2]])
    assert check(model, compiled=False)[0].shape == (5, 2, 3)


def test_a_body_that_users_can_call_takes_nothing_for_granted():
    model = filling(filled_by_rank)
    assert is_rewritten(model)
    assert not is_rewritten(replace(model, signatures=(Signature("body", 2, {}, {}),)))


@pytest.mark.parametrize(
    ("vector", "change"),
    [(0, [1, 0, 0]), (1, [1, 0, 0]), (1, [0, 2, 0]), (2, [1, 0, 0]), (2, [0, 0, 1]), (3, [2, 0, 0])],
)
def test_other_slices_are_left_alone(vector, change):
    def spell(g, *arguments):
        vectors = list(by_vector_arithmetic(g, *arguments))
        vectors[vector] = g.apply("ADD", vectors[vector], ints(g, np.array(change)))
        return vectors

    assert not is_rewritten(filling(spell))
