"""Python's side of `library.c`: all that makes or changes one of its structures."""

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from ctypes import addressof, c_char_p, c_int32, c_void_p

import numpy as np

from nnkiln.formats import Source, load
from nnkiln.graph import BackendError, Error, ExecutionError, InputError, Model
from nnkiln.graph.model import usable_signatures
from nnkiln.litert.c import structures
from nnkiln.litert.c.structures import CInterpreter, CModel, Copy, CRunner, CSubgraph, CTensor, Ends, array_of, text
from nnkiln.litert.engines import Engines
from nnkiln.litert.tensors import Tensors
from nnkiln.runtime.native import NativeCall, native_call
from nnkiln.runtime.settings import Settings

_DONE = 1  # C takes any address for success
_HELD: set[object] = set()  # by C
_must_stop = 0


def attach(layout: int, must_stop: int) -> None:
    global _must_stop
    if layout != structures.LAYOUT:
        raise BackendError("this library was built by another release of nnkiln")
    _must_stop = must_stop


def call(target: object, method: str, arguments: tuple[object, ...]) -> int | bytes:
    """Gives an address, or the message of an error."""
    try:
        return getattr(target, method)(*arguments) or _DONE
    except Exception as error:
        return text(str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}")


def model_from_file(path: bytes) -> int:
    return model_from_bytes(os.fsdecode(path))


def model_from_bytes(source: Source) -> int:
    return _held(_Model(load(source)))


def interpreter_of(model: "_Model", threads: int) -> int:
    return _held(_Interpreter(model.model, max(threads, 1)))


def delete(handle: object) -> None:
    _HELD.discard(handle)


def _held(handle: "_Model | _Interpreter") -> int:
    _HELD.add(handle)
    return addressof(handle.structure)


class _Model:
    def __init__(self, model: Model) -> None:
        self.model, self.structure = model, CModel(id(self))


class _Interpreter:
    def __init__(self, model: Model, threads: int) -> None:
        self.engines = Engines(model, Settings("cpu", threads))
        self.subgraphs: dict[int, _Subgraph] = {}
        self.structure, main = CInterpreter(id(self)), model.subgraphs[0]
        ends = ([(main.tensors[number].name, number) for number in end] for end in (main.inputs, main.outputs))
        self.structure.main = self._runner("", 0, *ends)
        runners = [
            self._runner(each.key, each.subgraph, sorted(each.inputs.items()), sorted(each.outputs.items()))
            for each in usable_signatures(model)
        ]
        self.structure.signature_count, self.structure.signatures = len(runners), array_of(CRunner, runners)

    def _runner(self, key: str, index: int, *ends: list[tuple[str, int]]) -> CRunner:
        subgraph = self.subgraphs[index] = self.subgraphs.get(index) or _Subgraph(self, index)
        described = (
            Ends(
                len(named),
                array_of(c_int32, [number for _, number in named]),
                array_of(c_char_p, [text(name) for name, _ in named]),
                array_of(c_void_p, [subgraph.describe(number) for _, number in named]),
            )
            for named in ends
        )
        return CRunner(text(key), addressof(self.structure), addressof(subgraph.structure), *described)


class _Subgraph:
    def __init__(self, interpreter: _Interpreter, index: int) -> None:
        self._interpreter = weakref.proxy(interpreter)  # so that deleting it frees its memory at once
        self._graph, self._tensors = interpreter.engines.model.subgraphs[index], Tensors(interpreter.engines, index)
        self.structure = CSubgraph(id(self))
        self._described: dict[int, CTensor] = {}
        self._native: NativeCall | None = None
        self._settled: object = None  # the state's layout, when it was last tried to do without Python

    def describe(self, number: int) -> int:
        if number not in self._described:
            self._described[number] = CTensor(self._graph.tensors[number])
            self._described[number].show(*self._tensors.storage(number))
        return addressof(self._described[number])

    def tensor(self, number: int) -> int:
        """An inner one is kept from now on."""
        if not 0 <= number < len(self._tensors):
            raise InputError(f"there is no tensor {number}, only {len(self._tensors)} in all")
        if number not in self._described:
            self._change(self._tensors.keep, number)
        return self.describe(number)

    def resize(self, number: int, sizes: bytes) -> None:
        shape = tuple(np.frombuffer(sizes, np.int32).tolist())
        if shape != self._tensors.storage(number)[0]:
            self._change(self._tensors.resize, number, shape, False)

    def allocate(self) -> None:
        for tensor in map(self._graph.tensors.__getitem__, (*self._graph.inputs, *self._graph.outputs)):
            if not structures.has_c_form(tensor):
                raise ExecutionError(f"the C library takes no {tensor.dtype} as an input or output: {tensor.name!r}")
        if not (self._native and self._tensors.engine):
            self._change(self._tensors.allocate)

    def reset(self) -> None:
        self._change(self._tensors.reset_variables)

    def invoke(self) -> None:
        try:
            self._tensors.invoke()
        finally:
            self._refresh_all()

    def fail(self, status: int, is_cancelled: int) -> None:
        """After the native call has returned `status`. Its context cannot run again."""
        assert self._native
        error = ExecutionError("the call was cancelled") if is_cancelled else self._native.error(status)
        self._change(lambda: None)
        raise error

    def _change(self, method: Callable[..., object], *arguments: object) -> None:
        self.structure.run = self._settled = None
        try:
            method(*arguments)
        finally:
            self._refresh_all()

    def _refresh_all(self) -> None:
        """The subgraphs share their state, whose arrays may have moved."""
        for subgraph in self._interpreter.subgraphs.values():
            subgraph.refresh()

    def refresh(self) -> None:
        engine = self._tensors.engine
        if engine is None or engine.state.layout is not self._settled:
            self.structure.run = None
            self._native = None
            if engine is not None:
                with suppress(Error):  # which the call through Python will then report
                    self._native = native_call(engine, self._tensors.arrays, _must_stop)
                self._settled = engine.state.layout
            if native := self._native:
                copies = [
                    Copy(target.ctypes.data, source.ctypes.data, target.nbytes) for target, source in native.copies
                ]
                self.structure.copies, self.structure.context = (
                    array_of(Copy, [*copies, Copy()]),
                    native.context.address,
                )
                self.structure.run = native.function
        for number, described in self._described.items():
            described.show(*self._tensors.storage(number))
