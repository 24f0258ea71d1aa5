"""Changes to a valid model at three levels: its bytes, the tables of its file, and its graph.

The first two test the reader. The last keeps the file well-formed, and so reaches the operators and the compiler.
"""

import contextlib
import math
import struct
from dataclasses import replace

import numpy as np
from flatbuffers import flexbuffers

from nnkiln import ops
from nnkiln.formats.flatbuffer import reader, writer
from nnkiln.formats.flatbuffer.schema import SCALARS, Kind
from nnkiln.graph import OMITTED, DType, ModelError, Quantization

SMALL = [-2, -1, 0, 0, 1, 1, 2, 2, 3, 4, 5, 7, 8, 16, 17, 33]
EDGES = [
    sign * (1 << bits) + step for bits in (7, 8, 15, 16, 30, 31, 32, 62, 63) for sign in (1, -1) for step in (-1, 0)
]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 1e-45, 1e-38, 1e-20, 1e-9, 1e-4, 300.0, 1e9, 1e20, 3e38, -3e38]
FLOATS += [math.inf, -math.inf, math.nan]
_COMMON_TYPES = [DType.FLOAT32, DType.INT8, DType.UINT8, DType.INT16, DType.INT32, DType.INT64]
_MOST_CONSTANT_ELEMENTS = 20_000


def integer(rng, near=0, dtype=np.int32):
    value = rng.choice([near + rng.choice((-1, 1)), near * 2, rng.choice(SMALL), rng.choice(SMALL), rng.choice(EDGES)])
    limits = np.iinfo(dtype)
    return (value - limits.min) % (1 << limits.bits) + limits.min


def real(rng, near=1.0):
    return rng.choice([rng.choice(FLOATS), float(np.float32(min(abs(near), 1e20) * 2 ** rng.uniform(-36, 36)))])


def changed_sequence(rng, items, make):
    """`items` with one replaced, dropped, added or moved. `make(item)` gives a new one, from None if there is none."""
    items, how = list(items), rng.random()
    at = rng.randrange(len(items)) if items else 0
    if not items or how < 0.12:
        items.insert(at, make(items[at] if items else None))
    elif how < 0.24:
        del items[at]
    elif how < 0.3:
        rng.shuffle(items)
    elif how < 0.33:
        items.clear()
    else:
        items[at] = make(items[at])
    return tuple(items)


def changed_array(rng, array):
    flat = array.flatten()
    for at in [slice(None)] * (rng.random() < 0.15) or rng.choices(
        range(flat.size), k=rng.randint(1, 2) * bool(flat.size)
    ):
        if flat.dtype.kind in "iu":
            flat[at] = integer(rng, int(flat[0]) if flat.size else 0, flat.dtype)
        elif flat.dtype.kind in "fcb":
            flat[at] = rng.choice(FLOATS)
    return flat.reshape(array.shape)


def changed_bytes(rng, contents):
    data = bytearray(contents or b"\0")
    for _ in range(rng.choice((1, 2, 4, 8))):
        at, how = rng.randrange(len(data)), rng.random()
        word = at & ~3
        if how < 0.45 and word + 4 <= len(data):
            struct.pack_into("<i", data, word, integer(rng, struct.unpack_from("<i", data, word)[0]))
        elif how < 0.7:
            data[at] ^= 1 << rng.randrange(8)
        elif how < 0.88:
            data[at] = rng.choice((0, 1, 4, 127, 128, 255, rng.randrange(256)))
        elif how < 0.96:
            source = rng.randrange(len(data)) & ~3
            piece = data[source : source + rng.choice((4, 8, 32))]
            data[word : word + len(piece)] = piece
        else:
            del data[at + 1 :]
    return bytes(data)


def changed_tables(rng, contents, schema):
    """Sets any field that the schema has, also those that no seed uses."""
    root = reader.read(np.frombuffer(contents, np.uint8), schema)
    for _ in range(rng.choice((1, 1, 2, 3))):
        places = list(_fields_within(root, schema.root, schema))
        table, field = rng.choice(places)
        table[field.name] = _changed_field(rng, field, table.get(field.name))
    return bytes(writer.write(root, schema))


def _fields_within(table, name, schema):
    for field in schema.fields(name).values():
        yield table, field
        if not (field.kind in (Kind.TABLE, Kind.TABLES, Kind.UNION) and (value := table.get(field.name))):
            continue
        kind, children = (value[0], value[1:]) if field.kind is Kind.UNION else (field.type, value)
        for child in [children] if field.kind is Kind.TABLE else children:
            yield from _fields_within(child, kind, schema)


