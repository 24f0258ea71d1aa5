"""Takes a batch through the large layers a few images at a time, so that it costs no more than so many single calls.

A run of kernels that keep the images apart becomes the body of a loop, and the tensors between them shrink to one
group of images, which stays in the caches. It ends where reading the weights again would cost more than that saves.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Buffer, Contraction, Expr, Filter, Map, Op, Program, Role, Routine, Step, View, While
from nnkiln.compiler.ir.rewrite import rewrite, stride_along, substitute
from nnkiln.compiler.ir.statements import RoutineBuilder
from nnkiln.compiler.passes.usage import Usage
from nnkiln.graph import DType
from nnkiln.graph.sizes import exact_quotient, is_long, is_one, is_symbolic, same, typical

_CACHED = 0.5  # of L2, for what one kernel reads and writes
_LEAST_BYTES_FOR_A_THREAD = 128 << 10  # of a group, in the largest kernel
_FEWEST_MAPS = 4  # without a filter, as in an FFT. Two or three are a norm or a softmax, which gain nothing.
_COST_OF_A_COPY = 4  # in bytes saved: it is read and written, and then often once more for a halo
_COST_OF_WIDE_WEIGHTS = 4  # Winograd's are so much larger


def loop_over_images(program: Program, threads: int, cache_bytes: int) -> Program:
    """For a program whose storage is not chosen yet."""
    usage, steps, position = Usage(program), list(program.steps), 0
    while position < len(steps):
        run = run_by_image(steps[position:], usage)
        loop = _Run(run, usage).best_loop(threads, int(_CACHED * cache_bytes)) if len(run) > 1 else None
        if loop:
            looped = loop.steps()
            steps[position : position + len(loop.kernels)] = looped
            position += len(looped)
        else:
            position += max(len(run), 1)
    return replace(program, steps=tuple(steps))


def run_by_image(steps: Sequence[Step], usage: Usage) -> list[Map]:
    """The kernels from the first on in which each image depends on itself alone."""
    run: list[Map] = []
    inner: set[Buffer] = set()
    outer: set[Buffer] = set()
    for step in steps:
        if not isinstance(step, Map) or step.schedule or len(step.output.shape) < 2:
            break
        batch, written = (run[0] if run else step).output.shape[0], step.output.buffer
        if is_one(batch) or not _is_by_image(step.output, batch) or written in outer or written in step.reads():
            break
        if not usage.is_private(written) and written.role is not Role.OUTPUT:
            break
        if isinstance(step, Filter) and not _filters_by_image(step, batch, inner):
            break
        if within_an_image(step, inner, batch) is None:
            break
        run.append(step)
        outer.update(buffer for buffer in step.reads() if buffer not in inner)
        inner.add(written)
    return run


def _is_by_image(view: View, batch: int) -> bool:
    """As all its images lie within the buffer, each then lies within its own part."""
    return same(view.shape[0], batch) and same(view.strides[0] * batch, view.buffer.size)


def _filters_by_image(kernel: Filter, batch: int, inner: set[Buffer]) -> bool:
    if isinstance(kernel, Contraction) and (kernel.stored or not is_one(kernel.weights.shape[0])):
        return False
    return kernel.weights.buffer not in inner and _is_by_image(kernel.input, batch)


def within_an_image(kernel: Map, inner: set[Buffer], batch: int) -> Expr | None:
    """Its value with the first image of each inner buffer; None unless it reads only its own image there."""
    image, strays = kernel.indices[0], []

    def first_image(node: Expr) -> Expr | None:
        if node.op is not Op.LOAD or node.attr not in inner:
            return None
        (offset, *guard), stride = node.args, stride_along(node.args[0], image)
        if stride is None or not same(stride * batch, node.attr.size) or any(image in g.variables for g in guard):
            strays.append(node)
            return None
        return ir.load(node.attr, offset + image * -stride, *guard)

    value = rewrite(kernel.value, first_image)
    return None if strays else value


class _Run:
    def __init__(self, kernels: Sequence[Map], usage: Usage) -> None:
        self.kernels, self.usage, self.batch = kernels, usage, kernels[0].output.shape[0]

    def best_loop(self, threads: int, room: int) -> "_Loop | None":
        moved = [self._moved(kernel) for kernel in self.kernels]
        if is_symbolic(self.batch):
            group, leaves_cache = 1, [True] * len(moved)
        else:
            most = max(threads * room // max(*moved, 1), 1)
            group = next(count for count in range(min(most, self.batch), 0, -1) if self.batch % count == 0)
            leaves_cache = [self.batch * own > threads * room for own in moved]
        if same(group, self.batch) or group * max(moved) < threads * _LEAST_BYTES_FOR_A_THREAD:
            return None
        saved, best, length = 0.0, 0.0, 0
        for count, kernel in enumerate(self.kernels, 1):
            saved += moved[count - 1] * leaves_cache[count - 1] - _weight_bytes(kernel) / group
            if saved > best and (results := results_of(self.kernels[:count], self.usage)) is not None:
                gain = saved - _COST_OF_A_COPY * sum(image_bytes(buffer, self.batch) for buffer in results)
                best, length = (gain, count) if gain > best else (best, length)
        is_worthwhile = length >= _FEWEST_MAPS or (
            length > 1 and any(isinstance(k, Filter) for k in self.kernels[:length])
        )
        results = results_of(self.kernels[:length], self.usage) if is_worthwhile else None
        return None if results is None else _Loop(self.kernels[:length], results, self.batch, group)

    def _moved(self, kernel: Map) -> int:
        return sum(image_bytes(buffer, self.batch) for buffer in (*kernel.reads(), kernel.output.buffer))


def image_bytes(buffer: Buffer, batch: int) -> int:
    return typical(exact_quotient(buffer.nbytes, batch) or 0) * (buffer.source is None)


def results_of(kernels: Sequence[Map], usage: Usage) -> list[Buffer] | None:
    """What the kernels write for others; None if others write parts of it."""
    own, written = set(kernels), dict.fromkeys(kernel.output.buffer for kernel in kernels)
    if not all(own.issuperset(usage.writers[buffer]) for buffer in written):
        return None
    results = [b for b in written if not usage.is_private(b) or not own.issuperset(usage.readers[b])]
    is_whole = all(same(sum(w.output.size for w in own if w.output.buffer is b), b.size) for b in results)
    return results if is_whole else None


def _weight_bytes(kernel: Map) -> int:
    if not isinstance(kernel, Filter):
        return 0
    is_wide = isinstance(kernel, Contraction) and not same(kernel.taps, (1, 1))
    return typical(kernel.weights.size) * kernel.input.buffer.element_bytes * (_COST_OF_WIDE_WEIGHTS if is_wide else 1)


class Group:
    """Kernels for `size` images of a batch. What they write shrinks to those images, and so do the `inputs`."""

    def __init__(self, kernels: Sequence[Map], batch: int, size: int, inputs: Sequence[Buffer] = ()) -> None:
        self.batch, self.size = batch, size
        self.first = ir.const(0)  # the number of its first image in the batch
        written = (kernel.output.buffer for kernel in kernels)
        self.shrunk = {buffer: self._shrunk(buffer) for buffer in (*inputs, *written)}

    def _shrunk(self, buffer: Buffer) -> Buffer:
        each = exact_quotient(buffer.size, self.batch)
        assert each is not None
        return replace(buffer, size=each * self.size, role=Role.TEMPORARY)

    def _of_a_group(self, view: View, buffer: Buffer) -> View:
        return replace(view, buffer=buffer, shape=(self.size, *view.shape[1:]))

    def kernels_for(self, kernel: Map) -> list[Map]:
        own = ir.loop_index(self.size)
        member = own if is_long(self.size) else ir.const(0)

        def in_the_group(node: Expr) -> Expr | None:
            if node.op is not Op.LOAD or (buffer := self.shrunk.get(node.attr)) is None:
                return None
            return ir.load(buffer, node.args[0] + member * (node.attr.size // self.batch), *node.args[1:])

        value = within_an_image(kernel, set(self.shrunk), self.batch)
        assert value is not None
        value = substitute(rewrite(value, in_the_group), {kernel.indices[0]: self.first + member})
        output = self._of_a_group(kernel.output, self.shrunk[kernel.output.buffer])
        kernel = replace(kernel, output=output, indices=(own, *kernel.indices[1:]), value=value)
        if not isinstance(kernel, Filter):
            return [kernel]
        source = kernel.input
        if source.buffer in self.shrunk:
            return [replace(kernel, input=self._of_a_group(source, self.shrunk[source.buffer]))]
        shape, bounds = (self.size, *source.shape[1:]), source.buffer.promised_bounds
        copied = View.dense(Buffer(source.dtype, math.prod(shape), promised_bounds=bounds), shape)
        copy = Map.of(copied, lambda image, *at: source[(self.first + image, *at)], kernel.origins)
        return [copy, replace(kernel, input=copied)]


class _Loop(Group):
    def __init__(self, kernels: Sequence[Map], results: Sequence[Buffer], batch: int, group: int) -> None:
        super().__init__(kernels, batch, group)
        self.kernels, self.results, self.rounds = kernels, results, batch // group
        self.counter = View.dense(Buffer(DType.INT32, 1), (1,))
        self.round = ir.clamp(self.counter[0], 0, self.rounds - 1)
        self.first = self.round * group

    def steps(self) -> list[Step]:
        counter, goes_on = self.counter, View.dense(Buffer(DType.BOOL, 1), (1,))
        first, last = self.kernels[0].origins, self.kernels[-1].origins
        body = [each for kernel in self.kernels for each in self.kernels_for(kernel)]
        ending = RoutineBuilder()
        for buffer in self.results:
            part = View.dense(self.shrunk[buffer], (self.shrunk[buffer].size,))
            with ending.loop(part.size) as at:
                ending.store(View.dense(buffer, (self.rounds, part.size)), (self.round, at), part[at])
        ending.store(counter, [0], self.round + 1)
        test = Map.of(goes_on, lambda _: counter[0] < self.rounds, first)
        loop = While(goes_on.buffer, (test,), (*body, Routine(body=tuple(ending.body), origins=last)))
        return [Map.of(counter, lambda _: ir.const(0), first), loop]
