"""Runs a sample of the tests as Arm64 Linux under QEMU, and as Windows under Wine, on Debian 12 for x86-64.

    python tools/other_systems.py [SYSTEM...] [-- PYTEST ARGUMENTS]

The sample runs here first, and LiteRT's answers are recorded. The other systems must give those
(`support.elsewhere`). All that they need is unpacked into build/systems.

The systems are pi4, pi5 and windows. One more runs only if it is named: pi32 is 32-bit Raspberry Pi OS, on the C back
end, and needs gcc-arm-linux-gnueabihf.
"""

import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / "build" / "systems"
ANSWERS = HOME / "answers"
UNUSED = r"/(tests?|distutils|f2py|lexers|lib2to3|encodings/(cp|iso|mac)\w*\.py|pkg_resources|pydoc_data)\b"
PATIENCE = 900  # seconds, for any one command

# Pinned, so that no release breaks CI. Under Wine 8, a later Typer's pydantic does not load.
WHEELS = "click==8.1.8 flatbuffers==24.3.25 pytest==8.4.2 rich==13.7.0 typer==0.19.0"
WHEELS_64 = f"{WHEELS} llvmlite==0.50.0 pillow==11.3.0 pyyaml==6.0.2"
WINDOWS_WHEELS = f"{WHEELS_64} colorama==0.4.6 numpy==1.24.4"  # there, NumPy 1's plain integers have 32 bits
# Debian's name for the architecture, QEMU's for the core, and its part number.
BOARDS = {
    "pi4": ("arm64", "cortex-a72", 0xD08),
    "pi5": ("arm64", "cortex-a76", 0xD0B),
    "pi32": ("armhf", "cortex-a7", 0xC07),
}
ARCHITECTURES = {"arm64": ("qemu-aarch64", "aarch64-linux-gnu"), "armhf": ("qemu-arm", "arm-linux-gnueabihf")}

TESTS = [
    "tests/systems",  # which needs llvmlite
    *(f"tests/ops/test_{family}.py" for family in ("convolution", "fully_connected", "functions", "normalizations")),
    "tests/corpus/test_models.py",
]
# How many of each operator file's tests, and which of the corpus's models. An emulated compile takes seconds.
SHARES = {
    "pi4": ["--each=2", "--models=tiny_kws_int8"],
    "pi5": ["--each=2", "--models=tiny_ic_int8"],
    "pi32": ["--each=12", "--models=tiny_kws_int8,tiny_vww_int8,tiny_ic_f32", "--compiled=c"],
    "windows": ["--each=12", "--models=tiny_kws_int8,tiny_vww_int8,tiny_ic_f32"],
}
SHARES["here"] = ["--each=12", "--models=tiny_kws_int8,tiny_ic_int8,tiny_vww_int8,tiny_ic_f32", "--record"]


