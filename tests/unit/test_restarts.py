"""Which checkpoints a restarted run removes, and when it validates. ``trainer/test_resume`` runs these through verl."""

import math
import random

import pytest
from harness.settings import compose_config
from omegaconf import OmegaConf

from verl_ext.commands.report import curves
from verl_ext.io.atomic import DRAFTS
from verl_ext.plugin.checkpoint.history import History
from verl_ext.plugin.checkpoint.resume import MARKER
from verl_ext.plugin.checkpoint.rotation import limits_of, rotate
from verl_ext.plugin.checkpoint.run_record import RECORD, best_checkpoint

FSDP = ["actor/model_world_size_1_rank_0.pt", "actor/huggingface/config.json", "actor/optim_world_size_1_rank_0.pt"]
MEGATRON = [
    "actor/model/huggingface/model.safetensors",
    "actor/ckpt_contents.json",
    "actor/optimizer/dist_ckpt/0.distcp",
]


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def stock():
    return compose_config("+ext=both", "trainer.max_actor_ckpt_to_keep=2", "trainer.test_freq=2")


class Start:
    """One process of a run, which lays out its checkpoints as verl does."""

    def __init__(self, config):
        self.trainer, self.history = config.trainer, History(config)

    def save(self, *steps, is_whole=True, validation_due=False, files=FSDP, is_listed=True):
        root = self.history.root
        for step in steps:
            self.history.record_save(step, validation_due, rows=8)
            write(root / f"global_step_{step}", *files, "data.pt", "verl_ext/state.json", "transfer_queue/rows")
            if is_whole:
                (root / MARKER).write_text(str(step))
                if is_listed:
                    self.history.record_files(step)
            rotate(root, self.history.run, limits_of(self.trainer))

    def validate(self, step, **scores):
        self.history.record_validation(step, {f"val-core/{name}/acc/mean@4": each for name, each in scores.items()})
        rotate(self.history.root, self.history.run, limits_of(self.trainer))

    @property
    def validates_first(self):
        return self.history.validates_first(self.trainer)


@pytest.fixture
def start(stock, tmp_path):
    def make(values=None, **trainer):
        config = stock.copy()
        config.trainer.merge_with({"default_local_dir": str(tmp_path), **trainer})
        for key, value in (values or {}).items():
            OmegaConf.update(config, key, value)
        return Start(config)

    return make


@pytest.fixture
def steps(tmp_path):
    return lambda: sorted(int(path.name.rpartition("_")[2]) for path in tmp_path.glob("global_step_*"))


@pytest.fixture
def slurm(monkeypatch):
    def enter(job, restarts):
        for name, value in {"VERL_EXT_STOP_FILE": "x", "SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": restarts}.items():
            monkeypatch.setenv(name, str(value))

    return enter


@pytest.mark.parametrize(("limit", "kept"), [(1, [11]), (2, [10, 11]), (None, [8, 9, 10, 11])])
def test_three_restarts_leave_as_many_as_were_asked_for(start, steps, limit, kept):
    for step in (8, 9, 10, 11):
        start(max_actor_ckpt_to_keep=limit, total_training_steps=step).save(step)
    assert steps() == kept


def test_the_draft_of_a_killed_writer_does_not_keep_a_folder(start, tmp_path):
    run = start()
    run.save(1)
    write(tmp_path / "global_step_1", DRAFTS.replace("*", "killed"))
    run.save(2, 3)
    assert not (tmp_path / "global_step_1").exists()


def test_a_half_written_checkpoint_never_counts_as_kept(start, steps):
    start().save(2)
    start().save(3, is_whole=False)
    assert steps() == [2, 3]
    start().save(4)
    assert steps() == [2, 4]


@pytest.mark.parametrize("second", ["another seed", "a fresh start", "a named checkpoint", "no record"])
def test_another_runs_checkpoints_stay(start, steps, tmp_path, second):
    start().save(1, 2)
    if second == "no record":
        for record in tmp_path.glob(f"*/{RECORD}"):
            record.unlink()
    seed = {"data.seed": 1} if second == "another seed" else {}
    mode = {"a fresh start": "disable", "a named checkpoint": "resume_path"}.get(second, "auto")
    start(seed, resume_mode=mode, resume_from_path=str(tmp_path / "global_step_2")).save(3, 4)
    start(seed).save(5, 6)
    assert steps() == [1, 2, 5, 6] and len(list(tmp_path.glob("*/actor"))) == 4


def test_a_requeued_job_is_one_run_whatever_its_arguments_resolve_to(start, steps, slurm):
    for restart in range(4):
        slurm(7, restart)
        start({"data.seed": restart}, resume_mode="disable").save(restart + 1)
    assert steps() == [3, 4]


