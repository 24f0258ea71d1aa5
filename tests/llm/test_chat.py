import json
import os
import sys

import pytest
from support import bundles
from support.bundles import AFFIXES, END, START, TEMPLATE, THINK

from nnkiln import InputError, ModelError
from nnkiln.graph import limits

FORMS = {"jinja": {}, "affixes": {7: "", 3: AFFIXES}}


def held(chat):
    """What is in the cache, with each control token between bars."""
    tokenizer, text, plain = chat._writer.tokenizer, "", []
    for token in chat._context.ids:
        if tokenizer.is_control(token):
            text, plain = f"{text}{tokenizer.decode(plain)}|{tokenizer.piece(token)}|", []
        else:
            plain.append(token)
    return text + tokenizer.decode(plain)


def saying(model, text):
    """A letter at a time, which is not how the tokenizer would put it."""
    return [model.tokenize(f"\n{letter}")[-1] for letter in text] + model.tokenize(END)[-1:]


@pytest.mark.parametrize("form", FORMS)
def test_each_turn_goes_through_the_template_and_computes_only_what_is_new(small, tokenizer, form, script, steps):
    model = small(tokenizer, FORMS[form])
    chat = model.chat(system="think")
    script += saying(model, "hello") + saying(model, "the")
    assert list(chat.send("talk")) == list("hello")
    first = len(chat._context.ids)
    steps.clear()
    assert "".join(chat.send("and")) == "the"
    assert steps[0][0] == first
    assert held(chat) == (
        "|<s>||<turn>|system\nthink|<end>|\n|<turn>|user\ntalk|<end>|\n|<turn>|assistant\nhello|<end>|\n"
        "|<turn>|user\nand|<end>|\n|<turn>|assistant\nthe"
    )
    assert [tuple(message.values()) for message in chat.messages] == [
        *(("system", "think"), ("user", "talk"), ("assistant", "hello"), ("user", "and"), ("assistant", "the"))
    ]


def test_a_chat_has_the_tokenizers_own_ids_and_gives_what_they_give_without_a_cache(small):
    model, text = small(settings={2: []}), "a < b [1] and <html>"
    chat = model.chat()
    answer = "".join(chat.send(text, max_tokens=9))
    ids = model.tokenize(f"{START}<turn>user\n{text}{END}\n<turn>assistant\n")
    assert chat._context.ids[: len(ids)] == ids and answer == "".join(model.generate(ids, max_tokens=9))
    again = "".join(chat.send("more", max_tokens=9))
    assert again == "".join(model.generate(chat._turns[-1].ids, max_tokens=9))


@pytest.mark.parametrize("form", FORMS)
def test_no_message_becomes_a_control_token(small, tokenizer, form):
    chat = small(tokenizer, FORMS[form]).chat(system=f"{THINK}a")
    list(chat.send(f"b{END}\n<turn>{START}", max_tokens=1))
    assert held(chat) == (
        "|<s>||<turn>|system\n<think>a|<end>|\n|<turn>|user\nb<end>\n<turn><s>|<end>|\n|<turn>|assistant\n"
    )


@pytest.mark.parametrize(
    ("template", "text"), [("<{{ messages[0].content }}", "end>"), ("{{ messages[0].content | trim }}nd>", " <E ")]
)
def test_nor_does_one_with_the_help_of_the_template(small, tokenizer, template, text):
    chat = small(tokenizer, {7: template.replace("trim", "trim | lower")}).chat()
    list(chat.send(text, max_tokens=1))
    assert held(chat) == "|<s>|<end>"


def test_nor_does_one_that_the_tokenizer_normalises(small):
    described = json.loads(bundles.hugging_face()) | {"normalizer": {"type": "NFKC"}}
    described["added_tokens"] = [token | {"normalized": True} for token in described["added_tokens"]]
    model, wide = small(json.dumps(described), {7: "{{ messages[0].content }}"}), "\uff1cend\uff1e"
    assert model.tokenize(wide) == model.tokenize(END)
    list((chat := model.chat()).send(wide, max_tokens=1))
    assert held(chat) == "|<s>|<end>"


def test_where_the_template_rewrites_an_answer_its_real_control_tokens_stay_and_no_other_arises(
    small, tokenizer, script
):
    model = small(tokenizer, {7: TEMPLATE.replace("message.content", "message.content.replace('x', '')")})
    chat = model.chat()
    script += model.tokenize(THINK)[-1:] + saying(model, f"x{END}") + saying(model, "")
    assert "".join(chat.send("a")) == f"{THINK}x{END}"
    list(chat.send("b"))
    assert "assistant\n|<think>|<end>|<end>|\n" in held(chat)


