"""Files that earlier releases wrote must still open. released/README.md says where each is from."""

import hashlib
import json
import os
import platform
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import xgboost
from cases import REFERENCES, TOLERANCE, numbers
from support import assert_product, run_cli, workload_of

import autosparse as asp
from autosparse.backends.defaults import with_defaults
from autosparse.backends.space import Space
from autosparse.hardware.devices import host_cpu
from autosparse.model.cost import CostModel
from autosparse.model.inputs import inputs_of
from autosparse.model.prediction import Predictor
from autosparse.records.cases import Case
from autosparse.schedule.pin import Pin

RELEASED = Path(__file__).parent / "released"
MATRIX = "gen:rmat:scale=5"
LOGS, MODELS = ["log-0001", "log-0002"], ["model-1", "model-2"]
KEY = ("op", "params", "fingerprint", "dtype", "width", "device", "threads")

# A log or a model that cannot be read is passed over with a warning, which must fail here.
pytestmark = pytest.mark.filterwarnings("error:autosparse is")


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def cli_json(*arguments):
    done = run_cli(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def released_id(key):
    """Compute a workload's id as the releases did, without today's code."""
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]


def copy_as_the_hosts(name, db):
    """Copy a released log, and change only its device's name and the ids that are digests of that name."""
    shutil.copyfile(RELEASED / f"{name}.db", db)
    host = host_cpu().name
    with closing(sqlite3.connect(db)) as connection, connection:
        for old_id, *columns in connection.execute(f"SELECT id, {', '.join(KEY)} FROM workloads").fetchall():
            key = dict(zip(KEY, columns, strict=True))
            key["params"] = json.loads(key["params"])
            assert released_id(key) == old_id
            new_id = released_id(key | {"device": host})
            connection.execute("UPDATE workloads SET id = ?, device = ? WHERE id = ?", (new_id, host, old_id))
            for table in ("trials", "finalists"):
                connection.execute(
                    f"UPDATE {table} SET workload_id = ? WHERE workload_id = ?", (new_id, old_id)
                )
        if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'devices'").fetchone():
            connection.execute("UPDATE devices SET name = ?", (host,))


def logged_calls(name):
    """Yield each call that the release tuned, with the config and the seconds that it gave as best."""
    for line in json_lines(RELEASED / f"{name}.jsonl"):
        arguments = line["arguments"] | {"threads": 1}
        if isinstance(arguments.get("width"), list):
            arguments["width"] = tuple(arguments["width"])
        yield line["op"], arguments, asp.Config(line["config"]), line["seconds"]


def assert_winners_are_found(name, db):
    A = asp.load(MATRIX)
    for op, arguments, config, seconds in logged_calls(name):
        record = asp.best(op, A, db=db, **arguments)
        assert record is not None, (op, arguments)
        assert (record.config, record.seconds) == (config, seconds)


@pytest.mark.parametrize("name", LOGS)
def test_a_log_is_read_whole_and_left_as_it_is(name, db, tmp_path):
    shutil.copyfile(RELEASED / f"{name}.db", db)
    winners = sorted((op, seconds) for op, _, _, seconds in logged_calls(name))
    records = asp.query()
    assert sorted((record.op, record.seconds) for record in records) == winners
    assert [trial.status for trial in asp.trials()] == ["ok"] * 3 * len(winners)
    assert cli_json("best") == records.to_json()
    assert cli_json("report", "-o", tmp_path / "report.html")["workloads"] == len(winners)
    assert db.read_bytes() == (RELEASED / f"{name}.db").read_bytes()


@pytest.mark.parametrize("name", LOGS)
def test_a_logs_keys_are_found(name, db):
    copy_as_the_hosts(name, db)
    assert_winners_are_found(name, db)


@pytest.mark.parametrize("name", LOGS)
def test_a_logs_winners_are_compiled_and_right(name, db):
    copy_as_the_hosts(name, db)
    rng, pattern = np.random.default_rng(0), asp.load(MATRIX)
    for op, arguments, config, _ in logged_calls(name):
        dtype = arguments.get("dtype", "float32")
        A = pattern.with_values(numbers(rng, pattern.nnz, dtype))
        kernel = asp.compile(op, A, **arguments)
        assert (kernel.origin, kernel.config.format) == ("measured", config.format), (op, arguments)

        features = () if op == "spmv" else np.atleast_1d(arguments.get("width", 5))
        count = {"softmax": 0, "transpose": 0, "sddmm": 2, "attention": 3}.get(op, 1)
        operands = [numbers(rng, (A.shape[0], *features), dtype) for _ in range(count)]
        result = kernel(*operands)
        if op == "transpose":
            np.testing.assert_array_equal(result.to_scipy().toarray(), A.to_scipy().toarray().T)
            continue
        params = {"reduce": arguments["reduce"]} if op == "gspmm" else {}
        expected = REFERENCES[op](A, *operands, **params)
        result = result.values if isinstance(result, asp.SparseTensor) else result
        tolerance = TOLERANCE.get(dtype, TOLERANCE["float32"])
        np.testing.assert_allclose(result, expected, rtol=tolerance, atol=8 * tolerance)


