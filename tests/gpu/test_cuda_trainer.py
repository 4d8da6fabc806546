"""verl's real trainer on one GPU in bf16, with vLLM, both methods and ``ext.audit``."""

import functools
import math
from importlib.metadata import distributions
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from harness import reference
from harness.cuda.lab import CudaLab
from harness.cuda.scenarios import DECAY_STEPS, OVERRIDES, RESUMES, SAVED_STEP, train
from harness.engines import gradient_error
from harness.records import identity, is_padding, question
from trainer import test_prefix, test_replay, test_thinned_updates
from trainer.test_gradients import denominator, whole_denominator

TOLERANCE, TOKEN_TOLERANCE, CONTROL = 5e-2, 1e-5, 0.15
ALL_RUNS = list(OVERRIDES)
RUNS = [name for name in ALL_RUNS if name != "megatron_auto"]
"""Those with both methods."""
THINNED_RUNS = ["fsdp_thinned", "fsdp_resumed"]


@pytest.fixture(scope="module")
def cuda_runs(runs_folder, tiny_model):
    if not any(distributions(name="vllm")):
        pytest.skip("vLLM is not installed: see docs/cluster.md")
    (runs_folder / "cuda").mkdir(exist_ok=True)
    return functools.cache(functools.partial(train, CudaLab(runs_folder / "cuda", tiny_model)))


@pytest.fixture
def run(cuda_runs, request):
    if request.param.startswith("megatron") and not any(distributions(name="megatron-bridge")):
        pytest.skip("Megatron-Bridge is not installed: see docs/cluster.md")
    return cuda_runs(request.param)


def checks(*functions):
    """Tests of the CPU's runs that hold in any precision."""
    return pytest.mark.parametrize("check", functions, ids=lambda function: function.__name__[5:45])


@pytest.mark.parametrize("run", RUNS, indirect=True)
@checks(
    *(function for name, function in vars(test_prefix).items() if name.startswith("test_")),
    test_replay.test_replayed_rows_equal_their_first_appearance,
    test_replay.test_replayed_rows_are_no_older_than_tau_max,
    test_replay.test_rows_are_spread_evenly_over_mini_batches_and_ranks,
    test_replay.test_the_optimizer_takes_as_many_steps_as_stock,
    test_replay.test_verls_rollout_metrics_describe_the_fresh_rows_alone,
)
def test_rows(run, check):
    check(run)


@pytest.mark.parametrize("run", THINNED_RUNS, indirect=True)
@checks(
    test_thinned_updates.test_a_group_gives_its_minority_and_as_many_of_its_majority,
    test_thinned_updates.test_only_rows_that_were_trained_on_are_replayed_and_they_keep_their_weight,
)
def test_thinning(run, check):
    check(SimpleNamespace(thinned=run))


def updates(run):
    """For each optimizer step with a real row: its step, its record, the fp32 model, and its rows.

    A row gains ``found`` and ``expected``, which are the engine's and that model's log-probs of its response.
    """
    for step in run.steps:
        for (update,) in run.mini_batches(step):
            model, rows = reference.load(run.model, update["weights"]), []
            for row in update["rows"]:
                if not is_padding(row):
                    found = update["log_probs"][row["uid"], row["session_id"]][len(row["prompts"]) - 1 : -1]
                    rows.append({**row, "found": found, "expected": reference.response_log_probs(model, row).detach()})
            if rows:
                yield step, update, model, rows


def size_of(run, step):
    mini_batches = len(run.mini_batches(step))
    if run.config.ext.keep_denominator:
        return whole_denominator(run, run.rows("fresh", step), mini_batches)
    return denominator(run, step, mini_batches)


def errors(run, live_tokens, weight):
    """The reference is given the engine's ratios, or rounding would decide whether a token near a bound is clipped."""
    for step, update, model, rows in updates(run):
        rows = [
            {**row, "weight": weight(row), "old_log_probs": row["old_log_probs"] + row["expected"] - row["found"]}
            for row in rows
        ]
        size = size_of(run, step)
        _, gradients = reference.loss_and_gradients(model, rows, live_tokens, run.config.actor_rollout_ref.actor, size)
        yield gradient_error(update["gradients"], gradients)


def token_errors(run, live_tokens, weight):
    """The same for the gradient at the engine's own log-probs, which the model's precision does not blur."""
    for step, update, _, rows in updates(run):
        given = torch.nn.ParameterList(row["found"] for row in rows)
        rows = [{**row, "weight": weight(row), "given": each} for row, each in zip(rows, given, strict=True)]
        size, actor = size_of(run, step), run.config.actor_rollout_ref.actor
        with patch.object(reference, "response_log_probs", lambda _, row: row["given"]):
            reference.loss_and_gradients(given, rows, live_tokens, actor, size)
        expected = {name: torch.zeros_like(gradient) for name, gradient in update["by_token"].items()}
        for row in rows:
            expected[row["uid"], row["session_id"]][len(row["prompts"]) - 1 : -1] = row["given"].grad
        yield gradient_error(update["by_token"], expected)


def shown(run, what, values):
    values = sorted(values)
    print(f"\n{run.folder.name} {what}: {len(values)} from {values[0]:.1e} to {values[-1]:.1e}")
    return values


@pytest.mark.parametrize("run", ALL_RUNS, indirect=True)
def test_every_optimizer_step_matches_the_reference(run):
    assert max(shown(run, "by token", token_errors(run, run.live_tokens, run.weight))) < TOKEN_TOLERANCE
    assert max(shown(run, "gradient", errors(run, run.live_tokens, run.weight))) < TOLERANCE
    gaps = [(row["found"] - row["expected"])[run.live_tokens(row)] for *_, rows in updates(run) for row in rows]
    assert torch.cat(gaps).abs().mean() < 0.02


