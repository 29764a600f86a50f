"""Keeping XGBoost's OpenMP threads away from the caller's thread.

XGBoost reads trees with a team of OpenMP threads, whatever its `nthread`, and a team belongs to the thread
that starts it. On the caller's thread, the team would hang in a forked child, waiting for members that the
fork left behind, and would otherwise keep spinning during a timing. A new thread's team ends with it.
"""

from collections.abc import Callable

from autosparse.concurrency.background import Value, in_background


def on_a_new_thread(action: Callable[[], Value]) -> Value:
    return in_background(action).result()
