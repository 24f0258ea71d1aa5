"""`nnkiln python` and `nnkiln switch`, in a virtual environment that has nnkiln and NumPy but no LiteRT."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
from support.environments import bare_environment
from support.manual import ROOT

from nnkiln.switching.launching import defeating_option

pytestmark = pytest.mark.unix
IS_OURS = "assert {}.__module__.startswith('nnkiln.')"
FORMS = {
    "import tflite_runtime.interpreter as tflite": "tflite.Interpreter",
    "from tflite_runtime.interpreter import load_delegate": "load_delegate",
    "from ai_edge_litert import interpreter": "interpreter.OpResolverType",
    "import ai_edge_litert.interpreter": "ai_edge_litert.interpreter.Interpreter",
    "from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator": "CompiledModel",
    "from ai_edge_litert.tensor_buffer import TensorBuffer": "TensorBuffer",
    "from ai_edge_litert.options import Options, CpuOptions": "Options",
    "import tensorflow as tf": "tf.lite.Interpreter",
    "import tensorflow": "tensorflow.lite.experimental.load_delegate",
    "import tensorflow.lite as tflite": "tflite.Interpreter",
    "import tensorflow.lite": "tensorflow.lite.experimental.OpResolverType",
    "from tensorflow import lite": "lite.Interpreter",
    "from tensorflow.lite import Interpreter": "Interpreter",
    "from tensorflow.lite.python.interpreter import Interpreter, load_delegate": "Interpreter",
    "from tensorflow.lite.python import interpreter": "interpreter.Interpreter",
    "from importlib import import_module": "import_module('tensorflow').lite.Interpreter",
    "import importlib": "importlib.import_module('tensorflow.lite.python.interpreter').Interpreter",
    "import tensorflow as tf\ndef made():\n return tf.lite.Interpreter\ndef unused():\n tf.get_logger()": "made()",
    "def start():\n global tf\n import tensorflow as tf\nstart()": "tf.lite.Interpreter",
    "class A:\n def __init__(self):\n  import tensorflow as tf\n  self._tf = tf": "A()._tf.lite.Interpreter",
}
PROBE = "try:\n import tensorflow as tf\n found = True\nexcept ImportError:\n found = False\n"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return bare_environment(tmp_path_factory.mktemp("environment"))


def run(python, *arguments, status=0, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    result = subprocess.run(
        [python, *map(str, arguments)], capture_output=True, text=True, env=environment, timeout=120
    )
    assert result.returncode == status, result.stderr
    return result.stderr if status else result.stdout.strip()


def switched(python, *arguments, **options):
    return run(python, "-m", "nnkiln", "python", *arguments, **options)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def test_every_usual_import_and_no_tensorflow_for_those_that_only_look(python, tmp_path):
    """Each form is a module of one program, and is followed by packages that would prefer a TensorFlow."""
    files = {f"form{n}.py": f"{line}\n{IS_OURS.format(name)}" for n, (line, name) in enumerate(FORMS.items())}
    files["chooser.py"] = f"{PROBE}def load():\n return tf.lite.Interpreter, tf.saved_model.load"
    files["app.py"] = f"""
        import importlib.metadata, importlib.util, runpy
        for n in range({len(FORMS)}):
            __import__(f"form{{n}}")
            assert not runpy.run_module("probe")["found"] and not runpy.run_module("chooser")["found"], n
            assert not importlib.util.find_spec("tensorflow")
        assert all(map(importlib.util.find_spec, ["ai_edge_litert", "tflite_runtime.interpreter", "tensorflow.lite"]))
        assert not importlib.util.find_spec("ai_edge_litert.missing")
        assert "ai-edge-litert" not in [each.name for each in importlib.metadata.distributions()]
        print(*map(importlib.metadata.version, ["ai-edge-litert", "tflite_runtime"]))
    """
    write(tmp_path, files | {"probe.py": PROBE})
    assert switched(python, tmp_path / "app.py") == "2.4.1 2.14.0"


def test_real_packages_keep_all_but_their_interpreters(python, tmp_path):
    theirs = "class Interpreter: pass\ndef load_delegate(): pass\nother = 1"
    files = {
        "tensorflow/__init__.py": "from tensorflow import lite\nkeras = 'real'",
        "tensorflow/lite/__init__.py": "from tensorflow.lite.python.interpreter import Interpreter",
        "tensorflow/lite/python/__init__.py": "",
        "tensorflow/lite/python/interpreter.py": theirs,
        "ai_edge_litert/__init__.py": "",
        "ai_edge_litert/interpreter.py": theirs,
        "ai_edge_litert/schema_py_generated.py": "name = 'schema'",
        "sitecustomize.py": "name = 'own'",
    }
    write(tmp_path, files)
    code = f"""{PROBE}import sitecustomize
