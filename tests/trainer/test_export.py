"""``verl-ext export`` on the real trainer's checkpoints."""

import json
import shutil

import pytest
import torch
from harness.reference import response_log_probs
from harness.scenarios import BOTH
from harness.settings import ACTOR, MODEL
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from verl_ext.cli import main
from verl_ext.plugin.checkpoint.run_record import RECORD, read_record


@pytest.fixture
def export(tmp_path, capsys):
    def run(folder, *options):
        status, output = main(["export", str(folder), "--out", str(tmp_path / "out"), *options]), capsys.readouterr()
        assert not list(tmp_path.glob(".out*"))
        return status, output.err.splitlines()[-1] if status else output.out

    return run


@pytest.fixture
def checkpoint(runs, tmp_path):
    return shutil.copytree(runs.one_rank.checkpoints / "global_step_3", tmp_path / "run" / "global_step_3")


def assert_has_the_trainers_log_probs(out, run, step):
    """They are those that the trainer computed at the start of the next step."""
    model, fresh = AutoModelForCausalLM.from_pretrained(out), {row["uid"] for row in run.rows("fresh", step + 1)}
    rows = [row for row in run.trained(step + 1) if row["uid"] in fresh and row["old_log_probs"].nan_to_num().any()]

    def error(model):
        return max((response_log_probs(model, row) - row["old_log_probs"]).abs().max() for row in rows[:16])

    assert error(model) < 1e-4 and error(AutoModelForCausalLM.from_pretrained(run.model)) > 1e-2
    ours, first = AutoTokenizer.from_pretrained(out), AutoTokenizer.from_pretrained(run.model)
    assert (ours.get_vocab(), ours.chat_template) == (first.get_vocab(), first.chat_template)


@pytest.mark.parametrize(
    ("run", "options", "step"), [("one_rank", ["--step=3"], 3), ("auto_killed", [], 5)], indirect=["run"]
)
def test_the_shards_of_one_and_two_ranks_load_with_the_trainers_log_probs(export, run, options, step, tmp_path):
    said = f"Wrote {run.checkpoints}/global_step_{step} to {tmp_path}/out, in float32.\n"
    assert export(run.checkpoints, *options) == (0, said)
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1
    assert_has_the_trainers_log_probs(tmp_path / "out", run, step)


@pytest.mark.slow
def test_lora_is_added_to_the_weights(export, lab, tmp_path):
    lora = [f"{MODEL}.lora_rank=4", f"{MODEL}.lora.merge=true", f"{ACTOR}.optim.lr=3e-3"]
    run = lab.train("saved_lora", [*BOTH, *lora, "trainer.total_training_steps=2", "trainer.save_freq=1"])
    assert export(run.checkpoints, "--step=1")[0] == 0
    assert_has_the_trainers_log_probs(tmp_path / "out", run, 1)


def test_a_trainer_that_computed_in_bfloat16_is_exported_in_it(export, checkpoint, tmp_path):
    record = read_record(checkpoint)
    del record.settings[f"{ACTOR}.fsdp_config.mixed_precision.param_dtype"]  # as by verl's default
    record.write(checkpoint)
    assert export(checkpoint)[1].endswith("in bfloat16.\n")
    exact = load_file(checkpoint / "actor/huggingface/model.safetensors")
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    assert all(found[name].equal(value.to(torch.bfloat16)) for name, value in exact.items())


def as_megatron(checkpoint):
    """Bridge writes a whole model, one folder further down."""
    for shard in checkpoint.glob("actor/*.pt"):
        shard.unlink()
    (checkpoint / "actor/model").mkdir()
    return (checkpoint / "actor/huggingface").rename(checkpoint / "actor/model/huggingface")


@pytest.mark.parametrize("change", [as_megatron, lambda checkpoint: (checkpoint / RECORD).unlink()])
def test_whole_weights_and_a_stock_checkpoint_lose_no_precision(export, checkpoint, change, runs, tmp_path):
    change(checkpoint)
    assert export(checkpoint)[0] == 0
    assert_has_the_trainers_log_probs(tmp_path / "out", runs.one_rank, 3)


@pytest.mark.parametrize("form", ["shard", "whole"])
def test_a_cut_file_leaves_no_folder(export, checkpoint, form, tmp_path):
    path = next(checkpoint.glob("actor/model_*") if form == "shard" else as_megatron(checkpoint).glob("*.safetensors"))
    path.write_bytes(path.read_bytes()[:-1000])
    status, error = export(checkpoint)
    assert status == 1 and f"Can't export {checkpoint}" in error and not (tmp_path / "out").exists()


def test_megatrons_other_forms_are_named(export, checkpoint, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    shutil.rmtree(as_megatron(checkpoint))
    assert "holds no weights" in export(checkpoint)[1]
    (checkpoint / "actor/model/dist_ckpt").mkdir()
    (checkpoint / "actor/model/dist_ckpt/metadata.json").write_text(json.dumps({}))
    assert "only on a GPU" in export(checkpoint)[1]
    (checkpoint / "actor/model/huggingface/adapter").mkdir(parents=True)
    assert "only a LoRA adapter" in export(checkpoint)[1]


def test_a_wrong_request_is_answered_and_nothing_is_overwritten(export, checkpoint, tmp_path):
    assert "holds no checkpoint" in export(tmp_path / "absent")[1]
    assert "none of last, best" in export(checkpoint.parent, "--step=top")[1]
    assert "is one checkpoint" in export(checkpoint, "--step=best")[1]
    for step in ("4", "last", "best"):
        assert export(checkpoint.parent, f"--step={step}")[1].endswith("Give --step one of 3.")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/mine").touch()
    assert "exists already" in export(checkpoint)[1] and len(list((tmp_path / "out").iterdir())) == 1
