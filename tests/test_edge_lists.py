"""Edge lists that can be read in two ways, KONECT's declarations, and quoted line breaks."""

import json
import tarfile

import pytest
from support import run_cli

import autosparse as asp
from autosparse.batch.job_file import read_job
from autosparse.batch.running import matrix_of
from autosparse.batch.tasks import sources_in
from autosparse.matrix import io

PATH = {(0, 1): 1, (1, 2): 1, (3, 4): 1}
WEIGHTED = {(5, 6): 0.5, (6, 7): 1.5}


@pytest.fixture
def load(tmp_path):
    """Load a file whose lines are separated by " / "."""

    def load(text, name="e.txt", **options):
        (tmp_path / name).write_bytes(text.replace(" / ", "\n").encode() + b"\n")
        return asp.load(tmp_path / name, **options)

    return load


def entries(A):
    return dict(A.to_scipy().todok())


@pytest.mark.parametrize(
    "text",
    [
        "from to weight / 1 5 6 0.5 / 2 6 7 1.5",
        '"from" "to" "weight" / "1" 5 6 0.5 / "2" 6 7 1.5',
        "from,to,weight / a,5,6,0.5 / b,6,7,1.5",
        "V1\tV2\tV3 / 1\t5\t6\t0.5 / 2\t6\t7\t1.5",
        "id from to weight note / 1 5 6 0.5 / 2 6 7 1.5",
    ],
)
def test_a_header_of_another_width_needs_columns_by_number(load, text):
    for options in ({}, {"columns": ("from", "to", "weight")}, {"renumber": True}, {"header": True}):
        with pytest.raises(asp.InputError, match="by number with columns="):
            load(text, **options)
    assert entries(load(text, columns=(2, 3, 4))) == WEIGHTED


def test_row_labels_under_two_unusual_names_are_not_sources(load):
    with pytest.raises(asp.InputError, match="--columns"):
        load("a b / 1 5 6 / 2 6 7")
    assert entries(load("a b / 1 5 6 / 2 6 7", columns=(2, 3))) == {(5, 6): 1, (6, 7): 1}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("5 3 / 0 1 / 1 2 / 3 4", PATH),
        ("# a graph / 9 3 / 0 1 / 1 2 / 3 4", PATH),
        ("3 5 / 0 1 / 1 2 / 3 4", PATH),
        ("5 5 / 0 1 / 1 2 / 3 4", PATH),
        ("5 5 3 / 0 1 / 1 2 / 3 4", PATH),
        ("5 / 0 1 / 1 2 / 3 4", PATH),
        ("3 2 / 1 2 / 2 3", {(1, 2): 1, (2, 3): 1}),
        ("3 2 / 10 20 / 20 30", {(10, 20): 1, (20, 30): 1}),
        ("2 1 / 0 1 / 1 0", {(0, 1): 1, (1, 0): 1}),
        ("8 2 / 5 6 0.5 / 6 7 1.5", WEIGHTED),
        ("8 8 2 / 5 6 0.5 / 6 7 1.5", WEIGHTED),
        ("0,1,2 / 5,6,0.5 / 6,7,1.5", WEIGHTED),
        ("0\t1\t2 / 5\t6\t0.5 / 6\t7\t1.5", WEIGHTED),
        ("0,1 / 5,6 / 6,7", {(5, 6): 1, (6, 7): 1}),
        ("0,1 / 0,1 / 1,2 / 3,4", PATH),
    ],
)
def test_a_first_row_that_may_not_be_an_edge_needs_header(load, text, expected):
    for options in ({}, {"renumber": True}, {"columns": (1, 2)}):
        with pytest.raises(asp.InputError, match=r"header=True \(or --header\)"):
            load(text, **options)
    assert entries(load(text, header=True)) == expected


def test_a_pandas_header_over_an_index_is_not_an_edge(load):
    text = ",0,1,2 / 0,5,6,0.5 / 1,6,7,1.5"
    for options in ({}, {"columns": (2, 3, 4)}):
        with pytest.raises(asp.InputError, match="--header"):
            load(text, **options)
    assert entries(load(text, header=True, columns=(2, 3, 4))) == WEIGHTED


def test_sizes_under_a_title(load):
    text = "The road network / 5 3 / 0 1 / 1 2 / 3 4"
    with pytest.raises(asp.InputError, match=r"line 2.*make it a comment"):
        load(text)
    assert entries(load(text, header=False)) == PATH | {(5, 3): 1}


