"""TFLite, Circle and nnpackage files to and from the graph."""

from nnkiln.formats.loading import Source, load
from nnkiln.formats.saving import format_of, save, serialize

__all__ = ["Source", "format_of", "load", "save", "serialize"]
