"""XGBoost reads trees with a team of OpenMP threads, whatever its `nthread`.

A team belongs to the thread that starts it. The caller's own would wait for ever in a forked child, for
members that the fork left behind, and elsewhere would spin on into a timing. A new thread's ends with it.
"""

from collections.abc import Callable

from autosparse.hardware.background import Value, in_background


def on_a_new_thread(action: Callable[[], Value]) -> Value:
    return in_background(action).result()
