"""`nnkiln.LanguageModel`."""

import operator
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from nnkiln.formats import Source
from nnkiln.formats.bundles import Bundle
from nnkiln.formats.language import language_settings, require_language_model
from nnkiln.formats.loading import find, loading, model_in
from nnkiln.graph import Array, InputError, ModelError, memory
from nnkiln.llm.decoder import Context, Decoder
from nnkiln.llm.sampling import Sampler
from nnkiln.llm.tokenizers import checked_text, coming_tokenizer
from nnkiln.llm.writing import Answer, Writer
from nnkiln.runtime.settings import Settings

if TYPE_CHECKING:
    from nnkiln.llm.chat import Chat
    from nnkiln.llm.templates import Affixes, Jinja

_USUAL_PROMPT = 32  # tokens, with the template's own


class LanguageModel:
    """The language model in a .litertlm or .task bundle. Several threads may use one, and take turns."""

    def __init__(
        self, bundle: Source, threads: int | None = None, *, backend: str = "cpu", device: int | str | None = None
    ) -> None:
        """`bundle` is a path or bytes. The other arguments are those of `nnkiln.compile`."""
        settings = Settings(backend, threads, device=device)
        with loading(bundle):
            found, part = find(bundle)
            if not isinstance(found, Bundle) or part:
                model_in(found, part)  # it can say what any other file is
                raise ModelError("it is a model alone; a language model is a whole .litertlm or .task bundle")
            require_language_model(found)
            language = language_settings(found)
            tokenizer = coming_tokenizer(found, language)
            self._decoder = Decoder(found, language, settings)
            self._decoder.prepare(1)
            self._tokenizer = tokenizer()
            self._writer = Writer(self._decoder, self._tokenizer)
        memory.trim_heap()  # the tokenizer's parser leaves as much behind as it keeps
        self._scored = Context()
        self._spare: list[Context] = []

    @property
    def context_length(self) -> int:
        """The most tokens that the model can look back on."""
        return self._decoder.length

    def generate(
        self,
        prompt: str | Iterable[int],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
    ) -> Iterator[str]:
        """What follows `prompt`, in pieces as it is written, with no template. Ids are taken just as they are.

        It ends at one of the bundle's stop tokens, before any text of `stop`, or after `max_tokens`. A `temperature` of
        0 always picks the best token. The options that are left out come from the bundle, or else it is greedy.
        """
        writer, tokenizer, language = self._writer, self._tokenizer, self._decoder.language
        answer = Answer(Sampler(language, temperature, top_k, top_p, seed), max_tokens, stop)
        if isinstance(prompt, str):
            ids = tokenizer.encode_marked(checked_text(prompt, "the prompt"))
            # The exporter also calls it a start token if a chat happens to begin with it.
            is_for_chats = "".join(map(tokenizer.piece, writer.start)) in language.template
            ids = writer.started(ids) if tokenizer.starts_any_text() or not (is_for_chats and ids) else ids
        else:
            ids = _ids(prompt)
        self._decoder.check(ids, "the prompt")
        return self._generating(answer, ids)

    def _generating(self, answer: Answer, ids: list[int]) -> Iterator[str]:
        """It takes the memory of an earlier call but none of its tokens, so that its text depends on nothing else."""
        try:
            context = self._spare.pop()
        except IndexError:
            context = Context()
        context.forget()
        try:
            yield from self._writer.write(answer, context, ids, [each for each in ids if each < self._tokenizer.size])
        finally:
            self._spare = [context]

    def chat(self, system: str | None = None) -> "Chat":
        """A new conversation, with a cache of its own. `system` is an instruction that comes before it."""
        from nnkiln.llm.chat import Chat

        system = None if system is None else checked_text(system, "`system`")
        self._template.start()
        self._decoder.prepare(_USUAL_PROMPT)  # meanwhile
        return Chat(self._writer, self._template, system)

    @cached_property
    def _template(self) -> "Affixes | Jinja":
        from nnkiln.llm.templates import Affixes, Jinja

        language, writer = self._decoder.language, self._writer
        if language.template:
            ends = {"bos_token": writer.start, "eos_token": sorted(writer.stops.ids)[:1]}
            return Jinja(
                language.template, {key: "".join(map(self._tokenizer.piece, ids)) for key, ids in ends.items()}
            )
        if not language.affixes:
            raise ModelError(
                "the bundle has no chat template, so it can only continue a text: use `generate`, or --raw"
            )
        return Affixes(language)

    def tokenize(self, text: str) -> list[int]:
        """The ids of `text`, with no start token."""
        return self._tokenizer.encode(checked_text(text, "the text"))

    def detokenize(self, ids: Iterable[int]) -> str:
        """A model's vocabulary is often rounded up. Its spare tokens have no text."""
        ids, size = _ids(ids), max(self._tokenizer.size, self._decoder.vocabulary)
        if wrong := [token for token in ids if not 0 <= token < size]:
            raise InputError(f"there is no token {wrong[0]}: the model knows 0 to {size - 1}")
        return self._tokenizer.decode([token for token in ids if token < self._tokenizer.size])

    def logits(self, ids: Iterable[int]) -> Array:
        """The float32 score of each token to come after `ids`. It goes on from where they part from the last call's."""
        self._decoder.check(ids := _ids(ids), "`ids`")
        return self._decoder.logits(self._scored, ids)

    def __reduce__(self) -> str:
        raise TypeError("a LanguageModel cannot be pickled; open its bundle in each process, which share its weights")

    def __repr__(self) -> str:
        return f"<nnkiln.LanguageModel: {self._decoder.vocabulary:,} tokens, a context of {self.context_length:,}>"


def decoder_of(model: LanguageModel) -> Decoder:
    """For nnkiln's own tools. Users are promised nothing about it."""
    return model._decoder


def _ids(given: Iterable[int]) -> list[int]:
    try:
        if not isinstance(given, bytes):
            return list(map(operator.index, given))
    except TypeError:
        pass
    raise InputError(f"token ids must be a flat sequence of integers, not {given!r:.60}")
