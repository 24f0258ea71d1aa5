"""The command that runs a target's cases. A later call repeats those that had a fault, and goes on from the last."""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import pkgutil
import sys
from collections import Counter
from functools import partial
from pathlib import Path

os.environ |= {"NNKILN_CACHE_MB": "0", "OPENBLAS_NUM_THREADS": "1"}  # before NumPy loads

from support.graphs import add_model

import nnkiln
from fuzz import runner, seeds
from nnkiln.backends.cpu.host.cores import usable_cores
from nnkiln.formats.files import replacing

_BATCHES = {"models": 5000, "graphs": 500, "nnapi_calls": 1000, "language": 1000}  # the cases of one child


def main():
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("target", choices=_BATCHES)
    parser.add_argument("count", type=int, nargs="?", default=1000, help="how many cases, with those already run")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--case", type=int, help="run just this case, in this process")
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="how many batches of cases run at once")
    parser.add_argument("--folder", type=Path, default=Path("build/fuzz"), help="for the seeds and the counts")
    options = parser.parse_args()

    if options.target == "models":
        seeds.use(options.folder / "seeds")
    target = importlib.import_module(f"fuzz.{options.target}").target
    if options.case is not None:
        return print(target(options.case))

    options.folder.mkdir(parents=True, exist_ok=True)
    path, end = options.folder / f"{options.target}-{options.first}.json", options.first + options.count
    tally = runner.Tally(**json.loads(path.read_text())) if path.exists() else runner.Tally(options.first)
    tally.outcomes = Counter(tally.outcomes)
    _import_everything()
    batch, starts = _BATCHES[options.target], range(tally.next_case, end, _BATCHES[options.target])
    batches = [tally.take_faults(), *(range(start, min(start + batch, end)) for start in starts)]
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for cases, found in zip(batches, pool.imap(partial(runner.run, target), batches), strict=True):
            tally.merge(found)
            tally.next_case = max([tally.next_case, *(case + 1 for case in cases)])
            with replacing(path) as stream:
                stream.write(json.dumps(vars(tally), indent=1).encode())
    for kind, cases in tally.faults.items():
        print(f"{kind}: {len(cases)} case(s), such as {cases[0]}\n{tally.reports[kind]}\n")
    print(f"{tally.outcomes.total():,} cases in {tally.seconds:.0f} s of CPU time")
    print(*(f"{count:9,} {outcome}" for outcome, count in tally.outcomes.most_common()), sep="\n")
    return 1 if tally.faults else 0


def _import_everything():
    """Once, rather than in each child."""
    for module in pkgutil.walk_packages(nnkiln.__path__, "nnkiln."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    nnkiln.compile(add_model(), threads=1)
    gc.freeze()


sys.exit(main())
