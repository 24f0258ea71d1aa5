"""One runtime's side of `language.py` and `language_quality.py`, in a process and an environment of its own.

    language_probes.py NAME ARGUMENT...

Each prints lines of JSON, and imports only what it uses, since imports are part of what is measured.
"""

import sys
import time

from probes import megabytes

QUESTION, ANSWER_TOKENS, CONTEXT = "Explain in a few sentences why the sky is blue.", 32, 1024
_FILLED_IN = (
    "system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
)


def _llama(path, threads):
    from llama_cpp import Llama

    return Llama(path, n_ctx=CONTEXT, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False)


def _litert_lm():
    import litert_lm

    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    return litert_lm


def _answer(runtime, path, threads, cache):
    """The pieces of a greedy answer to QUESTION, as each runtime's documentation has it done."""
    if runtime == "nnkiln":
        import nnkiln

        yield from nnkiln.LanguageModel(path, threads).chat().send(QUESTION, max_tokens=ANSWER_TOKENS, temperature=0)
    elif runtime == "llama.cpp":
        messages = [{"role": "user", "content": QUESTION}]
        options = {"max_tokens": ANSWER_TOKENS, "temperature": 0, "stream": True}
        chunks = _llama(path, threads).create_chat_completion(messages, **options)
        yield from filter(None, (chunk["choices"][0]["delta"].get("content") for chunk in chunks))
    else:
        lm = _litert_lm()
        engine = lm.Engine(path, lm.Backend.CPU(thread_count=threads), max_num_tokens=CONTEXT, cache_dir=cache)
        # Its conversations fail on this model's template, so it gets what that would write after the start token.
        with engine.create_session(apply_prompt_template=False, max_output_tokens=ANSWER_TOKENS) as session:
            session.run_prefill([_FILLED_IN])
            yield from session.run_decode_async()


def chat(runtime, path, threads, cache):
    """An empty line at the first token; then the peak memory, with that of any process that this one has started."""
    pieces = _answer(runtime, path, int(threads), cache)
    next(pieces)
    print(flush=True)
    others = sum(megabytes("VmHWM", child) for child in _children())
    list(pieces)
    yield {"peak": megabytes("VmHWM") + others}


def _children():
    import os
    from contextlib import suppress
    from pathlib import Path

    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if f"\nPPid:\t{os.getpid()}\n" in status.read_text():
                yield status.parent.name


def rounds(runtime, path, threads, cache, prompt_tokens, answer_tokens):
    """For each line of input: the tokens a second of a prompt, and of a greedy answer."""
    threads, prompt_tokens, answer_tokens = int(threads), int(prompt_tokens), int(answer_tokens)
    if runtime == "LiteRT-LM":  # by its own clock, which stops a prefill before the first token's logits
        lm, lengths = _litert_lm(), {"prefill_tokens": prompt_tokens, "decode_tokens": answer_tokens}
        backend = lm.Backend.CPU(thread_count=threads)
        with lm.Benchmark(path, backend, max_num_tokens=CONTEXT, cache_dir=cache, **lengths) as benchmark:
            for _ in sys.stdin:
                found = benchmark.run()
                yield {"prefill": found.last_prefill_tokens_per_second, "decode": found.last_decode_tokens_per_second}
        return
    logits = _logits_of_llama(path, threads) if runtime == "llama.cpp" else _logits_of_nnkiln(path, threads)
    for number, _ in enumerate(sys.stdin):
        ids, moments = [10 + number + 37 * at for at in range(prompt_tokens)], [time.perf_counter()]
        for _ in range(1 + answer_tokens):
            ids.append(int(logits(ids).argmax()))
            moments.append(time.perf_counter())
        seconds = moments[1] - moments[0], moments[-1] - moments[1]
        yield {"prefill": prompt_tokens / seconds[0], "decode": answer_tokens / seconds[1]}


def _logits_of_nnkiln(path, threads):
    import nnkiln

    return nnkiln.LanguageModel(path, threads).logits


def _logits_of_llama(path, threads):
    import llama_cpp
    import numpy as np

    model = _llama(path, threads)

    def logits(ids):
        if len(ids) != model.n_tokens + 1:
            model.reset()
        model.eval(ids[model.n_tokens :])
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))

    return logits


def tokens(path, cache):
    """LiteRT-LM's ids for each text in the JSON on standard input."""
    import json

    engine = _litert_lm().Engine(path, cache_dir=cache)
    yield [engine.tokenize(text) for text in json.load(sys.stdin)]


def transformers(folder, logits_path):
    """Saves the float logits after each id of the input's text, and gives the greedy tokens after each prompt."""
    import json

    import numpy as np
    import torch
    from transformers import AutoModelForCausalLM

    model, asked = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), json.load(sys.stdin)
    with torch.no_grad():
        np.save(logits_path, model(torch.tensor([asked["text"]])).logits[0].numpy())
        options = {"do_sample": False, "max_new_tokens": asked["count"]}
        yield [model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in asked["prompts"]]


if __name__ == "__main__":
    for result in globals()[sys.argv[1]](*sys.argv[2:]):
        import json

        print(json.dumps(result), flush=True)
