import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest

from verl_ext.cli import main
from verl_ext.commands.prepare.instructions import INSTRUCTION

PROBLEM = "What is 5 times 5?"
ROWS = [("What is 1,000 + 1; say?", "1001"), ('Two lines,\n"quoted", é', "\\frac{1}{2}"), (PROBLEM, "25")]


@pytest.fixture(autouse=True)
def no_formula_is_graded(monkeypatch):
    """Starting the grader takes seconds; test_prepare_rows.py tests that check."""
    monkeypatch.setattr("verl_ext.commands.prepare.account.find_spec", lambda name: None)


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
def test_a_dataset_in_its_published_schema_loads(prepare, tmp_path, name):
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
        ("joined.jsonl", b"".join(as_jsonl([each]).encode("utf-8-sig") for each in RECORDS)),
        ("lines.jsonl.gz", gzip.compress(as_jsonl(RECORDS).encode())),
        ("table.csv.bz2", bz2.compress(as_csv().encode())),
        ("array.json.xz", lzma.compress(json.dumps(RECORDS).encode())),
        ("lines.jsonl.zst", pyarrow.compress(as_jsonl(RECORDS).encode(), "zstd", asbytes=True)),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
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
        ("a.json", json.dumps(RECORDS)[:-9], "a.json: is not JSON (Unterminated string starting at: line 1 column"),
        ("jq.json", "\n".join(json.dumps(each, indent=2) for each in RECORDS), "as jq -c and"),
        ("wrapped.json", json.dumps({"examples": RECORDS}, indent=1), "is neither an array of rows nor"),
        ("wrapped.json", json.dumps({"examples": RECORDS}), "no problem among its columns (examples)"),
        ("by-id.json", json.dumps({f"p{n}": each for n, each in enumerate(RECORDS)}), "neither an array of rows"),
        ("pandas.json", json.dumps({key: {"0": each} for key, each in RECORDS[0].items()}), 'orient="records"'),
        ("lines.txt", as_jsonl(RECORDS), "Rename a text file"),
        ("a.jsonl", '{"problem": ' + "[" * 50_000 + "]}", "line 1: is not JSON (maximum recursion depth"),
        ("a.json", f'[{{"problem": "p", "answer": {"7" * 5000}}}]', "5000 digits"),
        ("a.parquet", "PAR1", "not a whole parquet file"),
        ("a.xlsx", "PK", 'sheet as "CSV UTF-8"'),
        ("a.csv", f"```csv\n{as_csv()}```\n", "line 7: has an empty answer"),
        ("a.csv", as_csv() + "Short\n", "line 6: has an empty answer"),
        ("a.jsonl", "// exported\n" + as_jsonl(RECORDS), "It begins '// exported'"),
        ("a.json", '[{"problem": "p", "answer": NaN}]', "item 1: has an empty answer"),
        ("a.zip", "PK", "unpack an archive"),
        ("a.jsonl.gz", gzip.compress(as_jsonl(RECORDS).encode())[:-12], "a.jsonl.gz: Compressed file ended"),
        ("a.jsonl.zst", "plain text", "a.jsonl.zst: Unable to decompress"),
        ("a.jsonl.zst", pyarrow.compress(as_jsonl(RECORDS).encode(), "zstd", asbytes=True)[:-3], "file ended"),
        ("a.jsonl", as_jsonl(RECORDS).encode() + b'{"problem": "caf\xe9", "answer": 1}', "line 4: is not UTF-8"),
        ("a.json", b'[{"problem": "caf\xe9", "answer": 1}]', "line 1: is not UTF-8"),
        ("a.jsonl", r'{"problem": "\ud83d", "answer": 1}', "line 1: has half of a character"),
        ("a.tsv", "problem\tanswer\nNine eighths?\t1,125\n", "line 2: has '1,125' in answer"),
        ("a.tsv", 'problem\tanswer\n"Open\t1\nNext\t2\nA 3"\t3\n', "line 2: opens a quote that runs into later lines"),
        ("a.csv", as_csv([*ROWS, ("Total", "1026.5")]), "line 6: has 'Total' in problem"),
        ("missing.csv", None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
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


def write_files(folder, files):
    for name, records in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / name)
        else:
            text = records if isinstance(records, str) else as_jsonl(records)
            (folder / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())


