"""The measuring process, which can be started before the search's own slow imports."""

from autosparse.measure.worker import Worker


def start_worker() -> Worker:
    return Worker(preload="autosparse.codegen.cpu.kernel")