def _changed_field(rng, field, value):
    def scalar(old):
        if field.enum:
            return rng.choice(list(field.enum.codes))
        if field.scalar == "bool":
            return not old
        return (
            real(rng, old or 1) if field.scalar == "float32" else integer(rng, old or 0, SCALARS[field.scalar].format)
        )

    match field.kind:
        case Kind.SCALAR:
            return scalar(value)
        case Kind.VECTOR | Kind.ARRAY:
            return changed_sequence(rng, () if value is None else np.asarray(value).tolist(), scalar)
        case Kind.STRING:
            return rng.choice(["", "../x", "/x", "\0", "\x1b[2J\n", '"%s\\', "é" * 300, "output_0"])
        case Kind.BYTES:
            return changed_bytes(rng, value)
        case Kind.TABLES:
            return changed_sequence(rng, value or (), lambda old: dict(rng.choice([{}, *(value or ())])))
        case Kind.UNION:
            return rng.choice(list(field.enum.codes)), {}
    return None if value else {}


class GraphChanges:
    """Each public method makes one change to a subgraph."""

    def __init__(self, rng, subgraph, dialect):
        self.rng, self.dialect, self.subgraph = rng, dialect, subgraph
        self.tensors, self.operators = list(subgraph.tensors), list(subgraph.operators)
        self.inputs, self.outputs = subgraph.inputs, subgraph.outputs

    def size_everywhere(self):
        """Sizes that agreed still do, so most operators accept this."""
        old = self.rng.choice([size for tensor in self.tensors for size in tensor.shape] or [1])
        new = abs(integer(self.rng, old))
        for at, tensor in enumerate(self.tensors):
            if old in tensor.shape:
                self._reshape(at, tuple(new if size == old else size for size in tensor.shape))

    def shape(self):
        at = self._given()
        self._reshape(at, changed_sequence(self.rng, self.tensors[at].shape, lambda n: abs(integer(self.rng, n or 1))))

    def type(self):
        old = self.tensors[chosen := self._any()].dtype
        new, everywhere = self.rng.choice(self.rng.choice([_COMMON_TYPES, list(DType)])), self.rng.random() < 0.6
        for at, tensor in enumerate(self.tensors):
            if at == chosen or (everywhere and tensor.dtype is old):
                quantization = tensor.quantization or (Quantization.of(0.05) if self.rng.random() < 0.4 else None)
                self._set(at, replace(tensor, dtype=new, quantization=quantization), tensor.value)

    def quantization(self):
        rng = self.rng
        at = rng.choice([at for at, tensor in enumerate(self.tensors) if tensor.quantization] or [self._any()])
        tensor, how = self.tensors[at], rng.random()
        old = tensor.quantization or Quantization.of(0.1)
        axis = rng.randrange(tensor.rank or 1)
        if how < 0.1:
            new = None
        elif how < 0.25 and tensor.rank and 0 < tensor.shape[axis] < 1000:
            new = Quantization.of(np.linspace(1, 2, tensor.shape[axis]) * old.scale, old.zero_point, axis)
        elif how < 0.7:
            scales = old.scales.copy()
            scales[rng.choice([slice(None), rng.randrange(scales.size)])] = real(rng, old.scale)
            new = replace(old, scales=scales)
        else:
            new = replace(old, zero_points=changed_array(rng, old.zero_points))
        self.tensors[at] = replace(tensor, quantization=new)

    def elements(self):
        constants = [at for at, tensor in enumerate(self.tensors) if tensor.data is not None]
        if not constants:
            return self.constness()
        at = min(self.rng.choices(constants, k=2), key=lambda at: self.tensors[at].size)  # axes, sizes, paddings
        return self._set(at, self.tensors[at], changed_array(self.rng, self.tensors[at].value))

    def constness(self):
        tensor = self.tensors[at := self._given()]
        if at in self.inputs:
            self.inputs = tuple(number for number in self.inputs if number != at)
            self._set(at, tensor, np.array(self.rng.choices(SMALL, k=5)))
        else:
            self.inputs, self.tensors[at] = (*self.inputs, at), replace(tensor, data=None, sparsity=None)

    def variable(self):
        at = self._any()
        self.tensors[at] = replace(self.tensors[at], is_variable=not self.tensors[at].is_variable)

    def option(self):
        operator = self.operators[at := self.rng.randrange(len(self.operators))]
        table = self.dialect.options.get(operator.name, (None, None))[1]
        if fields := list(self.dialect.schema.fields(table).values()) if table else []:
            field = self.rng.choice(fields)
            value = _changed_field(self.rng, field, operator.options.get(field.name))
            value = self.rng.choice(list(DType)) if field.type == "TensorType" else value
            self.operators[at] = replace(operator, options={**operator.options, field.name: value})
        elif operator.custom_options:
            self.operators[at] = replace(operator, custom_options=self._custom_options(operator.custom_options))
        else:
            self.size_everywhere()

    def wiring(self):
        operator = self.operators[at := self.rng.randrange(len(self.operators))]
        role = self.rng.choice(["inputs"] * 6 + ["outputs", "intermediates"])
        numbers = changed_sequence(
            self.rng, getattr(operator, role), lambda _: self.rng.choice([OMITTED, self._given(), self._given()])
        )
        self.operators[at] = replace(operator, **{role: numbers})

    def ends(self):
        self.outputs = changed_sequence(self.rng, self.outputs, lambda _: self._any())

    def name(self):
        operator = self.operators[at := self.rng.randrange(len(self.operators))]
        count = len(operator.inputs)
        fitting = [name for name, known in ops.definitions().items() if known.inputs[0] <= count <= known.inputs[1]]
        self.operators[at] = replace(operator, name=self.rng.choice(sorted(fitting)), options={})

    def _any(self):
        return self.rng.randrange(len(self.tensors))

    def _given(self):
        computed = {number for operator in self.operators for number in operator.outputs}
        return self.rng.choice([at for at in range(len(self.tensors)) if at not in computed] or [0])

    def _reshape(self, at, shape):
        tensor = self.tensors[at]
        quantization = tensor.quantization
        if quantization and quantization.per_channel:
            count = shape[quantization.axis] if quantization.axis < len(shape) and not quantization.block_size else 1
            count = count if 0 < count < _MOST_CONSTANT_ELEMENTS else 1
            pairs = (np.resize(values, count) for values in (quantization.scales, quantization.zero_points))
            quantization = Quantization(*pairs, quantization.axis)
        self._set(at, replace(tensor, shape=shape, shape_signature=None, quantization=quantization), tensor.value)

    def _set(self, at, tensor, value):
        """A constant that cannot hold `value`, repeated as needed, becomes an input."""
        self.tensors[at] = tensor
        if value is None:
            return
        if math.prod(filter(None, tensor.shape)) <= _MOST_CONSTANT_ELEMENTS and not tensor.dtype.numpy.hasobject:
            with contextlib.suppress(ModelError, ValueError):
                elements = np.resize(value.real if value.size else 0, tensor.shape).astype(tensor.dtype.numpy)
                self.tensors[at] = tensor.with_value(elements)
                return
        self.tensors[at], self.inputs = replace(tensor, data=None, sparsity=None), (*self.inputs, at)

    def _custom_options(self, contents):
        rng = self.rng
        with contextlib.suppress(Exception):  # whatever FlexBuffers raises for bytes that are no map
            options = flexbuffers.Loads(contents)
            if rng.random() < 0.7:
                old = options[key := rng.choice(list(options))]
                like = real(rng, old) if isinstance(old, float) else integer(rng, old)
                options[key] = rng.choice([like] * 8 + [real(rng), 1 << 40, "text", [1], None, True])
                return bytes(flexbuffers.Dumps(options))
        return changed_bytes(rng, contents)


_WEIGHTS = {"size_everywhere": 5, "shape": 4, "type": 3, "quantization": 4, "elements": 4, "constness": 2}
_WEIGHTS |= {"variable": 0.5, "option": 6, "wiring": 2, "ends": 0.7, "name": 1}


def changed_graph(rng, model, dialect):
    subgraphs = list(model.subgraphs)
    at = rng.choice([at for at, subgraph in enumerate(subgraphs) if subgraph.operators and subgraph.tensors])
    changes = GraphChanges(rng, subgraphs[at], dialect)
    for name in rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=rng.choice((1, 1, 2, 2, 3))):
        getattr(changes, name)()
    parts = {part: tuple(getattr(changes, part)) for part in ("tensors", "operators", "inputs", "outputs")}
    subgraphs[at] = replace(subgraphs[at], **parts)
    return replace(model, subgraphs=tuple(subgraphs))
