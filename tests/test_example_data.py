"""The examples read files as people save them, or say what is wrong."""

import csv
import io
import json

import datasets
import pytest
from alpaca_template import fill_template, load_template
from data_loading import DataError, load_columns, load_rows
from sft_rows import Columns, training_rows
from text import side_by_side
from tiny import needs

pytestmark = needs("4.57", "the examples")

ROWS = [
    {"q": "日本の首都は？ {input}", "a": "007"},
    {"q": 'say "hi",\nthen stop\u2028here', "a": "NA"},
    {"q": "한국어 질문", "a": "2024-01-02"},
]


def as_csv(**options):
    text = io.StringIO()
    csv.writer(text, **options).writerows([["q", "a"], *(row.values() for row in ROWS)])
    return text.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.jsonl", LINES),
        ("rows.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
        ("rows.json", LINES),
        ("rows.json", json.dumps(ROWS, indent=2)),
        ("rows.csv", as_csv()),
        ("rows.json", "\ufeff" + json.dumps([{"Q ": row["q"], "A": row["a"]} for row in ROWS])),
        ("rows.csv", as_csv(quoting=csv.QUOTE_ALL).replace('"q","a"', '" Q", "A" ').replace('","', '", "')),
        ("rows [1].CSV", "\ufeff\n" + as_csv(quoting=csv.QUOTE_ALL) + ",\n\n"),
    ],
)
def test_text_comes_through_whole(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert list(load_columns(str(tmp_path / name), ["q", "a"])) == ROWS


def test_parquet_and_a_data_set_folder(tmp_path):
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "train.parquet")
    assert list(load_columns(str(tmp_path / "train.parquet"), ["q", "a"])) == ROWS
    assert list(load_columns(str(tmp_path), ["q", "a"])) == ROWS


def test_numbers_and_optional_columns(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"q": 1.50, "a": null}\n{"q": "x"}')
    assert list(load_columns(str(tmp_path / "rows.jsonl"), ["q"], ["a"])) == [
        {"q": "1.50", "a": ""},
        {"q": "x", "a": ""},
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.jsonl", None, "no such file"),
        ("rows.xlsx", b"", "unknown file type"),
        ("rows.jsonl", b"", "no rows"),
        ("rows.jsonl", b'{"question": "x", "a": "y"}', r"no column 'q'. The columns are \['question', 'a'\]"),
        ("rows.jsonl", b'{"q": "x", "a": "y"}\n{"q": "x"}', "row 2 has nothing in 'a'"),
        ("rows.jsonl", b'{"q": "x", "a": "y"}\n{"q": ', "line 2"),
        ("rows.jsonl", b'{"q": [{"role": "user"}], "a": "y"}', "holds a list"),
        ("rows.csv", "q,a\n質問,答え".encode("cp932"), "not UTF-8"),
        ("rows.csv", b"q,a\nwell, then,b", "Expected 2 fields in line 2, saw 3"),
        ("rows.csv", b'q,a\n"open,b', "EOF inside string"),
        ("rows.csv", b"q,a\nalone", "row 1 has nothing in 'a'"),
        ("rows.csv", b"q,a,a\n1,2,3", "repeats"),
        ("rows.csv", b"q,a,A \n1,2,3", "repeats 'a'"),
        ("rows.csv", b"q;a\n1;2", "separated by commas"),
        ("rows.parquet", b"not parquet", "[Pp]arquet"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message) as error:
        load_columns(str(tmp_path / name), ["q", "a"])
    assert "\n" not in str(error.value) and name in str(error.value)


def test_an_optional_column_is_found_in_any_case(tmp_path):
    (tmp_path / "rows.csv").write_text("instruction,Input,output\na,b,c")
    assert load_columns(str(tmp_path / "rows.csv"), ["instruction", "output"], ["input"])["input"][0] == "b"


USER, ASSISTANT = {"role": "user", "content": "Hi\n\n007"}, {"role": "assistant", "content": "2024-01-02"}
PAIR = {"prompt": [USER], "completion": [ASSISTANT]}


def sft_rows(tmp_path, rows, **columns):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return training_rows(load_rows(str(tmp_path / "rows.jsonl"), None, "train"), Columns(**columns))


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        ({"Text": "{x}", "id": 1}, {}, {"text": "{x}"}),
        ({"messages": [USER, ASSISTANT], "prompt": "Hi"}, {}, {"messages": [USER, ASSISTANT]}),
        ({"conversations": [{"from": "human", "value": USER["content"]}]}, {}, {"messages": [USER]}),
        (PAIR, {}, PAIR),
        ({"Prompt": USER["content"], " completion": "2024-01-02"}, {}, PAIR),
        ({"instruction": "Hi", "Input": "007", "output": "2024-01-02"}, {}, PAIR),
        ({"My Q": USER["content"], "completion": "2024-01-02", "text": "x"}, {"prompt_column": "my q"}, PAIR),
    ],
)
def test_each_layout_that_sft_trainer_takes(tmp_path, row, columns, expected):
    assert sft_rows(tmp_path, [row], **columns) == [expected]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{**PAIR, "messages": [USER]}], "more than one layout"),
        ([{"question": "a", "answer": "b"}], "Choose with --prompt_column"),
        ([PAIR, {**PAIR, "prompt": "Hi"}], "row 2 of 'prompt' is not a list of messages"),
        ([{"messages": [{"content": "Hi"}]}], "with a role"),
    ],
)
def test_an_ambiguous_layout_is_named(tmp_path, rows, message):
    with pytest.raises(ValueError, match=message):
        sft_rows(tmp_path, rows)


def test_a_template_leaves_the_users_text_alone(tmp_path):
    row = {"instruction": "{input} \\1 {0}", "input": "입력"}
    assert fill_template(load_template("alpaca_short"), row).startswith(
        "### Instruction:\n{input} \\1 {0}\n\n### Input:\n입력"
    )
    (tmp_path / "mine.json").write_text(
        '{"prompt_input": "{x} {instruction} {input}", "prompt_no_input": "{instruction}"}'
    )
    assert fill_template(load_template(str(tmp_path / "mine.json")), row) == "{x} {input} \\1 {0} 입력"
    with pytest.raises(DataError, match="alpaca_short"):
        load_template("absent")


def test_wide_characters_line_up():
    assert side_by_side("日本語です", "abc\nd", width=6) == "日本語 | abc\nです   | d"
