"""The shipped Megatron recipe under real Slurm, with one model split across two hosts. Needs root and --slow.

Ray, TransferQueue, megatron-core and Megatron-Bridge are real. The CPU server stands in for vLLM, and gloo for NCCL.
"""

import importlib.util
import json
import random
import re
import time

import pytest
import torch
from harness import reference
from harness.cluster.hosts import ADDRESSES, ROOT, Hosts, install_slurm
from harness.cluster.jobs import RECIPE, WITHOUT_A_GPU, Job, install_stack
from harness.engines import gradient_error
from harness.lab import HERE, TRAINING, VALIDATION
from harness.records import identity, question
from harness.settings import ACTOR, MODEL, ROLLOUT
from huggingface_hub import snapshot_download
from trainer import test_gradients, test_replay
from transformers import AutoModelForCausalLM, AutoTokenizer

from verl_ext.commands.prepare.command import Options, prepare
from verl_ext.io.logs import read_metrics
from verl_ext.overrides import quote
from verl_ext.tasks import running_sums

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SVAMP = ROOT.parent / "shared" / "data" / "svamp" / "SVAMP.json"
RECOMPUTE = ("granularity", "method", "num_layers")
DECAY_STEPS = 16
SCHEDULE = [f"{ACTOR}.optim.lr_decay_style=linear", f"{ACTOR}.optim.lr_decay_steps={DECAY_STEPS}"]


@pytest.fixture(scope="module")
def hosts(runs_folder):
    install_slurm()
    install_stack()
    (runs_folder / "cluster").mkdir(parents=True, exist_ok=True)
    with Hosts(runs_folder / "cluster") as hosts:
        yield hosts


def test_the_hosts_share_one_folder_and_have_no_route_beyond_each_other(hosts):
    hosts.run("touch", "/tmp/own", "/dev/shm/own", "common")
    assert hosts.run("sh", "-c", "ls /tmp/own /dev/shm/own common 2>/dev/null", host="n2") == "common"
    for name, address in ADDRESSES.items():
        assert hosts.run("hostname", host=name) == name
        assert hosts.run("ip", "route", host=name) == f"10.88.0.0/24 dev cable proto kernel scope link src {address}"


def assert_scheduled(starts, peak):
    """Each rank's rate at each optimizer step, in whichever start."""
    for event in (event for run in starts for event in run.events("optimizer")):
        assert event["lr"] == pytest.approx(peak * (1 - (event["step"] - 1) / DECAY_STEPS), rel=1e-9)


def first_optimizer_states(run, step):
    return {event["host"]: (event["lr"], event["sums"]) for event in reversed(run.events("optimizer", step))}


def assert_resumed_as_if_unbroken(before, after, step):
    """The first start came to ``step`` unbroken, and the second began there."""

    def sent(run):
        return [(question(row), run.prefixes.get(row["uid"])) for row in run.rows("dispatch", step)]

    assert after.steps[0] == step
    left = {event["host"]: (event["lr"], event["sums"]) for event in before.events("updated", step - 1)}
    assert first_optimizer_states(after, step) == left
    assert first_optimizer_states(after, step).keys() == ADDRESSES.keys()
    assert after.events("stored", step)[0]["tags"] == before.events("stored", step)[0]["tags"]
    assert sent(after) == sent(before)


# A pretrained model, split by pipeline. Ray is killed on one host during the generation of step 3.


