"""What the signatures of an exported language model take and give, told by the names that LiteRT-LM goes by."""

import math
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import NoReturn

from nnkiln.formats.language import LanguageSettings
from nnkiln.graph import DType, Model, ModelError, Signature, Subgraph, Tensor, UnsupportedError
from nnkiln.graph.frozen import frozen
from nnkiln.graph.model import usable_signatures


class Role(Enum):
    TOKENS = "tokens"
    EMBEDDINGS = "embeddings"
    PER_LAYER_EMBEDDINGS = "per_layer_embeddings"
    POSITIONS = "input_pos"
    MASK = "mask"
    LOCAL_MASK = "local_mask"
    SPAN = "param_tensor"


ROLES = {role.value: role for role in Role} | {"token_ids": Role.TOKENS, "positions": Role.POSITIONS}
ROLES |= {"attn_mask": Role.MASK}
LOGITS = "logits"
FLOATS, INTEGERS = (DType.FLOAT32, DType.FLOAT16), (DType.INT32, DType.INT64)


@frozen(eq=False)
class Entry:
    """A signature that adds some rows to the caches."""

    key: str
    rows: int
    given: Mapping[Role, Tensor]
    caches: Mapping[str, Tensor]
    places: int  # of the longest cache
    vocabulary: int  # 0 where it gives no logits
    may_shrink: bool  # no shape depends on the rows but along its own axis for them

    def with_rows(self, rows: int) -> dict[Role, Tensor]:
        def changed(role: Role, tensor: Tensor) -> Tensor:
            shape = list(tensor.shape)
            shape[-2 if role is Role.MASK else shape.index(self.rows)] = rows
            return tensor.with_shape(tuple(shape))

        return {
            role: tensor if rows == self.rows or role is Role.SPAN else changed(role, tensor)
            for role, tensor in self.given.items()
        }


@frozen(eq=False)
class Entries:
    decode: Entry
    prefills: tuple[Entry, ...]
    ring: int  # the places of the caches that `local_mask` is for; 0 without one
    can_rewind: bool  # whether the caches still hold all that they held after any earlier token


def entries_of(model: Model, settings: LanguageSettings) -> Entries:
    """Of signatures for several lengths of the cache, those for the longest."""

    def named(word: str) -> Iterator[Entry]:
        signatures = (each for each in usable_signatures(model) if each.key.startswith(word))
        return (_entry(each, model.subgraphs[each.subgraph], settings.cache_names) for each in signatures)

    decode = max(named("decode"), key=lambda entry: entry.places, default=None)
    if decode is None:
        keys = ", ".join(repr(signature.key) for signature in model.signatures[:20]) or "none"
        raise ModelError(f"it is no language model: that has a signature 'decode', and this has {keys}")
    if decode.rows != 1 or not decode.vocabulary:
        raise UnsupportedError(f"its signature {decode.key!r} must take one token, and give float {LOGITS!r}")
    sizes = [tensor.shape for tensor in decode.caches.values()]
    ring = decode.given[Role.LOCAL_MASK].shape[-1] if Role.LOCAL_MASK in decode.given else 0
    if ring > 1 and not any(ring in shape for shape in sizes):
        ring -= 1  # the new token has a column of its own

    def suits(entry: Entry) -> bool:
        local = entry.given.get(Role.LOCAL_MASK)
        columns = (ring + entry.rows, *[ring] * (ring >= decode.places))
        is_masked_alike = local.shape[-1] in columns if local and ring else not (local or ring)
        return is_masked_alike and entry.rows <= decode.places == entry.places and _forms(entry) == _forms(decode)

    is_whole = all(decode.places in shape for shape in sizes) and not 0 < ring < decode.places
    return Entries(decode, tuple(filter(suits, named("prefill"))), ring, is_whole and not settings.is_recurrent)


def _forms(entry: Entry) -> dict[str, object]:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in entry.caches.items()}


def _entry(signature: Signature, subgraph: Subgraph, aliases: Mapping[str, str]) -> Entry:
    def refuse(problem: str) -> NoReturn:
        raise UnsupportedError(f"its signature {signature.key!r} {problem}")

    outputs = {aliases.get(name, name): subgraph.tensors[number] for name, number in signature.outputs.items()}
    given, caches = {}, {}
    for name, number in signature.inputs.items():
        tensor = subgraph.tensors[number]
        if -1 in (tensor.shape_signature or ())[1:]:
            refuse(f"leaves a size of {name!r} open; export it with fixed lengths")
        if name in ROLES:
            given[ROLES[name]] = tensor
        elif (cache := aliases.get(name, name)) in outputs and tensor.dtype.numpy.kind in "fiu":
            caches[cache] = tensor
        else:
            refuse(f"takes {name!r}, which is no cache, and nnkiln does not know what to put there")
    if len(given) + len(caches) != len(subgraph.inputs):
        refuse("does not name each of its inputs once")
    if not (caches and Role.POSITIONS in given and given.keys() & {Role.TOKENS, Role.EMBEDDINGS}):
        refuse("must take 'tokens' or 'embeddings', 'input_pos', and caches that it gives back")
    rows = given[Role.POSITIONS].size
    for role, tensor in given.items():
        if not (rows and tensor.size and _fits(role, tensor, rows)):
            refuse(f"has {rows} position(s), which {tensor} does not suit as its {role.value!r}")
    logits = outputs.get(LOGITS)
    is_scored = logits is not None and logits.dtype in FLOATS and logits.shape[-1:] == (logits.size,)
    places = given[Role.MASK].shape[-1] if Role.MASK in given else _places(subgraph, caches)
    may_shrink = Role.LOCAL_MASK not in given and len(outputs) == len(caches) + is_scored
    may_shrink &= all(rows in tensor.shape for role, tensor in given.items() if role is not Role.SPAN)
    return Entry(signature.key, rows, given, caches, places, logits.size if logits and is_scored else 0, may_shrink)


def _fits(role: Role, tensor: Tensor, rows: int) -> bool:
    if role in (Role.MASK, Role.LOCAL_MASK):
        return tensor.dtype in (*FLOATS, DType.BOOL) and tensor.shape[-2:-1] == (rows,)
    if role in (Role.EMBEDDINGS, Role.PER_LAYER_EMBEDDINGS):
        return tensor.dtype in FLOATS and tensor.rank > 2 and math.prod(tensor.shape[:2]) == rows
    return tensor.dtype in INTEGERS and (tensor.size >= 3 if role is Role.SPAN else tensor.size == rows)


def _places(subgraph: Subgraph, caches: Mapping[str, Tensor]) -> int:
    """Without a mask to tell: the size along which an update is shorter than its cache."""
    known, tensors = set(caches.values()), subgraph.tensors
    updates = (op.inputs for op in subgraph.operators if op.name == "DYNAMIC_UPDATE_SLICE" and len(op.inputs) > 1)
    pairs = (zip(tensors[a].shape, tensors[b].shape, strict=False) for a, b, *_ in updates if tensors[a] in known)
    lengths = [whole for sizes in pairs for whole, part in sizes if part < whole]
    return max(lengths or [size for tensor in known for size in tensor.shape], default=0)