def test_header_false_makes_the_first_row_an_edge(load):
    assert entries(load("5 3 / 0 1 / 1 2 / 3 4", header=False)) == PATH | {(5, 3): 1}
    assert entries(load("0,1,2 / 5,6,0.5 / 6,7,1.5", header=False)) == WEIGHTED | {(0, 1): 2}
    assert entries(load("a,b / c,d", header=False, renumber=True)) == {(0, 1): 1, (2, 3): 1}
    assert entries(load("a,b / c,d", header=True, renumber=True)) == {(0, 1): 1}
    with pytest.raises(asp.InputError, match="line 1"):
        load("from,to / 0,1", header=False)


@pytest.mark.parametrize("text", ["0,1 / 1,2 / 3,4", "3 4 / 1 2 / 0 1", "from,to / 0,1, / 1,2, / 3,4,"])
def test_plain_edges_need_no_option(load, text):
    assert entries(load(text)) == PATH


@pytest.mark.parametrize(
    "rows",
    [
        [[0, 1, 1], [1, 0, 0], [1, 0, 0]],
        [[0, 2, 3], [4, 0, 5], [6, 7, 0]],
        [[4, 1, 2], [1, 3, 1], [2, 1, 5]],
        [[0, 1, 1], [1, 0, 0], [1, 0, 1], [0, 0, 1]],
        [[1, 0], [0, 1]],
        [[0.5, 0, 1], [0, 2, 0]],
        [[0, 1, 0, 1], [1, 0, 0, 0]],
    ],
)
def test_a_dense_table_needs_dense(load, rows):
    text = " / ".join(",".join(map(str, row)) for row in rows)
    with pytest.raises(asp.InputError, match=r"dense=True \(or --dense\)"):
        load(text)
    assert load(text, dense=True).to_scipy().toarray().tolist() == rows


def test_columns_make_a_square_table_edges(load):
    assert entries(load("0,1,1 / 1,0,1 / 1,1,1", columns=(1, 2, 3))) == {(0, 1): 1, (1, 0): 1, (1, 1): 1}


def test_a_dense_table_under_a_header(load):
    with pytest.raises(asp.InputError, match="--header"):
        load("0,1,2 / 0,0,7", dense=True)
    assert entries(load("0,1,2 / 0,0,7", dense=True, header=True)) == {(0, 2): 7}
    with pytest.raises(asp.InputError, match="row labels"):
        load(",0,1 / 0,0,7", dense=True, header=True)


def test_commands_and_jobs_take_the_options(tmp_path):
    (path := tmp_path / "e.csv").write_text("0,1,2\n1,0,3\n4,0,0\n")
    for flags, nnz in {"--header": 2, "--no-header --columns 1,2": 3, "--dense --no-header": 5}.items():
        assert json.loads(run_cli("inspect", path, "--json", *flags.split()).stdout)["nnz"] == nnz
    (job := tmp_path / "job.toml").write_text('matrices = [{ path = "e.csv", dense = true, header = true }]')
    assert [matrix_of(task).shape for task in read_job(job, {})] == [(2, 3)]


@pytest.mark.parametrize("name", ["out.graph", "out.graph_v1.2", "graph.edges"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("% sym unweighted / 1 2 / 2 2", [[0, 1], [1, 1]]),
        ("% sym unweighted / % 1 3 3 / 1\t2 ", [[0, 1, 0], [1, 0, 0], [0, 0, 0]]),
        ("% sym positive / 1 2 1 1000 / 2 1 2 1001", [[0, 3], [3, 0]]),
        ("% asym signed / 1 2 -1 1000 / 2 1 2 1001", [[0, -1], [2, 0]]),
        ("% bip / 1 3 / 2 1", [[0, 0, 1], [1, 0, 0]]),
        ("% bip weighted / % 2 1 3 / 1 1 4 / 1 2 5", [[4, 5, 0]]),
    ],
)
def test_konect_files_are_read_as_they_declare(load, name, text, expected):
    assert load(text, name).to_scipy().toarray().tolist() == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 2", "declaration"),
        ("% sym unweighted / % 2 3 3 / 1 2", "cut off"),
        ("% sym unweighted / 1 2 / 2 1", "line 2.*both directions"),
        ("% asym unweighted / 1 2 1000", "line 2.*--columns"),
        ("% asym unweighted / 1 2 / 0 1", "line 3.*from 1.*--renumber"),
        ("% bip unweighted / % 1 2 3 / 1 4", "line 3.*from 1 to 3"),
    ],
)
def test_konect_files_that_contradict_their_declaration(load, text, cause):
    with pytest.raises(asp.InputError, match=cause):
        load(text, "out.graph")


