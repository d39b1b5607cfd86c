import csv
import gzip
import io
import json
import sys

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sapwood.data.csv_rows import csv_rows
from sapwood.data.files import read_rows
from sapwood.errors import BadInput

ROWS = [{"question": "Add 1, 2; then\nstop", "answer": "007"}, {"question": 'Say "é"', "answer": "1.50"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = 'question|answer\n"Add 1, 2; then\nstop"|007\n"Say ""é"""|1.50\n'
CSV = TABLE.replace("|", ",")


def saved(folder, name, content):
    content = content.encode() if isinstance(content, str) else content
    (folder / name).write_bytes(content)
    return folder / name


def rows_of(source):
    return [row for _, row in read_rows(source)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", "\ufeff\n" + LINES.replace("\n", "\r\n\r\n")),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.json", LINES),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.csv", CSV),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("a.csv", '\ufeffquestion,answer\r\n"Add 1, 2; then\nstop",007\r\n"Say ""é""",1.50\r\n'),
        ("a.csv", "sep=;\n" + TABLE.replace("|", ";")),
        ("a.csv", "Sums, week 3\n,\n" + CSV + ",\n\n"),
        ("a.csv", ',question , answer,\n0,"Add 1, 2; then\nstop",007,\n1,"Say ""é""",1.50,\n'),
        ("a.csv", TABLE.replace("|", ", ")),
        ("a.tsv", TABLE.replace("|", "\t")),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name, content):
    assert rows_of(saved(tmp_path, name, content)) == ROWS


def test_places_are_lines_of_the_file(tmp_path):
    places = [place for place, _ in read_rows(saved(tmp_path, "a.csv", "Title\n\n" + CSV))]
    assert places == ["a.csv line 4", "a.csv line 6"]
    assert [place for place, _ in read_rows(saved(tmp_path, "a.jsonl", "\n" + LINES))][1] == "a.jsonl line 3"


def test_values_keep_type_and_spelling(tmp_path):
    text = "".join(
        f'{{"answer": {value}}}\n' for value in ["4", '"1/2"', '["a", "b"]', '"007"', "1.50", "1e3"]
    )
    answers = [row["answer"] for row in rows_of(saved(tmp_path, "a.jsonl", text))]
    assert answers == [4, "1/2", ["a", "b"], "007", 1.5, 1000]
    assert type(answers[0]) is int and [f"{value}" for value in answers[4:]] == ["1.50", "1e3"]


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_parquet_rows_show_only_their_own_tool_parameters(tmp_path, suffix):
    rows = [
        {"prompt": "a", "tools": [{"parameters": {name: {"type": "string"}}}]} for name in ("city", "sum")
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    content = gzip.compress(buffer.getvalue()) if suffix else buffer.getvalue()
    assert rows_of(saved(tmp_path, "a.parquet" + suffix, content)) == rows


def test_cells_that_hold_json_are_parsed(tmp_path):
    text = 'prompt,Tests,answer\n"[{""role"": ""user"", ""content"": ""hi""}]","[""assert f()""]",[1]'
    text += "\n[Note] hi,,2"
    assert rows_of(saved(tmp_path, "a.csv", text)) == [
        {"prompt": [{"role": "user", "content": "hi"}], "tests": ["assert f()"], "answer": "[1]"},
        {"prompt": "[Note] hi", "tests": "", "answer": "2"},
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '{"question": "cut\n' + LINES, "a.jsonl line 3: not valid JSON"),
        ("a.jsonl", LINES + "7\n", "line 3: a row must be an object"),
        ("a.jsonl", '{"a": 1, "a": 2}', "line 1: .* `a` occurs twice"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", CSV.encode("cp1252"), "line 4: not UTF-8"),
        ("a.csv", "question,answer\n1,2,3\n", "line 2: the header has 2 columns .* this row 3"),
        ("a.csv", "question,answer\n1\n", "line 2: .* this row 1"),
        ("a.csv", "question\nAdd 1, 2\n", "line 2: .* this row 2"),
        ("a.csv", 'question,answer\n"open,1\nb,2\n', "line 2: a quoted cell is not closed"),
        ("a.csv", "question,question\n1,2\n", "line 1: two columns"),
        ("a.csv", "prompt,tests\na,assert f()\n", "line 2: the `tests` cell must be a JSON list"),
        ("a.csv", "messages\n[{'role': 'user'\n", "line 2: the `messages` cell"),
        ("a.csv", "prompt\n[{'role': user}]\n", "line 2: the `prompt` cell"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "cannot be read"),
        ("a.parquet", "text", "cannot be read as Parquet"),
        ("a.xlsx", "", "must end in one of"),
    ],
    ids=lambda _: "",
)
def test_a_broken_file_is_refused_with_cause_and_place(tmp_path, name, content, message):
    with pytest.raises(BadInput, match=message):
        rows_of(saved(tmp_path, name, content))


def test_a_misspelt_file_names_the_nearest(tmp_path):
    saved(tmp_path, "train.jsonl", LINES)
    with pytest.raises(BadInput, match=r"did you mean `train\.jsonl`"):
        rows_of(tmp_path / "trian.jsonl")


def test_python_rows_and_functions(tmp_path):
    path = saved(tmp_path, "make.py", "def good():\n    yield 'a'\ndef bad():\n    yield 'a'\n    1 / 0\n")
    assert list(read_rows(f"{path}:good")) == [("make.py:good row 1", {"prompt": "a"})]
    assert rows_of(iter(ROWS)) == ROWS
    with pytest.raises(BadInput, match=r"ZeroDivisionError.*make\.py line 5"):
        rows_of(f"{path}:bad")
    with pytest.raises(BadInput, match="Pass one split"):
        rows_of({"train": ROWS})


def test_hub_sources_through_a_local_data_set(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "sums").mkdir()
    saved(folder, "train.jsonl", LINES)
    saved(folder, "test.jsonl", '{"question": "t", "answer": "1"}\n')
    assert rows_of(f"hub:{folder}") == rows_of(f"hub:{folder}:default") == ROWS
    assert rows_of(f"hub:{folder}:test") == rows_of(f"hub:{folder}:default:test") != ROWS
    with pytest.raises(BadInput, match="tset"):
        rows_of(f"hub:{folder}:tset")
    rows = [{"tools": [{"a": 1}]}, {"tools": [{"b": 2}]}]
    assert rows_of(datasets.Dataset.from_list(rows)) == rows


def test_a_hub_source_without_the_extra_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(BadInput, match=r"pip install .*hub"):
        rows_of("hub:owner/name")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.text('a,;\t"\n\r é0')] * 2)), st.sampled_from(",;\t"))
def test_any_cells_survive_a_round_trip(cells, separator):
    rows = [{"question": "q" + question, "answer": answer} for question, answer in cells]
    writer = csv.DictWriter(text := io.StringIO(), ["question", "answer"], delimiter=separator)
    writer.writeheader()
    writer.writerows(rows)
    assert [row for _, row in csv_rows(text.getvalue(), "a.csv", (), tabs=False)] == rows
