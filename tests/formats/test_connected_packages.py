"""nnpackages of several models, against the models run one by one, and against onert."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support import assert_matches, const, f32, i8, i32, model_of, run_litert, single_op, u8
from support.extras import folder_of
from support.flow import accumulator, counted_loop, floats, graph

import nnkiln
from nnkiln import formats

X = np.random.default_rng(0).uniform(-3, 3, (2, 4)).astype(np.float32)
# Through its C interface: its Python one crashes on any package of several models.
ONERT = """
import ctypes, pathlib, numpy, onert
nnfw = ctypes.CDLL(str(pathlib.Path(onert.__file__).parent / "native" / "libonert.so"))
session, x, y = ctypes.c_void_p(), numpy.load("x.npy"), numpy.zeros(8, numpy.float32)
assert not nnfw.nnfw_create_session(ctypes.byref(session))
assert not nnfw.nnfw_load_model_from_file(session, b"p")
assert not nnfw.nnfw_prepare(session)
for bind, array in (nnfw.nnfw_set_input, x), (nnfw.nnfw_set_output, y):
    assert not bind(session, 0, 0, ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes))
assert not nnfw.nnfw_run(session)
numpy.save("y.npy", y)
"""


def package(folder, models, /, **fields):
    """By default a chain. Its members are TFLite and Circle files in turn."""
    kinds = [("tflite", "circle")[number % 2] for number in range(len(models))]
    manifest = {
        "major-version": "1",
        "minor-version": "3",
        "patch-version": "0",
        "models": [f"parts/m{number}.{kind}" for number, kind in enumerate(kinds)],
        "model-types": kinds,
        "configs": ["onert.cfg"],
        "pkg-inputs": ["0:0:0"],
        "pkg-outputs": [f"{len(models) - 1}:0:0"],
        "model-connect": [{"from": f"{n - 1}:0:0", "to": [f"{n}:0:0"]} for n in range(1, len(models))],
    }
    for name in ("parts", "metadata"):
        (folder / "p" / name).mkdir(parents=True)
    for name, kind, model in zip(manifest["models"], kinds, models, strict=True):
        (folder / "p" / name).write_bytes(formats.serialize(model, kind))
    manifest |= {key.replace("_", "-"): value for key, value in fields.items()}
    (folder / "p/metadata/onert.cfg").write_text("BACKENDS=cpu\n")
    (folder / "p/metadata/MANIFEST").write_text(json.dumps(manifest))
    return folder / "p"


def unary(name, x, y=None):
    return model_of(graph([x], lambda b, given: b.apply(name, given, like=y)))


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


BYTES, OTHER_BYTES = u8(2, 4, scale=0.03, zero_point=120), u8(2, 4, scale=0.5, zero_point=7)
CODES = np.rint(X / np.float32(0.03)) + 120
JOINTS = {
    "float": ([unary("NEG", f32(2, 4)), unary("ABS", f32(2, 4))], abs(X)),
    "another shape": ([unary("NEG", f32(2, 4)), unary("ABS", f32(8))], abs(X).reshape(8)),
    "quantising": ([unary("NEG", f32(2, 4)), unary("DEQUANTIZE", BYTES, f32())], (120 - CODES) * 0.03),
    "dequantising": ([unary("QUANTIZE", f32(2, 4), BYTES), unary("NEG", f32(2, 4))], (120 - CODES) * 0.03),
    "another scale": ([unary("QUANTIZE", f32(2, 4), BYTES), unary("DEQUANTIZE", OTHER_BYTES, f32())], (CODES - 7) / 2),
    "another integer": (
        [unary("QUANTIZE", f32(2, 4), BYTES), unary("DEQUANTIZE", i8(2, 4, scale=0.03), f32())],
        (CODES - 120) * 0.03,
    ),
}


@pytest.mark.parametrize("joint", JOINTS)
def test_joints(joint, tmp_path):
    path, expected = package(tmp_path, JOINTS[joint][0]), JOINTS[joint][1].astype(np.float32)
    assert_matches(nnkiln.compile(path, strict=True).run(X)[0], expected)
    nnkiln.save(nnkiln.load(path), tmp_path / "one.tflite")
    assert_matches(run_litert((tmp_path / "one.tflite").read_bytes(), [X])[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("joint", list(JOINTS)[:5])
def test_onert_agrees(joint, tmp_path):
    folder_of("onert", extra="onert")
    path = package(tmp_path, JOINTS[joint][0])
    np.save(tmp_path / "x.npy", X)
    subprocess.run([sys.executable, "-c", ONERT], cwd=tmp_path, check=True)
    assert_matches(nnkiln.compile(path, "reference").run(X)[0].reshape(-1), np.load(tmp_path / "y.npy"))


def test_branches_out_of_order_with_names_that_clash_and_other_sizes(tmp_path):
    difference = model_of(graph([f32(2, 4)] * 3, lambda b, x, y, z: b.apply("SUB", b.apply("MUL", x, y), z)))
    links = [{"from": "1:0:0", "to": ["0:0:1", "0:0:2"]}]
    ends = {"pkg_inputs": ["1:0:0", "0:0:0"], "pkg_outputs": ["1:0:0", "0:0:0"]}
    network = nnkiln.compile(package(tmp_path, [difference, unary("NEG", f32(2, 4))], model_connect=links, **ends))
    assert [each.name for each in network.inputs] == ["input_0", "0/input_0"]
    for x in (X, np.tile(X, (3, 1))):
        negated, result = network.run({"input_0": x, "0/input_0": x + 1})
        assert_matches(negated, -x)
        assert_matches(result, (x + 1) * -x + x)


def test_each_model_keeps_its_own_state_loops_and_signatures(tmp_path):
    doubling = counted_loop([f32(2)], lambda b, _, x: [b.apply("MUL", x, floats(b, 2))], count=2)
    network = nnkiln.compile(package(tmp_path, [accumulator(), doubling, accumulator()]), strict=True)
    assert [network.run([1, 1])[0].tolist() for _ in range(2)] == [[9, 14], [21, 30]]
    assert [network.signature(f"{n}/scaled").run(by=[1, 1])[0].tolist() for n in (0, 2)] == [[3, 4], [21, 30]]


def test_a_changed_manifest_is_not_served_from_the_cache(tmp_path):
    models = [unary("NEG", f32(2, 4)), unary("ABS", f32(2, 4))]
    for end, expected in enumerate([-X, abs(X)]):
        assert_matches(
            nnkiln.compile(package(tmp_path / str(end), models, pkg_outputs=[f"{end}:0:0"])).run(X)[0], expected
        )


def test_a_package_is_saved_as_its_files_and_a_single_file_has_all_entries(tmp_path):
    models = [
        replace(model, metadata={"m": b"%d" % n}, files={"f": b"x"}) for n, model in enumerate(JOINTS["float"][0])
    ]
    path = package(tmp_path, models)
    nnkiln.save(pickle.loads(pickle.dumps(nnkiln.load(path))), tmp_path / "q.zip")
    for name in ("r.nnpackage", "r.circle"):
        nnkiln.save(nnkiln.load(tmp_path / "q.zip"), tmp_path / name)
    assert files_in(tmp_path / "r.nnpackage") == files_in(path)
    single = nnkiln.load(tmp_path / "r.circle")
    assert (dict(single.metadata), list(single.files)) == ({"0/m": b"0", "1/m": b"1"}, ["0/f", "1/f"])


def test_without_connections_the_first_runs_and_all_are_kept(tmp_path):
    path = package(tmp_path, JOINTS["float"][0], pkg_inputs=[], pkg_outputs=[], model_connect=[])
    assert_matches(nnkiln.compile(path, "reference").run(X)[0], -X)
    nnkiln.save(nnkiln.load(path), tmp_path / "q.nnpackage")
    assert files_in(tmp_path / "q.nnpackage") == files_in(path)


def test_what_cannot_run_is_still_saved_whole(tmp_path):
    operands = [const([0.5]), const([[5]]), i32(2), const([[1, 1]])]
    gather = single_op("BCQ_GATHER", operands, f32(2, 3), input_hidden_size=3, axis=0)
    nnkiln.save(gather, tmp_path / "bcq.circle")
    assert (tmp_path / "bcq.circle").read_bytes() == formats.serialize(gather, "circle")
    assert nnkiln.load(tmp_path / "bcq.circle").subgraphs[0].operators[0].options == {"input_hidden_size": 3, "axis": 0}
    nnkiln.save(single_op("RUN_MODEL", [f32(1)], f32(), location="npu.tvn", signature=""), tmp_path / "p.nnpackage")
    (tmp_path / "p.nnpackage/npu.tvn").write_bytes(b"binary")
    nnkiln.save(nnkiln.load(tmp_path / "p.nnpackage"), tmp_path / "q.nnpackage")
    assert files_in(tmp_path / "q.nnpackage") == files_in(tmp_path / "p.nnpackage")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pkg_inputs": ["0:0"]}, "'0:0' where"),
        ({"pkg_inputs": [7]}, "7 where"),
        ({"pkg_inputs": "0:0:0"}, 'no list for "pkg-inputs"'),
        ({"pkg_inputs": ["2:0:0"]}, "only 2 models"),
        ({"pkg_inputs": ["0:1:0"]}, "only subgraph 0"),
        ({"pkg_outputs": ["1:0:1"]}, r"model 1 has 1 output\(s\)"),
        ({"pkg_outputs": []}, 'no "pkg-outputs"'),
        ({"pkg_inputs": ["0:0:0", "1:0:0"]}, "feeds input 0 of model 1 twice"),
        ({"model_connect": []}, "feeds nothing to input 0 of model 1"),
        ({"model_connect": [3]}, 'no list for "to"'),
        ({"model_connect": [{"to": ["1:0:0"]}]}, "None where"),
        ({"model_connect": [{"from": "1:0:0", "to": ["1:0:0"]}]}, "in a circle: 1 -> 1"),
        ({"models": ["parts/m0.tflite", "gone"]}, "model 1, 'gone': .* missing"),
        ({"models": ["parts/m0.tflite", "../p/parts/m0.tflite"]}, "no plain path"),
        ({"models": ["parts/m0.tflite"] * 1001}, "past the limit of 1,000"),
    ],
)
def test_wrong_connections_are_named(fields, message, tmp_path):
    with pytest.raises((nnkiln.ModelError, nnkiln.UnsupportedError), match=message):
        nnkiln.load(package(tmp_path, JOINTS["float"][0], **fields))


@pytest.mark.parametrize(("x", "message"), [(f32(2, 5), "differ in size"), (i32(2, 4), "cannot become")])
def test_ends_that_do_not_fit_are_named(x, message, tmp_path):
    with pytest.raises(nnkiln.ModelError, match=f"output 0 of model 0 feeds input 0 of model 1, but .* {message}"):
        nnkiln.load(package(tmp_path, [unary("NEG", f32(2, 4)), unary("NEG", x)]))
