import json
from html.parser import HTMLParser

import pytest

from verl_ext.cli import main
from verl_ext.commands.eval.command import summarise
from verl_ext.commands.report.advice import warnings_for
from verl_ext.commands.report.arms import load_arms
from verl_ext.commands.report.command import write_report
from verl_ext.commands.report.comparison import table
from verl_ext.commands.report.curves import Study
from verl_ext.commands.report.formulas import AesWeights, aes, mean_with_interval, pass_at_k
from verl_ext.errors import ExtError
from verl_ext.io.logs import read_metrics


def record(step, accuracy=None, length=100, benchmark="a", validated=100, **extra):
    values = (
        {"training/global_step": step, "timing_s/step": 10, "response_length/mean": length, **extra} if step else {}
    )
    values |= {"prompt_length/mean": 50, "perf/total_num_tokens": 4 * (50 + length)} if step else {}
    values |= {} if accuracy is None else {f"val-core/{benchmark}/acc/mean@8": accuracy}
    if accuracy is not None and validated:
        values |= {f"val-aux/{benchmark}/response_length/mean": validated, f"val-aux/{benchmark}/crashed": step}
    return json.dumps({"step": step, "data": values}) + "\n"


def write_run(path, accuracies, **settings):
    path.write_text("".join(record(step, each, **settings) for step, each in enumerate(accuracies)))
    return str(path)


def test_pass_at_k_by_hand():
    assert pass_at_k(4, 1, 2) == 1 / 2 and pass_at_k(5, 2, 2) == pytest.approx(1 - 3 / 10)
    assert (pass_at_k(8, 0, 8), pass_at_k(8, 1, 8), pass_at_k(8, 2, 1)) == (0, 1, 0.25)


def test_aes_by_hand():
    assert aes(0.55, 80, 0.5, 100, AesWeights()) == pytest.approx(0.2 + 3 * 0.1)
    assert aes(0.45, 110, 0.5, 100, AesWeights()) == pytest.approx(-0.1 - 5 * 0.1)
    assert aes(0.45, 80, 0.5, 100, AesWeights(2, 3, 10)) == pytest.approx(0.4 - 1)


def test_the_interval_is_wilsons():
    assert mean_with_interval([1] * 5 + [0] * 5) == pytest.approx((0.5, 0.2366, 0.7634), abs=1e-4)
    assert mean_with_interval([0] * 30) == pytest.approx((0, 0, 0.1135), abs=1e-4)


def test_eval_counts_a_crash_as_a_failure():
    def scores(problems, samples):
        records = [
            {"benchmark": "b", "finished": graded, "graded": graded, "passes": passes, "crashed": samples - graded}
            | {"tokens": 10 * graded, "grader_errors": 0}
            for graded, passes in problems
        ]
        return summarise(records, samples)["b"]

    found = scores([(1, 1)] * 135 + [(1, 0)] * 315 + [(0, 0)] * 50, 1)
    assert (found["avg@1"][0], found["crashed"]) == (0.27, 50)
    found = scores([(4, 1), (2, 2), (0, 0)], 4)
    assert [found[name][0] for name in ("avg@4", "pass@2", "pass@4")] == pytest.approx([1 / 4, 4 / 9, 2 / 3])
    assert (found["problems"], found["crashed"], found["mean_tokens"]) == (3, 6, 10)


def test_time_to_a_target_by_hand(tmp_path):
    replaying = {"length": 80, "validated": 80, "ext/prefix/tokens_replayed": 80, "ext/prefix/tokens_generated": 240}
    runs = [
        write_run(tmp_path / "grpo.jsonl", [0.1, None, 0.3, None, 0.5, 0.4]),
        write_run(tmp_path / "ours-seed1.jsonl", [0.1, 0.5, 0.6], **replaying),
        write_run(tmp_path / "ours-seed2.jsonl", [0.1, 0.2, 0.4, 0.6], **replaying),
        write_run(tmp_path / "ours-seed3.jsonl", [0.1, 0.3], **replaying),
    ]
    rows = {row[0].strip(): row[1:] for row in table(Study(load_arms(runs, []), "grpo", 0.35), AesWeights())}
    assert rows[""] == ["grpo", "ours"] and rows["Mean, %"] == ["50.0", "50.0 ± 17.3"]
    assert rows["AES"] == ["0.000", "-0.067 ± 1.501"]  # of 0.8, 0.8 and -1.8
    assert rows["Seeds that reach 35.0%"] == ["1 of 1", "2 of 3"]
    # The baseline's 0.5 is smoothed to 0.4. Our seeds cross at steps 0.625 and 1.75.
    assert rows["after steps"] == ["3.0", "1.2 ± 0.8"] and rows["after seconds"] == ["30", "12 ± 8"]
    assert rows["after tokens"] == ["1,200", "285 ± 191"]


