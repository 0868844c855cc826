import gzip
import io
import sys
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from marglik import InputError
from marglik.tables import text_reader
from marglik.tables.options import TableOptions
from marglik.tables.stream import ColumnStream
from marglik.tables.table import as_table, read_table

X = [1234.5, -2.25, 3.0]
CLEAN = "name,x\nann,1234.5\nbob,-2.25\ncy,3\n"


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="t.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def stream_column(source, column="x", **options):
    stream = ColumnStream(source, [column], TableOptions(**options))
    return np.concatenate([chunk.values[0] for chunk in stream]).tolist(), stream


EQUIVALENT_FILES = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r").rstrip(),
    "gzip": gzip.compress(CLEAN.encode()),
    "cp1252": CLEAN.replace("ann", "Zoë").encode("cp1252"),
    "utf-16": CLEAN.encode("utf-16"),
    "unlabelled sum": CLEAN + ",1235.25\n",
    "full-width digits": CLEAN.replace("-2.25", "－２．２５"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned": "name      x\nann  1234.5\n bob  -2.25\ncy\t3\n",
    "aligned, decimal commas": "name x\nann 1234,5\nbob -2,25\ncy 3,0\n",
    "numpy": "# made by a script\n# i x\n1 1.2345e3\n2 -2.25\n3 3\n",
    "R": '"name" "x"\n"1" "ann a" 1234.5\n"2" "bob" -2.25\n"3" "cy" 3\n',
    "pandas index": ",x\n0,1234.5\n1,-2.25\n2,3\n",
    "german": "name;x\nann;1.234,5\nbob;-2,25\ncy;3\n",
    "french": "name;x\nann;1\u00a0234,5\nbob;−2,25\ncy;3\n",
    "thousands": 'name,x\nann,"1,234.5"\nbob,-2.25\ncy,3\n',
    "excel hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Results, spring\n\n" + CLEAN,
    "padded title": "Results,\n" + CLEAN,
    "details": "Exported by,Ann\nYear,2024\n\n" + CLEAN,
    "empty rows": "\nname, X \nann,1234.5\n,\n  \nbob, -2.25\n\ncy,3\n,\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "line break in a cell": CLEAN.replace("ann", '"ann\nlee"'),
    "commas and line breaks in a cell": CLEAN.replace("ann", '"lee, ann\nof 2, High St\n"'),
    "semicolons in the text": "x,tags\n1234.5,a;b\n-2.25,c;d\n3,e;f\n",
    "hashtags": CLEAN.replace("bob", "#bob"),
    "total": CLEAN + "Total,1235.25\n",
    "summaries and footnote": CLEAN + "\nMean,411.75\nSD,712\nSource: a survey\n",
    "subtotals": "g,x\na,1234.5\na,-2.25\nSubtotal,1232.25\nb,3\nSubtotal,3\n",
    "concatenated": "name,x\nann,1234.5\nname,x\nbob,-2.25\ncy,3\n",
    "a person called Max": CLEAN.replace("cy", "Max"),
    "numbered": "#,x\n1,1234.5\n2,-2.25\n4,3\n",
    "one column": "x\n1234.5\n-2.25\n3\n",
    "one column, titled": "My own data\nx\n1234.5\n-2.25\n3\n",
    "one column, title and gap": 'My data\n""\nx\n1234.5\n-2.25\n3\n',
    "one column, decimal commas": "x\n1234,5\n-2,25\n3\n",
}


@pytest.mark.parametrize("form", EQUIVALENT_FILES)
def test_reader_returns_the_same_values_for_equivalent_files(write_file, form):
    path = write_file(EQUIVALENT_FILES[form])
    assert read_table(path).get_numbers("x").tolist() == X
    assert stream_column(path)[0] == X


