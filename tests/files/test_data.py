"""Tables as people save them give the same data sets as clean ones, or a message that names the cause."""

import json

import numpy as np
import pandas as pd
import pytest

import sccnf

MODEL = """size N
input dose
const limit = 0.5
mu ~ Normal(0, 1)
for i in range(N) { input time[i]; observe y[i] ~ Censored(Normal(mu * dose * time[i], 1), low=limit) }"""
EXPECTED = {"007": [2.5, 1, 2, 1.5, None], "NA": [4, 3, 0.5]}
LONG = "id,dose,time,y\n007,2.5,1,1.5\n007,2.5,2,\nNA,4,3,0.5\n"
WIDE = "id,dose,time[0],time[1],y[0],y[1]\n007,2.5,1,2,1.5,\nNA,4,3,,0.5,\n"


def bound(data, model=MODEL):
    """Each data set's values in order of declaration, or the reason that it is invalid."""
    table = sccnf.compile_source(model)._binder("cpu").bind(data)
    found = dict(table.faults)
    for group in table.groups:
        found |= {
            row: [None if np.isnan(x) else x for x in values]
            for row, values in zip(group.rows, group.data.T.tolist(), strict=True)
        }
    return {name: found[row] for row, name in enumerate(table.ids)}


@pytest.fixture
def read(tmp_path):
    def read(text, name="data.csv", model=MODEL):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return bound(tmp_path / name, model)

    return read


VARIANTS = {
    "clean": lambda text: text,
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "sep line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "upper case and spaces": lambda text: text.upper().replace(",", " , "),
    "title and empty rows": lambda text: "Dose and time, by id\n,,,\n\n" + text.replace("\n", "\n\n") + ",,,\n",
    "quoted": lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines()),
    "trailing commas": lambda text: text.replace("\n", ",,\n"),
    "extra columns": lambda text: "".join(f"note,{line}\n" for line in text.splitlines()),
    "NA": lambda text: text.replace(",\n", ",NA\n"),
    "censored cell": lambda text: text.replace(",0.5", ",<0.5"),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("table", [LONG, WIDE], ids=["long", "wide"])
def test_a_variant_reads_like_the_clean_table(read, table, variant):
    assert read(VARIANTS[variant](table)) == EXPECTED


def test_other_sources_read_alike(read, tmp_path):
    objects = [
        {"id": "007", "dose": 2.5, "time": [1, 2], "y": [1.5, None], "N": 2, "unused": {}},
        {"id": "NA", "dose": [4], "time": 3, "y": ["<0.5"]},
    ]
    arrays = {"id": ["007", "NA"], "dose": [2.5, 4], "time": [[1, 2], [3, np.nan]], "y": [[1.5, np.nan], [0.5, np.nan]]}
    frame = pd.DataFrame(
        {
            "id": ["007", "NA", "007"],
            "dose": [2.5, 4, None],
            "time": [1, 3, 2],
            "y": pd.array([1.5, 0.5, None], "Float64"),
        }
    )
    np.savez(tmp_path / "data.npz", **arrays)
    for data in (objects, arrays, frame, frame.set_index("id"), tmp_path / "data.npz"):
        assert bound(data) == EXPECTED
    assert read(json.dumps(objects), "data.json") == EXPECTED


def test_a_long_table_without_an_id_is_one_data_set(read):
    assert read("time,y,dose\n1,1.5,2.5\n2,,\n") == {"0": EXPECTED["007"]}


def test_matrices_bind_by_their_indices_even_unquoted(read):
    model = "m ~ Normal(0, 1)\nobserve y ~ Normal(m * ones([2, 2]), 1)"
    for text in (
        '"y[1,0]","y[0,0]","y[0,1]","y[1,1]"\n3,1,2,4\n',
        "y[1,0],y[0,0],y[0,1],y[1,1]\n3,1,2,4\n",
        "y[1],y[0]\n2,1\n4,3\n",
    ):
        assert read(text, model=model) == {"0": [1, 2, 3, 4]}


