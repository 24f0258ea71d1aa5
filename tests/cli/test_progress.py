"""A long compile says so on a terminal, and nowhere else."""

import re
import sys
import time

import pytest
from support.layers import conv

from nnkiln.backends.cpu import codegen
from nnkiln.cli import display

MODEL = conv("float", (1, 5, 5, 3), (4, 3, 3, 3))


@pytest.fixture
def slow_kernels(monkeypatch):
    generate = codegen.generate_kernel
    monkeypatch.setattr(codegen, "generate_kernel", lambda *given: time.sleep(0.3) or generate(*given))
    monkeypatch.setattr(display, "_QUIET_SECONDS", 0.1)


@pytest.fixture
def terminal(capsys, monkeypatch):
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda _: True, raising=False)


@pytest.mark.usefixtures("slow_kernels", "terminal")
def test_a_terminal_is_told_of_a_long_compile_on_a_line_that_is_then_cleared(command):
    *_, last_shown, cleared = filter(None, command("profile", MODEL, "--runs", 1).err.split("\n")[0].split("\r")[:-1])
    assert re.fullmatch(r"compiling, kernel \d+ of \d+: \d+\.\d s *", last_shown)
    assert cleared.isspace()
    assert len(cleared) >= len(last_shown.strip())


@pytest.mark.usefixtures("slow_kernels")
def test_a_log_is_not(command):
    assert "compiling" not in command("profile", MODEL, "--runs", 1).err


@pytest.mark.usefixtures("terminal")
def test_a_short_compile_shows_nothing(command, monkeypatch):
    monkeypatch.setattr(display, "_QUIET_SECONDS", 1000)
    assert "\r" not in command("profile", MODEL, "--runs", 1).err
