"""The loss mask in verl's Megatron engine, on a mini-batch that our own workers built in the real trainer."""

import contextlib
import functools
import os
import subprocess
import sys
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from harness import experts, reference
from harness.engines import gradient_error
from harness.lab import HERE
from harness.records import identity, is_padding
from harness.updates import MODES, every_draw
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

LAYOUTS = {
    "tp2": dict(ranks=2, tp=2),
    "tp2_sp": dict(ranks=2, tp=2, sp=True),
    "pp2": dict(ranks=2, pp=2),
    "cp2": dict(ranks=2, cp=2),
    "dp2": dict(ranks=2),
    "tp2_sp_pp2_cp2": dict(ranks=8, tp=2, sp=True, pp=2, cp=2),
    # A mixture of experts. With `routes`, the rows bring the experts that the rollout server chose (verl's R3).
    "ep2": dict(ranks=2, ep=2),
    "ep2_routes": dict(ranks=2, ep=2, routes=True),
    "tp2_sp_ep2_routes_recomputed": dict(ranks=2, tp=2, sp=True, ep=2, routes=True, recompute=True),
    "fsdp2": dict(ranks=2),
}
DRAWS = 3
MASKED_FIELDS = ("old_log_probs", "advantages", "ref_log_prob", "rollout_is_weights")
FIELDS = ("uid", "session_id", "input_ids", "position_ids", "prompts", "responses", "response_mask", "loss_mask")
FIELDS += MASKED_FIELDS
# In CI megatron-core lies outside the environment, or every Ray worker of every other test would import it.
LIBRARIES = Path(sys.prefix, "megatron")
# The recipes load weights with Megatron-Bridge. It needs Python 3.12, as under scripts/cluster_versions.sh.
LOADER = "Megatron-Bridge" if any(distributions(name="megatron-bridge")) else "mbridge"

pytestmark = pytest.mark.parametrize("layout", LAYOUTS)


def two_layer_model(run, weights, folder):
    """The run's policy, with a second layer to split and a vocabulary that divides."""
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(run.model, num_hidden_layers=2, vocab_size=264, initializer_range=0.02)
    config.layer_types = ["full_attention"] * 2
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, value in weights.items():
            model.get_parameter(name)[: len(value)] = value
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(run.model).save_pretrained(folder)
    return model


def mixed_mini_batch(run):
    """Each rank's rows of a mini-batch with fresh, replayed, prefixed and padding rows, and its weights."""
    for step in run.steps:
        replayed = set(map(identity, run.replayed(step)))
        for ranks in run.mini_batches(step):
            rows = [row for rank in ranks for row in rank["rows"]]
            kinds = {(is_padding(row), identity(row) in replayed, row["uid"] in run.prefixes) for row in rows}
            if len(kinds) == 5:
                return [rank["rows"] for rank in ranks], ranks[0]["weights"]
    raise AssertionError("no mini-batch has every kind of row")


def two_groups(rows):
    """Real rows, regrouped: one pass with three failures of mixed lengths, which thinning cuts to one, and a pair."""
    rows = sorted(rows, key=lambda row: int(row["loss_mask"].sum()))
    passes, failures = ([row for row in rows if sign * row["advantages"].sum() > 0] for sign in (1, -1))
    groups = {"skewed": [passes[0], *failures[:2], failures[-1]], "even": [passes[-1], failures[-2]]}
    return [
        {**row, "uid": uid, "session_id": session, "source": row}
        for uid, members in groups.items()
        for session, row in enumerate(members)
    ]


def with_junk(row):
    junk = torch.tensor([torch.nan, 1e4, -torch.inf])[torch.arange(len(row["responses"])) % 3]
    return {**row, **{name: row[name].where(row["response_mask"].bool(), junk) for name in MASKED_FIELDS}}


def with_shifted_mask(row):
    mask = row["response_mask"] | row["response_mask"].roll(-1)
    advantages = torch.full_like(row["advantages"], row["advantages"][-1])
    return {**row, "response_mask": mask, "loss_mask": mask, "advantages": advantages}


