"""A finished model on one back end: an engine for each way in which its executions have needed it translated.

Most models need just one. Others are added for omitted inputs, and for new answers to the translation's questions. All
sizes of unspecified dimensions share one, unless its translation must know them.
"""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

from nnkiln.graph import Array, Error, ExecutionError, Fault, InputError, Model, Shape
from nnkiln.nnapi.codes import DEFAULT_LOOP_TIMEOUT_NS
from nnkiln.nnapi.device import has_half_precision
from nnkiln.nnapi.dump import dump
from nnkiln.nnapi.errors import bad_data, require_data
from nnkiln.nnapi.operands import Definition, Operand, Operation, allows, as_truths, bytes_of, typed
from nnkiln.nnapi.profiling import Recording, in_terms_of_nnapi
from nnkiln.nnapi.translation import Answers, Question, Translation, translate
from nnkiln.runtime.engine import Engine, SharedCode
from nnkiln.runtime.mirrors import Mirror, run_mirrored
from nnkiln.runtime.profile import Profile
from nnkiln.runtime.profiler import profile
from nnkiln.runtime.settings import Settings
from nnkiln.transform.values import is_static

DEFAULT_LOOP_TIMEOUT = DEFAULT_LOOP_TIMEOUT_NS / 1e9
_MOST_KEPT = 64
Inputs: TypeAlias = Sequence[Array | None]  # None where one is omitted
Mirrors: TypeAlias = Sequence[Mirror | None]  # of each input or output that may lie on a device
_Shapes: TypeAlias = tuple[Shape | None, ...]
_T = TypeVar("_T")


def _threads() -> int | None:
    setting = os.environ.get("NNKILN_NNAPI_THREADS", "")
    if setting and not (setting.isdecimal() and int(setting)):
        raise bad_data(f"NNKILN_NNAPI_THREADS must be a positive integer, not {setting!r}")
    return int(setting) if setting else None


class Runner:
    """One translation, which is compiled when it is first needed."""

    def __init__(self, translation: Translation, backend: str, cache_dir: Path | None, relaxed: bool = False) -> None:
        self.translation, self._backend, self._cache_dir, self._relaxed = translation, backend, cache_dir, relaxed
        graph = translation.graph
        names = {operator.name for subgraph in graph.subgraphs for operator in subgraph.operators}
        self._loops, self._draws = "WHILE" in names, "MULTINOMIAL" in names
        self._lock = threading.Lock()
        self._engine: Engine | None = None
        folder = os.environ.get("NNKILN_NNAPI_PROFILE")
        self.recording = Recording(Path(folder).absolute(), translation) if folder else None

    def compile(self) -> Engine:
        if self._engine is None:
            with self._lock:
                self._engine = self._engine or self._new_engine()
        return self._engine

    def _new_engine(self) -> Engine:
        precision = "float16" if self._relaxed and has_half_precision(self._backend) else "float32"
        settings = Settings(self._backend, _threads(), precision=precision)
        engine = Engine(SharedCode(self.translation.graph, settings, self._cache_dir))
        if all(map(is_static, engine.inputs)):
            engine.prepare()
        return engine

    def run(
        self, inputs: Inputs, out: list[Array] | None = None, loop_timeout: float = DEFAULT_LOOP_TIMEOUT
    ) -> list[Array]:
        arrays, timeout = [x for x in inputs if x is not None], loop_timeout if self._loops else None
        return self._with_engine(self.recording.run if self.recording else Engine.run, arrays, out, timeout)

    @property
    def uses_mirrors(self) -> bool:
        return self._backend == "opencl" and not self.recording

    def run_mirrored(
        self, inputs: Inputs, sources: Mirrors, targets: Mirrors, loop_timeout: float
    ) -> tuple[list[Array], set[int]]:
        """The outputs, and the positions of those that are on the device instead, in their targets."""
        arrays, timeout = [x for x in inputs if x is not None], loop_timeout if self._loops else None
        given = [source for x, source in zip(inputs, sources, strict=True) if x is not None]
        return self._with_engine(run_mirrored, arrays, timeout, given, targets)

    def _with_engine(self, run: Callable[..., _T], *arguments: object) -> _T:
        engine = self.compile().clone() if self._draws else self.compile()  # each execution starts from the seeds
        try:
            return run(engine, *arguments)
        except (ExecutionError, InputError) as error:
            raise type(error)(self._in_terms_of_nnapi(error)) from None

    def profile(self, inputs: Inputs, runs: int | None, loop_timeout: float) -> Profile:
        arrays, timeout = [x for x in inputs if x is not None], loop_timeout if self._loops else None
        return in_terms_of_nnapi(profile(self.compile(), arrays, runs, timeout), self.translation)

    def _in_terms_of_nnapi(self, error: Error) -> str:
        """The graph's errors name its own operators, which the client has never seen."""
        fault = Fault.of(error)
        suspects = [self.translation.sources[subgraph][index] for subgraph, index, _ in fault.operators]
        culprits = [source for source in suspects if source.problem] or suspects
        if not culprits:
            return str(error)
        operations = " or ".join(dict.fromkeys(str(source.operation) for source in culprits))
        return f"{operations}: {culprits[0].problem or fault.problem}"

    def fallbacks(self) -> list[Operation]:
        """The operations that run, at least in part, on another back end than the plan's."""
        pairs = zip(self._engine.placement if self._engine else (), self.translation.sources[0], strict=False)
        slow = (source.operation for place, source in pairs if place.backend != self._backend)
        return list(dict.fromkeys(filter(None, slow)))


