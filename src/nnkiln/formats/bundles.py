"""Files that hold models beside a tokenizer and settings: LiteRT-LM's .litertlm, and MediaPipe's .task, which is a zip.

A part is a view of the file, unless it was compressed. One that is damaged fails only when it is asked for.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from nnkiln.formats.flatbuffer import reader as flatbuffer
from nnkiln.formats.flatbuffer.schema import Schema
from nnkiln.formats.reader import Opened
from nnkiln.graph import Array, ModelError, UnsupportedError
from nnkiln.graph.frozen import frozen
from nnkiln.graph.limits import MAX_BUNDLE_PARTS

if TYPE_CHECKING:
    from nnkiln.formats.archives import Archive

MAGIC = b"LITERTLM"
PREAMBLE = struct.Struct("<8s3I4xQ")  # the magic, three numbers of a version, and where the header ends
SCHEMA = Schema(
    b"",
    "Header",
    """
union Value: NONE StringValue=9
table StringValue: value:string
table Item: key:string value:Value
table Section: items:[Item] begin:uint64 end:uint64 type:uint8
table Sections: objects:[Section]
table Header: _ sections:Sections
""",
)
DECODER, EMBEDDER, PER_LAYER_EMBEDDER = "prefill_decode", "embedder", "per_layer_embedder"
_MODEL_PREFIX, _WEIGHTS_SUFFIX = "tf_lite_", "_weights"


class Kind(Enum):
    MODEL = "model"
    WEIGHTS = "weights"
    SENTENCEPIECE = "SentencePiece tokenizer"
    HUGGING_FACE = "Hugging Face tokenizer"
    SETTINGS = "language settings"
    TASK_SETTINGS = "MediaPipe settings"
    EXECUTOR = "cache and mask settings"
    OTHER = "data"


_SECTIONS = {
    1: (Kind.OTHER, "data"),
    3: (Kind.MODEL, DECODER),
    4: (Kind.SENTENCEPIECE, "tokenizer"),
    5: (Kind.SETTINGS, "metadata"),
    6: (Kind.HUGGING_FACE, "tokenizer"),
    7: (Kind.WEIGHTS, DECODER),
    8: (Kind.OTHER, "embedding_metadata"),
    9: (Kind.EXECUTOR, "executor_metadata"),
    10: (Kind.OTHER, "speech_synthesis_metadata"),
    11: (Kind.OTHER, "speech_recognition_metadata"),
}
_MEMBERS = {"TOKENIZER_MODEL": (Kind.SENTENCEPIECE, "tokenizer"), "METADATA": (Kind.TASK_SETTINGS, "metadata")}


@frozen(eq=False)
class Part:
    name: str
    kind: Kind
    size: int
    fetch: Callable[[], Array]
    problem: str = ""  # why it cannot be read


class Bundle:
    def __init__(self, parts: Iterable[Part]) -> None:
        self.parts: dict[str, Part] = {}
        for part in parts:
            if len(self.parts) == MAX_BUNDLE_PARTS:
                raise ModelError(f"it has more parts than the limit of {MAX_BUNDLE_PARTS:,}")
            name, twin = part.name, 1
            while name in self.parts:
                name = f"{part.name}_{(twin := twin + 1)}"
            self.parts[name] = replace(part, name=name)

    def first(self, *kinds: Kind) -> Part | None:
        return next((part for part in self.parts.values() if part.kind in kinds), None)

    @property
    def models(self) -> list[str]:
        return [name for name, part in self.parts.items() if part.kind is Kind.MODEL]

    @property
    def main(self) -> str | None:
        """The model that the bundle's own path stands for."""
        return DECODER if DECODER in self.models else self.models[0] if len(self.models) == 1 else None

    def read(self, name: str) -> Array:
        if problem := self.parts[name].problem:
            raise ModelError(f"its part {name!r} {problem}")
        return self.parts[name].fetch()

    def open(self, name: str | None) -> Opened:
        """The bytes of a model, and a way to its external weights."""
        if name is None and (name := self.main) is None:
            self._refuse(f"it is a bundle of {len(self.models)} models")
        if name not in self.parts:
            self._refuse(f"the bundle has no part {name!r}")
        if self.parts[name].kind is not Kind.MODEL:
            self._refuse(f"its part {name!r} is no model")
        return self.read(name), partial(self._weights, name + _WEIGHTS_SUFFIX)

    def unused(self, part: Part) -> str:
        """Why `part` serves nothing here, if it does not."""
        name = part.name.removesuffix(_WEIGHTS_SUFFIX) if part.kind is Kind.WEIGHTS else part.name
        if part.problem:
            return f"it {part.problem}"
        if part.kind is Kind.OTHER:
            return "nnkiln has no use for it"
        if part.kind in (Kind.MODEL, Kind.WEIGHTS) and DECODER in self.parts:
            return "" if name in (DECODER, EMBEDDER, PER_LAYER_EMBEDDER) else "chat does not use it"
        return ""

    def _weights(self, name: str, _file_name: str) -> Array:
        """Whatever file the model names, the bundle has one section for it."""
        if name not in self.parts:
            raise ModelError(f"its weights are kept apart, but the bundle has no part {name!r}")
        return self.read(name)

    def _refuse(self, problem: str) -> NoReturn:
        if not self.models:
            raise ModelError(f"the bundle holds no model, only {', '.join(self.parts) or 'a header'}")
        choices = ", ".join(self.models[:20])
        raise ModelError(f"{problem}; put a slash and one of these after the bundle's path: {choices}")


