"""A depthwise filter feeds its projection: it is computed a tile at a time, where the projection would load that tile.

On a GPU that saves a launch, and the tensor between them never reaches memory. Work-groups that take other channels of
the same pixels each compute it again, which is why a wide projection is left alone.
"""

import math
from dataclasses import replace

from nnkiln.compiler.ir import Buffer, Contraction, Depthwise, Map, Program, Step, Type, Window
from nnkiln.compiler.ir.kernels import Schedule, kernels_in, origins_of, transform_blocks
from nnkiln.compiler.passes.usage import Usage
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import is_one, same

_WIDEST_TILE = 128  # channels of the projection
_MOST_PRODUCTS = 75  # for each element of the filter, in all the groups that compute it


@frozen(eq=False)
class Fed(Schedule):
    stages: tuple[Depthwise, Contraction]

    def reads(self, kernel: Map) -> list[Buffer]:
        link = self.stages[0].output.buffer
        return list(dict.fromkeys(buffer for stage in self.stages for buffer in stage.reads() if buffer is not link))

    def multiply_adds(self, defined: int) -> int:
        return self.stages[0].multiply_adds + defined


def feed_projections(program: Program) -> Program:
    usage = Usage(program)

    def feed(block: list[Step]) -> list[Step]:
        steps: list[Step] = []
        for step in block:
            writers = usage.writers[step.input.buffer] if isinstance(step, Contraction) else []
            feeder = writers[0] if len(writers) == 1 and writers[0] in steps else None
            if isinstance(feeder, Depthwise) and isinstance(step, Contraction) and _can_feed(feeder, step, usage):
                passed = [*kernels_in(steps[steps.index(feeder) + 1 :]), step]
                if all(set(kernel.writes()).isdisjoint(feeder.reads()) for kernel in passed):
                    steps.remove(feeder)
                    step = replace(step, origins=origins_of((feeder, step)), schedule=Fed((feeder, step)))
            steps.append(step)
        return steps

    return replace(program, steps=transform_blocks(program.steps, feed))


def has_narrow_factors(kernel: Contraction) -> bool:
    """Only such a contraction runs in tiles on a GPU, and so only such a one can be fed."""
    return kernel.input.type.bits == kernel.weights.type.bits == 32 and kernel.accumulator.type is not Type.F64


def _can_feed(feeder: Depthwise, reader: Contraction, usage: Usage) -> bool:
    link = feeder.output.buffer
    if not usage.is_private(link) or usage.readers[link] != [reader] or link in reader.loaded:
        return False
    if not (feeder.weights.is_constant and reader.weights.is_constant) or reader.stored or reader.schedule:
        return False
    if not has_narrow_factors(reader):
        return False
    is_pointwise = reader.taps == (1, 1) and reader.window == Window() and is_one(reader.groups)
    is_whole = reader.input == feeder.output and same(reader.output.shape[:3], reader.input.shape[:3])
    repeats = -(-reader.output.shape[3] // _WIDEST_TILE)
    return (
        is_pointwise
        and is_whole
        and is_one(reader.weights.shape[0])
        and math.prod(feeder.taps) * repeats <= _MOST_PRODUCTS
    )
