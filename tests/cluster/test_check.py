"""``verl-ext check`` names what would stop a job after its queue and its model's load, and passes what would not."""

import json
import os
import subprocess
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from harness.checking import JOB, ROW, assert_passes, assert_refused, check, job, ray_cluster, recipe, write  # noqa: F401
from harness.settings import ACTOR, MODEL, ROLLOUT

from verl_ext.choices import configure
from verl_ext.commands.prepare.command import Options, prepare
from verl_ext.core.auto import Auto, Seconds
from verl_ext.cpu.launch import cpu_arguments
from verl_ext.plugin.checkpoint.run_record import RunRecord
from verl_ext.plugin.checkpoint.state_files import writing_state
from verl_ext.plugin.checks.findings import Need
from verl_ext.plugin.checks.needs import PROGRAMS
from verl_ext.plugin.checks.nodes import survey_here
from verl_ext.plugin.compose import compose
from verl_ext.plugin.config_group import StartupChecks

# ruff: noqa: F811
REF = "actor_rollout_ref.ref"
EXECUTABLE = "ray_kwargs.ray_init.runtime_env.py_executable"
HF_OVERRIDES = f"{ROLLOUT}.engine_kwargs.vllm.hf_overrides"
MOE = f"model_engine=megatron {MODEL}.path=Qwen/Qwen3-30B-A3B"
EXPERT = f"{ACTOR}.megatron.expert_model_parallel_size"
LOSS = f"{ACTOR}.policy_loss"
BYPASS = "algorithm.rollout_correction.bypass_mode=True algorithm.rollout_correction.rollout_is=token"
MATH_REWARD = "reward.custom_reward_function.path=pkg://verl_ext.tasks.math_reward"


def write_tasks(path, **place):
    task = {"test_script": "true", "expected": {"test": "PASSED"}, **place}
    source = path.with_suffix(".jsonl")
    source.write_text("".join(json.dumps({"problem_statement": f"Bug {n}", **task}) + "\n" for n in range(8)))
    prepare(Options(str(source), path))
    return path


@pytest.mark.parametrize(
    "overrides",
    [
        f"--config-path=config --config-name=ppo_megatron_trainer.yaml {ACTOR}.megatron.tensor_model_parallel_size=4",
        f"-cp ./config -cn ppo_trainer {EXECUTABLE}=null data.train_files=['rows.parquet','ro*.parquet']",
    ],
)
def test_arguments_in_the_style_of_verls_scripts_pass(job, overrides):
    output = assert_passes(job(overrides))
    assert ("Engine: megatron" in output) == ("megatron" in overrides)
    assert ("training 16 rows, validation 8 rows\nLength: up to 120 steps" in output) == ("*" in overrides)


def test_a_relative_config_path_is_not_read_from_the_working_folder_which_main_ppo_would_not_do(job, tmp_path):
    (tmp_path / "mine").mkdir()
    assert_refused(job("--config-path mine"), "--config-path=mine", "--config-dir")


@pytest.mark.parametrize("script", ["run_qwen3_4b_fsdp.sh", "run_qwen3_8b_fsdp.sh", "run_qwen3_8b_megatron.sh"])
def test_verls_own_example_passes_with_only_ext_added(check, tmp_path, script):
    if "VERL_CHECKOUT" not in os.environ:
        pytest.skip("needs VERL_CHECKOUT, a checkout of verl's repository")
    python = tmp_path / "python3"
    python.write_text('#!/bin/sh\n[ "$2" = verl.trainer.main_ppo ] && shift 2 && printf "%s\\0" "$@" >arguments\n')
    python.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "HOME": str(tmp_path), "VERL_USE_UV": "0"}
    path = Path(os.environ["VERL_CHECKOUT"], "examples", "grpo_trainer", script)
    subprocess.run(["bash", path, "+ext=both"], env=environment, capture_output=True, check=True)
    for name in ("gsm8k/train", "gsm8k/test", "math/train", "math/test"):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        write(tmp_path / "data" / f"{name}.parquet", count=1024)
    tight = ["Training on full micro-batches needs"] * ("megatron" in script)  # it recomputes nothing
    output = assert_passes(check(*(tmp_path / "arguments").read_text().split("\0")[:-1]), *tight)
    assert "Methods: replay and prefix sampling" in output and "NOT " not in output


