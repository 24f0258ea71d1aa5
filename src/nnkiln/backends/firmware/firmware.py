"""What goes into an export, what comes out of it, and the steps that the object and the C targets have in common."""

from collections.abc import Mapping, Sequence

from nnkiln.backends.firmware import targets
from nnkiln.backends.firmware.constants import Narrower
from nnkiln.backends.firmware.kernels.scalar import as_routine
from nnkiln.backends.firmware.rescaling import with_scalar_rescales
from nnkiln.compiler import pipeline
from nnkiln.compiler.ir import Buffer, Filter, Kernel, Origin, Program, Step
from nnkiln.compiler.memory.overlap import Overlap, overlaps_of
from nnkiln.compiler.memory.tight_planner import TightPlan, plan_tightly
from nnkiln.compiler.target import Pass, Target
from nnkiln.graph.frozen import frozen

WORD_BYTES = 4  # every buffer starts on a word


@frozen
class Job:
    """A lowered model. Its inputs, outputs and states all go in the arena."""

    program: Program
    initialisers: tuple[Kernel, ...]  # of the states
    prefix: str  # of the two functions' names
    keep_inputs: bool
    stored_bits: int  # of the model's narrowest weights

    def plan(self, steps: Sequence[Step], overlaps: Sequence[Overlap], alignment: int) -> TightPlan:
        program = self.program
        kept = program.outputs + program.states + (program.inputs if self.keep_inputs else ())
        return plan_tightly(steps, program.inputs + program.states, kept, overlaps, alignment)


@frozen
class Failure:
    origins: tuple[Origin, ...]
    problems: tuple[str, ...]


@frozen
class Firmware:
    contents: bytes  # an object file, or C source
    plan: TightPlan
    alignment: int
    flash_bytes: int  # of C source, the constants alone
    stack_bytes: int | None  # for C source its compiler decides
    failures: tuple[Failure, ...]  # what each status from 1 on means
    uses_fpu: bool = False
    helpers: tuple[str, ...] = ()  # that it calls in the C compiler's own library

    @property
    def arena_bytes(self) -> int:
        return max(self.plan.arena_bytes, 1)  # C has no empty arrays

    def needs_coprocessor(self, target: targets.Target) -> bool:
        return self.uses_fpu or target.kernels is targets.Kernels.HELIUM


def for_microcontrollers(program: Program) -> Program:
    return pipeline.prepare(program, Target(Pass.ONE_CHANNEL | Pass.RESCALE_RULES))


def as_scalar_code(kernel: Kernel, narrow: Narrower) -> Kernel:
    """A Map or a Routine that any CPU runs well."""
    kernel = kernel.rewritten(with_scalar_rescales)
    return (as_routine(kernel) if isinstance(kernel, Filter) else kernel).rewritten(narrow)


def allowed_overlaps(finished: Mapping[Kernel, Kernel]) -> list[Overlap]:
    """For each kernel and the form that it has taken, which may read less."""
    return [overlap for old, new in finished.items() for overlap in overlaps_of(old) if overlap.source in new.reads()]


class Constants:
    """Names for constant buffers. Those with equal contents share one."""

    def __init__(self) -> None:
        self.buffers: dict[str, Buffer] = {}
        self._names: dict[tuple[object, bytes], str] = {}

    def name_of(self, buffer: Buffer) -> str:
        assert buffer.data is not None
        name = self._names.setdefault((buffer.dtype, buffer.data.tobytes()), f"constant{len(self._names)}")
        if name not in self.buffers or buffer.slack_bytes > self.buffers[name].slack_bytes:
            self.buffers[name] = buffer
        return name
