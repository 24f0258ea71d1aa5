"""LSH_PROJECTION hashes every pair of a seed and a row in one Map, and then adds each seed's hashes in order."""

from functools import reduce

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op, Type
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.graph import DType
from nnkiln.ops import Node
from nnkiln.ops.families.projection import SEED_BYTES
from nnkiln.ops.numerics.hashes import fingerprint

_LONGEST_ROW_BYTES = 1024  # the hash is unrolled


def _row_bytes(node: Node) -> int:
    items = node.input(1)
    return items.size // items.shape[0] * items.dtype.numpy.itemsize


def _bits(value: Expr) -> Expr:
    if value.type.is_float:
        value = value.bitcast(Type.I32 if value.type is Type.F32 else Type.I64)
    return value.cast(Type.I64)


@lowers(
    "LSH_PROJECTION",
    when=lambda node: node.input(1).dtype is not DType.FLOAT16 and _row_bytes(node) <= _LONGEST_ROW_BYTES,
)
def _projection(node: Node, lowering: Lowering) -> None:
    seeds, weights, count = lowering.input(0), lowering.optional(2), node.input(1).shape[0]
    rows = lowering.reshape(lowering.input(1), (count, node.input(1).size // count))
    (functions, width), element_bytes = seeds.shape, rows.buffer.element_bytes

    def term(function: Expr, bit: Expr, row: Expr) -> Expr:
        def byte(offset: int) -> Expr:
            if offset < SEED_BYTES:
                return _bits(seeds[function, bit]) >> 8 * offset & 0xFF
            column, within = divmod(offset - SEED_BYTES, element_bytes)
            return _bits(rows[row, column]) >> 8 * within & 0xFF

        def fetch(offset: int, length: int) -> Expr:
            return reduce(Expr.__or__, (byte(offset + k) << 8 * k for k in range(length)))

        signature: Expr = fingerprint(fetch, SEED_BYTES + _row_bytes(node)).cast(Type.F64)
        return signature if weights is None else signature * weights[row].cast(Type.F64)

    terms = lowering.compute(DType.FLOAT64, (functions, width, count), term)
    is_dense = node.options["type"] == "DENSE"
    bits = lowering.output(shape=seeds.shape) if is_dense else lowering.temporary(DType.INT32, seeds.shape)
    with lowering.routine() as routine, routine.loop(functions) as function, routine.loop(width) as bit:
        total = routine.local(ir.const(0, Type.F64))
        with routine.loop(count) as row:
            routine.assign(total, total + terms[function, bit, row])
        routine.store(bits, [function, bit], (total > 0).cast(Type.I32))
    if not is_dense:
        lowering.map(
            lowering.output(),
            lambda at: at * (1 << width) + ir.reduce(Op.ADD, [width], lambda bit: bits[at, bit] << width - 1 - bit),
        )
