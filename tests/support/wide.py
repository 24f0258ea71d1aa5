"""A float model in float64, and the contract's rule for how far from that a result may be."""

from dataclasses import replace

import numpy as np

from nnkiln import ops
from nnkiln.graph import DType
from nnkiln.ops.formula import FORMULAS


def _widened(value):
    return value.astype(np.float64) if value is not None and value.dtype == np.float32 else value


def _retyped(tensor):
    return replace(tensor, dtype=DType.FLOAT64) if tensor and tensor.dtype is DType.FLOAT32 else tensor


def run_in_float64(model, inputs):
    """The operators' own definitions, never rounded to float32. For one subgraph of pure operators."""
    graph = model.subgraphs[0]
    values = dict(zip(graph.inputs, map(_widened, inputs), strict=True))
    for index, operator in enumerate(graph.operators):
        tensors = [t.with_shape(values[n].shape) if n in values else t for n, t in enumerate(graph.tensors)]
        node = ops.bind(operator, index, tensors)
        given = tuple(map(values.get, operator.inputs, map(_widened, node.values)))
        node = replace(node, values=given)
        node = ops.with_output_shapes(node, ops.output_shapes(node))
        if node.name in FORMULAS:
            node = replace(node, inputs=tuple(map(_retyped, node.inputs)), outputs=tuple(map(_retyped, node.outputs)))
        with np.errstate(all="ignore"):
            results = ops.definition_of(node.name).reference(node, *given)
        for number, result in zip(operator.outputs, results if isinstance(results, list) else [results], strict=True):
            assert result.dtype != np.float32, f"{node} rounds to float32"
            values[number] = result
    return [values[number] for number in graph.outputs]


def distance(a, b):
    return np.abs(a.astype(np.float64) - b).max(initial=0)


def excess(result, reference, exact, least_magnitude=0.0):
    """How many times its allowance a float result is off.

    It may be 1e-4 from the reference; or, where the reference is further than that from float64, twice as far.
    """
    allowed = 1e-4 * max(np.abs(reference).max(initial=0), least_magnitude, np.finfo(np.float32).tiny)
    own_error = distance(reference, exact)
    if own_error > allowed:
        return distance(result, exact) / (2 * own_error)
    return min(distance(result, reference), distance(result, exact)) / allowed
