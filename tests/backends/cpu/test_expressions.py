"""Random expressions, built once in NumPy and once in the intermediate form, through the simplifier to machine code."""

import operator
import random

import numpy as np
import pytest
from support.programs import Sketch

import nnkiln
from nnkiln.compiler import ir
from nnkiln.compiler.ir import Op, Type
from nnkiln.ops.numerics.rescale import Rescale, Rounding

CONSTANTS = [0, 1, -1, 2, 3, 4, 6, 7, 8, 12, 16, -5, -128, 127, 255, 1000, 1 << 20, (1 << 31) - 1, -(1 << 31)]
BINARY = [
    *((op, op) for op in (operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor)),
    *((op, op) for op in (operator.add, operator.mul, operator.floordiv, operator.mod) * 2),
    (ir.minimum, np.minimum),
    (ir.maximum, np.maximum),
    (operator.rshift, lambda a, b: a >> (b & 31)),
    (operator.lshift, lambda a, b: a << (b & 31)),
    (lambda a, b: ir.select(a < b, a + 1, b), lambda a, b: np.where(a < b, a + 1, b)),
    (lambda a, b: (a.equals(b) | (a >= b)).cast(Type.I32), lambda a, b: (a >= b).astype(np.int32)),
    (lambda a, b: abs(a) - b, lambda a, b: np.abs(a) - b),
]


def random_terms(rng, leaves, count):
    """Pairs of an expression and the int32 array that it must give."""
    terms = list(leaves)
    while len(terms) < len(leaves) + count:
        (a, x), (b, y), (build, compute) = rng.choice(terms[-8:]), rng.choice(terms), rng.choice(BINARY)
        if rng.random() < 0.6:
            number = rng.choice(CONSTANTS)
            b, y = ir.const(number), np.int32(number)
        with np.errstate(all="ignore"):
            terms.append((build(a, b), compute(x, y)))
        if terms[-1][0].op is Op.CONST:
            assert (terms.pop()[1] == build(a, b).attr).all()
    return terms[len(leaves) :]


@pytest.mark.parametrize("seed", range(6, 12))
def test_integer_arithmetic(seed, isa):
    rng, sketch = random.Random(seed), Sketch()
    shape = (rng.choice([2, 3, 4]), rng.choice([2, 3, 6, 8, 12, 17, 40]))
    arrays = [np.random.default_rng(seed).integers(-(2**31), 2**31, shape).astype(t) for t in (np.int8, np.int32)]
    views, indices = [sketch.input(array) for array in arrays], tuple(map(ir.loop_index, shape))
    leaves = [(view[indices], array.astype(np.int32)) for view, array in zip(views, arrays, strict=True)]
    terms = random_terms(rng, [*leaves, *zip(indices, np.indices(shape, np.int32), strict=True)], 24)[::3]
    for value, _ in terms:
        sketch.steps.append(ir.Map(output=sketch.output(np.int32, shape), indices=indices, value=value))
    for result, (_, expected) in zip(sketch.run(), terms, strict=True):
        np.testing.assert_array_equal(result, expected)


def interpret(node, values):
    """The value of an index expression, from its simplified form."""
    if node not in values:
        args = [interpret(arg, values) for arg in node.args]
        match node.op:
            case Op.CONST:
                values[node] = node.attr
            case Op.LINEAR:
                values[node] = sum(map(operator.mul, args, node.attr[0])) + node.attr[1]
            case _:
                values[node] = {Op.FLOOR_DIV: np.floor_divide, Op.MOD: np.mod, Op.MIN: np.minimum}[node.op](*args)
    return values[node]


