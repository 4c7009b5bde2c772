"""Tables that could be taken for something else give the right data sets, or a message that names the cause."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sccnf.errors import SccnfError, SccnfWarning
from sccnf.files.data import read_chunks, read_constants
from sccnf.files.table import Limits, Schema, with_by_column

pytestmark = pytest.mark.filterwarnings("error::sccnf.errors.SccnfWarning")

CURVE, POINT = Schema({"x": 1, "y": 1}, ("x", "y")), Schema({"x": 0, "y": 0}, ("x", "y"))
LONG = "id,x,y\na,1,2\na,3,4\nb,5,6\n"
FRAME = pd.read_csv(io.StringIO(LONG))
EXPECTED = {"a": {"x": [1, 3], "y": [2, 4]}, "b": {"x": [5], "y": [6]}}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(content, name="data.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(data, schema=CURVE, columns=None, by_column=None, size=100, **limits):
    """Each data set's arrays, or its fault. Bytes, and text with line breaks, are a file's contents."""
    if isinstance(data, bytes) or (isinstance(data, str) and "\n" in data):
        data = written(data)
    result = {}
    for table in read_chunks(data, schema, size, with_by_column(columns, by_column), Limits(**limits)):
        found = {
            row: {name: np.where(x[k] == x[k], x[k], None).tolist() for name, x in block.arrays.items()}
            for block in table.blocks
            for k, row in enumerate(block.rows)
        }
        result |= {name: (found | table.faults)[row] for row, name in enumerate(table.ids)}
    return result


def saved(write, name, **options):
    write(name, **options)
    return name


def arrays_of(frame):
    return {name: column.to_numpy() for name, column in frame.items()}


IN_MEMORY = {
    "frame": lambda frame: frame,
    "records": lambda frame: frame.to_dict("records"),
    "lists": lambda frame: frame.to_dict("list"),
    "series": lambda frame: frame.to_dict("series"),
    "dicts": lambda frame: frame.to_dict(),
    "arrays": arrays_of,
    "parquet": lambda frame: saved(frame.to_parquet, "a.parquet"),
}
ROUTES = IN_MEMORY | {
    "csv": lambda frame: frame.to_csv(),
    "xlsx": lambda frame: saved(frame.to_excel, "a.xlsx"),
    "json records": lambda frame: saved(frame.to_json, "a.json", orient="records"),
    "json columns": lambda frame: saved(frame.to_json, "a.json.gz"),
    "json table": lambda frame: saved(frame.to_json, "a.json", orient="table"),
    "json lines": lambda frame: saved(frame.to_json, "a.jsonl", orient="records", lines=True),
    "json lists": lambda frame: written(json.dumps(frame.to_dict("list")), "a.json"),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_table_is_the_same_by_every_route(route):
    assert read(ROUTES[route](FRAME)) == EXPECTED
    assert read(ROUTES[route](FRAME[["x", "y"]])) == {"0": {"x": [1, 3, 5], "y": [2, 4, 6]}}
    dosed = Schema({"dose": 0, **CURVE.axes}, ("dose", "x", "y"))
    found = read(ROUTES[route](FRAME.assign(dose=[7, None, 8]).rename(columns={"y": "Signal"})), dosed, {"y": "signal"})
    assert found == {"a": EXPECTED["a"] | {"dose": 7}, "b": EXPECTED["b"] | {"dose": 8}}
    wide = pd.DataFrame({"id": ["a", "b"], "x[0]": [1, 5], "x[1]": [3, 7], "y[0]": [2, 6], "y[1]": [4, None]})
    assert read(ROUTES[route](wide)) == {"a": EXPECTED["a"], "b": {"x": [5, 7], "y": [6, None]}}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("rows", [[0, 1, 2], [0, 2, 1]], ids=["together", "in different chunks"])
def test_a_long_table_is_refused_by_a_model_without_a_plate(route, rows):
    with pytest.raises(SccnfError, match=r"the id `a` on several rows.*give the model a plate"):
        read(ROUTES[route](FRAME.iloc[rows]), POINT, size=2)
    assert read(ROUTES[route](FRAME[1:]), POINT, size=1) == {"a": {"x": 3, "y": 4}, "b": {"x": 5, "y": 6}}


def test_what_may_be_a_long_table_gets_a_message():
    with pytest.warns(SccnfWarning, match="the id `a` on several rows, which are answered apart"):
        read("id,x[0],y[0]\na,1,2\na,3,4\n")
    with pytest.warns(SccnfWarning, match="all 2 data sets share `y`"):
        read({"id": ["a", "b"], "x": [1, 2], "y": [3, 4]}, Schema({"x": 0, "y": 1}, ("x", "y")))
    with pytest.raises(SccnfError, match='orient="records"'):
        read(saved(FRAME.to_json, "a.json", orient="split"))


IDS = {
    "not UTF-8": ([b"\xff1", b"\xfe1"], [r"\xff1", r"\xfe1"]),
    "like an escape": ([b"\xff", rb"\xff"], [r"\xff", r"\\xff"]),
    "bytes that are spaces": ([b"\x01\t", b"\x01 "], [r"\x01\t", r"\x01\x20"]),
    "UTF-8": (["é".encode(), b"b"], ["é", "b"]),
    "dates": (pd.to_datetime(["2024-03-01", "2024-03-02"]).as_unit("ns"), ["2024-03-01", "2024-03-02"]),
    "times": (pd.to_datetime(["2024-03-01 09:00", "2024-03-01 00:00"]), ["2024-03-01 09:00:00", "2024-03-01"]),
    "days": ([datetime.date(2024, 3, 1), datetime.date(2024, 3, 2)], ["2024-03-01", "2024-03-02"]),
    "periods": (pd.period_range("2024Q4", periods=2, freq="Q"), ["2024Q4", "2025Q1"]),
    "intervals": (pd.interval_range(0, 2), ["(0, 1]", "(1, 2]"]),
    "durations": (pd.to_timedelta([90, 90000], "s"), ["0:01:30", "25:00:00"]),
}


@pytest.mark.parametrize("route", IN_MEMORY)
@pytest.mark.parametrize("kind", IDS)
def test_ids_and_labels_of_any_type_stay_apart_and_legible(kind, route):
    values, (first, second) = IDS[kind]
    frame = FRAME.assign(id=pd.Series(values).iloc[[0, 0, 1]].array)
    assert read(IN_MEMORY[route](frame)) == {first: EXPECTED["a"], second: EXPECTED["b"]}
    assert list(read(IN_MEMORY[route](frame[1:]), POINT)) == [first, second]
    grouped = Schema({"g": 1}, ("g",), labels=frozenset("g"))
    assert read(IN_MEMORY[route](frame.rename(columns={"id": "g"})), grouped) == {"0": {"g": [first, first, second]}}


def test_periods_in_parquet_are_read_before_pandas_is_imported():
    FRAME.assign(id=pd.PeriodIndex(["2024-03", "2024-03", "2024-04"], freq="M")).to_parquet("a.parquet")
    script = f"from sccnf.files.data import *; print(next(read_chunks('a.parquet', {CURVE}, 9)).ids)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "['2024-03', '2024-04']"


@pytest.mark.parametrize("characters", [1, 2**20])
@pytest.mark.parametrize("second", ["y,id,x\n4,a,3\n6,b,5\n", "\ufeffX,Y,ID\n3,4,a\n# id,y,x\nb,6,5\n"])
def test_the_rows_under_a_second_header_are_read_in_its_order(second, characters):
    text = "id,x,y\na,1,2\n" + second
    assert read(text, characters=characters) == EXPECTED
    assert read(saved(pd.read_csv(io.StringIO(text)).to_excel, "a.xlsx", index=False)) == EXPECTED


@pytest.mark.parametrize("separator", ", ")
def test_files_from_numpy_may_be_joined(separator):
    assert read("# x,y\n1,2\n# y,x\n4,3\n".replace(",", separator)) == {"0": EXPECTED["a"]}


def test_a_second_header_that_cannot_be_followed_is_refused():
    joined = pd.read_csv(io.StringIO(f"{LONG}id,y,x\nc,8,7\n"))
    for data in (f"{LONG}id,y,x,note\nc,8,7,\n", f"{LONG}id,y,dose\nc,8,7\n", joined, joined.to_dict("records")):
        with pytest.raises(SccnfError, match=r"(line 5|row 3) is a second header"):
            read(data)
    with pytest.raises(SccnfError, match="two headers, on lines 1 and 3"):
        read(f"x,y\n1,2\n{LONG}")
    assert read(f"{LONG}c,x,x\n")["c"] == "line 5: x is `x`, which is not a number"


def test_a_whole_row_of_data_is_no_comment():
    text = LONG.replace("a,", "# 12,") + "# checked, by hand, twice\n# a note,,\n# 3,4\n#done\n# 13,NA,NA\n"
    assert read(text) == {"# 12": EXPECTED["a"], "b": EXPECTED["b"], "# 13": {"x": [None], "y": [None]}}
    assert read("x,y\n1,2\n# 9,9\n3,4\n") == read("x y\n1 2\n# 9 9\n# 9\n3 4\n") == {"0": EXPECTED["a"]}
    assert read("id x y\na 1 2\n# a 9 9\na 3 4\nb 5 6\n") == EXPECTED
    assert list(read("id,x,y\n#,1,2\n#\n")) == ["#"] and "x is `#`" in read("x,y\n#,2\n1,2\n")["0"]
    with pytest.warns(SccnfWarning, match="line 3: `# 2` starts a whole row"):
        assert read("tube,x,y\n1,1,2\n# 2,3,4\n") == {"0": EXPECTED["a"]}


@pytest.mark.parametrize("name", ["Müller", "°C", "€", "São Paulo – ½", "−1", "≤ θ", "Łódź"])
def test_text_in_each_encoding_keeps_its_letters(name):
    text = LONG.replace("a,", f"{name},") + "c,1,1\n" * 20
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        if name.encode(encoding, "ignore").decode(encoding) == name:
            for sample_bytes in range(60, 64):
                assert read(text.encode(encoding), sample_bytes=sample_bytes)[name] == EXPECTED["a"]
    assert read(f"\ufeff{text}".encode("utf-16-be"))[name] == EXPECTED["a"]


def test_a_stray_control_character_does_not_make_a_table_binary():
    assert read("id,note,x,y\na,se\0en,1,2\na,,3,4\nb,,5,6\n") == EXPECTED


def zipped(*contents):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for k, content in enumerate(contents):
            archive.writestr(f"{k}.csv", content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("suffix", "pack"), [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zip", zipped)]
)
def test_compressed_text_is_read_if_it_is_whole(suffix, pack):
    assert read(written(pack(LONG.encode("utf-16")), f"a.csv.{suffix}")) == EXPECTED
    with pytest.raises(SccnfError, match=rf"cannot read a\.csv\.{suffix}"):
        read(written(pack(LONG.encode())[:-9], f"a.csv.{suffix}"))


def test_a_dash_is_the_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(LONG.encode())))
    assert read("-") == EXPECTED
    with pytest.raises(SccnfError, match="the standard input is empty"):
        read("-")


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (b"\x5c\1\0\0", "dwi.nii", "is a NIfTI image"),
        (gzip.compress(b"\x5c\1\0\0"), "dwi.nii.gz", "is a NIfTI image"),
        (b"\x5c\1\0\0", "dwi.img", "is not a table of text"),
        (b"\x81\x8d", "a.csv", "not text in UTF-8, UTF-16 or Windows-1252"),
        ((LONG + "c,1,1\n" * 99 + "é,1,1\n").encode("cp1252"), "a.csv", "not in one encoding throughout"),
        (zipped(LONG, LONG), "a.zip", "holds 2 files"),
        (gzip.compress(b"PAR1"), "a.parquet.gz", "unpack it first"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_file_that_is_not_a_table_is_called_what_it_is(content, name, message):
    with pytest.raises(SccnfError, match=message):
        read(written(content, name), sample_bytes=200)


def test_quoted_decimal_commas_are_read_unless_they_may_mark_thousands():
    assert read('x,y\n"1,5","2,250"\n"-3,0E-1",.\n') == {"0": {"x": [1.5, -0.3], "y": [2.25, None]}}
    for text in ('x,y\n"1,500","2,250"\n', 'x,y\n"1,500","2,250,000"\n', 'x,y\n"1,500","2,250.5"\n'):
        assert "`1,500`, in which a comma or point may mark decimals or thousands" in read(text)["0"]


def test_nonmem_records_have_points_for_blanks_and_rows_marked_as_comments():
    text = "C,ID,X,Y\nC dosed late,,,\n.,1,1,.\nC,1,9,9\n.,1,3,4\n"
    for data in (text, text.replace(",", ";"), pd.read_csv(io.StringIO(text), dtype=str)):
        with pytest.warns(SccnfWarning, match="any other row marked `C`"):
            assert read(data) == {"1": {"x": [1, 3], "y": [None, 4]}}
    with pytest.warns(SccnfWarning, match="also holds `B`, so rows marked `C` are data"):
        assert read("C,id,x,y\nB,a,1,2\nC,a,3,4\n") == {"a": EXPECTED["a"]}


@pytest.mark.parametrize("mark", ["", "#", "# ", "###", "### "])
def test_columns_parted_by_spaces_under_a_marked_header(mark):
    assert read(f"y of each star\n{mark}x     id   y\n  1.0  a    2\n  3.0\ta    4 \n  5.0  b    6\n") == EXPECTED


def test_durations_are_seconds():
    found = read("id,x,y\na,0:00:22,1\na,36:30:01.5,2\na,-0:01:00,3\nb,1:30,1\nc,0:61:00,1\n")
    assert found["a"]["x"] == [22, 131401.5, -60] and "write h:mm:ss" in found["b"] and "not a number" in found["c"]
    frame = pd.DataFrame({"x": pd.to_timedelta([22, 131401.5, -60], "s"), "y": [1, 2, 3]})
    for route in ("csv", *IN_MEMORY):
        assert read(ROUTES[route](frame)) == {"0": found["a"]}


def test_a_heading_in_capitals_is_the_array_that_the_model_needs_before_it_is_a_size():
    trials = Schema({"n": 1, "k": 1, "N": 0}, ("n", "k"))
    with pytest.warns(SccnfWarning, match="`N` is read as the model's `n`"):
        assert read("N,K\n5,1\n7,2\n", trials) == {"0": {"n": [5, 7], "k": [1, 2]}}
    assert read("N,n,k\n1,5,1\n", trials) == {"0": {"N": 1, "n": [5], "k": [1]}}
    with pytest.raises(SccnfError, match="`n` is not given"):
        read([{"N": 1, "k": [1]}], trials)


@pytest.mark.parametrize(("name", "heading"), [("ID", "ID"), ("id", "ID"), ("ID", "id"), ("subject", "ID")])
def test_an_id_column_may_be_the_models_group(name, heading):
    schema = Schema({name: 1, "y": 1}, (name, "y"), frozenset([name]))
    text = f"{heading},weight,y\na,70,1\na,70,2\nb,80,3\nb,80,4\n"
    found = read(text, schema, {name: heading} if name == "subject" else None)
    assert found == {"0": {name: list("aabb"), "y": [1, 2, 3, 4]}}


PLATE = pd.DataFrame({"x": [1, 2], "temperature": [37, 37], "A1": [3, 4], "A2": [5, None], "B1": ["7", "OVER"]})


@pytest.mark.parametrize("route", ROUTES)
def test_each_column_may_be_a_data_set(route):
    found = read(ROUTES[route](PLATE), by_column={"y": "A1..B1"}, size=2)
    assert found.pop("B1").endswith(": y is `OVER`, which is not a number")
    assert found == {"A1": {"x": [1, 2], "y": [3, 4]}, "A2": {"x": [1, 2], "y": [5, None]}}


def test_data_sets_by_column_pair_up_and_keep_plates_apart():
    text = "id,t1,s1,t2,s2\nP,1,2,3,4\nQ,5,6,7,8\nP,0,0,0,0\nTotal,6,8,10,12\n"
    with pytest.warns(SccnfWarning, match="closing row"):
        found = read(text, by_column={"y": "s", "x": ["t1", "t2"]}, size=3)
    assert list(found) == ["P:s1", "Q:s1", "P:s2", "Q:s2"]
    assert (found["P:s2"], found["Q:s1"]) == ({"x": [3, 0], "y": [4, 0]}, {"x": [5], "y": [6]})


@pytest.mark.parametrize(
    ("by_column", "columns", "message"),
    [
        ({"y": "A1..B2"}, None, "no column `B2`"),
        ({"od": "A1"}, None, "not `od`: it has x, y"),
        ({"y": "A1..B1", "x": "A1,A2"}, None, "`y` has 3, `x` has 2"),
        ({"y": "A1,A2,A1"}, None, "the column `A1` twice"),
        ({"y": "x..B1"}, None, "no column `x`"),
        ({"y": "A1"}, {"y": "A2"}, "keep one"),
        ("y=A1", None, "by_column must map names to headings"),
    ],
)
def test_wrong_columns_for_data_sets_get_a_message(by_column, columns, message):
    with pytest.raises(SccnfError, match=message):
        read(PLATE, columns=columns, by_column=by_column)


@pytest.mark.parametrize(
    ("source", "text", "expected"),
    [
        ("dwi.bval", "0 1 2 3 1e3 \n", {"bval": [0, 1, 2, 3, 1000]}),
        ("dwi.bvec", "nan  nan\n1\t-0.5\n0 2\n", {"bvec": [[np.nan, np.nan], [1, -0.5], [0, 2]]}),
        ("b=dwi.bval", "0\n1000\n", {"b": [0, 1000]}),
        ("weights.csv", "# fitted\n0,1,2,3\n4,5,6,7\n", {"weights": [[0, 1, 2, 3], [4, 5, 6, 7]]}),
        ("limit.txt", "0.5\n", {"limit": 0.5}),
        ("design.csv", "b;TE\n0;0,5\n9;0,7\n", {"b": [0, 9], "TE": [0.5, 0.7]}),
        ("X=design.csv", "b,TE\n0,1\n2,3\n", {"X": [[0, 1], [2, 3]]}),
        ("values.txt", ' {"c": [1, 2]}', {"c": [1, 2]}),
        ("c=values.json", "[1, 2]", {"c": [1, 2]}),
    ],
)
def test_constants_from_plain_text(source, text, expected):
    written(text, source.split("=")[-1])
    np.testing.assert_equal({name: x.tolist() for name, x in read_constants(source).items()}, expected)


@pytest.mark.parametrize(("text", "message"), [("1 2\n3\n4 5\n", "line 2 has 1 cell"), ("1 2\n3 x\n5 6\n", "is `x`")])
def test_a_faulty_matrix_is_refused(text, message):
    with pytest.raises(SccnfError, match=message):
        read_constants(written(text, "a.txt"))
