"""From token ids to the scores of the next one: the loop over `prefill` and `decode` that a user would write by hand.

Each cache is both an input and the `out` of its update, so a step writes only its own rows. A prefill is called
with just the rows that there are tokens for, where its graph can follow; else the others are padding.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from nnkiln.formats.bundles import DECODER, EMBEDDER, PER_LAYER_EMBEDDER, Bundle
from nnkiln.formats.language import LanguageSettings
from nnkiln.formats.loading import model_in
from nnkiln.graph import Array, InputError, Model, ModelError, Operator, Subgraph, UnsupportedError
from nnkiln.graph.deadlines import Holding
from nnkiln.graph.model import note_sources, sources_of, usable_signatures
from nnkiln.llm.caches import Caches
from nnkiln.llm.masks import CausalMask, WindowMask
from nnkiln.llm.signatures import FLOATS, INTEGERS, LOGITS, ROLES, Entry, Role, entries_of
from nnkiln.ops.state import Held
from nnkiln.runtime.engine import Engine, SharedCode
from nnkiln.runtime.locks import Turns
from nnkiln.runtime.settings import Settings
from nnkiln.runtime.steps import Region, Stage

_EMBEDDERS = {Role.EMBEDDINGS: EMBEDDER, Role.PER_LAYER_EMBEDDINGS: PER_LAYER_EMBEDDER}
_BY_ROW = (Role.TOKENS, Role.POSITIONS, *_EMBEDDERS)
_ROWS_PER_PASS = 8  # reading the weights once takes about as long as computing so many rows
_FEWEST_ROWS = 4  # fewer are not worth loading a prefill for


class ContextFull(InputError):
    """There are more tokens than the model's cache holds."""