@pytest.mark.parametrize("seed", range(4))
def test_index_arithmetic_keeps_its_value_and_its_bounds(seed):
    rng = random.Random(seed)
    for _ in range(150):
        shape = [rng.choice([2, 3, 4, 6, 8]) for _ in range(3)]
        values = dict(zip(map(ir.loop_index, shape), np.indices(shape), strict=True))
        terms = list(values.items())
        for _ in range(14):
            (a, x), (b, y), k = rng.choice(terms[-3:]), rng.choice(terms), rng.choice([2, 3, 4, 6, 8, 12, 24])
            choices = [(a * k + b, x * k + y), (a // k, x // k), (a % k, x % k), (a - k, x - k), (b - a, y - x)]
            node, expected = rng.choice([*choices, (ir.minimum(a, k), np.minimum(x, k))])
            terms.append((node, expected))
            assert (interpret(node, values) == expected).all()
            assert node.bounds[0] <= expected.min() and expected.max() <= node.bounds[1]


def test_a_remainder_is_not_simplified_into_an_overflow():
    x = ir.variable(Type.I32, (-128, 127))
    assert (x % Type.I32.limits[1]).args[0] is x


def test_a_reshape_and_its_inverse_leave_no_division():
    indices = tuple(map(ir.loop_index, (5, 6, 4)))
    flat = ir.ravel(indices, (5, 6, 4))
    assert ir.unravel(flat, (5, 6, 4)) == indices
    assert ir.ravel(ir.unravel(flat, (10, 12)), (10, 12)) is flat


def test_an_index_that_may_leave_its_axis_is_refused():
    with pytest.raises(AssertionError, match="may leave"):
        ir.View.constant(np.arange(4))[ir.loop_index(4) + 1]


@pytest.mark.parametrize(
    ("factor", "rounding"),
    [(factor, Rounding.TWICE) for factor in (2.0**-33, 2.0**-20, 1e-3, 2.0**-4, 0.25, 0.375, 0.5, 0.75, 1.0, 3.0)]
    + [(0.375, rounding) for rounding in (Rounding.ONCE, Rounding.Q15, Rounding.FLOAT64)],
)
def test_rescaling_at_ties_of_both_signs(factor, rounding, isa):
    halves = np.round((np.arange(-40, 40) + 0.5) / max(factor, 2.0**-21))
    x = np.concatenate([halves - 1, halves, halves + 1, np.arange(-70, 70)]).astype(np.int32)
    factors, sketch = Rescale.of(factor, rounding), Sketch()
    source, reach = sketch.input(x), int(np.abs(x).max())
    for element in (source.__getitem__, lambda i: ir.clamp(source[i], -reach, reach)):  # unknown and known bounds
        sketch.map(sketch.output(np.int32, x.shape), lambda i, element=element: ir.rescale(element(i), factors))
    for result in sketch.run():
        np.testing.assert_array_equal(result, factors.apply(x))


@pytest.mark.parametrize("shape", [(3, 1), (5, 4), (2, 33), (19, 259)])
@pytest.mark.parametrize(("combine", "function"), [(Op.ADD, np.sum), (Op.MAX, np.max)])
def test_reductions_along_and_across_lanes(shape, combine, function, isa):
    x, sketch = np.random.default_rng(0).integers(-99, 99, shape, np.int32), Sketch()
    view, (rows, columns) = sketch.input(x), shape
    sketch.map(sketch.output(np.int32, [rows]), lambda i: ir.reduce(combine, [columns], lambda j: view[i, j]))
    sketch.map(sketch.output(np.int32, [columns]), lambda j: ir.reduce(combine, [rows], lambda i: view[i, j]))
    sketch.map(
        sketch.output(np.int32, shape), lambda i, j: view[i, j] - ir.reduce(combine, shape[1:], lambda k: view[i, k])
    )
    expected = [function(x, 1), function(x, 0), x - function(x, 1, keepdims=True)]
    for result, wanted in zip(sketch.run(), expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.int64])
@pytest.mark.parametrize("shape", [(2, 1), (3, 5), (4, 70)])
def test_guarded_loads_touch_nothing_outside(dtype, shape, isa):
    x, sketch = np.arange(np.prod(shape)).reshape(shape).astype(dtype), Sketch()
    view, expected = sketch.input(x), np.pad(x, [(1, 2), (3, 40)], constant_values=7)
    sketch.map(sketch.output(dtype, expected.shape), lambda i, j: view.get((i - 1, j - 3), 7))
    np.testing.assert_array_equal(sketch.run()[0], expected)


@pytest.mark.parametrize(("size", "count"), [(256, 256), (256, 5), (130, 12), (7, 70)])
def test_a_table_of_bytes(size, count, isa):
    rng, sketch = np.random.default_rng(0), Sketch()
    table, indices = rng.integers(-128, 128, size, np.int8), (rng.permutation(256)[:count] % size).astype(np.uint8)
    picks, entries = sketch.input(indices), ir.View.constant(table)
    sketch.map(sketch.output(np.int32, [count]), lambda i: entries[ir.minimum(picks[i], size - 1)])
    np.testing.assert_array_equal(sketch.run()[0], table[indices])


@pytest.mark.parametrize("count", [1, 3, 20])
def test_a_failed_check_is_reported_from_any_lane_but_not_from_an_idle_one(count, isa):
    def gather(indices):
        sketch = Sketch()
        table, picks = sketch.input(np.arange(4, dtype=np.float32)), sketch.input(indices)
        sketch.map(sketch.output(np.float32, [count]), lambda i: table[ir.checked_index(picks[i] - 1, 4, "too far")])
        return sketch.run()[0]

    assert (gather(np.full(count, 3, np.int32)) == 2).all()
    with pytest.raises(nnkiln.ExecutionError, match="too far"):
        gather(np.array([1] * (count - 1) + [5], np.int32))
