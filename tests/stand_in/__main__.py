"""Run a command with the stand-in as its GPU: `python tests/stand_in COMMAND...`"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])
import stand_in  # noqa: E402

with tempfile.TemporaryDirectory() as folder:
    sys.exit(subprocess.run(sys.argv[1:], env=os.environ | stand_in.build(Path(folder))).returncode)
