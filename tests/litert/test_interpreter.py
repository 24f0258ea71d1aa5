"""One program, run unchanged against LiteRT's Interpreter and ours; then what only ours promises."""

import gc

import numpy as np
import pytest
from ai_edge_litert import interpreter as theirs
from numpy.testing import assert_array_equal
from support import boolean, const, f32, i8, i32, i64, model_of, single_op, string, variable, weights
from support.flow import accumulator, floats, graph
from support.graphs import block_sparse

import nnkiln
from nnkiln import litert as ours
from nnkiln.formats import serialize

pytestmark = pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning", "ignore:.*experimental_preserve_all")
X = np.arange(3, dtype=np.float32).reshape(1, 3)
# Tensors: 0 is the input, 1 its negation, 2 a constant, and 3 the output.
CHAIN = model_of(
    graph([f32(1, 3, shape_signature=(-1, 3))], lambda g, x: g.apply("ADD", g.apply("NEG", x), floats(g, [1, 2, 4])))
)


@pytest.fixture(params=[theirs, ours], ids=["litert", "nnkiln"])
def module(request):
    return request.param


def opened(module, model=CHAIN, **options):
    interpreter = module.Interpreter(model_content=serialize(model), **options)
    interpreter.allocate_tensors()
    return interpreter


def infer(interpreter, x):
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


@pytest.mark.parametrize("resolver", ["AUTO", "BUILTIN_REF"])
def test_the_usual_program(module, tmp_path, resolver):
    nnkiln.save(CHAIN, tmp_path / "m.tflite")
    resolver = module.OpResolverType[resolver]
    interpreter = module.Interpreter(str(tmp_path / "m.tflite"), num_threads=2, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    first, second = infer(interpreter, X), infer(interpreter, np.repeat(2 * X, 2, axis=1)[:, ::2])
    assert (first.tolist(), second.tolist()) == ([[1, 1, 2]], [[1, 0, 0]])
    assert_array_equal(interpreter.get_tensor(0), 2 * X)
    assert interpreter.get_tensor(2).tolist() == [1, 2, 4]


def test_resizing(module):
    interpreter = opened(module)
    interpreter.resize_tensor_input(0, [4, 3], strict=True)
    assert interpreter.get_input_details()[0]["shape"].tolist() == [4, 3]
    with pytest.raises(RuntimeError):
        interpreter.invoke()
    interpreter.allocate_tensors()
    assert interpreter.get_output_details()[0]["shape"].tolist() == [4, 3]
    assert infer(interpreter, np.tile(X, (4, 1))).tolist() == [[1, 1, 2]] * 4
    with pytest.raises(RuntimeError):
        interpreter.resize_tensor_input(0, [4, 1], strict=True)
    interpreter.resize_tensor_input(0, [2, 2, 3])
    interpreter.allocate_tensors()
    assert infer(interpreter, np.ones((2, 2, 3), np.float32)).shape == (2, 2, 3)
    interpreter.resize_tensor_input(0, [1, 2])
    with pytest.raises(RuntimeError):
        interpreter.allocate_tensors()


def test_views(module):
    interpreter = opened(module)
    x, y = interpreter.tensor(0), interpreter.tensor(3)
    x()[...] = X
    interpreter.invoke()
    assert y().tolist() == [[1, 1, 2]]
    held = y()[0, 1:]
    for step in (interpreter.invoke, interpreter.allocate_tensors, lambda: interpreter.resize_tensor_input(0, [2, 3])):
        with pytest.raises(RuntimeError, match="at least 1 reference to internal data"):
            step()
    del held
    interpreter.invoke()


@pytest.mark.parametrize(
    ("error", "step"),
    [
        (ValueError, lambda i: i.set_tensor(0, X.astype(np.float64))),
        (ValueError, lambda i: i.set_tensor(0, X.tolist())),
        (ValueError, lambda i: i.set_tensor(0, X[0])),
        (ValueError, lambda i: i.set_tensor(0, X.T)),
        (ValueError, lambda i: i.set_tensor(99, X)),
        (ValueError, lambda i: i.get_tensor(99)),
        (ValueError, lambda i: i.get_tensor(-1)),
        (ValueError, lambda i: i.get_tensor(0, subgraph_index=1)),
        (ValueError, lambda i: i.get_tensor_details(1)),
        (ValueError, lambda i: i.resize_tensor_input(0, [[1, 3]])),
        (ValueError, lambda i: i.get_signature_runner()),
        (ValueError, lambda i: i.get_signature_runner("missing")),
    ],
)
def test_misuse(module, error, step):
    with pytest.raises(error):
        step(opened(module))


def test_use_before_allocation(module):
    interpreter = module.Interpreter(model_content=serialize(CHAIN))
    for error, step in ((ValueError, lambda: interpreter.set_tensor(0, X)), (RuntimeError, interpreter.invoke)):
        with pytest.raises(error):
            step()


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"model_path": "missing.tflite"},
        {"model_content": b"not a model at all"},
        {"model_path": "m.tflite", "model_content": b"both"},
        {"model_content": serialize(CHAIN), "num_threads": 0},
        {"model_content": serialize(CHAIN), "num_threads": 1.0},
        {"model_content": serialize(CHAIN), "experimental_op_resolver_type": "fast"},
    ],
)
def test_bad_construction(module, arguments):
    with pytest.raises(ValueError):
        module.Interpreter(**arguments)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"model_content": b"short"}, "The model is not a valid Flatbuffer buffer"),
        ({"model_path": "missing"}, "Could not open 'missing'"),
        ({}, "`model_path` or `model_content` must be specified."),
        ({"model_path": "m", "num_threads": -1}, "num_threads should >= 1"),
        ({"model_path": "m", "num_threads": 4.2}, "type of num_threads should be int"),
    ],
)
def test_the_words_that_programs_look_for(module, arguments, words):
    with pytest.raises(ValueError, match=words):
        module.Interpreter(**arguments)


