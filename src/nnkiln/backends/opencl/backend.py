"""Joins code generation, the driver's compiler and the half that runs their result."""

import copy
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cache
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from nnkiln import debug
from nnkiln.backends.opencl import driver
from nnkiln.backends.opencl.devices import KHRONOS_DOT, choose_device
from nnkiln.backends.opencl.executable import OpenClExecutable, check_room
from nnkiln.backends.opencl.image import KINDS, Image, Launch, launches_in
from nnkiln.backends.opencl.kernels.tiles import Problem, Tile
from nnkiln.backends.opencl.memory import DeviceArray
from nnkiln.backends.opencl.tuning import KeptTiles
from nnkiln.cache import DiskCache, codec
from nnkiln.graph import BackendError

if TYPE_CHECKING:
    from nnkiln.compiler.ir import Program
    from nnkiln.ops import Node

_MOST_KINDS = 256


class OpenClBackend:
    name = "opencl"
    takes_run_time_sizes = True
    image_kinds = KINDS

    def __init__(self, device: int | str | None = None, half: bool = False) -> None:
        self.device, self.half = choose_device(device), half
        if half and not self.device.has_half:
            raise BackendError(
                f"{self.device} has no half-precision arithmetic (cl_khr_fp16); use float32 or another `device`"
            )
        self.bits_by_bytes = 8 if self.device.has_long_loops else None
        self._obstacles: dict[Hashable, str] = {}  # a deep model has thousands of nodes, of a few kinds
        self._untuned = astuple(replace(self.device, index=0, memory_bytes=0, buffer_bytes=0)), half
        self.kept_tiles = KeptTiles(self._untuned)
        self.tiles = self.kept_tiles.read()
        self.identity: object = self._untuned, codec.digest(self.tiles)
        self._last_built: tuple[Image | None, Any] = None, None  # spares the driver a second build, from the binary
        self._resident: WeakValueDictionary[str, DeviceArray] = WeakValueDictionary()  # of the one model that it serves

    def trying(self, tiles: Mapping[Problem, Tile]) -> "OpenClBackend":
        """For the same model, with these tiles before any others. Its images stay out of the cache."""
        trial = copy.copy(self)
        trial.tiles, trial.identity = {**self.tiles, **tiles}, None
        return trial

    def obstacle(self, node: "Node") -> str:
        from nnkiln.backends.opencl.obstacles import obstacle  # a run from the cache does without the compiler
        from nnkiln.compiler.lowering.regions import kind_of

        if (found := self._obstacles.get(kind := kind_of(node, self.bits_by_bytes))) is None:
            found = obstacle(node, self.device, self.bits_by_bytes)
            self._obstacles = (self._obstacles if len(self._obstacles) < _MOST_KINDS else {}) | {kind: found}
        return found

    def compile(self, program: "Program") -> Image:
        buffers = (buffer for kernel in program.kernels() for buffer in (*kernel.reads(), *kernel.writes()))
        has_integers = not all(buffer.dtype.is_float for buffer in buffers)  # the check is of their arithmetic
        if wrong := has_integers and _miscompiled_operator(self.device.index):
            raise BackendError(
                f"the OpenCL driver of {self.device} ({self.device.version}) gave a wrong result for {wrong} in a "
                'known-answer check. Update the driver, or use another `device` or backend="cpu".'
            )
        return self._compiled(program)

    def _compiled(self, program: "Program") -> Image:
        from nnkiln.backends.opencl.codegen import generate_program, prepare

        device, tiles = self.device, dict(self.tiles)
        driver.open_early(device.index)
        while True:
            image = generate_program(prepare(program, device, self.half), device, self.half, tiles)
            self._check_memory(image)
            if not image.source:
                return image
            debug.show(debug.Level.IR, image.source.strip)
            built = self._build(image, image.source)
            with driver.reporting("describe the kernels"):
                # A kernel that takes many registers may allow smaller groups than the device does.
                refused = [launch for launch in launches_in(image.commands) if self._too_large(built, launch)]
                if not refused:
                    image = replace(image, binary=built.binaries[0])
                    break
            if tuned := tiles.keys() & {launch.tiled[0] for launch in refused if launch.tiled}:
                tiles = {problem: tile for problem, tile in tiles.items() if problem not in tuned}
            else:
                device = replace(device, group_items=min(launch.items for launch in refused) // 2)
        debug.show(debug.Level.ASSEMBLY, lambda: _assembly(image.binary))
        self._last_built = image, built
        return image

    def load(self, image: Image) -> OpenClExecutable:
        self._check_memory(image)
        (last, built), self._last_built = self._last_built, (None, None)
        return OpenClExecutable(
            image, self.device, built if last and image.source == last.source else self._rebuilt(image), self._resident
        )

    def _rebuilt(self, image: Image) -> Any:
        """A driver may refuse its own binary: after an update that kept its version, or in another machine."""
        if not image.source:
            return None
        with suppress(BackendError):
            return self._build(image, image.binary)
        return self._build(image, image.source)

    def _build(self, image: Image, code: str | bytes) -> Any:
        version = "3.0" if KHRONOS_DOT in image.source else "1.2"  # drivers do not offer that extension to 1.2
        options = f"-cl-std=CL{version}" + " -cl-fp32-correctly-rounded-divide-sqrt" * self.device.divides_exactly
        return driver.build(self.device.index, code, options)

    def _too_large(self, built: Any, launch: Launch) -> bool:
        cl, handle = driver.pyopencl(), driver.device_handles()[self.device.index]
        kernel = cl.Kernel(built, launch.function)
        return bool(launch.items > kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, handle))

    def _check_memory(self, image: Image) -> None:
        check_room(self.device, [array.nbytes for array in image.weights.values()], image)


@cache
def _miscompiled_operator(index: int) -> str:
    """The verdict on a device and its driver. An image from the disk cache needs none: they passed when it was made."""
    plain = OpenClBackend(index)

    def check() -> str:
        from nnkiln.backends.known_answers import first_wrong_operator

        with debug.silenced():
            return first_wrong_operator(lambda program: plain.load(plain._compiled(program)))

    verdicts = DiskCache(plain.name, plain._untuned)
    return verdicts.remember(verdicts.name("known answers"), check)


def _assembly(binary: bytes) -> str:
    """NVIDIA's binaries are PTX."""
    return binary.rstrip(b"\0").decode() if binary.isascii() else f"{len(binary):,} bytes in the driver's own format"
