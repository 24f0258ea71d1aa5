"""The kinds of kernel, and the program that strings them together. A back end implements these and nothing else."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from nnkiln.compiler.ir.buffers import Buffer
from nnkiln.compiler.ir.expr import Expr, Op, Type, const, loop_index, variable
from nnkiln.compiler.ir.functions import reduce
from nnkiln.compiler.ir.rescaling import per_channel
from nnkiln.compiler.ir.rewrite import loads, rename_buffers, substitute
from nnkiln.compiler.ir.statements import Statement, Write, expressions_in, rewrite_statements, statements_in
from nnkiln.compiler.ir.stored import StoredMatrix
from nnkiln.compiler.ir.views import View
from nnkiln.graph import Array, Shape
from nnkiln.graph.deadlines import check_time
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import is_long, same

if TYPE_CHECKING:
    from typing_extensions import Self


class Subnormals(IntEnum):
    """What subnormal floats may be taken for. Of several operators in one kernel, the greatest decides."""

    EITHER = 0
    NOT_MADE = 1  # such a result may be zero, but such an operand counts
    ZERO = 2
    KEPT = 3


@dataclass(frozen=True, order=True)
class Origin:
    """An operator of the model whose work a kernel does."""

    subgraph: int
    index: int
    name: str
    input_shapes: tuple[Shape, ...] = field(default=(), compare=False)  # but for its constants
    output_shapes: tuple[Shape, ...] = field(default=(), compare=False)
    subnormals: Subnormals = field(default=Subnormals.EITHER, compare=False)


class Schedule:
    """How a kernel runs, where that is not simply as it is defined: in tiles, as a transform, or chained with others.

    It is data beside the kernel, which the last passes add. It may touch other buffers than the definition does.
    """

    stages: tuple["Map", ...] = ()  # the kernels that it runs, if it runs others

    def reads(self, kernel: Any) -> list[Buffer]:
        raise NotImplementedError

    def writes(self, kernel: "Map") -> list[Buffer]:
        return [kernel.output.buffer]

    def multiply_adds(self, defined: int) -> int:
        return defined


@frozen(eq=False, kw_only=True)
class Map:
    """output[indices] = value, for every element of `output` and in any order.

    With reductions inside `value`, this is also pooling, axis reduction and row-wise normalisation. `value` reads the
    buffer of `output` only at the element that it writes, or at elements that this kernel does not write.
    """

    output: View
    indices: tuple[Expr, ...]  # a loop index for each axis of `output`
    value: Expr
    origins: tuple[Origin, ...] = ()
    schedule: Schedule | None = None

    @staticmethod
    def of(output: View, element: Callable[..., Expr], origins: tuple[Origin, ...] = ()) -> "Map":
        indices = tuple(map(loop_index, output.shape))
        value = element(*(index if is_long(index.extent) else const(0) for index in indices))
        return Map(output=output, indices=indices, value=const(value, output.type), origins=origins)

    @property
    def offset(self) -> Expr:
        return self.output.offset_of(self.indices)

    @property
    def multiply_adds(self) -> int:
        return self.schedule.multiply_adds(0) if self.schedule else 0

    def reads(self) -> list[Buffer]:
        return self.schedule.reads(self) if self.schedule else self.loaded

    @cached_property
    def loaded(self) -> list[Buffer]:
        """The buffers that `value` reads."""
        return list(dict.fromkeys(node.attr for node in loads(self.value)))

    def writes(self) -> list[Buffer]:
        return self.schedule.writes(self) if self.schedule else [self.output.buffer]

    def rewritten(self, change: Callable[[Expr], Expr]) -> "Self":
        return replace(self, value=change(self.value))

    def with_buffers(self, renamed: Mapping[Buffer, Buffer]) -> "Self":
        return replace(self, output=self.output.with_buffers(renamed), value=rename_buffers(self.value, renamed))


@frozen
class Window:
    """How a filter steps over an image. Each pair is (height, width); padding after the image is implied."""

    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)  # above and to the left


@frozen(eq=False, kw_only=True)
class Filter(Map):
    """A Map over [batch, y, x, channel] whose value also uses `accumulator`, a sum of products over a window.

    The products are (input − input_zero_point) × (weight − its channel's zero point), and taps outside the image add
    nothing. With float input the weights may be narrow integers, which are converted as they are read.
    """

    input: View  # [batch, height, width, channels]
    weights: View  # constant or not
    accumulator: Expr
    window: Window = Window()
    input_zero_point: int = 0
    weight_zero_points: Array  # one, or one for each output channel

    @property
    def taps(self) -> Shape:
        """The filter's height and width."""
        return self.weights.shape[-3:-1]

    @property
    def span(self) -> Shape:
        """The rows and the columns that one window reaches over, with its dilation."""
        return tuple((taps - 1) * step + 1 for taps, step in zip(self.taps, self.window.dilation, strict=True))

    @property
    def depth(self) -> int:
        """The input channels that each output sums over."""
        raise NotImplementedError

    @property
    def multiply_adds(self) -> int:
        defined = self.output.size * math.prod(self.taps) * self.depth
        return self.schedule.multiply_adds(defined) if self.schedule else defined

    def operands(self, tap_y: Expr, tap_x: Expr, depth: Expr) -> tuple[Expr, Expr]:
        """The input channel and the weight of one product."""
        raise NotImplementedError

    def centred(self, weight: Expr, channel: Expr) -> Expr:
        """A weight less its output channel's zero point."""
        return weight - per_channel(self.weight_zero_points, channel, weight.type) if weight.type.is_integer else weight

    def zero_point_at(self, x: Expr) -> Expr | int:
        """Of the input, for the outputs in column `x`."""
        return self.input_zero_point

    @property
    def factors(self) -> list[Buffer]:
        """What it reads other than through `value`."""
        return [self.input.buffer, self.weights.buffer]

    def reads(self) -> list[Buffer]:
        return self.schedule.reads(self) if self.schedule else list(dict.fromkeys([*self.factors, *self.loaded]))

    def with_buffers(self, renamed: Mapping[Buffer, Buffer]) -> "Self":
        input, weights = self.input.with_buffers(renamed), self.weights.with_buffers(renamed)
        return replace(super().with_buffers(renamed), input=input, weights=weights)

    def as_map(self) -> Map:
        """The same kernel with the sum spelled out: its definition, and the slow way to run it."""
        batch, y, x, channel = self.indices
        window, type = self.window, self.accumulator.type

        def product(tap_y: Expr, tap_x: Expr, depth: Expr) -> Expr:
            input_channel, weight = self.operands(tap_y, tap_x, depth)
            row = y * window.stride[0] + tap_y * window.dilation[0] - window.padding[0]
            column = x * window.stride[1] + tap_x * window.dilation[1] - window.padding[1]
            pixel = self.input.get((batch, row, column, input_channel), self.input_zero_point)
            weight = self.centred(weight, channel)
            return (pixel if pixel.type.is_float else pixel - self.zero_point_at(x)).cast(type) * weight.cast(type)

        total = reduce(Op.ADD, (*self.taps, self.depth), product)
        value = substitute(self.value, {self.accumulator: total})
        return Map(output=self.output, indices=self.indices, value=value, origins=self.origins)


@frozen(eq=False, kw_only=True)
class Contraction(Filter):
    """Convolution, grouped or not, and so fully connected layers and matrix products.

    The weights are [1 or batch, output channels, height, width, input channels / groups].
    """

    # Of a matrix product with a float sum: its weights as the model has them, and the zero point of each integer row.
    stored: StoredMatrix | None = None
    row_zero_points: View | None = None

    def zero_point_at(self, x: Expr) -> Expr | int:
        return self.row_zero_points[x] + self.input_zero_point if self.row_zero_points else self.input_zero_point

    @property
    def factors(self) -> list[Buffer]:
        return super().factors + ([self.row_zero_points.buffer] if self.row_zero_points else [])

    @property
    def depth(self) -> int:
        return self.weights.shape[4]

    @property
    def groups(self) -> int:
        return self.input.shape[3] // self.depth

    def operands(self, tap_y: Expr, tap_x: Expr, depth: Expr) -> tuple[Expr, Expr]:
        batch, _, _, channel = self.indices
        group = channel // (self.output.shape[3] // self.groups)
        return group * self.depth + depth, self.weights[batch % self.weights.shape[0], channel, tap_y, tap_x, depth]


@frozen(eq=False, kw_only=True)
class Depthwise(Filter):
    """Each output channel filters one input channel. The weights are [height, width, output channels]."""

    @property
    def depth(self) -> int:
        return 1

    @property
    def multiplier(self) -> int:
        return self.output.shape[3] // self.input.shape[3]

    def operands(self, tap_y: Expr, tap_x: Expr, depth: Expr) -> tuple[Expr, Expr]:
        return self.indices[3] // self.multiplier, self.weights[tap_y, tap_x, self.indices[3]]


@frozen(eq=False, kw_only=True)
class Routine:
    """Scalar statements that run in order: for sorting, scanning, scattering and the like."""

    body: tuple[Statement, ...]
    origins: tuple[Origin, ...] = ()

    @property
    def multiply_adds(self) -> int:
        return 0

    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(node.attr for node in loads(*expressions_in(self.body))))

    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(s.buffer for s in statements_in(self.body) if isinstance(s, Write)))

    def rewritten(self, change: Callable[[Expr], Expr]) -> "Self":
        return replace(self, body=rewrite_statements(self.body, change, {}))

    def with_buffers(self, renamed: Mapping[Buffer, Buffer]) -> "Self":
        return replace(self, body=rewrite_statements(self.body, lambda value: rename_buffers(value, renamed), renamed))


