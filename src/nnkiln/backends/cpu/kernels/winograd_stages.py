"""The code of the Winograd transforms."""

from collections.abc import Callable, Sequence
from functools import partial

from nnkiln.backends.cpu.kernels.epilogue import Epilogue, Pixel, strips_of
from nnkiln.backends.cpu.kernels.tiling import input_offset
from nnkiln.backends.cpu.kernels.winograd import InputTransform, OutputTransform, Transforming, strip_channels, tiles_of
from nnkiln.backends.cpu.kernels.winograd_guard import Energies, Guard, emit_directly
from nnkiln.codegen.llvm.builder import Builder, Value, element_of
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.function import KernelCode, KernelFunction
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.compiler.ir import (
    Buffer,
    Contraction,
    Expr,
    Type,
    const,
    loop_index,
    minimum,
    select,
)
from nnkiln.compiler.zero_points import split_bias
from nnkiln.graph.sizes import typical


def _combine(b: Builder, terms: Sequence[tuple[float, Value]]) -> Value:
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    prefix = "f" if total.is_float else ""
    if factor != 1:
        total = b.binary(prefix + "mul", total, factor)
    for factor, value in rest:
        if abs(factor) == 1:
            total = b.binary(prefix + ("add" if factor > 0 else "sub"), total, value)
        elif total.is_float:
            total = b.intrinsic("fmuladd", value, factor, total)
        else:
            total = b.binary("add" if factor > 0 else "sub", total, b.binary("mul", value, abs(factor)))
    return total


