"""Times nnkiln against LiteRT with XNNPACK, OpenVINO and ONNX Runtime: whole calls from Python, taking turns.

    pip install -e ".[bench]"
    python benchmarks/make_models.py
    python benchmarks/speed.py --corpus FOLDER --json speed.json --chart speed.svg

It prints Markdown. A runtime counts on a model if it runs it and gives the known answers, or agrees with the reference
where there are none. The exit status is 1 if nnkiln itself does not.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import contenders
import report
from cases import BYTE_KINDS, CORPUS_HELP, FLOAT_KINDS, Case, find_cases
from contenders import OURS, PEERS
from make_models import DEFAULT_FOLDER

import nnkiln
from nnkiln.backends.cpu.host.cores import usable_cores
from nnkiln.backends.cpu.isa.choice import chosen_isa
from nnkiln.runtime import engine_of
from nnkiln.tools.bench.machine import cpu_name
from nnkiln.tools.bench.peak import peaks
from nnkiln.tools.bench.timing import interleave, wait_for_other_threads


def time_case(case: Case, names: list[str], threads: int, seconds: float, rounds: int) -> dict[str, Any]:
    calls, left_out = {}, {}
    for name in (name for name in names if contenders.takes_part(name, case)):
        inputs = case.inputs()
        try:
            call = contenders.start(name, case, inputs, threads)
            objection = case.objection(contenders.for_checking(call), inputs)
        except Exception as error:  # each runtime has errors of its own
            objection = "cannot run it"
            print(f"{name} on {case.name}: {' '.join(str(error).split())[:200]}", file=sys.stderr)
        if objection:
            left_out[name] = objection
        else:
            calls[name] = call
    timings = interleave(calls, seconds, rounds, settle=wait_for_other_threads if threads > 1 else None)
    peers = [name for name in timings if name != OURS and OURS in timings]
    return {
        "seconds": {name: vars(timing.seconds) for name, timing in timings.items()},
        "speedup": {name: vars(timings[OURS].speedup_over(timings[name])) for name in peers},
        "left_out": left_out,
    }


def measure(cases: list[Case], arguments: argparse.Namespace) -> dict[str, Any]:
    versions = {name: version for name, version in contenders.versions().items() if name in (OURS, *arguments.peers)}
    rates, rows = peaks(), []
    for case in cases:
        work = sum(op.multiply_adds for op in engine_of(nnkiln.compile(case.model, "reference")).survey.operators)
        width = "float" if case.kind in FLOAT_KINDS else "int8" if case.kind in (*BYTE_KINDS, "hybrid") else "int16"
        for threads in arguments.threads:
            print(f"{case.name}, {threads} thread(s)", file=sys.stderr)
            row = {"model": case.name, "kind": case.kind, "threads": threads, "multiply_adds": work}
            row |= time_case(case, list(versions), threads, arguments.seconds, arguments.rounds)
            if ours := row["seconds"].get(OURS):
                row["share_of_peak"] = work / ours["median"] / (rates[width] * threads)
            rows.append(row)
    machine = {"cpu": cpu_name(), "cores": usable_cores(), "instruction_set": chosen_isa().name}
    return machine | {"versions": versions, "peak": rates, "rows": rows, "means": report.means(rows)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", metavar="WORD", help="time only the models with one in their name or kind")
    parser.add_argument("--corpus", type=Path, help=CORPUS_HELP)
    parser.add_argument("--made", type=Path, default=DEFAULT_FOLDER, help="the folder that make_models.py filled")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each runtime, model and thread count")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", type=Path, help="write all figures here")
    parser.add_argument("--chart", type=Path, help="write an SVG chart of the first thread count here")
    arguments = parser.parse_args()
    if min(*arguments.threads, arguments.rounds, arguments.seconds) <= 0:
        parser.error("--threads, --rounds and --seconds must be positive")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    cases, notes = find_cases(arguments.corpus, arguments.made)
    cases = [case for case in cases if any(word in f"{case.name} {case.kind}" for word in arguments.only or [""])]
    notes += [
        f'{name} is not installed; pip install ".[bench]"' for name in {*arguments.peers} - {*contenders.versions()}
    ]
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
    if not cases:
        sys.exit("there is no model to time")
    results = measure(cases, arguments)
    print(report.markdown(results))
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    if arguments.chart:
        arguments.chart.write_text(report.chart(results, arguments.threads[0]), encoding="utf-8")
    return int(any(OURS in row["left_out"] for row in results["rows"]))


if __name__ == "__main__":
    sys.exit(main())
