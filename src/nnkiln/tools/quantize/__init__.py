"""Quantises a float model: runs it on samples for `transform/quantizing`, and measures what comes of that."""

from nnkiln.tools.quantize.api import QuantizationWarning, quantize

__all__ = ["QuantizationWarning", "quantize"]
