"""Python, unlike C, lets any object reach any parameter. Each call then works or raises an nnkiln error."""

import contextlib
import mmap
import tempfile

import numpy as np
import pytest
from nnapi.models import F32, compiled, doubler, floats

import nnkiln
from nnkiln import nnapi

WRONG = [None, "text", -1, 0.5, 1 << 70, object(), [[1], [1, 2]], [None], b"", np.zeros((2, 2))]


@pytest.fixture(scope="module")
def calls():
    """For each kind of object, how to make one, and valid arguments for its methods."""
    finished, reference = doubler(2), nnapi.devices()[1]
    compilation, pair = compiled(finished, reference), nnapi.OperandType(F32, [2])

    def model():
        result = nnapi.Model()
        for code in (F32, F32, nnapi.OperandCode.TENSOR_QUANT8_SYMM_PER_CHANNEL):
            result.add_operand(code, [2])
        return result

    def execution(is_set):
        result = nnapi.Execution(compilation)
        if is_set:
            result.set_input(0, floats(2))
            result.set_output(0, floats(2))
        return result

    with tempfile.TemporaryFile() as file:
        file.truncate(8)
        mapping = 8, mmap.PROT_READ | mmap.PROT_WRITE, file.fileno(), 0
        memory = nnapi.Memory.from_fd(*mapping)
        yield {
            lambda: nnapi: {"Compilation": (finished, [reference]), "OperandType": (F32, [2], 0.0, 0)},
            lambda: nnapi.Memory: {"from_fd": mapping},
            lambda: nnapi.Event: {"from_sync_fence_fd": (file.fileno(),)},
            model: {
                "add_operand": (F32, [2], 0.0, 0),
                "add_constant": ([1.0], F32, 0.0, 0),
                "set_operand_value": (0, floats(2)),
                "set_operand_value_from_memory": (0, memory, 0, 8),
                "set_operand_symm_per_channel_quant_params": (2, 0, [1, 2]),
                "add_operation": (nnapi.OperationCode.RELU, [0], [1]),
                "identify_inputs_and_outputs": ([0], [1]),
            },
            lambda: finished: {"supported_operations": ([reference],), "to_graph": ([floats(2)],)},
            lambda: nnapi.Compilation(finished, [reference]): {
                "set_preference": (0,),
                "set_timeout": (1,),
                "set_caching": ("unused", bytes(32)),
            },
            lambda: compilation: {"run": (floats(2),), "preferred_memory_padding_for_input": (0,)},
            nnapi.MemoryDesc: {"add_input_role": (compilation, 0, 1.0), "set_dimensions": ([2],)},
            lambda: execution(is_set=False): {
                "set_input": (0, floats(2), pair),
                "set_output": (0, floats(2), pair),
                "set_input_from_memory": (0, memory, 0, 8, pair),
                "set_timeout": (1,),
                "set_loop_timeout": (1,),
            },
            lambda: execution(is_set=True): {"start_compute_with_dependencies": ([], 0)},
        }


@pytest.mark.unix
@pytest.mark.parametrize("wrong", WRONG, ids=lambda wrong: type(wrong).__name__)
def test_any_object_in_any_place(calls, wrong):
    for make, methods in calls.items():
        for name, valid in methods.items():
            getattr(make(), name)(*valid)
            for position in range(len(valid)):
                with contextlib.suppress(nnkiln.Error):
                    getattr(make(), name)(*valid[:position], wrong, *valid[position + 1 :])
