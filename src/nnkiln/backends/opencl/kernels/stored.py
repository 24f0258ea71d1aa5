"""Rows times matrices of 2, 4 or 8 bits, read as the model stores them. Matrices that share their rows share a launch.

A unit is 32 neighbouring weights of a channel, and one load. A team of neighbouring work-items takes a channel's units
in turn, and their sums meet in local memory. A shift and a mask leave four weights in the top bits of a word's bytes,
and the rows are staged in local memory in that same order.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate

import numpy as np

from nnkiln.backends.opencl.devices import Device
from nnkiln.backends.opencl.dialect import OpenClC
from nnkiln.backends.opencl.kernels.stages import GROUP_ITEMS, Stage, sharing, write_stages
from nnkiln.backends.opencl.writer import KernelCode, KernelWriter
from nnkiln.cache.weights import packed
from nnkiln.compiler.ir import Buffer, Contraction, Expr, Op, Type, clamp, const, minimum, unravel
from nnkiln.compiler.ir.kernels import Schedule
from nnkiln.compiler.ir.rewrite import substitute
from nnkiln.compiler.ir.stored import GRAIN, StoredMatrix
from nnkiln.graph import Array, DType, ggml, memory
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import is_one, is_symbolic, typical

_EACH_BYTE = 0x01010101
_CELLS = GRAIN // 4  # of four elements, in a unit
_MOST_TEAM = 64
_MOST_ROUNDS = 2048  # of one float sum, which then cannot drift
_MOST_TILES_EACH = 64
_STAGED_BYTES = 16 << 10
_PLAIN_BYTE_SUM = """int8 p = (w >> 24) * (x >> 24) + (w << 8 >> 24) * (x << 8 >> 24);
p += (w << 16 >> 24) * (x << 16 >> 24) + (w << 24 >> 24) * (x << 24 >> 24);
int4 q = p.lo + p.hi;
return sum + q.x + q.y + q.z + q.w;"""


@frozen(eq=False, kw_only=True)
class Stored(Schedule):
    fields: Buffer  # bytes
    factors: Buffer  # [channel, block, scale or shift]

    def reads(self, kernel: Contraction) -> list[Buffer]:
        unpacked = [buffer for buffer in kernel.factors if buffer is not kernel.weights.buffer]
        return list(dict.fromkeys([*unpacked, self.fields, self.factors, *kernel.loaded]))


def stored_schedule(matrix: StoredMatrix) -> Stored:
    """Only GGML's fields are copied, as its scales lie between them."""

    def fill_fields(fields: Array) -> None:
        memory.require(3 * fields.nbytes, "packing a layer's weights")
        fields[...] = matrix.fields(slice(None))

    def fill_factors(factors: Array) -> None:
        factors[...] = matrix.factors(slice(None)).transpose(0, 2, 1)

    fields = matrix.source
    if matrix.kind in ggml.BLOCKS:
        shape = matrix.channels, matrix.depth * matrix.bits // 8
        fields = packed(shape, np.uint8, fill_fields, matrix.source, "fields", matrix.kind)
    blocks = matrix.channels, matrix.depth // matrix.block, 1 + matrix.has_shifts
    dtype = np.float16 if matrix.has_half_factors else np.float32
    factors = packed(blocks, dtype, fill_factors, matrix.source, "factors by channel", matrix.factor_source)
    return Stored(fields=Buffer.constant(fields.view(np.uint8)), factors=Buffer.constant(factors))


def repacked(kernel: Contraction, matrix: StoredMatrix) -> dict[Buffer, Buffer]:
    """The buffers that give a scheduled kernel another matrix."""
    first, own = kernel.schedule, stored_schedule(matrix)
    assert isinstance(first, Stored)
    return {first.fields: own.fields, first.factors: own.factors}


def are_siblings(one: Contraction, other: Contraction) -> bool:
    """Whether one loop can multiply both."""
    if not (one.stored and other.stored):
        return False
    first, second = (
        (k.input, k.row_zero_points, m.kind, m.form[1:]) for k, m in ((one, one.stored), (other, other.stored))
    )
    return first == second