@pytest.mark.parametrize(
    ("overrides", "texts"),
    [
        (f"{ROLLOUT}.max_model_len=40961", ["max_model_len=40961 is above the model's 40,960 positions"]),
        (f"{ROLLOUT}.max_model_len=32769 {MODEL}.path=Qwen/Qwen3-14B-Base {ROLLOUT}.name=sglang", ["32,768 positions"]),
        (f"{ROLLOUT}.max_model_len=50000 +{HF_OVERRIDES}.max_position_embeddings=50000", ["model's 40,960 positions"]),
        (f"+{MODEL}.override_config.max_position_embeddings=50000", ["vLLM", "only 40,960 positions", HF_OVERRIDES]),
        (
            f"{ACTOR}.ppo_max_token_len_per_gpu=4000",
            [f"{key}_max_token_len_per_gpu=4000" for key in (f"{ACTOR}.ppo", f"{ROLLOUT}.log_prob", f"{REF}.log_prob")],
        ),
        (
            f"model_engine=megatron {ACTOR}.megatron.context_parallel_size=2 "
            f"{ROLLOUT}.log_prob_max_token_len_per_gpu=2000",
            [f"{ROLLOUT}.log_prob_max_token_len_per_gpu=2000 x {ACTOR}.megatron.context_parallel_size=2", "to 2001"],
        ),
        (
            f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size=2 {ACTOR}.ppo_max_token_len_per_gpu=2001",
            [f"verl-ext: {REF}.log_prob_max_token_len_per_gpu=2001 can't hold"],  # the reference is not split
        ),
        (f"{ROLLOUT}.log_prob_use_dynamic_bsz=False", ["log_prob_use_dynamic_bsz differs"]),
        ("data.max_response_length=32k", ["data.max_response_length=32k must be a number"]),
        (f"{ROLLOUT}.name=???", [f"{ROLLOUT}.name has no usable value"]),
        (f"{ROLLOUT}.tensor_model_parallel_size=0", [f"{ROLLOUT}.tensor_model_parallel_size must be 1 or more"]),
        ("data.train_files=rows.csv data.val_files=null", ["train_files names rows.csv", "val_files names None"]),
        ("data.train_max_samples=3", ["gives 3 rows, which is less than data.train_batch_size=4"]),
        (f"{MOE} {EXPERT}=3 trainer.nnodes=3 {ROLLOUT}.n=6", [f"128 experts do not divide by {EXPERT}=3"]),
        (f"{MOE} {EXPERT}=8 {ACTOR}.megatron.tensor_model_parallel_size=2", [f"8 GPUs do not divide by {EXPERT}=8 x"]),
        (f"model_engine=megatron {EXPERT}=2", ["The model has no experts"]),
        (f"{ROLLOUT}.expert_parallel_size=4", ["expert_parallel_size must be equal to tensor_model_parallel_size"]),
        ("trainer.v1.trainer_mode=separate_async", [f"Set {ROLLOUT}.nnodes", "backend=nccl", "parameter_sync_step"]),
        ("data.prompt_key=question", ["lacks a list of chat messages in question"]),
    ],
)
def test_a_setting_that_is_sure_to_fail_is_refused_by_name(job, overrides, texts):
    assert_refused(job(overrides), *texts)


