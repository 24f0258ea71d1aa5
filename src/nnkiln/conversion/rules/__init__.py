"""The rules, by the reason for which LiteRT would not run the operator."""

from nnkiln.conversion.rewriting import rewrite
from nnkiln.conversion.rules import circle, nnapi, recurrent, suppression, types, weighted  # noqa: F401 (these register the rules)

__all__ = ["rewrite"]
