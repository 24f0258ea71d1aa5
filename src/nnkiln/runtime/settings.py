"""What a caller chooses about how a model runs, and the back ends that follow from it."""

from pathlib import Path
from typing import get_args

import numpy as np

from nnkiln.backends import BackendName, Precision, why_no_llvm
from nnkiln.backends.interface import Backend
from nnkiln.graph import BackendError, InputError
from nnkiln.graph.frozen import frozen


@frozen
class Settings:
    """Plain data that means the same on any machine. See `nnkiln.compile` for the fields."""

    backend: str = "cpu"
    threads: int | None = None
    strict: bool = False
    device: int | str | None = None
    precision: str = "float32"

    def __post_init__(self) -> None:
        if self.threads is not None and (not isinstance(self.threads, int | np.integer) or self.threads < 1):
            raise InputError(f"`threads` must be a positive integer or None, not {self.threads!r}")
        for kind, given, known in (("back end", self.backend, BackendName), ("precision", self.precision, Precision)):
            if given not in get_args(known):
                raise InputError(f"there is no {kind} {given!r}; choose {' or '.join(map(repr, get_args(known)))}")
        if self.backend != "opencl" and (self.device is not None or self.precision != "float32"):
            raise InputError(f"`device` and `precision` are for the opencl back end, not for {self.backend!r}")

    def chosen_backend(self, cache_dir: Path | None) -> tuple[Backend | None, str]:
        """And why, if that is another than was asked for. None stands for the reference, as the last resort."""
        if self.backend == "opencl":
            from nnkiln.backends.opencl import OpenClBackend

            return OpenClBackend(self.device, half=self.precision == "float16"), ""
        reason = why_no_llvm() if self.backend == "cpu" else ""
        if self.backend == "cpu" and not reason:
            return self.cpu_backend(cache_dir), ""
        from nnkiln.backends.c import c_backend

        try:
            return c_backend(), reason
        except BackendError as error:
            if self.backend == "c":
                raise
            return None, f"{reason}; and {error}"

    def cpu_backend(self, cache_dir: Path | None) -> Backend | None:
        if why_no_llvm():
            return None
        from nnkiln.backends.cpu import CpuBackend

        return CpuBackend(None if self.threads is None else int(self.threads), cache_dir)
