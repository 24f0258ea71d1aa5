"""One use of a compilation: where its inputs and outputs lie, and the ways to compute."""

import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from nnkiln.graph import Array, InputError, Shape
from nnkiln.graph.deadlines import within
from nnkiln.nnapi.codes import DEFAULT_LOOP_TIMEOUT_NS, MAXIMUM_LOOP_TIMEOUT_NS, DurationCode, ResultCode
from nnkiln.nnapi.compilation import Compilation, with_dimensions
from nnkiln.nnapi.errors import (
    Error,
    bad_data,
    listed,
    member,
    require_data,
    require_index,
    require_object,
    require_state,
    unsigned,
    with_result_codes,
)
from nnkiln.nnapi.event import Event
from nnkiln.nnapi.memory import Memory, Role
from nnkiln.nnapi.operands import Operand, OperandType, allows, as_truths, bytes_of, merged, typed
from nnkiln.runtime.arguments import shared_array
from nnkiln.runtime.mirrors import Mirror
from nnkiln.runtime.profile import Profile

_TOO_LATE = "the computation did not end within its timeout"


class Burst:
    """A run of executions of one compilation, one at a time."""

    def __init__(self, compilation: Compilation) -> None:
        require_object(compilation, Compilation)
        self._plan = compilation._plan
        self._busy = threading.Lock()


class _State(Enum):
    PREPARING = "has not been computed"
    COMPUTING = "is being computed"
    SUCCEEDED = "has been computed"
    TOO_SMALL = "had too small an output"
    FAILED = "failed"


@dataclass
class _Argument:
    type: OperandType  # the operand's, with the dimensions that the client has added
    array: Array | None  # an input's elements, or an output's bytes; None if it is omitted
    memory: Memory | None = None

    @property
    def mirror(self) -> Mirror | None:
        """If it has one, `array` is up to date only once that is fetched."""
        return self.memory._mirror if self.memory else None


def _completed(operand: Operand, type: OperandType | None) -> OperandType:
    """Android reads only the dimensions of `type`, and clients such as PyTorch fill in the rest loosely."""
    if type is None:
        return operand.type
    require_object(type, OperandType)
    if merged(operand.type.dimensions, type.dimensions) != type.dimensions:
        raise bad_data(f"{type} may only add to the dimensions of {operand}")
    return _resized(operand.type, type.dimensions)


def _shared(value: Any, operand: Operand) -> Any:
    try:
        return shared_array(value)
    except InputError as error:
        raise bad_data(f"{operand} cannot take this array: {error}") from None


def _tells_its_shape(value: Any, type: OperandType) -> bool:
    """Otherwise it is the elements of a known shape in a row, perhaps with padding."""
    if isinstance(value, np.ndarray):
        return value.ndim > 1 or not type.nbytes or value.shape == type.dimensions != ()
    return isinstance(value, list | tuple) and not type.nbytes


def _resized(type: OperandType, dimensions: Shape) -> OperandType:
    return type if dimensions == type.dimensions else OperandType(type.code, dimensions, type.scale, type.zero_point)