@pytest.mark.parametrize("name", LOGS)
def test_tuning_goes_on_in_a_log_and_loses_nothing(name, db):
    copy_as_the_hosts(name, db)
    before = asp.trials().to_json()
    asp.tune("spmm", asp.load(MATRIX), width=4, threads=1, trials=1)
    after = asp.trials().to_json()
    assert len(after) == len(before) + 1
    assert [trial for trial in after if trial in before] == before
    assert_winners_are_found(name, db)


@pytest.mark.parametrize("name", LOGS)
def test_a_log_is_merged_exported_and_learnt_from(name, db, tmp_path):
    merged, imported, results = (tmp_path / file for file in ("merged.db", "imported.db", "results.jsonl"))
    copy_as_the_hosts(name, db)
    everything = {"workloads": 12, "trials": 36, "runoffs": 12}
    assert cli_json("db", "merge", db, "--db", merged) == everything
    assert cli_json("db", "export", "-o", results) == everything
    assert cli_json("db", "import", results, "--db", imported) == everything
    for copy in (merged, imported):
        assert_winners_are_found(name, copy)
    assert cli_json("train", "--fresh")["trials"] == 36


def test_a_results_file_is_imported(tmp_path):
    file = shutil.copyfile(RELEASED / "results-1.jsonl", tmp_path / "results.jsonl")
    _, workload, _, *trials, runoff = json_lines(file)
    assert cli_json("db", "import", file) == {"workloads": 1, "trials": 3, "runoffs": 1}
    assert [(dict(trial.config), trial.seconds) for trial in asp.trials()] == [
        (trial["config"], trial["seconds"]) for trial in trials
    ]
    (record,) = asp.query(MATRIX, op="spmm", width=8, device=workload["device"])
    assert {"config": dict(record.config), "seconds": record.seconds} == runoff["finalists"][0]
    assert record.baselines == runoff["baselines"]
    assert "__global__" in asp.source(record)


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64") or host_cpu().isa == "sse",
    reason="the kernel is machine code for x86-64 Linux with AVX2",
)
def test_an_exported_kernel_runs(tmp_path):
    kernel = asp.load_kernel(shutil.copyfile(RELEASED / "kernel-1.npz", tmp_path / "kernel.npz"))
    assert (kernel.op, kernel.config.format, kernel.shapes) == ("spmm", "sell", {"X": (32, 8)})
    A, X = asp.load(MATRIX), numbers(np.random.default_rng(0), (32, 8), "float32")
    assert_product(kernel(X), A, X)
    for column in range(len(X)):  # padding must not spread an Inf, for which the file has a second kernel
        with_inf = X.copy()
        with_inf[column] = np.inf
        assert_product(kernel(with_inf), A, with_inf)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_predicts(name):
    shutil.copyfile(RELEASED / f"{name}.ubj", os.environ["AUTOSPARSE_MODEL"])
    A = asp.load("gen:stencil:side=24")
    x = numbers(np.random.default_rng(0), A.shape[1], "float32")
    kernel = asp.compile("spmv", A)
    assert kernel.origin == "predicted"
    assert_product(kernel(x), A, x)
    assert asp.compile("spmm", A, width=8).origin == "default"  # the shipped model knows SpMM, and this not


@pytest.mark.parametrize("name", MODELS)
def test_a_models_inputs_are_all_still_computed(name):
    workload = workload_of(asp.load("gen:stencil:side=24"), threads=2)
    space = Space(workload, Pin())
    starts = Predictor(CostModel(), workload, space).starts
    configs = [*starts, *(config for start in starts for config in space.neighbours(start))]
    configs.append(with_defaults({"format": "ell"}, workload))  # which no shipped space lists
    computed = {each for config in configs for each in inputs_of(Case.of(workload), config)}
    wanted = set(xgboost.Booster(model_file=RELEASED / f"{name}.ubj").feature_names)
    assert wanted - computed == set()
