"""A new test case is one line, and runs in LiteRT and on every back end.

    from support import check, const, f32, i8, single_op

    check(single_op("ADD", [f32(2, 3), const([1.0, 2.0, 3.0])], f32(), fused_activation_function="RELU"))

Tensors
    f32(2, 3), i8(1, 4, scale=0.5, zero_point=-3)   an input, or (with no shape) an output; also f16 f64 u8 i16 u16 i32
                                                    u32 i64 u64 boolean c64 string, and tensor(DType.INT4, ...)
    i8(8, 3, scale=[...], zero_point=0, axis=0)     per channel
    f32(5, span=(0.1, 9))                           random data comes from that range, both ends included
    const([1, 2]), const(array, like=i8(scale=1))   a constant; Python numbers become int32 and float32
    weights(i8(8, 3, scale=0.1), seed=1)            a constant with random elements
    given(array), given(array, like=...)            an input that `check` feeds with `array`
    variable(f32(1, 4))                             a variable tensor
    None                                            an omitted input

Models
    single_op(name, inputs, output or [outputs], intermediates=[...], custom_options=b"" or {...}, version=1, **options)
    model_of(subgraph, ...)                         from `nnkiln.ops.builder.GraphBuilder` subgraphs

Checks
    check(model, inputs=None, ...)                  see its docstring; returns the reference's outputs
    check_refused(model, "regex")                   `compile` raises ModelError or UnsupportedError, on each back end
    check_fails(model, inputs, "regex")             `run` raises ExecutionError or InputError, on each back end
    assert_matches(actual, expected)                one array against another, by the rules of `check`
    run_litert(model or bytes, inputs)              LiteRT's reference kernels
    COMPILED, BACKENDS                              the names of the back ends, without and with the reference

`support.flow` builds models of several operators and subgraphs, and `support.corpus` gives the real ones.
"""

from support.models import (
    boolean,
    c64,
    const,
    f16,
    f32,
    f64,
    given,
    i8,
    i16,
    i32,
    i64,
    model_of,
    random_array,
    random_inputs,
    single_op,
    string,
    tensor,
    u8,
    u16,
    u32,
    u64,
    variable,
    weights,
)  # fmt: skip
from support.oracle import BACKENDS, COMPILED, assert_matches, check, check_fails, check_refused, run_litert

__all__ = [
    "BACKENDS", "COMPILED", "assert_matches", "boolean", "c64", "check", "check_fails", "check_refused", "const", "f16",
    "f32", "f64", "given", "i8", "i16", "i32", "i64", "model_of", "random_array", "random_inputs", "run_litert",
    "single_op", "string", "tensor", "u8", "u16", "u32", "u64", "variable", "weights",
]  # fmt: skip
