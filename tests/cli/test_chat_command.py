import io
import os
import signal
from pathlib import Path

import pytest
from support import bundles
from support.decoders import Decoder

import nnkiln
from nnkiln.llm import decoder
from nnkiln.llm.sampling import Sampler
from nnkiln.runtime.engine import SharedCode

SHAPE = Decoder(layers=1, cache=96)


@pytest.fixture(scope="module")
def code():
    return SharedCode(SHAPE.model(), decoder.Settings(threads=1))


@pytest.fixture
def bundle(command, code, monkeypatch):
    monkeypatch.setattr(decoder, "SharedCode", lambda *_: code)
    Path("m.litertlm").write_bytes(bundles.language_bundle(SHAPE))
    return "m.litertlm"


@pytest.fixture
def chat(command, bundle, monkeypatch):
    """Runs a chat on typed bytes, in which the model says `said`. There, a ^ is Ctrl-C and a $ ends an answer."""

    def chat(typed, said, *options, status=0):
        def pick(*_):
            if (token := tokens.pop(0)) == model.tokenize("^")[0]:
                os.kill(os.getpid(), signal.SIGINT)
            return token

        model = nnkiln.LanguageModel(bundle)
        tokens = model.tokenize(said.replace("$", bundles.END))
        monkeypatch.setattr(Sampler, "__call__", pick)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8"))
        return command("chat", bundle, *options, status=status)

    return chat


def test_a_prompt_gets_the_answer_that_python_gets(command, bundle):
    model, options = nnkiln.LanguageModel(bundle), {"max_tokens": 9, "top_k": 20, "top_p": 0.9, "seed": 1}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()] + ["--prompt", "a", "--json"]
    for extra, pieces in (
        (["--system", "be"], model.chat("be").send("a", **options)),
        (["--raw", "--temperature=2"], model.generate("a", temperature=2, **options)),
    ):
        assert command("chat", bundle, *words, *extra).json["turns"] == [
            {"prompt": "a", "answer": "".join(pieces), "error": None}
        ]


def test_each_line_is_a_message_and_the_models_text_cannot_steer_the_terminal(chat):
    outcome = chat(b"a\nb", "one\n\ttwo\n$\x1b]0;x\x07\r\u202e日$")
    turns = chat(b"\xef\xbb\xbfa \r\n\nb\r\xc3\xa9", "$$$", "--json").json["turns"]
    assert [turn["prompt"] for turn in turns] == ["a", "b", "é"]
    assert outcome.out == "one\n\ttwo\n\\x1b]0;x\\x07\\r\\u202e日\n" and not outcome.err


@pytest.mark.unix
def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(chat):
    assert chat(b"a\nb\n", "the^and$").out == "the\nand\n"
    assert chat(b"", "the^and$", "--prompt", "a", status=130).out == "the\n"


def test_after_an_error_the_chat_goes_on_and_new_makes_room(chat):
    long = b"z" * 50 + b"\n"
    outcome = chat(long + long + b"\xff\n/new\n" + long, "one$two$", status=1)
    assert outcome.out == "one\ntwo\n"
    assert "context holds 96\nthe conversation is kept; /new starts another" in outcome.err
    assert "not valid Unicode" in outcome.err


def test_parts_that_a_chat_leaves_out_are_named(command, bundle):
    tokenizer = bundles.HUGGING_FACE, bundles.packed_tokenizer(bundles.hugging_face())
    models = ((bundles.MODEL, SHAPE.model(), name) for name in ("prefill_decode", "vision_encoder"))
    Path(bundle).write_bytes(bundles.litertlm(tokenizer, *models))
    assert "'vision_encoder' is left out" in command("chat", bundle, "--raw", "--prompt=a", "--max-tokens=1").err
    assert "no chat template" in command("chat", bundle, "--prompt=a", status=1).err


@pytest.mark.parametrize("words", ["chat --top-p 2", "chat --raw --system a", "bench --against litert"])
def test_bad_usage(command, bundle, words):
    command(*words.split(), bundle, status=2)


@pytest.mark.parametrize("words", ["chat --prompt a --max-tokens 1", "bench --rounds 1"])
def test_the_back_end_and_the_device_reach_the_model(words, command, bundle, code, monkeypatch):
    asked = []
    monkeypatch.setattr(decoder, "SharedCode", lambda _, settings: asked.append(settings) or code)
    command(*words.split(), bundle, "--backend", "opencl", "--device", "gpu")
    assert asked == [decoder.Settings("opencl", device="gpu")]


def test_bench_times_a_prompt_and_an_answer(command, bundle):
    result = command("bench", bundle, "--rounds=1", "--prompt-tokens=20", "--json").json
    assert (result["prompt_tokens"], result["answer_tokens"]) == (20, 48)
    assert result["prefill_tokens_per_second"]["median"] * result["first_token_seconds"]["median"] == pytest.approx(20)
    assert result["decode_tokens_per_second"]["median"] > 0
    assert all(words in command("bench", bundle).out for words in ("prefill of 48", "decode of 48", "first token"))
    assert "context holds 96" in command("bench", bundle, "--prompt-tokens=90", status=1).err
    assert command("bench", bundle, "--signature=decode", "--seconds=0", "--json").json["runtimes"]
