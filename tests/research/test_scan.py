import itertools
import json
import os
import re
import subprocess
import sys

import pytest

from verl_ext.choices import configure
from verl_ext.cli import main
from verl_ext.core.prefix.transcript import Trace
from verl_ext.core.price import Tokens
from verl_ext.core.records import Advantage, Episode, Prompt, Row, Setup
from verl_ext.core.step import TrainingStep
from verl_ext.core.store import MemoryStore, StoredRow
from verl_ext.core.update.layout import Grid


def dump(step, passes, with_uid=True):
    """Groups of 8. A response has 10 tokens if it passes, and 20 if it fails."""
    rows = [
        {
            "input": f"prompt{chr(97 + group)}",
            "output": "x" * (35 if index < count else 70),
            "score": 1 if index < count else -1,
        }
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


def test_groups_of_one_rollout_are_named_as_such(scan):
    rows = ({"input": f"prompt{index}", "output": "x", "score": index % 2, "step": 1} for index in range(8))
    status, output = scan("".join(json.dumps(row) + "\n" for row in rows))
    assert status == 0 and "Each group has one rollout" in output and "rollout.n=1" in output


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
    assert cells(output, "+ext=auto")[:3] == [510, 12 * 34 / 2, 12 * 34 / 2]
    assert cells(output, "+ext=skip")[2] == (620 + 80) / 2
    assert cells(output, "+ext=replay")[2] == 574 + 350 / 2
    assert cells(output, "+ext=prefix")[0] < 510 and "can't know how many steps" in output


def test_the_log_gives_seconds_and_tokens_and_auto_thins_where_training_costs_more(scan, tmp_path):
    """Every prompt passes 1, 4 or 7 times, so thinning is all that can be saved."""
    files = [dump(1, [1, 4, 4, 7] * 4)]
    _, output = scan(*files, options=["--log", write_log(tmp_path / "log.jsonl", 30)])
    assert cells(output, "+ext=none") == [128 * 30, 128 * 34, 128 * 34, 110, 1]
    assert cells(output, "+ext=auto")[3] == pytest.approx(30 + 70 * 20 / 32 + 10, abs=0.06)
    _, output = scan(*files, options=["--log", write_log(tmp_path / "log.jsonl", 95)])
    assert cells(output, "+ext=auto") == cells(output, "+ext=none")
    status, output = scan(*files, options=["--log", write_log(tmp_path / "log.jsonl", 30, **{"ext/rows/skipped": 3})])
    assert status == 1 and "Name a log of stock verl" in output


def test_a_run_without_signal_has_no_forecast(scan):
    assert "No group has signal" in scan(dump(1, [0, 8] * 4))[1]


def played(ext, passes):
    """The mean tokens of the product's own step on ``dump``'s groups. A prefixed group ends as its parent did."""
    store, tokens = MemoryStore(), []
    step = TrainingStep(ext, Setup(len(passes), 8), store)
    prompts = (Prompt(str(n), {"raw_prompt": n, "passes": each}, 8) for n, each in enumerate(itertools.cycle(passes)))

    def roll(request, born):
        count, cut = request.prompt.row["passes"], len(request.prefix.opening)
        for index in range(8):
            length = 10 if index < count else 20
            length = length - length // 2 + cut if cut else length
            row = Row(f"{request.uid}_{born}_{index}_0", 2 + length, length - cut)
            store.rows[row.key] = StoredRow(range(row.length), Advantage(row.tokens * (0 < count < 8), row.tokens))
            trace = Trace([[2, row.length]], tokens_replayed=cut, tokens_generated=row.tokens)
            yield Episode(request.uid, [row], born, float(index < count), index < count, trace)

    for number in range(1, 31):
        step.begin(number)
        episodes = [e for each in step.plan_prompts(len(passes), lambda: [next(prompts)]) for e in roll(each, number)]
        step.plan_update(step.select(step.observe(episodes)), [each.key for each in episodes], Grid(1, 1))
        metrics = step.finish().metrics
        tokens.append([metrics[f"ext/tokens/{kind}"] for kind in Tokens._fields])
    return [sum(each) / len(each) for each in zip(*tokens[5:], strict=True)]


@pytest.mark.parametrize("choice", ["none", "skip", "auto", "replay", "prefix", "both"])
def test_the_forecast_agrees_with_the_products_step(scan, choice):
    passes = [0, 1, 8, 4, 0, 2, 8, 7, 0, 5, 6, 3] * 2
    keys = {"replay.warmup_steps": 0, "prefix.adaptive": False, "auto.generation_share": 0.3}
    ext = configure(choice, keys)
    assert cells(scan(dump(1, passes))[1], f"+ext={choice}")[:3] == pytest.approx(played(ext, passes), rel=0.03)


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
