"""`logits` against NumPy, for each form that an export can take."""

import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import bundles
from support.decoders import Decoder
from support.graphs import add_model

import nnkiln
from nnkiln import InputError, ModelError, UnsupportedError
from nnkiln.formats.language import LanguageSettings
from nnkiln.graph import DType, Model, Tensor
from nnkiln.graph.model import sources_of
from nnkiln.llm.caches import _untouched
from nnkiln.llm.decoder import _Step
from nnkiln.llm.signatures import entries_of

IDS = np.random.default_rng(0).integers(384, size=96).tolist()
ONE = Decoder(layers=1, cache=40)
GEMMA = replace(ONE, layers=2, window=5, embedder=True)
FORMS = {
    "llama with two prefills that must be padded": replace(ONE, prefills=(4, 16), rigid=True),
    "qwen, transposed, with a bool mask": replace(ONE, qwen=True, layout="transposed", mask="bool"),
    "older, with no mask and a cache shorter than a head": replace(ONE, layout="older", mask=None, head=64),
    "magic lengths": replace(ONE, cache=41, prefills=(11,)),
    "no prefill": replace(ONE, prefills=()),
    "gemma with embeddings for each layer": replace(GEMMA, per_layer=True),
    "gemma with a ring": replace(GEMMA, ring=6, prefills=(4, 8), mask="bool"),
}


def assert_close(actual, expected, share=1e-4):
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * abs(expected).max())


@pytest.mark.parametrize("form", FORMS)
def test_logits_are_right_going_on_going_back_and_at_the_end_of_the_cache(form):
    shape = FORMS[form]
    model, expected = nnkiln.LanguageModel(bundles.language_bundle(shape), 1), shape.logits(IDS[: shape.cache])
    assert model.context_length == shape.cache
    for count in (1, 2, 9, 10, 14, 35, shape.cache, shape.cache, 7, 34, shape.cache - 1):
        assert_close(model.logits(IDS[:count]), expected[count - 1])
    other = [*IDS[:20], 5, *IDS[21:30]]
    assert_close(model.logits(np.array(other)), shape.logits(other)[-1])


@pytest.mark.parametrize(("weights", "block"), [(DType.INT8, 0), (DType.INT4, 32), (DType.INT2, 0)])
def test_quantised_weights(weights, block):
    shape = replace(ONE, weights=weights, block=block)
    logits = nnkiln.LanguageModel(bundles.language_bundle(shape), 1).logits(IDS[:9])
    assert_close(logits, shape.logits(IDS[:9])[-1], 0.05)  # each of eight products rounds its input to 8 bits


def test_inputs_are_rounded_over_their_own_range_as_in_xnnpack():
    shape = replace(ONE, weights=DType.INT8, prefills=())
    model = nnkiln.LanguageModel(bundles.language_bundle(shape), 1)._decoder.code.model
    dense = [op for op in model.subgraphs[0].operators if op.name == "FULLY_CONNECTED"]
    assert len(dense) == 8 and all(op.options["asymmetric_quantize_inputs"] for op in dense)
    assert len(sources_of(model)) == 2


def test_a_recurrent_state_is_never_rewound(small, steps):
    executor = bundles.EXECUTOR, bundles.message({1: {2: {6: 5}}})
    model = small(contents=around(small.shape.model(), executor))
    for count in (2, 3, 2):
        model.logits(IDS[:count])
    assert [start for start, _ in steps] == [0, 1, 2, 0, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_long_cache_costs_only_the_pages_in_use():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    before, values = resident(), _untouched(Tensor("values", DType.FLOAT32, (1, 1, 64, 1 << 18)))
    values[..., :100] = 1
    assert resident() - before < values.nbytes // 8


def test_only_what_is_new_is_computed_and_few_tokens_need_no_prefill(small, steps):
    model = small()
    model.logits(IDS[:2])
    assert len(nnkiln.llm.model.decoder_of(model).engines) == 1
    model.logits(IDS[:16])
    model.logits(IDS[:17])
    assert [(start, len(ids)) for start, ids in steps] == [(0, 1), (1, 1), (2, 7), (9, 6), (15, 1), (16, 1)]
    assert sorted(step.rows for step in model._decoder._steps.values()) == [1, 6]  # with no padding


@pytest.mark.parametrize("shape", [ONE, replace(GEMMA, layers=1, ring=8)], ids=["plain", "ring"])
def test_a_step_that_ctrl_c_ends_spoils_nothing(shape, monkeypatch):
    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    model, run = nnkiln.LanguageModel(bundles.language_bundle(shape), 1), _Step.run
    model.logits(IDS[:12])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_Step, "run", interrupted)
        model.logits(IDS[:12] + [9] * 20)
    assert_close(model.logits(IDS[:13]), shape.logits(IDS[:13])[-1])


