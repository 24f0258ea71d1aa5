"""The C functions, each under its name less the prefix. They convert arguments; the rules are the classes'."""

import os
import sys
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NoReturn

from nnkiln.nnapi import Burst, Compilation, Device, Event, Execution, Memory, MemoryDesc, Model, devices
from nnkiln.nnapi.c.handles import Handles, Pointer, given
from nnkiln.nnapi.codes import BYTE_SIZE_OF_CACHE_TOKEN, ResultCode
from nnkiln.nnapi.errors import Error, as_error, bad_data, require_data

_NO_DURATION = 2**64 - 1

# The functions whose arguments after the first are numbers that a method takes as they are.
_PLAIN: dict[str, tuple[type, Callable[..., object]]] = {
    "Device_wait": (Device, lambda device: None),
    "MemoryDesc_finish": (MemoryDesc, MemoryDesc.finish),
    "Model_relaxComputationFloat32toFloat16": (Model, Model.relax_computation_float32_to_float16),
    "Model_finish": (Model, Model.finish),
    "Compilation_setPreference": (Compilation, Compilation.set_preference),
    "Compilation_setPriority": (Compilation, Compilation.set_priority),
    "Compilation_setTimeout": (Compilation, Compilation.set_timeout),
    "Compilation_finish": (Compilation, Compilation.finish),
    "Execution_enableInputAndOutputPadding": (Execution, Execution.enable_input_and_output_padding),
    "Execution_setReusable": (Execution, Execution.set_reusable),
    "Execution_setMeasureTiming": (Execution, Execution.set_measure_timing),
    "Execution_setTimeout": (Execution, Execution.set_timeout),
    "Execution_setLoopTimeout": (Execution, Execution.set_loop_timeout),
    "Execution_compute": (Execution, Execution.compute),
    "Event_wait": (Event, Event.wait),
}
# The same, with a last argument that points to where the method's answer goes.
_QUERIES: dict[str, tuple[type, Callable[..., object]]] = {
    "Device_getType": (Device, lambda device: device.type),
    "Device_getFeatureLevel": (Device, lambda device: device.feature_level),
    "Compilation_getPreferredMemoryAlignmentForInput": (Compilation, Compilation.preferred_memory_alignment_for_input),
    "Compilation_getPreferredMemoryAlignmentForOutput": (
        Compilation,
        Compilation.preferred_memory_alignment_for_output,
    ),
    "Compilation_getPreferredMemoryPaddingForInput": (Compilation, Compilation.preferred_memory_padding_for_input),
    "Compilation_getPreferredMemoryPaddingForOutput": (Compilation, Compilation.preferred_memory_padding_for_output),
}
# Those that make one object from another.
_FACTORIES: dict[str, tuple[type, Callable[..., object]]] = {
    "Memory_createFromDesc": (MemoryDesc, Memory.from_desc),
    "Compilation_create": (Model, Compilation),
    "Burst_create": (Compilation, Burst),
    "Execution_create": (Compilation, Execution),
    "Execution_startCompute": (Execution, Execution.start_compute),
}
_FREED = (Memory, MemoryDesc, Model, Compilation, Execution, Burst)


