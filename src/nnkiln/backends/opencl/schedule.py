"""Turns a program's steps into commands. The host runs branches and loops, and waits only where it must decide."""

from collections.abc import Mapping, Sequence

from nnkiln.backends.opencl.image import Branch, Command, Launch, Loop, Repeat
from nnkiln.compiler.ir import Buffer, If, Kernel, Map, Op, Step, While, const
from nnkiln.compiler.passes.usage import Usage


def schedule(
    steps: Sequence[Step], launches: Mapping[Kernel, Launch], offsets: Mapping[Buffer, int], usage: Usage
) -> tuple[Command, ...]:
    def commands(block: Sequence[Step]) -> tuple[Command, ...]:
        return tuple(command(step, block[:position]) for position, step in enumerate(block))

    def command(step: Step, earlier: Sequence[Step]) -> Command:
        if isinstance(step, If):
            return Branch(offsets[step.condition], commands(step.then), commands(step.otherwise))
        if not isinstance(step, While):
            return launches[step]
        if count := _rounds(step, earlier, usage):
            return Repeat(count, commands(step.body))
        return Loop(offsets[step.condition], commands(step.test), commands(step.body))

    return commands(steps)


def _rounds(loop: While, earlier: Sequence[Step], usage: Usage) -> int:
    """Of a loop that counts from zero to a constant, as a recurrent layer's does; else 0."""
    match loop.test:
        case [Map(value=test)] if test.op is Op.LT and [arg.op for arg in test.args] == [Op.LOAD, Op.CONST]:
            counter, limit = test.args
        case _:
            return 0
    match usage.writers[counter.attr]:
        case [Map() as start, Map() as advance] if start in earlier and advance in loop.body and counter.attr.size == 1:
            return max(int(limit.attr), 0) if start.value is const(0) and advance.value is counter + 1 else 0
    return 0
