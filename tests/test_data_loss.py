"""No command destroys a log, its own input, or a file that is the user's."""

import os
import shutil
import stat

import pytest
from support import run_cli

import autosparse as asp
from autosparse.backends.codegen import cache
from autosparse.records.outputs import output_file

MATRIX = "gen:stencil:side=4"
WRITERS = [["export", MATRIX, "--op", "spmv"], ["db", "export"], ["report"], ["train"]]


@pytest.fixture
def filled(db):
    asp.tune("spmv", asp.load(MATRIX), trials=4)
    return db


@pytest.mark.parametrize("command", WRITERS, ids=" ".join)
def test_no_command_writes_over_a_log(command, filled, tmp_path):
    (link := tmp_path / "link").symlink_to(filled)
    (hard := tmp_path / "hard").hardlink_to(filled)
    (tmp_path / "folder").symlink_to(tmp_path)
    other = shutil.copy(filled, tmp_path / "other.db")
    sides = [f"{log}-{side}" for log in (filled, other) for side in ("wal", "journal")]
    before = filled.read_bytes()
    for out in (filled, link, hard, tmp_path / "folder" / filled.name, other, *sides):
        done = run_cli(*command, "-o", out)
        assert (done.returncode, "write to another file" in done.stderr) == (2, True), out
    assert {file.read_bytes() for file in (filled, link, hard, other)} == {before}
    assert not any(map(os.path.exists, sides))


def test_the_place_of_a_log_that_is_yet_to_be_made_stays_free(db, tmp_path):
    bundle = ["tune", MATRIX, "--target", "cuda", "--arch", "sm_90", "--bundle", db]
    for command in ([*WRITERS[0], "-o", db], [*WRITERS[0], "-o", db, "--db", tmp_path / "b.db"], bundle):
        assert "is the log" in run_cli(*command).stderr
    assert not db.exists()


def test_export_spares_its_inputs(tmp_path):
    (matrix := tmp_path / "e.txt").write_text("0 1\n1 2\n")
    (link := tmp_path / "link").symlink_to(matrix)
    for out in (matrix, link, os.environ["AUTOSPARSE_MODEL"]):
        assert "is an input" in run_cli("export", matrix, "--op", "spmv", "-o", out).stderr
    assert matrix.read_text() == "0 1\n1 2\n"


def test_an_output_is_replaced_whole_and_keeps_its_links_and_mode(tmp_path):
    (out := tmp_path / "out").write_text("old")
    out.chmod(0o600)
    (link := tmp_path / "link").symlink_to(out)
    with pytest.raises(KeyboardInterrupt), output_file(link, None):
        raise KeyboardInterrupt
    assert out.read_text() == "old"
    with output_file(link, None) as file:
        file.write("new")
    assert (out.read_text(), stat.S_IMODE(out.stat().st_mode)) == ("new", 0o600)
    assert sorted(tmp_path.iterdir()) == [link, out]


def test_an_empty_filter_selects_nothing(filled):
    empty = [[option, text] for option in ("--name", "--device", "--op", "--where") for text in ("", " ")]
    for given in (*empty, ["--name", "*", "--db", ""]):
        for action in (["--drop"], ["--drop", "--older-than", 0], ["--keep", 0]):
            assert run_cli("db", "prune", *action, *given).returncode == 2, given
    assert run_cli("db", "prune", "--drop", "--device", "any").returncode == 2
    assert len(asp.query()) == 1
    with pytest.raises(asp.InputError, match="name filter is empty"):
        asp.query(name="")


def test_an_empty_path_is_not_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.toml").write_text('matrices = [""]')
    for matrix in ("", "job.toml"):
        assert "path is empty" in run_cli("tune", matrix).stderr


def test_eviction_deletes_only_what_the_cache_wrote(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOSPARSE_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_MAX_FILES", 8)
    (folder := tmp_path / "kernels").mkdir(0o700)
    theirs = [folder / "graph.kernel", folder / f"{'a' * 64}.kernel"]
    for file in theirs:
        file.write_text("mine")
        os.utime(file, (0, 0))
    for n in range(30):
        cache.cached(str(n), lambda: b"code")
    assert [file.read_text() for file in theirs] == ["mine", "mine"]
    assert len(list(folder.iterdir())) <= 8 + len(theirs)
