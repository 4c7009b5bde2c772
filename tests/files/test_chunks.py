"""A table comes in the same chunks whatever its format, layout or untidiness."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sccnf
from sccnf.compiler.driver import Compilation
from sccnf.compiler.errors import Source
from sccnf.data.signatures import Signatures
from sccnf.files.data import read_chunks
from sccnf.files.ids import IdIndex
from sccnf.files.output import write_columns
from sccnf.files.table import Limits, Schema

MODEL = """size N
input dose
mu ~ Normal(0, 1)
for i in range(N) { input time[i]; observe y[i] ~ Normal(mu * dose * time[i], 1) }"""
SCHEMA = Schema({"dose": 0, "time": 1, "y": 1}, ("dose", "time", "y"))
SETS, LONGEST = 230, 4
SMALL = Limits(characters=700, cells=1, sorted_rows=90, spill_bytes=5000)


@pytest.fixture(scope="module")
def signatures():
    return Signatures(Compilation(Source("model.ppl", MODEL)))


def make_study():
    rng, study = np.random.default_rng(0), []
    for name in rng.permutation(SETS):
        time, y = rng.normal(size=(2, rng.integers(1, LONGEST + 1))).round(6).tolist()
        y = [None if rng.random() < 0.1 else x for x in y]
        study.append({"id": f"{name:03}", "dose": int(rng.integers(1, 9)), "time": time, "y": y})
    return study


STUDY = make_study()
LISTS = pd.DataFrame(STUDY)
LONG = LISTS.explode(["time", "y"]).astype({"time": float, "y": float})
SCATTERED = LONG.iloc[np.argsort(LONG.groupby("id").cumcount().to_numpy(), kind="stable")]
ARRAYS = {"id": np.array(LISTS["id"], str), "dose": LISTS["dose"].to_numpy()} | {
    name: np.array([x + [None] * (LONGEST - len(x)) for x in LISTS[name]], float) for name in ("time", "y")
}
WIDE = LISTS[["id", "dose"]].assign(**{f"{x}[{k}]": ARRAYS[x][:, k] for x in ("time", "y") for k in range(LONGEST)})


def untidy(frame, path):
    """Here and there, so that some stretches of the file are regular and some are not."""
    header, *lines = frame.assign(note="").to_csv(sep=";", decimal=",", index=False).splitlines()
    marks = ["\n", '"two\nlines; really"', "\n# checked", f"\n{header}", "\n;;", ";;", *[""] * 70]
    path.write_text("\n".join(["My study", header, *(x + marks[k % len(marks)] for k, x in enumerate(lines))]))


FILES = {
    "a.csv": lambda frame, path: frame.to_csv(path),
    "quoted.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False, na_rep="NA", quoting=2),
    "untidy.csv": untidy,
    "a.parquet": lambda frame, path: (
        frame.astype({"id": "category"}).set_index("id").to_parquet(path, row_group_size=99)
    ),
    "records.json": lambda frame, path: frame.to_json(path, orient="records"),
    "a.xlsx": lambda frame, path: frame.to_excel(path, startrow=2, startcol=1),
}
OTHERS = {
    "a.json": lambda path: path.write_text(json.dumps(STUDY)),
    "a.npz": lambda path: np.savez(path, **ARRAYS, unused=np.array([None])),
    "fortran.npz": lambda path: np.savez_compressed(path, **{k: np.asfortranarray(x) for k, x in ARRAYS.items()}),
    "long.npz": lambda path: np.savez(path, **{**SCATTERED, "id": np.array(SCATTERED["id"], str)}),
    "lists.parquet": lambda path: pq.write_table(pa.Table.from_pylist(STUDY), path),
}


def assert_is_the_study(signatures, data, size=50):
    chunks = list(read_chunks(data, signatures.schema("input", "observed"), size, limits=SMALL))
    assert len(chunks) == -(-SETS // size)
    for start, chunk in zip(range(0, SETS, size), chunks, strict=True):
        own, faults, found = STUDY[start : start + size], dict(chunk.faults), {}
        for block, signature, _ in signatures.split(chunk, faults):
            for k, row in enumerate(block.rows):
                found[row] = {name: x[k] for name, x in block.arrays.items()} | dict(signature.sizes)
        assert chunk.ids == [x["id"] for x in own] and not faults
        expected = [{name: np.array(x[name], float) for name in SCHEMA.required} | {"N": len(x["y"])} for x in own]
        np.testing.assert_equal(found, dict(enumerate(expected)))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("frame", [WIDE, LONG, SCATTERED], ids=["wide", "long", "scattered"])
def test_tables_come_in_the_same_chunks(signatures, tmp_path, frame, name):
    FILES[name](frame, tmp_path / name)
    assert_is_the_study(signatures, tmp_path / name)


@pytest.mark.parametrize("name", OTHERS)
def test_other_files_come_in_the_same_chunks(signatures, tmp_path, name):
    OTHERS[name](tmp_path / name)
    assert_is_the_study(signatures, tmp_path / name)


@pytest.mark.parametrize("size", [23, 1000])
def test_objects_in_memory_come_in_the_same_chunks(signatures, size):
    as_lists = {name: x.tolist() for name, x in ARRAYS.items()}
    for data in (STUDY, ARRAYS, as_lists, LISTS, WIDE, SCATTERED, LONG.astype(object), LONG.convert_dtypes()):
        assert_is_the_study(signatures, data, size)


def test_default_ids_count_through_the_whole_table():
    objects = [{name: x[name] for name in SCHEMA.required} for x in STUDY]
    for data in (WIDE.drop(columns="id"), {name: ARRAYS[name] for name in SCHEMA.required}, objects):
        assert [x for table in read_chunks(data, SCHEMA, 100) for x in table.ids] == list(map(str, range(SETS)))


def test_a_fault_keeps_its_line_and_its_row_in_a_later_chunk(tmp_path):
    untidy(SCATTERED, path := tmp_path / "a.csv")
    before = path.read_text()
    path.write_text(f"{before}\n{STUDY[107]['id']};;1;oops;\n")
    line = before.count("\n") + 2
    faults = [table.faults for table in read_chunks(path, SCHEMA, 100, limits=SMALL)]
    assert faults == [{}, {7: f"line {line}: y is `oops`, which is not a number"}, {}]


def test_a_decimal_comma_far_down_holds_for_the_first_chunk(tmp_path):
    (path := tmp_path / "a.csv").write_text("dose;time[0];y[0]\n1.250;1;1\n" + "1;1;1\n" * 500 + "1;1;0,5\n")
    assert "`1.250`" in next(read_chunks(path, SCHEMA, 10, limits=SMALL)).faults[0]


def test_an_index_numbers_ids_as_a_dict_does():
    rng, index, numbers = np.random.default_rng(0), IdIndex(), {}
    for _ in range(60):
        ids = list(map(str, rng.choice(3000, rng.integers(0, 200), replace=False)))
        assert index.number(ids).tolist() == [numbers.setdefault(x, len(numbers)) for x in ids]


def test_reading_and_writing_files_loads_neither_pandas_nor_torch(tmp_path):
    for name, save in FILES.items():
        save(SCATTERED, tmp_path / name)
    for name, save in OTHERS.items():
        save(tmp_path / name)
    script = f"""
