"""Timing libraries in turns, each in a process of its own.

A library is a function of a case and a log. It yields (name, mode, what to do before timing, call).
"""

import multiprocessing
import os
import signal
import statistics
import time
from collections import defaultdict

from autosparse.hardware.threads import allowed_threads

THREAD_COUNTS = sorted({1, allowed_threads()})
ROUNDS = 9


def seconds_per_call(call):
    for duration in (0.005, 0.01):  # the first pass wakes the threads and loads the caches
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < duration:
            call()
            calls += 1
        if elapsed > 0.1:
            break
    return elapsed / calls


def serve(library, pipe):
    calls = {}
    while request := pipe.recv():
        if request[0] == "time":
            before, call = calls[request[1]]
            if before:
                before()
            pipe.send(seconds_per_call(call))
            continue
        calls.clear()
        for number, (name, mode, *steps) in enumerate(library(*request[1:])):
            calls[name, mode, number] = steps
        pipe.send(list(calls))


class Peer:
    """A peer's process. It is stopped between its turns, so its spinning threads disturb no other."""

    def __init__(self, library):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(library, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def ask(self, *request):
        os.kill(self._process.pid, signal.SIGCONT)
        self._pipe.send(request)
        answer = self._pipe.recv()
        os.kill(self._process.pid, signal.SIGSTOP)
        return answer

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.join()


def race(case, contestants, db, rounds=ROUNDS):
    """Each library's median over alternating rounds, with the better of its thread counts."""
    variants = [(peer, key) for peer in contestants for key in peer.ask("prepare", case, db)]
    times = defaultdict(list)
    for number in range(rounds):
        for peer, key in variants:
            times[key].append(peer.ask("time", key))
        if number == 2:  # a peer that is far behind another needs no more rounds
            ours = ("tuned", "default", "function")
            lead = {
                mode: min(max(t) for (n, m, _), t in times.items() if m == mode and n not in ours)
                for name, mode, _ in times
                if name not in ours
            }
            variants = [
                (peer, key)
                for peer, key in variants
                if key[0] in ours or min(times[key]) < 1.5 * lead[key[1]]
            ]
    medians = defaultdict(list)
    for (name, mode, _), seconds in times.items():
        medians[name if mode == "prepared" else f"{name}_{mode}"].append(statistics.median(seconds))
    return {name: f"{min(seconds):.4g}" for name, seconds in medians.items()}
