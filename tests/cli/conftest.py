import json
from dataclasses import dataclass
from pathlib import Path

import pytest

import nnkiln
from nnkiln import formats
from nnkiln.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `nnkiln` in a scratch folder. A Model among the arguments is saved first."""
    monkeypatch.chdir(tmp_path)

    def word(argument):
        if isinstance(argument, nnkiln.Model):
            formats.save(argument, "model.tflite")
            return "model.tflite"
        return str(argument)

    def command(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main([word(argument) for argument in arguments])
        outcome = Outcome(stop.value.code, *capsys.readouterr())
        assert outcome.status == status, outcome.err
        return outcome

    return command


@pytest.fixture
def examples():
    return Path(__file__).parents[2] / "examples"