def test_a_users_files_and_a_critic_without_a_limit_stay(start, tmp_path):
    run = start()
    run.save(1)
    run.save(2, files=[*FSDP, "critic/model_world_size_1_rank_0.pt"])
    (tmp_path / "global_step_1/merged").mkdir()
    run.save(3, 4)
    assert [path.name for path in (tmp_path / "global_step_1").iterdir()] == ["merged"]
    assert {path.name for path in (tmp_path / "global_step_2").iterdir()} == {"critic", "data.pt", RECORD}
    start(max_critic_ckpt_to_keep=1).save(5)
    assert not (tmp_path / "global_step_2").exists()


@pytest.mark.parametrize(("files", "is_listed"), [(FSDP, False), (MEGATRON, False), (["actor/another/engine"], True)])
def test_a_users_files_inside_actor_stay_and_are_no_checkpoint(start, tmp_path, files, is_listed):
    run, mine = start(), {"actor/notes.txt", "actor/merged/model.safetensors", "actor/model/notes.txt"}
    write(tmp_path / "global_step_1", "actor/notes.txt")
    run.save(1, files=files, is_listed=is_listed)
    write(tmp_path / "global_step_1", *mine)
    run.save(2, 3)
    assert files_in(tmp_path / "global_step_1") == mine


def test_weights_that_a_user_merged_into_verls_folder_keep_their_config(start, tmp_path):
    run, mine = start(), {"actor/huggingface/model.safetensors", "actor/huggingface/config.json"}
    run.save(1)
    write(tmp_path / "global_step_1", *mine)
    run.save(2, 3)
    assert files_in(tmp_path / "global_step_1") == mine


@pytest.mark.parametrize("files", [FSDP, MEGATRON])
def test_the_best_weights_stay_without_their_optimizer_until_better_ones_come(start, steps, tmp_path, files):
    for step, score in enumerate([0.2, 0.6, 0.6, math.nan, 0.5], start=1):
        (run := start()).save(step, files=files)
        run.validate(step, aime=score)
    assert steps() == [2, 4, 5]
    assert files_in(tmp_path / "global_step_2") == {*files[:2], "data.pt", RECORD}
    run.save(6, files=files)
    assert steps() == [2, 5, 6]
    run.validate(6, aime=0.7)
    assert steps() == [5, 6]


@pytest.mark.parametrize("seed", range(5))
def test_the_best_on_disk_is_the_one_that_report_calls_best(start, tmp_path, seed):
    run, rng, log = start(max_actor_ckpt_to_keep=1), random.Random(seed), {}
    for step in range(1, 12):
        scores = {name: rng.randrange(5) / 5 for name in ("aime", "amc") if step == 1 or rng.random() < 0.8}
        log[step] = {f"val-core/{name}/acc/mean@4": score for name, score in scores.items()}
        run.save(step)
        run.validate(step, **scores)
        best = tmp_path / f"global_step_{curves.best_step(curves.curve(log, sorted(curves.benchmarks_of(log))))}"
        assert best_checkpoint(tmp_path.glob("global_step_*")) == best and (best / FSDP[0]).exists()


def test_the_id_in_wandb_lasts_for_as_long_as_a_run_goes_on_in_its_folder(start, slurm):
    (first := start()).save(1)
    (second := start({"data.max_response_length": 9})).save(2)
    assert first.history.origin == second.history.origin == start().history.origin
    assert start(resume_mode="disable").history.origin != first.history.origin
    unsaved = []
    for job, restarts in [(7, 0), (7, 1), (8, 0)]:
        slurm(job, restarts)
        unsaved.append(start(resume_mode="disable").history.origin)
    assert unsaved[0] == unsaved[1] != unsaved[2]


def test_a_restart_validates_only_what_was_put_off(start, tmp_path):
    assert start().validates_first
    start().save(1)
    assert not start().validates_first
    assert start(val_only=True).validates_first
    assert start(resume_mode="resume_path", resume_from_path=str(tmp_path / "global_step_1")).validates_first
    start().save(2, validation_due=True)
    assert start(val_before_train=False).validates_first and not start(test_freq=-1).validates_first
    start().history.record_validation(2, {})
    assert not start().validates_first


@pytest.mark.parametrize(("job", "restarts", "validates"), [(7, 1, False), (8, 1, True), (7, 0, True)])
def test_a_job_requeued_before_its_first_save_does_not_validate_again(start, slurm, job, restarts, validates):
    slurm(7, 0)
    start().history.record_validation(0, {})
    slurm(job, restarts)
    assert start().validates_first == validates
