import json
import sys
from collections import Counter

import numpy as np
import pytest
from support import bundles
from support.bundles import END, START

import nnkiln
from nnkiln import BackendError, ExecutionError, InputError, ModelError
from nnkiln.formats.language import LanguageSettings
from nnkiln.llm.sampling import Sampler

VARIED = "the naïve 日本語\n\t🙂👩‍👧  end"


def test_tokens_give_the_text_back(small, tokenizer):
    model = small(tokenizer)
    assert model.detokenize(model.tokenize(VARIED)) == VARIED
    assert model.detokenize([383]) == ""
    with pytest.raises(InputError, match="no token 384"):
        model.detokenize([384])
    with pytest.raises(InputError, match="not valid Unicode, at character 2"):
        model.tokenize("a\udc80")


def test_greedy_text_is_that_of_numpy_within_the_tokenizers_tokens(small, tokenizer):
    model = small(tokenizer, {2: []})
    size = model._tokenizer.size
    ids = prompt = model.tokenize("hello there")
    for _ in range(12):
        ids = [*ids, int(small.shape.logits(ids)[-1, :size].argmax())]
    text = "".join(model.generate(prompt, max_tokens=12))
    assert text and "hello there" + text == model.detokenize(ids).rstrip("\ufffd")


def test_pieces_are_whole_characters_and_keep_the_space_after_the_prompt(small, tokenizer, script):
    model = small(tokenizer)
    prompt, whole = model.tokenize("the 🙂"), model.tokenize("the 🙂 " + VARIED)
    for count in range(len(whole) - len(prompt) + 1):
        script[:] = whole[len(prompt) :]
        pieces = list(model.generate(prompt, max_tokens=count))
        assert all(pieces) and f" {VARIED}".startswith("".join(pieces))
    assert "".join(pieces) == f" {VARIED}" and "日" in pieces


@pytest.mark.parametrize(
    ("stops", "stop", "expected"),
    [
        ([{2: f".{END}\n"}], (), "the user, the system."),
        ([{2: ", the"}], (), "the user"),
        ([], "r, t", "the use"),
        ([], ["system", "er,"], "the us"),
        ([], ["user; no", "hello and more"], f"the user, the system.{END} hello"),
    ],
)
def test_stop_tokens_and_sequences_end_the_text_and_are_not_in_it(small, tokenizer, script, stops, stop, expected):
    model = small(tokenizer, {2: stops})
    script += model.tokenize(f"the user, the system.{END} hello")
    assert "".join(model.generate([1], stop=stop, max_tokens=len(script))).removeprefix(START) == expected


def test_stop_tokens_by_their_ids(small, script):
    one, several = small().tokenize(" system"), small().tokenize(" user and")
    model = small(settings={2: [{1: {1: tuple(one)}}, {1: {1: several}}]})
    script += model.tokenize("the user the system") + model.tokenize("the user and")
    assert ["".join(model.generate("a")) for _ in range(2)] == ["the user the", "the"]


def test_the_start_token_comes_once_and_not_where_only_the_template_has_it(small, tokenizer, steps):
    def fed(model, prompt):
        steps.clear()
        list(model.generate(prompt, max_tokens=1))
        return [token for _, ids in steps for token in ids]

    model = small(tokenizer)
    the = model.tokenize("the")
    assert fed(model, "the") == fed(model, f"{START}the") == [1, *the] and fed(model, "") == [1]
    assert fed(model, the) == the
    is_known_to_add_none = isinstance(tokenizer, str)
    assert fed(small(tokenizer, {7: START + "{{ messages }}"}), "the") == [1, *the][is_known_to_add_none:]


def test_a_text_that_fills_the_context_ends_with_an_error_after_all_that_fits(small, script):
    model, pieces = small(), []
    script += model.tokenize("a") * 100
    with pytest.raises(InputError, match="context of 96 tokens is full, after 90 of the prompt"):
        pieces += model.generate([5] * 90)
    assert pieces == ["a"] * 7


def test_seeds_repeat_and_the_bundle_gives_the_defaults(small):
    def texts(model, **options):
        return {"".join(model.generate("the", max_tokens=12, **options)) for _ in range(2)}

    greedy, sampled = small(settings={2: []}), small(settings={2: [], 4: {1: 2, 2: 50, 3: 0.9, 4: 1.5}})
    assert len(texts(greedy)) == 1 and len(texts(sampled)) == len(texts(greedy, top_k=100)) == 2
    assert texts(sampled, temperature=0) == texts(sampled, top_k=1) == texts(greedy)
    assert (
        texts(sampled, seed=3) == texts(greedy, temperature=1.5, top_k=50, top_p=0.9, seed=3) != texts(sampled, seed=4)
    )
    assert texts(small(settings={2: [], 4: {1: 2, 2: 50, 3: 0.9, 4: 1.5, 5: 3}})) == texts(sampled, seed=3)


