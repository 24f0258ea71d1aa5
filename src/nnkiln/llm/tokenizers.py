"""Text to token ids and back, by Hugging Face's library or by SentencePiece.

A control token, such as `<|im_end|>`, must never come from a message. So a message is *marked* before a template sees
it: each character that could begin or end such a token becomes a lone surrogate, which no real text holds. The whole
prompt is tokenised as it would be without marks. Then a control token that the marked text does not spell is broken up.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TypeVar

from nnkiln.formats.bundles import Bundle, Kind
from nnkiln.formats.language import LanguageSettings, Token, tokenizer_in
from nnkiln.graph import InputError, ModelError
from nnkiln.llm.extra import imported

_T = TypeVar("_T")
_TAG = re.compile(r"(<(?=[^<>\s]*\w)[^<>\s]{1,99}>|\[(?=[^\[\]\s]*\w)[^\[\]\s]{1,99}\])")
_UNKNOWN = ("<unk>", "[unk]")  # it stands for a character
_MARKS = range(0xDC00, 0xE000)  # two of these never pair up


def checked_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{what} must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{what} is not valid Unicode, at character {error.start + 1}; give it as UTF-8") from None
    return text


def tokenizer_of(bundle: Bundle, settings: LanguageSettings) -> "Tokenizer":
    kind, data = tokenizer_in(bundle)
    return _HuggingFace(data) if kind is Kind.HUGGING_FACE else _SentencePiece(data, settings.maps_bytes)


class Tokenizer(ABC):
    size: int

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """As the library does it, with no start token."""

    @abstractmethod
    def encode_marked(self, marked: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def piece(self, token: int) -> str: ...

    @abstractmethod
    def id_of(self, piece: str) -> int | None: ...

    @abstractmethod
    def is_control(self, token: int) -> bool: ...

    def starts_any_text(self) -> bool:
        """Whether the model has learnt to see its start token before any text, and not only before a chat."""
        return True

    def ids_of(self, token: Token) -> list[int]:
        if not isinstance(token, str):
            return [each for each in token if 0 <= each < self.size]
        single = self.id_of(token)
        return self.encode_marked(token) if single is None else [single]

    def marked(self, text: str) -> str:
        return text.translate(self._marks)

    def unmarked(self, text: str) -> str:
        return text.translate({mark: code for code, mark in self._marks.items()})

    @cached_property
    def _marks(self) -> dict[int, int]:
        edges = dict.fromkeys(
            edge for piece in ("<>", "[]", *self._listed_controls()) for edge in piece[:1] + piece[-1:]
        )
        if len(edges) > len(_MARKS):
            raise ModelError(f"its control tokens begin and end with over {len(_MARKS):,} different characters")
        return dict(zip(map(ord, edges), _MARKS, strict=False))

    def _listed_controls(self) -> Iterable[str]:
        return ()

    def _broken_up(self, token: int) -> list[int]:
        """Plain tokens that spell a control token."""
        ids: list[int | None] = []
        for word in re.findall(r"[A-Za-z]+|.", self.piece(token), re.DOTALL):
            for part in [word] if self.id_of(word) is not None else word:
                # `encode` comes last, as it may put a space in front.
                spellings = [part] * part.isascii(), [f"<0x{byte:02X}>" for byte in part.encode()]
                found = ([self.id_of(piece) for piece in pieces] for pieces in spellings if pieces)
                ids += next((each for each in found if None not in each), []) or self.encode(part)
        return [each for each in ids if each is not None and not self.is_control(each)]


def _trusting_nothing(work: Callable[[], _T]) -> _T:
    try:
        return work()
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        raise ModelError(f"the bundle's tokenizer is damaged: {error!s:.200}") from None


class _HuggingFace(Tokenizer):
    def __init__(self, data: bytes) -> None:
        kind = imported("tokenizers").Tokenizer
        self._inner = inner = _trusting_nothing(lambda: kind.from_buffer(data))
        inner.no_truncation()
        inner.no_padding()
        added = inner.get_added_tokens_decoder()
        self.size = max(inner.get_vocab_size(False), max(added, default=0) + 1)
        self._controls: dict[int, str] = {
            number: token.content.strip()
            for number, token in added.items()
            if (token.special or _TAG.fullmatch(token.content)) and token.content.strip().lower() not in ("", *_UNKNOWN)
        }

    def encode(self, text: str) -> list[int]:
        return list(_trusting_nothing(lambda: self._inner.encode(text, add_special_tokens=False)).ids)

    def encode_marked(self, marked: str) -> list[int]:
        found = _trusting_nothing(lambda: self._inner.encode(self.unmarked(marked), add_special_tokens=False))
        ids: list[int] = []
        for token, (begin, end) in zip(found.ids, found.offsets, strict=True):
            is_forged = token in self._controls and self._controls[token] not in marked[begin:end]
            ids += self._broken_up(token) if is_forged else [token]
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(_trusting_nothing(lambda: self._inner.decode(ids, skip_special_tokens=False)))

    def piece(self, token: int) -> str:
        return self._inner.id_to_token(token) or ""

    def id_of(self, piece: str) -> int | None:
        token: int | None = self._inner.token_to_id(piece)
        return token

    def is_control(self, token: int) -> bool:
        return token in self._controls

    def starts_any_text(self) -> bool:
        return bool(_trusting_nothing(lambda: self._inner.encode("")).ids)

    def _listed_controls(self) -> Iterable[str]:
        return self._controls.values()


class _SentencePiece(Tokenizer):
    def __init__(self, data: bytes, maps_bytes: bool) -> None:
        self._inner = inner = imported("sentencepiece").SentencePieceProcessor()
        _trusting_nothing(lambda: inner.load_from_serialized_proto(data))
        self.size = inner.get_piece_size()
        # GPT-2 gives each byte that is not a visible character of Latin-1 the next one from U+0100.
        invisible = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173] * maps_bytes
        self._shown = {byte: 256 + at for at, byte in enumerate(invisible)}
        self._bytes = {code: byte for byte, code in self._shown.items()}

    def encode(self, text: str) -> list[int]:
        shown = text.encode(errors="replace").decode("latin-1").translate(self._shown) if self._shown else text
        return list(_trusting_nothing(lambda: self._inner.encode(shown)))

    def encode_marked(self, marked: str) -> list[int]:
        """The library never finds some control tokens in a text, such as `<s>`, and always finds others."""
        ids, plain = [], ""
        for part in (*_TAG.split(marked), None):
            token = None if part is None or not _TAG.fullmatch(part) else self.id_of(part)
            if part is not None and (token is None or not self.is_control(token)):
                plain += part
                continue
            for each in self.encode(self.unmarked(plain)):
                ids += self._broken_up(each) if self.is_control(each) else [each]
            ids, plain = ids + ([] if token is None else [token]), ""
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text = str(_trusting_nothing(lambda: self._inner.decode(list(ids))))
        return (
            text.translate(self._bytes).encode("latin-1", "replace").decode(errors="replace") if self._bytes else text
        )

    def piece(self, token: int) -> str:
        return str(_trusting_nothing(lambda: self._inner.id_to_piece(token)))

    def id_of(self, piece: str) -> int | None:
        token: int = _trusting_nothing(lambda: self._inner.piece_to_id(piece))
        return None if self._inner.is_unknown(token) else token

    def is_control(self, token: int) -> bool:
        inner = self._inner
        is_text = inner.is_byte(token) or inner.is_unknown(token)
        return bool(inner.is_control(token) or (not is_text and _TAG.fullmatch(self.piece(token))))