import sys, numpy as np
from sccnf.files.data import read_chunks, Schema
from sccnf.files.output import write_columns
for name in sys.argv[1:]:
    list(read_chunks(name, Schema({SCHEMA.axes}, {SCHEMA.required}), 50))
for name in ("out.csv", "out.parquet"):
    write_columns(name, dict(id=np.array(["=a,"], object), x=np.array([np.nan]), flag=np.array([True])))
assert not sys.modules.keys() & ["pandas", "torch"]
"""
    subprocess.run([sys.executable, "-c", script, *FILES, *OTHERS], cwd=tmp_path, check=True)


@pytest.mark.filterwarnings("ignore::sccnf.errors.SccnfWarning")
@pytest.mark.parametrize("separator", [",", "\t", " "])
def test_the_quick_way_to_split_text_agrees_with_the_slow_one(tmp_path, separator):
    def outcome(first_line, characters):
        path.write_text("\n".join([separator.join(header), first_line, *map(separator.join, rows)]), encoding="utf-8")
        try:
            return repr(list(read_chunks(path, SCHEMA, 7, limits=Limits(characters=characters))))
        except sccnf.SccnfError as error:
            return str(error)

    rng, path = np.random.default_rng(0), tmp_path / "a.csv"
    odd_cells = ["", " 2 ", '"3"', '"a,b"', '"p\nq"', ' "4"', '5"', '"', "# x", "NA", "é", '""', "1,2"]
    for _ in range(70):
        header = ["id", "dose", "time", "y", "note"][rng.integers(2) :]
        odd_rows = [
            header,
            header[::-1],
            ["# 7", *["1"] * (len(header) - 1)],
            [],
            [""] * len(header),
            ["1"],
            ["# a", "b"],
            ["1"] * 7,
            ["Total", *["9"] * (len(header) - 1)],
        ]
        rows = [[str(rng.integers(1, 4)) for _ in header] for _ in range(12)]
        for row in rng.integers(12, size=2):
            rows[row][rng.integers(len(header))] = str(rng.choice(odd_cells))
        for row in rng.integers(13, size=2):
            rows.insert(row, odd_rows[rng.integers(len(odd_rows))])
        # A space before a quote leaves its whole batch to Python's reader.
        plain, padded = (separator.join([*["1"] * (len(header) - 1), note]) for note in ('"n"', ' "n"'))
        assert outcome(plain, int(rng.integers(20, 150))) == outcome(padded, 10_000), path.read_text(encoding="utf-8")


MEMORY = """
import sys, tracemalloc, pyarrow
from sccnf.files.data import read_chunks, Limits, Schema
limits = Limits(sample_bytes=2**15, characters=2**15, sorted_rows=2**12, spill_bytes=1)
for name in sys.argv[1:]:
    tracemalloc.start()
    held = max(pyarrow.total_allocated_bytes() for _ in read_chunks(name, Schema({"y": 1}, ("y",)), 1000, {}, limits))
    print(held + tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
"""


def test_memory_grows_by_only_a_few_bytes_a_data_set(tmp_path):
    for count in (5000, 40_000):
        y = np.random.default_rng(0).normal(size=(count, 6)).round(3)
        np.savez(tmp_path / f"{count}.npz", y=y)
        write_columns(tmp_path / f"wide{count}.csv", {f"y[{k}]": y[:, k] for k in range(6)})
        write_columns(tmp_path / f"scattered{count}.csv", {"id": np.tile(np.arange(count), 6), "y": y.ravel()})
    names = [x.format(n) for x in ("{}.npz", "wide{}.csv", "scattered{}.csv") for n in (5000, 5000, 40_000)]
    done = subprocess.run([sys.executable, "-c", MEMORY, *names], cwd=tmp_path, check=True, capture_output=True)
    _, few, many = np.array(done.stdout.split(), int).reshape(3, 3).T  # the first of each kind pays for imports
    assert ((many - few) / 35_000 < [1, 4, 40]).all()  # the numbers alone are 48 bytes a data set
