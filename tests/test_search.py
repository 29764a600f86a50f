"""The study, the space and the model, on made-up timings: nothing here measures."""

import math
import random
from functools import partial
from importlib.resources import files

import optuna
import pytest
from support import workload_of

import autosparse as asp
from autosparse.measure.timing import time_in_turns
from autosparse.records.queries import History
from autosparse.schedule.defaults import sensible_configs, with_defaults
from autosparse.schedule.knobs import KNOBS, checked
from autosparse.schedule.pin import Pin
from autosparse.search.model import CostModel
from autosparse.search.space import Space
from autosparse.search.study import Study

WORKLOAD = workload_of(asp.load("gen:fem:side=8"), 128, threads=4)


def made_up_ratio(config):
    """Least, at 0.5, for a config that no opening move is near."""
    distance = abs(math.log2(config["tile"] / 16)) + abs(math.log2(config["chunks"] / 16))
    distance += (config.format != "sell") * 3 + (config["prefetch"] != 32) + (config["threads"] != 4) * 3
    return 0.5 * 1.1**distance


def search(trials, seed=0, pin=None, space=None, others=()):
    pin = pin or Pin()
    study = Study(WORKLOAD, Space(WORKLOAD, pin, space), sensible_configs(WORKLOAD, pin), list(others), seed)
    asked = []
    while len(asked) < trials and (config := study.ask()):
        asked.append(config)
        study.tell(config, made_up_ratio(config))
    return asked


def random_configs(count, seed):
    space, rng = Space(WORKLOAD, Pin()), random.Random(seed)
    return [space.config_at(space.random_point(rng)) for _ in range(count)]


def test_it_starts_with_each_format_and_never_repeats():
    asked = search(40)
    assert [config.format for config in asked[:5]] == ["csr", "bsr", "sell", "ell", "grouped"]
    assert len(set(asked)) == 40
    assert asked == search(40) != search(40, seed=1)


@pytest.mark.parametrize("seed", range(3))
def test_it_beats_random_search(seed):
    guided = sorted(map(made_up_ratio, search(50, seed)))
    blind = sorted(map(made_up_ratio, random_configs(50, seed)))
    assert guided[0] == 0.5
    assert sum(guided[:10]) < 0.9 * sum(blind[:10])


def test_the_model_learns_from_other_workloads():
    history = partial(History, WORKLOAD.features, 128, "float32", 4)
    model = CostModel(
        history({}), [history({config: made_up_ratio(config) for config in random_configs(400, 0)})]
    )
    unseen = random_configs(200, 1)
    pick = unseen[model.predict(unseen).argmin()]
    assert made_up_ratio(pick) <= sorted(map(made_up_ratio, unseen))[5]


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
        config = space.suggest(trial := study.ask())
        assert trial.params.keys() == config.keys()
        assert ("block_rows" in config) == (config.format == "bsr")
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
