"""What ``prepare`` makes of a row: its prompt, its gold, its other columns, and what the summary says of them."""

import json
from types import SimpleNamespace

import pyarrow.parquet
import pytest

from verl_ext.commands.prepare import account
from verl_ext.commands.prepare.command import Options, prepare
from verl_ext.commands.prepare.instructions import CHOICE_INSTRUCTION, INSTRUCTION
from verl_ext.errors import ExtError
from verl_ext.tasks.math_gold import any_of

PROBLEM = "A bag holds 8 pears. How many are left if 3 are eaten?"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(*rows, file="rows", grade=False, **options):
        source, out = tmp_path / f"{file}.jsonl", tmp_path / f"{file}.parquet"
        source.write_text("".join(json.dumps(row) + "\n" for row in rows))
        with monkeypatch.context() as patch:
            if not grade:  # as without the extra: starting the grader takes seconds
                patch.setattr(account, "find_spec", lambda name: None)
            report = prepare(Options(str(source), out, **options))
        records = pyarrow.parquet.read_table(out).to_pylist()
        return SimpleNamespace(
            summary=report,
            out=str(out),
            records=records,
            chat=[(each["role"], each["content"]) for each in records[0]["prompt"]],
            prompts=[each["prompt"][-1]["content"] for each in records],
            golds=[each["reward_model"]["ground_truth"] for each in records],
        )

    return run


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def test_a_story_comes_before_its_question_once(run):
    rows = [{"Body": f"Ann has {n} hats.", "Question": "How many has she?", "Answer": 2} for n in ("2", "two")]
    whole = {"context": "Bo has 2.", "question": "Bo  has 2. How many?", "answer": 2}
    assert run(*rows, whole, instruction="").prompts == [
        "Ann has 2 hats.\n\nHow many has she?",
        "Ann has two hats.\n\nHow many has she?",
        "Bo  has 2. How many?",
    ]
    assert run(rows[0], instruction="", drop_column=["Body"]).prompts == ["How many has she?"]


SYSTEM, USER = ("system", "Count in base 8."), ("user", PROBLEM)


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        ({"prompt": chat(SYSTEM, USER)}, [SYSTEM, USER]),
        ({"system": SYSTEM[1], "problem": PROBLEM}, [SYSTEM, USER]),
        ({"messages": chat(USER, ("assistant", "5"))}, [USER]),
        ({"messages": chat(("user", "1+1?"), ("assistant", "2"), USER)}, [("user", "1+1?"), ("assistant", "2"), USER]),
        ({"prompt": chat(("user", [{"type": "text", "text": PROBLEM}]))}, [USER]),
        ({"prompt": json.dumps(chat(SYSTEM, USER))}, [SYSTEM, USER]),
        ({"prompt": [{"from": "system", "value": SYSTEM[1]}, {"from": "human", "value": PROBLEM}]}, [SYSTEM, USER]),
        ({"conversations": [{"from": "user", "value": PROBLEM}, {"from": "gpt", "value": "5"}]}, [USER]),
        ({"prompt": repr(chat(SYSTEM, USER))}, [SYSTEM, USER]),
    ],
)
def test_a_chat_is_kept_up_to_the_users_last_turn(run, row, turns):
    assert run({**row, "answer": 5}, instruction="").chat == turns


def test_a_message_with_a_picture_is_refused(run):
    with pytest.raises(ExtError, match="line 1: has a message in prompt whose content is not all text"):
        run({"prompt": chat(("user", [{"type": "image", "image": "a.png"}])), "answer": 1})


@pytest.mark.parametrize(
    ("column", "picture", "none"),
    [("image", "a.png", None), ("images", ["a.png"], "[]"), ("image_2", {"path": "a.png"}, {"path": None})],
)
def test_a_problem_loses_its_picture_only_if_the_user_says_so(run, column, picture, none):
    rows = [{"problem": PROBLEM, column: none, "answer": 5}, {"problem": "Find x.", column: picture, "answer": 6}]
    with pytest.raises(ExtError, match=f"line 2: has an image .*--drop-column {column}.*--skip-bad-rows"):
        run(*rows)
    assert run(*rows, skip_bad_rows=True).golds == ["5"]
    assert run(*rows, drop_column=[column]).golds == ["5", "6"]


