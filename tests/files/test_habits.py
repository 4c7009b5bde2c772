"""Tables with the user's own headings, closing rows, workbooks and typed columns."""

import datetime
import decimal
import io
import json
import os
import threading
import warnings
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sccnf
from sccnf.cli.main import main
from sccnf.errors import SccnfError, SccnfWarning
from sccnf.files.data import read_chunks
from sccnf.files.table import Limits, Schema

pytestmark = pytest.mark.filterwarnings("error::sccnf.errors.SccnfWarning")

CURVE, VECTOR = Schema({"x": 1, "y": 1}, ("x", "y")), Schema({"y": 1}, ("y",))
LONG = "id,x,y\na,1,2\na,3,4\nb,5,6\n"
EXPECTED = {"a": {"x": [1, 3], "y": [2, 4]}, "b": {"x": [5], "y": [6]}}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(data, schema=CURVE, **columns):
    """Each data set's arrays, or its fault. Text with line breaks is a file's contents."""
    if isinstance(data, str) and "\n" in data:
        Path("data.csv").write_text(data, encoding="utf-8")
        data = "data.csv"
    (table,) = read_chunks(data, schema, 10**9, columns)
    found = {
        row: {name: np.where(x[k] == x[k], x[k], None).tolist() for name, x in block.arrays.items()}
        for block in table.blocks
        for k, row in enumerate(block.rows)
    }
    return {name: (found | table.faults)[row] for row, name in enumerate(table.ids)}


def test_own_headings_find_the_header_and_displace_the_models_names():
    text = 'x and y, by id\nCompound,"log dose, M",x,Signal [1]\na,1,0,2\na,3,0,4\nb,5,0,6\n'
    columns = {"id": "compound", "x": "log dose, M", "y": "Signal [1]"}
    assert read(text, **columns) == EXPECTED
    assert read(pd.read_csv(io.StringIO(text), skiprows=1), **columns) == EXPECTED
    assert read(LONG.replace("x,y", "y,x"), x="y", y="x") == EXPECTED
    objects = [{"Name": name, "dose": x["x"], "y": x["y"], "x": 0} for name, x in EXPECTED.items()]
    assert read(objects, id="Name", x="dose") == EXPECTED


@pytest.mark.parametrize(
    ("header", "wanted"),
    [
        ("s[0],s[2],s[1]", "s"),
        ("y[1],y[3],y[2]", "y"),
        ("Rep 1,Rep 3,Rep 2", "rep"),
        ("b0,b1000,b50", "b0, b50, b1000"),
        ("b0,b1000,b50", ["b0", "b50", "b1000"]),
        ("A,C,B", ["A", "B..C"]),
    ],
)
def test_a_wide_array_takes_a_stem_a_list_or_a_range(header, wanted):
    assert read(f"{header}\n1,3,2\n", VECTOR, y=wanted) == {"0": {"y": [1, 2, 3]}}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": "dose"}, "no column `dose`; its columns are y, b1, b3"),
        ({"z": "y"}, "reads no `z`"),
        ({"x": "y"}, "no column `y`"),
        ({"x": "b"}, "not numbered in steps of one, at `b3`"),
        ({"x": 3}, "needs a heading as text"),
        ({}, "--columns x=HEADING"),
    ],
)
def test_a_wrong_heading_gets_a_message(columns, message):
    with pytest.raises(SccnfError, match=message):
        read("y,b1,b3\n1,2,3\n", **columns)


def test_a_bad_cell_is_named_by_the_tables_own_heading():
    assert read("id,x,Signal\na,1,ND\n", y="Signal") == {"a": "line 2: Signal is `ND`, which is not a number"}


@pytest.mark.parametrize(
    "closing", ["Total,9,12\n", "\n,,\nMean:,3,4\nSD,2,2\nn,3,3\n", "Source: lab book 3\n", ",,\nRun by hand,,\n"]
)
def test_closing_rows_are_skipped_with_a_warning(closing):
    with pytest.warns(SccnfWarning, match="skipped the closing row"):
        assert read(LONG + closing) == EXPECTED
    with pytest.warns(SccnfWarning, match="skipped the closing row"):
        assert read(f"well,x,y\nA1,1,2\nA2,3,4\n{closing}") == {"0": EXPECTED["a"]}


