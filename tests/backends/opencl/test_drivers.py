"""Runs the tests of this folder again on three more drivers.

Oclgrind finds races and stray accesses. Intel's CPU runtime has half precision and Khronos's dot product, which PoCL
lacks: `.ci/run` shows how to install it. Mesa's rusticl is of the family that small boards have.
"""

import os
import platform
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support.needs import require, require_programs

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
TESTS = HERE.parents[1]
INTEL_RUNTIME = Path(sys.prefix, "intel/lib/libintelocl.so")
RUSTICL = Path("/etc/OpenCL/vendors/rusticl.icd")


def run(*command, **variables):
    """What it printed."""
    environment = os.environ | {"NNKILN_TEST_OPENCL": "", "PYTHONPATH": str(TESTS)} | variables
    finished = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def under_oclgrind(folder, *arguments):
    """Its log. It exits with 0 whatever it finds."""
    require_programs("oclgrind")
    log = folder / "oclgrind.log"
    run("oclgrind", "--data-races", "--uniform-writes", "--log", log, sys.executable, *arguments)
    return log.read_text()


@pytest.mark.parametrize("selection", ["a_contraction", "not a_contraction"])
def test_oclgrind_finds_no_race_and_no_stray_access(selection, tmp_path):
    assert under_oclgrind(tmp_path, "-m", "pytest", "-q", HERE / "test_kernels.py", "-k", selection) == ""


def test_oclgrind_finds_nothing_in_a_language_model_s_kernels(tmp_path):
    assert under_oclgrind(tmp_path, "-m", "pytest", "-q", HERE / "test_language_kernels.py", "-k", "checked") == ""


@pytest.mark.parametrize(
    ("spoiled", "finding"),
    [("barrier = lambda self: None", "data race"), ("offset = lambda self, node: '1 << 20'", "Invalid read")],
)
def test_oclgrind_would_notice(spoiled, finding, tmp_path):
    script = f"""if True:
        import numpy, nnkiln
        from support import f32, single_op
        from nnkiln.backends.opencl.writer import KernelWriter
        KernelWriter.{spoiled}
        model = single_op("SOFTMAX", [f32(1, 200)], f32(), beta=1.0)
        nnkiln.compile(model, "opencl").run(numpy.ones((1, 200), numpy.float32))
    """
    assert finding in under_oclgrind(tmp_path, "-c", script)


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="Intel's runtime is for x86-64")
def test_half_precision_and_dot_products_on_intels_runtime(tmp_path):
    require(INTEL_RUNTIME.exists(), f"Intel's OpenCL runtime is not at {INTEL_RUNTIME}")
    (tmp_path / "intel.icd").write_text(f"{INTEL_RUNTIME}\n")
    script = """if True:
        import sys, pytest
        from nnkiln.backends.opencl import devices
        assert {"cl_khr_fp16", "cl_khr_integer_dot_product"} <= set(devices()[0].extensions), devices()
        sys.exit(pytest.main(sys.argv[1:]))
    """
    files = [HERE / f"test_{name}.py" for name in ("half_precision", "dot_products", "float_arithmetic")]
    printed = run(sys.executable, "-c", script, "-q", *files, "-k", "not cl_arm", OCL_ICD_VENDORS=str(tmp_path))
    assert "skipped" not in printed


def on_rusticl(script, *arguments, **variables):
    require(RUSTICL.exists(), f"Mesa's OpenCL (mesa-opencl-icd) is not at {RUSTICL}")
    settings = {"RUSTICL_ENABLE": "llvmpipe", "LP_CL": "1", "OCL_ICD_VENDORS": str(RUSTICL), "PYOPENCL_NO_CACHE": "1"}
    check = "from nnkiln.backends.opencl import devices; assert devices()[0].platform == 'rusticl', devices()\n"
    return run(sys.executable, "-c", check + textwrap.dedent(script), *arguments, **settings, **variables)


def test_quantized_operators_are_exact_on_rusticl():
    files = [TESTS / f"ops/test_{name}.py" for name in ("fully_connected", "functions", "overflow", "padding")]
    sample = "without_bias and int or zero_point or ties_and_equal or product_saturates or end_of_int32"
    assert "passed" in on_rusticl("import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))", "-q", *files, "-k", sample)


def test_loops_that_llvmpipe_would_cut_short_run_on_the_cpu():
    script = """
        import warnings, numpy, nnkiln
        from support import const, i8, single_op

        warnings.simplefilter("ignore", nnkiln.FallbackWarning)
        for side in (100, 4000):
            picture = i8(1, 3000, side, 1, scale=1)
            network = nnkiln.compile(single_op("MEAN", [picture, const([1, 2])], i8(scale=1)), "opencl")
            print(network.placement[0].backend, network.run(numpy.full(picture.shape, 127, "int8"))[0].item())
    """
    assert on_rusticl(script).split() == ["opencl", "127", "cpu", "127"]


def test_a_driver_that_miscompiles_is_refused_and_asked_once(tmp_path):
    script = """
        import nnkiln
        from nnkiln.codegen.c import arithmetic
        from nnkiln.backends.opencl import driver
        from support import i32, single_op

        apply, build, builds = arithmetic.apply, driver.build, []
        arithmetic.apply = lambda dialect, node, args: args[0] if node.op.name == "ABS" else apply(dialect, node, args)
        driver.build = lambda *given: builds.append(given) or build(*given)
        for _ in range(2):
            builds.clear()
            try:
                nnkiln.compile(single_op("NEG", [i32(3)], i32()), "opencl")
            except nnkiln.BackendError as error:
                print("built" if builds else "known", error)
    """
    printed = "".join(on_rusticl(script, NNKILN_CACHE_MB="10", NNKILN_CACHE_DIR=str(tmp_path)) for _ in range(2))
    refusal = r'(\w+) .*rusticl.*wrong result for \w+ in a known-answer check.*backend="cpu"'
    assert re.findall(refusal, printed) == ["built", "known", "known", "known"]
