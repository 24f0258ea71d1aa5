"""No instruction set is chosen that this CPU has not got right, and no core that would hold up the others."""

from dataclasses import astuple

import pytest

from nnkiln.backends.cpu import machine
from nnkiln.backends.cpu.host import cores
from nnkiln.backends.cpu.host.symbols import undefined_symbols
from nnkiln.backends.cpu.isa import choice, trial
from nnkiln.codegen.llvm.isa import Dot, Isa


class Trapping(Dot):
    def accumulate(self, b, total, inputs, weights):
        b.call("llvm.trap", "void", 1)
        return total


class Forgetful(Dot):
    def accumulate(self, b, total, inputs, weights):
        return super().accumulate(b, b.binary("sub", total, total), inputs, weights)


def faulty(kind):
    return type("Faulty", (Isa,), {"name": kind.__name__.lower(), "word_dot": kind(*astuple(Isa.word_dot))})()


@pytest.fixture
def two_faulty_sets(monkeypatch, tmp_path):
    monkeypatch.delenv("NNKILN_ISA", raising=False)
    monkeypatch.setenv("NNKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NNKILN_CACHE_MB", "50")
    monkeypatch.setattr(choice, "ISAS", {isa.name: isa for isa in (faulty(Trapping), faulty(Forgetful), Isa())})


@pytest.mark.unix
@pytest.mark.usefixtures("two_faulty_sets")
def test_a_set_that_traps_or_errs_is_passed_over_and_tried_only_once(monkeypatch, capfd):
    said = "using portable, .* trapping: its instructions trap; forgetful: a sum of int16 products comes out wrong"
    for _ in ("first process", "second"):
        with pytest.warns(RuntimeWarning, match=said):
            assert choice.chosen_isa().name == "portable"
        choice._first_sound.cache_clear()
        monkeypatch.setattr(trial, "fault_of", None)
    assert capfd.readouterr() == ("", "")


@pytest.mark.usefixtures("two_faulty_sets")
def test_a_set_that_the_user_names_is_not_tried(monkeypatch):
    monkeypatch.setenv("NNKILN_ISA", "forgetful")
    assert choice.chosen_isa().name == "forgetful"


@pytest.mark.parametrize(
    "triple", ["x86_64-pc-windows-msvc", "aarch64-pc-windows-msvc", "arm64-apple-macosx14", "aarch64-unknown-linux-gnu"]
)
def test_undefined_symbols_are_read_in_each_format(triple):
    machine.llvm.initialize_all_targets()
    machine.llvm.initialize_all_asmprinters()
    target = machine.llvm.Target.from_triple(triple).create_target_machine(codemodel="small")
    body = "%y = call float @sinf(float %x)\n%z = call float @a_rather_long_name(float %y)\nret float %z"
    declared = "declare float @sinf(float)\ndeclare float @a_rather_long_name(float)"
    with machine.parsed(f"define float @f(float %x) nounwind {{\n{body}\n}}\n{declared}", target) as module:
        assert undefined_symbols(target.emit_object(module)) == {"sinf", "a_rather_long_name"}


@pytest.mark.linux
@pytest.mark.parametrize(
    ("capacities", "intels", "allowed", "threads"),
    [
        ([414] * 4 + [1024] * 4, "", range(8), 4),  # RK3588
        ([414] * 4 + [1024] * 4, "", range(3), 3),
        ([325] * 4 + [828] * 3 + [1024], "", range(8), 4),
        ([1024] * 4, "", range(4), 4),
        ([], "0-3,6", range(2, 12), 3),
        ([], "0-3", range(4, 12), 8),
        ([], "", range(6), 6),
    ],
)
def test_a_run_takes_only_the_fast_cores(capacities, intels, allowed, threads, tmp_path, monkeypatch):
    files = {f"system/cpu/cpu{core}/cpu_capacity": each for core, each in enumerate(capacities)}
    for name, text in (files | {"cpu_core/cpus": intels}).items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cores, "_DEVICES", tmp_path)
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: set(allowed))
    monkeypatch.setattr(cores, "folders_of", lambda _: ())
    assert cores.default_threads() == threads