def test_threads_and_interleaved_answers_do_not_disturb_each_other(small):
    model, prompts = small(), [IDS[at : at + 12] for at in range(4)]
    alone = [list(model.generate(prompt, max_tokens=20)) for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: list(model.generate(prompt, max_tokens=20)), prompts)) == alone
    together = zip(*(model.generate(prompt, max_tokens=20) for prompt in prompts), strict=False)
    assert list(together) == list(zip(*alone, strict=False))


def test_of_several_cache_lengths_the_longest_is_used_with_its_own_prefills():
    short, long = replace(ONE, cache=16, prefills=(4,)).model(), ONE.model()
    moved = [replace(each, subgraph=each.subgraph + len(short.subgraphs)) for each in long.signatures]
    keyed = [replace(each, key=f"{each.key}_cache_{at}") for at, each in enumerate([*short.signatures, *moved])]
    entries = entries_of(Model(short.subgraphs + long.subgraphs, tuple(keyed)), LanguageSettings())
    assert (entries.decode.places, [entry.rows for entry in entries.prefills]) == (40, [8])


def renamed(model, inputs=None, outputs=None):
    def changed(ends, names):
        return {(names or {}).get(name, name): number for name, number in ends.items()}

    signatures = (
        replace(s, inputs=changed(s.inputs, inputs), outputs=changed(s.outputs, outputs)) for s in model.signatures
    )
    return replace(model, signatures=tuple(signatures))


def around(model, *sections):
    tokenizer = bundles.HUGGING_FACE, bundles.packed_tokenizer(bundles.hugging_face())
    return bundles.litertlm(tokenizer, (bundles.MODEL, model, "prefill_decode"), *sections)


def test_other_names_for_the_inputs_and_for_a_cache_that_comes_out():
    names = {"tokens": "token_ids", "input_pos": "positions", "mask": "attn_mask"}
    cache = {1: "kv_cache_k_0", 2: "new_keys", 3: "kv_cache_k_0", 4: "new_keys"}
    executor = bundles.EXECUTOR, bundles.message({1: {2: cache}})
    model = nnkiln.LanguageModel(around(renamed(ONE.model(), names, {"kv_cache_k_0": "new_keys"}), executor), 1)
    assert_close(model.logits(IDS[:12]), ONE.logits(IDS[:12])[-1])


def test_the_bundle_may_shorten_the_context(small):
    assert small(settings={5: 50}).context_length == 50
    assert small(settings={5: 5000}).context_length == small.shape.cache


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nnkiln.formats.serialize(ONE.model()), ModelError, "a model alone"),
        (lambda: b"GGUF\3\0\0\0", ModelError, "a GGUF model"),
        (lambda: bundles.task({"hands.tflite": add_model()}), ModelError, "no language model, only hands.tflite"),
        (lambda: bundles.litertlm((bundles.MODEL, ONE.model())), ModelError, "no tokenizer"),
        (lambda: around(add_model()), ModelError, "no language model: that has a signature 'decode'"),
        (lambda: around(renamed(ONE.model(), {"mask": "pixels"})), UnsupportedError, "takes 'pixels'"),
        (lambda: around(renamed(ONE.model(), {"mask": "embeddings"}, {"logits": "x"})), UnsupportedError, "'logits'"),
        (lambda: around(GEMMA.model()), ModelError, "no part 'embedder'"),
        (lambda: around(GEMMA.model(), (3, add_model(), "embedder")), UnsupportedError, "give 32 floats for each"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_driven_is_named(make, error, message):
    with pytest.raises(error, match=f"cannot load the model: .*{message}"):
        nnkiln.LanguageModel(make())


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([], "no tokens"),
        ([1] * 97, "has 97 tokens, and the model's context holds 96"),
        ([1, 384], "the token 384, and the model knows 0 to 383"),
        ([-1], "the token -1"),
        ("hello", "integers"),
        (b"hello", "integers"),
        (np.ones((1, 3), int), "flat"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_ids_are_refused(small, ids, message):
    with pytest.raises(InputError, match=message):
        small().logits(ids)
