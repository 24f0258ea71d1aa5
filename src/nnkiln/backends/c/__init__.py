"""The C back end: for where there is no llvmlite, but a C compiler. It builds a library, and runs it on one thread."""

from nnkiln.backends.c.backend import CBackend, c_backend

__all__ = ["CBackend", "c_backend"]
