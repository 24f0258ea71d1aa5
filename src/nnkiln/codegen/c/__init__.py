"""Prints the compiler's expressions and statements as C. A `Dialect` spells what differs between kinds of C."""

from nnkiln.codegen.c.dialect import Dialect
from nnkiln.codegen.c.printer import Printer
from nnkiln.codegen.c.text import quoted

__all__ = ["Dialect", "Printer", "quoted"]
