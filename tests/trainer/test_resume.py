"""Restarts, after kill -9 and across changes of plugin and cluster."""

import json
import shutil

import pytest
from harness.lab import TRAINING
from harness.records import identity, question
from harness.scenarios import OFFLINE_WANDB, ONE_RANK
from harness.settings import ACTOR

from verl_ext.commands.report import curves
from verl_ext.io.logs import read_metrics
from verl_ext.plugin.checkpoint.export import export
from verl_ext.plugin.checkpoint.folder_lock import LOCK
from verl_ext.plugin.checkpoint.resume import describe_start
from verl_ext.plugin.checkpoint.run_record import read_record


def content(row):
    return row["input_ids"].tolist(), row["response_mask"].tolist(), row["global_steps"], row["session_id"]


def decisions(run, step):
    """The step's draws, cuts, controllers and pool, without random ids."""
    return {
        "draws": [content(row) for row in run.replayed(step)],
        "cuts": [(question(row), run.prefixes.get(row["uid"])) for row in run.rows("dispatch", step)],
        "metrics": {name: value for name, value in run.metrics[step].items() if name.startswith("ext/")}
        | {"ext/time_s": None},
        "losses": [update["loss"] for update in run.events("update", step)],
    }


def test_a_job_killed_three_times_decides_as_an_unbroken_one(runs):
    chain = [runs.killed_in_generation, runs.killed_in_update, runs.killed_in_save, runs.restarted]
    assert [run.steps for run in chain] == [[3], [4], [], [5, 6]]
    assert all(run.status == -9 for run in chain[:3])
    for run in chain:
        for step in run.steps:
            assert decisions(run, step)["draws"]
            assert decisions(run, step) == decisions(runs.one_rank, step)


def test_our_state_is_whole_before_verls_marker_moves(runs):
    checkpoints = runs.killed_in_save.checkpoints
    assert (checkpoints / "latest_checkpointed_iteration.txt").read_text() == "4"
    state = json.loads((checkpoints / "global_step_5/verl_ext/state.json").read_text())["state"]
    assert state["parts"]["replay"]["rollouts"]


def test_the_checkpoints_of_four_earlier_processes_are_rotated(runs):
    assert len(list(runs.killed_in_save.checkpoints.glob("global_step_*"))) == 5
    best, kept = sorted(runs.restarted.checkpoints.glob("global_step_*"))
    assert best.name == "global_step_2" and read_record(best).weights_only  # the only one that was validated
    assert kept.name == "global_step_6" and (kept / "actor").is_dir() and (kept / "verl_ext").is_dir()


def test_check_sees_the_settings_that_the_trainer_recorded(runs):
    assert describe_start(runs.one_rank.config).endswith("global_step_6, with the same settings")


@pytest.fixture(scope="module")
def stopped(runs, lab):
    """A restart with another gradient clip, asked to stop as it begins a save that a validation follows."""
    request = lab.folder / "stopped" / "checkpoints" / "global_step_4"
    schedule = ["trainer.val_before_train=true", "trainer.test_freq=2", "trainer.max_actor_ckpt_to_keep=1"]
    overrides = [*ONE_RANK, *schedule, f"{ACTOR}.grad_clip=0.5"]
    return lab.train("stopped", overrides, resume=(runs.one_rank, 3), variables={"VERL_EXT_STOP_FILE": str(request)})


def test_a_restart_validates_neither_first_nor_between_its_last_save_and_its_exit(stopped, runs):
    assert stopped.steps == [4] and (stopped.checkpoints / "global_step_4.seen").exists()
    assert not stopped.events("validation")
    assert read_record(stopped.checkpoints / "global_step_4").validation_due
    assert not read_record(runs.one_rank.checkpoints / "global_step_4").validation_due


def test_a_resume_with_other_settings_names_them_and_keeps_the_first_runs_checkpoints(stopped):
    assert f"global_step_3, with these settings changed: {ACTOR}.grad_clip (1.0 -> 0.5), trainer." in stopped.log
    assert len(list(stopped.checkpoints.glob("global_step_*/actor"))) == 4


@pytest.fixture(scope="module")
def shortened(runs, lab):
    """A restart on 16 of the 128 rows, which logs into a copy of the first start's file whose last line is cut."""
    log = lab.folder / "shortened.jsonl"
    if not (lab.folder / "shortened" / "status").exists():
        log.write_bytes((runs.one_rank.folder / "metrics.jsonl").read_bytes()[:-100])
    overrides = [
        *(*ONE_RANK, "data.train_max_samples=16", "trainer.total_training_steps=7", "trainer.logger=[file,wandb]"),
        *("trainer.test_freq=1", "trainer.max_actor_ckpt_to_keep=1"),
        "reward.custom_reward_function.path=pkg://harness.folder_user",
        "trainer.checkpoint_callback_class=harness.folder_user.Callback",
    ]
    variables = {**OFFLINE_WANDB, "VERL_FILE_LOGGER_PATH": str(log)}
    return lab.train("shortened", overrides, resume=(runs.one_rank, 3), variables=variables)


def test_a_shorter_training_set_begins_a_new_pass_and_says_so_before_a_model_loads(shortened):
    assert "now has 16, so a new pass over the data begins" in shortened.log.partition("create worker group")[0]
    assert set(TRAINING[:16]) <= {question(row) for row in shortened.rows("dispatch")}


