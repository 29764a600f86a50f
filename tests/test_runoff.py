"""The run-off's rules, on made-up timings."""

import os
import subprocess
import sys
import time
from itertools import count

import numpy as np
import pytest
from support import workload_of

import autosparse as asp
from autosparse.backends import backend_for
from autosparse.measure import runoff
from autosparse.measure.timing import typical_times


def ranked(true_times, noise, rounds, incumbents, seed=0):
    times = np.random.default_rng(seed).lognormal(np.log(true_times), noise, (rounds, len(true_times)))
    return runoff.ranking(times, typical_times(times), incumbents)


@pytest.mark.parametrize("noise", [0.003, 0.05, 0.2])
def test_luck_does_not_unseat_the_incumbent(noise):
    winners = [ranked([1.0] + [1.01] * 6, noise, 40, [0], seed)[0] for seed in range(100)]
    assert winners.count(0) >= 97


@pytest.mark.parametrize(
    ("times", "noise", "rounds", "incumbents", "expected"),
    [
        ([1, 0.97, 0.9], 0.01, 40, [0], [2, 1, 0]),
        ([1, 0.97, 1.5], 0.15, 200, [0], [0, 1, 2]),
        ([1, 0.97, 0.9], 0, 1, [0], [2, 0, 1]),  # one round has no spread to go by
        ([1, 0.8, 0.795], 0, 40, [0, 1], [1, 2, 0]),  # an earlier winner stays
        ([1, 1.1, 0.995], 0, 40, [0, 1], [0, 2, 1]),  # unless the default is now faster
    ],
)
def test_the_ranking(times, noise, rounds, incumbents, expected):
    assert ranked(times, noise, rounds, incumbents) == expected


@pytest.mark.parametrize(
    ("disturbed", "rounds_made", "kept"),
    [((), 9, range(9)), (range(2, 8), 15, [0, 1, *range(8, 15)]), (range(2, 99), 19, range(19))],
)
def test_disturbed_rounds_are_made_again(monkeypatch, disturbed, rounds_made, kept):
    clock, numbers = {"now": 0, "waited": 0}, count()

    def time_round():
        number = next(numbers)
        clock["now"] += 1
        clock["waited"] += 0.3 if number in disturbed else 0.01
        return [number]

    monkeypatch.setattr(runoff, "perf_counter", lambda: clock["now"])
    monkeypatch.setattr(runoff, "seconds_waiting_for_a_core", lambda: clock["waited"])
    assert runoff.undisturbed_rounds(time_round, 10, 20).ravel().tolist() == list(kept)
    assert next(numbers) == rounds_made


def test_a_process_on_the_same_core_shows():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        before, started = runoff.seconds_waiting_for_a_core(), time.thread_time()
        while time.thread_time() < started + 0.1:
            pass
        assert runoff.seconds_waiting_for_a_core() - before > 0.02
    finally:
        rival.kill()
        rival.wait()
        os.sched_setaffinity(0, allowed)


def test_spmv_is_timed_on_a_vector_that_was_just_written():
    workload = workload_of(asp.load("gen:fem:side=3"))
    bench, seen = backend_for(workload.device).bench(workload, 0), []
    [vector] = bench.check.operands
    first = vector[0]

    def call():
        seen.append(vector[0])
        vector[0] = 0

    bench.sample(call)
    assert len(seen) > 1 and set(seen) == {first}
