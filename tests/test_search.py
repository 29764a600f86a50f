"""The study and the space, on recorded timings: nothing here measures."""

from functools import partial
from importlib.resources import files
from itertools import chain, count, islice, repeat, takewhile

import numpy as np
import optuna
import pytest
from replay import OPS, Replay
from support import workload_of

import autosparse as asp
from autosparse.backends.configs import KNOBS, checked
from autosparse.backends.defaults import with_defaults
from autosparse.backends.space import Space
from autosparse.measure.timing import time_in_turns
from autosparse.model.cost import CostModel
from autosparse.records.cases import Case, History
from autosparse.schedule.pin import Pin
from autosparse.search import gaussian_process
from autosparse.search.sampler import _EXPLORATION_MARGIN
from autosparse.search.study import Study

WORKLOAD = workload_of(asp.load("gen:fem:side=8"), 128, threads=4)


def search(trials, pin=None, **options):
    study, asked = Study.resumed(WORKLOAD, pin or Pin(), None, **options), []
    while len(asked) < trials and (config := study.ask()):
        asked.append(config)
        study.tell(config, 1.0)
    return asked


def test_without_a_model_it_starts_with_each_format():
    first, *others = (config.format for config in search(5, model=CostModel()))
    assert (first, sorted(others)) == ("csr", ["bsr", "grouped", "sell", "ubsr"])


@pytest.mark.parametrize("sampler", ["model", "tpe", "random"])
def test_it_is_seeded_explores_and_never_repeats(sampler):
    def tried(seed):
        steps = Replay("spmv").search(sampler=sampler, seed=seed, model=CostModel())
        return [config for config, _ in islice(steps, 25)]

    first, same, other = tried(0), tried(0), tried(1)
    assert first == same != other
    assert (len(set(first)), len({config.format for config in first})) == (25, 3)


def test_it_needs_a_third_of_the_trials_of_plain_searches():
    trials = {
        sampler: sum(
            Replay(op).trials_to_reach(0.95, sampler=sampler, seed=s) for op in OPS for s in range(5)
        )
        for sampler in ("model", "tpe", "random")
    }
    assert 3 * trials["model"] <= min(trials["tpe"], trials["random"]), trials


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("model", [None, CostModel()], ids=["shipped", "blank"])
def test_it_learns_and_stops_when_no_gain_is_likely(op, model):
    replay = Replay(op)
    tried = [config for config, _ in takewhile(lambda step: step[1].expects_gain, replay.search(model=model))]
    assert len(tried) < len(replay.ratios) / 2
    assert max(map(replay.share, tried)) >= 0.95


def test_the_belief_is_that_of_a_gaussian_process():
    rng = np.random.default_rng(0)
    places, prior, seen = (
        rng.integers(0, 2, (30, 1 + len(KNOBS))),
        rng.normal(0, 0.2, 30),
        rng.normal(0, 0.2, 10),
    )
    distance = abs(places[:, None] - places) @ gaussian_process._WEIGHTS
    errors = 0.1 * (
        1 + gaussian_process._ERROR_GROWTH * np.minimum(prior - prior.min(), gaussian_process._MAX_LAG)
    )
    K = np.outer(errors, errors) * np.exp(-distance) + gaussian_process._LEVEL**2
    K += gaussian_process._SCALE**2 * np.outer(prior, prior)
    gain = np.linalg.solve(K[:10, :10] + gaussian_process._NOISE**2 * np.eye(10), K[:10])
    mean, K = prior + (seen - prior[:10]) @ gain, K - K[:10].T @ gain
    over_leader = np.eye(30) - np.eye(30)[mean[:10].argmin()]
    found = gaussian_process.GaussianProcess.of(places, prior, seen, 0.1)
    np.testing.assert_allclose(found.mean, over_leader @ mean, atol=1e-12)
    np.testing.assert_allclose(found.deviation**2, np.diag(over_leader @ K @ over_leader.T), atol=1e-8)


def test_a_real_change_promises_more_than_a_near_twin_of_the_leader():
    leader = with_defaults({"format": "sell", "slice_height": 8, "chunks": 4}, WORKLOAD)
    configs = [leader, leader.replace(chunks=8), leader.replace(order="natural", slice_height=4)]
    places = np.array([gaussian_process.coordinates_of(config) for config in configs])
    own, twin, change = gaussian_process.GaussianProcess.of(
        places, np.array([0, 0, 0.1]), [0.0], 0.08
    ).expected_gain()
    assert change > twin > 100 * own


