"""Files as people save them."""

import gzip
import struct

import numpy as np
import pytest
from PIL import Image

from sccnf.errors import SccnfError, SccnfWarning
from sccnf.fields.data import Dataset, Reading, load_dataset
from sccnf.fields.units import Units

TABLE = [[1.5, -2.0], [3.25, 4.0], [5.0, 6000.5]]
CLEAN = "x,y\n1.5,-2\n3.25,4\n5,6000.5\n"
BODY = CLEAN.removeprefix("x,y\n")
PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 3, 4) * 10


def written(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        BODY,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        BODY.replace(",", "   "),
        "# x y\n" + BODY.replace(",", " "),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Run 7, exported today\n\n" + CLEAN + "\n,\n",
        "Measurements,\n,\n" + CLEAN,
        CLEAN.replace("\n", ",\n"),
        '"x","y"\n"1.5","\u22122"\n"3.25","4"\n"5","6.0005E3"',
        "0,1\n" + BODY,
        CLEAN.encode("utf-16"),
        CLEAN.replace("x", "µg").encode("cp1252"),
        'x,y\n"1,5",-2\n"3,25",4\n5,"6000,5"\n',
        "x,y\n1.5,-2\n# 7,7\ny,x\n4,3.25\n6000.5,5\n",
        "x\ty\nann\t1.5\t-2\nbob\t3.25\t4\ncy\t5\t6000.5\n",
        ",x,y\n0,1.5,-2\n1,3.25,4\n2,5,6000.5\n",
        '"x" "y"\n"1" 1.5 -2\n"2" 3.25 4\n"3" 5 6000.5\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    assert load_dataset(written(tmp_path, "a.csv", text)).values.tolist() == TABLE


def test_a_compressed_table_keeps_a_label_that_looks_like_a_comment(tmp_path):
    with pytest.warns(SccnfWarning, match="line 2: `# 1` starts a whole row"):
        dataset = load_dataset(written(tmp_path, "a.csv.gz", gzip.compress(b"well,x\n# 1,5\n# later\nB,6\n")), "well")
    assert (dataset.values.tolist(), dataset.labels.tolist()) == ([[5], [6]], ["# 1", "B"])


def test_one_column_is_not_split(tmp_path):
    dataset = load_dataset(written(tmp_path, "a.csv", "body weight\n1.5\n2\n"))
    assert (dataset.values.tolist(), dataset.reading.columns) == ([[1.5], [2.0]], ["body weight"])


def test_columns_and_labels_are_found_by_name_in_any_case_and_order(tmp_path):
    path = written(tmp_path, "a.csv", "id;Y;Group;x\na;2;007;1\nb;4;NA;3\n")
    dataset = load_dataset(path, "group", Reading(["x", "y"]))
    assert (dataset.values.tolist(), dataset.labels.tolist()) == ([[1, 2], [3, 4]], ["007", "NA"])


def test_columns_without_a_header_are_numbered(tmp_path):
    dataset = load_dataset(written(tmp_path, "a.csv", "1,2,cat\n3,4,dog\n"), "V3")
    assert (dataset.values.tolist(), dataset.labels.tolist()) == ([[1, 2], [3, 4]], ["cat", "dog"])


@pytest.mark.parametrize("text", ["cat\ndog\ncat\n", "species\ncat\ndog\ncat\n", "label\ncat\ndog\ncat"])
def test_a_file_of_labels_may_have_a_header(tmp_path, text):
    assert load_dataset(TABLE, written(tmp_path, "labels.csv", text)).labels.tolist() == ["cat", "dog", "cat"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("3.25", "NA"), "line 3: `x` is missing"),
        (BODY.replace("1.5", ""), "line 1: `V1` is missing"),
        (CLEAN.replace("1.5,-2", "NaN,NaN"), "line 2: `x` is missing"),
        (CLEAN.replace("1.5", "1.5 kg"), "line 2: `x` is `1.5 kg`, which is not a number"),
        (BODY.replace("1.5", "1.5 kg"), "line 1: `V1` is `1.5 kg`, which is not a number"),
        (CLEAN.replace("6000.5", "inf"), "line 4: `y` is missing or not finite"),
        (CLEAN.replace("3.25,4", "3.25"), "line 3 has 1 cell, but should have 2"),
        (BODY.replace("1.5,-2", "1.5,-2,7"), "line 1 has 3 cells, but should have 2"),
        (BODY.replace("1.5,-2", "1.5"), "line 1 has 1 cell, but should have 2"),
        ("name,x\nann,1\nbob,2\n", "`name` is `ann`.*--labels"),
        ("x\ty\n1,234\t2\n5,678\t3\n", "decimals or thousands"),
        ("x;y\n1,5;1.234\n2,5;7\n", "`1.234`, in which a comma or point"),
        ("x\n1,5\n2,5\n", "line 2 has 2 cells, but should have 1"),
        ("x,x\n1,2\n3,4\n", "2 columns named `x`"),
        ("400.5,410.5\n" + BODY.replace("6000", "6") * 4, "line 1 may be data or a header"),
        ("2019,2020\n" + BODY * 4, "line 1 may be data or a header"),
        ("\n", "is empty"),
    ],
)
def test_a_bad_table_is_refused_with_the_place_and_the_cause(tmp_path, content, message):
    with pytest.raises(SccnfError, match=rf"a\.csv.*{message}"):
        load_dataset(written(tmp_path, "a.csv", content))