def _emit_tiles(
    kernel: Contraction,
    schedule: Transforming,
    function: KernelFunction,
    emit: Callable[[Evaluator, tuple[Expr, ...], Expr], None],
) -> KernelCode:
    """Calls `emit` with each tile's first pixel and its number."""
    b, (batch, rows, columns), step = function.b, tiles_of(kernel, schedule.transform), schedule.transform.outputs
    height, width = kernel.output.shape[1:3]
    items, held = height // step, schedule.block_rows
    item, row, column = loop_index(batch * items), loop_index(rows), loop_index(columns)
    corner = (item // items, minimum(row * step, height - step), minimum(column * step, width - step))
    number = ((row + -rows % held) % held if held else corner[0] * rows + row) * columns + column

    def emit_item(counter: Value) -> None:
        scope, first = Evaluator(function).scope({item: counter}), item % items

        def emit_row(at: Value) -> None:
            inner = scope.scope({row: at})
            b.for_each(0, columns, lambda at: emit(inner.scope({column: at}), corner, number))

        b.for_each(scope.index(first), scope.index(select(first.equals(items - 1), rows, first + 1)), emit_row)

    b.for_each(function.begin, function.end, emit_item)
    name = f"winograd_{'input' if isinstance(schedule, InputTransform) else 'output'}_{step}x{step}"
    return function.finish(name, item.extent, 2 * typical(schedule.planes.size) / function.isa.lanes)


def generate_input_transform(kernel: Contraction, schedule: InputTransform, isa: Isa) -> KernelCode:
    function, size, planes = KernelFunction(isa), schedule.transform.size, schedule.planes
    b, strides, element = function.b, kernel.input.strides, element_of(planes.dtype.numpy)
    lanes = min(strip_channels(kernel, isa), 1 << kernel.depth.bit_length() - 1)
    vector, transform = loop_index(-(-kernel.depth // lanes)), partial(schedule.transform.data, partial(_combine, b))
    channel, guard = minimum(vector * lanes, kernel.depth - lanes), schedule.guard

    def emit_vector(scope: Evaluator, corner: tuple[Expr, ...], number: Expr, totals: list[Value]) -> list[Value]:
        source = scope.address(kernel.input.buffer, input_offset(kernel, corner) + channel)
        target = scope.address(planes.buffer, planes.offset_of((0, 0, number, channel)))
        energies = Energies(b, size)

        def pixel(y: int, x: int) -> Value:
            value = b.load(b.advance(source, y * strides[1] + x * strides[2], element), element, lanes)
            return energies.noting(y, x, value) if guard else value

        rows = [transform([pixel(y, x) for x in range(size)]) for y in range(size)]
        if guard:
            totals = energies.added_to(totals, b.load(scope.address(guard.importance, channel), element, lanes))
        for x, column in enumerate(zip(*rows, strict=True)):
            for y, value in enumerate(transform(column)):
                b.store(b.advance(target, (y * size + x) * planes.strides[0], element), value)
        return totals

    def emit_tile(scope: Evaluator, corner: tuple[Expr, ...], number: Expr) -> None:
        def iterate(at: Value, totals: list[Value]) -> list[Value]:
            return emit_vector(scope.scope({vector: at}), corner, number, totals)

        totals = b.loop(0, vector.extent, iterate, guard.no_energies(lanes) if guard else [])
        if guard:
            guard.record(scope, number, totals)

    return _emit_tiles(kernel, schedule, function, emit_tile)


def generate_output_transform(kernel: Contraction, schedule: OutputTransform, isa: Isa) -> KernelCode:
    kernel, biases = split_bias(kernel)
    function, size, planes = KernelFunction(isa), schedule.transform.size, schedule.planes
    b, element, width = function.b, element_of(planes.dtype.numpy), strip_channels(kernel, isa)
    epilogue, transform = (
        Epilogue(kernel, isa, schedule.order),
        partial(schedule.transform.result, partial(_combine, b)),
    )
    ordered_biases = Buffer.constant(biases[schedule.order])

    def without_gain(total: Value) -> Value:
        inverse = Type.I32.wrap(pow(schedule.transform.odd_factor, -1, 1 << 32))
        return b.binary("ashr", b.binary("mul", total, inverse), schedule.transform.shift)

    def bias_at(scope: Evaluator, lane: Expr) -> Value:
        return b.load(scope.address(ordered_biases, lane), element, isa.lanes)

    def register_sums(scope: Evaluator, number: Expr, lane: Expr) -> list[Value]:
        source = scope.address(planes.buffer, planes.offset_of((0, 0, number, lane)))
        addresses = (b.advance(source, position * planes.strides[0], element) for position in range(size * size))
        rows = [transform([b.load(next(addresses), element, isa.lanes) for _ in range(size)]) for _ in range(size)]
        sums = [value for column in zip(*rows, strict=True) for value in transform(column)]
        bias = bias_at(scope, lane)
        return [_combine(b, [(1, total if total.is_float else without_gain(total)), (1, bias)]) for total in sums]

    def emit_strip(scope: Evaluator, corner: tuple[Expr, ...], number: Expr, first: Expr, channels: int) -> None:
        strips, steps = strips_of(channels, isa, in_pack_order=True), range(schedule.transform.outputs)
        registers = [register_sums(scope, number, first + lane) for lane in range(0, channels, isa.lanes)]
        pixels = [(corner[0], corner[1] + y, corner[2] + x) for x in steps for y in steps]
        epilogue.emit(scope, pixels, list(zip(*registers, strict=True)), strips, first, first)

    def emit_direct_strip(guard: Guard, scope: Evaluator, corner: tuple[Expr, ...], first: Expr, channels: int) -> None:
        """Two rows at a time, whose sums fit any set of registers."""
        step, strips = schedule.transform.outputs, strips_of(channels, isa, in_pack_order=True)
        pair = loop_index(step // 2)

        def pixel_at(k: Expr) -> Pixel:
            return corner[0], corner[1] + 2 * pair + k // step, corner[2] + k % step

        def emit_pair(at: Value) -> None:
            inner, pixels = scope.scope({pair: at}), [pixel_at(const(k)) for k in range(2 * step)]
            sums = emit_directly(inner, kernel, guard, pixels, first, bias_at(inner, first))
            epilogue.emit_in_a_loop(inner, pixel_at, [[total] for total in sums], strips, first, first)

        b.for_each(0, pair.extent, emit_pair)

    def for_each_strip(scope: Evaluator, emit: Callable[[Evaluator, Expr, int], None]) -> None:
        whole, rest = divmod(kernel.output.shape[3], width)
        if whole:
            strip = loop_index(whole)
            b.for_each(0, whole, lambda at: emit(scope.scope({strip: at}), strip * width, width))
        if rest:
            emit(scope.scope(), const(whole * width), rest)

    def emit_tile(scope: Evaluator, corner: tuple[Expr, ...], number: Expr) -> None:
        def transformed() -> None:
            for_each_strip(scope, lambda inner, *strip: emit_strip(inner, corner, number, *strip))

        def directly(guard: Guard) -> None:
            for_each_strip(scope, lambda inner, *strip: emit_direct_strip(guard, inner, corner, *strip))

        if schedule.guard:
            b.when(schedule.guard.is_even(scope, number), transformed, partial(directly, schedule.guard))
        else:
            transformed()

    return _emit_tiles(kernel, schedule, function, emit_tile)
