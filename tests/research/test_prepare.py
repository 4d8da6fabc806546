import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from verl_ext.cli import main
from verl_ext.data.math_rows import INSTRUCTION

PROBLEM = "What is 5 times 5?"
ROWS = [("What is 1,000 + 1; say?", "1001"), ('Two lines,\n"quoted", é', "\\frac{1}{2}"), (PROBLEM, "25")]


@pytest.fixture
def prepare(tmp_path, capsys):
    def run(source, *flags, content=None):
        """(problem, answer) pairs, or None on failure; and what was printed."""
        if content is not None:
            (tmp_path / source).write_bytes(content if isinstance(content, bytes) else content.encode())
        out = tmp_path / "out" / "data.parquet"
        out.unlink(missing_ok=True)
        status = main(["prepare", str(tmp_path / source), "--out", str(out), *flags])
        printed = "".join(capsys.readouterr())
        if status:
            assert not list(out.parent.glob("*"))
            return None, printed
        rows = pyarrow.parquet.read_table(out).to_pylist()
        assert [row["extra_info"]["index"] for row in rows] == list(range(len(rows)))
        texts = (row["prompt"][0]["content"].removesuffix(f"\n\n{INSTRUCTION}") for row in rows)
        return list(zip(texts, (row["reward_model"]["ground_truth"] for row in rows), strict=True)), printed

    return run


def as_csv(rows=ROWS, header=("problem", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


RECORDS = [{"problem": problem, "answer": answer} for problem, answer in ROWS]
DAPO_PROMPT = f"Solve the following math problem step by step. Go.\n\n{PROBLEM}\n\nRemember to put your answer."

# One row in the columns that each dataset publishes. The text is ours.
SCHEMAS = {
    "DAPO-Math-17k": {
        "data_source": "math_dapo",
        "prompt": [{"content": DAPO_PROMPT, "role": "user"}],
        "ability": "MATH",
        "reward_model": {"ground_truth": "25", "style": "rule-lighteval/MATH_v2"},
        "extra_info": {"index": "9a9b"},
    },
    "gsm8k": {"question": PROBLEM, "answer": "5 * 5 = <<5*5=25>>25\n#### 25"},
    "MATH-500": {
        "problem": PROBLEM,
        "solution": "It is $\\boxed{25}$.",
        "answer": "25",
        "subject": "Algebra",
        "level": 1,
    },
    "MATH": {"problem": PROBLEM, "level": "Level 1", "solution": "Not \\boxed{5}.\nIt is $\\boxed{25}$."},
    "aime_2024": {"id": 60, "problem": PROBLEM, "solution": "Multiply.", "answer": "025", "year": "2024"},
    "AIME_2024": {"ID": "2024-I-1", "Problem": PROBLEM, "Solution": "Multiply.", "Answer": 25},
    "aime25": {"problem": PROBLEM, "answer": 25, "id": "0"},
    "amc23": {"id": 0, "problem": PROBLEM, "answer": 25.0, "question": PROBLEM},
    "minervamath": {"question": PROBLEM, "answer": "25.0"},
    "olympiadbench": {"question": PROBLEM, "solution": ["Multiply."], "final_answer": ["$25$"], "unit": None},
    "OpenMath": {"problem": PROBLEM, "expected_answer": "25"},
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_dataset_in_its_published_schema_loads_through_the_hubs_library(prepare, tmp_path, name):
    (tmp_path / name / "data").mkdir(parents=True)
    table = pyarrow.Table.from_pylist([SCHEMAS[name]] * 100)
    pyarrow.parquet.write_table(table, tmp_path / name / "data" / "test-00000-of-00001.parquet")
    rows, printed = prepare(name)
    assert rows == [(PROBLEM, "25")] and "Left out 99 duplicates" in printed


def test_a_dataset_with_several_splits_needs_one_named(prepare, tmp_path):
    (tmp_path / "set").mkdir()
    for split, record in zip(("train", "test"), RECORDS, strict=False):
        (tmp_path / "set" / f"{split}.jsonl").write_text(as_jsonl([record]))
    assert "train, test. Choose one with --split" in prepare("set")[1]
    assert prepare("set", "--split", "test")[0] == [ROWS[1]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", as_csv()),
        ("excel.CSV", ("\ufeff" + as_csv(delimiter=";").replace("\n", "\r\n")).encode()),
        ("unicode.tsv", as_csv(delimiter="\t").encode("utf-16")),
        (
            "titled.csv",
            "sep=;\nMy problems, 2026;\n\n" + as_csv(header=(" Problem ", "Final Answer"), delimiter=";") + "\n;\n",
        ),
        ("lines.jsonl", "\ufeff\n" + as_jsonl(RECORDS).replace("\n", "\r\n\r\n")),
        ("lines.json", as_jsonl(RECORDS).replace('"problem"', '"QUESTION"').rstrip()),
        ("array.json", json.dumps(RECORDS, indent=2).encode("utf-8-sig")),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_rows(prepare, name, content):
    assert prepare(name, content=content)[0] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", as_csv() + "No answer,\n", "line 6: has an empty answer"),
        ("a.csv", as_csv() + "One, two,3\n", "line 6: has 3 cells under 2 columns"),
        ("a.csv", as_csv() + '"Never closed,3\n', "line 6: is not CSV"),
        ("a.csv", as_csv() * 2, "line 6: repeats the header"),
        ("a.csv", as_csv().encode("cp1252"), "line 4: is not UTF-8"),
        ("a.csv", as_csv(header=("text", "answer")), "--problem-column"),
        ("a.csv", "problem;answer\nHalf of 5?;2,5\n", "line 2: has '2,5' in answer; write a decimal with a point"),
        ("a.csv", "", "has no rows"),
        ("a.jsonl", as_jsonl(RECORDS * 1000) + '{"problem": "cut', "line 3001: is not JSON"),
        ("a.jsonl", '{"problem": "p", "solution": "It is 4 or so."}', "line 1: has a worked solution"),
        ("a.json", json.dumps(RECORDS)[:-9], "after item 2: is not JSON"),
        ("a.parquet", "PAR1", "not a whole parquet file"),
        ("a.xlsx", "PK", "can't tell the format"),
        ("missing.csv", None, "No such file"),
    ],
)
def test_a_bad_file_gets_its_line_and_cause_and_leaves_no_output(prepare, name, content, message):
    rows, printed = prepare(name, "--keep-duplicates", content=content)
    assert rows is None and message in printed


def test_skipped_rows_are_listed_and_counted(prepare):
    rows, printed = prepare("a.csv", "--skip-bad-rows", content=as_csv([("No answer", ""), *ROWS]))
    assert rows == ROWS and "line 2: has an empty answer" in printed and "Left out 1 bad rows" in printed


def test_flags_override_the_guess(prepare):
    content = as_csv([("wrong", "right", "0", "1e-3")], header=("problem", "My Text", "answer", "key"))
    assert prepare("a.csv", "--problem-column", "My Text", "--answer-column", "KEY", content=content)[0] == [
        ("right", "1e-3")
    ]


def test_overlap_is_found_in_a_prepared_file_despite_case_and_spacing(prepare, tmp_path):
    prepare("test.csv", content=as_csv([("what is $5$  times 5?", "25"), ("Another", "1")]))
    (tmp_path / "out" / "data.parquet").rename(tmp_path / "test.parquet")
    rows, printed = prepare("train.csv", "--overlap-with", str(tmp_path / "test.parquet"), content=as_csv())
    assert rows == ROWS and "1 of them are also in" in printed
