"""How well the model and the search do on real matrices that they have never seen.

    python experiments/heldout.py FOLDER --db results.db --out DIR [--aside]

docs/prediction.md gives the method. DIR keeps each workload's timings, and a stopped run goes on from them.
"""

import argparse
import csv
import json
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np
import targets
from reference import MAIN, Job, request_for

import autosparse as asp
from autosparse.backends.defaults import default_config
from autosparse.backends.space import Space
from autosparse.knobs import Config
from autosparse.measure.limits import Limits
from autosparse.model.cost import CostModel
from autosparse.model.prediction import Predictor
from autosparse.records import histories
from autosparse.schedule.pin import Pin
from autosparse.search.runner import LocalRunner, make_bench
from autosparse.search.study import Study
from autosparse.search.tuner import Tuner

SEEDS, CONFIGS = range(5), 300
TRIALS = {"model": 16, "tpe": 28, "random": 28}
RETIMED, WITHIN = 16, 1.2  # the leaders of the searches that are timed again, if so near the best
# No model here is trained on these, and their results must not guide its design.
ASIDE = {"boyd2", "cont-300", "distilbert_16x16_85_ffn1", "distilbert_2of4_attn_q", "fashion10k_knn15"}
ASIDE |= {"ibm14", "lp_nug20", "tolokers", "wing", "wordnet30"}


def data_sets(folder):
    """Each matrix's fold, from the first word of its credit. All of bcsstk is one of its own."""
    with (folder / "MANIFEST.tsv").open() as file:
        credits = {
            row["name"]: row["dataset_credit"].split()[0] for row in csv.DictReader(file, delimiter="\t")
        }
    alike = {"Cora-ML": "Planetoid", "Google": "DLMC", "20": "UCI", "Flickr": "BlogCatalog3"}
    return {
        name: "bcsstk" if name.startswith("bcsstk") else alike.get(word, word)
        for name, word in credits.items()
    }


class Timings:
    """Each config is measured once, whichever search asks for it."""

    def __init__(self, worker, workload, file):
        self.worker, self.workload, self.file, self.default = worker, workload, file, default_config(workload)
        lines = map(json.loads, file.read_text().splitlines()) if file.exists() else []
        self.ratios = {self.default: 1.0} | {Config(config): ratio for config, ratio in lines}
        worker.host(make_bench, workload, 0, [])

    def search(self, study):
        """Yields the best config after each trial, of which the default is the first."""
        config, tried = self.default, {}
        while config:
            if config not in self.ratios:
                self.ratios[config] = self.worker.attempt("trial", config, timeout=60).ratio
                with self.file.open("a") as file:
                    print(json.dumps([dict(config), self.ratios[config]]), file=file)
            study.tell(config, self.ratios[config])
            tried[config] = self.ratios[config] or np.inf
            yield min(tried, key=tried.get)
            config = study.ask()

    def again(self, configs, seconds):
        """In turns, each over the default's time."""
        configs = list(dict.fromkeys(configs))
        for config in configs:
            self.worker.call("prepare", config)
        times = self.worker.call("runoff", configs, seconds, 2 * seconds)
        return {config: time / times[self.default] for config, time in times.items()}


def judge(workload, model, worker, file, scratch):
    empty = scratch / "none.db"
    predicted = Predictor(model, workload, Space(workload, Pin())).best().config
    db = scratch / f"{file.stem}.db"
    outcome = Tuner(workload, Pin(), db=db, model=model).run(worker, Limits(time.monotonic(), None, 16))
    tuned = outcome.record.config

    timings, leaders = Timings(worker, workload, file), {}
    for sampler, trials in TRIALS.items():
        for seed in SEEDS:
            search = timings.search(
                Study.resumed(workload, Pin(), empty, seed=seed, sampler=sampler, model=model)
            )
            leaders[sampler, seed] = [config for _, config in zip(range(trials), search, strict=False)]
    for trial, _ in enumerate(timings.search(Study.resumed(workload, Pin(), empty, seed=99, model=model))):
        if trial >= 50 and len(timings.ratios) >= CONFIGS:  # a long search, so that the best is hard to beat
            break

    passed = sorted((c for c, ratio in timings.ratios.items() if ratio), key=timings.ratios.get)
    led = {config for found in leaders.values() for config in found}
    near = [c for c in passed if c in led and timings.ratios[c] < WITHIN * timings.ratios[passed[0]]]
    heat = timings.again([*passed[:8], *near[:RETIMED], predicted, tuned], 2.0)
    # The best is chosen in one timing and judged in another, or luck would flatter it.
    final = timings.again([best := min(heat, key=heat.get), predicted, tuned], 1.0)
    fastest, ratios = min(final.values()), timings.ratios | heat
    return {
        "configs": len(timings.ratios),
        "best_over_default": 1 / fastest,
        "best_again": fastest / final[best],  # below 1 by the timing's noise
        "predicted": fastest / final[predicted],
        "predicted_over_default": 1 / final[predicted],
        "tuned": fastest / final[tuned],
        "tuned_over_default": 1 / final[tuned],
        "tuning_seconds": outcome.seconds,
        "curves": {
            sampler: [[min(1, heat[best] / ratios[c]) for c in leaders[sampler, seed]] for seed in SEEDS]
            for sampler in TRIALS
        },
        "formats": [config.format for config in (best, predicted, tuned)],
    }