def write_word_problems(folder):
    """Those of SVAMP (Patel et al., 2021) that take one operation on two small numbers, split by story."""
    spec = importlib.util.spec_from_file_location("word_problems", ROOT / "examples" / "word_problems.py")
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    answers = {}
    for row in json.loads(SVAMP.read_text()):
        text = f"{row['Body'].rstrip('.')}. {row['Question']}"
        numbers = list(map(int, re.findall(r"\d+", text)))
        if len(row["Equation"].split()) == 5 and len(numbers) == 2 and max(numbers) <= 30:
            answers[text] = int(row["Answer"])
    stories = example.stories(answers)
    random.Random(0).shuffle(stories)
    for name, part in (("train", stories[len(stories) // 3 :]), ("test", stories[: len(stories) // 3])):
        lines = [json.dumps({"problem": each, "answer": answers[each]}) for story in part for each in story]
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
        prepare(Options(str(folder / f"{name}.jsonl"), folder / f"{name}.parquet", name="words", instruction=""))


@pytest.fixture(scope="module")
def smol(hosts):
    return snapshot_download(
        SMOL, cache_dir=hosts.shared / "hf" / "hub", allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )


@pytest.fixture(scope="module")
def words_arguments(hosts):
    if not SVAMP.exists():
        pytest.skip(f"needs SVAMP.json of github.com/arkilpatel/SVAMP at {SVAMP}")
    if not (hosts.shared / "test.parquet").exists():
        write_word_problems(hosts.shared)
    return [
        *(*RECIPE, *WITHOUT_A_GPU, *SCHEDULE, "parallel.tensor=1", "parallel.pipeline=2"),
        *("ext=both", "ext.audit=true", "ext.replay.warmup_steps=0"),
        # On two cores a row takes three seconds to train on.
        *("ext.skip_zero_advantage=true", "ext.skip_unused_passes=true", "ext.majority_ratio=1"),
        *(f"data.train_files={hosts.shared / 'train.parquet'}", f"data.val_files={hosts.shared / 'test.parquet'}"),
        *("data.train_batch_size=8", "data.max_prompt_length=256", "data.max_response_length=16"),
        f"{MODEL}.path={SMOL}",
        f"{MODEL}.custom_chat_template={quote((ROOT / 'examples' / 'word_problems.jinja').read_text())}",
        *(f"{ACTOR}.optim.lr=2e-5", f"{ACTOR}.ppo_mini_batch_size=8", f"{ACTOR}.ppo_max_token_len_per_gpu=400"),
        *(f"{ACTOR}.megatron.override_transformer_config.recompute_{key}=null" for key in RECOMPUTE),
        *(f"{ROLLOUT}.max_model_len=272", f"{ROLLOUT}.max_num_seqs=128", f"{ROLLOUT}.val_kwargs.n=8"),
        *("trainer.total_training_steps=4", "trainer.save_freq=2", "trainer.test_freq=4"),
    ]


@pytest.fixture(scope="module")
def words(hosts, smol, words_arguments):
    job = Job(hosts, "words")
    if not job.is_done:
        job.submit(words_arguments, hang="episodes:3")
        job.wait_until_it_hangs()
        assert hosts.kill("n2", "raylet") == 1
        job.finish(restarts=1)
    job.runs = job.starts(smol)
    return job


def held_out(metrics):
    (score,) = (value for name, value in metrics.items() if re.fullmatch(r"val-core/words/.*/mean@8", name))
    return score


def test_the_job_is_requeued_once_and_its_log_has_every_step(words):
    assert {"Restarts=1", "ExitCode=0:0"} <= words.state
    assert [run.steps for run in words.runs] == [[1, 2], [3, 4]]
    (logs,) = (words.folder / "logs").iterdir()
    assert list(read_metrics(logs)) == list(range(5))


def test_each_host_holds_half_of_the_model(words):
    sizes = {event["host"]: event["size"] for event in words.runs[0].events("optimizer")}
    assert sizes.keys() == ADDRESSES.keys() and max(sizes.values()) < 0.65 * 135e6


def test_the_held_out_pass_rate_rises(words):
    before, after = held_out(words.runs[0].metrics[0]), held_out(words.runs[1].metrics[4])
    print(f"\nheld out: {before:.1%} before, {after:.1%} after")
    assert after > before + 0.03


def test_the_first_steps_gradient_matches_a_single_process_reference(words, smol):
    run = words.runs[0]
    ((update,),), rows = run.mini_batches(1), run.trained(1)
    model = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    # transformers gives the padding token's embedding no gradient, and in this model that token also ends each turn.
    model.get_input_embeddings().padding_idx = None

    def every_token(row):
        return torch.ones_like(row["responses"], dtype=torch.bool)

    actor = run.config.actor_rollout_ref.actor
    rows, run.live_tokens = [{**row, "weight": run.weight(row)} for row in rows], every_token
    _, expected = reference.loss_and_gradients(model, rows, every_token, actor, test_gradients.denominator(run, 1, 1))
    error = gradient_error(update["gradients"], expected)
    print(f"\nfirst gradient, over {len(rows)} rows: {error:.1e}")
    assert error < 1e-3


def test_after_the_kill_the_pool_the_jobs_and_the_learning_rate_are_those_of_an_unbroken_run(words):
    before, after = words.runs
    assert_resumed_as_if_unbroken(before, after, 3)
    assert_scheduled(words.runs, 2e-5)
    assert any(row["uid"] in after.prefixes for row in after.rows("dispatch", 3))
    assert after.replayed(3) and all(after.first_seen[identity(row)][0] < 3 for row in after.replayed(3))


def test_both_methods_were_audited_and_the_server_had_each_steps_weights(words):
    steps = [run.metrics[step] for run in words.runs for step in run.steps]
    for kind in ("prefixed", "replayed"):
        assert any(metrics.get(f"ext/audit/{kind}_share", 0) > 0 for metrics in steps)
    assert max(metrics["training/rollout_probs_diff_max"] for metrics in steps) < 1e-3


def test_a_pass_fetches_only_what_it_uses(words):
    update = {"input_ids", "loss_mask", "prompts", "responses", "response_mask", "old_log_probs", "advantages"}
    for name, used in (("forward", {"input_ids", "loss_mask"}), ("update", update)):
        events = [each for each in words.runs[0].events("fetch") if ("advantages" in each["sizes"]) == (used is update)]
        whole = sum(size for each in events for size in each["sizes"].values())
        fetched = sum(each["sizes"][field] for each in events for field in each["fields"])
        print(f"\n{name}: {fetched:,} of {whole:,} bytes, in {events[0]['fields']}")
        assert all(update.intersection(each["fields"]) == used for each in events)
        assert fetched < 0.6 * whole


def test_exported_weights_give_the_trainers_log_probs_in_transformers(words, smol):
    rows = [row for row in words.runs[1].trained(3) if row["global_steps"] == 3][:4]

    @torch.no_grad()
    def gap(folder):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        gaps = [(reference.response_log_probs(model, row) - row["old_log_probs"])[row["loss_mask"] > 0] for row in rows]
        return float(torch.cat(gaps).abs().max())

    if not (words.folder / "step-2").exists():
        words.verl_ext("export", "checkpoints/qwen3_14b_math-both", "--step", "2", "--out", "step-2")
    assert gap(words.folder / "step-2") < 1e-3 < 0.1 < gap(smol)
    assert "Mia has 7 pens" in AutoTokenizer.from_pretrained(words.folder / "step-2").chat_template


def test_the_last_weights_are_exported_and_evaluated(hosts, words, words_arguments):
    job = Job(hosts, "words_eval")
    if not job.is_done:
        words.verl_ext("export", "checkpoints/qwen3_14b_math-both", "--out", "last")
        job.submit(["eval", words.folder / "last", hosts.shared / "test.parquet", *words_arguments])
        job.finish()
    scores = json.loads((job.folder / "verl-ext-eval" / "scores.json").read_text())["words"]
    print(f"\neval: {scores}")
    assert scores["crashed"] == 0
    assert scores["avg@8"][0] == pytest.approx(held_out(words.runs[1].metrics[4]), abs=0.07)


# A tiny Qwen3, for which every optimizer step is compared with the reference.


@pytest.fixture(scope="module")
def tiny(hosts, tiny_model):
    """The demo's model, with a vocabulary that divides. The new token is as unlikely as the padding token."""
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    model.resize_token_embeddings(260, mean_resizing=False)
    for weight in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        weight.data[-1] = weight.data[0]
    model.save_pretrained(hosts.shared / "tiny")
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(hosts.shared / "tiny")
    running_sums.write_parquet(hosts.shared / "sums.parquet", TRAINING)
    running_sums.write_parquet(hosts.shared / "sums-val.parquet", VALIDATION)
    return hosts.shared / "tiny"


def sums_arguments(model, *overrides):
    return [
        *(*RECIPE, *WITHOUT_A_GPU, *SCHEDULE, f"{MODEL}.path={model}", f"{ROLLOUT}.max_model_len=36"),
        *(f"data.train_files={model.parent / 'sums.parquet'}", f"data.val_files={model.parent / 'sums-val.parquet'}"),
        *("data.train_batch_size=8", "data.max_prompt_length=24", "data.max_response_length=12"),
        *("reward.custom_reward_function.path=pkg://harness.user_code", "reward.custom_reward_function.name=reward"),
        f"{ROLLOUT}.agent.agent_loop_config_path={HERE / 'agent_loops.yaml'}",
        *(f"{ACTOR}.optim.lr=3e-4", f"{ACTOR}.ppo_mini_batch_size=4", f"{ACTOR}.ppo_max_token_len_per_gpu=256"),
        *("trainer.val_before_train=false", "trainer.test_freq=-1", "trainer.save_freq=2"),
        *("trainer.total_training_steps=5", *overrides),
    ]


@pytest.fixture(scope="module")
def tensor(hosts, tiny):
    """The recipe's own choice, ``auto``, asked to save in the background. The agent worker is killed in step 4."""
    job = Job(hosts, "tensor")
    if not job.is_done:
        own = ["parallel.tensor=2", f"{ACTOR}.checkpoint.async_save=true", f"{ROLLOUT}.agent.default_agent_loop=seeded"]
        job.submit(sums_arguments(tiny, *own), hang="episodes:4")
        job.wait_until_it_hangs()
        assert sum(hosts.kill(name, "ray::AgentLoopWorker") for name in ADDRESSES) == 1
        killed = time.monotonic()
        job.wait_until_it_says("Requeueing job")
        (job.folder / "seconds").write_text(str(time.monotonic() - killed))
        job.finish(restarts=1)
    job.runs = job.starts(tiny)
    return job


@pytest.fixture(scope="module")
def context(hosts, tiny):
    """Both methods in ``colocate_async``. One rank is killed in the update of step 4."""
    job = Job(hosts, "context")
    if not job.is_done:
        layout = ["parallel.tensor=1", "parallel.context=2", "trainer.v1.trainer_mode=colocate_async"]
        methods = ["ext=both", "ext.audit=true", "ext.replay.warmup_steps=1", "ext.replay.tau_max=3"]
        job.submit(sums_arguments(tiny, *layout, *methods, f"{ROLLOUT}.agent.default_agent_loop=slow"), hang="update:4")
        job.wait_until_it_hangs()
        assert hosts.kill("n2", "raylet") == 1
        job.finish(restarts=1)
    job.runs = job.starts(tiny)
    return job


@pytest.fixture
def job(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("job", ["tensor", "context"], indirect=True)
def test_every_optimizer_step_matches_the_reference_before_and_after_a_fault(job):
    assert [run.steps for run in job.runs] == [[1, 2, 3], [3, 4, 5]]
    errors = [
        error for run in job.runs for step in run.steps for error in test_gradients.errors(run, step, run.live_tokens)
    ]
    losses, gradients = (max(map(float, each)) for each in zip(*errors, strict=True))
    print(f"\n{job.folder.name}: {len(errors)} optimizer steps, loss {losses:.1e}, gradient {gradients:.1e}")
    assert losses < 1e-5 and gradients < test_gradients.TOLERANCE
    assert_scheduled(job.runs, 3e-4)
    assert first_optimizer_states(job.runs[0], 3) == first_optimizer_states(job.runs[1], 3)


def test_a_dead_agent_worker_is_named_and_ends_the_start_within_minutes(tensor):
    assert "Agent worker 0 has died" in tensor.log
    seconds = float((tensor.folder / "seconds").read_text())
    print(f"\nrequeued {seconds:.0f} s after the agent worker's death")
    assert seconds < 300
    before, after = ([question(row) for row in run.rows("dispatch", 3)] for run in tensor.runs)
    assert before == after


def test_a_job_that_asks_for_background_saves_has_checkpoints_to_resume_from(tensor):
    assert tensor.runs[1].config.actor_rollout_ref.actor.checkpoint.async_save
    assert (tensor.folder / "checkpoints/qwen3_14b_math-auto/latest_checkpointed_iteration.txt").read_text() == "5"


def test_prefixed_and_replayed_rows_are_right_under_context_parallelism_in_an_async_mode(context):
    for run in context.runs:
        test_replay.test_replayed_rows_equal_their_first_appearance(run)
        test_replay.test_replayed_rows_are_no_older_than_tau_max(run)
    assert any(row["uid"] in run.prefixes for run in context.runs for step in run.steps for row in run.trained(step))
