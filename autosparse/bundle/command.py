"""Compile this bundle's kernels, check them, and time them on this machine's GPU.

Bring the results home with `autosparse db import FILE`. It exits with 1 if a kernel failed or was left.
"""

import argparse
import sys
import time
from pathlib import Path

from autosparse.bundle import needs
from autosparse.errors import AutosparseError


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=folder / "results.jsonl", help="the file to add results to"
    )
    parser.add_argument("--minutes", type=float, default=7.5, help="the time limit (default: 7.5)")
    parser.add_argument("--target", default="cuda", help="the GPU, such as cuda:1")
    parser.add_argument("--checks", action="store_true", help="check every kernel, and time none")
    parser.add_argument("--build-only", action="store_true", help="compile every kernel, which needs no GPU")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    try:
        needs.require(needs.RUNNER_NEEDS)
        from autosparse.bundle import runner

        if args.build_only:
            failed = runner.build_only(folder)
        else:
            with runner.BundleRun(folder, args.target, deadline, args.out) as run:
                run.run(only_checks=args.checks)
            print(*run.summary(), f"The results are in {args.out}.", sep="\n")
            failed = run.failed
    except (AutosparseError, OSError) as error:
        print(f"autosparse: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(failed)
