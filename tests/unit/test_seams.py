"""A job on a team's own verl. Each fork here is a copy of the installed files, with one edit."""

import ast
import re
import shutil
from types import SimpleNamespace

import pytest
from harness.settings import ROLLOUT, compose_config

from verl_ext.errors import ExtError
from verl_ext.plugin.checks import preflight, seams
from verl_ext.plugin.compose import verl_folder
from verl_ext.plugin.settings import read_ext

TRAINER = "trainer/ppo/v1/trainer_base.py"
IN_FIT = "        self._reissue_inflight_prompts()\n"
BARE = ["+ext=none", "trainer.val_before_train=false", "trainer.test_freq=-1", "trainer.save_freq=-1"]


@pytest.fixture
def fork(tmp_path, monkeypatch):
    folder, find_spec = tmp_path / "verl", seams.find_spec
    for file in {seams.find(name)[0] for each in seams.SEAMS.values() for name in each if name.startswith("verl.")}:
        copy = folder / file.resolve().relative_to(verl_folder())
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    spec = SimpleNamespace(origin=str(folder / "__init__.py"))
    monkeypatch.setattr(seams, "find_spec", lambda name: spec if name == "verl" else find_spec(name))
    monkeypatch.chdir(tmp_path)

    def edit(old, new, file=TRAINER):
        source = (folder / file).read_text()
        assert old in source
        (folder / file).write_text(source.replace(old, new))

    return edit


def refusal(*overrides):
    try:
        preflight.check_installation(compose_config(*overrides))
    except ExtError as error:
        return str(error)


def test_another_version_number_and_a_log_line_lock_nobody_out(fork, monkeypatch):
    monkeypatch.setattr("verl.__version__", "0.10.0.dev")
    fork(IN_FIT, IN_FIT + "        logger.info(f'step {self.global_steps} of {len(self.train_dataset)}')\n")
    assert refusal("+ext=both") is None


def test_other_code_is_named_and_a_review_holds_for_that_code_alone(fork):
    fork(IN_FIT, IN_FIT + "        self.ping()\n")
    message = refusal(*BARE)
    assert re.findall(r"\n  (\S+) has other code \(for every job; .*trainer_base.py:\d+\)", message) == [
        "PPOTrainer.fit"
    ]
    (review,) = re.findall("'(ext.reviewed_seams=.*)'", message)
    assert refusal(*BARE, review) is None
    fork("self.ping()", "self.pong()")
    assert "PPOTrainer.fit has other code" in refusal(*BARE, review)
    assert refusal() is None, "a job without the plugin is not ours to refuse"


@pytest.mark.parametrize(
    ("edit", "use", "message"),
    [
        (
            ("expected_acc_counts: dict[tuple[str, str], int] | None = None,", ""),
            "trainer.test_freq=5",
            "PPOTrainer._val_metrics_update has no parameter expected_acc_counts (for validation;",
        ),
        (("def _save_checkpoint", "def _save"), "trainer.save_freq=5", "PPOTrainer._save_checkpoint is missing"),
        (
            ("def build_initial_tokens", "def build", "utils/tokenizer/continuous_token.py"),
            f"{ROLLOUT}.multi_turn.enable=true",
            "ContinuousTokenBuilder.build_initial_tokens is missing (for tool agents;",
        ),
    ],
)
def test_what_is_missing_stops_only_the_jobs_that_use_it_and_cannot_be_reviewed(fork, edit, use, message):
    fork(*edit)
    assert refusal(*BARE) is None
    assert message in (found := refusal(*BARE, use)) and "reviewed_seams" not in found


def test_every_list_of_seams_belongs_to_some_job():
    modes = ["trainer.v1.trainer_mode=separate_async", f"{ROLLOUT}.multi_turn.enable=true"]
    config = compose_config("+ext=both", "trainer.save_freq=1", "trainer.rollout_data_dir=dumps", *modes)
    assert seams.SEAMS.keys() - seams.uses_of(config, read_ext(config)) == {"export", "cpu"}  # these are only tested


FUNCTION = "def f(a, b=1):\n    if a:\n        a.x = f'{b:>{a}}'\n        b += 1\n{}    return b\n"


def fingerprint(source):
    return seams.fingerprint(ast.parse(source.replace("{}", "")).body[0])


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("(a, b=1):", "(a: int, b=1) -> int:\n    'What it does.'  # and how", False),
        ("{}", "    if a.step % 10 == 0:\n        print(len(b), b.get('x'), flush=True)\n", False),
        ("{}", "    logger.info(a.pop('advantages'))\n", True),
        ("{}", "    print(b := 0)\n", True),
        ("{}", "    if a.update():\n        print(b)\n", True),
        ("{}", "    if a:\n        print(b)\n    else:\n        b = 0\n", True),
        ("        b += 1", "    b += 1", True),
        ("b=1", "b=True", True),
        ("b += 1", "b -= 1", True),
        ("def f", "@cache\ndef f", True),
    ],
)
def test_what_counts_as_other_code(old, new, counts):
    assert (fingerprint(FUNCTION.replace(old, new)) != fingerprint(FUNCTION)) == counts
