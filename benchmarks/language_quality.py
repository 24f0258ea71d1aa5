"""Checks language models against `transformers`, LiteRT and LiteRT-LM. Needs `make_language_models.py` before it.

    python benchmarks/language_quality.py [divergence] [greedy] [tokens] [forms] --made FOLDER

divergence  the mean KL divergence from the float model over a text, for nnkiln and for LiteRT on the same file
greedy      a float export gives the tokens of `transformers`
tokens      tokenising gives LiteRT-LM's ids
forms       small exports of each form give the logits of `transformers`
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from language import PROBES, Row, run_sections
from make_language_models import EXPORTER, PEERS, STEM, python_of
from make_models import DEFAULT_FOLDER, Converter

import nnkiln
from nnkiln.formats.bundles import DECODER
from nnkiln.formats.loading import find

TEXT_TOKENS, GREEDY_TOKENS = 500, 64
PROMPTS = ("Once upon a time", "def fibonacci(n):\n", "Le café de la gare, à Zürich,")
VARIED = (
    *("", " ", "  two  spaces ", "tabs\tand\r\nlines\n\n", "I'm sure they'LL", "3.14159 1,000,000 2026-12-30"),
    *(
        "naïve cafe\u0301",
        "日本語のテキスト、中文",
        "Привет, мир",
        "مرحبا بالعالم",
        "👩‍👧 🙂🇩🇪",
        "a\u00a0b\u200bc\ufeff",
    ),
    *("<|im_start|>user\nHi<|im_end|>\n", "<|im_ <s> </s>", "x = {'a': [1, 2]}  # <b>&amp;</b>", "z" * 500),
)


class Checks:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self._made, self._scratch, self._text = arguments.made, scratch, arguments.text.read_text("utf-8")

    def _bundle(self, kind: str) -> Path:
        return self._made / f"{STEM}_{kind}.litertlm"

    def _ask(self, environment: Converter, question: object, *words: object) -> Any:
        command = [python_of(environment, self._made), PROBES, *words]
        done = subprocess.run(command, input=json.dumps(question), capture_output=True, text=True, check=False)
        return sys.exit(done.stderr) if done.returncode else json.loads(done.stdout.splitlines()[-1])

    @cached_property
    def _float(self) -> tuple[list[int], np.ndarray, list[list[int]]]:
        """The text's ids, the logits of `transformers` after each, and its greedy tokens after each prompt."""
        tokenize, path = nnkiln.LanguageModel(self._bundle("int8")).tokenize, self._scratch / "logits.npy"
        ids = tokenize(self._text)[:TEXT_TOKENS]
        question = {"text": ids, "prompts": [tokenize(prompt) for prompt in self._prompts], "count": GREEDY_TOKENS}
        greedy = self._ask(EXPORTER, question, "transformers", self._made / STEM, path)
        return ids, np.load(path), greedy

    @property
    def _prompts(self) -> list[str]:
        return [*PROMPTS, self._text[:1000]]

    def divergence(self) -> Iterator[Row]:
        """Once with every token through `decode`, and once with four of five through the prefill."""
        ids, expected, _ = self._float
        for kind in ("int8", "int4"):
            for way, stride in (("decode", 1), ("prefill", 5)):
                ends = range(stride, len(ids) + 1, stride)
                runtimes = nnkiln.LanguageModel(self._bundle(kind)).logits, litert_logits(self._bundle(kind))
                ours, theirs = (
                    np.array([divergence(expected[end - 1], logits(ids[:end])) for end in ends]) for logits in runtimes
                )
                yield {
                    "weights": kind,
                    "through": way,
                    "places": len(ends),
                    "nnkiln": round(ours.mean(), 5),
                    "LiteRT": round(theirs.mean(), 5),
                    "ratio": round(ours.mean() / theirs.mean(), 3),
                    "its standard error": round((ours - theirs).std() / len(ends) ** 0.5 / theirs.mean(), 3),
                    "ratio at single places, 5% to 95%": "{:.2f} to {:.2f}".format(
                        *np.quantile(ours / theirs, [0.05, 0.95])
                    ),
                }

    def greedy(self) -> Iterator[Row]:
        model = nnkiln.LanguageModel(self._bundle("f32"))
        for prompt, ids in zip(self._prompts, self._float[2], strict=True):
            text = "".join(model.generate(prompt, max_tokens=GREEDY_TOKENS, temperature=0))
            expected = model.detokenize(ids).removesuffix("<|im_end|>").rstrip("\ufffd")
            yield {"prompt": repr(prompt[:30]), "tokens": len(ids), "same as transformers": text == expected}

    def tokens(self) -> Iterator[Row]:
        texts = [*VARIED, *self._text.splitlines(), *Path(__file__).read_text("utf-8").splitlines(keepends=True)]
        expected = self._ask(PEERS, texts, "tokens", self._bundle("int4"), self._scratch)
        ours = map(nnkiln.LanguageModel(self._bundle("int4")).tokenize, texts)
        unlike = [text for text, a, b in zip(texts, ours, expected, strict=True) if a != b]
        yield {"texts": len(texts), "tokens": sum(map(len, expected)), "unlike LiteRT-LM's": unlike}

    def forms(self) -> Iterator[Row]:
        """Going on by one token and by many, and going back."""
        for path in sorted(self._made.glob("tiny_*.litertlm")):
            model, known = nnkiln.LanguageModel(path), np.load(path.with_suffix(".npz"))
            ids, expected = known["ids"], known["logits"]
            errors = (
                abs(model.logits(ids[:n]) - expected[n - 1]).max() for n in (1, 2, 11, 12, 37, 60, 90, 30, 31, 90)
            )
            yield {"export": path.stem, "largest error": float(f"{max(errors) / abs(expected).max():.1e}")}


