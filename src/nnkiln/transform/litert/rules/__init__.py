"""The rules, by the reason for which LiteRT would not run the operator."""

from nnkiln.transform.litert.rules import circle, nnapi, recurrent, suppression, types, weighted  # noqa: F401 (these register the rules)
from nnkiln.transform.litert.table import replacement

__all__ = ["replacement"]
