"""Which kernels read and write each buffer, and the removal of those whose results nobody reads."""

from collections import defaultdict
from collections.abc import Sequence

from nnkiln.compiler.ir import Buffer, Kernel, Program, Role
from nnkiln.compiler.ir.kernels import conditions_in, transform_kernels


class Usage:
    def __init__(self, program: Program) -> None:
        self.readers: defaultdict[Buffer, list[Kernel]] = defaultdict(list)
        self.writers: defaultdict[Buffer, list[Kernel]] = defaultdict(list)
        self._conditions = set(conditions_in(program.steps))
        for kernel in program.kernels():
            self._add(kernel)

    def merge(self, parts: Sequence[Kernel], whole: Kernel) -> None:
        """`whole` takes the place of `parts`."""
        for part in parts:
            for buffer in part.reads():
                self.readers[buffer].remove(part)
            for buffer in part.writes():
                self.writers[buffer].remove(part)
        self._add(whole)

    def _add(self, kernel: Kernel) -> None:
        for buffer in kernel.reads():
            self.readers[buffer].append(kernel)
        for buffer in kernel.writes():
            self.writers[buffer].append(kernel)

    def is_private(self, buffer: Buffer) -> bool:
        """Only kernels see it, so a pass may change its form or remove it."""
        return buffer.role is Role.TEMPORARY and buffer not in self._conditions


def drop_dead_kernels(program: Program) -> Program:
    usage = Usage(program)
    pending = [kernel for kernel in program.kernels() if not all(map(usage.is_private, kernel.writes()))]
    live = set(pending)
    while pending:
        for buffer in pending.pop().reads():
            fresh = [writer for writer in usage.writers.pop(buffer, []) if writer not in live]
            live.update(fresh)
            pending.extend(fresh)
    return transform_kernels(program, lambda kernel: [kernel] if kernel in live else [])