def test_every_file_of_a_folder_is_read_or_named(prepare, tmp_path):
    shards = {"a/more.jsonl.gz": RECORDS[:1], "b.csv": as_csv(ROWS[1:2]), "train-0.parquet": RECORDS[2:]}
    others = {"README.md": "# Mine", ".cache/x.json": "{", "late.xlsx": "PK"}
    write_files(tmp_path / "set [v2]", shards | others)
    rows, printed = prepare("set [v2]")
    assert rows == ROWS and "Read 3 files" in printed
    assert "late.xlsx" in printed and "README" not in printed
    write_files(tmp_path / "set [v2]", {"stats.json": '{"rows": 3}'})
    assert "stats.json, line 1: has no problem among its columns (rows)" in prepare("set [v2]")[1]


def test_a_bad_row_in_a_folder_is_named_by_its_own_file(prepare, tmp_path):
    write_files(tmp_path / "set", {"a.jsonl": RECORDS, "b.jsonl": [RECORDS[0], {"problem": "p"}]})
    assert "b.jsonl, line 2: has no answer" in prepare("set")[1]


def test_a_glob_reads_what_it_matches(prepare, tmp_path):
    write_files(tmp_path, {"set/a.jsonl": RECORDS[:1], "set/b/c.jsonl": RECORDS[1:], "set/d.csv": as_csv([("x", 1)])})
    rows, printed = prepare("set/**/*.jsonl")
    assert rows == ROWS and "data_source: set (3)" in printed
    assert "No data file matches" in prepare("set/*.tsv")[1]


def test_files_outside_the_chosen_split_are_named(prepare, tmp_path):
    write_files(tmp_path / "set", {"dev/1.jsonl": RECORDS[:1], "extra.jsonl": RECORDS[1:2], "train.jsonl": RECORDS[2:]})
    rows, printed = prepare("set", "--split", "validation")
    assert rows == ROWS[:1] and "not of the split validation: 2" in printed and "extra.jsonl" in printed
    assert prepare("set", "--split", "*")[0] == ROWS
    assert "has the splits train, validation" in prepare("set", "--split", "test")[1]


TRAIN, TEST = {**RECORDS[0], "split": "train"}, {**RECORDS[1], "split": "test"}
CARD = "---\nconfigs:\n- config_name: default\n  data_files: all.parquet\n---\n"


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("set/*.jsonl", {"sums_train.jsonl": RECORDS[:1], "sums_test.jsonl": RECORDS[1:2]}),
        ("set/*/0.jsonl", {"train/0.jsonl": RECORDS[:1], "test/0.jsonl": RECORDS[1:2]}),
        ("set/all.jsonl", {"all.jsonl": [TRAIN, TEST]}),
        ("set/*", {"a.jsonl": [TRAIN], "b.jsonl": [{**RECORDS[1], "extra_info": {"split": "test"}}]}),
        ("set", {"train.parquet": [TRAIN, TEST]}),
        ("set", {"README.md": CARD, "all.parquet": [TRAIN, TEST]}),
    ],
)
def test_training_and_test_rows_are_merged_only_on_request(prepare, tmp_path, source, files):
    write_files(tmp_path / "set", files)
    rows, printed = prepare(source, "--skip-bad-rows")
    assert rows is None and "has the splits train, test. Choose one with --split, or all with --split '*'" in printed
    assert prepare(source, "--split", "train")[0] == ROWS[:1]
    assert prepare(source, "--split", "test")[0] == ROWS[1:2]
    assert sorted(prepare(source, "--split", "*")[0]) == sorted(ROWS[:2])


def test_the_rows_of_a_chosen_split_must_agree_on_its_name(prepare, tmp_path):
    write_files(tmp_path / "set", {"train.jsonl": [TRAIN, TEST], "test.jsonl": [TRAIN]})
    assert prepare("set", "--split", "test")[0] == ROWS[:1]
    assert "column 'split' says test, train" in prepare("set", "--split", "train")[1]


def test_a_saved_dataset_has_its_own_names_for_its_splits(prepare, tmp_path):
    from datasets import Dataset, DatasetDict

    splits = {"easy": Dataset.from_list(RECORDS[:1]), "hard": Dataset.from_list(RECORDS[1:])}
    DatasetDict(splits).save_to_disk(tmp_path / "set")
    assert "has the splits easy, hard. Choose one with --split" in prepare("set")[1]
    assert prepare("set", "--split", "hard")[0] == prepare("set/hard")[0] == ROWS[1:]


