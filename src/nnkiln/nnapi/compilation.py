"""A model prepared for a device."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nnkiln.graph import Array, ModelError, Shape
from nnkiln.nnapi.codes import BYTE_SIZE_OF_CACHE_TOKEN, PreferenceCode, PriorityCode, ResultCode
from nnkiln.nnapi.device import CPU, Device, checked_devices
from nnkiln.nnapi.errors import (
    Error,
    listed,
    member,
    require_data,
    require_index,
    require_object,
    require_state,
    unsigned,
    with_result_codes,
)
from nnkiln.nnapi.memory import HasRoles
from nnkiln.nnapi.model import Model
from nnkiln.nnapi.operands import Operand, allows, require_addressable
from nnkiln.nnapi.plan import Plan, input_arrays
from nnkiln.nnapi.validation import may_omit_an_input

_CACHE_LINE = 64


def with_dimensions(result: Array, operand: Operand, dimensions: Shape) -> Array:
    """An output as the client gets it, checked against the dimensions that the client gave."""
    if operand.type.is_tensor and not result.ndim:
        result = result.reshape(1)
    if not allows(dimensions, result.shape):
        raise Error(ResultCode.OP_FAILED, f"{operand} came out as {list(result.shape)}, not as {list(dimensions)}")
    require_addressable(operand, result.shape)
    return result


class Compilation(HasRoles):
    """It uses one of `devices`: the CPU if it may, and the reference if it must. Times are in nanoseconds."""

    def __init__(self, model: Model, devices: Sequence[Device] | None = None) -> None:
        require_object(model, Model)
        chosen = [CPU] if devices is None else checked_devices(devices)
        model._require_finished()
        self._model, self._device = model._definition, chosen[0]
        self._is_for_one_device = devices is not None and len(chosen) == 1
        self._cache_dir: Path | None = None
        self._timeout = 0
        self._is_open = True
        self._finished_plan: Plan | None = None

    def set_preference(self, preference: int) -> None:
        """A hint that changes nothing: code that ends sooner also uses less power."""
        self._require_open()
        member(PreferenceCode, preference)

    def set_priority(self, priority: int) -> None:
        """A hint that changes nothing: executions do not queue."""
        self._require_open()
        member(PriorityCode, priority)

    def set_caching(self, cache_dir: str | os.PathLike[str], token: bytes) -> None:
        """Keep compiled code in `cache_dir`. It is found by the model's content, so a reused token does no harm."""
        self._require_open()
        require_data(isinstance(cache_dir, str | os.PathLike), f"{cache_dir!r:.60} is no path of a folder")
        is_token = len(listed(token, "a token's bytes")) == BYTE_SIZE_OF_CACHE_TOKEN
        require_data(is_token, f"a token has {BYTE_SIZE_OF_CACHE_TOKEN} bytes")
        self._cache_dir = Path(cache_dir).absolute()

    def set_timeout(self, duration: int) -> None:
        """Make `finish` fail if it takes longer than this; 0 is no limit."""
        self._require_open()
        self._require_one_device("a timeout")
        self._timeout = unsigned(duration, "a timeout")

    def finish(self) -> None:
        """Compile now if the model tells enough for that, and otherwise at the first execution."""
        self._require_open()
        self._is_open, started = False, time.monotonic_ns()
        plan = Plan(self._model, self.device.backend, self._cache_dir, dumps=True)
        # As on Android, operands that contradict each other are the execution's to report.
        with with_result_codes(), suppress(ModelError):
            if not may_omit_an_input(self._model) and (variant := plan.declared_variant()):
                variant.runner.compile()
        if 0 < self._timeout < time.monotonic_ns() - started:
            raise Error(ResultCode.MISSED_DEADLINE_TRANSIENT, f"compiling took more than {self._timeout} ns")
        self._finished_plan = plan

    def preferred_memory_alignment_for_input(self, index: int) -> int:
        return self._preference("input", index, _CACHE_LINE)

    def preferred_memory_alignment_for_output(self, index: int) -> int:
        return self._preference("output", index, _CACHE_LINE)

    def preferred_memory_padding_for_input(self, index: int) -> int:
        """1, for no device reads or writes past an operand's end."""
        return self._preference("input", index, 1)

    def preferred_memory_padding_for_output(self, index: int) -> int:
        return self._preference("output", index, 1)

    def run(self, *inputs: Any) -> list[Array]:
        """The short way: one array for each input, or None to omit it, and new arrays for the outputs."""
        plan, arrays = self._plan, input_arrays(self._model, inputs)
        with with_result_codes():
            results = zip(plan.variant_for(arrays).runner.run(arrays), self._model.outputs, strict=True)
            return [with_dimensions(result, operand, operand.type.dimensions) for result, operand in results]

    @property
    def device(self) -> Device:
        """The one that was picked."""
        return self._device

    @property
    def fallbacks(self) -> list[int]:
        """The indices of the operations that the device has so far left to the slower reference."""
        return sorted(operation.index for operation in self._plan.fallbacks())

    @property
    def _plan(self) -> Plan:
        if self._finished_plan is None:
            raise Error(ResultCode.BAD_STATE, f"the compilation {'is not finished' if self._is_open else 'failed'}")
        return self._finished_plan

    def _require_open(self) -> None:
        require_state(self._is_open, "the compilation is finished")

    def _require_one_device(self, what: str) -> None:
        require_data(self._is_for_one_device, f"{what} needs a compilation that was created for exactly one device")

    def _operand(self, kind: str, index: int) -> Operand:
        """An "input" or an "output" of a finished compilation."""
        model = self._plan.model
        operands = model.inputs if kind == "input" else model.outputs
        require_index(index, len(operands), kind)
        return operands[index]

    def _preference(self, kind: str, index: int, answer: int) -> int:
        self._operand(kind, index)
        return answer
