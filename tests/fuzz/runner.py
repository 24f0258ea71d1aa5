"""Runs a target's cases in forked children, with caps on memory and CPU time, so that a crash costs only its case."""

import faulthandler
import json
import os
import resource
import signal
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass, field

SPARE_BYTES = 1 << 30  # of address space, beyond what a child starts with; a target's module may have its own
CASE_SECONDS = 10


@dataclass
class Tally:
    next_case: int = 0
    seconds: float = 0.0  # of CPU time
    outcomes: Counter = field(default_factory=Counter)
    faults: dict = field(default_factory=dict)  # each kind's cases
    reports: dict = field(default_factory=dict)  # of each kind's first case

    def add(self, number, outcome, report=""):
        self.outcomes["fault" if report else outcome] += 1
        if report:
            self.faults.setdefault(outcome, []).append(number)
            self.reports.setdefault(outcome, report)

    def merge(self, other):
        self.seconds += other.seconds
        self.outcomes += other.outcomes
        for kind, cases in other.faults.items():
            self.faults.setdefault(kind, []).extend(cases)
            self.reports.setdefault(kind, other.reports[kind])

    def take_faults(self):
        """The cases that ended in a fault, which no longer count."""
        cases = sorted(case for cases in self.faults.values() for case in cases)
        self.faults, self.reports = {}, {}
        del self.outcomes["fault"]
        return cases


def cap_memory(spare_bytes):
    with open("/proc/self/statm") as status:  # noqa: PTH123
        limit = int(status.read().split()[0]) * resource.getpagesize() + spare_bytes
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def run(target, cases):
    tally = Tally()
    while cases:
        cases = cases[_run_until_a_crash(target, cases, tally) :]
    return tally


def _run_until_a_crash(target, cases, tally):
    """Returns how many cases that took."""
    with tempfile.TemporaryFile("w+") as log, tempfile.TemporaryFile("w+", errors="replace") as errors:
        if not (child := os.fork()):
            try:
                os.dup2(errors.fileno(), 2)
                _work(target, cases, log, errors)
            finally:
                os._exit(0)
        _, status, usage = os.wait4(child, 0)
        tally.seconds += usage.ru_utime + usage.ru_stime
        log.seek(0)
        done = log.readlines()
        for line in done:
            tally.add(*json.loads(line))
        if len(done) < len(cases):
            errors.seek(0)
            code, report = os.waitstatus_to_exitcode(status), errors.read()
            kind = "hang" if code == -signal.SIGPROF else f"exit with status {code}"
            place = next((line.strip() for line in report.splitlines() if "/nnkiln/" in line), "")
            tally.add(cases[len(done)], f"{kind}: {place}", report[:3000] or kind)
    return len(done) + 1


def _work(target, cases, log, errors):
    cap_memory(getattr(sys.modules[target.__module__], "SPARE_BYTES", SPARE_BYTES))
    faulthandler.enable(errors)
    faulthandler.register(signal.SIGPROF, errors, chain=True)  # whose default action then ends the process
    for number in cases:
        signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
        try:
            entry = number, target(number)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = next((frame for frame in reversed(frames) if "/nnkiln/" in frame.filename), frames[-1])
            kind = f"{type(error).__name__} in {place.name}, {os.path.basename(place.filename)}:{place.lineno}"  # noqa: PTH119
            entry = number, " ".join([kind, *getattr(error, "__notes__", ())]), traceback.format_exc(-6)[-3000:]
        print(json.dumps(entry), file=log, flush=True)