def test_rows_that_only_look_like_closing_rows_are_data():
    assert list(read("id,y[0]\nUlnar,1\nRadial,2\nMedian,3\n", VECTOR)) == ["Ulnar", "Radial", "Median"]
    assert list(read(pd.DataFrame({"id": ["a1", "a2", "Total"], "y[0]": [1, 2, 3]}), VECTOR)) == ["a1", "a2", "Total"]
    assert list(read(f"{LONG}Total,1,1\nTotal,2,2\n")) == ["a", "b", "Total"]
    assert list(read(f"{LONG}Total,1,1\nc,2,2\n")) == ["a", "b", "Total", "c"]
    assert list(read("id,y[0]\nSam,1\nMax,2\nSD,3\nPatient 7,\n", VECTOR)) == ["Sam", "Max", "SD", "Patient 7"]
    assert list(read("kind,id,y[0]\nfree,a,1\ntotal,b,2\n", VECTOR)) == ["a", "b"]


def test_a_row_of_units_is_skipped_but_a_bad_first_data_set_is_not():
    with pytest.warns(SccnfWarning, match="line 2: skipped a row of units"):
        assert read(LONG.replace("y\n", "y\n,1/h,mg/L\n")) == EXPECTED
    assert "`ND`" in read("y[0],y[1]\nND,ND\n1,2\n", VECTOR)["0"]
    assert "`ND`" in read("id,x,y\na,ND,ND\n")["a"]


def test_a_long_table_whose_ids_have_another_name_gets_a_warning():
    with pytest.warns(SccnfWarning, match='4 rows are one data set.*--columns id="Compound"'):
        read("x,y,note,Compound\n1,1,p,a\n1,1,q,a\n1,1,r,b\n1,1,s,b\n")


def test_numbers_as_people_write_them():
    found = read('id,y[0]\na,２．５\nb,1\xa0234.5\nc,−1e-3\nd,"2,500"\ne,1_2\nf, +.5 \n', VECTOR)
    assert [found[name]["y"][0] for name in "abcf"] == [2.5, 1234.5, -0.001, 0.5]
    assert "decimals or thousands" in found["d"] and "`1_2`, which is not a number" in found["e"]


def test_one_stray_comma_does_not_spoil_the_decimal_points():
    found = read("id\ty[0]\na\t0.5\nb\t1,5\nc\t2.5\n", VECTOR)
    assert (found["a"], found["c"]) == ({"y": [0.5]}, {"y": [2.5]}) and "`1,5`" in found["b"]


def test_points_that_may_all_mark_thousands_get_a_warning():
    with pytest.warns(SccnfWarning, match=r"`2\.500` is read as a decimal point"):
        read("id;y[0]\na;400\nb;2.500\n", VECTOR)


def test_a_quote_that_would_swallow_rows_is_refused():
    with pytest.raises(SccnfError, match="line 2: a quote is never closed"):
        read('id,x,y,note\na,1,2,"see below\nb,3,4,\n')


def test_a_pipe_is_read_like_a_file():
    os.mkfifo("pipe.csv")
    threading.Thread(target=Path("pipe.csv").write_text, args=[LONG]).start()
    assert read("pipe.csv") == EXPECTED


