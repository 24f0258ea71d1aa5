"""Measurements that need a process of their own. `footprint.py` runs `python probes.py NAME ARGUMENT...`.

Each prints one line of JSON, and imports only what it uses, since imports are part of what is measured.
"""

import sys
import time


def megabytes(field: str, process: str = "self") -> float:
    """VmRSS is the memory in use, and VmHWM its peak. The peak that `getrusage` gives includes the parent's."""
    with open(f"/proc/{process}/status") as lines:  # noqa: PTH123 (pathlib would add to the start-up)
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def zeros_for(network):
    import numpy as np

    return [np.zeros(info.shape, info.dtype) for info in network.inputs]


def nnkiln_result(path: str) -> dict[str, float]:
    import nnkiln

    network = nnkiln.compile(path, threads=1)
    network.run(*zeros_for(network))
    return {"peak": megabytes("VmHWM")}


def litert_result(path: str) -> dict[str, float]:
    import numpy as np
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, num_threads=1)
    interpreter.allocate_tensors()
    for detail in interpreter.get_input_details():
        interpreter.set_tensor(detail["index"], np.zeros(detail["shape"], detail["dtype"]))
    interpreter.invoke()
    interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    return {"peak": megabytes("VmHWM")}


def _resized(shapes: list[tuple[int, ...]]) -> list[list[tuple[int, ...]]]:
    """The inputs' shapes for each run: of pictures, or else of sequences of tokens."""
    if len(shapes[0]) == 4:
        return [[(1 + k % 2, 96 + 8 * k, 248 - 8 * k, shapes[0][3])] for k in range(20)]
    return [[(1, length)] * len(shapes) for length in range(8, 128, 3)]


def nnkiln_sizes(path: str) -> dict[str, float]:
    import numpy as np

    import nnkiln

    network = nnkiln.compile(path, threads=1)
    for shapes in _resized([info.shape for info in network.inputs]):
        network.run(*(np.ones(shape, info.dtype) for shape, info in zip(shapes, network.inputs, strict=True)))
    return {"peak": megabytes("VmHWM")}


def litert_sizes(path: str) -> dict[str, float]:
    import numpy as np
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, num_threads=1)
    details = interpreter.get_input_details()
    for shapes in _resized([tuple(detail["shape"]) for detail in details]):
        for shape, detail in zip(shapes, details, strict=True):
            interpreter.resize_tensor_input(detail["index"], shape)
        interpreter.allocate_tensors()
        for shape, detail in zip(shapes, details, strict=True):
            interpreter.set_tensor(detail["index"], np.ones(shape, detail["dtype"]))
        interpreter.invoke()
    return {"peak": megabytes("VmHWM")}


def nnkiln_compile(path: str, threads: str) -> dict[str, float]:
    """From the file. The compiler's own modules load within this time, as OpenVINO's plug-ins do within its."""
    from nnkiln import compile

    start = time.perf_counter()
    compile(path, threads=int(threads))
    return {"seconds": time.perf_counter() - start}


def openvino_compile(path: str, threads: str) -> dict[str, float]:
    import contenders

    contenders.openvino_core()
    start = time.perf_counter()
    contenders.openvino_compile(path, int(threads))
    return {"seconds": time.perf_counter() - start}


def _gain(action, count: int) -> dict[str, float]:
    """After a tenth as many to warm up."""
    import gc

    readings = []
    for repeats in (max(count // 10, 1), count):
        for _ in range(repeats):
            action()
        gc.collect()
        readings.append(megabytes("VmRSS"))
    return {"gain": readings[1] - readings[0]}


def calls(count: str) -> dict[str, float]:
    import stacks

    import nnkiln

    network = nnkiln.compile(stacks.stack("int8", side=8, channels=16, blocks=1))
    inputs = zeros_for(network)
    return _gain(lambda: network.run(*inputs), int(count))


def rounds(count: str) -> dict[str, float]:
    """Each model is new in its weights and scales, so nothing that remembers models can hide."""
    import itertools

    import stacks

    import nnkiln

    seeds = itertools.count()

    def compile_and_drop() -> None:
        network = nnkiln.compile(stacks.stack("int8", side=4, channels=8, blocks=1, seed=next(seeds)))
        network.run(*zeros_for(network))

    return _gain(compile_and_drop, int(count))


def growth(path: str) -> dict[str, float]:
    """Of the processor's time, and net of what loading the compiler costs."""
    import stacks

    import nnkiln

    nnkiln.compile(stacks.stack("int8", side=4, channels=8, blocks=1), threads=1)
    before, start = megabytes("VmRSS"), time.process_time()
    network = nnkiln.compile(path, threads=1)
    compiled = time.process_time()
    network.run(*zeros_for(network))
    return {"compile": compiled - start, "memory": megabytes("VmHWM") - before}


if __name__ == "__main__":
    figures = globals()[sys.argv[1]](*sys.argv[2:])
    print(repr(figures).replace("'", '"'))  # JSON, without importing it
