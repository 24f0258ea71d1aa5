"""Makes the same calls on LiteRT's `Interpreter` and `CompiledModel` and on nnkiln's, over all their public members.

    python tools/litert_members.py

It compares results, their types and the types of exceptions, and prints each call that differs under its topic. It
fails if a public member is missing or never called, or unless those topics are just the ones that docs/litert.md lists.
"""

import dataclasses
import enum
import importlib
import inspect
import re
import sys
import warnings
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from support import const, f32, i16, i32, model_of, single_op, string, variable, weights  # noqa: E402
from support.flow import accumulator, floats, graph  # noqa: E402

from nnkiln import litert  # noqa: E402
from nnkiln.formats import serialize  # noqa: E402

MODELS = {
    # Tensor 0 is the input, 1 its negation, 2 a constant, and 3 the output.
    "chain": model_of(
        graph(
            [f32(1, 3, shape_signature=(-1, 3), name="x")],
            lambda g, x: g.apply("ADD", g.apply("NEG", x), floats(g, [1, 2, 4])),
        )
    ),
    "long": model_of(
        graph([f32(1, 3)], lambda g, x: g.apply("NEG", g.apply("ABS", g.apply("NEG", g.apply("ABS", x)))))
    ),
    "signed": accumulator(),
    "dense": single_op("FULLY_CONNECTED", [f32(1, 4), weights(f32(2, 4)), None], f32()),
    "scalar": single_op("NEG", [i32()], i32()),
    "short": single_op("ADD", [i16(2, scale=0.5), i16(2, scale=0.5)], i16(scale=1)),
    "text": single_op("GATHER", [string(2), const([1])], string()),
    "word": single_op("GATHER", [string(2), const(1)], string()),
    "kept": single_op("ADD", [f32(2), variable(f32(2))], f32()),
    "custom": single_op("CUSTOM:Mine", [f32(2)], f32(2)),
}
# Each topic starts afresh after these. A call is a line, and an expression's value is compared.
START = """
i = Interpreter(model_content=chain); i.allocate_tensors()
m = CompiledModel.from_buffer(chain); key = "<placeholder signature>"; out = m.get_signature_by_index(0)["outputs"][0]
a, b = m.create_input_buffers(0), m.create_output_buffers(0)
x = np.arange(3, dtype=np.float32).reshape(1, 3); two = np.ones(2, np.float32)
over = TensorBuffer.create_from_host_memory
"""
CALLS = {
    "Making an interpreter": """
        Interpreter(digits, num_threads=2, experimental_op_resolver_type=OpResolverType.BUILTIN_REF).num_subgraphs()
        Interpreter(Path(digits)).get_input_details()
        Interpreter(digits).experimental_compress_quantization_zero_points
        Interpreter()
        Interpreter(digits, chain)
        Interpreter("no such file")
        Interpreter(model_content=b"short")
        Interpreter(digits, num_threads=0)
        Interpreter(digits, num_threads=1.5)
        Interpreter(digits, experimental_op_resolver_type="other")
        Interpreter(digits).invoke()
        Interpreter(model_content=custom).allocate_tensors()
        InterpreterWithCustomOps(model_content=chain).get_output_details()
        [(each.name, each.value) for each in OpResolverType]
    """,
    "Running an interpreter": """
        i.set_tensor(0, x), i.invoke(), i.get_tensor(3), i.get_tensor(0), i.get_tensor(2), i.tensor(3)().copy()
        i.get_input_details(), i.get_output_details(), i.get_tensor_details(), i.get_signature_list()
        i._get_op_details(0), i._get_tensor_details(1, 0), i._safe_to_run()
        i.set_tensor(0, x.astype(float))
        i.set_tensor(0, x.T)
        i.set_tensor(9, x)
        i.get_tensor(9)
        i.get_tensor(0, 1)
        i.get_tensor_details(1)
        i._get_tensor_details(9, 0)
        i._get_op_details(9)
        view = i.tensor(0)()
        i._safe_to_run()
        i.invoke()
        del view
        i.resize_tensor_input(0, [2, 2], strict=True)
        i.resize_tensor_input(0, [[2, 3]])
        i.resize_tensor_input(0, [2, 3], strict=True), i.allocate_tensors(), i.get_output_details()
        i.set_tensor(0, np.vstack([x, x])), i.invoke(), i.get_tensor(3)
        i = ready(scalar)
        i.set_tensor(0, np.int32(2)), i.invoke(), i.get_tensor(1)
        i = ready(kept)
        i.set_tensor(0, two), i.set_tensor(1, two), i.invoke(), i.get_tensor(2)
        i.reset_all_variables(), i.get_tensor(1)
        i = ready(text)
        i.set_tensor(0, np.array(["a", "bc"])), i.invoke(), i.get_tensor(2)
        i = ready(word)
        i.set_tensor(0, np.array(["a", "bc"])), i.invoke(), i.get_tensor(2)
        i = ready(long, experimental_preserve_all_tensors=True)
        i.set_tensor(0, x), i.invoke(), i.get_tensor(1), i.get_tensor(2)
    """,
    "Signature runners": """
        i.get_signature_runner()
        i = Interpreter(model_content=signed)
        i.get_signature_list(), i._get_full_signature_list(), i.num_subgraphs()
        i.get_signature_runner("other")
        add, scaled = i.get_signature_runner("add"), SignatureRunner(i, "scaled")
        add(x=two), scaled(by=2 * two), add.get_input_details(), scaled.get_output_details()
        add(y=two)
        add()
    """,
    "Inner tensors": """
        i = ready(long)
        i.set_tensor(0, x), i.invoke(), i.get_tensor(1), i.get_tensor(2)
    """,
    "Writing a constant": """
        i = ready(bytes(bytearray(chain)))
        i.set_tensor(2, x[0])
    """,
    "Resizing features": """
        i = ready(dense)
        i.resize_tensor_input(0, [4, 2]), i.allocate_tensors()
    """,
    "Lists of operators and tensors": """
        [each["op_name"] for each in ready(dense)._get_ops_details()]
    """,
    "Unsupported operators": """
        CompiledModel.from_buffer(custom).get_num_signatures()
    """,
    "Delegates": """
        load_delegate("libmissing.so")
        Delegate("libmissing.so")
    """,
    "Registerers": """
        InterpreterWithCustomOps(["Missing"], model_content=chain).num_subgraphs()
    """,
    "Making a compiled model": """
        CompiledModel.from_file(digits).get_signature_list()
        CompiledModel.from_file("no such file")
        CompiledModel.from_buffer(b"no model at all")
        CompiledModel.from_buffer(chain, HardwareAccelerator.NPU)
        CompiledModel.from_buffer(chain, HardwareAccelerator(0))
        CompiledModel.from_buffer(chain, HardwareAccelerator.NPU | HardwareAccelerator.CPU).get_num_signatures()
        CompiledModel.from_buffer(chain, HardwareAccelerator.CPU, options=Options.create())
        CompiledModel.from_buffer(dense).is_fully_accelerated()
        options = Options(cpu_options=CpuOptions(num_threads=2, kernel_mode=CpuKernelMode.REFERENCE))
        CompiledModel.from_buffer(dense, options=options).is_fully_accelerated()
        options.hardware_accelerators, options.cpu_options, options.gpu_options, GpuOptions(enforce_f32=True)
        options.qualcomm_options.vtcm_size = options.intel_openvino_options.enable_weight_sharing = 1
        list(HardwareAccelerator.__members__.items()), list(CpuKernelMode.__members__.items()), EnvironmentOptions()
        with Environment.create(runtime_path="here") as e: m = CompiledModel.from_buffer(chain, environment=e)
        m.environment is e, e.options.runtime_path, e.close()
        e.capsule
        Environment.create("here", runtime_path="there")
        Environment.create(EnvironmentOptions(), compiler_cache_dir="there")
        with m: pass
        m.close()
    """,
    "Describing a compiled model": """
        m.get_signature_index(key), m.get_signature_index(""), m.get_signature_index("other"), m.get_num_signatures()
        m.get_input_tensor_details(key), m.get_output_tensor_details(key)
        m.get_input_buffer_requirements(0), m.get_output_buffer_requirements(0, 0)
        m.get_input_tensor_details("other")
        m.get_output_buffer_requirements(1)
        m.get_input_buffer_requirements(0, 1)
        m.create_input_buffers(1)
        m.create_input_buffer_by_name(key, "other")
        m.create_output_buffer_by_name("other", out)
        m = CompiledModel.from_buffer(signed)
        m.get_signature_list(), m.get_signature_by_index(1), m.get_output_tensor_details("scaled")
        m = CompiledModel.from_file(digits)
        m.get_input_tensor_details(key), m.get_output_tensor_details(key), m.get_output_buffer_requirements(0)
    """,
    "Running a compiled model": """
        a[0].write(x), m.run_by_index(0, a, b), b[0].read(3, np.float32)
        p, q = m.create_input_buffer_by_name(key, "x"), m.create_output_buffer_by_name(key, out)
        p.write(2 * x), m.run_by_name(key, {"x": p, "extra": p}, {out: q}), q.read(3, np.float32)
        m.run_by_name(key, {"x": p}, {})
        m.run_by_name("other", {"x": p}, {out: q})
        m.run_by_index(1, a, b)
        m.run_by_index(0, [], b)
        m.run_by_index(0, a, [over(two)])
        m.resize_input_tensor(0, [2, 4])
        m.resize_input_tensor(0, [3], strict=False), m.get_input_tensor_details(key)
        m = CompiledModel.from_buffer(chain)
        m.resize_input_tensor(0, [-2, 3])
        m.resize_input_tensor(1, [2, 3])
        m.resize_input_tensor_by_name("other", "x", [2, 3])
        m.resize_input_tensor_by_name(key, "other", [2, 3])
        m.resize_input_tensor_by_name(key, "x", [2, 3]), m.get_output_tensor_details(key)
        c, d = m.create_input_buffers(0), m.create_output_buffers(0)
        c[0].write(np.vstack([x, 2 * x])), m.run_by_index(0, c, d), d[0].read(6, np.float32), d[0].get_tensor_details()
        m.run_by_index(0, a, b), b[0].read(3, np.float32), m.get_input_tensor_details(key)
    """,
    "Tensor buffers": """
        a[0].write(two), a[0].read(2, np.float32), a[0].read(4, np.uint8), a[0].read(0, np.int32)
        a[0].get_tensor_details(), over(x).get_tensor_details(), over(x).read(3, "float32")
        a[0].write(np.zeros(4, np.float32))
        a[0].write([1.0])
        a[0].read(4, np.float32)
        a[0].read(-1, np.float32)
        a[0].read(1, "no type")
        over(np.zeros((2, 2), np.float32).T)
        a[0].destroy(), a[0].destroy()
        a[0].capsule
        a[0].read(1, np.float32)
        m.run_by_index(0, a, b)
    """,
    "Host memory": """
        memory = np.zeros(20, np.float32); odd = memory[1:4] if memory[1:].ctypes.data % 64 else memory[2:5]
        over(odd).write(x), odd
        m.run_by_index(0, [over(x)], b)
        m.run_by_index(0, [x], b)
    """,
    "Types of buffers": """
        CompiledModel.from_buffer(short).create_input_buffers(0)[0].write(np.ones(2, np.int16))
        m.run_by_index(0, [over(np.ones(3, np.int32))], b)
    """,
    "A missing input": """
        m.run_by_name(key, {}, {out: b[0]})
    """,
    "Full acceleration": """
        CompiledModel.from_buffer(scalar).is_fully_accelerated()
    """,
    "A closed model": """
        m.close(), m.get_num_signatures()
    """,
    "Capsules and paths": """
        type(a[0].capsule).__name__, type(m.environment.capsule).__name__, bool(m.environment.options.runtime_path)
    """,
    "NPU options": """
        QualcommOptions().log_level
        IntelOpenVinoOptions.PERFORMANCE_MODE.LATENCY
    """,
}
COVERED = "Interpreter SignatureRunner CompiledModel TensorBuffer Environment Options".split()  # noqa: SIM905


