"""The loss and gradients in verl's engine, against a reference that knows only the rows and the jobs."""

import itertools

import pytest
import torch
from harness import reference
from harness.records import has_advantage, identity, is_padding
from harness.scenarios import TRAINING_RUNS

TOLERANCE = 1e-4
FULL_WEIGHT_RUNS = [name for name in TRAINING_RUNS if name != "several_outputs"]  # that one trains adapters
OTHER_RUNS = ["thinned", "resting", "math_recipe", "auto_killed", "auto_separate", "fast_swe"]


def denominator(run, step, mini_batches):
    """A thinned update counts each fresh row with a loss, trained on or not, and replayed ones by weight."""
    if all(run.weight(row) == 1 for row in run.trained(step)):
        return len(run.trained(step)) / mini_batches, None
    has_kl = run.config.actor_rollout_ref.actor.use_kl_loss
    counted = [(row, 1) for row in run.rows("fresh", step) if has_kl or has_advantage(row)]
    counted += [(row, run.weight(row)) for row in run.replayed(step)]
    tokens = sum(times * int(run.live_tokens(row).sum()) for row, times in counted)
    return sum(times for _, times in counted) / mini_batches, tokens / mini_batches


def whole_denominator(run, rows, mini_batches):
    """Under ``keep_denominator``: the fresh batch."""
    return len(rows) / mini_batches, sum(int(run.live_tokens(row).sum()) for row in rows) / mini_batches


@torch.no_grad()
def after_a_pass(run, rows):
    """With the old log-probs of the policy that began its first step, a row also gets their weights."""
    updates, passed = run.history("update"), []
    for step, members in itertools.groupby(rows, key=lambda row: run.first_seen[identity(row)][0]):
        policy = reference.load(run.model, next(each["weights"] for each in updates if each["step"] == step))
        for row in members:
            passed.append({**row, "old_log_probs": (old := reference.response_log_probs(policy, row))})
            if run.config.algorithm.rollout_correction.rollout_is:
                passed[-1]["rollout_is_weights"] = (old - row["rollout_log_probs"]).exp().clamp(max=2)
    return passed


def errors(run, step, live_tokens, weight=None):
    """For each optimizer step, the error of the loss and the relative error of the gradient."""
    actor, mini_batches = run.config.actor_rollout_ref.actor, run.mini_batches(step)
    for index, ranks in enumerate(mini_batches):
        rows = [row for rank in ranks for row in rank["rows"] if not is_padding(row)]
        found = torch.cat([gradient.flatten() for gradient in ranks[0]["gradients"].values()])
        found_loss = sum(rank["loss"] for rank in ranks) / len(ranks)
        if not rows:
            yield abs(found_loss), found.norm()
            continue
        # separate_async has one mini-batch in each update; otherwise they share the step's rows equally.
        is_alone = len(run.events("fresh", step)) > 1
        size = (len(rows), None) if is_alone else denominator(run, step, len(mini_batches))
        if run.config.ext.get("keep_denominator"):
            fresh = run.events("fresh", step)[index * is_alone]["rows"]
            size = whole_denominator(run, fresh, 1 if is_alone else len(mini_batches))
        model = reference.load(run.model, ranks[0]["weights"])
        rows = [{**row, "weight": (weight or run.weight)(row)} for row in rows]
        if run.config.ext.reuse_log_probs and len(run.events("fresh", step)) == 1:
            rows = after_a_pass(run, sorted(rows, key=lambda row: run.first_seen[identity(row)][0]))
        # A ratio within rounding of a clip bound may fall on either side, which switches that token's gradient.
        for nudge in itertools.product((0, 3e-6, -3e-6), repeat=2):
            loss, gradients = reference.loss_and_gradients(model, rows, live_tokens, actor, size, nudge)
            expected = torch.cat([gradients[name].flatten() for name in ranks[0]["gradients"]])
            if (error := (found - expected).norm() / expected.norm().clamp(min=1e-3)) < TOLERANCE:
                break
        yield abs(loss - found_loss), error


@pytest.mark.parametrize("run", [*FULL_WEIGHT_RUNS, "agents", *OTHER_RUNS], indirect=True)
def test_loss_and_gradients_match_the_reference(run):
    for step in run.steps:
        for loss_error, gradient_error in errors(run, step, run.live_tokens):
            assert loss_error < 1e-5
            assert gradient_error < TOLERANCE


def test_a_mask_shifted_by_one_would_not_match(runs):
    run = runs.one_rank

    def one_early(row):
        return run.live_tokens(row) | run.live_tokens(row).roll(-1)

    assert max(loss + gradient for step in run.steps[1:3] for loss, gradient in errors(run, step, one_early)) > 1e-2


def test_a_thinned_group_without_its_weights_would_not_match(runs):
    run = runs.thinned
    for step in run.steps:
        assert max(gradient for _, gradient in errors(run, step, run.live_tokens, weight=lambda row: 1)) > 1e-2


@pytest.mark.parametrize("run", ["one_rank", "two_ranks"], indirect=True)
def test_stale_rows_have_a_ratio_of_current_over_birth_policy(run):
    step = run.steps[-1]
    replayed, ratios, advantages = set(map(identity, run.replayed(step))), [], []
    for ranks in run.mini_batches(step):
        model = reference.load(run.model, ranks[0]["weights"])
        for row in (row for rank in ranks for row in rank["rows"] if identity(row) in replayed):
            live = row["response_mask"].bool()
            born = run.first_seen[identity(row)][0]
            birth_policy = reference.load(run.model, run.mini_batches(born)[0][0]["weights"])
            with torch.no_grad():
                now, then = (reference.response_log_probs(each, row)[live] for each in (model, birth_policy))
            torch.testing.assert_close(row["old_log_probs"][live], then, atol=1e-4, rtol=0)
            ratios.append((now - then).exp())
            advantages.append(row["advantages"][live])
    ratio, advantage = torch.cat(ratios), torch.cat(advantages)
    assert (ratio - 1).abs().max() > 0.01
    clipped = torch.where(advantage > 0, ratio > 1.2, ratio < 0.8).float().mean()
    assert run.metrics[step]["ext/replay/clip_fraction"] == pytest.approx(float(clipped), abs=1e-6)
    assert run.metrics[step]["ext/replay/ess"] == pytest.approx(
        float(ratio.mean() ** 2 / ratio.square().mean()), abs=1e-5
    )


@pytest.mark.parametrize("run", ["one_rank", "two_ranks", "several_outputs"], indirect=True)
def test_the_rollout_server_has_each_steps_weights(run):
    tolerance = 0.1 if run.config.actor_rollout_ref.model.lora_rank else 1e-4  # verl merges adapters in bf16
    assert all(run.metrics[step]["training/rollout_probs_diff_max"] < tolerance for step in run.steps)