@pytest.mark.parametrize(
    ("overrides", "warnings"),
    [
        (f"{ROLLOUT}.max_model_len=40960 {ACTOR}.ppo_max_token_len_per_gpu=4001", []),
        (f"{ACTOR}.ulysses_sequence_parallel_size=2 {ACTOR}.ppo_max_token_len_per_gpu=2001", []),
        (
            f"{ACTOR}.use_kl_loss=False {REF}.log_prob_max_token_len_per_gpu=1 "
            f"algorithm.rollout_correction.bypass_mode=True {ROLLOUT}.log_prob_max_token_len_per_gpu=1",
            [],
        ),
        (
            f"+{MODEL}.override_config.max_position_embeddings=65536 +{HF_OVERRIDES}.rope_parameters.factor=2",
            [],
        ),
        (f"{ROLLOUT}.max_model_len=3000 {ACTOR}.ppo_max_token_len_per_gpu=3000", ["responses can be cut short"]),
        (f"{ROLLOUT}.quantization=fp8 +{HF_OVERRIDES}.max_position_embeddings=50000", ["Add its quantization_config"]),
        (f"{ROLLOUT}.multi_turn.tool_config_path=rows.parquet", ["no tool is called"] * 2),
        (f"{ROLLOUT}.multi_turn.tool_config_path=rows.parquet {ROLLOUT}.agent.default_agent_loop=tool_agent", []),
        (BYPASS, ["ignores algorithm.rollout_correction's rollout_is"]),
        (f"{BYPASS} {LOSS}.loss_mode=bypass_mode +{LOSS}.rollout_correction=${{algorithm.rollout_correction}}", []),
        (f"{MODEL}.lora_rank=16", []),  # whether or not vLLM is installed
        (f"model_engine=megatron {ACTOR}.megatron.tensor_model_parallel_size=16 trainer.nnodes=2", []),  # 8 KV heads
        (
            f"trainer.v1.trainer_mode=separate_async {ROLLOUT}.nnodes=1 {ROLLOUT}.checkpoint_engine.backend=nccl "
            "trainer.v1.separate_async.parameter_sync_step=1",
            [],
        ),
        ("ext.skip_unused_passes=true", ["ext.skip_unused_passes=true does nothing"]),
        ("trainer.total_training_steps=61", ["ends the run after 60 of trainer.total_training_steps=61"]),
        (
            f"data.val_files=absent.parquet {MODEL}.path=/absent reward.custom_reward_function.path=absent.py "
            "ext.swe.backend=unisolated",
            ["absent.parquet (data.val_files) is missing here", "/absent/config.json", "absent.py"],
        ),
        ("data.custom_cls.path=pkg://harness.user_code data.train_files=any_name", []),
    ],
)
def test_a_job_that_can_run_passes_with_its_warnings(job, overrides, warnings):
    assert_passes(job(overrides), *warnings)


def start(*overrides):
    """What a job's start prints, through the callback that ``+ext=`` gives Hydra."""
    (config,) = compose([*JOB, *overrides])
    StartupChecks().on_job_start(config)


@pytest.mark.parametrize(
    "fault", [f"{ACTOR}.ppo_max_token_len_per_gpu=4000", "data.prompt_key=question", f"{ROLLOUT}.n=3 trainer.nnodes=3"]
)
def test_a_job_is_refused_at_its_start_in_the_words_of_check(job, fault):
    status, output = job(fault)
    with pytest.raises(SystemExit) as refusal:
        start(*fault.split())
    assert status == 1 and refusal.value.code == output.strip().replace("verl-ext:", "verl_ext:")


def test_a_variable_waives_a_refusal_but_not_a_conflict_with_a_method(job, monkeypatch, capsys):
    assert_refused(job("data.prompt_key=question"), "VERL_EXT_CHECKS=warn")
    monkeypatch.setenv("VERL_EXT_CHECKS", "warn")
    start("data.prompt_key=question")
    assert "verl_ext: Warning: rows.parquet (data.train_files) lacks" in capsys.readouterr().out
    assert_refused(job(f"{ACTOR}.policy_loss.loss_mode=gpg"), "has no importance ratio")


def test_a_need_is_met_by_one_version_alone():
    needs = [Need("version", (pin,), pin, "") for pin in (f"verl-ext=={version('verl-ext')}", "verl-ext==0", "no==1")]
    assert [each.text.split()[0] for each in survey_here(needs, True).findings] == ["verl-ext==0", "no==1"]


def test_a_critics_budget_is_checked_too(check):
    critic = ["+ext=prefix", "algorithm.adv_estimator=gae", "critic.ppo_mini_batch_size=4"]
    long = ["data.max_response_length=32000", f"{ACTOR}.ppo_max_token_len_per_gpu=33000"]
    assert_refused(check(*JOB[1:], *critic, *long), "critic.ppo_infer_max_token_len_per_gpu=32768 can't hold")


def test_a_critics_model_need_be_only_on_the_nodes(job, check):
    critic = ["+ext=none", *JOB[1:], "algorithm.adv_estimator=gae", "critic.model.path=/absent"]
    assert_passes(check(*critic), "/absent/config.json (critic.model.path) is missing here")
    assert_refused(check(*critic, "critic.use_dynamic_bsz=False"), "[critic] Please set at least one")


def test_positions_come_from_a_models_own_file(job, tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"max_position_embeddings": 4096}}')
    assert_refused(job(f"{MODEL}.path=. {ROLLOUT}.max_model_len=4097"), "above the model's 4,096 positions")
    (tmp_path / "config.json").write_text("{")
    assert_refused(job(f"{MODEL}.path=."), "Can't read the model's config.json")


