"""The table of lowering rules. A rule turns one checked node, all of whose shapes are known, into kernels.

    @lowers("FLOOR")
    def _floor(node: Node, lowering: Lowering) -> None:
        lowering.elementwise(ir.floor, lowering.input(0))

A rule is not called for a pure node whose outputs are all empty.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from nnkiln.compiler.lowering import rules
from nnkiln.graph import DType
from nnkiln.graph.frozen import frozen
from nnkiln.graph.limits import MAX_COMPILED_ELEMENTS
from nnkiln.ops import Node, definition_of, definitions
from nnkiln.ops.formula import FORMULAS
from nnkiln.ops.lazy_table import LazyTable

Emit: TypeAlias = Callable[[Node, Any], None]  # it is given the `Lowering`, which looks rules up here

HOST_ONLY_TYPES = (DType.STRING, DType.VARIANT, DType.COMPLEX128)
ANY_FORMULA = "any formula"  # in place of a name, for the rule that serves all operators that are one


@frozen
class Rule:
    emit: Emit
    accepts: Callable[[Node], bool]


_RULES: LazyTable[Rule] = LazyTable(rules)


def lowers(*names: str, when: Callable[[Node], bool] = lambda node: True) -> Callable[[Emit], Emit]:
    """Register the decorated function for the operators `names`. Nodes that fail `when` stay on the reference."""

    def register(emit: Emit) -> Emit:
        _RULES.registered.update(dict.fromkeys(names, Rule(emit, when)))
        return emit

    return register


def rule_for(name: str) -> Rule | None:
    if name not in definitions():
        return None
    return _RULES.get(ANY_FORMULA if name in FORMULAS else name)


def can_lower(node: Node) -> bool:
    rule = rule_for(node.name)
    if rule is None or definition_of(node.name).is_python or any(tensor.is_variable for tensor in node.outputs):
        return False
    tensors = [tensor for tensor in (*node.inputs, *node.outputs) if tensor is not None]
    fit = all(t.dtype not in HOST_ONLY_TYPES and t.size <= MAX_COMPILED_ELEMENTS for t in tensors)
    return fit and rule.accepts(node)
