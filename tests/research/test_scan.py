import json

import pytest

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
    def run(*files):
        for step, text in enumerate(files, start=1):
            (tmp_path / f"{step}.jsonl").write_text(text)
        return main(["scan", str(tmp_path)]), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("with_uid", [True, False])
def test_a_hand_worked_run(scan, with_uid):
    padding = json.dumps({"input": "", "output": "", "score": 0, "step": 1, "uid": "pad0f_0_0"}) + "\n"
    status, output = scan(
        dump(1, [0, 1, 4, 8], with_uid) + padding, dump(2, [0, 2, 7, 4], with_uid), dump(3, [4])[:-20]
    )
    assert status == 0
    counted, estimated = output.split("Estimated")
    assert "2 steps, 8 groups of 8, 64 rollouts" in counted and "37.5% (2 all failing, 1 all passing)" in counted
    assert "37.5% (1 very_hard, 1 hard, 0 easy, 1 very_easy)" in counted
    assert f"without signal: {400 / 1020:.1%}" in estimated and "tau_max=10: 220 rows" in estimated
    assert f"and thinned: {(2 + 8 + 4 + 2 + 8) / 64:.1%}" in estimated
    assert "start from: +ext=none ext.skip_zero_advantage=true ext.majority_ratio=1\n" in estimated
    assert "papers' methods: +ext=both ext.skip_zero_advantage=true\n" in estimated
    assert "3.jsonl is cut off at line 8" in estimated


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "trainer.rollout_data_dir"),
        (["{oops\n" + dump(1, [4])], "line 1: is not JSON"),
        (['{"step": 1}'], "line 1: a dump needs"),
    ],
)
def test_bad_input_is_named(scan, files, message):
    status, output = scan(*files)
    assert status == 1 and message in output