def test_uv_run_is_refused_unless_its_project_has_the_plugin(job, tmp_path):
    executable = f"{EXECUTABLE}='uv -v run --frozen --extra vllm'"
    assert_refused(job("", executable), EXECUTABLE, "hides the plugin", "VERL_USE_UV=0")
    assert_passes(job("", f"{EXECUTABLE}=/opt/uv/run/bin/python"))
    (tmp_path / "uv.lock").write_text('[[package]]\nname = "verl-ext"\n')
    assert_passes(job("", executable), "must have verl-ext too")


def test_each_bad_data_file_is_named_with_its_fault(job, tmp_path):
    faults = {
        "raw.parquet": ({"question": "3 + 4?", "answer": "7"}, "lacks a list of chat messages in prompt (row 1)"),
        "text.parquet": ({**ROW, "prompt": "3 + 4?"}, "lacks a list of chat messages in prompt (row 1)."),
        "ungraded.parquet": ({**ROW, "reward_model": {"style": "rule"}}, "lacks reward_model.ground_truth (row 1)."),
        "sourceless.jsonl": ({**ROW, "data_source": None}, "lacks data_source (row 1)."),
        "mine.json": ({**ROW, "data_source": "mine"}, "has the data_source 'mine', which verl's default reward can't"),
        "taskless.parquet": ({**ROW, "agent_name": "verl_ext_swe"}, "lacks extra_info.swe (row 1)."),
    }
    for name, (row, _) in faults.items():
        write(tmp_path / name, row)
    for name in ("cut.parquet", "cut.jsonl"):
        (tmp_path / name).write_bytes(write(tmp_path / name).read_bytes()[:-9])
    (tmp_path / "empty.jsonl").touch()
    assert_refused(
        job(f"data.train_files=[{','.join(faults)},cut.parquet,cut.jsonl] data.val_files=empty.jsonl"),
        *(f"{name} (data.train_files) {text}" for name, (_, text) in faults.items()),
        *("Can't read cut.parquet", "Can't read cut.jsonl", "data.val_files has no rows"),
    )


def test_columns_that_the_job_never_reads_are_not_asked_for(job, tmp_path):
    write(tmp_path / "own_loop.jsonl", {"prompt": ROW["prompt"], "agent_name": "grades_itself"})
    write(tmp_path / "mine.json", {**ROW, "data_source": "mine"})
    write(tmp_path / "unused.parquet", {"prompt": ROW["prompt"]})
    import datasets

    text = datasets.Json()
    features = {"data_source": datasets.Value("string"), "prompt": datasets.List(text), "reward_model": text}
    datasets.Dataset.from_list([ROW], datasets.Features(features)).to_parquet(tmp_path / "encoded.parquet")
    files = "data.train_files=[own_loop.jsonl,mine.json,encoded.parquet] data.val_files=unused.parquet"
    assert "training 17 rows" in assert_passes(job(f"{files} trainer.val_before_train=false {MATH_REWARD}"))


def test_a_tilde_finds_no_data_file_in_verl_or_in_check(job, tmp_path, monkeypatch):
    from datasets.data_files import resolve_pattern

    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(FileNotFoundError):
        resolve_pattern("~/rows.parquet", str(tmp_path))
    assert_passes(job("data.train_files='~/rows.parquet'"), "verl doesn't expand ~")