def test_konect_downloads_and_folders(load, tmp_path):
    assert load("% bip unweighted / 10 7 / 20 7", "out.graph", renumber=True).shape == (2, 1)
    for name in ("out.log", "meta.graph", "README.graph"):
        (tmp_path / name).write_text("notes\n")
    assert list(sources_in(str(tmp_path))) == [str(tmp_path / "out.graph")]
    with tarfile.open(download := tmp_path / "download.tsv.graph.tar.bz2", "w:bz2") as archive:
        for name in ("meta.graph", "out.graph", "README.graph"):
            archive.add(tmp_path / name, f"graph/{name}")
    assert entries(asp.load(download)) == {(9, 6): 1, (19, 6): 1}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "text",
    [
        'from,to,note\n0,1,"two\nlines"\n1,2,x\n3,4,"a ""b""\n\n# c\nd"',
        'from,to,note\n0,1,x\n1,2,"looks like\n7,8,an edge"\n3,4,y',
        'from,to,note\n0,1,say "a\n1,2,b"\n3,4,5" wide',
        '"the\nnote";from;to\n"a\nb";0;1\nc;1;2\nd;3;4',
        'from to note\n0 1 "a b"\n1 2 "c\nd"\n3 4 e',
    ],
)
def test_quoted_line_breaks(load, text, newline):
    assert entries(load(text.replace("\n", newline))) == PATH


def test_lines_are_counted_across_a_quoted_break(load):
    with pytest.raises(asp.InputError, match="line 4"):
        load('from,to,note\n0,1,"a\nb"\n1,2')


@pytest.mark.parametrize(
    "text", ["0 1 / 1", "0 1 / 1 2 / 2 3 4", "0,1,0.5 / 1,2,heavy", "from,to / 0,1 / 1,", "7 / 8", "from,to"]
)
def test_renumber_is_not_suggested_where_it_would_not_help(load, text):
    with pytest.raises(asp.InputError) as refusal:
        load(text)
    assert "renumber=" not in str(refusal.value)


@pytest.mark.parametrize(
    ("rows", "renumber", "expected"),
    [
        ("1,1,5 / 0,2,3 / 1,0,4", False, [[0, 0, 3], [4, 5, 0]]),
        ("10,7,5 / 2,10,3 / 10,2,4", True, [[0, 0, 3], [4, 5, 0]]),
        ("10.0,b,5 / 2.0,c,3 / 10.0,a,4", True, [[0, 0, 3], [4, 5, 0]]),
        ("10,b,5 / 2,c,3 / 10,a,4", True, [[0, 0, 3], [4, 5, 0]]),
    ],
)
def test_a_bipartite_list_has_ids_for_each_side(tmp_path, rows, renumber, expected):
    (file := tmp_path / "r.csv").write_text(f"user,item,stars / {rows}".replace(" / ", "\n"))
    assert asp.load(file, bipartite=True, renumber=renumber).to_scipy().toarray().tolist() == expected
    facts = json.loads(run_cli("inspect", file, "--bipartite", "--json", *["--renumber"] * renumber).stdout)
    assert (facts["rows"], facts["cols"]) == (2, 3)
    matrix = f'{{ path = "r.csv", bipartite = true, renumber = {json.dumps(renumber)} }}'
    (job := tmp_path / "job.toml").write_text(f"matrices = [{matrix}]")
    [task] = read_job(job, {})
    assert io.read(task.source, task.reading)[0].pattern.shape == (2, 3)


def test_movielens_needs_no_columns(load):
    text = "userId,movieId,rating,timestamp / 1,3,4.5,964982703 / 2,1,2.0,964981247"
    assert load(text, bipartite=True).to_scipy().todok().items() == {(1, 3): 4.5, (2, 1): 2}.items()
    with pytest.raises(asp.InputError, match="not clear"):
        load(text)


def test_bipartite_must_agree_with_the_file(load):
    with pytest.raises(asp.InputError, match="declared sym"):
        load("% sym unweighted / 1 2 / 2 3", bipartite=True)
    with pytest.raises(asp.InputError, match="do not go with dense"):
        load("1 2 / 2 3", bipartite=True, dense=True)
