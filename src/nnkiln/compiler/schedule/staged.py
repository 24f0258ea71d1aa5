"""What the kernels that run several others over a piece of their tensors at a time have in common."""

from dataclasses import dataclass

from nnkiln.compiler.ir import Buffer, Kernel, Map


@dataclass(frozen=True, eq=False, kw_only=True)
class Staged(Map):
    """Its output is that of its last stage. What lies between the stages is in the thread's scratch."""

    stages: tuple[Kernel, ...]

    @property
    def multiply_adds(self) -> int:
        return sum(stage.multiply_adds for stage in self.stages)

    def reads(self) -> list[Buffer]:
        return [buffer for stage in self.stages for buffer in stage.reads()]


def is_balanced(pieces: int, threads: int) -> bool:
    """Equal pieces of work leave no thread idle for long."""
    return pieces % threads == 0 or pieces >= 8 * threads