from ai_edge_litert import interpreter, schema_py_generated as schema
{IS_OURS.format("tf.lite.Interpreter")}
{IS_OURS.format("interpreter.Interpreter")}
print(tf.keras, tf.lite.python.interpreter.other, schema.name, sitecustomize.name)"""
    assert switched(python, "-c", code, PYTHONPATH=str(tmp_path)) == "real 1 schema own"


def test_worker_processes_follow(python, tmp_path):
    program = """
        import multiprocessing, subprocess, sys

        def work():
            from ai_edge_litert.interpreter import Interpreter
            return Interpreter.__module__

        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(work))
            subprocess.run([sys.executable, "-c", "import tflite_runtime.interpreter"], check=True)
    """
    write(tmp_path, {"app.py": program})
    assert switched(python, "-m", "app", PYTHONPATH=str(tmp_path)).split() == ["nnkiln.litert.interpreter"] * 3


def test_arguments_and_the_exit_status_are_the_programs(python):
    code = "import sys; print(sys.argv[1:], 'numpy' in sys.modules, file=sys.stderr); sys.exit(7)"
    assert switched(python, "-u", "-c", code, "--help", "--", "-I", status=7) == "['--help', '--', '-I'] False\n"
    assert "with -I, Python would skip" in switched(python, "-I", "-c", "pass", status=2)


@pytest.mark.parametrize(
    ("words", "option"),
    [("-uE a.py", "-E"), ("-W ignore -S a.py", "-S"), ("-Wignore::ImportWarning a.py -I", None), ("-m app -I", None)],
)
def test_options_that_would_defeat_the_switch(words, option):
    assert defeating_option(words.split()) == option


def test_the_lasting_switch(tmp_path):
    python, code = bare_environment(tmp_path), "from tflite_runtime.interpreter import Interpreter"
    assert "No module named 'tflite_runtime'" in run(python, "-c", code, status=1)
    assert json.loads(run(python, "-m", "nnkiln", "switch", "--json"))["switched"]
    run(python, "-I", "-c", code)
    refusal = run(
        python, "-m", "nnkiln", "bench", ROOT / "examples/digits_int8.tflite", "--against", "litert", status=1
    )
    assert "LiteRT is not installed" in refusal  # rather than nnkiln against itself
    run(python, "-m", "nnkiln", "switch", "--back")
    assert "No module named 'tflite_runtime'" in run(python, "-c", code, status=1)


def test_a_system_is_not_switched_by_accident(monkeypatch, tmp_path):
    from nnkiln.switching import lasting

    for name in ("prefix", "base_prefix"):
        monkeypatch.setattr(sys, name, str(tmp_path))
    monkeypatch.setattr(lasting, "switch_file", lambda: tmp_path / "switch.pth")
    with pytest.raises(ValueError, match="no virtual environment"):
        lasting.switch_over(allows_system=False)
    lasting.switch_over(allows_system=True)
    assert [path.name for path in tmp_path.iterdir()] == ["switch.pth"]
