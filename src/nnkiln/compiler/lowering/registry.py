"""The table of lowering rules. A rule turns one checked node, all of whose shapes are known, into kernels.

    @lowers("FLOOR")
    def _floor(node: Node, lowering: Lowering) -> None:
        lowering.elementwise(ir.floor, lowering.input(0))

A rule is not called for a pure node whose outputs are all empty.
"""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, TypeAlias

from nnkiln.compiler.lowering import rules
from nnkiln.graph import DType
from nnkiln.graph.limits import MAX_COMPILED_ELEMENTS
from nnkiln.ops import Node, definition_of

if TYPE_CHECKING:
    from nnkiln.compiler.lowering.context import Lowering

Emit: TypeAlias = Callable[[Node, "Lowering"], None]

HOST_ONLY_TYPES = (DType.STRING, DType.VARIANT, DType.COMPLEX128)


@dataclass(frozen=True)
class Rule:
    emit: Emit
    accepts: Callable[[Node], bool]


_RULES: dict[str, Rule] = {}


def lowers(*names: str, when: Callable[[Node], bool] = lambda node: True) -> Callable[[Emit], Emit]:
    """Register the decorated function for the operators `names`. Nodes that fail `when` stay on the reference."""

    def register(emit: Emit) -> Emit:
        _RULES.update(dict.fromkeys(names, Rule(emit, when)))
        return emit

    return register


@cache
def lowering_rules() -> Mapping[str, Rule]:
    for family in pkgutil.iter_modules(rules.__path__):
        importlib.import_module(f"{rules.__name__}.{family.name}")
    return _RULES


def can_lower(node: Node) -> bool:
    rule = lowering_rules().get(node.name)
    if rule is None or definition_of(node.name).is_python or any(tensor.is_variable for tensor in node.outputs):
        return False
    tensors = [tensor for tensor in (*node.inputs, *node.outputs) if tensor is not None]
    fit = all(t.dtype not in HOST_ONLY_TYPES and t.size <= MAX_COMPILED_ELEMENTS for t in tensors)
    return fit and rule.accepts(node)
