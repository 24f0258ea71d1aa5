"""Runs a target's cases in forked children, with caps on memory and CPU time, so that a crash costs only its case."""

import faulthandler
import json
import os
import resource
import signal
import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass, field

SPARE_BYTES = 1 << 30  # of address space, beyond what a child starts with
CASE_SECONDS = 10
BATCH = 2000


@dataclass
class Tally:
    next_case: int = 0
    seconds: float = 0.0  # of CPU time
    outcomes: Counter = field(default_factory=Counter)
    faults: dict = field(default_factory=dict)  # each kind's cases
    reports: dict = field(default_factory=dict)  # of each kind's first case

    def add(self, number, outcome, report=""):
        self.next_case = number + 1
        self.outcomes["fault" if report else outcome] += 1
        if report:
            self.faults.setdefault(outcome, []).append(number)
            self.reports.setdefault(outcome, report)


def cap_memory(spare_bytes=SPARE_BYTES):
    with open("/proc/self/statm") as status:  # noqa: PTH123
        limit = int(status.read().split()[0]) * resource.getpagesize() + spare_bytes
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def run_batch(target, tally, end):
    """Go on towards the case `end`, for a batch or up to a crash."""
    cases = range(tally.next_case, min(end, tally.next_case + BATCH))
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
        for line in log:
            tally.add(*json.loads(line))
        if tally.next_case < cases.stop:
            errors.seek(0)
            code, report = os.waitstatus_to_exitcode(status), errors.read()
            kind = "hang" if code == -signal.SIGPROF else f"exit with status {code}"
            place = next((line.strip() for line in report.splitlines() if "/nnkiln/" in line), "")
            tally.add(tally.next_case, f"{kind}: {place}", report[:3000] or kind)


def _work(target, cases, log, errors):
    cap_memory()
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