def test_suppressed_tokens_are_never_picked(small):
    (kept,) = small().tokenize("a")
    model = small(settings={9: {1: tuple(token for token in range(-1, 400) if token != kept)}})
    assert "".join(model.generate("the", max_tokens=5, temperature=2)) == "aaaaa"


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [1, 8, 0, 4, 2, 1]),
        ({"temperature": 0.5}, [1, 64, 0, 16, 4, 1]),
        ({"top_k": 2}, [0, 8, 0, 4, 0, 0]),
        ({"top_k": 4}, [1, 8, 0, 4, 2, 0]),
        ({"top_k": 99}, [1, 8, 0, 4, 2, 1]),
        ({"top_p": 0.8}, [0, 8, 0, 4, 2, 0]),
        ({"top_p": 0.9}, [1, 8, 0, 4, 2, 0]),
        ({"top_p": 0.8, "top_k": 3}, [0, 8, 0, 4, 0, 0]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0, 0]),
        ({"temperature": 1e300}, [1, 1, 0, 1, 1, 1]),
    ],
    ids=str,
)
@pytest.mark.parametrize("gap", [1, 1001])
def test_tokens_are_drawn_in_their_shares(options, weights, gap):
    logits = np.full(5 * gap + 1, -np.inf, np.float32)
    with np.errstate(divide="ignore"):
        logits[::gap] = np.log([1, 8, 0, 4, 2, 1]) + 30
    sampler, shares = Sampler(LanguageSettings(), seed=0, **options), np.array(weights) / sum(weights)
    counts = Counter(sampler(logits) / gap for _ in range(2000))
    assert set(counts) == set(np.flatnonzero(weights))
    np.testing.assert_allclose([counts[token] / 2000 for token in range(6)], shares, atol=0.035)  # 3 sigma


def test_scores_that_are_no_numbers_are_an_error():
    with pytest.raises(ExecutionError, match="the score nan"):
        Sampler(LanguageSettings())(np.array([1, np.nan, 2], np.float32))


@pytest.mark.parametrize(
    "options",
    [{"temperature": -1}, {"temperature": np.nan}, {"top_k": 1.5}, {"top_p": 0}, {"seed": "a"}, {"max_tokens": -1}],
    ids=str,
)
def test_wrong_options_are_refused_at_the_call(small, options):
    with pytest.raises(InputError, match=f"`{next(iter(options))}` must be"):
        small().generate("a", **options)


def test_a_task_whose_tokenizer_takes_a_character_for_each_byte(small):
    import sentencepiece

    members = {"TF_LITE_PREFILL_DECODE": small.shape.model(), "METADATA": bundles.message({7: (1,)})}
    members["TOKENIZER_MODEL"] = bundles.sentencepiece(add_dummy_prefix=False)
    model = small(contents=bundles.task(members))
    assert model.tokenize("a é\n") == sentencepiece.SentencePieceProcessor(None, members["TOKENIZER_MODEL"]).encode(
        "aĠÃ©Ċ"
    )
    assert model.detokenize(model.tokenize(VARIED)) == VARIED


def test_a_tokenizer_cannot_cut_or_pad_a_text(small):
    cutting = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    changed = json.dumps(json.loads(bundles.hugging_face()) | {"truncation": cutting})
    assert small(changed).tokenize(VARIED) == small().tokenize(VARIED)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ((bundles.HUGGING_FACE, bundles.packed_tokenizer("{}")), "tokenizer is damaged"),
        ((bundles.HUGGING_FACE, bundles.packed_tokenizer("{}")[:-1]), "does not unpack to the stated 2 bytes"),
        ((bundles.HUGGING_FACE, b"\2" + bundles.packed_tokenizer("a" * 200)[1:]), "does not unpack to the stated 2"),
        ((bundles.HUGGING_FACE, b"\xff" * 20), "the limit is 268,435,456"),
        ((bundles.SENTENCEPIECE, b"junk"), "tokenizer is damaged"),
        ((bundles.SETTINGS, b"\x3a\x05ab"), "settings are truncated or damaged"),
        ((bundles.SETTINGS, bytes(1 << 21)), "past the limit of 1,048,576"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_parts_are_named(small, section, message):
    with pytest.raises(ModelError, match=message):
        nnkiln.LanguageModel(bundles.litertlm(section, (bundles.MODEL, small.shape.model())))


def test_a_library_with_another_interface_is_not_blamed_on_the_bundle(small, monkeypatch):
    monkeypatch.setattr("tokenizers.Tokenizer", object)
    with pytest.raises(BackendError, match="this version of the tokenizer's library"):
        small()


@pytest.mark.parametrize("package", ["tokenizers", "sentencepiece", "jinja2"])
def test_without_the_extra_the_error_says_how_to_get_it(small, package, monkeypatch):
    contents = bundles.language_bundle(small.shape, bundles.sentencepiece() if package == "sentencepiece" else None)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(BackendError, match=rf"needs the package {package}; `pip install 'nnkiln\[llm\]'`"):
        small(contents=contents).chat()