def save_book(merged=(), hidden=(), **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    book.save("book.xlsx")
    return "book.xlsx"


ROWS = [["id", "x", "y"], ["a", 1, 2], ["a", 3, 4], ["b", 5, 6]]


def test_a_workbook_as_people_make_it():
    day = datetime.date(2024, 3, 1)
    rows = [["Plate 7"], [], ["ID", "x", "y"], [101, 1, "2"], [None, 3, "#N/A"], [day, 5, True]]
    found = read(save_book(["A1:C1", "A4:A5"], Data=[*rows, ["c", 1, "#DIV/0!"], ["d", day, 1]]))
    assert found == {
        "101": {"x": [1, 3], "y": [2, None]},
        "2024-03-01": {"x": [5], "y": [1]},
        "c": "row 7: y is `#DIV/0!`, which is not a number",
        "d": "row 8: x is `2024-03-01`, which is not a number",
    }


def test_the_sheet_is_the_one_with_the_models_names_or_the_one_named():
    assert read(save_book(hidden=["Old"], Notes=[["id", "x"], ["a", 0]], Old=ROWS[:2], Data=ROWS)) == EXPECTED
    with pytest.raises(SccnfError, match=r'`First`, `Second` each have.*"book\.xlsx:First"'):
        read(save_book(First=ROWS[:2], Second=ROWS))
    assert read("book.xlsx:second") == EXPECTED
    with pytest.raises(SccnfError, match="no sheet `Third`; it has Sheet, First, Second"):
        read("book.xlsx:Third")


def test_formulas_without_values_get_a_warning():
    with pytest.warns(SccnfWarning, match="never calculated"):
        read(save_book(Data=[*ROWS, ["c", 1, "=B5*2"]]))


def test_a_stray_cell_in_the_far_corner_is_refused_before_it_fills_the_memory():
    book = openpyxl.load_workbook(save_book(Data=ROWS))
    book["Data"]["XFD1048576"] = 1
    book.save("book.xlsx")
    with pytest.raises(SccnfError, match="stray value"):
        read("book.xlsx")


def test_files_that_are_read_whole_have_a_limit():
    Path("data.json").write_text(json.dumps(EXPECTED["a"]))
    for path in (save_book(Data=ROWS), "data.json"):
        with pytest.raises(SccnfError, match="MiB"):
            list(read_chunks(path, CURVE, 10, limits=Limits(whole_bytes=10)))


def save_parquet(**columns):
    pq.write_table(pa.table(columns), "data.parquet")
    return "data.parquet"


def test_parquet_columns_of_many_types():
    ids, x = pa.array([2**60 + 1, 2**60 + 1, 2**60]), [decimal.Decimal("0.1"), None, decimal.Decimal(5)]
    path = save_parquet(about=[{"a": 1}] * 3, id=ids, x=x, y=pa.array(["2", None, "ND"]).dictionary_encode())
    assert read(path) == {
        str(2**60 + 1): {"x": [0.1, None], "y": [2, None]},
        str(2**60): "row 2: y is `ND`, which is not a number",
    }
    days = pa.array([datetime.datetime(2024, 3, 1), datetime.datetime(2024, 3, 1, 9, 30)], pa.timestamp("ns"))
    assert list(read(save_parquet(id=days, x=[1, 2], y=[3, 4]))) == ["2024-03-01", "2024-03-01 09:30:00"]


def test_a_pandas_index_that_is_stored_as_a_range_gives_the_ids():
    pd.DataFrame({"y[0]": [1.5, 2.5]}, pd.RangeIndex(10, 30, 10, name="id")).to_parquet("data.parquet")
    assert read("data.parquet", VECTOR) == {"10": {"y": [1.5]}, "20": {"y": [2.5]}}


def test_nested_lists_are_matrices_and_a_ragged_one_costs_its_row():
    matrix, y = Schema({"y": 2}, ("y",)), [[[1, 2], [3, None]], [[1], [2, 3]], [[5, 6, 7]], [[1, 2], [3]]]
    for data in (save_parquet(y=y), pd.DataFrame({"y": y})):
        found = read(data, matrix)
        assert (found["0"], found["2"]) == ({"y": y[0]}, {"y": y[2]})
        assert all("differ in length" in found[row] for row in "13")
    with pytest.raises(SccnfError, match="lists in `y`"):
        read("data.parquet", VECTOR)


def test_one_array_may_come_as_npy():
    np.save("voxels.npy", np.array([[1, 2], [3, 4]], ">i2").T)
    assert read("voxels.npy", VECTOR) == {"0": {"y": [1, 3]}, "1": {"y": [2, 4]}}


def test_pandas_own_types_give_ids_as_pandas_shows_them():
    for ids in (pd.period_range("2024-03", periods=2, freq="M"), pd.cut([1, 5], [0, 2, 9]), [7, "b"]):
        frame = pd.DataFrame({"id": ids, "y[0]": np.array([1, 2], ">f8")})
        assert read(frame, VECTOR) == {str(name): {"y": [k + 1]} for k, name in enumerate(ids)}


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "npz"])
def test_a_damaged_file_gets_a_message_or_reads(suffix):
    np.savez_compressed("data.npz", x=np.ones((3, 2)), y=np.ones((3, 2)))
    path = Path({"parquet": save_parquet(x=[1], y=[2]), "xlsx": save_book(Data=ROWS), "npz": "data.npz"}[suffix])
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for at in rng.integers(len(whole), size=150):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0xFF]) + (whole[at + 1 :] if at % 5 else b""))
        try:
            with warnings.catch_warnings(action="ignore"):
                read(path)
        except SccnfError as error:
            refused += path.name in str(error)
    assert refused > 30


