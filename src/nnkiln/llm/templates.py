"""From the messages of a conversation to the prompt for the next answer."""

import json
import os
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from nnkiln.formats.language import LanguageSettings
from nnkiln.graph import BackendError, ModelError, limits
from nnkiln.graph.deadlines import Holding
from nnkiln.llm.extra import require
from nnkiln.runtime.locks import Turns

Messages: TypeAlias = Sequence[Mapping[str, str]]


class Affixes:
    """The older form: a prefix and a suffix for each role."""

    def __init__(self, settings: LanguageSettings) -> None:
        self._affixes, self._opening = settings.affixes, settings.opening

    def start(self) -> None:
        pass

    def prompt(self, messages: Messages) -> str:
        parts, waiting = [self._opening], ""
        for message in messages:
            if message["role"] == "system" and not any(self._affixes.get("system", ())):
                waiting = message["content"] + "\n\n"  # it goes with the first question, as in Gemma's own template
                continue
            prefix, suffix = self._affixes.get(message["role"], ("", ""))
            parts, waiting = [*parts, prefix, waiting, message["content"], suffix], ""
        return "".join(parts) + self._affixes.get("assistant", ("", ""))[0]


class Jinja:
    """A template is a program from the bundle. It runs in Jinja's sandbox, within a process that has limits."""

    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        require("jinja2")
        self._source, self._variables = source, variables
        self._helper: _Helper | None = None
        self._turns = Turns()

    def start(self) -> "_Helper":
        """Does not wait for it."""
        with Holding(self._turns.lock):
            if not (self._helper and self._helper.is_ready):
                path = [entry for entry in sys.path if entry and isinstance(entry, str)]
                self._helper = _Helper([self._source, path, limits.MAX_TEMPLATE_SECONDS, limits.MAX_TEMPLATE_BYTES])
            return self._helper

    def prompt(self, messages: Messages) -> str:
        variables = {**self._variables, "messages": messages, "add_generation_prompt": True}
        room = limits.MAX_TEMPLATE_CHARACTERS + sum(len(message["content"]) for message in messages)
        with Holding(self._turns.lock):
            answer = self.start().ask([variables, room])
        if "text" not in answer:
            problem = answer.get("problem", f"it did not come to an end within {limits.MAX_TEMPLATE_SECONDS:g} s")
            raise ModelError(f"the bundle's chat template failed: {problem}")
        return answer["text"]


class _Helper:
    def __init__(self, setup: object) -> None:
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("template_process.py"))]
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        try:  # in a session of its own, where the terminal's Ctrl-C does not reach it
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=nowhere, start_new_session=True)
        except (OSError, TypeError) as error:
            raise BackendError(f"a chat template needs a Python process of its own, but none starts: {error}") from None
        self._owner, self._is_asked = os.getpid(), False
        weakref.finalize(self, _end, self._process, self._owner)
        self._send(setup)

    @property
    def is_ready(self) -> bool:
        """Not after a fork, nor after Ctrl-C has come between a question and its answer."""
        return self._owner == os.getpid() and not self._is_asked and self._process.poll() is None

    def ask(self, question: object) -> dict[str, str]:
        """Empty if the process has ended."""
        assert self._process.stdout
        self._is_asked = True
        self._send(question)
        line = self._process.stdout.readline()
        self._is_asked = not line.endswith(b"\n")
        return {} if self._is_asked else dict(json.loads(line))

    def _send(self, value: object) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(json.dumps(value).encode() + b"\n")
            self._process.stdin.flush()


def _end(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if owner == os.getpid():
        with suppress(OSError), process:
            process.kill()
