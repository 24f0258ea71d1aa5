"""A small quantised model that an OpenCL driver or a C compiler must get right before it is trusted.

Both do miscompile. This has each kind of kernel, and the arithmetic that they have least practice with: 64-bit
products and shifts, leading zeros, dot products of bytes, local memory and exact division.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nnkiln import ops
from nnkiln.compiler.ir import Program
from nnkiln.compiler.lowering import lower_region
from nnkiln.graph import Array, DType, Quantization, Shape, Subgraph, Tensor
from nnkiln.ops.builder import GraphBuilder

_INPUT_SHAPE = (2, 6, 6, 8)


def first_wrong_operator(load: Callable[[Program], Callable[[tuple[Array, ...]], None]]) -> str:
    """The name of the first whose result is not the reference's; empty if all are right."""
    rng = np.random.default_rng(0)
    graph = _model(rng)
    (source,), x = graph.inputs, rng.integers(-128, 128, _INPUT_SHAPE, np.int8)
    nodes = [ops.bind(operator, index, graph.tensors) for index, operator in enumerate(graph.operators)]
    outputs = graph.outputs
    results = {n: np.zeros(graph.tensors[n].shape, graph.tensors[n].dtype.numpy) for n in outputs}
    load(lower_region(nodes, {source: graph.tensors[source]}, outputs)[0])((x, *results.values()))
    computed = {source: x}
    for node in nodes:
        (output,), values = node.operator.outputs, tuple(map(computed.get, node.operator.inputs, node.values))
        [computed[output]] = ops.evaluate(replace(node, values=values))
        if output in results and not np.array_equal(computed[output], results[output]):
            return node.name
    return ""


def _model(rng: np.random.Generator) -> Subgraph:
    b = GraphBuilder()

    def codes(scale: float, zero_point: int, dtype: DType = DType.INT8) -> Tensor:
        return Tensor("", dtype, _INPUT_SHAPE, Quantization.of(scale, zero_point))

    def weights(shape: Shape, axis: int = 0) -> int:
        scales = rng.uniform(0.001, 0.003, shape[axis])
        return b.constant(rng.integers(-127, 128, shape), DType.INT8, Quantization.of(scales, 0, axis))

    x = b.input(codes(0.02, -7))
    filtered = b.apply("CONV_2D", x, weights((8, 3, 3, 8)), None, like=codes(0.03, 5))
    blurred = b.apply("DEPTHWISE_CONV_2D", filtered, weights((1, 3, 3, 8), 3), None, like=codes(0.01, -20))
    total = b.apply("ADD", x, blurred, like=codes(0.027, 3))
    b.apply("AVERAGE_POOL_2D", total, filter_height=3, filter_width=3)
    b.apply("MEAN", total, b.constant([1, 2], DType.INT32), like=codes(0.007, 9))
    scores = b.apply("FULLY_CONNECTED", total, weights((64, 48)), None, like=codes(0.04, 11))
    b.apply("SOFTMAX", scores, like=codes(1 / 256, -128), beta=1.0)
    real = b.apply("DEQUANTIZE", scores, like=Tensor("", DType.FLOAT32, ()))
    fine = b.apply("QUANTIZE", real, like=codes(0.00017, 0, DType.INT16))
    b.apply("FULLY_CONNECTED", fine, weights((8, 64)), None, like=codes(0.0003, 0, DType.INT16))
    unseen = b.apply(
        "DEPTHWISE_CONV_2D", x, weights((1, 3, 3, 8), 3), None, like=codes(0.01, 4)
    )  # a GPU never stores it
    b.apply("CONV_2D", unseen, weights((8, 1, 1, 8)), None, like=codes(0.004, -2))
    return b.finish(*(operator.outputs[0] for operator in b.operators if operator.outputs[0] != unseen))