def call(*command: object, **variables: object) -> str:
    """What it printed. That goes through a pipe, as Python under Wine cannot write to a file that it inherits."""
    ours = {name: value for name, value in os.environ.items() if name not in ("CI", "PYTHONDONTWRITEBYTECODE")}
    environment = ours | {name: str(value) for name, value in variables.items()}
    streams = {"input": "", "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    done = subprocess.run(list(map(str, command)), cwd=ROOT, env=environment, timeout=PATIENCE, **streams)
    if done.returncode:
        sys.exit(f"{done.stdout}\n{command[0]} failed with status {done.returncode}")
    return done.stdout


def install_wheels(folder: Path, platforms: list[str], wheels: str) -> None:
    options = [f"--platform={name}" for name in platforms] + ["--python-version=3.11", "--only-binary=:all:"]
    call(sys.executable, "-m", "pip", "install", "--no-compile", "--target", folder, *options, *wheels.split())


def install_arm(folder: Path) -> None:
    """Debian's own Python and NumPy, as Raspberry Pi OS has them."""
    for each in ("lists/partial", "archives/partial"):
        (folder / "apt" / each).mkdir(parents=True)
    (folder / "apt/status").touch()
    settings = {"APT::Architecture": folder.name, "APT::Architectures": folder.name, "Acquire::Retries": 3}
    settings |= {"Dir::State::Lists": folder / "apt/lists", "Dir::State::status": folder / "apt/status"}
    apt = ["apt-get", f"-oDir::Cache={folder}/apt", *(f"-o{name}={value}" for name, value in settings.items())]
    call(*apt, "update")
    call(*apt, "install", "--yes", "--download-only", "--no-install-recommends", "python3-numpy", "libstdc++6")
    for package in (folder / "apt/archives").glob("*.deb"):
        call("dpkg", "--extract", package, folder)
    shutil.rmtree(folder / "apt")
    platforms = [f"manylinux{glibc}_aarch64" for glibc in ("_2_28", "_2_27", "2014")]
    install_wheels(folder / "wheels", *(platforms, WHEELS_64) if folder.name == "arm64" else (["any"], WHEELS))
    compile_bytecode(
        folder / "wheels", *(folder / "usr/lib" / name for name in ("python3.11", "python3/dist-packages"))
    )


def compile_bytecode(*folders: Path) -> None:
    """It is the same on any CPU, and QEMU would take ten times as long over it."""
    call("/usr/bin/python3.11", "-m", "compileall", "-qq", "-x", UNUSED, *folders)


def install_windows(folder: Path) -> None:
    call("micromamba", "create", "--yes", "--prefix", folder, "--platform=win-64", "-c", "conda-forge", "python=3.11")
    install_wheels(folder / "wheels", ["win_amd64"], WINDOWS_WHEELS)
    call("wine", "winecfg", "-v", "win10", **wine_settings(folder))


def installed(name: str) -> Path:
    folder = HOME / name
    if not (folder / "installed").exists():
        shutil.rmtree(folder, ignore_errors=True)
        (install_windows if name == "windows" else install_arm)(folder)
        (folder / "installed").touch()
    return folder


def wine_settings(folder: Path) -> dict[str, object]:
    return {"WINEPREFIX": folder / "wine", "WINEDEBUG": "-all", "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml="}


def python_on(system: str, *arguments: object) -> str:
    if system == "here":
        return call(sys.executable, *arguments)
    if system == "windows":
        folder = installed("windows")
        paths = {"WINEPATH": f"Z:{folder};Z:{folder}/Library/bin", "PYTHONPATH": f"Z:{ROOT}/src;Z:{folder}/wheels"}
        return call("wine", folder / "python.exe", *arguments, **wine_settings(folder), **paths)
    return emulated_python(BOARDS[system], list(arguments), ROOT / "src")


def emulated_python(board: tuple[str, str, int], arguments: list[object], packages: Path, **variables: object) -> str:
    architecture, core, part = board
    folder, (emulator, triple) = installed(architecture), ARCHITECTURES[architecture]
    (folder / "proc").mkdir(exist_ok=True)  # QEMU looks here first
    (folder / "proc/cpuinfo").write_text(f"processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: {part:#x}\n")
    libraries = ":".join(f"{folder}/usr/lib/{triple}/{name}" for name in ("blas", "lapack"))
    qemu = [emulator, "-L", folder, "-E", f"CC={triple}-gcc", "-cpu", core, "-E", f"LD_LIBRARY_PATH={libraries}"]
    modules = f"{packages}:{folder}/wheels:{folder}/usr/lib/python3/dist-packages"
    variables |= {"PYTHONHOME": folder / "usr", "PYTHONPATH": modules}
    return call(*qemu, folder / "usr/bin/python3.11", *arguments, **variables)


def test(system: str, chosen: list[str]) -> None:
    start, options = time.monotonic(), ["-p", "support.elsewhere", "-p", "no:cacheprovider", "--assert=plain", "-q"]
    answers = f"--answers={ANSWERS.relative_to(ROOT)}"
    sample = [*chosen, *["--record"] * (system == "here")] if chosen else [*TESTS[system == "pi32" :], *SHARES[system]]
    printed = python_on(system, "-m", "pytest", *options, answers, *sample)
    print(f"{printed}{system}: {time.monotonic() - start:.0f} s\n", flush=True)


def main(systems: list[str], chosen: list[str]) -> None:
    if unknown := set(systems) - {*BOARDS, "windows"}:
        sys.exit(f"there is no system {unknown.pop()!r}; choose among {', '.join(BOARDS)} and windows")
    shutil.rmtree(ANSWERS, ignore_errors=True)
    ANSWERS.mkdir(parents=True)
    os.environ["NNKILN_TEST_OPENCL"] = "off"
    roots = defaultdict(list)
    for system in systems:
        roots[BOARDS[system][0] if system in BOARDS else system].append(system)
    with ThreadPoolExecutor() as pool:
        recorded = pool.submit(test, "here", chosen)

        def in_turn(root: str) -> None:
            for system in roots[root]:
                installed(root)
                recorded.result()
                test(system, chosen)

        list(pool.map(in_turn, roots))


if __name__ == "__main__":
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    main(sys.argv[1:split] or ["pi4", "pi5", "windows"], sys.argv[split + 1 :])
