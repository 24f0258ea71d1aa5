"""An exported model: its files, and what it needs of the machine."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnkiln.backends import why_no_llvm
from nnkiln.backends.firmware.arranging import Chained
from nnkiln.backends.firmware.c_source import compile_source
from nnkiln.backends.firmware.firmware import Firmware, Job
from nnkiln.backends.firmware.targets import Kernels, Target, find_target
from nnkiln.backends.locks import prepared
from nnkiln.export.archive import static_library
from nnkiln.export.build_systems import SOURCES, BuildSystem, Library
from nnkiln.export.es_module import web_files
from nnkiln.export.example import example
from nnkiln.export.folder import names_for, update, update_package
from nnkiln.export.header import describe, header
from nnkiln.export.lowering import End, Lowered, is_sparse, lower_model, stored_bits
from nnkiln.export.wrapper import wrapper
from nnkiln.graph import BackendError, InputError, Model, UnsupportedError

_PREFIX = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_MOST_BYTES_IN_32_BITS = (1 << 31) - 1  # of one array, as offsets are signed


@dataclass(frozen=True)
class Package:
    target: Target
    prefix: str
    shapes: Mapping[str, Sequence[int]] | None  # those that were chosen in place of the file's
    keeps_inputs: bool
    streams_input: bool  # the first
    requantises: bool  # a float that was computed, so that its last bit may move the result by a step
    firmware: Firmware
    inputs: tuple[End, ...]
    outputs: tuple[End, ...]
    files: dict[str, bytes]  # the code, the header and the example; or the WebAssembly and its module

    @property
    def arena_bytes(self) -> int:
        return self.firmware.arena_bytes

    @property
    def peak(self) -> str:
        """The operators during which the most of the arena is in use."""
        kernel = self.firmware.plan.peak
        if kernel and isinstance(kernel, Chained) and len(kernel.origins) > 2:
            return f"{describe(kernel.origins[:1])} to {describe(kernel.origins[-1:])}, which run by rows"
        return describe(kernel.origins if kernel else ()) or "the inputs and the outputs"

    def check_fits(self, ram_bytes: int) -> None:
        stack = self.firmware.stack_bytes
        if self.arena_bytes <= ram_bytes:
            return
        hint = " Without --keep-inputs it may need less." if self.keeps_inputs else ""
        first = self.inputs[0].nbytes if self.inputs else 0
        if not (hint or self.streams_input or self.target.kernels is Kernels.VECTOR) and 2 * first > self.arena_bytes:
            hint = f" The input takes {first:,} of them: with --stream-input it may need less."
        raise InputError(
            f"the model needs an arena of at least {self.arena_bytes:,} bytes, {self.arena_bytes - ram_bytes:,} more "
            f"than the {ram_bytes:,} allowed{f', and {stack:,} bytes of stack' if stack else ''}. "
            f"The peak is at {self.peak}.{hint}"
        )

    def laid_out(self, system: BuildSystem) -> tuple[dict[str, bytes], dict[str, str]]:
        """As a package: the code with its headers, and the files around them, which a user may edit."""
        (code, header_name, _), streams = self.files, self.streams_input
        made = {
            f"{system.code_folder(self.target)}/{code}": self.files[code],
            f"{SOURCES}/{header_name}": self.files[header_name],
            f"{SOURCES}/{self.prefix}.hpp": wrapper(self.prefix, self.inputs, self.outputs, streams=streams).encode(),
        }
        coprocessor = self.firmware.needs_coprocessor(self.target)
        return made, system.files(Library(self.prefix, self.target, self.inputs, self.outputs, streams, coprocessor))

    def write(self, folder: Path, system: BuildSystem | None = None) -> tuple[list[Path], list[str]]:
        """The files that were written, and notes on others in the folder."""
        if system:
            return update_package(folder, self.prefix, *self.laid_out(system))
        return update(folder, self.prefix, self.files)


def export_model(
    model: Model,
    target: str,
    *,
    prefix: str = "model",
    signature: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    keep_inputs: bool = False,
    fpu: bool = True,
    ram_bytes: int | None = None,
    stream_input: bool = False,
) -> Package:
    """With `ram_bytes`, the quickest plan whose arena fits, or else the smallest: see `check_fits`."""
    chosen = find_target(target)
    if not _PREFIX.fullmatch(prefix):
        raise InputError(
            f"the prefix {prefix!r} must be a letter followed by at most 63 letters, digits or underscores"
        )

    if stream_input and (keep_inputs or chosen.kernels is Kernels.VECTOR):
        raise InputError("a streamed input is for microcontrollers and the target c, and cannot be kept")

    def build() -> tuple[Lowered, Job, Firmware]:
        lowered = lower_model(model, signature, shapes)
        for ends in (lowered.program.inputs, lowered.program.outputs):  # planning takes time and memory to match
            _check_addressable(sum(buffer.size * buffer.element_bytes for buffer in set(ends)), chosen)
        if stream_input and not lowered.inputs:
            raise InputError("the model has no input to stream")
        streamed, weights = lowered.inputs[0].view if stream_input else None, (stored_bits(model), is_sparse(model))
        job = Job(lowered.program, lowered.initialisers, prefix, keep_inputs, *weights, ram_bytes, streamed)
        return lowered, job, _compile_object(job, chosen, fpu) if chosen.triple else compile_source(job, chosen.core)

    lowered, job, firmware = prepared(build)
    _check_addressable(firmware.arena_bytes, chosen)
    library_name, source_name, header_name, example_name, *_ = names_for(prefix)
    if chosen.is_web:
        files = web_files(job, firmware, lowered.inputs, lowered.outputs)
    else:
        code = static_library(firmware.contents, job.entries) if chosen.triple else firmware.contents
        files = {
            library_name if chosen.triple else source_name: code,
            header_name: header(job, chosen, firmware, lowered.inputs, lowered.outputs).encode(),
            example_name: example(prefix, lowered.inputs, lowered.outputs, streams=stream_input).encode(),
        }
    ends = lowered.inputs, lowered.outputs
    return Package(chosen, prefix, shapes, keep_inputs, stream_input, lowered.requantises, firmware, *ends, files)


def _check_addressable(arena_bytes: int, target: Target) -> None:
    if target.is_32_bit and arena_bytes > _MOST_BYTES_IN_32_BITS:
        raise UnsupportedError(
            f"the model needs an arena of at least {arena_bytes:,} bytes, and on {target.name}, with 32-bit addresses, "
            f"one can have {_MOST_BYTES_IN_32_BITS:,}. Make its tensors smaller, or export it for a 64-bit target."
        )


def _compile_object(job: Job, target: Target, fpu: bool) -> Firmware:
    if reason := why_no_llvm():
        raise BackendError(f"cannot export for {target.name}: {reason}. The target c does without it.")
    from nnkiln.backends.firmware.codegen import compile_object

    return compile_object(job, target, fpu)
