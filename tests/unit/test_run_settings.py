"""What a run says about its start, on verl's real config."""

import json

import pytest
from harness.settings import ACTOR, MODEL, ROLLOUT, compose_config
from omegaconf import OmegaConf

from verl_ext.errors import ExtError
from verl_ext.plugin.checkpoint.admission import admit
from verl_ext.plugin.checkpoint.resume import MARKER, describe_start
from verl_ext.plugin.checkpoint.run_record import RECORD, RunRecord
from verl_ext.plugin.checkpoint.run_settings import settings_of

KWARGS = "reward.custom_reward_function.reward_kwargs"


@pytest.fixture(scope="module")
def stock():
    return compose_config("+ext=both")


@pytest.fixture
def config(stock, tmp_path):
    def changed(values=None):
        config = stock.copy()
        for key, value in {"trainer.default_local_dir": str(tmp_path), **(values or {})}.items():
            OmegaConf.update(config, key, value, force_add=True)
        return config

    return changed


@pytest.fixture
def save(tmp_path):
    def write(settings, slurm_job=None):
        RunRecord(run="a", earlier_steps=[], slurm_job=slurm_job, settings=settings).write(tmp_path / "global_step_3")
        (tmp_path / "global_step_3/actor/huggingface").mkdir(parents=True, exist_ok=True)
        (tmp_path / MARKER).write_text("3")
        return tmp_path / "global_step_3"

    return write


def test_a_run_starts_where_there_is_nothing_to_resume(config, save, tmp_path, capsys):
    assert describe_start(config()) == f"starts in {tmp_path}"
    save({})
    assert describe_start(config({"trainer.resume_mode": "disable"})) == f"starts in {tmp_path}"
    assert capsys.readouterr().out == ""


def test_a_resume_names_each_changed_setting_once(config, save):
    folder = save(settings_of(config({f"{KWARGS}.penalty": 0.5})))
    changes = {"data.seed": 1, f"{ACTOR}.optim.lr": 1e-5, "data.max_response_length": 9, f"{KWARGS}.strict": True}
    assert describe_start(config(changes)) == (
        f"resumes from {folder}, with these settings changed: {ACTOR}.optim.lr (1e-06 -> 1e-05), "
        "data.max_response_length (512 -> 9), data.seed (null -> 1), "
        f"{KWARGS}.penalty (0.5 -> not set), {KWARGS}.strict (not set -> true)"
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [(f"{MODEL}.path", "Qwen/Qwen3-8B"), (f"{ACTOR}.optim.lr", 2e-6), ("ext.name", "replay")]
    + [(key, 1) for key in ("seed", "data.seed", "ext.seed")],
)
def test_another_runs_checkpoint_is_refused_unless_it_is_named(config, save, key, value):
    folder = save(settings_of(config({"seed": 0})))
    with pytest.raises(ExtError, match=rf"another run's, with these settings changed: {key} \(.*from_path={folder}"):
        admit(config({key: value}))
    admit(config({key: value, "trainer.resume_mode": "resume_path", "trainer.resume_from_path": str(folder)}))
    admit(config({key: value, "trainer.resume_mode": "disable"}))
    (folder / RECORD).unlink()
    admit(config({key: value}))


def test_other_seeds_sizes_and_spellings_of_the_models_folder_resume(config, save, tmp_path):
    (tmp_path / "link").symlink_to("model")
    save(settings_of(config({f"{MODEL}.path": f"{tmp_path}/model/"})))
    others = {"seed": 0, f"{ROLLOUT}.seed": 5, f"{ACTOR}.ppo_max_token_len_per_gpu": 99, "ext.replay.tau_max": 1}
    admit(config({f"{MODEL}.path": str(tmp_path / "link"), **others}))


def test_a_restart_and_a_release_are_no_difference(config, save):
    settings = settings_of(config())
    del settings["ext.replay.tau_max"], settings["data.seed"]
    folder = save({**settings, "ext.retired": 1})
    restart = {
        "ray_kwargs.ray_init.address": "another head",
        "trainer.experiment_name": "tuesday",
        "trainer.rollout_data_dir": "dumps/2",
        "trainer.resume_mode": "resume_path",
        "trainer.resume_from_path": str(folder),
        "ext.plugin": "9.9",
        "seed": 0,
        f"{ACTOR}.checkpoint.async_save": True,
    }
    assert describe_start(config(restart)) == f"resumes from {folder}, with the same settings"


def test_values_that_json_lacks_are_no_difference(config, save):
    odd = config({f"{ACTOR}.grad_clip": float("inf"), f"{KWARGS}.default": float("nan")})
    save(settings_of(odd))
    assert describe_start(odd).endswith("with the same settings")


def test_secrets_are_neither_stored_nor_printed(config, save):
    def secrets(text):
        names = [f"{KWARGS}.api_key", f"{KWARGS}.judge", "ray_kwargs.ray_init.runtime_env.env_vars.X", "mine.pw"]
        added = {"mine.headers": [{"X": text}], "reward.sandbox_fusion.url": f"https://me:{text}@sandbox.invalid"}
        return config(dict.fromkeys(names, text) | added)

    stored = (save(settings_of(secrets("hunter2"))) / RECORD).read_text()
    said = describe_start(secrets("hunter3"))
    assert "hunter" not in stored + said and "api_key" not in stored + said
    assert f"{KWARGS}.judge (hidden text -> hidden text)" in said
    assert json.loads(stored)["settings"]["data.prompt_key"] == "prompt"


@pytest.mark.parametrize("content", [None, "", "[]", '{"run": "a"'])
def test_a_checkpoint_without_a_record_resumes_uncompared(config, save, content):
    record = save({}) / RECORD
    record.unlink() if content is None else record.write_text(content)
    assert describe_start(config()).startswith(f"resumes from {record.parent}, whose settings can't be compared")


def test_an_empty_marker_is_named(config, tmp_path):
    (tmp_path / MARKER).touch()
    with pytest.raises(ExtError, match=f"{MARKER} gives no step"):
        describe_start(config())


@pytest.mark.parametrize(
    ("job", "restarts", "verb"), [("7", "1", "resumes"), ("8", "1", "starts"), ("7", "0", "starts")]
)
def test_a_requeued_slurm_job_goes_on_from_its_own_save(config, save, monkeypatch, job, restarts, verb):
    save({}, slurm_job="7")
    for name, value in {"VERL_EXT_STOP_FILE": "stop", "SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": restarts}.items():
        monkeypatch.setenv(name, value)
    assert describe_start(config({"trainer.resume_mode": "disable"})).startswith(verb)


@pytest.mark.parametrize("gone", ["thin_gate", "thin_gate_decay", "grpo"])
def test_a_run_whose_choice_is_gone_resumes_under_the_one_that_is_given(config, save, gone):
    save(settings_of(config()) | {"ext.name": gone, "ext.prefix.gate": True})
    admit(config())
    assert describe_start(config()).endswith(f'changed: ext.name ("{gone}" -> "both")')


def test_replays_keys_are_no_change_while_it_is_off(config, save):
    off = config({"ext.replay.enable": False})
    save(settings_of(off) | {"ext.replay.ratio": 0.25})
    assert describe_start(off).endswith("with the same settings")