def test_idx_is_read_plain_or_compressed_and_big_endian(tmp_path):
    images = struct.pack(">4B3I", 0, 0, 8, 3, 2, 3, 4) + PIXELS.tobytes()
    labels = written(tmp_path, "labels-idx1", struct.pack(">4BI2h", 0, 0, 0x0B, 1, 2, 7, 300))
    for path in (written(tmp_path, "a-ubyte", images), written(tmp_path, "a.gz", gzip.compress(images))):
        dataset = load_dataset(path, str(labels))
        assert np.array_equal(dataset.values, PIXELS)
        assert dataset.labels.tolist() == ["7", "300"]
    with pytest.raises(SccnfError, match="promises 24 bytes, but 23 follow"):
        load_dataset(written(tmp_path, "short", images[:-1]))
    with pytest.raises(SccnfError, match="not a whole gzip"):
        load_dataset(written(tmp_path, "short.gz", gzip.compress(images)[:-5]))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[1, 2], [3, np.nan]]), r"index \[1, 1\]: the value is nan"),
        (np.array([{}, {}]), "Python objects"),
        (np.array(["a", "b"]), "real numbers are needed"),
        (np.ones((0, 3)), "has shape"),
        (np.ones((5, 3)), "no two rows that differ"),
        (np.eye(600)[:2, None], "the limit is 512"),
    ],
)
def test_a_bad_array_is_refused_by_name(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(SccnfError, match=rf"a\.npy.*{message}"):
        Units.of(load_dataset(tmp_path / "a.npy"))


@pytest.fixture
def folder(tmp_path):
    for name, pixels in zip(("cat/1.png", "dog/deep/2.PNG"), PIXELS, strict=True):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / name)
    written(tmp_path, "README.txt", "pets")
    written(tmp_path, "cat/._1.png", "left by macOS")
    return tmp_path


def test_subfolders_are_classes(folder):
    dataset = load_dataset(folder)
    assert np.array_equal(dataset.values, PIXELS)
    assert dataset.labels.tolist() == ["cat", "dog"]


def test_grey_joins_colour_and_a_turned_photo_is_set_upright(folder):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS[0])).convert("RGB").save(folder / "cat/2.png", exif=exif)
    assert np.array_equal(load_dataset(folder).values, np.repeat(PIXELS[[0, 0, 1], :, :, None], 3, axis=3))


def test_sixteen_bit_images_keep_their_values(tmp_path):
    Image.fromarray(PIXELS[1].astype(np.uint16) * 200).save(tmp_path / "1.png")
    assert load_dataset(tmp_path).values.max() == 46000
    Image.fromarray(PIXELS[0]).save(tmp_path / "2.png")
    with pytest.raises(SccnfError, match="differ in bit depth"):
        load_dataset(tmp_path)


def test_mixed_sizes_are_refused_unless_resized(folder):
    Image.new("L", (9, 9), 77).save(folder / "dog/big.png")
    with pytest.raises(SccnfError, match=r"big\.png is 9 x 9 pixels, but .*1\.png is 4 x 3: use --resize"):
        load_dataset(folder)
    assert load_dataset(folder, reading=Reading(resize=2)).values[1].tolist() == [[77, 77], [77, 77]]


@pytest.mark.parametrize(
    ("name", "cut", "message"),
    [("cat/bad.png", 3, "not an image"), ("cat/bad.png", 50, "truncated"), ("bad.png", None, "has no class")],
)
def test_a_bad_image_is_named(folder, name, cut, message):
    written(folder, name, (folder / "cat/1.png").read_bytes()[:cut])
    with pytest.raises(SccnfError, match=rf"bad\.png.*{message}"):
        load_dataset(folder)


def test_units_standardise_each_channel_and_set_a_constant_one_aside():
    images = np.random.default_rng(0).integers(0, [256, 40, 1, 256], (50, 5, 6, 4)).astype(np.uint8)
    units = Units.of(dataset := Dataset("images", images))
    points = units.to_model(dataset)
    assert points.shape == (50, 3, 5, 6)
    np.testing.assert_allclose(points.mean((0, 2, 3)), 0, atol=1e-6)
    np.testing.assert_allclose(points.std((0, 2, 3)), 0.5, atol=1e-3)
    assert np.array_equal(units.to_user(points), images)