def test_aes_takes_its_lengths_from_validation_and_crashes_stand_beside_the_scores(tmp_path):
    runs = [
        write_run(tmp_path / "grpo.jsonl", [0.1, 0.5, 0.4], length=40),
        write_run(tmp_path / "prefixed.jsonl", [0.1, 0.5, 0.4], length=33),
        write_run(tmp_path / "stock.jsonl", [0.1, 0.5, 0.4], validated=None),
    ]
    report = write_report(runs, tmp_path / "page.html", None, AesWeights())
    rows = {row[0]: row[1:] for row in report.rows}
    assert rows["AES"] == ["0.000", "0.000", "n/a"] and rows["Response tokens"] == ["100.0", "100.0", "n/a"]
    assert rows["Crashed episodes"] == ["1", "1", "n/a"] and rows["Last crashed episodes"] == ["2", "2", "n/a"]
    assert rows["Last mean, %"] == ["40.0"] * 3
    assert [each.split(",")[0] for each in report.warnings] == ["stock: Its log has no validation lengths or crashes"]


def test_a_log_that_begins_at_a_resume_says_so(tmp_path):
    (tmp_path / "run.jsonl").write_text("".join(record(step, 0.5) for step in range(41, 46)))
    report = write_report([str(tmp_path / "run.jsonl")], tmp_path / "page.html", None, AesWeights())
    rows = {row[0].strip(): row[1:] for row in report.rows}
    assert rows["Steps logged"] == ["5"] and rows["after steps"] == ["unknown"]
    assert report.warnings == ["run: Its log starts at step 41 of a resumed run. Add the run's earlier logs."]


def test_the_scores_of_verl_0_2_are_read(tmp_path):
    lines = (f"step:{step} - timing_s/step:3.0 - val/test_score/sums:0.{step}6\n" for step in range(1, 6))
    (tmp_path / "old.log").write_text("".join(lines))
    assert ["sums, %", "56.0"] in table(Study(load_arms([str(tmp_path / "old.log")], []), "old"), AesWeights())


def test_where_time_and_tokens_went_by_hand(tmp_path):
    timings = {"timing_s/gen": 5, "timing_s/old_log_prob": 0.5, "timing_s/ref": 0.5, "timing_s/update_actor": 3}
    counts = {"ext/tokens/generated": 2.5e6, "ext/tokens/scored": 300, "ext/tokens/trained": 200}
    runs = [
        write_run(tmp_path / "stock.jsonl", [0.1, 0.2], **timings),
        write_run(tmp_path / "counted.jsonl", [0.1, 0.2], **counts),
        write_run(tmp_path / "released.jsonl", [0.1, 0.2], **{"ext/rows/replayed": 2}),
    ]
    rows = {row[0].strip(): row[1:] for row in table(Study(load_arms(runs, []), "stock"), AesWeights())}
    assert [rows[name][0] for name in ("generation", "log-probs", "update", "other")] == ["5.0", "1.0", "3.0", "1.0"]
    assert rows["Tokens generated a step"] == ["400", "2.50M", "400"]
    assert rows["Tokens trained a step"] == ["600", "200", "n/a"]


