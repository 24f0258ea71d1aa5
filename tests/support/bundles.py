"""Writes .litertlm and .task bundles, as litert-lm-builder and MediaPipe's bundler do."""

import io
import struct
import zipfile
import zlib

import nnkiln
from nnkiln.formats import bundles, serialize
from nnkiln.formats.flatbuffer import writer

MODEL, SENTENCEPIECE, SETTINGS, HUGGING_FACE, WEIGHTS, EXECUTOR = 3, 4, 5, 6, 7, 9


def _varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def message(fields):
    """A protocol buffer from {number: value}. A list is a repeated field, and a tuple a packed one."""
    contents = b""
    for number, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, float):
                contents += _varint(number << 3 | 5) + struct.pack("<f", value)
            elif isinstance(value, int):
                contents += _varint(number << 3) + _varint(value)
            else:
                inner = {dict: message, str: str.encode, tuple: lambda ids: b"".join(map(_varint, ids))}[type(value)]
                contents += _varint(number << 3 | 2) + _varint(len(inner(value))) + inner(value)
    return contents


def packed_tokenizer(text):
    return struct.pack("<Q", len(text.encode())) + zlib.compress(text.encode())


def _bytes_of(contents):
    return serialize(contents) if isinstance(contents, nnkiln.Model) else contents


def litertlm(*sections, version=1, alignment=1024):
    """Each section is its type, its contents and, for a model or its weights, a name."""
    tables, body = [], b""
    for type, contents, *names in sections:
        body += bytes(-len(body) % alignment)
        items = [{"key": "model_type", "value": ("StringValue", {"value": f"tf_lite_{name}"})} for name in names]
        begin, body = alignment + len(body), body + _bytes_of(contents)
        tables.append({"items": items, "begin": begin, "end": alignment + len(body), "type": type})
    header = writer.write({"sections": {"objects": tables}}, bundles.SCHEMA)
    head = bundles.PREAMBLE.pack(bundles.MAGIC, version, 7, 0, bundles.PREAMBLE.size + len(header)) + header
    assert len(head) <= alignment
    return head.ljust(alignment, b"\0") + body


def task(members, compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    stream.write(bytes(4))
    with zipfile.ZipFile(stream, "w") as archive:
        for name, contents in members.items():
            archive.writestr(zipfile.ZipInfo(name), _bytes_of(contents), compression)
    return stream.getvalue()
