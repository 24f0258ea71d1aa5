"""That fitted lines are exact is tested with the operators, on every pair of codes. This tests that they are found."""

import numpy as np
from support import i8, single_op, u8

from nnkiln.codegen.llvm.narrow import is_short_arithmetic
from nnkiln.compiler import ir
from nnkiln.compiler.lowering.numerics.line_fit import fitted_line
from nnkiln.compiler.lowering.numerics.short_lines import short_lines
from nnkiln.ops import bind


def line_of(name, inputs, output):
    graph = single_op(name, inputs, output).subgraphs[0]
    codes = [ir.variable(ir.Type.I32, tensor.dtype.limits) for tensor in inputs]
    return fitted_line(bind(graph.operators[0], 0, graph.tensors), codes), codes


def test_most_residual_sums_are_lines():
    rng = np.random.default_rng(0)
    tensors = [i8(999, scale=rng.uniform(0.05, 0.2), zero_point=rng.integers(-20, 20)) for _ in range(30)]
    lines = [line_of("ADD", tensors[k : k + 2], tensors[k + 2])[0] for k in range(0, 30, 3)]
    assert sum(line is not None for line in lines) >= 8


def test_most_leaky_relus_are_two_lines_in_16_bits():
    rng, found = np.random.default_rng(0), 0
    for _ in range(20):
        x, y = (i8(5000, scale=rng.uniform(0.05, 0.2), zero_point=rng.integers(-100, 20)) for _ in range(2))
        graph = single_op("LEAKY_RELU", [x], y, alpha=0.1).subgraphs[0]
        code = ir.View.dense(ir.Buffer(x.dtype, 5000), (5000,))[ir.loop_index(5000)]
        lines = short_lines(bind(graph.operators[0], 0, graph.tensors), code)
        found += lines is not None and is_short_arithmetic(lines)
    assert found >= 14


def test_the_sign_flip_is_one_subtraction():
    line, (code,) = line_of("QUANTIZE", [u8(9, scale=0.1, zero_point=128)], i8(scale=0.1))
    assert line is code - 128
