"""Finding and choosing a device."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import f32, single_op

import nnkiln
from nnkiln.backends.opencl import devices, driver
from nnkiln.backends.opencl.devices import choose_device
from nnkiln.cli import main

NEGATE = single_op("NEG", [f32(3)], f32())


def test_a_device_goes_by_number_name_or_kind():
    first = devices()[0]
    assert {choose_device(wanted) for wanted in (None, 0, "0", first.name.upper(), first.kind)} == {first}
    for wanted in (len(devices()), "no such card", -1):
        with pytest.raises(nnkiln.InputError, match=r"no OpenCL device .*\n  0: "):
            nnkiln.compile(NEGATE, "opencl", device=wanted)


def test_a_cards_number_is_a_name_and_a_small_one_is_not(monkeypatch):
    cards = replace(devices()[0], name="Arc 2"), replace(devices()[0], index=1, name="RTX 4090")
    monkeypatch.setattr(sys.modules[choose_device.__module__], "devices", lambda: cards)
    assert choose_device("4090") == choose_device("1") == cards[1]
    for wanted in ("2", 4090):
        with pytest.raises(nnkiln.InputError):
            choose_device(wanted)


def test_gpus_come_first_and_broken_platforms_are_passed_over(monkeypatch):
    cl = driver.pyopencl()

    def platform(kind, units):
        handle = SimpleNamespace(type=kind, max_compute_units=units, available=True, compiler_available=True)
        return SimpleNamespace(get_devices=lambda: [handle])

    def fail():
        raise cl.Error("no hardware")

    kinds = cl.device_type
    platforms = [
        platform(kinds.CPU, 64),
        SimpleNamespace(get_devices=fail),
        platform(kinds.GPU, 8),
        platform(kinds.GPU, 20),
    ]
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    assert [handle.max_compute_units for handle in driver.device_handles.__wrapped__()] == [20, 8, 64]


@pytest.mark.parametrize("options", [{"device": 0}, {"precision": "float16"}])
def test_other_back_ends_refuse_the_options(options):
    with pytest.raises(nnkiln.InputError, match="for the opencl back end"):
        nnkiln.compile(NEGATE, **options)


def test_inspect_lists_the_devices(capsys):
    def printed(*words, status=0):
        with pytest.raises(SystemExit, match=str(status)):
            main(["inspect", *words])
        return capsys.readouterr().out

    assert devices()[0].name in printed("--devices")
    assert [entry["name"] for entry in json.loads(printed("--devices", "--json"))["devices"]] == [
        d.name for d in devices()
    ]
    assert printed(status=2) == printed("model.tflite", "--devices", status=2) == ""
