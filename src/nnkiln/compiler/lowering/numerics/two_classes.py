"""An 8-bit softmax over two classes depends only on the gap between them, so two small tables give all its results."""

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr
from nnkiln.compiler.lowering.symbolic import Symbolic
from nnkiln.graph.sizes import same
from nnkiln.ops.formula import BYTES, FORMULAS


def two_classes(m: Symbolic, x: Expr) -> Expr | None:
    node = m.node
    if node.name != "SOFTMAX" or node.input(0).dtype not in BYTES or not same(m.shape[-1], 2):
        return None
    greatest = node.input(0).dtype.limits[1]
    pairs = np.stack([np.full(256, greatest), greatest - np.arange(256)], 1).astype(node.input(0).dtype.numpy)
    winners, losers = FORMULAS[node.name].apply(node, [pairs], (256, 2)).T
    larger = m.reduce("max", x, [-1])
    gap = ir.clamp(larger - m.reduce("min", x, [-1]), 0, 255)
    return ir.select(x < larger, m.lookup(losers, gap), m.lookup(winners, gap))