def test_failures_are_runtime_errors(module):
    with pytest.raises(RuntimeError, match="Mine"):
        opened(module, single_op("CUSTOM:Mine", [f32(1)], f32(1)))
    with pytest.raises(RuntimeError):
        infer(opened(module, single_op("GATHER", [const([1.0]), i32(1)], f32())), np.array([1], np.int32))


def test_an_interpreter_with_custom_ops_runs_what_it_knows_and_names_the_rest(module):
    interpreter = module.InterpreterWithCustomOps(custom_op_registerers=[], model_content=serialize(CHAIN))
    interpreter.allocate_tensors()
    assert_array_equal(infer(interpreter, X), [[1, 1, 2]])
    unknown = serialize(single_op("CUSTOM:Mine", [f32(1)], f32(1)))
    with pytest.raises(RuntimeError, match="Mine"):
        module.InterpreterWithCustomOps([lambda resolver: None], model_content=unknown).allocate_tensors()


def test_signatures_share_variables(module):
    interpreter = module.Interpreter(model_content=serialize(accumulator()))
    assert interpreter.get_signature_list() == {
        "add": {"inputs": ["x"], "outputs": ["total"]},
        "scaled": {"inputs": ["by"], "outputs": ["product"]},
    }
    add, scaled = interpreter.get_signature_runner("add"), interpreter.get_signature_runner("scaled")
    assert scaled(by=X[0, 1:])["product"].tolist() == [1, 4]
    assert add(x=X[0, 1:])["total"].tolist() == [2, 4]
    assert scaled(by=X[0, 2:])["product"].tolist() == [4, 8]
    assert scaled.get_input_details()["by"]["shape"].tolist() == [1]
    assert list(add.get_output_details()) == ["total"]
    for wrong in ({}, {"y": X[0, 1:]}, {"x": np.zeros(2)}):
        with pytest.raises(ValueError):
            add(**wrong)


