"""Small language models with the operators and signatures that litert-torch exports, and their meaning in NumPy.

    shape = Decoder(layers=3, weights=DType.INT4, block=32)
    model = shape.model()                   signatures "prefill_8" and "decode"
    shape.inputs("decode", [7], start=5)    an input of each name, with empty caches
    shape.logits([1, 2, 3])                 float64 scores after each id, with no cache and no rounding of activations

`support.bundles` packs one with a tokenizer.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from flatbuffers import flexbuffers

from nnkiln.graph import DType, Model, Operator, Quantization, Signature, Tensor
from nnkiln.transform.values import INTEGER, Value, ValueBuilder

HIDDEN_PLACE = -0.7 * np.finfo(np.float32).max
EPSILON = 1e-5
# Where the places lie in the caches of keys and of values.
LAYOUTS = {
    "default": ("bhsd", "bhds"),
    "transposed": ("bhds", "bhsd"),
    "older": ("bshd", "bshd"),  # from the converter before `export_hf`
}


@dataclass(frozen=True)
class Decoder:
    layers: int = 2
    width: int = 32
    heads: int = 4
    kv_heads: int = 2
    head: int = 8
    inner: int = 64
    vocabulary: int = 384
    cache: int = 64
    prefills: tuple[int, ...] = (8,)
    layout: str = "default"
    weights: DType = DType.FLOAT32  # or INT8, INT4 or INT2
    block: int = 0  # of weights that share a scale; 0 for a channel
    mask: str | None = "float"  # "bool", or None for a model that works it out from the positions
    window: int = 0  # of the even layers, as in Gemma
    ring: int = 0  # the places of those layers' caches; they then take a `local_mask` and a `param_tensor`
    qwen: bool = False  # biases, and norms of queries and keys
    embedder: bool = False  # it takes `embeddings`, from `embedder_model`
    per_layer: bool = False  # and `per_layer_embeddings`, from `embedder_model("per_layer")`
    rigid: bool = False  # a table with a row for each token keeps the prefill to its own length
    seed: int = 0

    @cached_property
    def tensors(self):
        rng, tensors = np.random.default_rng(self.seed), {}

        def floats(name, *shape, mean=0.0):
            tensors[name] = Tensor(name, DType.FLOAT32, ()).with_value(rng.normal(mean, 0.2, shape).astype("f4"))

        def matrix(name, rows, columns):
            tensors[name] = self._stored(name, rng.normal(0, 1.5 * columns**-0.5, (rows, columns)).astype("f4"))

        matrix("embedding", self.vocabulary, self.width)
        matrix("output", self.vocabulary, self.width)
        floats("per_layer", self.vocabulary, self.layers * self.width)
        floats("norm", self.width, mean=1)
        for layer in range(self.layers):
            for name, heads in (("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads)):
                matrix(f"{name}{layer}", heads * self.head, self.width)
                floats(f"{name}{layer}_bias", heads * self.head)
                floats(f"{name}{layer}_norm", self.head, mean=1)
            matrix(f"o{layer}", self.width, self.heads * self.head)
            matrix(f"gate{layer}", self.inner, self.width)
            matrix(f"up{layer}", self.inner, self.width)
            matrix(f"down{layer}", self.width, self.inner)
            floats(f"attention{layer}_norm", self.width, mean=1)
            floats(f"feed{layer}_norm", self.width, mean=1)
        return tensors

    def _stored(self, name, real):
        if self.weights is DType.FLOAT32:
            return Tensor(name, DType.FLOAT32, ()).with_value(real)
        runs, (low, high) = real.reshape(-1, self.block or real.shape[1]), self.weights.limits
        scales = (abs(runs).max(1) / high).astype("f2" if self.block else "f4").astype("f4")
        steps = np.clip(np.rint(runs / scales[:, None]), low, high).astype(np.int8).reshape(real.shape)
        return Tensor(name, self.weights, (), Quantization.of(scales, 0, int(self.block > 0), self.block)).with_value(
            steps
        )

    def real(self, name):
        tensor = self.tensors[name]
        scales = tensor.quantization.scales if tensor.quantization else np.ones(1)
        return (tensor.value.reshape(scales.size, -1) * scales[:, None].astype("f8")).reshape(tensor.shape)

    @property
    def frequencies(self):
        return (10000.0 ** -np.linspace(0, 1, self.head // 2, endpoint=False)).astype("f4")

    def is_local(self, layer):
        return bool(self.window) and layer % 2 == 0

    def cache_shape(self, kind, layer):
        places = self.ring if self.ring and self.is_local(layer) else self.cache
        sizes = {"b": 1, "h": self.kv_heads, "s": places, "d": self.head}
        return tuple(sizes[axis] for axis in LAYOUTS[self.layout][kind == "v"])

    def logits(self, ids):
        def norm(x, name):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * self.real(name)

        def project(x, name):
            x = (x @ self.real(name).T + self.qwen * self.real(f"{name}_bias")).reshape(len(ids), -1, self.head)
            x = x.repeat(self.heads // x.shape[1], 1).transpose(1, 0, 2)
            if name[0] == "v":
                return x
            x = norm(x, f"{name}_norm") if self.qwen else x
            turned = (x[..., : self.head // 2] + 1j * x[..., self.head // 2 :]) * np.exp(1j * angles)
            return np.concatenate([turned.real, turned.imag], -1)

        x, places = self.real("embedding")[list(ids)], np.arange(len(ids))
        angles, ages = places[:, None] * self.frequencies.astype("f8"), places[:, None] - places
        for layer in range(self.layers):
            x = x + self.per_layer * self.real("per_layer")[list(ids)].reshape(len(ids), -1, self.width)[:, layer]
            q, k, v = (project(norm(x, f"attention{layer}_norm"), f"{name}{layer}") for name in "qkv")
            is_seen = (ages >= 0) & (ages < (self.window if self.is_local(layer) else len(ids)))
            shares = np.exp(q @ k.transpose(0, 2, 1) / self.head**0.5) * is_seen
            mixed = (shares / shares.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(len(ids), -1)
            x = x + mixed @ self.real(f"o{layer}").T
            gate, up = (norm(x, f"feed{layer}_norm") @ self.real(f"{name}{layer}").T for name in ("gate", "up"))
            x = x + (gate / (1 + np.exp(-gate)) * up) @ self.real(f"down{layer}").T
        return norm(x, "norm") @ self.real("output").T

    def inputs(self, key, ids, start=0):
        """For a model that takes tokens and has no ring. Rows beyond `ids` are filled as LiteRT-LM fills them."""
        rows = 1 if key == "decode" else int(key.removeprefix("prefill_"))
        tokens, positions = np.zeros((1, rows), np.int32), np.zeros(rows, np.int32)
        tokens[0, : len(ids)], positions[: len(ids)] = ids, range(start, start + len(ids))
        is_seen = ((np.arange(self.cache) <= positions[:, None]) & (np.arange(rows) < len(ids))[:, None])[None, None]
        masks = {
            "bool": {"mask": is_seen},
            "float": {"mask": np.where(is_seen, 0, HIDDEN_PLACE).astype("f4")},
            None: {},
        }
        caches = {
            f"kv_cache_{kind}_{layer}": np.zeros(self.cache_shape(kind, layer), np.float32)
            for layer in range(self.layers)
            for kind in "kv"
        }
        return {"tokens": tokens, "input_pos": positions, **masks[self.mask], **caches}

    def model(self):
        entries = [(f"prefill_{rows}", rows) for rows in self.prefills] + [("decode", 1)]
        subgraphs, signatures = [None] * len(entries), []
        for index, (key, rows) in enumerate(entries):
            graph = _Graph(self, rows, subgraphs)
            subgraphs[index], signature = graph.finished(key, index, graph.outputs(key == "decode"))
            signatures.append(signature)
        return Model(tuple(subgraphs), tuple(signatures))

    def embedder_model(self, table="embedding", lengths=(1,)):
        subgraphs, signatures = [], []
        for index, rows in enumerate(lengths):
            graph = _Graph(self, rows, subgraphs)
            found = graph.looked_up(graph.input("token_ids", DType.INT32, 1, rows), table)
            found = found if table == "embedding" else found.reshape(1, rows, self.layers, self.width)
            subgraph, signature = graph.finished(f"embedder_{rows}", index, {"embeddings": found})
            subgraphs, signatures = [*subgraphs, subgraph], [*signatures, signature]
        return Model(tuple(subgraphs), tuple(signatures))


class _Graph:
    """One signature. The decompositions of its composites are appended to `subgraphs`."""

    def __init__(self, shape, rows, subgraphs):
        self.shape, self.rows, self.subgraphs, self.builder = shape, rows, subgraphs, ValueBuilder()

    def input(self, name, dtype, *sizes):
        return Value(self.builder, self.builder.input(Tensor(name, dtype, sizes)))

    def weights(self, name):
        return Value(self.builder, self.builder.add(self.shape.tensors[name]))

    def finished(self, key, index, outputs):
        subgraph = self.builder.pruned(list(outputs.values()))
        inputs = {subgraph.tensors[number].name: number for number in subgraph.inputs}
        return subgraph, Signature(key, index, inputs, dict(zip(outputs, subgraph.outputs, strict=True)))

    def looked_up(self, tokens, table):
        rows = tokens.reshape(self.rows).apply("EMBEDDING_LOOKUP", self.weights(table), like=self.shape.tensors["norm"])
        return rows.reshape(1, self.rows, rows.tensor.shape[1])

    def dense(self, x, name, has_bias=False):
        bias = self.weights(f"{name}_bias") if has_bias else None
        return x.apply("FULLY_CONNECTED", self.weights(name), bias, keep_num_dims=True)

    def norm(self, x, name):
        inner = _Graph(self.shape, self.rows, None)
        y, scale = inner.input("x", DType.FLOAT32, *x.tensor.shape), inner.input("scale", DType.FLOAT32, x.sizes[-1])
        normed = y * ((y * y).reduce("MEAN", y.tensor.rank - 1, keep=True) + EPSILON).apply("RSQRT") * scale
        self.subgraphs.append(inner.builder.pruned([normed]))
        options = {"name": "odml.rms_norm", "decomposition_subgraph_index": len(self.subgraphs) - 1}
        options["composite_attributes"] = bytes(flexbuffers.Dumps({"epsilon": EPSILON}))
        result = self.builder.add(replace(x.tensor, name=name + "ed"))
        self.builder.record(Operator("STABLEHLO_COMPOSITE", (x.index, self.weights(name).index), (result,), options))
        return Value(self.builder, result)

    def arranged(self, x, axes):
        """From [1, rows, heads, head]. With one row, the exporter reshapes."""
        order = ["bshd".index(axis) for axis in axes]
        return x.reshape(*(x.sizes[axis] for axis in order)) if self.rows == 1 else x.transpose(*order)

    def outputs(self, has_logits):
        shape, rows = self.shape, self.rows
        if shape.embedder:
            x = self.input("embeddings", DType.FLOAT32, 1, rows, shape.width)
        else:
            x = self.looked_up(self.input("tokens", DType.INT32, 1, rows), "embedding")
        if shape.per_layer:
            extra = self.input("per_layer_embeddings", DType.FLOAT32, 1, rows, shape.layers, shape.width)
        self.positions = self.input("input_pos", DType.INT32, rows)
        self.start = (self.positions.apply("SLICE", [0], [1]) if rows > 1 else self.positions).reshape()
        self.positions = self.start + np.arange(rows) if shape.rigid else self.positions
        angles = self.positions.reshape(1, rows, 1).cast(DType.FLOAT32) * shape.frequencies[None, None]
        self.cos, self.sin = (angles.join(angles, axis=2).apply(name) for name in ("COS", "SIN"))
        masks, self.caches = self.masks(), {}
        for layer in range(shape.layers):
            x = x + extra.take(layer, axis=2) if shape.per_layer else x
            mixed = self.attention(self.norm(x, f"attention{layer}_norm"), layer, masks[shape.is_local(layer)])
            x = x + self.dense(mixed, f"o{layer}")
            normed = self.norm(x, f"feed{layer}_norm")
            gate = self.dense(normed, f"gate{layer}")
            x = x + self.dense(gate * gate.apply("LOGISTIC") * self.dense(normed, f"up{layer}"), f"down{layer}")
        return self.caches | ({"logits": self.dense(self.norm(x, "norm"), "output")} if has_logits else {})

    def masks(self):
        """For global and for local layers."""
        shape, rows = self.shape, self.rows
        dtype = DType.BOOL if shape.mask == "bool" else DType.FLOAT32
        places = self.builder.constant_value(np.arange(shape.cache)[None, None, None])
        at = self.positions.reshape(1, 1, rows, 1)
        mask = self.input("mask", dtype, 1, 1, rows, shape.cache) if shape.mask else places.compare("LESS_EQUAL", at)
        if shape.ring:
            self.span = self.input("param_tensor", DType.INT32, 1, 1, 1, 7).reshape(7)
            return mask, self.input("local_mask", dtype, 1, 1, rows, shape.ring + rows * (rows > 1))
        is_near = places.compare("GREATER", at - shape.window)
        if mask.dtype is DType.BOOL:
            return mask, is_near & mask
        return mask, self.builder.constant_value(0.0).where(is_near, -1e4) + mask

    def rotated(self, x, name):
        x = self.norm(x, f"{name}_norm") if self.shape.qwen else x
        half = self.shape.head // 2
        low, high = (x.apply("SLICE", [0, 0, 0, begin], [*x.sizes[:3], half]) for begin in (0, half))
        return x * self.cos + (high * -1.0).join(low, axis=3) * self.sin

    def attention(self, x, layer, mask):
        shape, rows, group = self.shape, self.rows, self.shape.heads // self.shape.kv_heads
        q, k, v = (
            self.dense(x, f"{name}{layer}", shape.qwen).reshape(1, rows, heads, shape.head)
            for name, heads in (("q", shape.heads), ("k", shape.kv_heads), ("v", shape.kv_heads))
        )
        q, k = (self.rotated(self.arranged(each, "bhsd"), f"{name}{layer}") for name, each in (("q", q), ("k", k)))
        key_axes, value_axes = LAYOUTS[shape.layout]
        keys = self.cached("k", layer, k.transpose(*map("bhsd".index, key_axes)), key_axes)
        values = self.cached("v", layer, self.arranged(v, value_axes), value_axes)
        if shape.layout == "older":
            keys, values = keys.transpose(0, 2, 1, 3), values.transpose(0, 2, 1, 3)
        q = (q * shape.head**-0.5).reshape(1, shape.kv_heads, group * rows, shape.head)
        scores = q.apply("BATCH_MATMUL", keys, adj_y=key_axes[-1] == "d")
        mask = mask.join(*[mask] * (group - 1), axis=2) if group > 1 else mask
        scores = scores.where(mask, -1e4) if mask.dtype is DType.BOOL else scores + mask
        mixed = scores.apply("SOFTMAX", beta=1.0).apply("BATCH_MATMUL", values, adj_y=value_axes[-1] == "s")
        mixed = mixed.reshape(1, shape.heads, rows, shape.head).transpose(0, 2, 1, 3) if rows > 1 else mixed
        return mixed.reshape(1, rows, shape.heads * shape.head)

    def cached(self, kind, layer, new, axes):
        """Updates a cache, and gives what attention looks at."""
        name, axis, ring = f"kv_cache_{kind}_{layer}", axes.index("s"), self.shape.ring
        old = self.input(name, DType.FLOAT32, *self.shape.cache_shape(kind, layer))
        if not (ring and self.shape.is_local(layer)):
            corner = [self.start if each == "s" else 0 for each in axes]
            (corner,) = self.builder.emit("PACK", corner, [INTEGER], values_count=4)
            self.caches[name] = old.apply("DYNAMIC_UPDATE_SLICE", new, corner)
            return self.caches[name]
        start, end = self.span.take(0), self.span.take(1)
        row = end - 1 - start - (end - 1 - np.arange(ring)).apply("FLOOR_MOD", ring)  # the last for each place
        is_written = row.compare("GREATER", -1).reshape(*(ring if each == "s" else 1 for each in axes))
        self.caches[name] = new.take(row.maximum(0), axis).where(is_written, old)
        return old.join(new, axis=axis) if self.rows > 1 else self.caches[name]