def test_simulate_keeps_the_labels_of_groups_and_compile_reads_own_headings(capsys):
    Path("model.ppl").write_text(
        "size N\ninput g[N] in J\ninput u[J]\na ~ Normal(u, 0.001)\nobserve y ~ Normal(a[g], 0.001)"
    )
    Path("sites.csv").write_text("Study,Site,u\nA,oslo,1\nA,bern,2\nB,rome,3\nB,oslo,1\nC,bern,2\n")
    table = ["--data", "sites.csv", "--columns", "id=Study", "--columns", "g=Site"]
    for output in ("data.parquet", "data.json", "data.npz"):
        assert main(["simulate", "model.ppl", "-n", "40", "-o", output, "--truth", "truth.csv", *table]) == 0
        assert main(["compile", "model.ppl", "--data", output]) == 0
    data, truth = pd.read_parquet("data.parquet"), pd.read_csv("truth.csv")
    levels = {"oslo": 1, "bern": 2, "rome": 3}
    assert set(data["g[0]"]) == set(levels) and (data["g[0]"].map(levels) == data["y[0]"].round()).all()
    for site, level in levels.items():
        assert (truth[f"a[{site}]"].round() == level).equals((data["g[0]"] == site) | (data["g[1]"] == site))
    capsys.readouterr()
    assert main(["compile", "model.ppl", "--json", *table]) == 0
    assert json.loads(capsys.readouterr().out)["observed"] == ["y[0]", "y[1]"]


def test_the_command_and_python_read_data_sets_by_column():
    Path("model.ppl").write_text("const b\nm ~ Normal(0, 1)\nobserve od ~ Normal(m * b, 1)")
    Path("design.txt").write_text("1 2\n")
    Path("plate.txt").write_bytes("T°\tA1\tA2\n37\t1\t-2\n37\t4\t0.5\n".encode("cp1252"))
    options = ["--const", "b=design.txt", "--by-column", "od=A1..A2", "--steps", "0"]
    assert main(["infer", "model.ppl", "plate.txt", "-o", "out.csv", *options]) == 0
    model = sccnf.compile("model.ppl", {"b": [1, 2]})
    for summary in (pd.read_csv("out.csv"), sccnf.infer(model, "plate.txt", by_column={"od": "A"}, steps=0).summary):
        assert summary["id"].tolist() == ["A1", "A2"]
        assert summary["m.mean"].tolist() == pytest.approx([9 / 6, -1 / 6], abs=0.1)  # b·od / (1 + b·b), with sd 0.4
    assert main(["infer", "model.ppl", "plate.txt", "-o", "design.txt", *options]) != 0


def test_a_model_pasted_from_a_paper_means_the_same():
    pasted = "m ∼\u202fNormal（−1，２ × 3）\u200b\r\nobserve y ~ Normal(m – 1, 1)"
    typed = "m ~ Normal(-1, 2 * 3)\nobserve y ~ Normal(m - 1, 1)"
    assert len({sccnf.compile_source(text).log_prob({"m": 0.3, "y": 1}).item() for text in (pasted, typed)}) == 1


def test_tables_as_r_and_numpy_write_them():
    assert read('"id" "x" "y"\n"1" "a" 1 2\n"2" "a" 3 4\n"3" "b" 5 6\n') == EXPECTED
    for separator in ", ":
        np.savetxt("data.txt", [[1, 2], [3, 4]], delimiter=separator, header=separator.join("xy"))
        assert read("data.txt") == {"0": EXPECTED["a"]}
    assert read("# id, x, y\nx,y\n1,2\n3,4\n") == {"0": EXPECTED["a"]}