def test_a_picture_is_known_by_its_bytes_under_any_name(tmp_path):
    row = {"problem": PROBLEM, "answer": 5, "sketch": {"bytes": b"PNG", "path": None}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    with pytest.raises(ExtError, match="--drop-column sketch"):
        prepare(Options(str(tmp_path / "a.parquet"), tmp_path / "out.parquet"))


@pytest.mark.parametrize(
    ("row", "numbers"),
    [
        ({"choices": ["9", "1", "2"], "answer": 1}, "from-0"),
        ({"choices": [9, 1, 2], "answer": "2"}, "from-1"),
        ({"choices": "['9', '1', '2']", "answer": 1}, "text"),
        ({"options": ["A)9", "B)1", "C)2"], "answer": "b"}, None),
        ({"options": "(A) 9 (B) 1 (C) 2", "answer": "(B) 1"}, None),
        ({"options": {"A": "9", "B": "1", "C": "2", "D": None}, "answer": "B"}, None),
        ({"choices": {"text": ["9", "1", "2"], "label": ["1", "2", "3"]}, "answerKey": "2"}, None),
        ({"A": 9, "B": 1, "C": 2, "answer": "B"}, None),
        ({"question": "Which is least?\n\nA. 9\nB. 1\nC. 2", "choices": ["9", "1", "2"], "answer": "B"}, None),
    ],
)
def test_choices_are_shown_under_letters_and_the_gold_is_a_letter(run, row, numbers):
    result = run({"question": "Which is least?", **row}, choice_numbers=numbers)
    assert result.prompts == [f"Which is least?\n\nA. 9\nB. 1\nC. 2\n\n{CHOICE_INSTRUCTION}"] and result.golds == ["B"]


def test_a_choice_is_never_guessed(run):
    row = {"question": "Which?", "choices": ["9", "1", "2"]}
    with pytest.raises(ExtError, match="--choice-numbers"):
        run({**row, "answer": 1})
    with pytest.raises(ExtError, match="names 0 of the choices"):
        run({**row, "answer": 3}, choice_numbers="from-0")
    assert run({**row, "answer": 9}, {**row, "answer": "AC"}).golds == ["A", "A, C"]
    assert run({"problem": "Add a and b.", "a": 1, "b": 2, "answer": 3}, instruction="").prompts == ["Add a and b."]


@pytest.mark.parametrize(
    "wrapped",
    [
        '{} Let\'s think step by step and output the final answer after "####".',
        "{} Let's think step by step and output the final answer within \\boxed{{}}.",
        "{}\nShow your reasoning. Put the result in <answer> </answer> tags.",
        "Solve the following problem. Make sure to put the answer (and only answer) inside \\boxed{{}}.\n\n{}",
        '{}\n\nThe last line of your response should be of the form "Answer: ".',
    ],
)
def test_a_request_for_the_answers_form_gives_way_to_ours(run, wrapped):
    problems = [PROBLEM, "Name the point A.", "Simplify $\\frac{6}{8}$", "Halve 3. Give your answer as a decimal."]
    problems += ["Solve\n$2x = 10$", "$2x = 10$. Solve."]
    result = run(*({"problem": wrapped.format(each), "answer": 5} for each in problems))
    assert result.prompts == [f"{each}\n\n{INSTRUCTION}" for each in problems] and "from 6 rows" in result.summary


def test_a_request_that_says_more_is_kept_and_is_the_only_one(run):
    for problem in ("How far? Give the answer in metres, in \\boxed{}.", "How far? Write the answer in km after ####."):
        result = run({"problem": problem, "answer": 5})
        assert result.prompts == [problem] and ("other than a box" in result.summary) == ("####" in problem)
    system = ("system", "Put your answer in \\boxed{}.")
    assert run({"prompt": chat(system, USER), "answer": 5}).chat == [system, USER]
    joined = run({"problem": "Find x and put your answer after ####.", "answer": 5})
    assert joined.prompts == [f"Find x.\n\n{INSTRUCTION}"]


def test_a_box_or_a_heading_in_the_problem_is_no_request(run):
    problems = ["The result of 2 + \\boxed{\\phantom{0}} is 5. Fill the box.", "#### Task\nHalve 10."]
    result = run(*({"problem": each, "answer": 5} for each in problems))
    assert result.prompts == [f"{each}\n\n{INSTRUCTION}" for each in problems]


def test_an_empty_instruction_leaves_the_problems_own_request(run):
    row = {"problem": f'{PROBLEM} Write the answer after "####".', "answer": 5}
    assert run(row, instruction="").prompts == [row["problem"]]
    assert run(row, instruction="Be brief.").prompts == [f"{PROBLEM}\n\nBe brief."]


@pytest.mark.parametrize(
    ("column", "value", "gold"),
    [
        ("solution", "The roots are $\\boxed{-1}$ and $y = \\boxed{4}$.", "-1, 4"),
        ("solution", "First \\boxed{2}, which doubles to \\boxed{4}.", "4"),
        ("solution", "So \\boxed{12}.\n#### Check", "12"),
        ("solution", "Add.\n#### Answer: $\\boxed{12}$", "12"),
        ("solution", "It is $\\boxed 9$.", "9"),
        ("answer", "Add.\n#### 1,200", "1200"),
        ("answer", "The answer is 12.", "12"),
        ("answer", "3\\text{ cubic\nfeet}", "3\\text{ cubic feet}"),
        ("answer", "\\begin{pmatrix} 1 \\\\\n2 \\end{pmatrix}", "\\begin{pmatrix} 1 \\\\ 2 \\end{pmatrix}"),
        ("answer", '["81"]', "81"),
        ("answer", "['$\\\\pi$']", "\\pi"),
        ("answer", "\\[\n\\binom{n}{3}\n\\]", "\\binom{n}{3}"),
        ("answer", "$$\n\\frac{2}{9}\n$$\n", "\\frac{2}{9}"),
        ("answer", "\\(1\\) or \\(2\\)", "\\(1\\) or \\(2\\)"),
        ("answer", "[1, 2]", "[1, 2]"),
        ("answer", '{"inputs": ["1"], "outputs": ["2"]}', '{"inputs": ["1"], "outputs": ["2"]}'),
        ("answer", "\u2212\uff14", "-4"),
        ("answer", "24\u00a0000", "24000"),
        ("answer", "-2.5E+02", "-250"),
        ("answer", "6.02E+23", "6.02E+23"),
        ("answer", "None", "None"),
        ("answer", 10**30 + 1, str(10**30 + 1)),
        ("reward_model", "{'ground_truth': '7', 'style': 'rule'}", "7"),
    ],
)
def test_the_gold_is_the_final_answer(run, column, value, gold):
    assert run({"problem": PROBLEM, column: value}).golds == [gold]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("Take away 3, so the answer is 5", "worked solution"),
        ("There are 5 pears left in the bag.", "worked solution"),
        ("5\n6", "worked solution"),
        ("n/a", "missing answer"),
        ("5-", "minus sign before"),
        ("#DIV/0!", "missing answer"),
        ("2-Jan", "as a spreadsheet rewrites a fraction"),
        ("\frac{1}{2}", "lost a backslash"),
        ("\text{May}", r"a tab where \\t should stand in answer \(<tab>ext"),
        ("$$\n2 + 3\n$$\nso it is\n$$\n5\n$$", "worked solution"),
        ("['1' '2']", "list without commas"),
        ("['1', 2 3]", "neither JSON nor Python"),
        (True, "neither text nor a number"),
    ],
)
def test_what_is_not_an_answer_makes_a_bad_row(run, value, cause):
    with pytest.raises(ExtError, match=f"line 1: .*{cause}"):
        run({"problem": PROBLEM, "answer": value})