def of_litert():
    modules = [importlib.import_module(f"ai_edge_litert.{name}") for name in ("interpreter", "compiled_model")]
    classes = {name: value for module in modules for name, value in vars(module).items() if callable(value)}
    return {name: v for name, v in classes.items() if v.__module__.startswith("ai_edge_litert") and name[0] != "_"}


def plain(value):
    """With its type, and in a form that compares with `==`."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value).__name__, str(value.dtype), value.shape, value.tolist()
    if isinstance(value, enum.Enum):
        return type(value).__name__, value.value
    if dataclasses.is_dataclass(value):
        return type(value).__name__, plain(vars(value))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    return repr(value)


def outcomes(classes, lines):
    def ready(model, **options):
        interpreter = classes["Interpreter"](model_content=model, **options)
        interpreter.allocate_tensors()
        return interpreter

    names = {name: serialize(model) for name, model in MODELS.items()} | classes
    names |= {"np": np, "Path": Path, "ready": ready, "digits": str(ROOT / "examples/digits_int8.tflite")}
    exec(START, names)
    for line in lines:
        try:
            code = compile(line, "call", "eval")
        except SyntaxError:
            code = compile(line, "call", "exec")
        try:
            yield plain(eval(code, names))
        except Exception as error:
            assert not isinstance(error, NameError), error
            yield f"raises {next(kind for kind in type(error).__mro__ if kind.__module__ == 'builtins').__name__}"


def differences():
    """By topic: each call that differs, with LiteRT's outcome and ours."""
    theirs, ours, found = of_litert(), {name: getattr(litert, name) for name in litert.__all__}, {}
    for topic, text in CALLS.items():
        lines = [line.strip() for line in text.strip().splitlines()]
        rows = zip(lines, outcomes(theirs, lines), outcomes(ours, lines), strict=True)
        if different := [row for row in rows if row[1] != row[2]]:
            found[topic] = different
    return found


