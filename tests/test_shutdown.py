"""A process exits cleanly, whatever its daemon threads are doing in autosparse."""

import pytest
from support import run_cli, run_python

PROGRAM = """
import itertools, sys, threading
import numpy as np, autosparse as asp

A = asp.load("gen:fem:side=8")
X = np.ones((A.shape[1], 32), np.float32)
{setup}

def work(busy):
    for n in itertools.count(1):
        {call}
        busy.set()

for _ in range(3):
    threading.Thread(target=work, args=(busy := threading.Event(),), daemon=True).start()
    busy.wait()
"""

WORK = {
    "product": ("", "A @ X"),
    "merge": ("k = asp.compile('spmm', A, width=32, config={'split': 'entries', 'threads': 2})", "k(X)"),
    "torch": ("import torch; X = torch.from_numpy(X); k = asp.compile('spmm', A, width=32)", "k(X)"),
    "segments": ("ids = np.arange(100_000) // 100", "asp.segment_sum(X, ids, ids)"),
    "passes": ("B = asp.load('gen:rmat:scale=14')", "asp.transpose(B)"),
    "exported": ("k = asp.load_kernel(sys.argv[1])", "k(X)"),
    "loading": ("", "asp.load_kernel(sys.argv[1])(X)"),
    "compiling": ("", "asp.compile('spmm', A, width=n + threading.get_native_id() % 50, config={})"),
}


@pytest.mark.parametrize("work", WORK)
def test_daemon_threads_at_exit(work, tmp_path):
    if work in ("exported", "loading"):
        run_cli("export", "gen:fem:side=8", "--width", 32, "-o", tmp_path / "k")
    setup, call = WORK[work]
    assert run_python(PROGRAM.format(setup=setup, call=call), str(tmp_path / "k")).stderr == ""


def test_an_exit_handler_can_still_use_a_daemon_thread():
    done = run_python("""
        import atexit, queue, threading
        widths, results = queue.Queue(), queue.Queue()
        atexit.register(lambda: widths.put(5) or print(results.get().shape))
        import numpy as np, autosparse as asp

        def serve():
            A = asp.load("gen:fem:side=2")
            while True:
                width = widths.get()
                results.put(asp.compile("spmm", A, width=width)(np.ones((24, width), np.float32)))

        threading.Thread(target=serve, daemon=True).start()
        widths.put(3)
        results.get()
    """)
    assert done.stdout == "(24, 5)\n"
