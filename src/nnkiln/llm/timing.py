"""How fast a language model reads a prompt and writes an answer. It needs no tokenizer: the ids are seeded."""

import random
import time

from nnkiln.llm.decoder import Context, Decoder


class Stopwatch:
    """Each call is one prompt and one greedy answer, which no stop token ends."""

    def __init__(self, decoder: Decoder, prompt_tokens: int, answer_tokens: int) -> None:
        self._decoder, self._context, self._answer_tokens = decoder, Context(), answer_tokens
        decoder.check([0] * (prompt_tokens + answer_tokens), "the prompt with the answer")
        self._prompt = random.Random(0).choices(range(decoder.vocabulary), k=prompt_tokens)

    def __call__(self) -> tuple[float, float]:
        """The seconds to the first token, and those for each further one."""
        self._context.forget()
        ids, moments = list(self._prompt), [time.perf_counter()]
        for _ in range(1 + self._answer_tokens):
            ids.append(int(self._decoder.logits(self._context, ids).argmax()))
            moments.append(time.perf_counter())
        return moments[1] - moments[0], (moments[-1] - moments[1]) / self._answer_tokens
