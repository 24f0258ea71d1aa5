import subprocess
import sys

import pytest

SCRIPT = """
import signal, sys

class Finder:
    def find_spec(self, name, *_):
        if name == module:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                if wrapped == "True":  # as an extension module does
                    raise ImportError(name) from None
                raise

_, module, wrapped, *sys.argv[1:] = sys.argv
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Finder())
from nnkiln.cli import main
main()
"""


@pytest.mark.parametrize(("module", "wrapped"), [("typer", False), ("numpy", True), ("PIL", True)])
def test_ctrl_c_during_start_up_ends_quietly(examples, module, wrapped):
    words = [sys.executable, "-c", SCRIPT, module, str(wrapped), "run", "digits_int8.tflite", "digit.png"]
    done = subprocess.run(words, cwd=examples, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.strip()) == (130, "", "")