def test_a_long_shot_is_the_better_bet_for_a_large_gain():
    safe_and_long_shot = gaussian_process.GaussianProcess(
        mean=np.array([-0.02, 0.2]), deviation=np.array([0.02, 0.15])
    )
    assert [safe_and_long_shot.expected_gain(beyond).argmax() for beyond in (0, _EXPLORATION_MARGIN)] == [
        0,
        1,
    ]


@pytest.mark.parametrize(("nodes", "is_tried"), [(100_000, True), (200, False)])
def test_it_tries_reordering_at_once_if_the_operand_leaves_the_cache(nodes, is_tried):
    workload = workload_of(asp.load(f"gen:social:nodes={nodes},degree=4"), 128)
    replay = Replay("spmm")  # in which no config reorders, so the model cannot ask for it
    model = CostModel().trained_on([History(Case.of(replay.workload), replay.ratios)])
    opening = Study.resumed(workload, Pin(), None, model=model).ask_for(7)
    assert any(config["order"] == "neighbours" for config in opening) == is_tried


def test_a_pin_leaves_only_the_schedule():
    asked = search(20, pin=Pin.of("bsr", block=(5, 2)))
    assert {(c.format, c["block_rows"], c["block_cols"]) for c in asked} == {("bsr", 5, 2)}
    assert len(asked) == 20


def test_a_small_space_is_exhausted(tmp_path):
    (tmp_path / "s.toml").write_text(
        '\ufeffformats = ["csr"]\r\n[knobs]\r\nunroll = [1, 2]\r\nblock_rows = [2, 4]\r\n'
    )
    assert sorted(config["unroll"] for config in search(20, space=tmp_path / "s.toml")) == [1, 2]


def test_the_space_is_conditional_under_any_optuna_sampler():
    study, space = optuna.create_study(sampler=optuna.samplers.RandomSampler(0)), Space(WORKLOAD, Pin())
    for _ in range(100):
        config = space.configure((trial := study.ask()).suggest_categorical)
        assert trial.params.keys() == config.keys()
        assert ("block_rows" in config) == (config.format in ("bsr", "ubsr"))
        assert ("split" in config) == (config["threads"] > 1)
        assert with_defaults(checked(config), WORKLOAD) == config


def test_every_knob_is_in_a_shipped_space():
    text = "".join(file.read_text() for file in (files("autosparse") / "search_spaces").rglob("*.toml"))
    assert [name for name in KNOBS if f"\n{name} = " not in text] == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("formats = [", "s.toml"),
        ("formats = []", "at least one"),
        ('formats = ["coo"]', "unknown format"),
        ('format = ["csr"]', "unknown key"),
        ('formats = ["csr"]\n[knobs]\ntiles = [8]', "unknown knob"),
        ('formats = ["csr"]\n[knobs]\ntile = 8', "list"),
        ('formats = ["csr"]\n[knobs]\ntile = [true]', "tile must be"),
    ],
)
def test_a_bad_space_names_the_cause(tmp_path, text, cause):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(asp.InputError, match=cause):
        Space(WORKLOAD, Pin(), tmp_path / "s.toml")


def test_timing_in_turns_sees_through_drift(monkeypatch):
    now = [0.0]

    def call(seconds):
        now[0] += seconds * (3 if 0.3 < now[0] < 0.7 else 1)

    monkeypatch.setattr("autosparse.measure.timing.perf_counter", lambda: now[0])
    slow, fast = time_in_turns([partial(call, 1.1e-4), partial(call, 1e-4)], 1.0)
    assert slow / fast == pytest.approx(1.1)
    assert now[0] == pytest.approx(1.0, abs=0.01)


@pytest.mark.parametrize(("samples", "is_loser"), [([2, 2], False), ([2] * 9, True)])
def test_a_slow_start_does_not_lose_a_trial(monkeypatch, samples, is_loser):
    monkeypatch.setattr("autosparse.measure.timing.perf_counter", partial(next, count()))
    candidate = chain(samples, repeat(1))
    seconds, pace = time_in_turns(
        [partial(next, candidate), lambda: 1],
        12,
        give_up=lambda times: times[0] > 1.25 * times[1],
        sample=lambda call: call(),
    )
    assert seconds / pace == pytest.approx(2 if is_loser else 1)
    assert next(candidate) == (2 if is_loser else 1)  # a loser is dropped early