def gaps():
    """LiteRT's public names that we lack, that take other parameters here, or that no call uses."""
    used = set(re.findall(r"\w+", START + "".join(CALLS.values())))
    for name, theirs in of_litert().items():
        ours = getattr(litert, name, None)
        if ours is None or name not in used:
            yield name
        for member in (each for each in dir(theirs) if name in COVERED and not each.startswith("_")):
            both = [getattr(kind, member, None) for kind in (theirs, ours)]
            if member not in used or not (hasattr(ours, member) or member in getattr(ours, "__dataclass_fields__", ())):
                yield f"{name}.{member}"
            elif callable(both[0]) and len({tuple(inspect.signature(each).parameters) for each in both}) > 1:
                yield f"the parameters of {name}.{member}"


def documented():
    section = (ROOT / "docs/litert.md").read_text("utf-8").partition("\n## Differences\n")[2].partition("\n## ")[0]
    return set(re.findall(r"^\| ([A-Z][^|]*) \|", section, re.MULTILINE))


def main():
    warnings.simplefilter("ignore")
    found, missing = differences(), list(gaps())
    for topic, rows in found.items():
        print(topic)
        for line, theirs, ours in rows:
            print(f"    {line}\n        LiteRT: {theirs}\n        nnkiln: {ours}")
    problems = [f"missing or not called: {name}" for name in missing]
    problems += [f"differs, and is not in the docs: {topic}" for topic in found.keys() - documented()]
    problems += [f"is in the docs, and does not differ: {topic}" for topic in documented() - found.keys()]
    print("\n".join(problems) or "The docs list every difference.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