@frozen(eq=False, kw_only=True)
class Layer(Routine):
    """One of several runs of a `template`, each on buffers and weights of its own. Passes see no more than those."""

    body: tuple[Statement, ...] = ()
    template: "Program"
    bound: Mapping[Buffer, Buffer]  # for each of the template's arguments
    matrices: Mapping[StoredMatrix, StoredMatrix]
    own_origins: Mapping[Origin, Origin]

    def reads(self) -> list[Buffer]:
        updated = (self.template.outputs[position] for position in self.template.updates)
        unread = {self.template.inputs[position] for position in self.template.updates.values()}
        return list(dict.fromkeys(self.bound[b] for b in (*self.template.inputs, *updated) if b not in unread))

    def writes(self) -> list[Buffer]:
        return [self.bound[buffer] for buffer in self.template.outputs]

    def with_buffers(self, renamed: Mapping[Buffer, Buffer]) -> "Self":
        return replace(self, bound={inner: renamed.get(outer, outer) for inner, outer in self.bound.items()})


Kernel: TypeAlias = Map | Routine


@frozen(eq=False)
class If:
    condition: Buffer  # one bool
    then: tuple["Step", ...]
    otherwise: tuple["Step", ...]


@frozen(eq=False)
class While:
    """Run `test`, which sets `condition`; if that is true, run `body` and start over."""

    condition: Buffer
    test: tuple["Step", ...]
    body: tuple["Step", ...]