def divergence(expected: np.ndarray, actual: np.ndarray) -> float:
    first, second = (each - np.logaddexp.reduce(each) for each in (expected.astype(float), actual.astype(float)))
    return float(np.exp(first) @ (first - second))


def litert_logits(path: Path) -> Callable[[Sequence[int]], np.ndarray]:
    """A loop by hand over LiteRT with XNNPACK, for ids that go on from the last call's."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=find(path)[0].read(DECODER).tobytes())
    prefill, decode = map(interpreter.get_signature_runner, sorted(interpreter.get_signature_list(), reverse=True))
    caches, done = {}, 0

    def step(runner: Any, ids: Sequence[int], start: int) -> np.ndarray:
        inputs = {name: np.zeros(each["shape"], each["dtype"]) for name, each in runner.get_input_details().items()}
        inputs["tokens"][0, : len(ids)], inputs["input_pos"][: len(ids)] = ids, range(start, start + len(ids))
        inputs["mask"][...] = np.where(np.arange(inputs["mask"].shape[-1]) <= inputs["input_pos"][:, None], 0, -1e30)
        caches.update(runner(**inputs | caches))
        return caches.pop("logits", None)

    def logits(ids: Sequence[int]) -> np.ndarray:
        nonlocal done
        if len(ids) - 1 > done:
            step(prefill, ids[done:-1], done)
        done = len(ids)
        return step(decode, ids[-1:], done - 1).reshape(-1)

    return logits


SECTIONS = {check.__name__: check for check in (Checks.divergence, Checks.greedy, Checks.tokens, Checks.forms)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--made", type=Path, default=DEFAULT_FOLDER, help="what make_language_models.py filled")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("passage.txt"), help="to score")
    parser.add_argument("--json", type=Path, help="write all figures here")
    arguments = parser.parse_args()
    if not SECTIONS.keys() >= set(arguments.sections):
        parser.error(f"the sections are {', '.join(SECTIONS)}")
    with tempfile.TemporaryDirectory() as scratch:
        checks = Checks(arguments, Path(scratch))
        run_sections({name: partial(SECTIONS[name], checks) for name in arguments.sections or SECTIONS}, arguments.json)


if __name__ == "__main__":
    main()
