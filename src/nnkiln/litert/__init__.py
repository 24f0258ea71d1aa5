"""LiteRT's Python interface on nnkiln. A program switches by changing one import:

from nnkiln.litert import Interpreter   # was: from ai_edge_litert.interpreter import Interpreter
"""

from nnkiln.litert.interpreter import (
    Delegate,
    Interpreter,
    InterpreterWithCustomOps,
    OpResolverType,
    SignatureRunner,
    load_delegate,
)

__all__ = ["Delegate", "Interpreter", "InterpreterWithCustomOps", "OpResolverType", "SignatureRunner", "load_delegate"]