class _Functions(Handles):
    @cached_property
    def _devices(self) -> list[Pointer]:
        return [self.add(device) for device in devices()]

    @cached_property
    def _strings(self) -> dict[str, Pointer]:
        return {text: self.ffi.new("char[]", text.encode()) for d in devices() for text in (d.name, d.version)}

    def call(self, kind: type, method: Callable[..., object], handle: Pointer, *numbers: int) -> None:
        method(self.get(handle, kind), *numbers)

    def query(self, kind: type, method: Callable[..., object], handle: Pointer, *rest: Any) -> None:
        given(rest[-1])
        rest[-1][0] = method(self.get(handle, kind), *rest[:-1])

    def derive(self, kind: type, factory: Callable[..., object], handle: Pointer, result: Pointer) -> None:
        self._create(result, lambda: factory(self.get(handle, kind)))

    def _create(self, result: Pointer, make: Callable[[], object]) -> None:
        given(result)
        result[0] = self.ffi.NULL
        result[0] = self.add(make())

    def getDeviceCount(self, count: Pointer) -> None:
        given(count)
        count[0] = len(self._devices)

    def getDevice(self, index: int, device: Pointer) -> None:
        given(device)
        require_data(index < len(self._devices), f"there is no device {index}, only {len(self._devices)} in all")
        device[0] = self._devices[index]

    def Device_getName(self, device: Pointer, name: Pointer) -> None:
        self.query(Device, lambda device: self._strings[device.name], device, name)

    def Device_getVersion(self, device: Pointer, version: Pointer) -> None:
        self.query(Device, lambda device: self._strings[device.version], device, version)

    def Memory_createFromFd(self, size: int, protect: int, fd: int, offset: int, memory: Pointer) -> None:
        self._create(memory, lambda: Memory.from_fd(size, protect, fd, offset))

    def Memory_copy(self, source: Pointer, destination: Pointer) -> None:
        self.get(source, Memory).copy_to(self.get(destination, Memory))

    def MemoryDesc_create(self, desc: Pointer) -> None:
        self._create(desc, MemoryDesc)

    def MemoryDesc_addInputRole(self, desc: Pointer, compilation: Pointer, index: int, frequency: float) -> None:
        self.get(desc, MemoryDesc).add_input_role(self.get(compilation, Compilation), index, frequency)

    def MemoryDesc_addOutputRole(self, desc: Pointer, compilation: Pointer, index: int, frequency: float) -> None:
        self.get(desc, MemoryDesc).add_output_role(self.get(compilation, Compilation), index, frequency)

    def MemoryDesc_setDimensions(self, desc: Pointer, rank: int, dimensions: Pointer) -> None:
        self.get(desc, MemoryDesc).set_dimensions(self.dimensions(dimensions, rank))

    def Model_create(self, model: Pointer) -> None:
        self._create(model, Model)

    def Model_addOperand(self, model: Pointer, type: Pointer) -> None:
        given(type)
        self.get(model, Model).add_operand(*self.type_fields(type))

    def Model_setOperandValue(self, model: Pointer, index: int, buffer: Pointer, length: int) -> None:
        self.get(model, Model).set_operand_value(index, self.buffer(buffer, length))

    def Model_setOperandValueFromMemory(self, model: Pointer, index: int, memory: Pointer, *region: int) -> None:
        self.get(model, Model).set_operand_value_from_memory(index, self.get(memory, Memory), *region)

    def Model_setOperandValueFromModel(self, model: Pointer, index: int, value: Pointer) -> None:
        self.get(model, Model).set_operand_value_from_model(index, self.get(value, Model))

    def Model_setOperandSymmPerChannelQuantParams(self, model: Pointer, index: int, channels: Pointer) -> None:
        given(model, channels)
        scales = self.items(channels.scales, channels.scaleCount if channels.scales else 0)
        self.get(model, Model).set_operand_symm_per_channel_quant_params(index, channels.channelDim, scales)

    def Model_addOperation(self, model: Pointer, code: int, *lists: Any) -> None:
        self.get(model, Model).add_operation(code, *self._inputs_and_outputs(*lists))

    def Model_identifyInputsAndOutputs(self, model: Pointer, *lists: Any) -> None:
        self.get(model, Model).identify_inputs_and_outputs(*self._inputs_and_outputs(*lists))

    def _inputs_and_outputs(self, taken: int, inputs: Pointer, made: int, outputs: Pointer) -> tuple[Any, Any]:
        given(inputs, outputs)  # whatever their counts
        return self.items(inputs, taken), self.items(outputs, made)

    def Model_getSupportedOperationsForDevices(self, model: Pointer, chosen: Pointer, count: int, out: Pointer) -> None:
        given(chosen, out)
        supported = self.get(model, Model).supported_operations(self.each(chosen, count, Device))
        out[0 : len(supported)] = supported

    def Compilation_createForDevices(self, model: Pointer, chosen: Pointer, count: int, result: Pointer) -> None:
        given(chosen)
        self._create(result, lambda: Compilation(self.get(model, Model), self.each(chosen, count, Device)))

    def Compilation_setCaching(self, compilation: Pointer, folder: Pointer, token: Pointer) -> None:
        given(folder, token)
        path, key = os.fsdecode(self.ffi.string(folder)), bytes(self.items(token, BYTE_SIZE_OF_CACHE_TOKEN))
        self.get(compilation, Compilation).set_caching(path, key)

    def Execution_setInput(self, execution: Pointer, index: int, type: Pointer, buffer: Pointer, length: int) -> None:
        self.get(execution, Execution).set_input(index, self.buffer(buffer, length), self.operand_type(type))

    def Execution_setOutput(self, execution: Pointer, index: int, type: Pointer, buffer: Pointer, length: int) -> None:
        target = self.get(execution, Execution)
        require_data(length or not buffer, "an output's buffer needs a length, or NULL if the output is not wanted")
        target.set_output(index, self.buffer(buffer, length), self.operand_type(type))

    def Execution_setInputFromMemory(self, execution: Pointer, index: int, *rest: Any) -> None:
        self.get(execution, Execution).set_input_from_memory(index, *self._region(*rest))

    def Execution_setOutputFromMemory(self, execution: Pointer, index: int, *rest: Any) -> None:
        self.get(execution, Execution).set_output_from_memory(index, *self._region(*rest))

    def _region(self, type: Pointer, memory: Pointer, offset: int, length: int) -> tuple[Memory, int, int, Any]:
        return self.get(memory, Memory), offset, length, self.operand_type(type)

    def Execution_burstCompute(self, execution: Pointer, burst: Pointer) -> None:
        self.get(execution, Execution).burst_compute(self.get(burst, Burst))

    def Execution_startComputeWithDependencies(
        self, execution: Pointer, dependencies: Pointer, count: int, duration: int, event: Pointer
    ) -> None:
        start = self.get(execution, Execution).start_compute_with_dependencies
        self._create(event, lambda: start(self.each(dependencies, count, Event), duration))

    def Execution_getOutputOperandRank(self, execution: Pointer, index: int, rank: Pointer) -> None:
        self.query(Execution, lambda execution: len(execution.output_dimensions(index)), execution, rank)
        self._require_sufficient(execution, index)

    def Execution_getOutputOperandDimensions(self, execution: Pointer, index: int, dimensions: Pointer) -> None:
        given(dimensions)
        shape = self.get(execution, Execution).output_dimensions(index)
        require_data(shape, f"output {index} is a scalar, and has no dimensions")
        dimensions[0 : len(shape)] = shape
        self._require_sufficient(execution, index)

    def _require_sufficient(self, execution: Pointer, index: int) -> None:
        if not self.get(execution, Execution)._is_sufficient(index):
            raise Error(ResultCode.OUTPUT_INSUFFICIENT_SIZE, f"the buffer of output {index} is too small")

    def Execution_getDuration(self, execution: Pointer, code: int, duration: Pointer) -> None:
        given(execution, duration)
        duration[0] = _NO_DURATION
        duration[0] = self.get(execution, Execution).duration(code)

    def Event_createFromSyncFenceFd(self, fd: int, event: Pointer) -> None:
        self._create(event, lambda: Event.from_sync_fence_fd(fd))

    def Event_getSyncFenceFd(self, event: Pointer, fd: Pointer) -> None:
        given(fd)
        fd[0] = -1
        fd[0] = self.get(event, Event).sync_fence_fd()

    def Event_free(self, event: Pointer) -> None:
        if freed := self.release(event, Event):
            freed._join()  # the client may free the buffers next

    def Memory_createFromAHardwareBuffer(self, buffer: Pointer, memory: Pointer) -> None:
        given(buffer, memory)
        memory[0] = self.ffi.NULL
        raise bad_data("only Android has hardware buffers: make the memory from a file descriptor")

    def Device_getExtensionSupport(self, device: Pointer, name: Pointer, supported: Pointer) -> None:
        given(name)
        self.query(Device, lambda device: False, device, supported)

    def Model_getExtensionOperandType(self, model: Pointer, name: Pointer, code: int, type: Pointer) -> None:
        given(model, name, type)
        _no_extension()

    Model_getExtensionOperationType = Model_getExtensionOperandType

    def Model_setOperandExtensionData(self, model: Pointer, index: int, data: Pointer, length: int) -> None:
        self.buffer(data, length)
        self.get(model, Model)._require_open()
        _no_extension()

    def Compilation_addExtensionAttribute(self, compilation: Pointer, name: Pointer, code: int, *data: Any) -> None:
        given(name)
        self.buffer(*data)
        self.get(compilation, Compilation)._require_open()
        _no_extension()

    def Execution_addExtensionAttribute(self, execution: Pointer, name: Pointer, code: int, *data: Any) -> None:
        given(name)
        self.buffer(*data)
        self.get(execution, Execution)._require_preparing()
        _no_extension()


