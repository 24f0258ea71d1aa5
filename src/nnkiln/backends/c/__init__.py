"""Prints the compiler's expressions and statements as C. A `Dialect` spells what differs between kinds of C."""

from nnkiln.backends.c.dialect import Dialect
from nnkiln.backends.c.printer import Printer
from nnkiln.backends.c.text import quoted

__all__ = ["Dialect", "Printer", "quoted"]