def test_a_restart_adds_to_the_file_log_which_reads_as_one_run(shortened, runs, lab):
    log = lab.folder / "shortened.jsonl"
    assert log.read_bytes().startswith((runs.one_rank.folder / "metrics.jsonl").read_bytes()[:-100] + b"\n")
    metrics = read_metrics(log)
    assert list(metrics) == list(range(8)) and metrics[3] == runs.one_rank.metrics[3]
    assert metrics[4] != runs.one_rank.metrics[4]


def test_a_restart_goes_on_in_the_same_wandb_run(shortened, runs):
    first, second = (
        [path.name for path in run.folder.glob("wandb/offline-*/*.wandb")] for run in (runs.one_rank, shortened)
    )
    assert first == second != []


def test_rotation_keeps_the_best_weights_and_the_users_files(shortened, lab, tmp_path):
    def files(step):
        return {path.name for path in (shortened.checkpoints / f"global_step_{step}").rglob("*") if path.is_file()}

    def best_of(steps):
        return curves.best_step(curves.curve({step: metrics[step] for step in steps}, curves.benchmarks_of(metrics)))

    metrics = read_metrics(lab.folder / "shortened.jsonl")
    assert best_of(range(4, 8)) == 5  # the first start's checkpoints had other settings, and are not rotated
    assert files(4) == files(6) == {"notes.txt", "README.md"}
    assert "optim_world_size_1_rank_0.pt" in files(7) - files(5)
    assert "global_step_5 to" in export(shortened.checkpoints, tmp_path / "kept", "5")
    assert f"global_step_{best_of(range(1, 8))} to" in export(shortened.checkpoints, tmp_path / "best", "best")


def test_the_folder_is_held_while_the_job_lives(shortened, runs):
    (second,) = shortened.events("second job")
    assert "is in use by a live job" in second["error"] and not (shortened.checkpoints / LOCK).exists()
    assert (runs.killed_in_save.checkpoints / LOCK).exists() and runs.restarted.status == 0


def test_a_stock_checkpoint_resumes_at_an_epochs_end_with_an_empty_pool(runs):
    run = runs.from_stock
    assert run.steps == [4, 5, 6, 7]
    assert "The pool starts empty" in run.log
    assert run.metrics[4]["ext/replay/drawn"] == 0 < run.metrics[5]["ext/replay/drawn"]
    assert [question(row) for row in run.rows("dispatch", 4)][:8] == TRAINING[:8]


def test_a_resumed_run_takes_its_own_learning_rate_and_not_the_checkpoints(runs):
    assert runs.stock.metrics[3]["actor/lr"] == 3e-4
    assert {event["lr"] for event in runs.from_stock.events("update")} == {2e-4}


def test_our_checkpoint_resumes_without_the_plugin(runs):
    run = runs.to_stock
    assert run.steps == [4]
    assert len(run.rows("update")) == 64
    assert not any(name.startswith("ext/") for name in run.metrics[4])
    ours, theirs = (each.events("update", 4)[0]["weights"] for each in (runs.one_rank, run))
    assert all(value.equal(theirs[name]) for name, value in ours.items())


def test_our_checkpoint_resumes_on_more_ranks_and_with_a_lower_tau_max(runs):
    run = runs.more_ranks
    assert run.steps == [4, 5]
    assert {update["rank"] for update in run.events("update")} == {0, 1, 2, 3}
    assert {run.first_seen[identity(row)][0] for row in run.replayed(4)} == {3}
    assert decisions(run, 4)["cuts"] == decisions(runs.one_rank, 4)["cuts"]


def test_an_async_run_resumes_with_a_prefix_job_in_flight(runs):
    before, after = runs.fast_killed, runs.fast_resumed
    in_flight = before.prefixes_in_flight(before.step_with_prefix_in_flight())
    sent_again = {row["uid"]: row["verl_ext"] for row in after.rows("dispatch") if row["uid"] in in_flight}
    assert sent_again == {row["uid"]: row["verl_ext"] for row in before.rows("dispatch") if row["uid"] in in_flight}
    assert in_flight & {row["uid"] for row in after.rows("fresh") + after.rows("dropped")}


@pytest.mark.slow
def test_a_truncated_checkpoint_is_refused_before_a_model_loads_and_nothing_is_deleted(runs, lab):
    checkpoint = lab.folder / "damaged" / "global_step_6"
    shutil.copytree(runs.one_rank.checkpoints / checkpoint.name, checkpoint, dirs_exist_ok=True)
    (damaged,) = checkpoint.glob("verl_ext/transfer_queue/simple_storage/*.pkl")
    damaged.write_bytes(damaged.read_bytes()[:1000] + b"\0")
    files = sorted(checkpoint.rglob("*"))
    resume = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={checkpoint}"]
    run = lab.train("truncated", [*ONE_RANK, *resume, "trainer.del_local_ckpt_after_load=true"], check=False)
    assert run.status == 1
    assert f"{damaged} is missing or truncated" in run.log
    assert "create worker group" not in run.log
    assert sorted(checkpoint.rglob("*")) == files
