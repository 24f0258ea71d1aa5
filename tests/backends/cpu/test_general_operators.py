"""The operators of convolutional nets, transformers and recurrent nets, each on one program for every size."""

from dataclasses import replace

import pytest
from support import model_of
from support.flow import graph
from support.open_operators import CASES, PICTURE, H, check_sizes, float_sizes, in_a_file
from support.recurrent import Cell, lstm


@pytest.mark.parametrize("name", CASES)
def test_one_program_serves_every_size(name, builds):
    inputs, build = CASES[name]
    check_sizes(model_of(graph(list(map(in_a_file, inputs)), build)), inputs)
    assert len(builds) == 1


def test_float_arithmetic_on_sizes_takes_one_more_stage(builds):
    check_sizes(model_of(graph([in_a_file(PICTURE)], float_sizes)), [PICTURE])
    assert len(builds) == 2


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("kind", ["float", "int8", "integer"])
def test_an_lstm_takes_every_length(kind, time_major, builds):
    model = lstm(Cell(kind), 4, time_major=time_major)
    main = model.subgraphs[0]
    sequence = main.tensors[0].with_shape((H, 2, 3) if time_major else (2, H, 3))
    stated = replace(in_a_file(sequence), shape_signature=(-1, -1, 3))
    check_sizes(model_of(replace(main, tensors=(stated, *main.tensors[1:]))), [sequence])
    assert len(builds) == 1
