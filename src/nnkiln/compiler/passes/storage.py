"""Chooses how each filter's input is stored: its type, the bias taken off it, and the halo of padding around it.

The tensor's writers store it that way in the first place and its other readers adapt. Only where they cannot is it
copied. A halo is shared between neighbouring rows and images, and is refilled on each run since the arena is reused.
"""

from collections import defaultdict
from dataclasses import replace
from functools import reduce

from nnkiln.compiler.ir import Buffer, Filter, Kernel, Map, Program, View
from nnkiln.compiler.ir.kernels import Layer, transform_kernels
from nnkiln.compiler.passes.relocation import Storage, halo_fills, loads_stay_regular, relocate
from nnkiln.compiler.passes.usage import Usage
from nnkiln.compiler.target import InputFormat, Target
from nnkiln.graph import Shape
from nnkiln.graph.sizes import interval, is_symbolic, larger, same

_NO_BORDERS = (0, 0, 0, 0)
_MOST_SPARE_PIXELS = 8


def choose_storage(program: Program, target: Target) -> Program:
    formats = {kernel: target.input_format(kernel) for kernel in program.kernels() if isinstance(kernel, Filter)}
    program = transform_kernels(program, lambda k: [k.as_map() if isinstance(k, Filter) and not formats[k] else k])
    wanted = {kernel: format for kernel, format in formats.items() if format}
    usage = Usage(program)
    by_buffer: defaultdict[Buffer, list[Filter]] = defaultdict(list)
    for kernel in wanted:
        by_buffer[kernel.input.buffer].append(kernel)
    storages: dict[Buffer, Storage] = {}
    for buffer, filters in by_buffer.items():
        needs = {kernel: wanted[kernel] for kernel in filters}
        if not all(_is_satisfied(*need) for need in needs.items()) and (storage := _shared(buffer, needs, usage)):
            storages[buffer] = storage

    def adapt(kernel: Kernel) -> list[Kernel]:
        if not isinstance(kernel, Filter):
            return relocate(kernel, storages)
        format, storage = wanted[kernel], storages.get(kernel.input.buffer)
        if storage:
            return relocate(_reading(kernel, storage, format), storages)
        if _is_satisfied(kernel, format):
            return relocate(kernel, storages)
        return _through_copy(kernel, format, storages)

    return transform_kernels(program, adapt)


def _borders(kernel: Filter, format: InputFormat) -> Shape:
    """How far the window reaches past the image: above, below, left and right."""
    if not format.halo:
        return _NO_BORDERS
    borders: list[int] = []
    for axis, before in enumerate(kernel.window.padding):
        reach = (kernel.output.shape[axis + 1] - 1) * kernel.window.stride[axis] + kernel.span[axis]
        borders += [_at_least_zero(before), _at_least_zero(reach - before - kernel.input.shape[axis + 1])]
    return tuple(borders)


def _at_least_zero(border: int) -> int:
    """One that varies a little with the image's size is always as wide as it can get."""
    least, greatest = interval(larger(border, 0))
    return greatest if greatest - least <= _MOST_SPARE_PIXELS else larger(border, 0)


def _is_satisfied(kernel: Filter, format: InputFormat) -> bool:
    buffer = kernel.input.buffer
    is_stored_so = buffer.dtype is format.dtype and not format.bias and buffer.slack_bytes >= format.slack_bytes
    return is_stored_so and kernel.input.has_adjacent_channels and same(_borders(kernel, format), _NO_BORDERS)


def _shared(buffer: Buffer, needs: dict[Filter, InputFormat], usage: Usage) -> Storage | None:
    """One storage that serves every kernel that touches `buffer`, if there is one."""
    users = usage.writers[buffer] + usage.readers[buffer]
    if not usage.is_private(buffer) or not all(isinstance(writer, Map) for writer in usage.writers[buffer]):
        return None
    if any(isinstance(user, Filter) and user.weights.buffer is buffer for user in users):
        return None
    if any(
        isinstance(reader, Layer) or (isinstance(reader, Map) and reader.schedule) for reader in usage.readers[buffer]
    ):
        return None
    if len({(format.dtype, format.bias, kernel.input_zero_point) for kernel, format in needs.items()}) > 1:
        return None
    if not all(kernel.input.has_adjacent_channels for kernel in needs):
        return None
    padded = {kernel.input for kernel, format in needs.items() if not same(_borders(kernel, format), _NO_BORDERS)}
    image = next(iter(padded), View.dense(buffer, (1, 1, 1, buffer.size)))
    if len(padded) > 1 or not image.is_whole:
        return None
    storage = _allocate(image, needs)
    views = [kernel.input for kernel in needs] + [w.output for w in usage.writers[buffer] if isinstance(w, Map)]
    if any(storage.view(view) is None for view in views):
        return None
    if storage.halo and not all(loads_stay_regular(user, buffer, storage) for user in usage.readers[buffer]):
        return None
    return storage


def _allocate(image: View, needs: dict[Filter, InputFormat]) -> Storage:
    kernel, format = next(iter(needs.items()))
    sides = zip(*(_borders(*need) for need in needs.items()), strict=True)
    above, below, left, right = (reduce(larger, widths) for widths in sides)
    batch, height, width, channels = image.shape
    gap, blank_rows = larger(left, right) * channels, larger(above, below)
    row = width * channels + gap
    lead = blank_rows * row + gap
    pitch = (height + blank_rows) * row
    fill, bounds = kernel.input_zero_point - format.bias, None
    if image.dtype.is_integer:
        bounds = min(image.buffer.bounds[0] - format.bias, fill), max(image.buffer.bounds[1] - format.bias, fill)
    slack = max(need.slack_bytes for need in needs.values())
    buffer = Buffer(
        format.dtype, lead + batch * pitch, name=image.buffer.name, promised_bounds=bounds, slack_bytes=slack
    )
    between_images = View(buffer, (batch + 1, lead), (pitch, 1))
    gaps = height if is_symbolic(height) else height - 1  # never none: the last is the next image's first
    between_rows = View(buffer, (batch, gaps, gap), (pitch, row, 1), lead + width * channels)
    halo = tuple(view for view in (between_images, between_rows) if view.size)
    return Storage(View(buffer, image.shape, (pitch, row, channels, 1), lead), format.bias, fill, halo)


def _reading(kernel: Filter, storage: Storage, format: InputFormat, input: View | None = None) -> Filter:
    """`kernel` with its input in `storage`, halo included."""
    input = input or storage.view(kernel.input)
    assert input is not None
    above, below, left, right = borders = _borders(kernel, format)
    window = kernel.window
    if not same(borders, _NO_BORDERS):
        interior = storage.interior
        batch, height, width, channels = interior.shape
        start = interior.offset - above * interior.strides[1] - left * channels
        input = View(
            input.buffer, (batch, above + height + below, left + width + right, channels), interior.strides, start
        )
        window = replace(window, padding=(window.padding[0] - above, window.padding[1] - left))
    return replace(kernel, input=input, window=window, input_zero_point=storage.fill)


def _through_copy(kernel: Filter, format: InputFormat, storages: dict[Buffer, Storage]) -> list[Kernel]:
    source = kernel.input
    storage = _allocate(source, {kernel: format})
    copy = Map.of(storage.interior, lambda *at: source[at] - format.bias if format.bias else source[at], kernel.origins)
    reader = _reading(kernel, storage, format, storage.interior)
    return [copy, *halo_fills(storage, kernel), *relocate(reader, storages)]
