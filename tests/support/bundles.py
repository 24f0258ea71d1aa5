"""Writes .litertlm and .task bundles, as litert-lm-builder and MediaPipe's bundler do."""

import io
import json
import struct
import zipfile
import zlib
from functools import cache

import nnkiln
from nnkiln.formats import bundles, serialize
from nnkiln.formats.flatbuffer import writer

MODEL, SENTENCEPIECE, SETTINGS, HUGGING_FACE, WEIGHTS, EXECUTOR = 3, 4, 5, 6, 7, 9
START, END, THINK = "<s>", "<end>", "<think>"
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }}\\n{{ message.content }}<end>\\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\\n{% endif %}"
).replace("\\n", "{{ '\\n' }}")
AFFIXES = {
    number: {1: f"<turn>{role}\n", 2: "<end>\n"} for number, role in enumerate(("user", "assistant", "system"), 1)
}
_TEXT = "the user and the assistant talk in the system, and then there is an end of the turn; think of hello"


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


@cache
def hugging_face():
    """Byte-level BPE, as Llama 3, Qwen and SmolLM have. THINK is added but not special, as in Qwen."""
    invisible = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    letters = [chr(256 + invisible.index(byte) if byte in invisible else byte) for byte in range(256)]
    words = sorted({"the", *(f"\u0120{word.strip(',;')}" for word in _TEXT.split())})
    merges = sorted(
        {(word[:at], word[at]) for word in words for at in range(1, len(word))}, key=lambda m: (len(m[0]), m)
    )
    specials = ["<pad>", START, END, "<turn>"]
    vocabulary = {piece: at for at, piece in enumerate([*specials, *letters, *map("".join, merges)])}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": vocabulary.get(t, len(vocabulary)), "content": t, "special": t != THINK} for t in [*specials, THINK]
    ]
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": vocabulary, "merges": list(map(" ".join, merges))}
    parts = {"added_tokens": [token | flags for token in added], "pre_tokenizer": bytewise, "decoder": bytewise}
    return json.dumps({"version": "1.0", "model": model, **parts})


@cache
def sentencepiece(**options):
    """With bytes for other characters. START is a control piece, and the other tags are user-defined, as in Gemma."""
    import sentencepiece

    model = io.BytesIO()
    options |= {"model_type": "bpe", "vocab_size": 320, "byte_fallback": True, "remove_extra_whitespaces": False}
    options = {"normalization_rule_name": "identity", "user_defined_symbols": [END, "<turn>", THINK]} | options
    train = sentencepiece.SentencePieceTrainer.train
    train(sentence_iterator=iter([_TEXT]), model_writer=model, minloglevel=2, num_threads=1, **options)
    return model.getvalue()


def language_bundle(shape, tokenizer=None, settings=None):
    """A `support.decoders.Decoder` with a tokenizer's JSON or bytes. `settings` replace fields of LlmMetadata."""
    tokenizer = tokenizer or hugging_face()
    usual = {1: {2: START}, 2: [{2: f"{before}{END}\n"} for before in ("", ".")], 7: TEMPLATE}
    sections = [
        (SETTINGS, message(usual | (settings or {}))),
        (EXECUTOR, message({1: {3: {3: shape.window}}})),
        (SENTENCEPIECE, tokenizer) if isinstance(tokenizer, bytes) else (HUGGING_FACE, packed_tokenizer(tokenizer)),
        (MODEL, _serialized(shape), "prefill_decode"),
    ]
    sections += [(MODEL, shape.embedder_model(lengths=(8, 1)), "embedder")] if shape.embedder else []
    sections += [(MODEL, shape.embedder_model("per_layer"), "per_layer_embedder")] if shape.per_layer else []
    return litertlm(*sections)


@cache
def _serialized(shape):
    return serialize(shape.model())
