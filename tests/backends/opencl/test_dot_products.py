"""The calls to Arm's and Khronos's dot products.

Where the device lacks an extension, the macro that announces it has clang's header declare its functions, and they are
defined here by what the specification says.
"""

from functools import partial

import pytest
from support import check, opencl
from support.layers import conv

from nnkiln.backends.opencl import devices, dialect, driver
from nnkiln.backends.opencl.devices import ARM_DOT, KHRONOS_DOT

_SUM = "{ return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }"
_PACKED_SUM = """{
  int sum = 0;
  for (int shift = 0; shift < 32; shift += 8) sum += (char)(a >> shift) * (char)(b >> shift);
  return sum;
}"""
# The macro, the function, its parameters and its body.
FUNCTIONS = {
    ARM_DOT: (ARM_DOT, "arm_dot", "char4 a, char4 b", _SUM),
    KHRONOS_DOT: (
        "__opencl_c_integer_dot_product_input_4x8bit_packed",
        "dot_4x8packed_ss_int",
        "uint a, uint b",
        _PACKED_SUM,
    ),
}


@pytest.fixture(params=FUNCTIONS)
def extension(request, monkeypatch):
    macro, name, parameters, body = FUNCTIONS[request.param]
    build = driver.build

    def with_the_function(index, code, options):
        """The definition comes last, so that the call must fit the header's declaration."""
        return build(
            index,
            f"{code}\nint __attribute__((overloadable)) {name}({parameters}) {body}",
            f"{options} -D{request.param} -D{macro}",
        )

    if request.param not in devices()[0].extensions:
        if not driver.is_pocl_wheel(0):
            pytest.skip(f"the device lacks {request.param}, and only PoCL is known to use clang's header")
        monkeypatch.setattr(driver, "build", with_the_function)
    opencl.pretend(monkeypatch, opencl.only_with(request.param))
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "is_gpu"), [("int8 per channel", False), ("uint8", True)])
def test_a_convolution_gives_the_same_bytes(extension, scheme, is_gpu, monkeypatch):
    if is_gpu:
        opencl.pretend(monkeypatch, partial(opencl.as_gpu, compute_units=1))
    check(conv(scheme, (1, 4, 3, 24), (12, 2, 2, 24)))


def test_the_function_is_what_is_called(extension, monkeypatch):
    """The plain arithmetic that stands in for it would give the same bytes, so here the call is made to go wrong."""
    name = FUNCTIONS[extension][1]
    monkeypatch.setitem(dialect._DOTS, extension, dialect._DOTS[extension].replace(f"+= {name}(", f"-= {name}("))
    with pytest.raises(AssertionError, match="opencl against reference"):
        check(conv("int8", (1, 2, 2, 8), (4, 1, 1, 8)))
