"""Sequences of NNAPI calls. Each call must succeed or raise an nnapi.Error.

A sequence builds a model from the table of signatures, with random sizes and values, and then compiles and executes it.
Some of its calls are dropped, repeated, swapped, or given another argument.
"""

import math
import mmap
import random
import tempfile
import warnings
from functools import cache, partial
from types import SimpleNamespace

import numpy as np

import nnkiln
from fuzz import mutations
from nnkiln import nnapi
from nnkiln.graph.errors import filtered_warnings
from nnkiln.nnapi import OperandCode, OperationCode
from nnkiln.nnapi.operands import DTYPES
from nnkiln.nnapi.signatures import signatures

_FILE_BYTES = 4096
_COMPILED_SHARE = 0.2
_ATTEMPTS = 12  # most random operands contradict each other, so a case tries for a model that computes


@cache
def _forms(code):
    found = [form for inputs in range(1, 62) for outputs in range(1, 7) for form in signatures(code, inputs, outputs)]
    return [form for form in found if len(form.inputs) <= len(found[0].inputs) + 8]


_CODES = [code for code in OperationCode if code.name not in ("IF", "WHILE", "OEM_OPERATION") and _forms(code)]


class Script:
    """Calls, as (object, method, arguments...). An argument that is a function is given the objects when it is due."""

    def __init__(self, rng, code):
        self.rng, self.calls, self.count, self.inputs = rng, [], 0, []
        size = rng.choice((1, 2, 4))
        self.shape = [rng.choice((size, size, size, 1, 3)) for _ in range(rng.choice((1, 2, 2, 3, 4, 4, 4)))]
        form = rng.choice(_forms(code))
        inputs = list(map(self._input, form.inputs))
        outputs = [self._operand(rng.choice(slot.types), []) for slot in form.outputs]
        self._call("model", "add_operation", code, inputs, outputs)
        self._call("model", "identify_inputs_and_outputs", [number for number, _ in self.inputs], outputs)
        self._call("model", "finish")
        device = nnapi.devices()[0] if rng.random() < _COMPILED_SHARE else _reference()
        self._call("compilation", nnapi.Compilation, lambda o: o.model, [device])
        self._call("compilation", "finish")
        self._execute(len(outputs))

    def _call(self, *call):
        self.calls.append(call)

    def _operand(self, code, shape):
        is_quantized = "QUANT" in code.name and "CHANNEL" not in code.name
        scale = self.rng.choice((0.125, 0.125, 0.125, 1 / 256)) if is_quantized else 0.0
        self._call("model", "add_operand", code, shape, scale, 0)
        self.count += 1
        return self.count - 1

    def _input(self, slot):
        rng, code = self.rng, self.rng.choice(slot.types[:1] * 2 + list(slot.types))
        ranks = slot.ranks or range(1, 5)
        rank = len(self.shape) if len(self.shape) in ranks else rng.choice(ranks)
        if code is OperandCode.TENSOR_INT32 or rng.random() < 0.2:
            rank = rng.choice([ranks[0], ranks[0], *ranks[:3]])
        shape = ([self.shape[-1]] * 4 + self.shape)[-rank:] if code.name.startswith("TENSOR") else []
        number, dtype = self._operand(code, shape), DTYPES[code].numpy
        if code is OperandCode.TENSOR_QUANT8_SYMM_PER_CHANNEL:
            self._call("model", "set_operand_symm_per_channel_quant_params", number, 0, [0.125] * shape[0])
        value = np.array(rng.choices((0, 1, 1, 1, 1, 2), k=math.prod(shape)), dtype).reshape(shape)
        value = mutations.changed_array(rng, value) if rng.random() < 0.08 else value
        if not self.inputs or rng.random() < 0.15:
            self.inputs.append((number, value))
        else:
            self._call("model", "set_operand_value", number, None if slot.optional and rng.random() < 0.5 else value)
        return number

    def _execute(self, outputs):
        rng, call = self.rng, self._call
        call("execution", nnapi.Execution, lambda o: o.compilation)
        call("memory", nnapi.Memory.from_fd, _FILE_BYTES, mmap.PROT_READ | mmap.PROT_WRITE, lambda o: o.file, 0)
        for extra in rng.sample(_EXTRAS, rng.choice((0, 0, 1, 3))):
            self.calls += extra
        for index, (_, value) in enumerate(self.inputs):
            if rng.random() < 0.15:
                call("execution", "set_input_from_memory", index, lambda o: o.memory, 0, value.nbytes)
            else:
                call("execution", "set_input", index, value)
        for index in range(outputs):
            if rng.random() < 0.15:
                call("execution", "set_output_from_memory", index, lambda o: o.memory, 2048, 2048)
            else:
                call("execution", "set_output", index, bytearray(rng.choice((4096, 4096, 4096, 4))))
        self.calls += rng.choice(_COMPUTATIONS)
        call("execution", "output_dimensions", 0)
        call("execution", "duration", 0)


