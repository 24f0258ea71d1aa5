"""TFLite, Circle and nnpackage files to and from the graph."""

from nnkiln.formats.loading import Source, load
from nnkiln.formats.saving import save, serialize

__all__ = ["Source", "load", "save", "serialize"]