@frozen
class Tile:
    rows: int  # of a work-item
    channels: int
    down: int  # work-items of a group
    across: int
    team: int
    rounds: int  # units that a work-item takes of each staged chunk

    @property
    def items(self) -> int:
        return self.down * self.across * self.team

    def __str__(self) -> str:
        return f"{self.rows}x{self.channels}_by_{self.down}x{self.across}_split{self.team}"


def best_tile(rows: int, channels: int, units: int, unit_bytes: int, device: Device) -> Tile:
    """It keeps to five eighths of the local memory, which leaves the rest to a prologue."""
    most_items, room = min(GROUP_ITEMS, device.group_items), device.local_bytes // 4
    own_rows, wanted = min(rows, 4), device.busy_items * (2 if rows == 1 else 1)  # one row waits for memory
    row_sets = -(-rows // own_rows)
    own_channels = next((n for n in (4, 2) if row_sets * channels * min(units, 16) >= n * wanted), 1)
    most_items = max(min(most_items if device.is_gpu else 32, room // (4 * own_rows * own_channels)), 1)
    down = min(row_sets, 4, most_items)
    staged_units = max(min(room, _STAGED_BYTES) // (down * own_rows * unit_bytes), 1)
    # Neighbours in a team read neighbouring bytes. Many rows read each weight once for much work, and need that less.
    least = max(wanted * own_channels // (row_sets * channels), (8 if rows == 1 else 2) * device.is_gpu)
    most = min(units, _MOST_TEAM, most_items // down, staged_units)
    least = min(max(least, -(-units // _MOST_ROUNDS)), most)
    team = min(range(max(least * 2 // 3, 1), min(2 * least, most) + 1), key=lambda n: (-units % n, abs(n - least)))
    chunks = -(-units // (staged_units // team * team))
    across = min(most_items // (down * team), -(-channels // own_channels))
    return Tile(own_rows, own_channels, down, across, team, -(-units // (chunks * team)))


def generate_stored(products: Sequence[Contraction], prologue: Sequence[Stage], writer: KernelWriter) -> KernelCode:
    """The products are siblings. Each group runs the whole `prologue` for itself."""
    return _Generator(products, writer).generate(prologue)


class _Generator:
    def __init__(self, products: Sequence[Contraction], writer: KernelWriter) -> None:
        self.products, self.writer, self.first = products, writer, products[0]
        assert self.first.stored
        self.matrix, self.rows, self.units = self.first.stored, self.first.output.shape[2], self.first.depth // GRAIN
        self.has_bytes = self.first.input.dtype is DType.INT8
        self.channels = [product.output.shape[3] for product in products]
        rows = max(typical(self.rows), 16) if is_symbolic(self.rows) else self.rows
        unit_bytes = GRAIN * (1 if self.has_bytes else 4)
        self.tile = tile = best_tile(rows, sum(self.channels), self.units, unit_bytes, writer.device)
        self.height, self.width = tile.down * tile.rows, tile.across * tile.channels
        self.chunk = tile.team * tile.rounds
        # Of each product, among the tiles of channels; and the end.
        self.starts = [0, *accumulate(-(-channels // self.width) for channels in self.channels)]
        self.item = writer.work_item("get_local_id", tile.items)
        self.y, self.x, self.member = unravel(self.item, (tile.down, tile.across, tile.team))
        vectors = 2 if self.has_bytes else _CELLS
        self.staged = writer.local_array(
            Type.I32 if self.has_bytes else Type.F32, (self.height, vectors, self.chunk, 4)
        )
        self.sums = writer.local_array(
            Type.F32, (self.height, self.width, tile.team | 1)
        )  # odd, to spread over the banks

    def generate(self, prologue: Sequence[Stage]) -> KernelCode:
        writer, tile, chunks = self.writer, self.tile, -(-self.units // self.chunk)
        # One row is staged once for several tiles, and a prologue is run no more often than the device has room for.
        each = (
            min(-(-self.starts[-1] // (8 * writer.device.compute_units)), _MOST_TILES_EACH) if is_one(self.rows) else 1
        )
        grid = -(-self.rows // self.height), -(-self.starts[-1] // each)
        down, across = unravel(writer.group(grid[0] * grid[1], tile.items), grid)
        self.top = down * self.height
        if prologue:
            write_stages(prologue, writer, self.item, tile.items)
            writer.barrier()
        if chunks == 1:
            self._stage(const(0))
        with writer.loop(each) as turn:
            number = across * each + turn
            totals = writer.zeroed_floats(tile.rows, tile.channels)
            with writer.loop(chunks) as chunk:
                if chunks > 1:
                    self._stage(chunk)
                self._multiply(number, chunk, totals)
                if chunks > 1:
                    writer.barrier()
            with writer.unrolled(tile.rows) as row, writer.unrolled(tile.channels) as channel:
                total = writer.variable(Type.F32, totals(row, channel))
                at = row * tile.down + self.y, channel * tile.across + self.x, self.member
                writer.store(self.sums.buffer, self.sums.offset_of(at), total)
            writer.barrier()
            self._finish(number)
            if each > 1:
                writer.barrier()
        return writer.finish(f"stored_int{self.matrix.bits}_{tile}", grid[0] * grid[1], tile.items)

    def _row(self, row: Expr) -> Expr:
        """Those past the edge repeat the last, so that only stores need a test."""
        return minimum(self.top + row, self.rows - 1)

    def _stage(self, chunk: Expr) -> None:
        """A work-item takes the elements that meet one word of weights."""
        writer, bits = self.writer, self.matrix.bits
        planes, elements = 8 // bits, []
        with sharing((self.height, self.chunk, bits), writer, self.item, self.tile.items) as (row, unit, word):
            start = minimum(chunk * self.chunk + unit, self.units - 1) * GRAIN + word * 4 * planes
            for plane in range(planes):
                cell = word + plane * bits
                four = [self.first.input[0, 0, self._row(row), start + k * planes + plane] for k in range(4)]
                if self.has_bytes:
                    packed = (four[0] & 255) | (four[1] & 255) << 8 | (four[2] & 255) << 16 | four[3] << 24
                    elements.append((self.staged.offset_of((row, cell // 4, unit, cell % 4)), packed))
                else:
                    elements += [(self.staged.offset_of((row, cell, unit, k)), four[k]) for k in range(4)]
            writer.store_all(self.staged.buffer, elements)
        writer.barrier()

    def _own(self, number: Expr, choices: Sequence[object]) -> str:
        """The C for what belongs to the product that has tile `number`."""
        earlier = zip(self.starts[1:], choices[:-1], strict=False)
        return f"({''.join(f'{self.writer.value(number)} < {end} ? {each} : ' for end, each in earlier)}{choices[-1]})"

    def _multiply(self, number: Expr, chunk: Expr, totals: Callable[..., str]) -> None:
        writer, tile, matrix = self.writer, self.tile, self.matrix
        schedules = [product.schedule for product in self.products if isinstance(product.schedule, Stored)]
        writer.weights.update(buffer for each in schedules for buffer in (each.fields, each.factors))
        fields, factors = writer.fresh_name(), writer.fresh_name()
        kind = writer.dialect.element_name(schedules[0].factors.dtype)
        writer.line(
            f"const __global uchar *{fields} = {self._own(number, [writer.pointer(s.fields) for s in schedules])};"
        )
        writer.line(
            f"const __global {kind} *{factors} = {self._own(number, [writer.pointer(s.factors) for s in schedules])};"
        )
        left = (
            f"({writer.value(number)} - {self._own(number, self.starts[:-1])}) * {self.width} + {writer.value(self.x)}"
        )
        left, last = writer.declare(Type.I32, left), self._own(number, [channels - 1 for channels in self.channels])
        with writer.unrolled(tile.rounds, most=4 // tile.rows) as round:
            staged_unit = round * tile.team + self.member
            unit = chunk * self.chunk + staged_unit
            with writer.when(unit < self.units), writer.unrolled(tile.channels) as own:
                channel = writer.declare(Type.I32, f"min({left} + {writer.value(own * tile.across)}, {last})")
                words = (
                    f"((const __global int{matrix.bits} *){fields})[{channel} * {self.units} + {writer.value(unit)}]"
                )
                weights = self._unpacked(words)
                block = f"{channel} * {matrix.depth // matrix.block} + {writer.value(unit // (matrix.block // GRAIN))}"
                places = [f"2 * ({block}) + {k}" for k in range(2)] if matrix.has_shifts else [block]
                own_factors = [
                    writer.declare(Type.F32, writer.element(schedules[0].factors, factors, k)) for k in places
                ]
                ones = f"(int8){_EACH_BYTE << 8 - matrix.bits}"
                for vector, factor in zip((weights, ones), own_factors, strict=False):
                    self._add_unit(vector, factor, staged_unit, totals, own)

    def _unpacked(self, words: str) -> str:
        """A vector of signed bytes, each 2^(8 − bits) times its weight."""
        writer, bits = self.writer, self.matrix.bits
        is_signed = self.matrix.kind in (DType.INT2, DType.INT4, DType.INT8)
        signs = Type.I32.wrap(sum(1 << top for top in range(bits - 1, 32, bits)))
        loaded, unpacked = writer.fresh_name(), writer.fresh_name()
        writer.line(f"int{bits} {loaded} = {words}{'' if is_signed else f' ^ {signs}'};")
        planes = ", ".join(f"{loaded} << {shift}" for shift in range(8 - bits, -1, -bits))
        mask = Type.I32.wrap((0xFF00 >> bits & 0xFF) * _EACH_BYTE)
        writer.line(f"int8 {unpacked} = (int8)({planes}) & {mask};")
        return unpacked

    def _add_unit(self, weights: str, factor: str, unit: Expr, totals: Callable[..., str], channel: Expr) -> None:
        """To each row's total: `factor` times the weights' product with the row, less its zero point."""
        writer, dialect, points = self.writer, self.writer.dialect, self.first.row_zero_points
        weight_sum = points and writer.declare(Type.I32, _byte_sum(dialect, weights, f"(int8){_EACH_BYTE}", "0"))
        with writer.unrolled(self.tile.rows) as own:
            row, total = own * self.tile.down + self.y, totals(own, channel)
            address = f"{writer.pointer(self.staged.buffer)} + {writer.value(self.staged.offset_of((row, 0, unit, 0)))}"
            if self.has_bytes:
                halves = ", ".join(f"((const __local int4 *)({address}))[{k * self.chunk}]" for k in range(2))
                start = f"{writer.value(-points[self._row(row)])} * {weight_sum}" if points else "0"
                term = f"(float){_byte_sum(dialect, weights, f'(int8)({halves})', start)}"
            else:
                term = _float_sum(dialect, weights, f"(const __local float4 *)({address})", str(self.chunk))
            writer.line(f"{total} = {dialect.function(Op.MUL_ADD, Type.F32, term, factor, total)};")

    def _finish(self, number: Expr) -> None:
        writer, tile = self.writer, self.tile
        with sharing((self.height, self.width), writer, self.item, tile.items, most=1) as (row, column):
            total = writer.variable(Type.F32, "0")
            with writer.unrolled(tile.team, most=16) as member:
                writer.accumulate(writer.value(total), Op.ADD, self.sums[row, column, member])
            for product, start, channels in zip(self.products, self.starts, self.channels, strict=False):
                channel = (number - start) * self.width + column
                with writer.when((channel >= 0) & (channel < channels) & (self.top + row < self.rows)):
                    at = const(0), const(0), self._row(row), clamp(channel, 0, channels - 1)
                    known = dict(zip(product.indices, at, strict=True))
                    known[product.accumulator] = total * 2.0 ** (self.matrix.bits - 8)
                    writer.store(product.output.buffer, product.output.offset_of(at), substitute(product.value, known))


def _byte_sum(dialect: OpenClC, *arguments: str) -> str:
    body = _PLAIN_BYTE_SUM
    if dialect.device.dot_product:
        body = f"return {reduce(lambda total, k: dialect.dot(f'w.s{k}', f'x.s{k}', total), range(_CELLS), 'sum')};"
    definition = f"static inline int byte_sum32(int8 w, int8 x, int sum) {{\n{body}\n}}"
    return dialect.helper("byte_sum32", definition, *arguments)


def _float_sum(dialect: OpenClC, *arguments: str) -> str:
    total, mul_add = "(float4)0", "fma" if dialect.device.has_fma else "mad"  # the dialect's is for scalars
    for k in range(_CELLS):
        total = f"{mul_add}(convert_float4(as_char4(w.s{k})), x[{k} * pitch], {total})"
    head = "static inline float float_sum32(int8 w, const __local float4 *x, int pitch)"
    definition = f"{head} {{\nfloat4 s = {total};\nreturn s.x + s.y + (s.z + s.w);\n}}"
    return dialect.helper("float_sum32", definition, *arguments)