def test_exact_letter_case_wins(read):
    model = "size N\np ~ Beta(1, 1)\nfor i in range(N) { input n[i]; observe k[i] ~ Binomial(n[i], p) }"
    assert read("n,K\n5,1\n7,2\n", model=model) == {"0": [5, 7, 1, 2]}


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("bad,1,1,oops", "line 5: y is `oops`, which is not a number"),
        ("bad,1,1,inf", "y[0] is inf"),
        ("bad,1,,2", "time[0] is blank, but y[0] depends on it"),
        ("bad,1,1,<0.4", "y[0] is <0.4, but the model does not censor it at that limit"),
        ("bad,1,1", "line 5 has 3 cells, but should have 4"),
        ("bad,1,1,2,5", "line 5 has 5 cells"),
        ("bad,1,1,2\nbad,2,2,2", "line 6: dose changes within one data set"),
    ],
)
def test_one_bad_data_set_costs_one_row(read, row, reason):
    found = read(f"{LONG}{row}\n")
    assert reason in found.pop("bad") and found == EXPECTED


def test_data_that_names_a_size_or_a_constant_must_agree():
    base = {"dose": 1, "time": [1, 2], "y": [1, 2]}
    found = bound(
        [base | {"limit": 0.5, "N": 2}, base | {"limit": 1}, base | {"N": 3}, base | {"y": [1]}, {"dose": 1}, 7]
    )
    assert found["0"] == [1, 1, 2, 1, 2]
    assert found["1"] == "limit is 1 in the data, but 0.5 in the model"
    assert "at N = 3 needs shape [3]" in found["2"] and "y has shape [1]" in found["3"]
    assert "is not given" in found["4"] and "is not given" in found["5"]


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("", "data.csv", "is empty"),
        ("id,dose,time,y\n", "data.csv", "no rows"),
        ("id,dose,time\n1,2,3\n", "data.csv", "no column `y`"),
        ("dose,time,y,y\n1,2,3,4\n", "data.csv", "two columns `y`"),
        ("dose,Time,TIME,y\n1,2,3,4\n", "data.csv", "letter case"),
        ("dose,time[1],time[2],y[1],y[2]\n1,2,3,4,5\n", "data.csv", r"`time\[0\]`: indices start at 0"),
        ("id,dose,time,y\na,1,1,1\n,1,2,1\n", "data.csv", "line 3: the id is blank"),
        ("dose\ttime\ty\n1,250\t1\t2\n", "data.tsv", "decimals or thousands"),
        ('{"dose": 1,\n}', "data.json", "line 2.*not JSON"),
        ('{"y": 1, "y": 2}', "data.json", "`y` twice"),
        ('{"dose": 1, "time": [1, 2], "y": [[1, 2], [3, 4]]}', "data.json", "`y` has shape"),
        ("[]", "data.json", "no data sets"),
        ("junk", "data.npz", "not a NumPy file"),
    ],
)
def test_an_ambiguous_or_broken_file_gets_a_message(read, text, name, message):
    with pytest.raises(sccnf.SccnfError, match=message):
        read(text, name)


def test_a_row_of_empty_cells_is_ambiguous_without_ids(read):
    model = "m ~ Normal(0, 1)\nobserve y ~ Normal(m * ones(2), 1)"
    assert read("y[0],y[1]\n1,2\n\n3,4\n,\n", model=model) == {"0": [1, 2], "1": [3, 4]}
    for text in ("y[0],y[1]\n1,2\n,\n3,4\n", "y\n1\n\n3\n"):
        with pytest.raises(sccnf.SccnfError, match="line 3: an empty row"):
            read(text, model=model)


def test_masks_are_blank_and_rounding_does_not_uncensor():
    model = "m ~ Normal(0, 1)\nobserve y ~ Censored(Normal(m * ones(3), 1), low=0.1)"
    assert bound({"y": np.ma.array([0.1, -999, 3], np.float32, mask=[0, 1, 0])}, model) == {"0": [0.1, None, 3]}


def test_a_long_table_gives_each_group_its_own_value(read):
    model = "size N\ninput g[N] in J\ninput u[J]\na ~ Normal(u, 1)\nobserve y ~ Normal(a[g], 1)"
    found = read("id,g,u,y\nA,b,5,1\nA,a,7,2\nB,b,5,1\nB,a,7,2\nB,b,,3\nC,a,1,1\nC,a,2,1\nD,NA,1,1\n", model=model)
    assert (found["A"], found["B"]) == ([7, 5, 1, 2, 1, 0], [7, 5, 1, 2, 3, 1, 0, 1])  # u, y, then the groups
    assert found["C"] == "u changes within one group" and "g[0] is blank" in found["D"]