@pytest.mark.parametrize(
    ("value", "doubt"), [("1,125", "1,125 is 1125"), ("(5)", "not read as negative"), ("1.23457E+14", "rounded")]
)
def test_a_number_with_another_reading_is_reported(run, value, doubt):
    assert doubt in run({"problem": PROBLEM, "answer": value}).summary


@pytest.mark.parametrize("answer", [["0.25\n", "1/4"], "['0.25', '$1/4$']", "So \\boxed{0.25} or \\boxed{1/4}."])
def test_the_user_says_whether_a_list_means_all_or_any(run, answer):
    row = {"problem": PROBLEM, "answer": answer}
    with pytest.raises(ExtError, match=r"line 1: has several answers .*--lists any .*--lists all"):
        run(row, {"problem": "Add 1 and 2.", "answer": 3}, skip_bad_rows=True)
    both, either = run(row, lists="all"), run(row, lists="any")
    assert both.golds == ["0.25, 1/4"] and '"all of these": 1\n' in both.summary
    assert either.golds == [any_of(["0.25", "1/4"])]
    assert run(*either.records).golds == either.golds


def test_duplicates_and_conflicts_are_counted_and_a_row_keeps_its_source(run):
    golds = [("a", "5"), ("a", "5.0"), ("b", "5"), (None, "6")]
    rows = [{"data_source": source, "problem": PROBLEM, "answer": gold} for source, gold in golds]
    result = run(*rows)
    assert [each["data_source"] for each in result.records] == ["a", "b", "rows"]
    assert "Left out 1 duplicates" in result.summary
    assert "conflicting golds, each of which was written: 1" in result.summary and "line 4)" in result.summary
    assert "conflicting" not in run(*rows[:3]).summary
    named = run(*rows, name="mine", keep_duplicates=True)
    assert "Kept 2 duplicates" in named.summary and "data_source: mine (4)" in named.summary


def test_the_summary_shows_the_first_prompt_and_gold(run):
    shown = f"system:\n  {SYSTEM[1]}\nFirst prompt, user:\n  {PROBLEM}\n\n  {INSTRUCTION}\nFirst gold:\n  5"
    assert run({"prompt": chat(SYSTEM, USER), "answer": "05"}).summary.endswith(shown)


