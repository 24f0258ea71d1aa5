"""Text to token ids and back, by Hugging Face's library or by SentencePiece.

A control token, such as `<|im_end|>`, must never come from a message. So a message is *marked* before a template sees
it: each character that could begin or end such a token becomes a lone surrogate, which no real text holds. The
control tokens of a prompt are then just those that the marked text spells. Any other that arises is broken up.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from nnkiln.formats.bundles import Bundle, Kind
from nnkiln.formats.language import LanguageSettings, Token, tokenizer_in, tokenizer_part
from nnkiln.graph import BackendError, InputError, ModelError
from nnkiln.graph.deadlines import begun
from nnkiln.llm.extra import imported

_T = TypeVar("_T")
_TAG = re.compile(r"<(?=[^<>\s]*\w)[^<>\s]{1,99}>|\[(?=[^\[\]\s]*\w)[^<>\[\]\s]{1,99}\]")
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


def coming_tokenizer(bundle: Bundle, settings: LanguageSettings) -> Callable[[], "Tokenizer"]:
    """It loads while the caller loads the model: from version 1, Hugging Face's library lets other threads run."""
    part = tokenizer_part(bundle)
    library = imported("tokenizers" if part.kind is Kind.HUGGING_FACE else "sentencepiece")

    def load() -> Tokenizer:
        if part.kind is Kind.HUGGING_FACE:
            return _HuggingFace(library, tokenizer_in(bundle, part))
        return _SentencePiece(library, tokenizer_in(bundle, part), settings.maps_bytes)

    return begun(load)


class Tokenizer(ABC):
    size: int

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """As the library does it, with no start token."""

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

    def encode_marked(self, marked: str) -> list[int]:
        """SentencePiece finds some control tokens in no text, such as `<s>`, and both libraries find others in any."""
        controls, plain, start = [], [], 0
        for found in self._candidates.finditer(marked):
            if (token := self.id_of(found[0])) is not None and self.is_control(token):
                controls.append(token)
                plain.append(marked[start : found.start()])
                start = found.end()
        runs = [self.encode(self.unmarked(text)) for text in (*plain, marked[start:])]
        if not any(self.is_control(token) for run in runs for token in run):
            whole = self.encode(self.unmarked(marked))  # it may put other spaces beside a control token than runs do
            if list(filter(self.is_control, whole)) == controls and (runs[0] or whole[:1] == controls[:1]):
                return whole
        ids = []
        for at, run in enumerate(runs):
            ids += [each for token in run for each in self._as_plain(token)] + controls[at : at + 1]
        return ids

    def ids_of(self, token: Token) -> list[int]:
        if not isinstance(token, str):
            return [each for each in token if 0 <= each < self.size]
        single = self.id_of(token)
        return self.encode_marked(token) if single is None else [single]

    def marked(self, text: str) -> str:
        return text.translate(self._marks)

    def unmarked(self, text: str) -> str:
        plain = text.translate({mark: code for code, mark in self._marks.items()})
        return plain.encode(errors="replace").decode()  # a template may write any other surrogate

    @cached_property
    def _marks(self) -> dict[int, int]:
        edges = dict.fromkeys(
            edge for piece in ("<>", "[]", *self._listed_controls()) for edge in piece[:1] + piece[-1:]
        )
        if len(edges) > len(_MARKS):
            raise ModelError(f"its control tokens begin and end with over {len(_MARKS):,} different characters")
        return dict(zip(map(ord, edges), _MARKS, strict=False))

    @cached_property
    def _candidates(self) -> re.Pattern[str]:
        others = sorted(
            (piece for piece in self._listed_controls() if not _TAG.fullmatch(piece)), key=len, reverse=True
        )
        return re.compile("|".join([*map(re.escape, others), _TAG.pattern]))

    def _listed_controls(self) -> Iterable[str]:
        return ()

    def _as_plain(self, token: int) -> list[int]:
        """A control token, spelled in plain ones."""
        if not self.is_control(token):
            return [token]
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
    except (AttributeError, TypeError) as error:
        raise BackendError(f"nnkiln cannot use this version of the tokenizer's library: {error!s:.200}") from error
    except BaseException as error:  # a panic in Rust is no Exception
        raise ModelError(f"the bundle's tokenizer is damaged: {error!s:.200}") from None


def _opened(kind: Any, data: bytes) -> tuple[Any, dict[int, Any]]:
    """One that neither cuts nor pads, and its added tokens."""
    tokenizer = kind.from_str(data.decode())
    if hasattr(tokenizer, "compile"):  # from version 1, which Python 3.10 does not get
        tokenizer.truncation = tokenizer.padding = None
        return (compiled := tokenizer.compile()), compiled.added_tokens
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer, tokenizer.get_added_tokens_decoder()


class _HuggingFace(Tokenizer):
    def __init__(self, library: Any, data: bytes) -> None:
        self._inner, added = _trusting_nothing(lambda: _opened(library.Tokenizer, data))
        inner = self._inner
        self.size = max(inner.get_vocab_size(False), max(added, default=0) + 1)
        self._controls: dict[int, str] = {
            number: token.content
            for number, token in added.items()
            if (token.special or _TAG.fullmatch(token.content)) and token.content.strip().lower() not in ("", *_UNKNOWN)
        }

    def encode(self, text: str) -> list[int]:
        return list(_trusting_nothing(lambda: self._inner.encode(text, add_special_tokens=False)).ids)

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
    def __init__(self, library: Any, data: bytes, maps_bytes: bool) -> None:
        self._inner = inner = library.SentencePieceProcessor()
        _trusting_nothing(lambda: inner.load_from_serialized_proto(data))
        self.size = inner.get_piece_size()
        # GPT-2 gives each byte that is not a visible character of Latin-1 the next one from U+0100.
        invisible = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173] * maps_bytes
        self._shown = {byte: 256 + at for at, byte in enumerate(invisible)}
        self._bytes = {code: byte for byte, code in self._shown.items()}

    def encode(self, text: str) -> list[int]:
        shown = text.encode().decode("latin-1").translate(self._shown) if self._shown else text
        return list(_trusting_nothing(lambda: self._inner.encode(shown)))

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
