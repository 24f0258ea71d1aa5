"""Android's conformance cases: all of them on the reference, and a fixed sample on the rest. See conformance.py."""

import json
from collections import defaultdict

import pytest
from nnapi import conformance
from nnapi.library import ffi
from support import corpus

from nnkiln import nnapi
from nnkiln.nnapi.c.header import functions

pytestmark = pytest.mark.skipif(not conformance.CASES.exists(), reason="the conformance cases are absent")
PARTS = 8


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_every_case_on_the_reference(nn, part):
    runs = [variant for case in conformance.load_cases(part, PARTS) for variant in conformance.variants(case)]
    assert len(runs) > 1000
    assert list(conformance.failures(nn, runs, conformance.REFERENCE)) == []


def sample(count):
    """For each operation, the last variants of cases that are evenly spread over those that end in it."""
    groups = defaultdict(list)
    for case in conformance.load_cases():
        groups[case["main"]["operations"][-1]["type"]].append(case)
    assert len(groups) == len(nnapi.OperationCode)
    chosen = [case for cases in groups.values() for case in cases[:: -(-len(cases) // count)]]
    return [list(conformance.variants(case))[-1] for case in chosen]


@pytest.mark.slow
@pytest.mark.parametrize("part", range(2))
@pytest.mark.parametrize(("name", "count"), [(conformance.CPU, 4), ("nnkiln-opencl", 1)])
def test_a_sample_on_each_compiled_device(nn, name, count, part):
    assert list(conformance.failures(nn, sample(count)[part::2], name)) == []


@pytest.mark.parametrize(("field", "wrong"), [("data", "AAAAAAAAAAA="), ("dims", [1, 2])])
def test_the_runner_notices_a_wrong_answer(nn, field, wrong):
    case = next(case for case in conformance.load_cases(stop=20) if case["name"] == "add")
    case["main"]["operands"][case["main"]["outputs"][0]][field] = wrong
    assert len(list(conformance.failures(nn, [case | {"dynamic": True}], conformance.REFERENCE))) == 1


def test_the_header_and_the_library_have_androids_interface(nn):
    api = json.loads(corpus.shared("nnapi/api.json").read_text())
    ours = {function.name: f"{function.returns} {function.name}({function.parameters})" for function in functions()}
    assert ours == {name: function["signature"] for name, function in api["functions"].items()}
    assert len(ours) == 75
    assert all(getattr(nn._symbols, name) for name in ours)
    for name, members in api["enums"].items():
        assert ffi.typeof(name).relements == members
    for name, struct in api["structs"].items():
        assert [ffi.offsetof(name, field["name"]) for field in struct["fields"]] == [
            field["offset"]["lp64"] for field in struct["fields"]
        ]