def test_variable_tensors_can_be_read_set_and_reset(module):
    one = const([[1.0]])
    interpreter = opened(
        module,
        single_op(
            "RNN", [f32(1, 1), one, one, const([0.0]), variable(f32(1, 1))], f32(), fused_activation_function="NONE"
        ),
    )
    x = np.ones((1, 1), np.float32)
    assert [infer(interpreter, x).item() for _ in range(2)] == [1, 2]
    interpreter.allocate_tensors()
    assert interpreter.get_tensor(4).item() == 2
    interpreter.set_tensor(4, 9 * x)
    assert infer(interpreter, x).item() == 10
    interpreter.reset_all_variables()
    assert infer(interpreter, x).item() == 1


def test_preserving_all_tensors(module):
    interpreter = opened(module, experimental_preserve_all_tensors=True)
    infer(interpreter, X)
    assert_array_equal(interpreter.get_tensor(1), -X)
    assert len(interpreter.get_output_details()) == 1


def test_outputs_whose_shape_depends_on_data(module):
    interpreter = opened(module, single_op("WHERE", [boolean(3)], i64(1, 1)))
    for mask in ([1, 0, 1], [0, 1, 0]):
        assert_array_equal(infer(interpreter, np.array(mask, bool)), np.argwhere(mask))
        assert interpreter.get_output_details()[0]["shape"].tolist() == [sum(mask), 1]


def test_a_tensor_without_axes_comes_as_a_scalar(module):
    result = infer(opened(module, single_op("NEG", [i32()], i32())), np.int32(3))
    assert (type(result), result) == (np.int32, -3)


def test_strings(module):
    interpreter = opened(module, single_op("GATHER", [string(2), const([1])], string()))
    assert infer(interpreter, np.array(["a", "bc"])).tolist() == [b"bc"]


def test_a_string_without_axes_comes_as_an_array_and_keeps_its_null_bytes(module):
    interpreter = opened(module, single_op("GATHER", [string(2), const(1)], string()))
    assert infer(interpreter, np.array(["a", "bc"])).item(0) == b"bc"
    interpreter = opened(module, single_op("RESHAPE", [string(), const([1])], string()))
    interpreter.set_tensor(0, np.array(b"ab\0\0"))
    assert interpreter.get_tensor(0).item(0) == b"ab\0\0"


def quantized_layer():
    inputs = [i8(1, 4, scale=0.5, zero_point=-3), weights(i8(2, 4, scale=[0.25, 0.125])), None]
    return single_op("FULLY_CONNECTED", inputs, i8(scale=2, zero_point=7))


@pytest.mark.parametrize(
    "model",
    [
        CHAIN,
        quantized_layer(),
        accumulator(),
        single_op("GATHER", [string(2), i32()], string()),
        single_op("DENSIFY", [block_sparse()], f32()),
    ],
)
def test_details_are_the_same(model):
    def details(module):
        interpreter = module.Interpreter(model_content=serialize(model))
        lists = [interpreter.get_input_details(), interpreter.get_output_details(), interpreter._get_ops_details()]
        lists.append([interpreter._get_op_details(0), interpreter._get_tensor_details(1, 0)])
        lists.append(interpreter._get_full_signature_list().values())
        lists += map(interpreter.get_tensor_details, range(interpreter.num_subgraphs()))
        return [[(key, repr(value)) for key, value in entry.items()] for entries in lists for entry in entries]

    assert details(ours) == details(theirs)


def test_a_view_outlives_its_interpreter():
    interpreter = opened(ours)
    infer(interpreter, X)
    view = interpreter.tensor(3)()
    del interpreter
    gc.collect()
    assert view.tolist() == [[1, 1, 2]]


def test_what_nnkiln_cannot_give_is_said():
    interpreter = opened(ours)
    with pytest.raises(ValueError, match="it is a constant"):
        interpreter.set_tensor(2, X[0])
    with pytest.raises(ValueError, match="takes no delegate"):
        ours.load_delegate("libedgetpu.so.1")
    with pytest.raises(ValueError, match="takes no delegate"):
        ours.Delegate("libedgetpu.so.1")
    with pytest.raises(nnkiln.Error, match="takes no delegate"):
        ours.Interpreter(model_content=serialize(CHAIN), experimental_delegates=[object()])