_EXTRAS = [
    [("execution", "set_reusable", True)],
    [("execution", "set_measure_timing", True)],
    [("execution", "enable_input_and_output_padding", True)],
    [("execution", "set_timeout", 10**10), ("execution", "set_loop_timeout", 10**6)],
    [("compilation", "preferred_memory_alignment_for_input", 0), ("compilation", "set_preference", 1)],
    [("model", "supported_operations", lambda o: [_reference()]), ("model", "to_graph")],
    [
        ("description", nnapi.MemoryDesc),
        ("description", "add_input_role", lambda o: o.compilation, 0, 1.0),
        ("description", "set_dimensions", []),
        ("description", "finish"),
        ("opaque", nnapi.Memory.from_desc, lambda o: o.description),
        ("memory", "copy_to", lambda o: o.opaque),
        ("execution", "set_input_from_memory", 0, lambda o: o.opaque, 0, 0),
    ],
]
_COMPUTATIONS = [
    [("execution", "compute")],
    [("execution", "compute"), ("execution", "compute")],
    [("burst", nnapi.Burst, lambda o: o.compilation), ("execution", "burst_compute", lambda o: o.burst)],
]


@cache
def _reference():
    return next(device for device in nnapi.devices() if device.backend == "reference")


def _changed_call(rng, call):
    if not call or len(call) < 3:
        return call or ("model", "finish")
    at = rng.randrange(2, len(call))
    match value := call[at]:
        case np.ndarray():
            value = rng.choice([None, value.tobytes()[:-1], value[..., None], mutations.changed_array(rng, value)])
        case float():
            value = mutations.real(rng)
        case int():
            value = mutations.integer(rng, value)
        case list() if all(isinstance(item, int) for item in value):
            value = list(mutations.changed_sequence(rng, value, lambda item: mutations.integer(rng, item or 0)))
    return (*call[:at], value, *call[at + 1 :])


def _play(calls, file):
    """Whether something was computed. A call on an object that could not be made is left out."""
    objects, computed = {"model": nnapi.Model(), "file": file}, False
    for name, method, *arguments in calls:
        try:
            arguments = [given(SimpleNamespace(**objects)) if callable(given) else given for given in arguments]
            function = getattr(objects.get(name), method) if isinstance(method, str) else method
        except AttributeError:
            continue
        try:
            result = function(*arguments)
        except nnapi.Error:
            continue
        if not isinstance(method, str):
            objects[name] = result
        computed |= method in ("compute", "burst_compute")
    return computed


def target(number):
    rng = random.Random(number)
    code = rng.choice(_CODES)
    with tempfile.TemporaryFile() as file, filtered_warnings("error"):
        warnings.simplefilter("ignore", nnkiln.FallbackWarning)
        file.truncate(_FILE_BYTES)
        for _ in range(_ATTEMPTS):
            with np.errstate(all="ignore"):
                calls = Script(rng, code).calls
                for _ in range(rng.choice((0, 0, 1, 1, 3))):
                    calls = mutations.changed_sequence(rng, calls, partial(_changed_call, rng))
            if _play(calls, file.fileno()):
                return "computed"
    return "refused"