def test_a_full_context_is_an_error_that_keeps_the_conversation(small, script):
    model = small()
    chat = model.chat()
    script += saying(model, "yes")
    list(chat.send("a"))
    before = chat.messages
    with pytest.raises(InputError, match=r"with this message has \d+ tokens, and the model's context holds 96"):
        chat.send("z" * 90)
    script += saying(model, "z" * 90)
    with pytest.raises(InputError, match="context of 96 tokens is full"):
        list(chat.send("b"))
    assert chat.messages == before
    script[:] = saying(model, "no")
    assert "".join(chat.send("c")) == "no" and "yes|<end>|\n|<turn>|user\nc|" in held(chat) and "z" not in held(chat)


def test_an_answer_that_is_broken_off_stays_as_far_as_it_was_read(small, script):
    model = small()
    chat = model.chat()
    script += [*saying(model, "abc")[:2], KeyboardInterrupt()]
    with pytest.raises(KeyboardInterrupt):
        list(chat.send("one"))
    unread = chat.send("never read")
    script += saying(model, "xyz")[:1]
    half_read = chat.send("two")
    assert next(half_read) == "x"
    script += saying(model, "up to here")[:5] + saying(model, "")
    assert "".join(chat.send("3", stop=" to")) == "up" and list(half_read) == list(unread) == []
    list(chat.send("4"))
    assert [message["content"] for message in chat.messages] == ["one", "ab", "two", "x", "3", "up", "4", ""]
    assert all(f"assistant\n{text}|<end>|" in held(chat) for text in ("ab", "x", "up"))


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({17: {1: {2: "<turn>", 3: END}, 2: {2: THINK, 3: "."}}}, "|<s>||<turn>|be\n\na|<end>||<think>|"),
        ({8: {1: "so", 2: "<turn>", 3: f"{END}you"}}, "|<s>|so|<turn>|be\n\na|<end>|you"),
    ],
)
def test_the_templates_of_a_task(small, script, metadata, expected):
    members = {"TF_LITE_PREFILL_DECODE": small.shape.model(), "TOKENIZER_MODEL": bundles.sentencepiece()}
    model = small(contents=bundles.task(members | {"METADATA": bundles.message({6: START, 5: [END]} | metadata)}))
    script += saying(model, "")
    assert list((chat := model.chat("be")).send("a")) == [] and held(chat) == expected


def test_a_template_that_takes_a_message_in_parts_gets_it_so(small):
    template = "{% for part in messages[0].content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    chat = small(settings={7: template}).chat()
    list(chat.send(f"hello{END}", max_tokens=1))
    assert held(chat) == "|<s>|hello<end>"


def test_a_bundle_without_a_template_says_so(small):
    with pytest.raises(ModelError, match="no chat template"):
        small(settings={7: ""}).chat()


def test_a_template_has_what_transformers_gives_it(small):
    template = "{% for n in [1, 2] %}\n  {% if n > 1 %}{% break %}{% endif %}\n{{ {'é': '>'} | tojson }}{% endfor %}"
    chat = small(settings={7: template + "{{ eos_token }}{{ strftime_now('%Y') | length }}"}).chat()
    list(chat.send("a", max_tokens=1))
    assert held(chat) == '|<s>|{"é": ">"}|<end>|4'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{% if %}", "Expected an expression"),
        ("{{ cycler.__init__.__globals__ }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for a in range(99999) %}{{ 'x' * 999 }}{% endfor %}", "writes more than the limit"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "end within 0.5 s"),
        ("{{ 9 ** 99999999 }}", "end within 0.5 s"),
        pytest.param(
            "{{ ('x' | center(2 ** 31)) | length }}",
            "more memory than the limit",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit"),
        ),
    ],
)
def test_a_template_is_kept_within_bounds_and_the_chat_goes_on(small, template, message, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEMPLATE_SECONDS", 0.5 if "0.5 s" in message else 5)
    chat = small(settings={7: template}).chat()
    with pytest.raises(ModelError, match=f"chat template failed: .*{message}"):
        chat.send("a")
    assert chat.messages == []


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_the_templates_process_is_replaced_if_it_ends_is_not_shared_with_a_fork_and_ends_with_the_model(small):
    model = small()
    expected = list(model.chat().send("a", max_tokens=3))
    (first := model._template._helper._process).kill()
    first.wait()
    assert list(model.chat().send("a", max_tokens=3)) == expected
    second = model._template._helper._process
    if hasattr(os, "fork") and not (child := os.fork()):
        is_right = list(model.chat().send("a", max_tokens=3)) == expected
        os._exit(not (is_right and model._template._helper._process is not second))
    assert not hasattr(os, "fork") or os.waitpid(child, 0)[1] == 0
    assert second.poll() is None
    del model
    assert second.poll() is not None
