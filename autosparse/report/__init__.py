"""The HTML report of what tuning found. It is one self-contained page, and so works offline."""

from __future__ import annotations

from collections import Counter, defaultdict

import jinja2

from autosparse import display
from autosparse.records.location import Database
from autosparse.records.selection import Selection
from autosparse.report import charts
from autosparse.report.findings import Finding, findings
from autosparse.schedule.words import describe

_OPEN_UP_TO = 12  # with more workloads than this, their sections start folded


def page(db: Database, selection: Selection) -> tuple[str, int]:
    """Return the report's HTML, and the number of workloads in it."""
    found = findings(db, selection)
    by_op: dict[str, list[Finding]] = defaultdict(list)
    for finding in found:
        by_op[finding.record.op].append(finding)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"duration": display.duration, "times": display.times, "describe": describe}
    html = environment.get_template("page.html").render(
        findings=found,
        by_op=sorted(by_op.items(), key=lambda item: -len(item[1])),
        wins=lambda group: Counter(finding.record.format for finding in group).most_common(),
        devices=Counter((f.record.device, f.record.threads) for f in found).most_common(),
        libraries=[name for name in ("SciPy", "cuSPARSE") if any(name in f.baselines for f in found)]
        or ["SciPy"],
        unfolded=len(found) <= _OPEN_UP_TO,
        charts=charts,
    )
    return html, len(found)
