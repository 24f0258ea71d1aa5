"""What goes into an export, what comes out of it, and the steps that the object and the C targets have in common."""

from nnkiln.backends.firmware import targets
from nnkiln.compiler import pipeline
from nnkiln.compiler.ir import Buffer, Kernel, Origin, Program, View
from nnkiln.compiler.memory.tight_planner import TightPlan
from nnkiln.compiler.target import Pass, Target
from nnkiln.graph.frozen import frozen


@frozen
class Job:
    """A lowered model. Its inputs, outputs and states all go in the arena, but for one that is `streamed`."""

    program: Program
    initialisers: tuple[Kernel, ...]  # of the states
    prefix: str  # of the two functions' names
    keep_inputs: bool
    stored_bits: int  # of the model's narrowest weights
    has_sparse_weights: bool  # in the model's file
    ram_bytes: int | None  # that the arena should fit; without it, speed decides
    streamed: View | None  # the input that arrives row by row

    @property
    def entries(self) -> tuple[str, str]:
        return f"{self.prefix}_init", f"{self.prefix}_run{'_streamed' if self.streamed else ''}"


@frozen
class Failure:
    origins: tuple[Origin, ...]
    problems: tuple[str, ...]


@frozen
class Cost:
    """An estimate."""

    instructions: float = 0
    cycles: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.instructions + other.instructions, self.cycles + other.cycles)

    def __mul__(self, times: float) -> "Cost":
        return Cost(self.instructions * times, self.cycles * times)


@frozen
class Layer:
    origins: tuple[Origin, ...]
    ram_bytes: int  # of the arena that are in use while it runs
    by_rows: bool
    cost: Cost | None  # of one run, where the core's timings are known


@frozen
class Firmware:
    contents: bytes  # an object file, or C source
    plan: TightPlan
    alignment: int
    flash_bytes: int  # of C source, the constants alone
    stack_bytes: int | None  # for C source its compiler decides
    failures: tuple[Failure, ...]  # what each status from 1 on means
    layers: tuple[Layer, ...]
    uses_fpu: bool = False
    helpers: tuple[str, ...] = ()  # that it calls in the C compiler's own library
    arena_address: int = 0  # in a WebAssembly module's memory

    @property
    def arena_bytes(self) -> int:
        return max(self.plan.arena_bytes, 1)  # C has no empty arrays

    def needs_coprocessor(self, target: targets.Target) -> bool:
        return self.uses_fpu or target.kernels is targets.Kernels.HELIUM or target.core.lanes > 1


def for_microcontrollers(program: Program) -> Program:
    return pipeline.prepare(program, Target(Pass.ONE_CHANNEL | Pass.RESCALE_RULES))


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
