"""What a bundle says of its language model, in LlmMetadata and ExecutorMetadata, or in MediaPipe's LlmParameters."""

import zlib
from collections.abc import Mapping
from dataclasses import field, replace
from typing import TypeAlias

from nnkiln.formats.bundles import DECODER, Bundle, Kind, Part
from nnkiln.formats.protobuf import Message
from nnkiln.graph import ModelError, memory
from nnkiln.graph.frozen import frozen
from nnkiln.graph.limits import MAX_SETTINGS_BYTES, MAX_TOKENIZER_BYTES

Token: TypeAlias = str | tuple[int, ...]  # as text or as ids; empty if there is none

_ROLES = {1: "user", 2: "assistant", 3: "system"}
_TOP_K, _GREEDY = 1, 3
_LINEAR_ATTENTION = 5
_BYTES_TO_UNICODE = 1


@frozen
class LanguageSettings:
    start: Token = ()
    stops: tuple[Token, ...] = ()
    pad: Token = ()
    suppressed: tuple[int, ...] = ()
    template: str = ""  # in Jinja
    affixes: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # of each role's turns, in older bundles
    opening: str = ""  # what comes before the first of those turns
    maps_bytes: bool = False  # the tokenizer takes GPT-2's character for each byte
    # A bundle that says nothing about sampling is greedy.
    temperature: float = 0.0
    top_k: int = 0  # no limit
    top_p: float = 1.0
    seed: int | None = None
    max_tokens: int = 0
    cache_fill: int = 0
    cache_names: Mapping[str, str] = field(default_factory=dict)  # from each of a cache's names to one of them
    is_recurrent: bool = False
    window: int = 0


def require_language_model(bundle: Bundle) -> None:
    if DECODER not in bundle.models:
        raise ModelError(f"it holds no language model, only {', '.join(list(bundle.parts)[:20]) or 'a header'}")


def language_settings(bundle: Bundle) -> LanguageSettings:
    def message(kind: Kind) -> Message:
        part = bundle.first(kind)
        return Message(_within(bundle, part, MAX_SETTINGS_BYTES) if part else b"")

    if bundle.first(Kind.TASK_SETTINGS):
        return _of_mediapipe(message(Kind.TASK_SETTINGS))
    metadata, executor = message(Kind.SETTINGS), message(Kind.EXECUTOR).message(1)
    caches = executor.messages(2)
    settings = LanguageSettings(
        start=_token(metadata.message(1)),
        stops=tuple(map(_token, metadata.messages(2))),
        pad=_token(metadata.message(13)),
        suppressed=tuple(metadata.message(9).integers(1)),
        template=metadata.text(7),
        affixes=_affixes(metadata.message(3), 1),
        max_tokens=max(metadata.integer(5), 0),
        cache_fill=metadata.integer(10),
        cache_names={cache.text(number): cache.text(3) for cache in caches for number in (1, 2, 3, 4)},
        is_recurrent=any(cache.integer(6) == _LINEAR_ATTENTION for cache in caches),
        window=max(executor.message(3).integer(3), 0),
    )
    sampler = metadata.message(4)
    if sampler.integer(1) in (0, _GREEDY):
        return settings
    temperature, top_p = (sampler.real(number) for number in (4, 3))
    return replace(
        settings,
        temperature=temperature if 0 < temperature < float("inf") else 1.0,  # the format cannot tell 0 from nothing
        top_k=max(sampler.integer(2), 0),
        top_p=top_p if 0 < top_p < 1 and sampler.integer(1) != _TOP_K else 1.0,
        seed=sampler.integer(5) if 5 in sampler else None,
    )


def _of_mediapipe(parameters: Message) -> LanguageSettings:
    single = parameters.message(8)  # the oldest form, whose suffix also opens the model's turn
    affixes = {"user": (single.text(2), single.text(3))} if 2 in single or 3 in single else {}
    return LanguageSettings(
        start=parameters.text(6) or tuple(parameters.integers(4)[-1:]),
        stops=tuple(parameters.texts(5)),
        affixes=_affixes(parameters.message(17), 2) or affixes,
        opening=single.text(1),
        maps_bytes=_BYTES_TO_UNICODE in parameters.integers(7),
    )


def _token(message: Message) -> Token:
    return message.text(2) or tuple(message.message(1).integers(1))


def _affixes(templates: Message, prefix: int) -> dict[str, tuple[str, str]]:
    present = ((role, templates.message(number)) for number, role in _ROLES.items() if number in templates)
    return {role: (each.text(prefix), each.text(prefix + 1)) for role, each in present}


def tokenizer_part(bundle: Bundle) -> Part:
    if (part := bundle.first(Kind.SENTENCEPIECE, Kind.HUGGING_FACE)) is None:
        raise ModelError("the bundle has no tokenizer")
    return part


def tokenizer_in(bundle: Bundle, part: Part) -> bytes:
    """A SentencePiece model, or the JSON of a Hugging Face tokenizer."""
    data = _within(bundle, part, MAX_TOKENIZER_BYTES)
    if part.kind is Kind.SENTENCEPIECE:
        return data
    if not 0 < (size := int.from_bytes(data[:8], "little")) <= MAX_TOKENIZER_BYTES:
        raise ModelError(f"its tokenizer unpacks to {size:,} bytes, and the limit is {MAX_TOKENIZER_BYTES:,}")
    memory.require(size, "the tokenizer")
    try:
        text = (stream := zlib.decompressobj()).decompress(data[8:], size + 1)
    except zlib.error as error:
        raise ModelError(f"its tokenizer is damaged ({error})") from None
    if len(text) != size or not stream.eof:
        raise ModelError(f"its tokenizer is damaged: it does not unpack to the stated {size:,} bytes")
    return text


def _within(bundle: Bundle, part: Part, limit: int) -> bytes:
    if part.size > limit and not part.problem:
        raise ModelError(f"its part {part.name!r} has {part.size:,} bytes, which is past the limit of {limit:,}")
    return bundle.read(part.name).tobytes()
