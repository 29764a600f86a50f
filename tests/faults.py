"""A bench whose kernels fail in every way. The measuring worker imports it."""

import os
import signal
import time

from autosparse.backends.cpu.bench import CpuBench
from autosparse.backends.defaults import default_config

FAULTS = {2: "crash", 3: "timeout", 5: "wrong", 6: "error", 9: "crash"}


class FaultyBench(CpuBench):
    def __init__(self, workload, seed, formats):
        super().__init__(workload, default_config(workload), seed)

    def candidate(self, config, values):
        fault = FAULTS.get(config["chunks"])
        if fault == "crash":  # the system's answer to one that runs out of memory is SIGKILL
            os.kill(os.getpid(), signal.SIGSEGV if config["chunks"] == 2 else signal.SIGKILL)
        if fault == "timeout":
            time.sleep(600)
        if fault == "error":
            bytearray(2**60)
        if fault == "wrong":
            values = values.copy()
            values[len(values) // 2] = 0
        return super().candidate(config, values)
