"""From checked operators to kernels."""

from nnkiln.compiler.lowering.context import Lowering, Padded
from nnkiln.compiler.lowering.regions import lower_region
from nnkiln.compiler.lowering.registry import can_lower, lowers, rule_for

__all__ = ["Lowering", "Padded", "can_lower", "lower_region", "lowers", "rule_for"]