class Execution:
    """Set each input and output, then compute. Buffers are used in place, and times are in nanoseconds."""

    def __init__(self, compilation: Compilation) -> None:
        require_object(compilation, Compilation)
        self._compilation, self._plan = compilation, compilation._plan
        model = self._plan.model
        self._arguments: dict[str, list[_Argument | None]] = {
            "input": [None] * len(model.inputs),
            "output": [None] * len(model.outputs),
        }
        self._state = _State.PREPARING
        self._lock = threading.Lock()
        self._is_reusable = self._is_padded = self._is_timed = False
        self._timeout, self._loop_timeout = 0, DEFAULT_LOOP_TIMEOUT_NS
        self._shapes: list[Shape] = []
        self._durations: list[int] = []  # by DurationCode

    def set_input(self, index: int, value: Any, type: OperandType | None = None) -> None:
        """`value` is an array, numbers or raw bytes, or None to omit the input. An array tells its own shape."""
        operand = self._unset("input", index)
        complete, value = _completed(operand, type), _shared(value, operand)
        if value is None:
            self._arguments["input"][index] = _Argument(complete, None)
        elif _tells_its_shape(value, complete):
            raw, shape = bytes_of(value, complete, str(operand)), np.shape(value)
            fits = raw.size and complete.is_tensor and allows(complete.dimensions, shape)
            require_data(fits, f"{operand} cannot take an array of the shape {list(shape)}")
            array = value if isinstance(value, np.ndarray) else typed(raw, complete, shape)
            self._arguments["input"][index] = _Argument(_resized(complete, shape), array)
        else:
            self._bind("input", index, complete, bytes_of(value, complete, str(operand)))

    def set_output(self, index: int, buffer: Any, type: OperandType | None = None) -> None:
        """`buffer` is a contiguous array or other writable buffer, or None if the output is not wanted."""
        operand = self._unset("output", index)
        complete, buffer = _completed(operand, type), _shared(buffer, operand)
        if buffer is None:
            self._arguments["output"][index] = _Argument(complete, None)
            return
        is_copied = isinstance(buffer, np.generic | int | float | list | tuple)
        if is_copied or (isinstance(buffer, np.ndarray) and not buffer.flags.c_contiguous):
            raise bad_data(f"{operand} needs a contiguous array or buffer to be written to")
        self._bind("output", index, complete, bytes_of(buffer, complete, str(operand)))

    def set_input_from_memory(
        self, index: int, memory: Memory, offset: int = 0, length: int = 0, type: OperandType | None = None
    ) -> None:
        self._bind_memory("input", index, memory, offset, length, type)

    def set_output_from_memory(
        self, index: int, memory: Memory, offset: int = 0, length: int = 0, type: OperandType | None = None
    ) -> None:
        self._bind_memory("output", index, memory, offset, length, type)

    def enable_input_and_output_padding(self, enable: bool = True) -> None:
        """Accept buffers that are longer than their operands."""
        self._require_preparing()
        require_state(not any(map(any, self._arguments.values())), "an input or output has been set already")
        self._is_padded = enable

    def set_reusable(self, reusable: bool = True) -> None:
        """Allow computing again, on whatever the same buffers then hold."""
        self._require_preparing()
        self._is_reusable = reusable

    def set_measure_timing(self, measure: bool = True) -> None:
        self._compilation._require_one_device("timing")
        self._require_preparing()
        self._is_timed = measure

    def set_timeout(self, duration: int) -> None:
        """Make a computation fail if it ends later than this after its start; 0 is no limit."""
        self._compilation._require_one_device("a timeout")
        self._require_preparing()
        self._timeout = unsigned(duration, "a timeout")

    def set_loop_timeout(self, duration: int) -> None:
        """How long WHILE may loop: 2 s unless set, and 15 s at most."""
        self._require_preparing()
        self._loop_timeout = min(unsigned(duration, "a timeout"), MAXIMUM_LOOP_TIMEOUT_NS)

    def compute(self) -> None:
        self._compute(self._start(self._require_written_inputs))

    def burst_compute(self, burst: Burst) -> None:
        require_object(burst, Burst)
        require_data(burst._plan is self._plan, "the burst is of another compilation")
        require_state(burst._busy.acquire(blocking=False), "the burst is computing another execution")
        try:
            self.compute()
        finally:
            burst._busy.release()

    def start_compute(self) -> Event:
        """Compute in the background."""
        return Event._start(partial(self._compute, self._start(self._require_written_inputs)), fenced=False)

    def start_compute_with_dependencies(self, dependencies: Sequence[Event], duration: int = 0) -> Event:
        """Compute in the background once all `dependencies` have happened, and within `duration` of that if not 0."""
        dependencies, duration = listed(dependencies, "dependencies"), unsigned(duration, "a timeout")
        for dependency in dependencies:
            require_object(dependency, Event)
        started = self._start(partial(self._require_fit_for_fences, duration))
        return Event._start(partial(self._compute, started, dependencies, duration), fenced=True)

    def output_dimensions(self, index: int) -> Shape:
        """An output's actual shape, also after the computation has failed with OUTPUT_INSUFFICIENT_SIZE."""
        require_state(self._state in (_State.SUCCEEDED, _State.TOO_SMALL), f"the execution {self._state.value}")
        require_index(index, len(self._shapes), "output")
        return self._shapes[index]

    def duration(self, code: int = DurationCode.DURATION_ON_HARDWARE) -> int:
        kind = member(DurationCode, code)
        require_state(self._state is _State.SUCCEEDED, f"the execution {self._state.value}")
        require_state(self._is_timed, "the execution was not asked to measure its timing")
        return self._durations[kind]

    def profile(self, runs: int | None = None) -> Profile:
        """Time each kernel on the inputs that are set, as `Network.profile` does. No output is written."""
        arguments = self._arguments["input"]
        if not all(arguments):
            raise bad_data(f"input {arguments.index(None)} has not been set")
        self._require_written_inputs()
        inputs, loop_seconds = [_elements(argument) for argument in arguments if argument], self._loop_seconds(math.inf)
        with with_result_codes():
            _fetch(argument.mirror for argument in arguments if argument)
            return self._plan.variant_for(inputs, loop_seconds).runner.profile(inputs, runs, loop_seconds)

    def _require_preparing(self) -> None:
        if self._state is not _State.PREPARING:
            raise Error(ResultCode.BAD_STATE, f"the execution {self._state.value}")

    def _unset(self, kind: str, index: int) -> Operand:
        self._require_preparing()
        operand = self._compilation._operand(kind, index)
        require_state(self._arguments[kind][index] is None, f"{kind} {index} has been set already")
        return operand

    def _bind(self, kind: str, index: int, type: OperandType, raw: Array, memory: Memory | None = None) -> None:
        needed = type.nbytes
        if needed and (raw.size < needed or (raw.size > needed and not self._is_padded)):
            raise bad_data(
                f"{kind} {index}, {self._compilation._operand(kind, index)}, takes {needed} bytes, not {raw.size}"
            )
        if kind == "output":
            require_data(raw.flags.writeable, f"the buffer of output {index} is read-only")
        elif needed:
            raw = typed(raw, type, type.dimensions)
        else:
            raise bad_data(
                f"input {index}, {self._compilation._operand(kind, index)}, needs a type with its full shape"
            )
        self._arguments[kind][index] = _Argument(type, raw, memory)

    def _bind_memory(
        self, kind: str, index: int, memory: Memory, offset: int, length: int, type: OperandType | None
    ) -> None:
        require_object(memory, Memory)
        complete = _completed(self._unset(kind, index), type)
        raw = memory._region(offset, length, Role(weakref.ref(self._compilation), kind, index))
        if memory._operand:
            held = memory._operand.type
            require_data(merged(complete.dimensions, held.dimensions) is not None, f"the memory holds {held}")
            if kind == "output" or complete.nbytes:
                complete = held
        self._bind(kind, index, complete, raw, memory)

    def _start(self, check: Callable[[], None]) -> int:
        """Take the execution for a computation, which has failed if it cannot begin. Returns the time."""
        with self._lock:
            if self._state is _State.COMPUTING or not self._is_reusable:
                self._require_preparing()
            self._state = _State.COMPUTING
        try:
            for kind, arguments in self._arguments.items():
                if not all(arguments):
                    raise bad_data(f"{kind} {arguments.index(None)} has not been set")
            check()
        except Error:
            self._end(_State.FAILED)
            raise
        return time.monotonic_ns()

    def _require_written_inputs(self) -> None:
        for input in self._arguments["input"]:
            if input and input.memory and not input.memory._initialized:
                raise Error(ResultCode.OP_FAILED, "an input lies in memory that nothing has been written to")

    def _require_fit_for_fences(self, duration: int) -> None:
        if duration:
            self._compilation._require_one_device("a timeout")
        for operand, output in zip(self._plan.model.outputs, self._arguments["output"], strict=True):
            if output and output.array is not None and not output.type.nbytes:
                raise bad_data(f"with dependencies, the shape of {operand} must be known")

    def _end(self, outcome: _State) -> None:
        for output in self._arguments["output"]:
            if output and output.memory:
                output.memory._mark(written=outcome is _State.SUCCEEDED)
        self._state = outcome

    def _compute(self, started: int, dependencies: Sequence[Event] = (), duration: int = 0) -> None:
        outcome = _State.FAILED
        try:
            for dependency in dependencies:
                _await(dependency)
            self._require_written_inputs()  # a dependency may have been their writer
            ready = time.monotonic_ns()
            deadline = min(started + (self._timeout or math.inf), ready + (duration or math.inf))
            with with_result_codes():
                busy = self._run(deadline)
            for index, operand in enumerate(self._plan.model.outputs):
                if not self._is_sufficient(index):
                    outcome, problem = _State.TOO_SMALL, f"came out as {list(self._shapes[index])}"
                    raise Error(
                        ResultCode.OUTPUT_INSUFFICIENT_SIZE, f"{operand} {problem}, which its buffer cannot hold"
                    )
            ended = time.monotonic_ns()
            self._durations, outcome = [busy, ended - started, busy, ended - ready], _State.SUCCEEDED
        finally:
            self._end(outcome)

    def _run(self, deadline: float) -> int:
        """Fill the outputs that have room, and note all their shapes. Returns the time that the network took."""
        inputs = [_elements(argument) for argument in self._arguments["input"] if argument]
        outputs = [argument for argument in self._arguments["output"] if argument]
        sources = [argument.mirror for argument in self._arguments["input"] if argument]
        targets = [output.mirror for output in outputs]
        variant = self._plan.variant_for(inputs, self._loop_seconds(deadline), sources)
        variant.runner.compile()
        is_mirrored = variant.runner.uses_mirrors and any(sources + targets)
        out = None if is_mirrored else _in_place(outputs, variant.output_shapes)

        def run() -> tuple[list[Array], set[int]]:
            if is_mirrored:
                return variant.runner.run_mirrored(inputs, sources, targets, self._loop_seconds(deadline))
            _fetch(sources)
            return variant.runner.run(inputs, out, self._loop_seconds(deadline)), set()

        before = time.monotonic_ns()
        # The compile above is waited for: a C program may exit under one that was left running.
        results, resident = run() if deadline == math.inf else within((deadline - before) / 1e9, _TOO_LATE, run)
        busy = time.monotonic_ns() - before
        self._loop_seconds(deadline)
        if variant.runner.recording:
            variant.runner.recording.write_if_due()
        self._shapes = []
        for at, (result, output, operand) in enumerate(zip(results, outputs, self._plan.model.outputs, strict=True)):
            result = with_dimensions(result, operand, output.type.dimensions)
            self._shapes.append(result.shape)
            if at in resident:
                continue
            if target := targets[at]:
                target.written()
            if out is None and output.array is not None and result.nbytes <= output.array.size:
                typed(output.array, output.type, result.shape)[...] = result
        return busy

    def _loop_seconds(self, deadline: float) -> float:
        """How long loops may run from now on. Fails once the deadline has passed."""
        left = deadline - time.monotonic_ns()
        if left < 0:
            raise Error(ResultCode.MISSED_DEADLINE_TRANSIENT, _TOO_LATE)
        return min(left, self._loop_timeout) / 1e9

    def _is_sufficient(self, index: int) -> bool:
        output = self._arguments["output"][index]
        if output is None or output.array is None:
            return True
        return math.prod(self._shapes[index]) * output.type.dtype.itemsize <= output.array.size


def _await(dependency: Event) -> None:
    try:
        dependency.wait()
    except Error as error:
        raise Error(ResultCode.OP_FAILED, f"a dependency failed with {error}") from None


def _fetch(mirrors: Iterable[Mirror | None]) -> None:
    for mirror in filter(None, mirrors):
        mirror.fetch()


def _elements(input: _Argument) -> Array | None:
    if (mirror := input.mirror) and not mirror.is_on_host:  # a device wrote it, so its truths are NumPy's
        return input.array
    return as_truths(input.array) if input.array is not None and input.array.dtype == bool else input.array


def _in_place(outputs: Sequence[_Argument], shapes: Sequence[Shape] | None) -> list[Array] | None:
    """The outputs as arrays that the network can write directly, if all their shapes are known and fit."""
    arrays = []
    for output, shape in zip(outputs, shapes or (), strict=False):
        if output.array is None or math.prod(shape) * output.type.dtype.itemsize > output.array.size:
            return None
        arrays.append(typed(output.array, output.type, shape))
    return arrays or None