@pytest.mark.parametrize("run", THINNED_RUNS, indirect=True)
def test_thinned_groups_without_their_weights_would_not_match(run):
    assert max(shown(run, "unweighted", errors(run, run.live_tokens, lambda row: 1))) > CONTROL


@pytest.mark.parametrize("run", RUNS, indirect=True)
def test_prompts_prefixes_and_padding_have_exactly_no_gradient_and_a_shifted_mask_would_not_match(run):
    prefix_tokens = 0
    for update in run.events("update"):
        for row in update["rows"]:
            gradient, start = update["by_token"][row["uid"], row["session_id"]], len(row["prompts"]) - 1
            hidden = len(gradient) if is_padding(row) else start + int((~run.live_tokens(row)).sum())
            assert not gradient[:hidden].any()
            prefix_tokens += 0 if is_padding(row) else hidden - start
    print(f"\n{run.folder.name}: {prefix_tokens} prefix tokens")
    assert prefix_tokens

    def one_late(row):
        return run.live_tokens(row) & run.live_tokens(row).roll(1)

    assert max(shown(run, "shifted, by token", token_errors(run, one_late, run.weight))) > CONTROL


@pytest.mark.parametrize("run", RUNS, indirect=True)
def test_the_audit_saw_prefixed_and_replayed_rows(run):
    for kind in ("prefixed", "replayed"):
        assert any(run.metrics[step][f"ext/audit/{kind}_share"] > 0 for step in run.steps)


@pytest.mark.parametrize("run", ["megatron_both", "fsdp_thinned"], indirect=True)
def test_vllm_has_each_steps_weights_and_its_log_probs_line_up_after_a_prefix(run):
    @functools.cache
    def policy(step):
        return reference.load(run.model, run.mini_batches(step)[0][0]["weights"])

    @torch.no_grad()
    def gap(step, model, shift=0):
        rows = [row for row in run.rows("fresh", step) if row["uid"] in run.prefixes]
        gaps = [
            (row["rollout_log_probs"].roll(shift) - reference.response_log_probs(model, row))[run.live_tokens(row)]
            for row in rows
        ]
        return float(torch.cat(gaps).abs().mean())

    steps = [step for step in run.steps if any(row["uid"] in run.prefixes for row in run.rows("fresh", step))]
    assert max(shown(run, "vLLM", (gap(step, policy(step)) for step in steps))) < 0.01
    assert max(shown(run, "vLLM, a step late", (gap(step, policy(step - 1)) for step in steps))) > 0.02
    assert max(shown(run, "vLLM, shifted", (gap(step, policy(step), 1) for step in steps))) > 0.02


@pytest.mark.parametrize("run", RUNS, indirect=True)
def test_replays_metrics_describe_the_engines_ratios(run):
    actor, step = run.config.actor_rollout_ref.actor, run.steps[-1]
    replayed = set(map(identity, run.replayed(step)))
    rows = [row for at, *_, rows in updates(run) if at == step for row in rows if identity(row) in replayed]
    ratio = torch.cat([(row["found"] - row["old_log_probs"])[run.live_tokens(row)].exp() for row in rows])
    advantage = torch.cat([row["advantages"][run.live_tokens(row)] for row in rows])
    clipped = torch.where(advantage > 0, ratio > 1 + actor.clip_ratio_high, ratio < 1 - actor.clip_ratio_low)
    metrics = run.metrics[step]
    assert metrics["ext/replay/clip_fraction"] == pytest.approx(float(clipped.float().mean()), abs=1e-6)
    assert metrics["ext/replay/ess"] == pytest.approx(float(ratio.mean() ** 2 / ratio.square().mean()), abs=1e-5)
    assert all(math.isfinite(value) for name, value in metrics.items() if name.startswith(("actor/", "ext/")))


@pytest.mark.parametrize("run", RESUMES, indirect=True)
def test_a_resumed_run_has_the_weights_the_pool_and_the_prefix_jobs(run):
    step, earlier = SAVED_STEP + 1, run.earlier

    def sent(each):
        return [(question(row), each.prefixes.get(row["uid"])) for row in each.rows("dispatch", step)]

    assert run.steps[0] == step
    weights = [each.mini_batches(step)[0][0]["weights"] for each in (run, earlier)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert sent(run) == sent(earlier) and any(prefix for _, prefix in sent(run))
    assert run.events("stored", step)[0]["tags"].keys() == earlier.events("stored", step)[0]["tags"].keys()
    assert run.replayed(step)


@pytest.mark.parametrize("run", ["megatron_both", "megatron_resumed"], indirect=True)
def test_the_learning_rate_follows_its_schedule(run):
    for step in run.steps:
        assert run.metrics[step]["actor/lr"] == pytest.approx(3e-4 * (1 - step / DECAY_STEPS))


@pytest.mark.parametrize("run", ["megatron_auto"], indirect=True)
def test_it_skips_groups_without_signal_and_settles(run):
    assert sum(run.metrics[step]["ext/rows/skipped"] for step in run.steps) > 0
    assert run.metrics[6]["ext/auto/settled"] == 1
    for name in ("gen", "old_log_prob", "update_actor"):
        shown(run, f"seconds in {name}", (run.metrics[step][f"timing_s/{name}"] for step in run.steps))