def in_litertlm(data: Array) -> Bundle:
    preamble = data[: PREAMBLE.size].tobytes().ljust(PREAMBLE.size, b"\xff")
    _, major, minor, _, end = PREAMBLE.unpack(preamble)
    if not PREAMBLE.size <= end <= data.size:
        raise ModelError(f"the bundle is truncated or damaged: its header reaches past its {data.size:,} bytes")
    if major > 1:
        raise UnsupportedError(f"the bundle has version {major}.{minor}, and nnkiln reads version 1")
    header = flatbuffer.read(data[PREAMBLE.size : end], SCHEMA, ["Item"])  # older ones hold numbers as structs
    return Bundle(_section(data, table) for table in (header["sections"] or {}).get("objects", ()))


def _section(data: Array, table: flatbuffer.Table) -> Part:
    texts = {item["key"]: item["value"][1].get("value", "") for item in table["items"] if item.get("value")}
    kind, name = _SECTIONS.get(table["type"], (Kind.OTHER, f"section_of_type_{table['type']}"))
    if kind in (Kind.MODEL, Kind.WEIGHTS):
        name = texts.get("model_type", "").lower().removeprefix(_MODEL_PREFIX) or name
        name += _WEIGHTS_SUFFIX * (kind is Kind.WEIGHTS)
    begin, end, problem = table["begin"], table["end"], ""
    if not begin <= end <= data.size:
        problem = f"is truncated or damaged: it lies at bytes {begin:,} to {end:,} of {data.size:,}"
    elif kind is Kind.MODEL and data[begin:end][4:8].tobytes() != b"TFL3":
        problem = "is no TFLite model"
    return Part(name, kind, max(end - begin, 0), lambda: data[begin:end], problem)


def in_task(archive: "Archive") -> Bundle | None:
    """None unless the archive holds a model."""
    bundle = Bundle(_members(archive, ""))
    return bundle if bundle.models else None


def _members(archive: "Archive", folder: str) -> Iterator[Part]:
    from nnkiln.formats.archives import Archive

    for member in archive.names:
        kind, name = _MEMBERS.get(member, (Kind.OTHER, member))
        if member.startswith("__MACOSX/"):
            continue
        if member.endswith(".task") and not folder:  # the gesture recogniser holds two
            yield from _members(Archive(archive.view(member)), f"{member}/")
            continue
        if member.startswith(_MODEL_PREFIX.upper()):
            kind, name = Kind.MODEL, member.lower().removeprefix(_MODEL_PREFIX)
        elif member.lower().endswith((".tflite", ".circle")):
            kind = Kind.MODEL
        yield Part(folder + name, kind, archive.size(member), partial(archive.view, member))