class Context:
    """Caches, and the tokens that they hold."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.caches: Caches | None = None
        self.repeaters: dict[_Step, Callable[[], object]] = {}  # for those caches
        self.is_torn = False  # the caches hold more than those, as after a step that did not end

    def forget(self) -> None:
        self.ids, self.is_torn = [], True


class Decoder:
    """A bundle's model and embedders. A signature is compiled when it is first needed. Threads take turns."""

    def __init__(self, bundle: Bundle, language: LanguageSettings, settings: Settings) -> None:
        model = model_in(bundle, DECODER)
        self.entries, self.language = entries_of(model, language), language
        decode = self.entries.decode
        self.length = min(decode.places, language.max_tokens or decode.places)
        self.vocabulary = decode.vocabulary
        self.pad = 0  # some models tell a row that is not in use by this token
        self.unused = [
            f"the part {n!r} is left out: {why}" for n, p in bundle.parts.items() if (why := bundle.unused(p))
        ]
        self.code = SharedCode(_with_asymmetric_inputs(model), settings)
        self.embedders = {
            role: _Embedder(bundle, name, decode.given[role].size)
            for role, name in _EMBEDDERS.items()
            if role in decode.given
        }
        self._engines: dict[Entry, Engine] = {}
        self._steps: dict[Entry, _Step] = {}  # each for its latest number of rows
        # These take their own number of rows and no other. The compiler may yet find more.
        self._rigid = {decode, *(entry for entry in self.entries.prefills if not entry.may_shrink)}
        self._turns = Turns()

    @property
    def engines(self) -> list[Engine]:
        return [*self._engines.values(), *(embedder.engine for embedder in self.embedders.values())]

    def prepare(self, tokens: int) -> None:
        """Compile what a prompt of so many tokens starts with."""
        with Holding(self._turns.lock):
            self._choose(0, min(tokens, self.length) - 1)

    def check(self, ids: Sequence[int], what: str) -> None:
        if len(ids) > self.length:
            raise ContextFull(f"{what} has {len(ids):,} tokens, and the model's context holds {self.length:,}")
        if not ids:
            raise InputError(f"{what} has no tokens; the model needs one to start from")
        if not 0 <= min(ids) <= max(ids) < self.vocabulary:
            wrong = next(token for token in ids if not 0 <= token < self.vocabulary)
            raise InputError(f"{what} has the token {wrong}, and the model knows 0 to {self.vocabulary - 1}")

    def logits(self, context: Context, ids: list[int]) -> Array:
        """For ids that have passed `check`. What `context` holds of their start is not computed again."""
        with Holding(self._turns.lock):
            done = self._rewind(context, ids)
            while True:
                step = self._choose(done, len(ids) - 1 - done)
                # An update that would pass the cache's end is moved back by the model, so move its tokens too.
                start = min(done, step.entry.places - step.rows)
                done = start + 1 if step.entry is self.entries.decode else min(start + step.rows, len(ids) - 1)
                context.is_torn = True
                del context.ids[start:]
                step.run(context, ids[start:done], start)
                context.ids += ids[start:done]
                context.is_torn = False
                if done == len(ids):
                    return step.results[LOGITS].reshape(-1).astype(np.float32)

    def _rewind(self, context: Context, ids: list[int]) -> int:
        """How many of the ids need not be computed. The last one must be, for its logits."""
        held = context.ids
        shared = min(len(held), len(ids) - 1)
        if held[:shared] != ids[:shared]:
            shared = next(at for at in range(shared) if held[at] != ids[at])
        if context.caches and (self.entries.can_rewind or (shared == len(held) and not context.is_torn)):
            return shared
        context.ids, context.repeaters = [], {}
        context.caches = Caches(self.entries.decode.caches, self.language.cache_fill)
        return 0

    def _choose(self, start: int, count: int) -> "_Step":
        """The quickest way to begin on `count` tokens, compiled."""
        entries = self.entries
        if count < _FEWEST_ROWS and entries.decode in self._steps:
            return self._steps[entries.decode]

        def rows(entry: Entry) -> int:
            # The stated number would get exact code of its own, which is no quicker.
            return entry.rows if entry in self._rigid else min(entry.rows - (entry.rows > _FEWEST_ROWS), count)

        def fits(entry: Entry) -> bool:
            is_padded_past_ring = rows(entry) > max(count, entries.ring) and entries.ring  # it keeps the last rows
            return not is_padded_past_ring and (entries.can_rewind or start + rows(entry) <= entry.places)

        def cost(entry: Entry) -> int:
            passes = -(-count // entry.rows)
            return passes * _ROWS_PER_PASS + (passes * entry.rows if entry in self._rigid else count)

        while True:
            entry = min((entries.decode, *filter(fits, entries.prefills * (count >= _FEWEST_ROWS))), key=cost)
            if (step := self._steps.get(entry)) and step.rows == rows(entry):
                return step
            if entry not in self._engines:
                self._engines[entry] = Engine(self.code, entry.key)
            try:
                self._steps[entry] = step = _Step(self, self._engines[entry], entry, rows(entry))
                return step
            except InputError:
                if entry in self._rigid:
                    raise
                self._rigid.add(entry)


class _Step:
    """A signature, compiled for some number of rows, with arrays for all that it takes and gives but the caches."""

    def __init__(self, decoder: Decoder, engine: Engine, entry: Entry, rows: int) -> None:
        """Raises InputError if the graph cannot follow another number of rows than its own."""
        self.entry, self.rows, self._engine = entry, rows, engine
        self._pad, self._embedders, aliases = decoder.pad, decoder.embedders, decoder.language.cache_names
        self._inputs, self._outputs = (
            [tensor.name if tensor.name in ROLES else aliases.get(tensor.name, tensor.name) for tensor in tensors]
            for tensors in (engine.inputs, engine.outputs)
        )
        forms = entry.with_rows(rows)
        shapes = [(forms[ROLES[name]] if name in ROLES else entry.caches[name]).shape for name in self._inputs]
        self._region = _only_region(engine.prepare(shapes), engine.subgraph)
        self._given = given = {role: np.zeros(tensor.shape, tensor.dtype.numpy) for role, tensor in forms.items()}
        self.results = {
            name: np.empty(tensor.shape, tensor.dtype.numpy)
            for name, tensor in zip(self._outputs, engine.outputs, strict=True)
            if name not in entry.caches
        }
        self._named = {name: given[ROLES[name]] for name in self._inputs if name in ROLES}
        self._rows = {role: array.reshape(rows, -1) for role, array in given.items() if role in _BY_ROW}
        for role in self._rows.keys() & _EMBEDDERS.keys():
            if role not in self._embedders or self._rows[role].shape[1] != self._embedders[role].size:
                raise ModelError(f"the signature {entry.key!r} takes other {role.value} than 'decode' does")
        self._masks: list[CausalMask | WindowMask] = [CausalMask(given[Role.MASK])] if Role.MASK in given else []
        if Role.LOCAL_MASK in given:
            self._masks.append(WindowMask(given[Role.LOCAL_MASK], decoder.entries.ring, decoder.language.window))

    def run(self, context: Context, ids: list[int], start: int) -> None:
        count, end = len(ids), start + len(ids)
        for role, rows in self._rows.items():
            if role in _EMBEDDERS:
                self._embedders[role].fill(rows, ids)
            else:
                rows[:count, 0] = ids if role is Role.TOKENS else range(start, end)
            rows[count:] = self._pad if role is Role.TOKENS else 0
        for mask in self._masks:
            mask.show(start, count)
        if Role.SPAN in self._given:
            self._given[Role.SPAN].flat[:3] = start, end, end
        assert context.caches
        if self._region and self._region.executable.home:
            context.repeaters.clear()  # they hold the caches that the host had
            self._run_on_device(self._region, context.caches, context.caches.held(self._region.executable.home))
        elif self.rows > 1:
            self._engine.run(*self._arrays(context.caches))
        else:
            if self not in context.repeaters:
                context.repeaters[self] = self._engine.repeater(*self._arrays(context.caches))
            context.repeaters[self]()

    def _arrays(self, caches: Caches) -> tuple[list[Array], list[Array]]:
        inputs, outputs = self._named | caches.on_the_host(), self.results | caches.on_the_host()
        return [inputs[name] for name in self._inputs], [outputs[name] for name in self._outputs]

    def _run_on_device(self, region: Region, caches: Caches, held: dict[str, Held]) -> None:
        """Only the tokens, the masks and the results cross."""
        subgraph, given = self._engine.subgraph, self._named | held
        inputs = dict(zip(subgraph.inputs, map(given.__getitem__, self._inputs), strict=True))
        arguments: list[Any] = [inputs[number] for number in region.inputs]
        names, rewritten = dict(zip(subgraph.outputs, self._outputs, strict=True)), []
        for position, name in enumerate(map(names.__getitem__, region.outputs)):
            updated = arguments[region.updates[position]] if position in region.updates else None
            if name in held and updated is held[name]:
                arguments.append(updated)
                continue
            arguments.append(caches.spare(name) if name in held else self.results[name])
            rewritten += [name] * (name in held)
            if updated is not None:
                arguments[-1][...] = updated if name in held or isinstance(updated, np.ndarray) else updated.fetch()
        region.executable(tuple(arguments))
        caches.take_spares(rewritten)


def _only_region(stage: Stage | None, subgraph: Subgraph) -> Region | None:
    """If one call gives all the outputs."""
    match stage and not stage.unresolved and stage.steps:
        case [Region() as region] if not region.states and sorted(region.outputs) == sorted(subgraph.outputs):
            return region
    return None


class _Embedder:
    """Looks up one token at a time, which any export can do, in a few microseconds."""

    def __init__(self, bundle: Bundle, name: str, size: int) -> None:
        if name not in bundle.models:
            raise ModelError(f"its model takes embeddings, but the bundle has no part {name!r}")
        model = model_in(bundle, name)
        self.engine, self.size = Engine(SharedCode(model, Settings(threads=1)), _shortest(model)), size
        with suppress(ValueError):
            (tokens,), (found,) = self.engine.inputs, self.engine.outputs
            self._tokens, self._found = (np.zeros(each.shape, each.dtype.numpy) for each in (tokens, found))
            if tokens.dtype in INTEGERS and found.dtype in FLOATS and found.size == tokens.size * size > 0:
                return
        raise UnsupportedError(f"its part {name!r} must take token ids, and give {size} floats for each")

    def fill(self, rows: Array, ids: list[int]) -> None:
        for row, token in enumerate(ids):
            self._tokens.flat[0] = token
            rows[row] = self.engine.run([self._tokens], [self._found])[0].reshape(-1)[: self.size]


def _with_asymmetric_inputs(model: Model) -> Model:
    """A dense layer then spreads 8 bits over its input's own range, as XNNPACK does whatever the file says.

    The exporter leaves that off, and in int8 SmolLM2's KL divergence from the float model is then 1.8 times as large.
    """

    def changed(operator: Operator) -> Operator:
        is_dense = operator.name == "FULLY_CONNECTED"
        return (
            replace(operator, options={**operator.options, "asymmetric_quantize_inputs": True})
            if is_dense
            else operator
        )

    subgraphs = (replace(subgraph, operators=tuple(map(changed, subgraph.operators))) for subgraph in model.subgraphs)
    result = replace(model, subgraphs=tuple(subgraphs))
    if sources := sources_of(model):  # its key in the disk cache stays cheap, and is not that of the file as it is
        note_sources(result, [*sources, np.frombuffer(b"with asymmetric inputs", np.uint8)])
    return result


def _shortest(model: Model) -> str | None:
    """The signature with the fewest tokens."""
    sizes = {
        signature.key: sum(model.subgraphs[signature.subgraph].tensors[n].size for n in signature.inputs.values())
        for signature in usable_signatures(model)
    }
    return min(sizes, key=sizes.__getitem__, default=None)