def test_the_tasks_decide_which_sandbox_program_is_needed(job, tmp_path, monkeypatch):
    write_tasks(tmp_path / "images.parquet", image="an/image")
    write_tasks(tmp_path / "repos.parquet", repo=str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    both = "data.train_files=images.parquet data.val_files=repos.parquet"
    assert_passes(job(both), "program apptainer or docker (ext.swe.backend=auto) is missing here", "program bwrap")
    assert_refused(job(f"{both} ext.swe.backend=docker"), "ext.swe.backend=docker needs tasks with an image")
    (tmp_path / "docker").touch(0o755)
    assert_passes(job("data.train_files=images.parquet"))


def test_the_programs_are_those_that_the_sandboxes_run():
    from verl_ext.tasks.swe.sandbox import backends

    assert {name: getattr(backends, name.capitalize()).program for name in PROGRAMS} == PROGRAMS


def test_on_a_cpu_this_machine_is_the_node_so_what_it_lacks_is_an_error(job):
    assert_refused(job("--cpu data.train_files=absent.parquet"), "absent.parquet (data.train_files) is missing.")


def test_it_says_whether_the_job_starts_or_resumes(check, tmp_path):
    folder = tmp_path / "run"
    arguments = [*recipe("qwen3_4b_math"), f"trainer.default_local_dir={folder}"]
    assert f"This run: starts in {folder}\n" in check(*arguments)[1]
    (folder / "global_step_20/actor/huggingface").mkdir(parents=True)
    (folder / "latest_checkpointed_iteration.txt").write_text("20")
    assert f"This run: resumes from {folder / 'global_step_20'}" in check(*arguments)[1]


def test_the_table_has_the_models_name_and_what_auto_has_chosen_and_measured(check, tmp_path):
    arguments = ["+ext=auto", *JOB[1:], "trainer.default_local_dir=run"]
    output = check(*arguments)[1]
    assert "Model: Qwen/Qwen3-8B; 36 layers" in output and "auto has not yet measured" in output
    assert "Methods: skipping, skipped passes, prompt memory and thinning where it pays\n" in output

    auto, checkpoint = Auto(configure("auto")), tmp_path / "run" / "global_step_4"
    for _ in range(4):
        auto.observe(Seconds(generation=3, training=7))
    (checkpoint / "actor/huggingface").mkdir(parents=True)
    checkpoint.with_name("latest_checkpointed_iteration.txt").write_text("4")
    with writing_state(checkpoint, {"tokenizer": None, "snapshot": None, "parts": {"auto": auto.state_dict()}}):
        pass
    output = check(*arguments)[1]
    assert "auto measured that generation takes 30%" in output and "Thinning: a group" in output


def test_a_checkpoint_that_cannot_be_resumed_is_refused_with_its_fault(job, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "format_2.tar.xz") as archive:
        archive.extractall(tmp_path / "run", filter="data")
    checkpoint = tmp_path / "run" / "global_step_5"
    checkpoint.with_name("latest_checkpointed_iteration.txt").write_text("5")
    run = "trainer.default_local_dir=run transfer_queue.backend.SimpleStorage.num_data_storage_units=1"
    assert_refused(job(run), f"{checkpoint}/actor is missing")
    (checkpoint / "actor/huggingface").mkdir(parents=True)
    assert_passes(job(run))

    torch.save({"_sampler_iter_state": {"samples_yielded": 20}}, checkpoint / "data.pt")
    assert_passes(job(run), "had read 20 rows of its epoch, and the training set now has 8")
    assert_refused(job(f"{run} trainer.total_epochs=2"), "8 rows ends at step 4")

    RunRecord(run="a", earlier_steps=[], slurm_job=None, settings={"ext.seed": 0}, weights_only=True).write(checkpoint)
    assert_refused(job(f"{run} ext.seed=1"), "another run's, with these settings changed: ext.seed (0 -> 1)")
    assert_refused(job(run), "only the weights", "load_contents=[model]")

    (checkpoint / "verl_ext/state.json").write_text('{"format": 2, "wri')
    assert_refused(job(f"{run} {ACTOR}.checkpoint.load_contents=[model]"), "state.json is missing or truncated")


@pytest.mark.slow
def test_inside_a_job_what_a_node_lacks_is_an_error_though_the_launcher_has_it(tmp_path):
    node, launcher = tmp_path / "node", tmp_path / "launcher"
    for folder in (node, launcher):
        folder.mkdir()
        write(folder / "rows.parquet")
    write_tasks(launcher / "tasks.parquet", repo=str(tmp_path))
    (launcher / "bwrap").touch(0o755)
    (node / "bash").symlink_to("/bin/bash")
    overrides = [*JOB, "data.val_files=tasks.parquet", "data.max_response_length=100"]
    overrides += [f"+ray_kwargs.ray_init.runtime_env.env_vars.PATH={node}"]
    arguments = [each for each in cpu_arguments(overrides) if not each.startswith("++ray_kwargs")]
    with ray_cluster(node, os.environ) as environment:
        result = subprocess.run(
            [sys.executable, "-m", "verl_ext.cli", "check", *arguments],
            cwd=launcher,
            env={**environment, "PATH": f"{launcher}:{environment['PATH']}"},
            capture_output=True,
            text=True,
        )
    assert_refused(
        (result.returncode, result.stderr),
        "tasks.parquet (data.val_files) is missing on every node",
        "The sandbox program bwrap (ext.swe.backend=auto) is missing on every node",
    )
    assert "rows.parquet" not in result.stderr