def _no_extension() -> NoReturn:
    raise bad_data("no device has a vendor extension")


def _with_result_code(name: str, function: Callable[..., object]) -> Callable[..., int | None]:
    success, returns = int(ResultCode.NO_ERROR), not name.endswith("_free")

    def call(*arguments: Any) -> int | None:
        try:
            function(*arguments)
        except Exception as failure:
            error = as_error(failure)
            if os.environ.get("NNKILN_LOG", "") not in ("", "0"):
                print(
                    f"nnkiln: ANeuralNetworks{'' if '_' in name else '_'}{name}: {error}", file=sys.stderr, flush=True
                )
            return int(error.code) if returns else None
        return success if returns else None

    return call


def attach(ffi: Any) -> None:
    """Give the library its functions."""
    functions = _Functions(ffi)
    table = {name: getattr(functions, name) for name in vars(_Functions) if name[0].isupper() or name.startswith("get")}
    for entries, caller in ((_PLAIN, functions.call), (_QUERIES, functions.query), (_FACTORIES, functions.derive)):
        table |= {name: partial(caller, *entry) for name, entry in entries.items()}
    table |= {f"{kind.__name__}_free": partial(functions.release, kind=kind) for kind in _FREED}
    for name, function in table.items():
        failure = {} if name.endswith("_free") else {"error": int(ResultCode.OP_FAILED)}
        ffi.def_extern(name=f"nnapi_{name}", **failure)(_with_result_code(name, function))
