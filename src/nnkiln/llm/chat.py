"""A conversation, whose cache is kept from one turn to the next."""

from collections.abc import Generator, Iterable, Iterator

from nnkiln.graph import Error
from nnkiln.graph.frozen import frozen
from nnkiln.llm.decoder import Context
from nnkiln.llm.sampling import Sampler
from nnkiln.llm.templates import Affixes, Jinja
from nnkiln.llm.tokenizers import checked_text
from nnkiln.llm.writing import Answer, Writer


@frozen(eq=False)
class _Turn:
    question: str
    prompt: str  # all of the conversation up to the answer, marked
    ids: list[int]  # of that
    answer: Answer


class Chat:
    """A conversation, as `LanguageModel.chat` returns it. One is for one thread at a time."""

    def __init__(self, writer: Writer, template: Affixes | Jinja, system: str | None) -> None:
        self._writer, self._template, self._system = writer, template, system
        self._turns: list[_Turn] = []
        self._context = Context()
        self._sent = 0

    @property
    def messages(self) -> list[dict[str, str]]:
        """A copy of all that was said, each with its "role" and "content"."""
        return self._listed(self._system, [(turn.question, turn.answer.text) for turn in self._turns])

    def send(
        self,
        text: str,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
    ) -> Iterator[str]:
        """The answer to `text`, in pieces as it is written. The options are those of `LanguageModel.generate`.

        An answer that is not read to its end stays in the conversation as far as it was read. After an error, such as
        a full context, the conversation is as it was before.
        """
        writer, tokenizer = self._writer, self._writer.tokenizer
        answer = Answer(Sampler(writer.decoder.language, temperature, top_k, top_p, seed), max_tokens, stop)
        said = [(tokenizer.marked(turn.question), self._marked(turn.answer)) for turn in self._turns]
        messages = self._listed(self._system and tokenizer.marked(self._system), said)
        messages.append({"role": "user", "content": tokenizer.marked(checked_text(text, "a message"))})
        prompt = self._template.prompt(messages)
        ids = self._encoded(prompt)
        writer.decoder.check(ids, "the conversation with this message")
        self._sent += 1
        return self._answering(_Turn(text, prompt, ids, answer), self._sent)

    def _answering(self, turn: _Turn, number: int) -> Generator[str, None, None]:
        """It ends early once a later message has been sent."""
        if number != self._sent:
            return
        self._turns.append(turn)
        try:
            for piece in self._writer.write(turn.answer, self._context, turn.ids):
                yield piece
                if number != self._sent:
                    return
        except Error:
            self._turns.remove(turn)
            raise

    def _encoded(self, prompt: str) -> list[int]:
        """An answer keeps the tokens that the model chose, which are in the cache, where the template leaves it be."""
        tokenizer = self._writer.tokenizer
        if self._turns:
            last = self._turns[-1]
            known = last.prompt + self._marked(last.answer)
            if prompt.startswith(known) and tokenizer.decode(last.answer.ids) == last.answer.text:
                return last.ids + last.answer.ids + tokenizer.encode_marked(prompt[len(known) :])
        return self._writer.started(tokenizer.encode_marked(prompt))

    def _marked(self, answer: Answer) -> str:
        """A model may repeat what looks like a control token, but may also give a real one, such as `<think>`."""
        tokenizer = self._writer.tokenizer
        text = tokenizer.marked(answer.text)
        for piece in map(tokenizer.piece, filter(tokenizer.is_control, answer.ids)):
            text = text.replace(tokenizer.marked(piece), piece, 1)
        return text

    @staticmethod
    def _listed(system: str | None, turns: list[tuple[str, str]]) -> list[dict[str, str]]:
        said = [("system", system)] * (system is not None)
        said += (pair for turn in turns for pair in zip(("user", "assistant"), turn, strict=True))
        return [{"role": role, "content": text or ""} for role, text in said]