@frozen(eq=False)
class Pieces(While):
    """A loop that the host steers, with no test: `body` runs for so many `images` of a `batch` at a time.

    Before each round the host copies their part of each buffer that is `taken` to the body's, and afterwards that of
    each that is `given` back. The last round ends with the batch, so it may repeat some images.
    """

    batch: int
    images: int
    taken: Mapping[Buffer, Buffer]
    given: Mapping[Buffer, Buffer]

    @property
    def copied(self) -> list[Buffer]:
        return [buffer for pairs in (self.taken, self.given) for pair in pairs.items() for buffer in pair]


Step: TypeAlias = Kernel | If | While


@frozen(eq=False)
class Program:
    """A run is given one array for each input, output and state, in that order. Outputs overlap nothing else."""

    steps: tuple[Step, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    states: tuple[Buffer, ...] = ()
    # By position: the outputs that must hold an input's elements at the start. Such an input is never read.
    updates: Mapping[int, int] = field(default_factory=dict, kw_only=True)

    @property
    def arguments(self) -> tuple[Buffer, ...]:
        return self.inputs + self.outputs + self.states

    def kernels(self) -> Iterator[Kernel]:
        return kernels_in(self.steps)


def blocks_of(step: If | While) -> tuple[tuple[Step, ...], tuple[Step, ...]]:
    return (step.then, step.otherwise) if isinstance(step, If) else (step.test, step.body)


def kernels_in(steps: Iterable[Step]) -> Iterator[Kernel]:
    for step in steps:
        if isinstance(step, If | While):
            for block in blocks_of(step):
                yield from kernels_in(block)
        else:
            yield step


def conditions_in(steps: Iterable[Step]) -> Iterator[Buffer]:
    """With all else that the host touches between kernels."""
    for step in steps:
        if isinstance(step, If | While):
            yield from step.copied if isinstance(step, Pieces) else [step.condition]
            for block in blocks_of(step):
                yield from conditions_in(block)


def transform_kernels(program: Program, change: Callable[[Kernel], Iterable[Kernel]]) -> Program:
    """`program` with each kernel replaced by those that `change` gives for it."""

    def change_block(block: list[Step]) -> list[Step]:
        changed: list[Step] = []
        for step in block:
            check_time()
            changed += [step] if isinstance(step, If | While) else change(step)
        return changed

    return replace(program, steps=transform_blocks(program.steps, change_block))


def transform_blocks(steps: Sequence[Step], change: Callable[[list[Step]], Sequence[Step]]) -> tuple[Step, ...]:
    """Apply `change` to each straight run of steps, the innermost first."""
    rebuilt: list[Step] = []
    for step in steps:
        if isinstance(step, If | While):
            first, second = (transform_blocks(block, change) for block in blocks_of(step))
            step = If(step.condition, first, second) if isinstance(step, If) else replace(step, test=first, body=second)
        rebuilt.append(step)
    return tuple(change(rebuilt))


def origins_of(kernels: Iterable[Kernel]) -> tuple[Origin, ...]:
    """For one kernel that does the work of all these."""
    return tuple(sorted({origin for kernel in kernels for origin in kernel.origins}))


def is_plain_map(step: Step) -> TypeGuard[Map]:
    """Whether its `value` is all that there is to it."""
    return isinstance(step, Map) and not isinstance(step, Filter) and step.schedule is None


def copied_buffer(step: Step) -> Buffer | None:
    """The buffer that `step` does nothing but duplicate."""
    if not is_plain_map(step) or step.value.op is not Op.LOAD or not step.output.is_whole:
        return None
    source: Buffer = step.value.attr
    is_twin = same((source.size, source.dtype), (step.output.size, step.output.dtype))
    return source if is_twin and step.value.args == (step.offset,) else None


def fields_of(kernel: Map, kind: type[Map]) -> dict[str, Any]:
    """The fields that `kernel` has from `kind`, to make another kind of kernel from."""
    return {field.name: getattr(kernel, field.name) for field in fields(kind)}


def accumulator_for(input: View, input_zero_point: int, weight_reach: int, type: Type) -> Expr:
    """The variable for a sum of products whose weights add up, in magnitude, to at most `weight_reach`."""
    if type.is_float:
        return variable(type)
    reach = weight_reach * max(abs(end - input_zero_point) for end in input.buffer.bounds)
    return variable(type, (-reach, reach))
