"""Turns a program's steps into commands. The host runs branches and loops, and waits only where it must decide."""

from collections.abc import Callable, Mapping, Sequence

from nnkiln.backends.opencl.image import Branch, Command, Launch, Link, Loop, Pieces, Place, Repeat
from nnkiln.compiler.ir import Buffer, If, Kernel, Map, Op, Step, While, const, kernels
from nnkiln.compiler.ir.flow import Block, Flow
from nnkiln.compiler.passes.usage import Usage
from nnkiln.graph.sizes import is_one, whole


def schedule(
    steps: Sequence[Step], launches: Mapping[Kernel, Launch], place_of: Callable[[Buffer], Place], usage: Usage
) -> tuple[Command, ...]:
    rounds: dict[Step, int] = {}

    def links(pairs: Mapping[Buffer, Buffer], batch: int) -> tuple[Link, ...]:
        return tuple(Link(place_of(whole), place_of(own).offset, whole.nbytes // batch) for whole, own in pairs.items())

    class Commands(Flow[Command]):
        def block(self, steps: Sequence[Step]) -> list[Command]:
            rounds.update({s: _rounds(s, steps[:at], usage) for at, s in enumerate(steps) if isinstance(s, While)})
            return super().block(steps)

        def call(self, kernel: Kernel) -> Command:
            return launches[kernel]

        def branch(self, step: If, then: Block[Command], otherwise: Block[Command]) -> Command:
            return Branch(place_of(step.condition), tuple(then()), tuple(otherwise()))

        def loop(self, step: While, test: Block[Command], body: Block[Command]) -> Command:
            if isinstance(step, kernels.Pieces):
                taken, given = (links(pairs, step.batch) for pairs in (step.taken, step.given))
                return Pieces(step.batch, step.images, taken, given, tuple(body()))
            if rounds[step]:
                return Repeat(rounds[step], tuple(body()))
            return Loop(place_of(step.condition), tuple(test()), tuple(body()))

    return tuple(Commands().block(steps))


def _rounds(loop: While, earlier: Sequence[Step], usage: Usage) -> int:
    """Of a loop that counts from zero to a constant, as a recurrent layer's does; else 0."""
    match loop.test:
        case [Map(value=test)] if test.op is Op.LT and test.args[0].op is Op.LOAD and test.args[1].is_number:
            counter, limit = test.args
        case _:
            return 0
    match usage.writers[counter.attr]:
        case [Map() as start, Map() as advance] if (
            start in earlier and advance in loop.body and is_one(counter.attr.size)
        ):
            return max(whole(limit.attr), 0) if start.value is const(0) and advance.value is counter + 1 else 0
    return 0