def geometric_mean(values, axis=None):
    return np.exp(np.mean(np.log(values), axis=axis))


def write_csv(rows, path):
    with path.open("w", newline="") as file:
        names = [name for name in rows[0] if name != "curves"]
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(names)
        for row in rows:
            cells = (" ".join(row[n]) if n == "formats" else row[n] for n in names)
            writer.writerow(f"{cell:.3f}" if isinstance(cell, float) else cell for cell in cells)


def print_shares(title, rows):
    print(f"{title}: {len(rows)} cases")
    for name in (
        "predicted",
        "tuned",
        "best_again",
        *(f"{n}_over_default" for n in ("predicted", "tuned", "best")),
    ):
        values, worst = [row[name] for row in rows], min(rows, key=lambda row: row[name])
        print(
            f"  {name}: mean {geometric_mean(values):.3f}, nine in ten {np.quantile(values, 0.1):.3f},",
            f"worst {worst[name]:.3f} ({worst['matrix']} {worst['call']})",
        )


def plot(rows, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    for sampler, label in {"model": "autosparse's sampler", "tpe": "TPE", "random": "random search"}.items():
        by_seed = geometric_mean([row["curves"][sampler] for row in rows], axis=0)
        mean, trials = geometric_mean(by_seed, axis=0), np.arange(1, TRIALS[sampler] + 1)
        axes.plot(trials, mean, label=label)
        axes.fill_between(trials, by_seed.min(axis=0), by_seed.max(axis=0), alpha=0.2)
        reached = trials[mean >= 0.95][0] if mean.max() >= 0.95 else f"more than {trials[-1]}"
        print(f"{label}: 0.95 after {reached} trials, {mean[-1]:.3f} after {trials[-1]}")
    axes.axhline(0.95, color="grey", linestyle=":")
    axes.set(xlabel="Trials (the first is the default)", ylabel="Share of the best speed")
    axes.set_title(
        f"{len(rows)} held-out workloads: geometric mean, and the range of five seeds", fontsize=10
    )
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def cases(paths, aside):
    """Yield matrices with calls. Those that are set aside get all three, and the others one in rotation."""
    for number, (op, call) in enumerate(MAIN):
        for place, path in enumerate(path for path in paths if (path.stem in ASIDE) == aside):
            if aside or place % len(MAIN) == number:
                yield path, op, call


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="of .npz files, with a MANIFEST.tsv that credits each")
    parser.add_argument("--db", type=Path, required=True, help="the reference log")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--aside", action="store_true", help="also the ten matrices that are set aside")
    args = parser.parse_args()
    args.out.mkdir(exist_ok=True)
    folds, log = data_sets(args.folder), histories.all_histories(args.db)
    matrix_of = {record.id: Path(record.matrix).stem for record in asp.query(db=args.db)}

    @cache
    def model_without(unseen):
        return CostModel().trained_on([history for id, history in log.items() if matrix_of[id] not in unseen])

    rows, paths = [], targets.paths(args.folder)
    with LocalRunner() as worker, tempfile.TemporaryDirectory() as scratch:
        for aside in (False, True) if args.aside else (False,):
            for path, op, call in cases(paths, aside):
                name = {"matrix": path.stem, "fold": folds[path.stem], "aside": aside}
                name["call"] = f"{op}{call.get('width', '')}"
                result = args.out / f"{name['matrix']}-{name['call']}.json"
                if not result.exists():
                    workload = request_for(Job(str(path), "random", op, call)).workload
                    unseen = frozenset(ASIDE | {matrix for matrix in folds if folds[matrix] == name["fold"]})
                    model, timings = model_without(unseen), result.with_suffix(".jsonl")
                    result.write_text(
                        json.dumps(name | judge(workload, model, worker, timings, Path(scratch)))
                    )
                rows.append(row := json.loads(result.read_text()))
                print(
                    *(f"{v:.2f}" if isinstance(v, float) else v for k, v in row.items() if k != "curves"),
                    flush=True,
                )
            print_shares("Set aside" if aside else "Held out", [row for row in rows if row["aside"] == aside])
    print_shares("All", rows)
    write_csv(rows, args.out / "heldout.csv")
    plot(rows, args.out / "search.png")


if __name__ == "__main__":
    main()