def test_the_summary_says_which_golds_the_reward_was_tried_on(run, monkeypatch):
    monkeypatch.setattr(account, "CHECKED_GOLDS", 2)
    monkeypatch.setattr(account, "CHECK_SECONDS", 600)
    golds = ["7", "\\frac{1}{2}", "\\frac{1}{2", "\\frac{1}{2}", "\\sqrt{3"]
    rows = [{"problem": f"Problem {n}", "answer": gold} for n, gold in enumerate(golds)]
    some = run(*rows, grade=True).summary
    assert "Checked 3 of the 4 golds" in some and "can't match 1 " in some and "line 3: \\frac{1}{2\n" in some
    everything = run(*rows, grade=True, check_all_golds=True).summary
    assert "Checked 4 of the 4 golds" in everything and "can't match 2 " in everything
    assert "Did not check the 4 golds" in run(*rows).summary


BENCHMARK = [PROBLEM, "Compute $2 + 3$", "Let $x = 4$.\nFind $x^2$.", "Is 91 prime?"]
NEAR_MISSES = ["A bag holds 9 pears. How many are left if 3 are eaten?", "Compute $2 + 3 + 4$", "Compute $2 + 30$"]


@pytest.mark.parametrize(
    "wrapped",
    [
        "You are a careful tutor. Task: {} Reply with digits, nothing else!",
        "<task>{}</task>",
        "Here it is:{}Mind the units.",
        'A pupil asks "{}" and wants a short reply.',
        "".join(f"Example {n}: one and one. That makes two.\n" for n in range(20)) + "{}",
    ],
)
def test_overlap_is_found_whatever_surrounds_the_problem(run, wrapped):
    def found(ours, theirs):
        other = run(*({"problem": each, "answer": 1} for each in theirs), file="other").out
        return run(*({"problem": each, "answer": 1} for each in ours), overlap_with=[other]).summary.splitlines()[1]

    training = [wrapped.format(each) for each in (*BENCHMARK[:3], *NEAR_MISSES)]
    differently_wrapped = [f"Exam question.\n{each}\nNo calculators." for each in BENCHMARK]
    for benchmark in (BENCHMARK, differently_wrapped):
        assert found(benchmark, training).startswith("3 of them") and found(training, benchmark).startswith("3 of them")
    if len(wrapped) < 100:
        assert found(BENCHMARK, training[:1]).startswith("1 of them")
        assert found(training[:1], BENCHMARK).startswith("1 of them")


TASK = {"problem_statement": "Mend it.", "test_script": "true", "expected": {"test_it": "PASSED"}}


def test_a_task_keeps_its_format_and_what_is_doubtful_in_it_is_named(run, tmp_path):
    result = run({**TASK, "repo": str(tmp_path / "gone"), "author": "me"})
    assert list(result.records[0]["extra_info"]) == ["index", "swe"]
    assert f"line 1: {tmp_path / 'gone'}" in result.summary and "line 1: author" in result.summary
    assert "Tasks" not in run({**TASK, "repo": str(tmp_path)}).summary
    with pytest.raises(ExtError, match=r"unknown field 'protect' .*'protected'.*gone is not a folder"):
        run({**TASK, "repo": str(tmp_path / "gone"), "protect": ["a"]})


def test_other_columns_reach_the_reward_through_verls_dataset_from_files_that_differ(run, tmp_path, monkeypatch):
    from omegaconf import OmegaConf
    from verl.utils.dataset.rl_dataset import RLHFDataset

    monkeypatch.setattr("verl_ext.commands.prepare.command._BATCH_ROWS", 1)  # so "tags" appears in a later batch
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    row = {"problem": PROBLEM, "answer": 5}
    files = [
        run(row, file="bare").out,
        run({**row, "Level": 3}, {**row, "answer": 6, "level": "hard", "tags": ["é", 1]}, file="levels").out,
        run({**row, "level": 2.5, "extra_info": {"index": "9a", "tools_kwargs": {"a": 1}}}, file="verl").out,
        run({**TASK, "image": "an/image"}, file="tasks").out,
    ]
    dataset = RLHFDataset(files, tokenizer=None, config=OmegaConf.create({"filter_overlong_prompts": False}))
    rows = [dataset[index] for index in range(len(dataset))]
    assert [{name: value for name, value in each["extra_info"].items() if value} for each in rows[:4]] == [
        {},
        {"level": "3"},
        {"index": 1, "level": "hard", "tags": '["é", 1]'},
        {"level": "2.5", "source_index": "9a", "source_tools_kwargs": '{"a": 1}'},
    ]
    assert [each["data_source"] for each in rows] == ["bare", "levels", "levels", "verl", "tasks"]
    assert all(each["tools_kwargs"] == {} for each in rows) and "an/image" in rows[4]["extra_info"]["swe"]
    assert rows[0]["raw_prompt"] == chat(("user", f"{PROBLEM}\n\n{INSTRUCTION}"))
