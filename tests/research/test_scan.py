import hashlib
import itertools
import json
import os
import re
import subprocess
import sys
from collections import Counter

import pytest

from verl_ext.analysis.forecast.groups import DumpedGroup, Outcome
from verl_ext.analysis.forecast.play import MOST_ROLLOUTS, PromptSample
from verl_ext.cli import main


def dump(step, passes, with_uid=True):
    """Groups of 8. A response has 10 tokens if it passes, and 20 if it fails."""
    rows = [
        {"input": f"prompt{group}", "output": "x" * (35 if index < count else 70), "score": 1 if index < count else -1}
        | {"step": step, **({"uid": f"g{group}_{index}_0"} if with_uid else {})}
        for group, count in enumerate(passes)
        for index in range(8)
    ]
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def scan(tmp_path, capsys):
    def run(*files, options=()):
        (tmp_path / "dumps").mkdir(exist_ok=True)
        for step, text in enumerate(files, start=1):
            (tmp_path / "dumps" / f"{step}.jsonl").write_bytes(text if isinstance(text, bytes) else text.encode())
        return main(["scan", str(tmp_path / "dumps"), *map(str, options)]), "".join(capsys.readouterr())

    return run


def cells(output, option):
    rows = (re.split(r"\s{2,}", line.strip()) for line in output.splitlines())
    return next([float(cell.replace(",", "")) for cell in row[1:]] for row in rows if row[0] == option)


def write_log(path, generation, **extra):
    """A step of 110 seconds, of which 10 are fixed. Its rows have 4 + 30 tokens."""
    values = {"timing_s/step": 110, "timing_s/gen": generation, "timing_s/update_actor": 100 - generation}
    values |= {"prompt_length/mean": 4, "response_length/mean": 30, **extra}
    path.write_text(json.dumps({"step": 1, "data": values}))
    return path


@pytest.mark.parametrize("with_uid", [True, False])
def test_a_hand_worked_run(scan, with_uid):
    padding = json.dumps({"input": "", "output": "", "score": 0, "step": 1, "uid": "pad0f_0_0"}) + "\n"
    status, output = scan(dump(1, [0, 1, 4, 8], with_uid) + padding, dump(2, [0, 2, 7, 4], with_uid))
    assert status == 0
    counted, estimated = output.split("Estimated")
    assert "2 steps, 8 groups of 8, 64 rollouts" in counted and "37.5% (2 all failing, 1 all passing)" in counted
    assert "37.5% (1 very_hard, 1 hard, 0 easy, 1 very_easy)" in counted
    assert f"without signal: {400 / 1020:.1%}" in estimated and "tau_max=10: 220 rows" in estimated
    # A prompt has 2 tokens. Thinning leaves 12 pairs of a pass and a failure, and skipping leaves 40 rows.
    assert cells(output, "+ext=none")[:3] == [510, 574, 574]
    assert cells(output, "+ext=thin")[:3] == [510, 12 * 34 / 2, 12 * 34 / 2]
    assert cells(output, "+ext=none ext.skip_zero_advantage=true ext.skip_unused_passes=true")[2] == (620 + 80) / 2
    assert cells(output, "+ext=replay")[2] == pytest.approx(574 + 350 / 2, rel=0.05)
    assert cells(output, "+ext=prefix")[0] < 510 and "can't know how many steps" in output


def test_the_log_gives_seconds_and_tokens_and_the_advice_follows_the_cost(scan, tmp_path):
    """Every prompt passes 1, 4 or 7 times, so thinning is all that can be saved."""
    files = [dump(1, [1, 4, 4, 7] * 4)]
    _, output = scan(*files, options=["--log", write_log(tmp_path / "log.jsonl", 30)])
    assert cells(output, "+ext=none") == [128 * 30, 128 * 34, 128 * 34, 110, 1, 1]
    assert cells(output, "+ext=thin")[3] == pytest.approx(30 + 70 * 20 / 32 + 10, abs=0.06)
    assert "To try: +ext=thin\n" in output
    _, output = scan(*files, options=["--log", write_log(tmp_path / "log.jsonl", 95)])
    assert "To try: +ext=none. No choice" in output
    status, output = scan(*files, options=["--log", write_log(tmp_path / "log.jsonl", 30, **{"ext/rows/skipped": 3})])
    assert status == 1 and "Name a log of stock verl" in output


def test_a_last_line_cut_inside_a_character_is_skipped_and_counted(scan):
    status, output = scan(dump(1, [1, 4]), dump(2, [1, 4]).encode() + '{"input": "é'.encode()[:-1])
    assert status == 0 and "2 steps, 4 groups of 8, 32 rollouts" in output
    assert re.search(r"Skipped 1 cut-off line: .*2.jsonl at line 17", output)


@pytest.mark.parametrize("name", ["gsm8k_train_", "paddle_"])
def test_a_uid_may_hold_underscores(scan, name):
    assert "3 groups of 8" in scan(dump(1, [1, 4, 8]).replace('"uid": "g', f'"uid": "{name}'))[1]


def test_a_closed_pipe_is_no_error(scan, tmp_path):
    scan(dump(1, [8]))
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "verl_ext.cli", "scan", tmp_path / "dumps"]
    assert subprocess.run(command, stdout=writer, stderr=subprocess.PIPE).stderr == b""
    os.close(writer)


def test_a_long_run_is_sampled_by_whole_prompts():
    sample = PromptSample()
    for epoch, prompt in itertools.product(range(5), range(3000)):
        key = hashlib.md5(str(prompt).encode()).hexdigest()
        sample.add(DumpedGroup(epoch, key, False, [Outcome(0, False, 1, 1)] * 8))
    assert MOST_ROLLOUTS / 2 < 8 * len(sample.groups) <= MOST_ROLLOUTS
    assert set(Counter(group.key for group in sample.groups).values()) == {5}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "trainer.rollout_data_dir"),
        (["{oops\n" + dump(1, [4])], "line 1: is not JSON"),
        (['{"step": 1}'], "line 1: a dump needs"),
        ([dump(1, [4]).replace('"score": 1', '"score": "high"')], "line 1: .* its score is 'high'"),
    ],
)
def test_bad_input_is_named(scan, files, message):
    status, output = scan(*files)
    assert status == 1 and re.search(message, output)