def test_a_datasets_dev_is_not_its_validation_and_its_cache_is_not_data(prepare, tmp_path):
    from datasets import Dataset, DatasetDict, load_from_disk

    splits = {"dev": Dataset.from_list(RECORDS[:1]), "validation": Dataset.from_list(RECORDS[1:])}
    DatasetDict(splits).save_to_disk(tmp_path / "set")
    load_from_disk(tmp_path / "set").map(lambda row: {"answer": "0"})
    assert list(tmp_path.glob("set/dev/cache-*.arrow"))
    assert prepare("set", "--split", "dev")[0] == ROWS[:1] and prepare("set", "--split", "validation")[0] == ROWS[1:]


def test_a_task_without_its_test_script_is_told_which_datasets_have_one(prepare):
    row = {"problem_statement": "Mend it.", "instance_id": "a-1", "FAIL_TO_PASS": ["t"], "PASS_TO_PASS": []}
    assert "SWE-bench/SWE-bench_Verified" in prepare("a.jsonl", content=as_jsonl([row]))[1]


def test_a_dataset_card_chooses_the_files_through_the_hubs_library(prepare, tmp_path):
    card = "---\nconfigs:\n" + "".join(f"- config_name: {n}\n  data_files: {n}.parquet\n" for n in "ab") + "---\n"
    write_files(tmp_path / "set", {"README.md": card, "a.parquet": RECORDS[:1], "b.parquet": RECORDS[1:]})
    rows, printed = prepare("set", "--subset", "b")
    assert rows == ROWS[1:] and "README.md" in printed


def test_split_and_subset_are_applied_to_a_file_or_refused(prepare):
    labelled = as_jsonl(
        {**each, "Split": split} for each, split in zip(RECORDS, ("train", "Test", "test"), strict=True)
    )
    assert prepare("a.jsonl", "--split", "test", content=labelled)[0] == ROWS[1:]
    rows, printed = prepare("a.jsonl", "--split", "*")
    assert rows == ROWS and "several splits: train (1), test (2)" in printed
    assert "has the splits train, test" in prepare("a.jsonl", "--split", "dev")[1]
    assert "has no subset 'main'" in prepare("a.jsonl", "--subset", "main")[1]
    assert "has no column 'split'" in prepare("b.jsonl", "--split", "test", content=as_jsonl(RECORDS))[1]
    assert prepare("test.jsonl", "--split", "test", content=as_jsonl(RECORDS))[0] == ROWS


@pytest.mark.parametrize("path", ["aime/test.jsonl", "aime/data/train-00000-of-00001.parquet", "x/aime.jsonl.gz"])
def test_a_benchmark_is_named_by_the_last_part_of_its_path_that_says_anything(prepare, tmp_path, path):
    write_files(tmp_path, {path: RECORDS})
    assert "data_source: aime (3)." in prepare(path)[1]


def test_files_of_different_years_keep_different_names(prepare, tmp_path):
    write_files(tmp_path, {"aime/test_2024.jsonl": RECORDS})
    assert "data_source: test_2024 (3)." in prepare("aime/test_2024.jsonl")[1]


def test_a_point_that_may_mark_thousands_is_reported_in_a_file_with_semicolons(prepare):
    assert "line 2: 24.000" in prepare("a.csv", content="problem;answer\nHow many?;24.000\n")[1]


def test_a_stray_quote_that_joins_lines_of_a_csv_file_is_reported(prepare):
    assert "a stray quote" in prepare("a.csv", content='problem,answer\n"Open,1\nA 3",3\n')[1]
    assert "a stray quote" not in prepare("a.csv", content=as_csv())[1]


def test_no_input_is_overwritten_and_an_error_keeps_the_earlier_output(tmp_path, capsys):
    def run(source, out, *flags):
        return main(["prepare", str(tmp_path / source), "--out", str(tmp_path / out), *flags])

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    write_files(tmp_path, {"set/a.parquet": RECORDS, "bad.jsonl": as_jsonl(RECORDS * 1000) + "{"})
    assert run("set", "set/out.parquet") == 0
    assert run("set", "set/out.parquet") == 1 and "lies among them" in capsys.readouterr().err
    before = files()
    assert run("set", "set/a.parquet") == run("set/*", "set/a.parquet") == run("set/a.parquet", "set/a.parquet") == 1
    assert run("set/a.parquet", "set/out.parquet", "--overlap-with", str(tmp_path / "set")) == 1
    assert run("bad.jsonl", "set/out.parquet", "--keep-duplicates") == 1
    assert files() == before
