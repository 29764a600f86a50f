"""A builder whose kernels fail in every way. The measuring worker imports it."""

import os
import signal
import time

from autosparse.recipe import build_candidate

FAULTS = {2: "crash", 3: "timeout", 5: "wrong", 6: "error"}


def build(workload, config, values):
    fault = FAULTS.get(config["chunks"])
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if fault == "timeout":
        time.sleep(600)
    if fault == "error":
        raise MemoryError("no room")
    if fault == "wrong":
        values = values.copy()
        values[len(values) // 2] = 0
    return build_candidate(workload, config, values)