@pytest.mark.parametrize("form", ["title", "total", "subtotals", "concatenated", "details"])
def test_notes_list_excluded_rows(write_file, form):
    (note,) = read_table(write_file(EQUIVALENT_FILES[form])).notes
    assert note.startswith("Left out") and "line" in note


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x\n1\nabout 2\n3\n", "'about 2' at line 3"),
        ("x\nabout 1\n2\n3\n", "'about 1' at line 2"),
        ("g x\na 1O\nb 2\nc 3\n", "'1O' at line 2"),
        ("x\n1_000\n2\n3\n", "'1_000' at line 2"),
        ("g,x\na,oops\nb,2\nc,3\n", "'oops' at line 2"),
        ("g,x\n-,kg\na,1\nb,2\n", "'kg' at line 2"),
        ("x\n1\n#DIV/0!\n3\n", "line 3"),
        ("g,x\na,1\nb,2,5\nc,3\nd,4\n", "Line 3 has 3 cells"),
        ("g,w,x\na,1,2\nb,2\nc,3,4\nd,4,5\n", "Line 3 has 2 cells"),
        ("g;x\na;1.234\nb;2.500\nc;12\n", "--decimal"),
        ('g,x\na,"1,234"\nb,12\n', "--decimal"),
        ("g;x\na;1,5\nb;2.5\nc;3,5\n", "'2.5' at line 3"),
        ('x,g\n1,"a\n2,b\n3,c\n', "quote opened on line 2"),
        ('x,g\n1,"a\n2,b"\n3,c\n4,d\n', "quote opened on line 2"),
        ("g,x\na,3\nb,1\nc,4\nd,1\ne,5\nf,9\ng,23\n", "line 8 is the sum"),
        ("x,x\n1,2\n3,5\n", "2 columns are called"),
        ("a,b\n1,2\n", "no column 'x'"),
        ("x\n", "no rows|No row"),
        ("", "empty"),
        (CLEAN.encode("utf-16-le"), "--encoding"),
        (gzip.compress(CLEAN.encode())[:-9], "truncated"),
        (b"PAR1 and then nothing", "Parquet"),
        (b"PK\x03\x04 and then nothing", "workbook"),
    ],
)
def test_reader_raises_with_the_cause(write_file, content, message):
    path = write_file(content)
    with pytest.raises(InputError, match=message):
        read_table(path).get_numbers("x")
    with pytest.raises(InputError, match=message):
        stream_column(path)


def test_options_resolve_ambiguous_formats(write_file):
    ambiguous_path = write_file("g;x\na;1.234\nb;12\n")
    assert stream_column(ambiguous_path, decimal=",")[0] == [1234, 12]
    assert stream_column(ambiguous_path, decimal=".")[0] == [1.234, 12]
    assert stream_column(write_file("1,5\n2,25\n"), None, decimal=",")[0] == [1.5, 2.25]
    assert stream_column(write_file(CLEAN.encode("utf-16")), encoding="utf-16")[0] == X
    assert stream_column(write_file("2019,2020\n1,2\n4,7\n"), "2020", header_row=1)[0] == [2, 7]
    assert stream_column(write_file(CLEAN + "Total,7\n"), keep_totals=True)[0] == [*X, 7]


def test_sum_check_keeps_a_short_column(write_file):
    values, stream = stream_column(write_file("1\n2\n3\n4\n10\n"), None)
    assert values == [1, 2, 3, 4, 10]
    assert any("line 5 is the sum" in note for note in stream.notes)


def test_sum_check_keeps_signed_scores(write_file):
    assert len(stream_column(write_file("x\n2\n-1\n2\n-2\n1\n-1\n1\n2\n"))[0]) == 8


def test_strings_and_lists_are_neither_numeric_nor_missing(write_file):
    table = read_table(write_file('g,answers,x\nNa,"1,2",1.234\nnull,"3,4",2.345\nNA,1,7\n'))
    assert table.get_text("g").tolist() == ["Na", "null", ""]
    assert table.get_numbers("x").tolist() == [1.234, 2.345, 7]
    assert stream_column(write_file('x\n1\n""\n\n2\n'))[1].n_missing == 2


def test_header_accepts_sparse_columns_and_years(write_file):
    assert stream_column(write_file("w\tx\n1\t\n5\t\n\t3\n"))[0] == [3]
    assert stream_column(write_file("place,2019\na,1\nb,5\n"), None)[0] == [1, 5]


