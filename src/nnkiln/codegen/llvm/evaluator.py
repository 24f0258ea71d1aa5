"""Turns expressions into instructions, for one element or for a vector of them.

A node that does not depend on the lane index stays a scalar. Each node is computed once in a scope, and before a loop
opens, `hoist` computes whatever does not change in it.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence

from nnkiln.codegen.llvm import arithmetic
from nnkiln.codegen.llvm.arithmetic import ELEMENTS
from nnkiln.codegen.llvm.builder import INDEX, Value, constant, constant_vector, element_of
from nnkiln.codegen.llvm.function import KernelFunction
from nnkiln.codegen.llvm.lanes import Lanes
from nnkiln.codegen.llvm.narrow import computes_short, picked_type, picks, upper_half
from nnkiln.codegen.llvm.rescaling import FixedPoint
from nnkiln.codegen.llvm.tables import is_table_lookup, look_up
from nnkiln.compiler.ir import Buffer, Expr, Op, Type, const, identity_of, load, loop_index, select
from nnkiln.compiler.ir.rescaling import expand_rescale
from nnkiln.compiler.ir.rewrite import are_always_together, loads, steps_by_one, stride_along, substitute
from nnkiln.compiler.ir.sums import in_blocks, is_long_sum
from nnkiln.graph import DType
from nnkiln.graph.sizes import at_most, constant_term, exact_quotient, is_symbolic, same, smaller

_UNROLLED_REDUCTION = 9  # up to a 3 × 3 window
_FEWEST_BYTES = 16
SHUFFLED_STRIDES = (2, 3, 4)  # loading all that lies between beats loading lane by lane


class Evaluator:
    def __init__(self, function: KernelFunction, lanes: Lanes | None = None) -> None:
        self.function = function
        self.b = function.b
        self.lanes = lanes
        self.known: dict[Hashable, Value] = {}

    def scope(self, counters: Mapping[Expr, Value] | None = None, lanes: Lanes | None = None) -> "Evaluator":
        """An inner scope, in which the loop indices `counters` have values. What it computes is forgotten with it."""
        inner = Evaluator(self.function, lanes or self.lanes)
        inner.known = self.known | {(INDEX, index): value for index, value in (counters or {}).items()}
        return inner

    def hoist(self, roots: Iterable[Expr], varying: Iterable[Expr]) -> None:
        """Compute the largest parts of `roots` that depend on none of the indices `varying`."""
        pending = [(root, frozenset(varying)) for root in roots]
        seen = set()
        while pending:
            node, unbound = pending.pop()
            if node in seen or not node.args:
                continue
            seen.add(node)
            if not node.variables & unbound:
                if node.op is not Op.LINEAR or loads(node):  # plain index arithmetic is folded into addresses
                    self.value(node)
            else:
                inner = unbound.union(node.attr[1]) if node.op is Op.REDUCE else unbound
                needed = node.args[::2] if node.op is Op.SELECT and node.attr else node.args
                pending.extend((arg, inner) for arg in needed)

    def stand_in(self, register: Value) -> Expr:
        """A node for floats that are already in the lanes."""
        node = load(Buffer(DType.FLOAT32, register.lanes), self.lanes.index if self.lanes else loop_index(1))
        self.known[node] = register if self.lanes else self.b.extract(register, 0)
        return node

    def is_vector(self, node: Expr) -> bool:
        return self.lanes is not None and self.lanes.index in node.variables

    def value(self, node: Expr) -> Value:
        known = self.known.get(node)
        if known is None:
            known = self.known[node] = self._compute(node)
        return known

    def vector(self, node: Expr) -> Value:
        """The value in every lane, even if it is the same in all."""
        if self.lanes is None or self.is_vector(node):
            return self.value(node)
        key = ("splat", node, self.lanes.count)
        if key not in self.known:
            self.known[key] = self.b.splat(self.value(node), self.lanes.count)
        return self.known[key]

    def _compute(self, node: Expr) -> Value:
        match node.op:
            case Op.CONST | Op.SIZE:
                return self.b.number(node.attr, ELEMENTS[node.type])
            case Op.VAR if self.lanes and node is self.lanes.index:
                return constant_vector("i32", [min(element, self.lanes.active - 1) for element in self.lanes.order])
            case Op.VAR:
                return self.b.convert("trunc", self.known[INDEX, node], "i32")
            case Op.LINEAR:
                terms = [(self.value(arg), factor) for arg, factor in zip(node.args, node.attr[0], strict=True)]
                return arithmetic.linear_sum(self.b, terms, node.attr[1])
            case Op.LOAD:
                return self._load(node)
            case Op.MIN | Op.MAX | Op.REDUCE if self.is_vector(node) and picks(node) and (dtype := picked_type(node)):
                return self.widen(self.narrow(node, dtype), dtype)
            case Op.SELECT if node.attr:
                return self._select_rarely(node)
            case Op.REDUCE:
                return self._reduce(node)
            case Op.REQUIRE:
                return self._require(node)
            case Op.RESCALE:
                return self._rescale(node)
        evaluate = self.vector if self.is_vector(node) else self.value
        return arithmetic.apply(self.b, node, [evaluate(arg) for arg in node.args])

    def narrow(self, node: Expr, dtype: DType) -> Value:
        """Like `vector`, but only the low bits, as elements of `dtype`."""
        b, key = self.b, (dtype, node, self.lanes)
        if key in self.known:
            return self.known[key]
        if self.lanes is None or not self.is_vector(node):
            scalar = b.number(_signed(node.attr, dtype), element_of(dtype.numpy)) if node.op is Op.CONST else None
            scalar = scalar or b.convert("trunc", self.value(node), element_of(dtype.numpy))
            result = b.splat(scalar, self.lanes.count if self.lanes else 1)
        elif node.op is Op.LOAD and node.attr.element_bytes == dtype.numpy.itemsize and node not in self.known:
            result = self._load(node, as_stored=True)
        elif node.op is Op.LINEAR and same(node.attr[0], (1,)) and not is_symbolic(node.attr[1]):
            result = b.binary("add", self.narrow(node.args[0], dtype), _signed(node.attr[1], dtype))
        elif node in self.known or not picks(node) or picked_type(node) is not dtype:
            result = b.convert("trunc", self.value(node), element_of(dtype.numpy))
        elif node.op is Op.SELECT:
            result = b.select(self.value(node.args[0]), *(self.narrow(arg, dtype) for arg in node.args[1:]))
        elif node.op is Op.REDUCE:
            (combine, indices), body = node.attr, node.args[0]
            result = self._reduce_in_groups(combine, indices, body, dtype)  # type: ignore[assignment]
            result = result or self._accumulate(combine, indices, body, self._start(combine, body, dtype), dtype)
        else:
            result = self._combine(node.op, self.narrow(node.args[0], dtype), self.narrow(node.args[1], dtype), dtype)
        self.known[key] = result
        return result

    def short(self, node: Expr) -> Value:
        """The low 16 bits of each lane."""
        b, key = self.b, ("short", node, self.lanes)
        if key in self.known:
            return self.known[key]
        if not (self.is_vector(node) and computes_short(node)):
            result = self.narrow(node, DType.INT16)
        elif factors := upper_half(node):
            first, second = (b.convert("sext", self.short(factor), "i32") for factor in factors)
            result = b.convert("trunc", b.binary("lshr", b.binary("mul", first, second), 16), "i16")
        elif node.op is Op.LINEAR:
            terms = [(self.short(term), _signed(factor, DType.INT16)) for term, factor in node.linear()[0].items()]
            result = arithmetic.linear_sum(b, terms, _signed(node.attr[1], DType.INT16))
        else:
            result = arithmetic.combine(b, node.op, self.short(node.args[0]), self.short(node.args[1]))
        self.known[key] = result
        return result

    def _combine(self, combine: Op, x: Value, y: Value, dtype: DType | None) -> Value:
        if dtype is DType.UINT8:
            return self.b.intrinsic("umin" if combine is Op.MIN else "umax", x, y)
        return arithmetic.combine(self.b, combine, x, y)

    def _select_rarely(self, node: Expr) -> Value:
        b, (condition, rare, usual) = self.b, node.args
        evaluate = Evaluator.vector if self.is_vector(node) else Evaluator.value
        holds, result = self.value(condition), evaluate(self, usual)
        is_due = b.call(f"llvm.vector.reduce.or.{holds.suffix}", "i1", 1, b.frozen(holds)) if holds.lanes > 1 else holds
        return b.choose(is_due, lambda: [b.select(holds, evaluate(self.scope(), rare), result)], lambda: [result])[0]

    def _rescale(self, node: Expr) -> Value:
        evaluate = self.vector if self.is_vector(node) else self.value  # what stands for it may fold to a constant
        if (exact := _exact_quotient(node)) is not None:
            return evaluate(exact)
        if self.is_vector(node) and node.args[1].op is Op.CONST and FixedPoint.suits(node, self.function.isa):
            return FixedPoint(node, self.function.isa).apply(self.function, [self.vector(node.args[0])])[0]
        return evaluate(expand_rescale(node))

    def _require(self, node: Expr) -> Value:
        holds = self.value(node.args[0])
        if self.lanes and holds.lanes > 1:
            active = self.b.shuffle(holds, self.lanes.to_memory)
            holds = self.b.call(f"llvm.vector.reduce.and.{active.suffix}", "i1", 1, active)
        self.function.fail_if(self.b.binary("xor", holds, 1), node.attr)
        return self.vector(node.args[1]) if self.is_vector(node) else self.value(node.args[1])

    def index(self, node: Expr) -> Value:
        """A scalar integer at the width of an address."""
        key = (INDEX, node)
        if key not in self.known:
            if node.is_number:
                return self.b.number(node.attr)
            if node.op is Op.LINEAR and node.bounds != node.type.limits:
                terms = [(self.index(term), factor) for term, factor in node.linear()[0].items()]
                self.known[key] = arithmetic.linear_sum(self.b, terms, node.attr[1])
            else:
                extension = "zext" if node.bounds[0] >= 0 else "sext"
                self.known[key] = self.b.convert(extension, self.value(node), self.b.index_type)
        return self.known[key]

    def address(self, buffer: Buffer, offset: Expr, further: int = 0) -> Value:
        """Of the first lane's element. The constant part comes last, where an instruction can absorb it."""
        terms, displacement = offset.linear()
        if self.lanes:
            terms.pop(self.lanes.index, None)
        element = element_of(buffer.dtype.numpy)
        further += displacement
        varying = further - constant_term(further)
        key = (buffer, varying, *terms.items())
        start = self.known.get(key)
        if start is None:
            scaled = [(self.index(term), factor) for term, factor in terms.items()]
            distance = arithmetic.linear_sum(self.b, scaled, varying) if terms else varying
            start = self.known[key] = self.b.advance(self.function.pointer(buffer), distance, element)
        return self.b.advance(start, further - varying, element)

    def lane_addresses(self, buffer: Buffer, offset: Expr, guard: Expr | None = None) -> list[Value]:
        """Of each active lane's element, in the order of the elements. Where `guard` is false, of the first."""
        assert self.lanes is not None
        element, stride = element_of(buffer.dtype.numpy), stride_along(offset, self.lanes.index)
        if stride is not None and guard is None:
            first = self.address(buffer, offset)
            return [self.b.advance(first, stride * lane, element) for lane in range(self.lanes.active)]
        offsets = self.vector(offset)
        if guard is not None:
            offsets = self.b.select(self.vector(guard), offsets, constant("i32", 0, offsets.lanes))
        distances = (self.b.convert("zext", self.b.extract(offsets, lane), INDEX) for lane in self.lanes.to_memory)
        return [self.b.advance(self.function.pointer(buffer), distance, element) for distance in distances]

    def _load(self, node: Expr, *, as_stored: bool = False) -> Value:
        buffer: Buffer = node.attr
        offset, guard = node.args[0], node.args[1] if len(node.args) > 1 else None
        b, lanes, element = self.b, self.lanes, element_of(buffer.dtype.numpy)
        stride = stride_along(offset, lanes.index) if lanes else 0
        if not self.is_vector(node) or lanes is None:
            stored = b.load(self._guarded_address(buffer, offset, guard), element)
        elif not same(stride, 1) and is_table_lookup(node, self.function.isa):
            stored = look_up(self.function, buffer, self.narrow(offset, DType.UINT8))
        elif guard is None and not is_symbolic(stride) and stride in SHUFFLED_STRIDES:
            stored = self._load_strided(buffer, offset, stride)
        elif not same(stride, 1) or (guard is not None and not at_most(lanes.active, buffer.size)):
            stored = self._gather(buffer, offset, guard)
        elif guard is None or not self.is_vector(guard):
            consecutive = b.load(self._guarded_address(buffer, offset, guard), element, lanes.active)
            stored = b.shuffle(consecutive, lanes.from_memory)
        elif self.function.isa.has_masked_loads and buffer.element_bytes >= 4:
            mask, zero = b.shuffle(self.value(guard), lanes.to_memory), constant(element, 0, lanes.active)
            name, pointer = f"llvm.masked.load.{zero.suffix}.p0", self.address(buffer, offset)
            alignment = constant("i32", 1)  # as LLVM 20 declares it, which later releases still read
            loaded = b.call(name, element, lanes.active, pointer, alignment, mask, zero)
            return self.widen(b.shuffle(loaded, lanes.from_memory), buffer.dtype)
        else:  # only at an end of the buffer may a lane that is left out be missing
            first, last = self.index(substitute(offset, {lanes.index: const(0)})), buffer.size - lanes.active
            (stored,) = b.choose(
                b.compare("ule", first, last),
                lambda: [
                    b.shuffle(b.load(self.scope().address(buffer, offset), element, lanes.active), lanes.from_memory)
                ],
                lambda: [self.scope()._gather(buffer, offset, guard)],
            )
        value = stored if as_stored else self.widen(stored, buffer.dtype)
        return value if guard is None else b.select(self.value(guard), value, constant(value.element, 0, value.lanes))

    def _load_strided(self, buffer: Buffer, offset: Expr, stride: int) -> Value:
        """Whole groups are loaded, as their other members tend to be wanted too. The last piece stays in the buffer."""
        assert self.lanes is not None
        b, active, phase = self.b, self.lanes.active, constant_term(offset.linear()[1]) % stride
        phase = phase if offset.bounds[0] >= phase else 0
        fitting = (k for k in range(stride - phase - 1) if offset.within(0, buffer.size - stride + phase + k))
        back = next(fitting, stride - phase - 1)
        starts = [max(min(k * active, (stride - 1) * active - back), 0) for k in range(stride)]
        pieces = [
            b.load(self.address(buffer, offset, at - phase), element_of(buffer.dtype.numpy), active) for at in starts
        ]
        places = {start + k: number * active + k for number, start in enumerate(starts) for k in range(active)}
        wanted = [places[pick * stride + phase] if pick >= 0 else -1 for pick in self.lanes.from_memory]
        return b.shuffle(b.concatenate(pieces + pieces[:1] * (stride == 3)), wanted)

    def _guarded_address(self, buffer: Buffer, offset: Expr, guard: Expr | None) -> Value:
        address = self.address(buffer, offset)
        return address if guard is None else self.b.select(self.value(guard), address, self.function.pointer(buffer))

    def _gather(self, buffer: Buffer, offset: Expr, guard: Expr | None) -> Value:
        assert self.lanes is not None
        element = element_of(buffer.dtype.numpy)
        scalars = [self.b.load(address, element) for address in self.lane_addresses(buffer, offset, guard)]
        return self.b.shuffle(self.b.gather_scalars(scalars, self.lanes.count), self.lanes.order)

    def widen(self, stored: Value, dtype: DType) -> Value:
        type = Type.of(dtype)
        if type is Type.BOOL:
            return self.b.compare("ne", stored, 0)
        operation = "fpext" if type.is_float else "zext" if dtype.numpy.kind == "u" else "sext"
        return self.b.convert(operation, stored, ELEMENTS[type])

    def _reduce(self, node: Expr) -> Value:
        combine, indices = node.attr
        body = node.args[0]
        self.hoist([body], indices)
        if is_long_sum(combine, indices, body) and is_symbolic(*(index.extent for index in indices)):
            return self.value(in_blocks(indices, body))
        total = identity_of(combine, node.type)
        if self.is_vector(node) and (grouped := self._reduce_in_groups(combine, indices, body)):
            return grouped
        if self.is_vector(node):
            return self._accumulate(combine, indices, body, self.vector(total))
        along = contiguous_index(body, indices) if self.function.isa.lanes > 1 else None
        if along is None:
            return self._without_lanes()._accumulate(combine, indices, body, self.value(total))
        return self._reduce_across_lanes(combine, [index for index in indices if index is not along], along, body)

    def _without_lanes(self) -> "Evaluator":
        inner = self.scope()
        inner.lanes = None
        return inner

    def _start(self, combine: Op, body: Expr, dtype: DType | None) -> Value:
        """The totals before any term. With a `dtype`, here and below, they are `narrow`."""
        if dtype is None:
            return self.vector(identity_of(combine, body.type))
        return self.narrow(const(dtype.limits[combine is Op.MIN]), dtype)

    def _accumulate(
        self, combine: Op, indices: Sequence[Expr], body: Expr, total: Value, dtype: DType | None = None
    ) -> Value:
        if not indices:
            return self._combine(combine, total, self.narrow(body, dtype) if dtype else self.vector(body), dtype)
        if is_long_sum(combine, indices, body):
            return self.b.binary("fadd", total, self.vector(in_blocks(indices, body)))
        outer, inner = indices[0], indices[1:]
        self.hoist([body], [*indices, *([self.lanes.index] if self.lanes else [])])
        is_fixed = not is_symbolic(*(index.extent for index in indices))
        if (
            is_fixed
            and outer.extent ** len(indices) <= _UNROLLED_REDUCTION
            and all(i.extent <= outer.extent for i in inner)
        ):
            for step in range(outer.extent):
                total = self._accumulate(combine, inner, substitute(body, {outer: const(step)}), total, dtype)
            return total

        def iterate(counter: Value, carried: list[Value]) -> list[Value]:
            return [self.scope({outer: counter})._accumulate(combine, inner, body, carried[0], dtype)]

        return self.b.loop(0, outer.extent, iterate, [total])[0]

    def _reduce_in_groups(
        self, combine: Op, indices: Sequence[Expr], body: Expr, dtype: DType | None = None
    ) -> Value | None:
        """The lanes hold a whole short row, such as a pixel's colours. Take several rows at once, and fold them."""
        b, lanes, (*others, row) = self.b, self.lanes, indices
        group = self.function.isa.lanes * (4 // dtype.numpy.itemsize if dtype else 1)
        if lanes is None or lanes.active >= self.function.isa.lanes or is_symbolic(*(i.extent for i in indices)):
            return None
        if row.extent < 2 * group or row not in body.variables or not are_always_together(body, row, lanes.index):
            return None
        (steps, rest), width = divmod(row.extent, group), lanes.active
        wide, step = Lanes.natural(group * width), loop_index(steps)
        inner, part = self.scope(lanes=wide), substitute(body, {row: step * group, lanes.index: wide.index})
        totals = inner._accumulate(combine, [*others, step], part, inner._start(combine, body, dtype), dtype)
        while (group := group // 2) >= 1:
            halves = (b.shuffle(totals, range(k * group * width, (k + 1) * group * width)) for k in (0, 1))
            totals = self._combine(combine, next(halves), next(halves), dtype)
        totals, last = b.shuffle(totals, lanes.from_memory), loop_index(max(rest, 1))
        if not rest:
            return totals
        part = substitute(body, {row: last + (row.extent - rest)})
        return self._accumulate(combine, [*others, last], part, totals, dtype)

    def _reduce_bytes(self, combine: Op, others: list[Expr], along: Expr, body: Expr, dtype: DType) -> Value:
        """A row of bytes as they are stored, a register at a time. The last overlaps the one before."""
        b, isa = self.b, self.function.isa
        width = min(4 * isa.lanes, 1 << along.extent.bit_length() - 1)
        (steps, rest), lanes = divmod(along.extent, width), Lanes.natural(width)
        scope, step = self.scope(lanes=lanes), loop_index(steps)
        whole, last = (substitute(body, {along: at + lanes.index}) for at in (step * width, along.extent - width))
        if combine is not Op.ADD:
            totals = scope._accumulate(combine, [*others, step], whole, scope._start(combine, body, dtype), dtype)
            totals = scope._accumulate(combine, others, last, totals, dtype) if rest else totals
            return self.widen(self.across(combine, totals, dtype), dtype)

        def add(scope: Evaluator, indices: Sequence[Expr], term: Expr, totals: Value, fresh: int) -> Value:
            if indices:
                index, inner = indices[0], indices[1:]
                return b.loop(
                    0,
                    index.extent,
                    lambda at, sums: [add(scope.scope({index: at}), inner, term, sums[0], fresh)],
                    [totals],
                )[0]
            codes = b.binary("xor", scope.narrow(term, dtype), dtype.limits[0])
            if fresh < width:
                codes = b.binary("and", codes, constant_vector("i8", [0] * (width - fresh) + [-1] * fresh))
            return b.binary("add", totals, isa.sum_bytes(b, codes))

        totals = add(scope, [*others, step], whole, constant("i32", 0, width // 4), width)
        totals = add(scope, others, last, totals, rest) if rest else totals
        count = along.extent * math.prod(index.extent for index in others)
        return b.binary("add", self.across(combine, totals), Type.I32.wrap(count * dtype.limits[0]))

    def _reduce_across_lanes(self, combine: Op, others: list[Expr], along: Expr, body: Expr) -> Value:
        """One scalar result: each lane takes a share of the index `along`, and the lanes are combined at the end."""
        if is_symbolic(along.extent):
            return self._reduce_any_length(combine, others, along, body)
        while others and not is_symbolic(others[-1].extent) and are_always_together(body, others[-1], along):
            (*others, outer), merged = others, loop_index(others[-1].extent * along.extent)
            body, along = substitute(body, {outer: const(0), along: merged}), merged
        dtype, is_fixed = picked_type(body), not is_symbolic(*(index.extent for index in others))
        suits_bytes = combine in (Op.MIN, Op.MAX) or (combine is Op.ADD and is_fixed and self.function.isa.sums_bytes)
        if dtype and dtype.bits == 8 and along.extent >= _FEWEST_BYTES and suits_bytes:
            return self._reduce_bytes(combine, others, along, body, dtype)
        native = self.function.isa.lanes
        width = native * (4 if along.extent >= 8 * native else 1)  # several registers hide the latency of an add
        steps, rest = divmod(along.extent, width)
        identity = self.value(identity_of(combine, body.type))
        result = identity
        for count, active, start in ((steps, width, 0), (1, rest, steps * width)):
            if not count or not active:
                continue
            step = loop_index(count)
            if active == 1:
                last = substitute(body, {along: const(start)})
                result = self._without_lanes()._accumulate(combine, others, last, result)
                continue
            lanes = Lanes.natural(active)
            inner, initial = self.scope(lanes=lanes), self.b.splat(identity, lanes.count)
            part = substitute(body, {along: step * width + start + lanes.index})
            totals = inner._accumulate(combine, [*others, step], part, initial)
            totals = self.b.shuffle(totals, [k if k < active else lanes.count for k in range(lanes.count)], initial)
            result = arithmetic.combine(self.b, combine, result, self.across(combine, totals))
        return result

    def _reduce_any_length(self, combine: Op, others: list[Expr], along: Expr, body: Expr) -> Value:
        """The last vector overlaps the one before, with the lanes that they share masked. A shorter row is scalar."""
        b, length, lanes = self.b, along.extent, Lanes.natural(self.function.isa.lanes)
        identity, width = identity_of(combine, body.type), lanes.count
        first, fresh = loop_index(length - width + 1), loop_index(length)
        part = select(first + lanes.index >= fresh, substitute(body, {along: first + lanes.index}), identity)

        def add_vector(step: Value, totals: list[Value]) -> list[Value]:
            start = b.binary("mul", step, width)
            inner = self.scope({fresh: start, first: b.intrinsic("umin", start, length - width)}, lanes)
            return [inner._accumulate(combine, others, part, totals[0])]

        def add_element(at: Value, totals: list[Value]) -> list[Value]:
            return [self._without_lanes().scope({along: at})._accumulate(combine, others, body, totals[0])]

        has_vectors = smaller(length // width, 1)
        steps, initial = -(-length // width) * has_vectors, b.splat(self.value(identity), width)
        total = self.across(combine, b.loop_if_any(b.number(steps), add_vector, [initial])[0])
        return b.loop_if_any(b.number(length * (1 - has_vectors)), add_element, [total])[0]

    def across(self, combine: Op, totals: Value, dtype: DType | None = None) -> Value:
        while totals.lanes > 1:
            low, high = self.b.split(totals, totals.lanes // 2)
            totals = self._combine(combine, low, high, dtype)
        return totals


def contiguous_index(body: Expr, indices: Sequence[Expr]) -> Expr | None:
    """An index of a reduction that is worth spreading over lanes: most of its loads are then of neighbours."""
    for index in reversed(indices):
        neighbours = [steps_by_one(read.args[0], index) for read in loads(body) if index in read.variables]
        if not at_most(index.extent, 3) and 2 * sum(neighbours) >= len(neighbours):
            return index
    return None


def _signed(number: int, dtype: DType) -> int:
    """As LLVM spells its bits."""
    return (number + (1 << dtype.bits - 1)) % (1 << dtype.bits) - (1 << dtype.bits - 1)


def _exact_quotient(node: Expr) -> Expr | None:
    """A RESCALE that halves an even number, as a quantised ADD does to one of its inputs, needs no rounding."""
    value, (terms, offset) = node.args[0], node.args[0].linear()
    halves = node.attr.factors.tolist() == [0.5] and value.type is Type.I32 and value.bounds != value.type.limits
    return value // 2 if halves and all(exact_quotient(n, 2) is not None for n in (offset, *terms.values())) else None