@pytest.fixture(scope="module")
def outcome(runs, tmp_path_factory):
    """(the reference's result for a layout and a case, the engine's results for a layout)"""
    if not (find_spec("megatron") or LIBRARIES.exists()):
        pytest.skip("megatron-core is not installed: see docs/development.md")
    run, folder = runs.two_ranks, tmp_path_factory.mktemp("engines")
    cells, weights = mixed_mini_batch(run)
    model = two_layer_model(run, weights, folder / "model")
    moe = experts.mixture_like(model, folder / "moe")
    AutoTokenizer.from_pretrained(run.model).save_pretrained(folder / "moe")
    real = [row for rows in cells for row in rows if not is_padding(row)]
    token_mean, seq_mean = run.config.actor_rollout_ref.actor, run.config.copy().actor_rollout_ref.actor
    seq_mean.loss_agg_mode = "seq-mean-token-mean"
    static = {"global_batch_size": len(real), "use_dynamic_bsz": False, "micro_batch_size_per_gpu": 5}
    dynamic = {"global_batch_size": len(real), "use_dynamic_bsz": True, "max_token_len_per_gpu": 160}

    def case(actor, settings, change=dict, cells=cells):
        return actor, [[{name: change(row)[name] for name in FIELDS} for row in rows] for rows in cells], settings

    cases = {
        "token_mean": case(token_mean, static),
        "seq_mean": case(seq_mean, dynamic),
        "junk": case(token_mean, static, with_junk),
        "shifted": case(token_mean, static, with_shifted_mask),
    }
    inputs = {"token_mean": (token_mean, real), "seq_mean": (seq_mean, real)}
    whole, padding = two_groups(real), next(row for rows in cells for row in rows if is_padding(row))
    for mode in MODES:
        actor = run.config.copy().actor_rollout_ref.actor
        actor.loss_agg_mode, actor.loss_scale_factor = mode, 8
        inputs[mode] = actor, whole
        for draw, (kept, settings) in enumerate(every_draw(whole, ranks=2, count=DRAWS)):
            kept = [[row or padding for row in rows] for rows in kept]
            cases[mode, draw] = case(actor, {**dynamic, "max_token_len_per_gpu": 48, **settings}, cells=kept)
    job = {"model": str(folder / "model"), "moe": str(folder / "moe")}
    job |= {"loader": LOADER, "cases": cases, "layouts": LAYOUTS}
    torch.save(job, folder / "job.pt")
    paths = [HERE.parent, HERE.parent.parent, HERE.parent.parent / "scripts", LIBRARIES]
    log = subprocess.run(
        [sys.executable, "-m", "harness.engines", folder],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    ).stdout
    (folder / "log").write_text(log)
    print(f"Megatron's weights were loaded by {LOADER}.")

    def live_tokens(row):
        return run.live_tokens(row.get("source", row))

    def results(layout):
        assert (folder / f"{layout}.pt").exists(), f"{folder}/log:\n{log[-3000:]}"
        return torch.load(folder / f"{layout}.pt")

    @functools.cache
    def expected(has_experts, has_routes, case):
        (actor, rows), policy = inputs[case], moe if has_experts else model
        with experts.replaying_routes(moe) if has_routes else contextlib.nullcontext():
            loss, gradients = reference.loss_and_gradients(policy, rows, live_tokens, actor, (len(rows), None))
        return loss, experts.by_expert(gradients)

    return lambda layout, case: expected("ep" in LAYOUTS[layout], "routes" in LAYOUTS[layout], case), results


@pytest.mark.parametrize("case", ["token_mean", "seq_mean"])
def test_loss_and_gradients_match_a_single_process_reference(outcome, layout, case):
    (expected_loss, expected), (loss, gradients) = outcome[0](layout, case), outcome[1](layout)[case]
    print(f"{layout} {case}: loss {abs(loss - expected_loss):.1e}, gradient {gradient_error(gradients, expected):.1e}")
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert gradient_error(gradients, expected) < 1e-5
    if "ep" in LAYOUTS[layout]:  # theirs are small beside the rest, where an error could hide
        for part in (".experts.", ".gate."):
            assert gradient_error(gradients, {name: each for name, each in expected.items() if part in name}) < 1e-4
    if "routes" in LAYOUTS[layout]:
        assert gradient_error(gradients, outcome[0]("ep2", case)[1]) > 1e-2, "the router would have chosen these anyway"


@pytest.mark.parametrize("mode", MODES)
def test_averaged_over_its_draws_a_thinned_update_matches_the_unthinned_reference(outcome, layout, mode):
    (expected_loss, expected), results = outcome[0](layout, mode), outcome[1](layout)
    losses, draws = zip(*(results[mode, draw] for draw in range(DRAWS)), strict=True)
    mean = {name: sum(each[name] for each in draws) / DRAWS for name in expected}
    print(f"{layout} thinned {mode}: gradient {gradient_error(mean, expected):.1e}")
    assert sum(losses) / DRAWS == pytest.approx(expected_loss, abs=1e-5, rel=1e-5)
    assert gradient_error(mean, expected) < 1e-5 < 1e-2 < gradient_error(draws[0], expected)


def test_junk_under_the_mask_changes_nothing(outcome, layout):
    results = outcome[1](layout)
    torch.testing.assert_close(results["junk"], results["token_mean"], atol=0, rtol=0)


def test_a_mask_shifted_by_one_fails(outcome, layout):
    error = gradient_error(outcome[1](layout)["shifted"][1], outcome[0](layout, "token_mean")[1])
    print(f"{layout} shifted: gradient {error:.1e}")
    assert error > 1e-3
