"""Any filter as a routine, for those that have no tiles: a few channels of one pixel, skipping taps off the image."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from nnkiln.compiler.ir import (
    Contraction,
    Expr,
    Filter,
    Map,
    Routine,
    RoutineBuilder,
    Type,
    View,
    const,
    load,
    mul_add,
)
from nnkiln.compiler.ir.expr import linear_sum
from nnkiln.compiler.ir.rewrite import substitute, walk
from nnkiln.compiler.ir.statements import Assign, For, Statement, When, Write, expressions_in, statements_in
from nnkiln.compiler.schedule.lines import row_axis
from nnkiln.compiler.zero_points import sum_type
from nnkiln.graph import Array

_CHANNELS = 4  # that share each input element
_UNROLLED = (4, 3, 2, 1)  # steps of the depth in a round of the inner loop: the first that divides it


def element_offset(view: View, indices: Sequence[Expr | int]) -> Expr:
    """Unchecked: the caller tests whether the element is inside."""
    return linear_sum(zip(map(const, indices), view.strides, strict=True), view.offset, Type.I32)


def taps_inside(kernel: Filter, axis: int) -> Array:
    """[output row or column, tap]: whether it meets the image."""
    steps, taps = np.indices((kernel.output.shape[1 + axis], kernel.taps[axis]))
    places = steps * kernel.window.stride[axis] + taps * kernel.window.dilation[axis] - kernel.window.padding[axis]
    return np.asarray((places >= 0) & (places < kernel.input.shape[1 + axis]))


def one_row(kernel: Map, row: Expr) -> Routine:
    routine, axis = RoutineBuilder(), row_axis(kernel)
    row = routine.local(row, row.bounds)
    with loops(routine, kernel.output.shape[axis + 1 :]) as inner:
        place = dict(zip(kernel.indices, (*[const(0)] * axis, row, *inner), strict=True))
        routine.body.append(
            Write(kernel.output.buffer, substitute(kernel.offset, place), substitute(kernel.value, place))
        )
    return Routine(body=tuple(routine.body), origins=kernel.origins)


def as_routine(kernel: Filter, row: Expr | None) -> Routine:
    routine = RoutineBuilder()
    groups = kernel.groups if isinstance(kernel, Contraction) else 1
    channels = kernel.output.shape[3] // groups
    blocks, rest = divmod(channels, _CHANNELS)
    (batch, height, width, _), row = kernel.output.shape, None if row is None else routine.local(row, row.bounds)
    with loops(routine, (batch, height if row is None else 1, width, groups)) as (*pixel, group):
        pixel[1] = pixel[1] if row is None else row
        if blocks:
            with loops(routine, [blocks]) as (block,):
                _emit_tile(routine, kernel, pixel, group * channels + block * _CHANNELS, _CHANNELS)
        if rest:
            _emit_tile(routine, kernel, pixel, group * channels + blocks * _CHANNELS, rest)
    return Routine(body=without_unread(routine.body), origins=kernel.origins)


@contextmanager
def loops(routine: RoutineBuilder, extents: Sequence[int]) -> Iterator[list[Expr]]:
    with ExitStack() as stack:
        yield [stack.enter_context(routine.loop(extent)) if extent > 1 else const(0) for extent in extents]


@contextmanager
def _each_tap_inside(routine: RoutineBuilder, kernel: Filter, axis: int, step: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Each tap along one axis that meets the image, with the row or the column that it meets."""
    window = kernel.window
    with loops(routine, [kernel.taps[axis]]) as (tap,), ExitStack() as stack:
        place = step * window.stride[axis] + tap * window.dilation[axis] - window.padding[axis]
        inside = (place >= 0) & (place < kernel.input.shape[axis + 1])
        if inside is not const(True):
            stack.enter_context(routine.when(inside))
        yield tap, place


def _emit_tile(routine: RoutineBuilder, kernel: Filter, pixel: Sequence[Expr], first: Expr, count: int) -> None:
    type = sum_type(kernel)
    places = [dict(zip(kernel.indices, (*pixel, first + number), strict=True)) for number in range(count)]
    totals = [routine.local(const(0, type)) for _ in places]
    unrolled = next(steps for steps in _UNROLLED if kernel.depth % steps == 0)
    with (
        _each_tap_inside(routine, kernel, 0, pixel[1]) as (tap_y, row),
        _each_tap_inside(routine, kernel, 1, pixel[2]) as (tap_x, column),
        loops(routine, [kernel.depth // unrolled]) as (outer,),
    ):
        for inner in range(unrolled):
            input_channel, weight = kernel.operands(tap_y, tap_x, outer * unrolled + inner)
            weight = kernel.centred(weight, kernel.indices[3])
            element = load(kernel.input.buffer, element_offset(kernel.input, (pixel[0], row, column, input_channel)))
            product = (element if type.is_float else element - kernel.input_zero_point).cast(type), weight.cast(type)
            for total, place in zip(totals, places, strict=True):
                x, w = (substitute(factor, place) for factor in product)
                routine.assign(total, mul_add(x, w, total) if type.is_float else total + x * w)
    for total, place in zip(totals, places, strict=True):
        # The accumulator's bounds are a fact about the whole sum, which `assign` could not prove.
        routine.body.append(Assign(kernel.accumulator, total.cast(kernel.accumulator.type)))
        offset, value = substitute(kernel.offset, place), substitute(kernel.value, place)
        routine.body.append(Write(kernel.output.buffer, offset, value))


def without_unread(body: Sequence[Statement]) -> tuple[Statement, ...]:
    """Such as for taps that never meet the image, or sums of no weights. A C compiler would warn of them."""
    read = set(walk(*expressions_in(body)))

    def kept(block: Sequence[Statement]) -> tuple[Statement, ...]:
        used = (each for each in block if not isinstance(each, Assign) or each.local in read)
        return tuple(replace(each, body=kept(each.body)) if isinstance(each, For | When) else each for each in used)

    is_done = all(each.local in read for each in statements_in(body) if isinstance(each, Assign))
    return tuple(body) if is_done else without_unread(kept(body))