@pytest.mark.parametrize(
    ("scores", "extra", "best"),
    [
        ([-0.8, -0.5, -0.2], {}, "-0.2"),
        ([0.5, 3.2, 7.5], {}, "7.5"),
        ([0.1, 0.2, 0.4], {"critic/score/min": -1}, "0.4"),
    ],
)
def test_a_reward_that_is_not_an_accuracy_has_no_percent_and_no_aes(tmp_path, scores, extra, best):
    text = "".join(record(step, score, **extra) for step, score in enumerate(scores))
    (tmp_path / "run.jsonl").write_text(text.replace("/acc/", "/reward/"))
    rows = {row[0]: row[1:] for row in table(Study(load_arms([str(tmp_path / "run.jsonl")], []), "run"), AesWeights())}
    assert rows["a"] == rows["Mean"] == [best] and "AES" not in rows and "%" not in str(rows)


@pytest.mark.parametrize("joined", [False, True])
def test_a_log_that_was_cut_off_and_resumed_reads_as_one_run(tmp_path, joined):
    first = "".join(record(step, length=1) for step in (1, 2, 3, 4)) + record(5)[:30]
    second = json.dumps({"step": 2, "data": {"val": 0.5, "loss": None}}) + "\n" + record(3, length=2) + record(4)[:7]
    for name, text in {"all": first + second}.items() if joined else {"part-2": first, "part-10": second}.items():
        (tmp_path / f"{name}.jsonl").write_text(text)
    metrics = read_metrics(tmp_path)
    assert {step: values["response_length/mean"] for step, values in metrics.items()} == {1: 1, 2: 1, 3: 2}
    assert metrics[2]["val"] == 0.5


def test_another_kind_of_file_is_refused_by_line(tmp_path):
    (tmp_path / "log.jsonl").write_text(record(1) + "step:2 - actor/loss:0.1\n")
    with pytest.raises(ExtError, match=r"line 2: is not a record.*trainer\.logger"):
        read_metrics(tmp_path / "log.jsonl")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"ext/replay/clip_fraction": 0.8}, ["80% of replayed tokens were clipped"]),
        ({"ext/prefix/easy/saturated": 1}, ["bucket easy is saturated: its ratio is held at 0.95"]),
        ({"ext/prefix/easy/no_signal_share": 0.75}, ["25% of its groups had signal, against 75%"]),
    ],
)
def test_warnings(change, expected):
    bucket = {"groups": 4, "no_signal_share": 0.25, "saturated": 0, "ratio": 0.95, "ema": 0.7}
    step = {f"ext/prefix/easy/{name}": value for name, value in bucket.items()}
    step |= {"ext/groups/complete": 12, "ext/groups/valid": 7, "ext/replay/clip_fraction": 0.1, "ext/replay/drawn": 9}
    found = list(warnings_for({index: step | change for index in range(1, 9)}))
    assert len(found) == len(expected) and all(text in warning for text, warning in zip(expected, found, strict=True))


def test_text_from_a_run_stays_text(tmp_path, capsys):
    name = "<script>x</script>[/bold]$\\bad{$\x1b[2J"
    run = write_run(tmp_path / "run.jsonl", [0.1, 0.2], benchmark=name, **{"ext/prefix/hard/ratio": 0.5})
    assert main(["report", f"{name}={run}", "--out", str(tmp_path / "page.html")]) == 0
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert "script" not in dict(tags) and name in texts and f"{name}, %" in texts
    assert all(
        value.startswith("data:") for _, attributes in tags for key, value in attributes if key in ("src", "href")
    )
    printed = capsys.readouterr().out
    assert "<script>x</script>[/bold]" in printed and "\x1b" not in printed


@pytest.mark.parametrize(
    ("hard_valid", "expected"),
    [(8, [("easy", "sides=hard")]), (2, [("hard", "enable=false"), ("easy", "enable=false")])],
)
def test_low_yield_is_told_from_noise_and_the_remedies_agree(hard_valid, expected):
    values = {"ext/groups/complete": 120, "ext/groups/valid": 86 + hard_valid + 3}  # 86 of 100 fresh groups
    for bucket, valid in (("hard", hard_valid), ("easy", 3)):
        values |= {f"ext/prefix/{bucket}/groups": 10, f"ext/prefix/{bucket}/no_signal_share": 1 - valid / 10}
    found = [(text.split()[1], text.rpartition("ext.prefix.")[2].rstrip(".")) for text in warnings_for({1: values})]
    assert found == expected
