"""Writes a model as a library or as C source that runs without Python. Private: `nnkiln export` is its front door."""

from nnkiln.export.package import Package, export_model

__all__ = ["Package", "export_model"]
