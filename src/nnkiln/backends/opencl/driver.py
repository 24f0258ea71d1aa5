"""All that reaches the OpenCL driver itself: finding devices and building programs, with plain errors."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from functools import cache, partial
from typing import Any

from nnkiln.backends.opencl import pocl_wheel
from nnkiln.graph import BackendError
from nnkiln.graph.deadlines import begun
from nnkiln.graph.errors import filtered_warnings

GET_A_DRIVER = (
    "Install the GPU maker's OpenCL driver (`clinfo` should list the GPU), or `pip install 'pyopencl[pocl]'` for one "
    'that runs on the CPU; or use backend="cpu".'
)
_KINDS = ("gpu", "accelerator", "cpu")
_LOG_LINES = 20
_opening = threading.Lock()
_owner: int | None = None  # the process that started the driver


def pyopencl() -> Any:
    try:
        import pyopencl
    except ImportError as error:
        raise BackendError(f"the opencl back end needs pyopencl ({error}): pip install 'nnkiln[opencl]'") from None
    return pyopencl


def refuse_after_fork() -> None:
    """A child has none of the driver's threads, and would wait for them for ever."""
    if _owner not in (None, os.getpid()):
        raise BackendError(
            "OpenCL cannot be used in a process that was forked after its parent had used it. Start workers with "
            'multiprocessing\'s "spawn" or "forkserver" method, or first use OpenCL after the fork.'
        )


@contextmanager
def reporting(action: str) -> Iterator[None]:
    """Turns the driver's errors into ours."""
    try:
        yield
    except pyopencl().Error as error:
        raise failure(action, error) from None


def failure(action: str, error: Exception | int) -> BackendError:
    """`error` is pyopencl's, or the driver's own status."""
    error = pyopencl().status_code.to_string(error, "error %d") if isinstance(error, int) else error
    if any(sign in str(error) for sign in ("ALLOCATION_FAILURE", "OUT_OF_HOST_MEMORY", "INVALID_BUFFER_SIZE")):
        return out_of_memory(f"to {action} ({error})")
    return BackendError(f'the OpenCL driver failed to {action}: {error}. Try another `device`, or backend="cpu".')


def out_of_memory(detail: str) -> BackendError:
    return BackendError(
        f"the OpenCL device has too little memory {detail}. Use a smaller batch, free the device of other work, or use "
        'backend="cpu".'
    )


def kind_of(handle: Any) -> str:
    return next((kind for kind in _KINDS if handle.type & getattr(pyopencl().device_type, kind.upper())), "")


@cache
def device_handles() -> tuple[Any, ...]:
    """GPUs first, and among them those with the most compute units."""
    global _owner
    cl, handles = pyopencl(), []
    _owner = os.getpid()
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise BackendError(f"no OpenCL driver was found ({error}). {GET_A_DRIVER}") from None
    for platform in platforms:
        with suppress(cl.Error):  # a driver whose hardware is absent
            handles += [h for h in platform.get_devices() if kind_of(h) and h.available and h.compiler_available]
    return tuple(sorted(handles, key=lambda handle: (_KINDS.index(kind_of(handle)), -handle.max_compute_units)))


@cache
def library() -> Any:
    """The very one that pyopencl uses, where the system can find its functions that way."""
    try:
        found = ctypes.CDLL(pyopencl()._cl.__file__)
        for copy in (found.clEnqueueWriteBuffer, found.clEnqueueReadBuffer):
            copy.argtypes = c_void_p, c_void_p, c_uint, c_size_t, c_size_t, c_void_p, c_uint, c_void_p, c_void_p
        found.clCreateContext.restype = c_void_p
    except (OSError, AttributeError):
        return None
    return found


def context(index: int) -> Any:
    with _opening:
        return _context(index)


@cache
def open_early(index: int) -> None:
    """On another thread, while the caller writes its kernels. An error comes again from `context`."""
    begun(partial(context, index))


@cache
def _context(index: int) -> Any:
    cl, handle = pyopencl(), device_handles()[index]
    with reporting("open the device"):
        pocl_wheel.name_unknown_cpu(handle)
        if library() is None:
            return cl.Context([handle])
        status, device = c_int(), c_void_p(handle.int_ptr)
        # pyopencl's own call would hold up every other thread.
        opened = library().clCreateContext(None, 1, byref(device), None, None, byref(status))
        if status:
            raise failure("open the device", status.value)
        return cl.Context.from_int_ptr(opened, retain=False)


def is_pocl_wheel(index: int) -> bool:
    return pocl_wheel.drives(device_handles()[index])


def build(index: int, code: str | bytes, options: str) -> Any:
    """The program for source text, or for a binary that this device gave."""
    refuse_after_fork()
    cl, where = pyopencl(), context(index)
    if is_pocl_wheel(index):
        pocl_wheel.require_linker()
    try:
        with filtered_warnings("ignore", cl.CompilerWarning):
            program = cl.Program(where, code) if isinstance(code, str) else cl.Program(where, where.devices, [code])
            return program.build(options, cache_dir=False)
    except cl.Error as error:
        log = "".join(f"\n  {line}" for line in [*filter(None, str(error).splitlines())][:_LOG_LINES])
        raise BackendError(
            f"the OpenCL driver of {where.devices[0].name.strip()} could not build this model's kernels. Update the "
            f'driver, or use another `device` or backend="cpu". It said:{log}'
        ) from None