def test_missing_values_are_counted(write_file):
    path = write_file("g,x\na,NA\nb,1\nc,\nd,999.0\ne,n/a\nf,2\ng,?\n")
    values, stream = stream_column(path, missing=("999", "?"))
    assert (values, stream.n_rows, stream.n_missing) == ([1, 2], 2, 5)
    assert "5 rows with a missing value" in stream.notes[-1]


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
def test_long_files_keep_every_value_and_line_number(write_file, monkeypatch, separator):
    monkeypatch.setattr(text_reader, "HEAD_CHARACTERS", 500)
    monkeypatch.setattr(text_reader, "BLOCK_CHARACTERS", 2000)
    values = [*range(2000), 2.6, *np.random.default_rng(0).normal(size=1000).tolist()]
    mark = "," if separator == ";" else "."
    lines = [f"g{separator}x"] + [f"a{separator}{v}".replace(".", mark) for v in values]
    lines[700:700] = ["", f"b{separator}NA"]
    lines[2500:2500] = [f"b{separator}NA"]
    actual, stream = stream_column(write_file("\n".join(lines)))
    assert actual == values and stream.n_missing == 2
    assert read_table(write_file("\n".join(lines))).get_text("g").tolist().count("b") == 2
    lines[1500] = f"a{separator}12x"
    with pytest.raises(InputError, match="'12x' at line 1501"):
        stream_column(write_file("\n".join(lines)))


def test_globs_join_files_by_column_name(write_file, tmp_path):
    write_file("g,x\na,1\n", "a.csv")
    write_file("X;G\n2,5;b\n7;b\n", "b.csv")
    table = read_table(tmp_path / "*.csv")
    assert table.get_numbers("x").tolist() == [1, 2.5, 7]
    assert table.describe_row(2) == f"line 3 of {tmp_path / 'b.csv'}"
    assert stream_column(tmp_path / "*.csv")[0] == [1, 2.5, 7]


def test_stream_reads_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode())))
    assert stream_column("-")[0] == X


def test_parquet_preserves_types_and_nulls(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {
        "x": pa.array([1.5, None, -99.9, 4], pa.float32()),
        "n": pa.array([1, 2, None, 200], pa.uint8()),
        "g": pa.array(["a", None, "b", "a"]).dictionary_encode(),
    }
    pq.write_table(pa.table(columns), tmp_path / "t", row_group_size=3)
    assert stream_column(tmp_path / "t", missing=("-99.9",))[0] == [1.5, 4]
    assert stream_column(tmp_path / "t", "n")[0] == [1, 2, 200]
    assert read_table(tmp_path / "t").get_text("g").tolist() == ["a", "", "b", "a"]


def test_workbook_selects_sheets_and_limits_extent(tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Data")
    for row in [[], [None, "Title"], [None, "name", "x"], *[[None, "a", x] for x in X]]:
        sheet.append(row)
    sheet.append([None, "Total", sum(X)])
    book.save(tmp_path / "t.xlsx")
    values, stream = stream_column(tmp_path / "t.xlsx", sheet="data")
    assert stream_column(tmp_path / "t.xlsx")[0] == X
    assert values == X and "row 7" in stream.notes[-1]
    with pytest.raises(InputError, match="Its sheets are 'Sheet', 'Data'"):
        stream_column(tmp_path / "t.xlsx", sheet="3")
    sheet["XFD1000000"] = 1
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="stray cell"):
        stream_column(tmp_path / "t.xlsx")


def test_workbook_reads_ods(tmp_path):
    cell = '<table:table-cell office:value-type="float" office:value="{}"/>'
    rows = "".join(f"<table:table-row>{cell.format(x)}</table:table-row>" for x in X)
    with zipfile.ZipFile(tmp_path / "t.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="s">{rows}</table:table>')
    assert stream_column(tmp_path / "t.ods", None)[0] == X


def test_workbook_repeats_merged_labels(tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    for row in [["g", "x"], ["a", 1], [None, 5], ["b", 2]]:
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx").get_text("g").tolist() == ["a", "a", "b"]


def test_frames_and_dicts_agree():
    import pandas as pd
    import polars as pl
    import pyarrow as pa

    columns = {"x": [1.5, None, 3.0], "g": ["a", "b", None]}
    for data in (columns, pd.DataFrame(columns), pl.DataFrame(columns), pa.table(columns)):
        table = as_table(data)
        np.testing.assert_array_equal(table.get_numbers(None), [1.5, np.nan, 3])
        assert table.get_text("G").tolist() == ["a", "b", ""]


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=30),
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("\t", ","), (" ", ".")]),
)
def test_numbers_round_trip_exactly(tmp_path_factory, values, style):
    separator, mark = style
    rows = [f"r{i}{separator}{x:.17e}".replace(".", mark) for i, x in enumerate(values)]
    path = tmp_path_factory.getbasetemp() / "round_trip.txt"
    path.write_text("\n".join([f"id{separator}x", *rows]))
    assert read_table(path, TableOptions(keep_totals=True)).get_numbers("x").tolist() == values
