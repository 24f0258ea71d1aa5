"""The OpenCL devices of this machine, as the plain facts that code generation needs."""

import math
from functools import cache
from typing import Any

from nnkiln.backends.opencl import driver
from nnkiln.graph import BackendError, InputError
from nnkiln.graph.frozen import frozen

_ITEMS_PER_UNIT = 256  # that keep a GPU's compute unit busy
NVIDIA_DOT = "nv_dp4a"  # our own name, since NVIDIA lists no extension for its instruction
ARM_DOT, KHRONOS_DOT = "cl_arm_integer_dot_product_int8", "cl_khr_integer_dot_product"


@frozen
class Device:
    index: int  # in `devices()`
    name: str
    platform: str
    version: str  # of the platform and the driver
    kind: str  # "gpu", "accelerator" or "cpu"
    compute_units: int
    group_items: int
    local_bytes: int
    has_local_memory: bool  # of its own, rather than a part of global memory
    shares_memory: bool  # with the host
    memory_bytes: int
    buffer_bytes: int  # the largest single allocation
    divides_exactly: bool
    has_fma: bool
    extensions: tuple[str, ...]

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    @property
    def busy_items(self) -> int:
        """About how many work-items a launch needs to use the whole device."""
        return self.compute_units * (_ITEMS_PER_UNIT if self.is_gpu else 1)

    @property
    def local_room(self) -> int:
        """The bytes that a kernel of many local arrays may fill. Padding and the driver take the rest."""
        return self.local_bytes * 7 // 8

    @property
    def most_loop_rounds(self) -> float:
        """Of all a work-item's loops together. Mesa's CPU renderer silently ends them there."""
        return 65_535 if self.name.startswith("llvmpipe") else math.inf

    @property
    def has_long_loops(self) -> bool:
        return self.most_loop_rounds == math.inf

    @property
    def has_half(self) -> bool:
        return "cl_khr_fp16" in self.extensions

    @property
    def has_double(self) -> bool:
        return "cl_khr_fp64" in self.extensions

    @property
    def dot_product(self) -> str:
        """The extension that multiplies four bytes at once, if there is one."""
        return next((name for name in (NVIDIA_DOT, ARM_DOT, KHRONOS_DOT) if name in self.extensions), "")

    @property
    def features(self) -> list[str]:
        known = {"float16": self.has_half, "float64": self.has_double, "int8 dot products": self.dot_product}
        return [name for name, is_there in known.items() if is_there]

    def __str__(self) -> str:
        return f"{self.name} ({self.platform})"


def devices() -> tuple[Device, ...]:
    """GPUs come first. Raises BackendError if there are none of any kind."""
    driver.refuse_after_fork()
    return _devices()


def choose_device(wanted: int | str | None) -> Device:
    """By its index, or by a part of its name, its platform's name or its kind."""
    found, text = devices(), str(wanted).casefold()
    is_index = text.isdecimal() and (len(text) <= 2 or not isinstance(wanted, str))  # "4090" is a name
    for device in found:
        is_match = str(device.index) == text if is_index else text in f"{device} {device.kind}".casefold()
        if wanted is None or is_match:
            return device
    listing = "".join(f"\n  {device.index}: {device}" for device in found)
    raise InputError(f"there is no OpenCL device {wanted!r}; give the number or a part of the name of one of{listing}")


@cache
def _devices() -> tuple[Device, ...]:
    with driver.reporting("describe its devices"):
        found = tuple(_described(index, handle) for index, handle in enumerate(driver.device_handles()))
    if not found:
        raise BackendError(f"an OpenCL driver is installed, but it has no usable device. {driver.GET_A_DRIVER}")
    return found


def _described(index: int, handle: Any) -> Device:
    cl, extensions = driver.pyopencl(), handle.extensions.split()
    if "cl_nv_device_attribute_query" in extensions:
        capability = handle.compute_capability_major_nv, handle.compute_capability_minor_nv
        extensions += [NVIDIA_DOT] if capability >= (6, 1) else []
    if handle.version.startswith(("OpenCL 1", "OpenCL 2")):  # it takes OpenCL C 3.0
        extensions = [name for name in extensions if name != KHRONOS_DOT]
    return Device(
        index=index,
        name=handle.name.strip(),
        platform=handle.platform.name.strip(),
        version=f"{handle.platform.version.strip()}, driver {handle.driver_version.strip()}",
        kind=driver.kind_of(handle),
        compute_units=handle.max_compute_units,
        group_items=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
        local_bytes=handle.local_mem_size,
        has_local_memory=handle.local_mem_type == cl.device_local_mem_type.LOCAL,
        shares_memory=_shares_memory(handle),
        memory_bytes=handle.global_mem_size,
        buffer_bytes=handle.max_mem_alloc_size,
        divides_exactly=bool(handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        has_fma=bool(handle.single_fp_config & cl.device_fp_config.FMA),
        extensions=tuple(extensions),
    )


def _shares_memory(handle: Any) -> bool:
    try:
        return bool(handle.host_unified_memory)
    except driver.pyopencl().Error:  # OpenCL 2.0 deprecated the question
        return driver.kind_of(handle) == "cpu"
