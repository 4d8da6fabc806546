import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from verl_ext.data.math_rows import find_answer
from verl_ext.tasks.math_reward import compute_score

GSM8K = Path(__file__).parents[3] / "shared" / "data" / "gsm8k"


def from_a_thread(response, gold, **kwargs):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(compute_score, "math", response, gold, **kwargs).result()


@pytest.mark.parametrize(
    ("response", "gold", "expected"),
    [
        ("**Final Answer:**\n\\boxed{27}", "27", 1),
        ("\\boxed{27}", "27.0", 1),
        ("\\boxed{25}", "025", 1),
        ("\\boxed{025}", 25, 1),
        ("**Answer:** 27", "27", 1),
        ("We have 3 and 9, so the answer is **27**.", "27", 1),
        ("Answer: `-4`", "-4", 1),
        ("So it costs **18** dollars", "18", 1),
        ("\\boxed{\\dfrac{2}{4}}", "0.5", 1),
        ("Answer: 1/2", "\\frac{1}{2}", 1),
        ("\\boxed{2\\sqrt{2}}", "$\\sqrt{8}$", 1),
        ("\\boxed{12 \\text{ cm}}", "12", 1),
        ("\\boxed{90^\\circ}", "90", 1),
        ("\\boxed{\\$1,250}", "1250", 1),
        ("\\boxed{1{,}000{,}000}", "1,000,000", 1),
        ("The answer is 1,250 dollars.", "1250", 1),
        ("\\boxed{3, 2}", ["2", "3"], 1),
        ("<think>Maybe \\boxed{5}.</think>It is \\boxed{7}.", "7", 1),
        ("<think>Maybe \\boxed{5}.</think>It is \\boxed{7}.", "5", 0),
        ("<think>It is \\boxed{5}, but wait", "5", 0),
        ("\\boxed{5} or rather \\boxed{6}", "5", 0),
        ("\\boxed{2", "2", 0),
        ("\\boxed{3}", ["2", "3"], 0),
        ("\\boxed{0.33}", "\\frac{1}{3}", 0),
        ("\\boxed{-27}", "27", 0),
        ("\\boxed{}", "0", 0),
        ("", "0", 0),
    ],
)
def test_grading(response, gold, expected):
    assert from_a_thread(response, gold) == {"score": expected, "acc": expected, "grader_error": 0}


def test_a_pathological_expression_times_out_as_a_grader_error_and_grading_goes_on():
    assert from_a_thread("\\boxed{9^{9^{9^{9^{9}}}}}", "1", timeout=1) == {"score": 0, "acc": 0, "grader_error": 1}
    assert from_a_thread("\\boxed{1}", "1")["acc"] == 1


@pytest.mark.skipif(not GSM8K.exists(), reason="GSM8K is not beside the checkout")
def test_every_gsm8k_solution_is_right_when_its_answer_is_boxed():
    rows = [json.loads(line) for path in sorted(GSM8K.glob("*.jsonl")) for line in path.read_text().splitlines()]

    def grade(row):
        working, _, answer = row["answer"].rpartition("####")
        return compute_score("gsm8k", f"{working}\\boxed{{{answer.strip()}}}", find_answer(row))["acc"]

    with ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(grade, rows)) == len(rows) == 1200
