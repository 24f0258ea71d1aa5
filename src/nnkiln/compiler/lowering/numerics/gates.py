"""An 8-bit x × f(x), as converters spell SiLU and its kin, has 256 results. So one table does the work of both."""

import numpy as np

from nnkiln.compiler.ir import Expr, View
from nnkiln.ops import Node
from nnkiln.ops.formula import BYTES, FORMULAS

_TABULATED = ("LOGISTIC", "TANH")  # in 8 bits these are a table already, so the new one costs no more


class Gates:
    def __init__(self) -> None:
        self._functions: dict[tuple[int, int], Node] = {}  # by their subgraph and their output

    def note(self, node: Node) -> None:
        if node.name in _TABULATED and node.input(0).dtype in BYTES and not node.input(0).is_variable:
            self._functions[node.subgraph, node.operator.outputs[0]] = node

    def product(self, node: Node, operands: list[Expr]) -> Expr | None:
        """The node's output from its operands' codes, if it is such a product."""
        for gate in (0, 1) if node.name == "MUL" and node.output.dtype in BYTES else ():
            function = self._functions.get((node.subgraph, node.operator.inputs[gate]))
            if function and function.operator.inputs[0] == node.operator.inputs[1 - gate]:
                least, greatest = function.input(0).dtype.limits
                codes = np.arange(least, greatest + 1).astype(function.input(0).dtype.numpy)
                factors = [codes, FORMULAS[function.name].apply(function, [codes])]
                table = FORMULAS["MUL"].apply(node, factors if gate else factors[::-1])
                return View.constant(table)[operands[1 - gate] - least]
        return None
