"""Random loops, branches and variables. Their buffers are rewritten, so moving a read past a write shows here."""

import numpy as np
import pytest
from support import COMPILED, assert_matches, boolean, const, i32, model_of, random_array, random_inputs
from support.flow import assign, call_once, graph, ints, loop, read
from support.guard import guarded
from support.sizes import general_network

import nnkiln
from nnkiln.formats import serialize

SQUARE = i32(3, 3)
CARRIED = [SQUARE] * 3


class RandomModel:
    def __init__(self, seed, has_variables=True):
        self.rng, self.has_variables = np.random.default_rng(seed), has_variables
        start = const(np.arange(9, dtype=np.int32).reshape(3, 3))
        self.subgraphs = [None, graph([], lambda g: [n for name in "ab" for n in assign(g, name, g.add(start))])]
        self.subgraphs[0] = graph(CARRIED, lambda g, *values: call_once(g, 1) or self.block(g, values, depth=2))

    def add(self, inputs, build):
        self.subgraphs.append(graph(inputs, build))
        return len(self.subgraphs) - 1

    def block(self, g, values, depth):
        values = list(values)
        for _ in range(self.rng.integers(1, 6)):
            values += self.step(g, self.pick(values), depth)
        return self.pick(values)

    def pick(self, values):
        return [int(value) for value in self.rng.choice(values[-5:], 3)]

    def step(self, g, values, depth):
        x, y, _ = values
        name = str(self.rng.choice(["a", "b"]))
        match self.rng.integers(10 if depth else 8):
            case 0 | 1:
                return [g.apply(str(self.rng.choice(["ADD", "SUB", "MAXIMUM"])), x, y)]
            case 2:
                return [g.apply("TRANSPOSE", x, ints(g, [1, 0]))]
            case 3:
                return [g.apply("REVERSE_V2", x, ints(g, [0]))]
            case 4:
                rows = g.apply("SLICE", x, ints(g, [1, 0]), ints(g, [-1, -1]))
                return [g.apply("CONCATENATION", rows, g.apply("SUM", y, ints(g, [0]), keep_dims=True), axis=0)]
            case 5 | 6 if not self.has_variables:  # it has the shape of `x` only if the side is odd
                odd = g.apply("STRIDED_SLICE", x, *(ints(g, [n]) for n in (1, 0, 2)), end_mask=1)
                return [
                    g.apply("CONCATENATION", odd, g.apply("SLICE", y, ints(g, [0, 0]), ints(g, [1, -1])), odd, axis=0)
                ]
            case 5:
                return [read(g, name, SQUARE)]
            case 6:
                return assign(g, name, x)
            case 7:
                corner = g.apply("SLICE", y, ints(g, [0, 0]), ints(g, [2, 2]))
                return [g.apply("DYNAMIC_UPDATE_SLICE", x, corner, ints(g, [1, 1]))]
            case 8:
                return self.branch(g, values, depth - 1)
        return self.repeat(g, values, depth - 1)

    def branch(self, g, values, depth):
        then, otherwise = (self.add(CARRIED, lambda g, *values: self.block(g, values, depth)) for _ in range(2))
        flag = g.apply("LESS", g.apply("SUM", values[0], ints(g, [0, 1])), ints(g, 0), like=boolean())
        return g.apply_many("IF", [flag, *values], CARRIED, then_subgraph_index=then, else_subgraph_index=otherwise)

    def repeat(self, g, values, depth):
        count, inside = self.rng.integers(4), [i32(), *CARRIED]
        test = self.add(inside, lambda g, i, *_: g.apply("LESS", i, ints(g, count), like=boolean()))
        body = self.add(inside, lambda g, i, *values: [g.apply("ADD", i, ints(g, 1)), *self.block(g, values, depth)])
        return loop(g, [ints(g, 0), *values], test, body)[1:]


@pytest.mark.parametrize(
    ("backend", "seed"), [(backend, seed) for backend in COMPILED for seed in range(80 if backend == "cpu" else 30)]
)
def test_compiled_code_agrees_with_the_reference(backend, seed):
    model, rng = model_of(*RandomModel(seed).subgraphs), np.random.default_rng(seed)
    reference, network = nnkiln.compile(model, "reference"), nnkiln.compile(model, backend, strict=True)
    for _ in range(3):
        inputs = random_inputs(model, rng)
        for ours, expected in zip(network.run(*inputs), reference.run(*inputs), strict=True):
            assert_matches(ours, expected)


@pytest.mark.parametrize("seed", range(15))
def test_a_general_program_does_too(seed):
    model, rng = model_of(*RandomModel(seed, has_variables=False).subgraphs), np.random.default_rng(seed)
    reference, network = nnkiln.compile(model, "reference"), general_network(serialize(model))
    for side in (5, 3, 17, 37):
        inputs = [random_array(i32(side, side), rng) for _ in CARRIED]
        for ours, expected in zip(network.run(*map(guarded, inputs)), reference.run(*inputs), strict=True):
            assert_matches(ours, expected)
    assert network._engine.code.stages.plans_made == 2  # the file's side of 3 counts as colours
