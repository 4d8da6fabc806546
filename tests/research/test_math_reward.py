import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import psutil
import pytest

from verl_ext.tasks import math_reward
from verl_ext.tasks.math import grader
from verl_ext.tasks.math.text import GENERATION
from verl_ext.tasks.math_gold import all_of, any_of
from verl_ext.tasks.math_reward import compute_score, matches_itself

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


def test_200_threads_each_get_their_own_verdict_while_one_of_them_times_out():
    def grade(number):
        if number == 50:
            return compute_score("math", "\\boxed{9^{9^{9^{9^{9}}}}}", "1", timeout=0.5)
        return compute_score("math", f"\\boxed{{\\frac{{{2 * number}}}{{2}}}}", number + number % 3, timeout=60)

    with ThreadPoolExecutor(200) as pool:
        results = list(pool.map(grade, range(200)))
    assert [each["acc"] for each in results] == [number % 3 == 0 for number in range(200)]
    assert [each["grader_error"] for each in results] == [number == 50 for number in range(200)]


@pytest.mark.parametrize("loop", ["\\boxed{", "\\boxed{1} ", "answer: ", "The answer is 5 and "])
def test_a_response_that_loops_to_the_length_limit_still_gets_a_verdict(loop):
    assert compute_score("math", loop * 4000, "7") == {"score": 0, "acc": 0, "grader_error": 0}


def test_a_child_that_is_killed_between_two_responses_is_replaced():
    assert compute_score("math", "\\boxed{1}", "1")["acc"] == 1
    child = math_reward._idle.queue[-1].process.pid
    os.kill(child, signal.SIGKILL)
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    assert compute_score("math", "\\boxed{1}" + " " * 10**6, "1")["acc"] == 1


def test_a_busy_child_dies_with_its_killed_owner():
    script = (
        "from verl_ext.tasks.math_reward import compute_score\n"
        "print(compute_score('', '1', '1'), flush=True)\n"
        "compute_score('', r'\\boxed{9^{9^{9^{9^{9}}}}}', '1', timeout=600)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        (child,) = psutil.Process(owner.pid).children()
        idle = child.cpu_times().user
        while child.cpu_times().user < idle + 0.5:
            time.sleep(0.05)
        owner.kill()
    try:
        for _ in range(100):
            if child.status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.1)
        child.kill()
    except psutil.NoSuchProcess:
        return
    pytest.fail("the child outlived its owner")


def test_a_childs_memory_is_limited_and_one_that_is_half_full_is_replaced():
    assert compute_score("math", "\\boxed{1}", "1")["acc"] == 1
    child = psutil.Process(math_reward._idle.queue[-1].process.pid)
    assert child.rlimit(psutil.RLIMIT_AS) == (grader.MEMORY, grader.MEMORY)
    child.rlimit(psutil.RLIMIT_AS, (grader.MEMORY // 2,) * 2)  # as if its caches had taken the other half
    assert compute_score("math", "\\boxed{1}", "1") == {"score": 0, "acc": 0, "grader_error": 1}
    assert compute_score("math", "\\boxed{1}", "1")["acc"] == 1


@pytest.mark.parametrize(
    ("answer", "for_all", "for_any"), [("7", 0, 1), ("\\frac12", 0, 1), ("0.5, 7", 1, 0), ("7 or 8", 0, 0), ("8", 0, 0)]
)
def test_a_gold_asks_for_all_or_for_any_of_its_parts(answer, for_all, for_any):
    parts, response = ["7", "\\frac{1}{2}"], f"\\boxed{{{answer}}}"
    for gold in (all_of(parts), parts, numpy.array(parts)):
        assert compute_score("math", response, gold)["acc"] == for_all
    for gold in (any_of(parts), {"any_of": numpy.array(parts)}):
        assert compute_score("math", response, gold)["acc"] == for_any


@pytest.mark.parametrize("gold", ['{"any_of": ["1"', '{"any_of": []}', '{"any_of": "12"}', {"target": "1"}])
def test_a_malformed_gold_is_an_error_that_quotes_it(gold):
    with pytest.raises(ValueError, match=r"The gold .*(any_of|target)"):
        compute_score("math", "\\boxed{1}", gold)


def test_a_gold_that_no_response_can_match_is_told_apart():
    assert all(map(matches_itself, ["-3.5", "4e-7", "1, 3, \\ldots", any_of(["x^2", "2"])]))
    assert not any(map(matches_itself, ["", "$ $", "\\frac{1}{", any_of(["2", "}{"])]))


def test_thinking_that_the_template_opened_must_be_closed():
    thought = "Adding them gives \\boxed{9}."
    assert compute_score("math", thought, "9")["acc"] == 1
    assert compute_score("math", thought, "9", thinking=True)["acc"] == 0
    assert compute_score("math", f"{thought}</think>\\boxed{{9}}", "9", thinking=True)["acc"] == 1


@pytest.mark.parametrize(
    ("response", "cut_off", "thinking", "score"),
    [
        ("14 - 5 = 9", False, False, 1),
        ("14 - 5 = 9", True, False, 0),
        ("It is \\boxed{9}. Now we check the", False, False, 1),
        ("It is \\boxed{9}.", True, False, 0),
        ("It is \\boxed{9}.", False, True, 0),
        ("Add.</think>\\boxed{9}", False, True, 1),
    ],
)
def test_the_job_says_whether_a_response_is_finished(response, cut_off, thinking, score):
    extra_info = {GENERATION: {"cut_off": cut_off, "thinking": thinking}}
    assert compute_score("math", response, "9", extra_info) == {"score": score, "acc": score, "grader_error": 0}


@pytest.mark.skipif(not GSM8K.exists(), reason="GSM8K is not beside the checkout")
def test_every_gsm8k_solution_is_right_when_its_answer_is_boxed():
    rows = [json.loads(line) for path in sorted(GSM8K.glob("*.jsonl")) for line in path.read_text().splitlines()]

    def grade(row):
        working, _, answer = row["answer"].rpartition("####")
        return compute_score("gsm8k", f"{working}\\boxed{{{answer.strip()}}}", answer.replace(",", ""))["acc"]

    with ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(grade, rows)) == len(rows) == 1200
