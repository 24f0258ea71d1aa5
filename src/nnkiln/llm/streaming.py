"""From tokens, one at a time, to pieces of text: whole characters, and nothing of a stop sequence."""

from collections.abc import Iterable, Sequence

from nnkiln.formats.language import Token
from nnkiln.graph.frozen import frozen
from nnkiln.llm.tokenizers import Tokenizer

_BROKEN = "\ufffd"
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


@frozen
class Stops:
    ids: frozenset[int]
    texts: tuple[str, ...]


def stops_of(tokenizer: Tokenizer, tokens: Iterable[Token]) -> Stops:
    """The exporter lists such as ".<end>\\n". There the control token is the end, and the full stop is the answer's."""
    ids, texts = set(), []
    for token in tokens:
        spelled = tokenizer.ids_of(token)
        if controls := list(filter(tokenizer.is_control, spelled)):
            ids.add(controls[0])
        elif isinstance(token, str):
            texts.append(token)
        elif len(spelled) == 1:
            ids.add(spelled[0])
        else:
            texts.append(tokenizer.decode(spelled))
    return Stops(frozenset(ids), tuple(filter(None, texts)))


class TextStream:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], before: Sequence[int] = ()) -> None:
        """How a token reads depends on those `before` it: a tokenizer drops the space at the start of a text."""
        self._decode, self._stops = tokenizer.decode, stops
        tails = (list(before[-count:]) for count in range(1, _LONGEST_CHARACTER + 1))
        self._window = next((tail for tail in tails if _BROKEN not in self._decode(tail)), [])
        self._given, self._known = len(self._window), len(self._decode(self._window))  # its tokens and characters
        self._held = ""  # it may be the start of a stop sequence
        self.is_stopped = False

    def add(self, token: int) -> str:
        self._window.append(token)
        new = self._decode(self._window)[self._known :]
        if not new or new.endswith(_BROKEN):
            return ""
        del self._window[: self._given]
        self._given, self._known = len(self._window), len(self._decode(self._window))
        return self._released(new)

    def rest(self) -> str:
        """What is held back at the end, but for a character that was cut off."""
        if self.is_stopped:
            return ""
        text = self._released(self._decode(self._window)[self._known :].rstrip(_BROKEN))
        return text + self._held

    def _released(self, new: str) -> str:
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.is_stopped, self._held = True, ""
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        end = next(starts, len(text)) if self._stops else len(text)
        self._held = text[end:]
        return text[:end]
