from dataclasses import replace

import numpy as np
import pytest
from support.graphs import add_model, block_sparse, everything, holding, with_main

from nnkiln.graph import (
    DType,
    Model,
    ModelError,
    Operator,
    Quantization,
    SparseLevel,
    Subgraph,
    Tensor,
    validate,
)
from nnkiln.graph.limits import MAX_SUBGRAPH_NESTING


def tensor(shape, dtype=DType.FLOAT32, **fields):
    return holding(Tensor("t", dtype, shape, **fields))


def operators(*ends):
    return with_main(add_model(), operators=tuple(Operator("ADD", *pair) for pair in ends))


def calls(*callees):
    """Subgraph i calls each of the subgraphs callees[i]."""
    case = [Operator("STABLEHLO_CASE", (), (), {"branch_subgraph_indices": called}) for called in callees]
    return Model(tuple(Subgraph((), (operator,), (), ()) for operator in case))


def sparse(segments=(0, 2, 3), indices=(0, 1, 1), **fields):
    good = block_sparse()
    outer, _, *inner = good.sparsity.levels
    levels = (outer, SparseLevel(0, np.array(segments), np.array(indices)), *inner)
    return holding(replace(good, sparsity=replace(good.sparsity, **{"levels": levels, **fields})))


def strings(*header):
    return tensor((1,), DType.STRING, data=np.array([*header, 0], "<i4").view(np.uint8))


FAULTS = {
    "has no subgraph": Model(()),
    "a size is negative": tensor((2, -1)),
    "size is past the limit": tensor((0, 1 << 30, 1 << 30, 1 << 30)),
    "rank is past the limit": tensor((1,) * 33),
    "shape signature": tensor((2,), shape_signature=(-1, 2)),
    "7 bytes of data, but its shape and type need 8": tensor((2,), data=np.zeros(7, np.uint8)),
    "3 bytes of data, but its shape and type need 2": tensor((3,), DType.INT4, data=np.zeros(3, np.uint8)),
    "whole blocks of 32": tensor((2, 16), DType.GGML_Q8_0, data=np.zeros(34, np.uint8)),
    "variant tensor cannot be a constant": tensor((1,), DType.VARIANT, data=np.zeros(1, np.uint8)),
    "not a table of 1 string": strings(1, 12, 17),
    "is not a table of 1": strings(2, 12, 16),
    "2 scales for the 3 channel": tensor((3,), quantization=Quantization.of([1, 2])),
    "along axis 2, which it lacks": tensor((2, 2), quantization=Quantization.of([1, 2], axis=2)),
    "2 scale.s. and 3 zero point": tensor((2,), quantization=Quantization(np.ones(2, "f4"), np.zeros(3, "i8"))),
    "blocks of 3 do not divide": tensor((4,), quantization=Quantization.of(1, block_size=3)),
    "1 scale.s. for 2 block": tensor((4,), quantization=Quantization.of(1, block_size=2)),
    "an index is out of range": sparse(indices=(0, 2, 1)),
    "segments do not run": sparse(segments=(0, 4, 3)),
    "2 segments instead of 3": sparse(segments=(0, 3)),
    "order misses an axis": sparse(traversal_order=(0, 1, 2, 2)),
    "cuts axis 5": sparse(block_map=(0, 5)),
    "48 bytes of data, but its shape and type need 32": sparse((0, 1, 2), (0, 1)),
    r"ADD \(operator 0\): there is no tensor 3": operators(((0, 3), (2,))),
    "there is no tensor -2": operators(((0, -2), (2,))),
    "there is no tensor -1": operators(((0, 1), (-1,))),
    "operator 0.: tensor 2 'y' .* is read before": operators(((0, 2), (2,))),
    "the outputs: tensor 2 .* is read before": operators(),
    "operator 1.: tensor 2 .* already has a value": operators(((0, 1), (2,)), ((0, 1), (2,))),
    "tensor 1 'c' .* already has a value": operators(((0, 0), (1,))),
    "the inputs: tensor 0 .* already has a value": with_main(add_model(), inputs=(0, 0)),
    "calls subgraph 1, which is missing": calls((1,)),
    "without end: 0 -> 0": calls((0,)),
    "without end: 1 -> 2 -> 1": calls((1,), (2,), (1,)),
    "nested past the limit": calls(*((n + 1,) for n in range(2000)), ()),
    "are nested past": calls((), *((n,) for n in range(MAX_SUBGRAPH_NESTING + 1))),
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_contradiction_is_named(message):
    with pytest.raises(ModelError, match=message):
        validate(FAULTS[message])


@pytest.mark.parametrize(
    "model",
    [
        everything(),
        sparse(),
        strings(1, 12, 16),
        with_main(add_model(), operators=(), outputs=(0, 0, 1)),
        calls(*((n + 1,) for n in range(MAX_SUBGRAPH_NESTING)), ()),
        calls(*((n + 1, n + 1) for n in range(16)), ()),  # once more would unfold past the limit
    ],
)
def test_well_formed_models_pass(model):
    validate(model)
