"""Where TensorFlow is absent: a `tensorflow` that holds only `lite`, for just the code that wants no more of it.

Many packages try `import tensorflow` to choose among runtimes, and must still find none. So the importer's bytecode
decides, and the stand-in leaves `sys.modules` again before the next import statement can find it there.
"""

import builtins
import dis
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from itertools import pairwise
from threading import get_ident
from types import CodeType, FrameType, ModuleType
from typing import Any

_VERSION = "2.20.0"
_MODULES = {  # with the names that each takes from `nnkiln.litert`
    "tensorflow.lite": "Interpreter",
    "tensorflow.lite.experimental": "OpResolverType load_delegate",
    "tensorflow.lite.python": "",
    "tensorflow.lite.python.interpreter": "Delegate Interpreter InterpreterWithCustomOps OpResolverType "
    "SignatureRunner load_delegate",
}
_MACHINERY = "importlib", "_frozen_importlib", "nnkiln.switching."
_HARMLESS = {"lite", "__version__"}
_CAUGHT = {"ImportError", "ModuleNotFoundError", "Exception"}
_LOOK_UPS = "LOAD_ATTR", "LOAD_METHOD"
_Pairs = list[tuple[dis.Instruction, dis.Instruction]]  # of neighbours


def stand_in_spec() -> ModuleSpec | None:
    """For the code that is importing `tensorflow` in this thread."""
    frame, is_wanted = inspect.currentframe(), False
    while frame and str(frame.f_globals.get("__name__")).startswith(_MACHINERY):
        is_wanted |= str(frame.f_locals.get("name")) in _MODULES
        frame = frame.f_back
    loader: Any = _Loader()
    is_wanted = is_wanted or (frame is not None and _wants_only_lite(frame))
    return ModuleSpec("tensorflow", loader, origin=__file__, is_package=True) if is_wanted else None


def _wants_only_lite(frame: FrameType) -> bool:
    """Code that uses more gets it too, if it has no way to go on without."""
    code = frame.f_code
    following = next((each for each in _instructions(code) if each.offset > frame.f_lasti), None)
    if following and (following.opname, following.argval) == ("IMPORT_FROM", "lite"):
        return True
    pairs = _pairs(code)
    imports = [b for a, b in pairs if a.opname == "IMPORT_NAME" and a.argval == "tensorflow"]
    bound = {_variable(b, 0) for b in imports if b.opname.startswith("STORE")}
    if not imports:  # it calls `import_module`
        return any(b.opname in _LOOK_UPS and b.argval == "lite" for _, b in pairs)
    used = _attributes_of(bound, pairs)
    is_read = any("LOAD" in a.opname and _variable(a, 0) in bound for a, _ in pairs)
    if not used and (is_read or any(b.opname == "STORE_GLOBAL" for b in imports)):  # a lazy import, kept for later
        bound |= {a.argval for a, _ in pairs if a.opname in ("STORE_ATTR", "STORE_GLOBAL")}
        used = _attributes_of(bound, _pairs(_module_code(frame)))
    return "lite" in used and (used <= _HARMLESS or _CAUGHT.isdisjoint(code.co_names))


def _pairs(code: CodeType) -> _Pairs:
    return [pair for inner in _with_nested(code) for pair in pairwise(_instructions(inner))]


def _attributes_of(variables: set[object], pairs: _Pairs) -> set[str]:
    return {
        b.argval for a, b in pairs if b.opname in _LOOK_UPS and "LOAD" in a.opname and _variable(a, -1) in variables
    }


def _module_code(frame: FrameType) -> CodeType:
    """Or the frame's own, where the module has no file."""
    names = frame.f_globals
    with suppress(AttributeError, ImportError, KeyError, OSError, SyntaxError, ValueError):
        return names["__loader__"].get_code(getattr(names["__spec__"], "name", names["__name__"])) or frame.f_code
    return frame.f_code


def _variable(instruction: dis.Instruction, which: int) -> object:
    """From Python 3.13, one instruction may name two."""
    value = instruction.argval
    value = value[which] if isinstance(value, tuple) and "FAST" in instruction.opname else value
    return value if isinstance(value, str) else None


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    return (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


class _Loader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def missing(name: str) -> None:
            raise AttributeError(f"TensorFlow is not installed, and nnkiln stands in only for its lite, not for {name}")

        litert = import_module("nnkiln.litert")
        vars(module).update(__version__=_VERSION, __getattr__=missing)
        for name, members in _MODULES.items():
            inner = sys.modules[name] = ModuleType(name)
            vars(inner).update({member: getattr(litert, member) for member in members.split()}, __path__=[])
            inner.__spec__ = ModuleSpec(name, None, origin=__file__, is_package=True)
            parent, _, last = name.rpartition(".")
            setattr(sys.modules[parent], last, inner)
        _forget_at_next_import()


def _forget_at_next_import() -> None:
    usual, thread, is_done = builtins.__import__, get_ident(), False

    def forgetting(*arguments: Any, **named: Any) -> ModuleType:
        nonlocal is_done
        if not is_done and get_ident() == thread:  # which has then finished the import that it was in
            is_done = True
            for name in ("tensorflow", *_MODULES):
                sys.modules.pop(name, None)
        if is_done and builtins.__import__ is forgetting:
            builtins.__import__ = usual
        return usual(*arguments, **named)

    builtins.__import__ = forgetting