class Variant:
    """The model for inputs of some shapes."""

    def __init__(self, translation: Translation, runner: Runner) -> None:
        self.checks, self.runner, main = translation.checks, runner, translation.graph.subgraphs[0]
        outputs = [main.tensors[number] for number in main.outputs]
        self.output_shapes = [tensor.shape for tensor in outputs] if all(map(is_static, outputs)) else None


@dataclass(frozen=True)
class _Fork:
    question: Question
    probe: Runner | None


class Plan:
    def __init__(self, model: Definition, backend: str, cache_dir: Path | None = None, dumps: bool = False) -> None:
        self.model, self._backend, self._cache_dir = model, backend, cache_dir
        self._dumps = dumps  # whether the next variant is the first of a compilation
        self._entries: OrderedDict[Hashable, Variant | _Fork] = OrderedDict()
        self._shared: dict[Hashable, Runner | None] = {}
        self._lock = threading.Lock()

    def declared_variant(self) -> Variant | None:
        """The variant for the inputs as they are declared, if the declarations tell enough."""
        if not all(operand.type.nbytes for operand in self.model.inputs):
            return None
        shapes = tuple(operand.type.dimensions for operand in self.model.inputs)
        entry = self._entry(shapes, {})
        return self._dumped(entry, shapes, {}) if isinstance(entry, Variant) else None

    def fallbacks(self) -> list[Operation]:
        """The operations that any variant so far has left to the reference."""
        with self._lock:
            runners = [entry.runner for entry in self._entries.values() if isinstance(entry, Variant)]
        return list(dict.fromkeys(operation for runner in runners for operation in runner.fallbacks()))

    def variant_for(self, inputs: Inputs, loop_timeout: float = DEFAULT_LOOP_TIMEOUT, mirrors: Mirrors = ()) -> Variant:
        return self._dumped(*self._resolve(inputs, loop_timeout, mirrors))

    def graph_for(self, inputs: Inputs) -> Model:
        """What the variant for `inputs` runs, made to stand alone."""
        _, shapes, answers = self._resolve(inputs, DEFAULT_LOOP_TIMEOUT)
        return self._standalone(shapes, answers)

    def _standalone(self, shapes: _Shapes, answers: Answers) -> Model:
        return translate(self.model, shapes, answers, is_guarded=True).graph

    def _resolve(self, inputs: Inputs, loop_timeout: float, mirrors: Mirrors = ()) -> tuple[Variant, _Shapes, Answers]:
        def fetch(operands: Sequence[Operand]) -> None:
            for operand, mirror in zip(self.model.inputs, mirrors, strict=False):
                if mirror and operand in operands:
                    mirror.fetch()

        shapes = tuple([None if x is None else x.shape for x in inputs])
        answers: dict[Any, Any] = {}
        while isinstance(entry := self._entry(shapes, answers), _Fork):
            question = entry.question
            fetch(self.model.inputs if entry.probe else [question.operand])
            if entry.probe:
                array = entry.probe.run(inputs, None, loop_timeout)[0]
            else:
                array = np.asarray(inputs[self.model.inputs.index(question.operand)])
            answers[question.operand, question.topic] = question.answer(array)
        for check in entry.checks:
            fetch(check.operands)
            if problem := check.problem_with(dict(zip(self.model.inputs, inputs, strict=True))):
                raise InputError(f"{check.operation}: {problem}")
        return entry, shapes, answers

    def _dumped(self, variant: Variant, shapes: _Shapes, answers: Answers) -> Variant:
        if self._dumps:
            self._dumps = False
            dump(self.model, partial(self._standalone, shapes, answers), [operand for operand, _ in answers])
        return variant

    def _entry(self, shapes: _Shapes, answers: dict[Any, Any]) -> Variant | _Fork:
        key = (shapes, *answers.values())  # the questions follow from the earlier answers
        with self._lock:
            entry = self._entries.get(key)
            if entry is not None:
                self._entries.move_to_end(key)
                return entry
            try:
                translation = translate(self.model, shapes, answers)
                entry = Variant(translation, self._shared_runner(shapes, answers) or self._runner(translation))
            except Question as question:
                probe = Runner(question.probe, self._backend, self._cache_dir) if question.probe else None
                entry = _Fork(question.with_traceback(None), probe)
            self._entries[key] = entry
            if len(self._entries) > _MOST_KEPT:
                self._entries.popitem(last=False)
            return entry

    def _runner(self, translation: Translation) -> Runner:
        return Runner(translation, self._backend, self._cache_dir, self.model.is_relaxed)

    def _shared_runner(self, shapes: _Shapes, answers: dict[Any, Any]) -> Runner | None:
        """That of the translation in which the unspecified dimensions stay open, if there are any and they can."""
        declared = (operand.type.dimensions for operand in self.model.inputs)
        sizes = tuple(
            None if shape is None else tuple(size or None for size in stated or (0,) * len(shape))
            for shape, stated in zip(shapes, declared, strict=True)
        )
        if sizes == shapes or any(isinstance(topic, int) for _, topic in answers):
            return None
        if (key := (sizes, *answers.items())) not in self._shared:
            if len(self._shared) >= _MOST_KEPT:
                del self._shared[next(iter(self._shared))]
            self._shared[key] = None
            with suppress(Question, Error):
                self._shared[key] = self._runner(translate(self.model, sizes, answers))
        return self._shared[key]


def input_arrays(model: Definition, values: Sequence[Any]) -> list[Array | None]:
    """One value for each input of the model, as arrays of the declared types and of the values' own shapes."""
    require_data(len(values) == len(model.inputs), f"the model takes {len(model.inputs)} input(s), not {len(values)}")
    return [
        None if value is None else _as_array(value, operand)
        for value, operand in zip(values, model.inputs, strict=True)
    ]


def _as_array(value: Any, operand: Operand) -> Array:
    raw, shape = bytes_of(value, operand.type, str(operand)), np.shape(value)
    fits = allows(operand.type.dimensions, shape) and bool(shape) == operand.type.is_tensor
    require_data(fits and not isinstance(value, bytes), f"{operand} cannot take an array of the shape {list(shape)}")
    array = typed(raw, operand.type, shape)
    return as_truths(array) if array.dtype == bool else array
