"""Other tiles than the expected best: that all are right, which are tried, and which `bench --tune` keeps."""

import itertools
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support import model_of, opencl, random_inputs
from support.flow import graph
from support.layers import filtered, image

import nnkiln
from nnkiln.backends.opencl import OpenClBackend, driver, tiled
from nnkiln.backends.opencl.image import launches_in
from nnkiln.backends.opencl.kernels.tiling import ranked
from nnkiln.backends.opencl.tuning import Search
from nnkiln.cli import main
from nnkiln.runtime import engine_of
from nnkiln.runtime.engine import Engine, SharedCode
from nnkiln.runtime.settings import Settings
from nnkiln.tools.bench import timing, tuning

SCHEME = "int8 per channel"


def side_by_side(*widths):
    """A convolution for each width, which makes it a problem of its own."""
    pictures = [image(SCHEME, 1, 3, width, 4) for width in widths]
    return model_of(graph(pictures, lambda b, *xs: [filtered(b, x, SCHEME, 12, (2, 2)) for x in xs]))


def tiles_of(network):
    image = engine_of(network).prepare().whole.executable.image
    return dict(launch.tiled for launch in launches_in(image.commands) if launch.tiled)


def assert_has_the_references_bytes(network, model):
    inputs = random_inputs(model, np.random.default_rng(0))
    for ours, theirs in zip(network.run(*inputs), nnkiln.compile(model, "reference").run(*inputs), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def check_tiles(backend, problem, tiles):
    """In one program, since a build takes longer than all else."""
    model = side_by_side(*range(2, 2 + len(tiles)))
    given = {replace(problem, rows=3 * width): tile for width, tile in enumerate(tiles, 2)}
    network = nnkiln.Network(Engine(SharedCode(model, Settings("opencl"), backend=backend.trying(given))))
    assert_has_the_references_bytes(network, model)
    return given, tiles_of(network)


@pytest.fixture
def problem():
    [only] = tiles_of(nnkiln.compile(side_by_side(2), "opencl"))
    return only


@pytest.mark.slow
def test_no_candidate_changes_a_quantised_byte(problem):
    """Every one of a CPU device; of a GPU's thousands, a hundred from all over the ranking."""
    tiles = ranked(problem, OpenClBackend().device)
    given, used = check_tiles(OpenClBackend(), problem, tiles[:: max(len(tiles) // 100, 1)])
    assert len(given) >= 45 and used == given


def test_the_search_soon_leaves_the_favourites_and_ends_with_the_last_candidate(problem):
    for group_items in (256, 2):
        tiles = ranked(problem, device := opencl.as_gpu(OpenClBackend().device, group_items=group_items))
        search = Search(problem, device, tiles[0])
        tried = list(itertools.islice(iter(lambda search=search: search.next([]), None), 300))
        assert tried[0] == tiles[1]
        assert len({(tile.rows, tile.columns, tile.staged) for tile in tried[:20]}) >= 10
    assert Counter(tried) == Counter(tiles[1:])


def test_a_kind_that_won_for_another_layer_comes_early(problem):
    device = opencl.as_gpu(OpenClBackend().device)
    first, *_, worst = ranked(problem, device)
    search = Search(problem, device, first)
    _, second = search.next([worst]), search.next([worst])
    assert (second.rows, second.columns, second.staged) == (worst.rows, worst.columns, worst.staged)


class Bench:
    """Runs the command for two rounds. Kernels do run, but `cost` of a tile says how long they took."""

    def __init__(self, monkeypatch, capsys, path):
        self.model, self._capsys, self._path = side_by_side(5, 9), capsys, path
        nnkiln.save(self.model, path)
        self.usual = tiles_of(nnkiln.compile(path, "opencl"))
        self.narrow, self.wide = self.usual
        self.offered = {problem: [] for problem in self.usual}
        self.cost, self.run_seconds = lambda problem, tile: 1000, {"before": 2e-3, "after": 1e-3}
        times, following = tuning._Trial.times, Search.next

        def twice(search, winners):
            problem = next(problem for problem, own in searches.items() if own is search)
            if len(self.offered[problem]) == 2:
                return None
            self.offered[problem].append(following(search, winners))
            return self.offered[problem][-1]

        def timed(contenders, seconds):
            return {name: timing.Timing((self.run_seconds[name],), 1) for name in contenders}

        searches = {}
        monkeypatch.setattr(
            tuning, "Search", lambda problem, *rest: searches.setdefault(problem, Search(problem, *rest))
        )
        monkeypatch.setattr(Search, "next", twice)
        monkeypatch.setattr(tuning, "interleave", timed)
        monkeypatch.setattr(tuning._Trial, "times", lambda t: Counter({p: self.cost(p, t.tiles[p]) for p in times(t)}))

    def __call__(self, *options, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["bench", str(self._path), "--backend", "opencl", "--tune", "--seconds", "0", *options])
        printed = self._capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed

    def any_other_is_faster(self, problem, tile):
        return 1000 if tile == self.usual[problem] else 500

    def compiled(self):
        return tiles_of(nnkiln.compile(self._path, "opencl"))


@pytest.fixture
def bench(monkeypatch, capsys, tmp_path, disk_cache):
    return Bench(monkeypatch, capsys, tmp_path / "model.tflite")


def test_a_winner_serves_the_cached_model_and_any_other_with_that_layer(bench):
    def cost(problem, tile):
        gain = 400 if problem == bench.wide else 10  # the second is within the noise
        return 1000 - gain * (tile in bench.offered[problem][1:])

    bench.cost = cost
    printed = bench()
    assert "2 tiles tried, faster ones for 0 of 2 layers" in printed.err
    assert "kept faster ones for 1 of 2 layers: 2.000 ms before, 1.000 ms after" in printed.out
    assert bench.compiled() == bench.usual | {bench.wide: bench.offered[bench.wide][1]}
    network = nnkiln.compile(other := side_by_side(9, 2), "opencl")
    assert tiles_of(network)[bench.wide] == bench.offered[bench.wide][1]
    assert_has_the_references_bytes(network, other)


def test_a_few_lucky_runs_do_not_make_a_winner(bench):
    runs = Counter()

    def cost(problem, tile):
        runs[problem, tile] += 1
        return 500 if tile != bench.usual[problem] and runs[problem, tile] < 9 else 1000

    bench.cost = cost
    result = json.loads(bench("--json").out)["tuning"]
    assert (result["tiles_tried"], result["faster_layers"], bench.compiled()) == (4, 0, bench.usual)
    assert result["seconds_after"] == result["seconds_before"]


def test_winners_go_again_if_the_whole_run_is_slower(bench):
    bench.cost, bench.run_seconds["after"] = bench.any_other_is_faster, 3e-3
    assert "faster ones for 0 of 2 layers: 2.000 ms before, 2.000 ms after" in bench().out
    assert bench.compiled() == bench.usual


@pytest.mark.parametrize("fault", ["no build", "wrong results", "groups too large"])
def test_a_candidate_that_the_driver_fails_on_costs_no_other_its_turn(fault, bench, monkeypatch):
    def is_bad(problem, tile):
        return problem == bench.narrow and tile in bench.offered[problem]

    def spoiled(schedule, writer):
        if is_bad(schedule.problem, schedule.tile):
            writer.line({"no build": "#error", "wrong results": "return;", "groups too large": ""}[fault])
        return generate(schedule, writer)

    generate, bench.cost = tiled.Tiled.generate, bench.any_other_is_faster
    monkeypatch.setattr(tiled.Tiled, "generate", spoiled)
    monkeypatch.setattr(OpenClBackend, "_too_large", lambda *given: "large" in fault and is_bad(*given[-1].tiled))
    assert "tried 4 tiles, of which the driver failed on 2" in bench().out
    assert bench.compiled() == bench.usual | {bench.wide: bench.offered[bench.wide][0]}


def test_ctrl_c_keeps_the_winners_so_far(bench):
    def cost(problem, tile):
        if len(bench.offered[problem]) == 2:
            raise KeyboardInterrupt
        return bench.any_other_is_faster(problem, tile)

    bench.cost = cost
    assert "faster tiles for 2 layers are kept" in bench(status=130).err
    assert bench.compiled() == {problem: tiles[0] for problem, tiles in bench.offered.items()}


def test_no_round_begins_after_the_time_is_up(bench, built):
    assert json.loads(bench("--tune-seconds", "0", "--json").out)["tuning"]["tiles_tried"] == 0
    assert list(map(type, built)).count(str) == 1


def test_tuning_is_refused_where_nothing_could_be_kept(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "build", None)
    assert "nothing to tune" in bench("--backend", "cpu", status=2).err
    monkeypatch.setenv("NNKILN_CACHE_DIR", str(tmp_path / "model.tflite"))
    assert "disk cache, which cannot be written" in bench(status=1).err
    monkeypatch.setenv("NNKILN_CACHE_MB", "0")
    assert "disk cache, which is off" in bench(status=1).err
