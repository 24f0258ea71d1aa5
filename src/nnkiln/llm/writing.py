"""The loop that writes one answer: score, pick, show."""

from collections.abc import Generator, Iterable, Sequence
from numbers import Integral

import numpy as np

from nnkiln.graph import InputError, ModelError
from nnkiln.llm.decoder import Context, ContextFull, Decoder
from nnkiln.llm.sampling import Sampler
from nnkiln.llm.streaming import TextStream, stops_of
from nnkiln.llm.tokenizers import Tokenizer, checked_text


class Answer:
    """How an answer is to be written, and what there is of it."""

    def __init__(self, sampler: Sampler, max_tokens: int | None, stop: str | Iterable[str]) -> None:
        if max_tokens is not None and not (isinstance(max_tokens, Integral) and max_tokens >= 0):
            raise InputError(f"`max_tokens` must be an integer of 0 or more, or None, not {max_tokens!r}")
        stops = stop if isinstance(stop, Iterable) and not isinstance(stop, str | bytes) else [stop]
        self.stops = [text for each in stops if (text := checked_text(each, "a stop sequence"))]
        self.sampler, self.max_tokens = sampler, max_tokens
        self.ids: list[int] = []
        self.text = ""  # as far as it has been handed out


class Writer:
    def __init__(self, decoder: Decoder, tokenizer: Tokenizer) -> None:
        self.decoder, self.tokenizer, language = decoder, tokenizer, decoder.language
        self.start = tokenizer.ids_of(language.start)
        self.stops = stops_of(tokenizer, language.stops)
        self._vocabulary = min(decoder.vocabulary, tokenizer.size)  # a model's is often rounded up
        if not self._vocabulary:
            raise ModelError("its tokenizer has no tokens")
        self._suppressed = [token for token in language.suppressed if 0 <= token < self._vocabulary]
        decoder.pad = next((token for token in tokenizer.ids_of(language.pad) if token < self._vocabulary), 0)

    def started(self, ids: list[int]) -> list[int]:
        """With the start token, which a template may have written already."""
        return ids if ids[: len(self.start)] == self.start else self.start + ids

    def write(
        self, answer: Answer, context: Context, prompt: list[int], before: Sequence[int] = ()
    ) -> Generator[str, None, None]:
        """The pieces of the text after `prompt`, which reads on from the tokens `before`."""
        stream, ids = TextStream(self.tokenizer, [*self.stops.texts, *answer.stops], before), list(prompt)
        is_full = False
        while len(answer.ids) != answer.max_tokens and not stream.is_stopped:
            if is_full := len(ids) > self.decoder.length:
                break
            logits = self.decoder.logits(context, ids)[: self._vocabulary]
            if self._suppressed:
                logits[self._suppressed] = -np.inf
            if (token := answer.sampler(logits)) in self.stops.ids:
                break
            ids.append(token)
            answer.ids.append(token)
            if piece := stream.add(token):
                answer.text += piece
                yield piece
        if piece := stream.rest():
            answer.text += piece
            yield piece
        if is_full:
            raise ContextFull(
                f"the model's context of {self.decoder.length:,} tokens is full, after {len(prompt):,} of the prompt; "
                "ask for fewer tokens, or start anew"
            )
