"""Our loss in verl's engines on a GPU, against plain PyTorch in fp32 on the CPU. Each check has a control."""

import copy
import os
import subprocess
import sys
from importlib.metadata import distributions

import pytest
import torch
from harness import reference
from harness.cuda import rows as made_up
from harness.cuda.engines import ENGINES, Result
from harness.cuda.lab import VARIABLES
from harness.engines import gradient_error
from harness.settings import ACTOR, compose_config
from harness.updates import MODES, every_draw
from trainer.test_megatron import DRAWS, FIELDS, with_junk, with_shifted_mask

from verl_ext.plugin.workers.loss import REPLAYED_UIDS
from verl_ext.plugin.workers.row_weights import THINNING

TOLERANCES = {"float32": 1e-5, "bfloat16": 3e-2}
CONTROL = 0.1
"""The least relative error that a planted fault must cause."""
DYNAMIC = {"use_dynamic_bsz": True, "max_token_len_per_gpu": 128}
STATIC = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 3}


def actor_config(mode):
    kl = [f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.kl_loss_coef=0.1"]
    config = compose_config(*kl, f"{ACTOR}.loss_agg_mode={mode}", f"{ACTOR}.loss_scale_factor=8")
    return config.actor_rollout_ref.actor


def with_new_old_log_probs(row):
    return {**row, "old_log_probs": row["log_probs"]}


def with_live_padding(row):
    live = {"response_mask": torch.ones(1).long(), "loss_mask": torch.ones(1).long(), "advantages": torch.ones(1)}
    return {**row, **live} if row["uid"] == "pad" else row


def without_weights(settings):
    thinning = copy.copy(settings[THINNING])
    thinning.weights = {}
    return {**settings, THINNING: thinning}


class Job:
    """The mini-batches that every engine is given, and the reference's results for them."""

    def __init__(self, folder):
        self.model, self.cases, self.expected = made_up.random_model(folder / "model"), {}, {}
        self.actors = {mode: actor_config(mode) for mode in MODES}
        self._add_mixed()
        self._add_thinned()
        torch.save({"model": str(folder / "model"), "cases": self.cases}, folder / "job.pt")

    def _add(self, name, mode, rows, settings):
        self.cases[name] = self.actors[mode], [{field: row[field] for field in FIELDS} for row in rows], settings

    def _expect(self, name, mode, rows, size):
        self.expected[name] = reference.loss_and_gradients(
            self.model, rows, made_up.live_tokens, self.actors[mode], size
        )

    def _add_mixed(self):
        real, padding = made_up.mixed_rows(self.model), [made_up.padding_row(self.model, each) for each in range(4)]
        self.rows = [*real[:3], *padding, *real[3:]]  # one static micro-batch is all padding, and one is mixed
        told = {"global_batch_size": len(real), REPLAYED_UIDS: frozenset({"replayed", "both"})}
        for name, mode, batching in (("static", "token-mean", STATIC), ("dynamic", "seq-mean-token-mean", DYNAMIC)):
            self._expect(name, mode, real, (len(real), None))
            self._add(name, mode, self.rows, {**told, **batching})
        self._add("no_padding", "seq-mean-token-mean", real, {**told, **DYNAMIC})
        self._add("live_padding", "seq-mean-token-mean", map(with_live_padding, self.rows), {**told, **DYNAMIC})
        for name, change in (("junk", with_junk), ("shifted", with_shifted_mask), ("renewed", with_new_old_log_probs)):
            self._add(name, "token-mean", map(change, self.rows), {**told, **STATIC})

    def _add_thinned(self):
        whole = made_up.skewed_rows(self.model)
        tokens = sum(int(made_up.live_tokens(row).sum()) for row in whole)
        for mode in MODES:
            self._expect(mode, mode, whole, (len(whole), None))
        for draw, ((kept,), settings) in enumerate(every_draw(whole, ranks=1, count=DRAWS)):
            weighted = [{**row, "weight": 3 if row["uid"] == "skewed" and row["session_id"] else 1} for row in kept]
            self._expect(("token-mean", draw), "token-mean", weighted, (len(whole), tokens))
            self._add(("unweighted", draw), "token-mean", kept, {**DYNAMIC, **without_weights(settings)})
            for mode in MODES:
                self._add((mode, draw), mode, kept, {**DYNAMIC, **settings})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cuda_engines")


@pytest.fixture(scope="module")
def job(folder):
    return Job(folder)


def can_run(name):
    return ENGINES[name].strategy != "megatron" or any(distributions(name="megatron-bridge"))


@pytest.fixture(scope="module")
def processes(request, folder, job):
    """The engines of the selected tests, which run side by side."""
    selected = {item.callspec.params["engine"] for item in request.session.items if item.module is request.module}
    started = {}
    for name in filter(can_run, selected):
        with open(folder / f"{name}.log", "wb") as log:
            command = [sys.executable, "-m", "harness.cuda.engines", folder, name]
            started[name] = subprocess.Popen(command, env={**os.environ, **VARIABLES}, stdout=log, stderr=log)
    yield started
    for process in started.values():
        process.kill()
        process.wait()


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    if not can_run(request.param):
        pytest.skip("Megatron-Bridge is not installed: see docs/cluster.md")
    return request.param


@pytest.fixture(scope="module")
def results(engine, processes, folder):
    assert processes[engine].wait(timeout=600) == 0, (folder / f"{engine}.log").read_text()[-4000:]
    return {case: Result(*result) for case, result in torch.load(folder / f"{engine}.pt").items()}


@pytest.fixture
def tolerance(engine):
    return TOLERANCES[ENGINES[engine].dtype]


@pytest.fixture
def error(engine):
    def measure(what, found, expected):
        value = gradient_error(found, expected)
        print(f"\n{engine} {what}: {value:.1e}")
        return value

    return measure


def positions_with_a_gradient(result, row):
    """Counted in the response. The log-prob at position i is that of token i + 1."""
    return (result.by_token[row["uid"], row["session_id"]].nonzero()[:, 0] + 1 - len(row["prompts"])).tolist()


def mean_gradients(results, name):
    draws = [results[name, draw].gradients for draw in range(DRAWS)]
    return {parameter: sum(each[parameter] for each in draws) / DRAWS for parameter in draws[0]}


@pytest.mark.parametrize("case", ["static", "dynamic"])
def test_a_mini_batch_with_every_kind_of_row_matches_the_reference(job, results, tolerance, error, case):
    loss, gradients = job.expected[case]
    assert error(case, results[case].gradients, gradients) < tolerance
    assert results[case].loss == pytest.approx(loss, rel=tolerance)


@pytest.mark.parametrize("case", ["static", "dynamic", "junk"])
def test_live_tokens_have_a_gradient_and_prompts_prefixes_and_padding_have_exactly_none(job, results, case):
    for row in job.rows:
        assert positions_with_a_gradient(results[case], row) == list(range(row["prefix"], len(row["responses"])))


def test_junk_under_the_mask_changes_no_bit(results):
    torch.testing.assert_close(results["junk"][:2], results["static"][:2], atol=0, rtol=0)


def test_a_mask_shifted_by_one_would_fail(job, results, error):
    assert error("shifted", results["shifted"].gradients, job.expected["static"][1]) > CONTROL
    for row in job.rows:
        if row["uid"] in ("prefixed", "both"):
            assert row["prefix"] - 1 in positions_with_a_gradient(results["shifted"], row)


def test_padding_changes_nothing_and_would_if_it_were_live(results, tolerance, error):
    without = results["no_padding"]
    assert error("padding", results["dynamic"].gradients, without.gradients) < tolerance
    assert results["dynamic"].loss == pytest.approx(without.loss, rel=tolerance)
    assert error("live padding", results["live_padding"].gradients, without.gradients) > CONTROL


def test_replayed_rows_with_new_old_log_probs_would_fail(job, results, error):
    assert error("renewed", results["renewed"].gradients, job.expected["static"][1]) > CONTROL


def test_each_draw_of_thinning_matches_the_weighted_reference_and_would_not_without_weights(
    job, results, tolerance, error
):
    for draw in range(DRAWS):
        loss, gradients = job.expected["token-mean", draw]
        assert error("weighted", results["token-mean", draw].gradients, gradients) < tolerance
        assert results["token-mean", draw].loss == pytest.approx(loss, rel=tolerance, abs=tolerance / 10)
        assert error("unweighted", results["unweighted", draw].gradients, gradients) > CONTROL


@pytest.mark.parametrize("mode", MODES)
def test_the_mean_over_thinnings_draws_is_the_unthinned_gradient_and_one_draw_is_not(
    job, results, tolerance, error, mode
):
    _, gradients = job.expected[mode]
    assert error("mean of draws", mean_gradients(results, mode), gradients) < tolerance
    assert error("one draw", results[mode, 0].gradients, gradients) > CONTROL


def test_the_mean_over_draws_without_weights_would_fail(job, results, error):
    assert error("unweighted mean", mean_gradients(results, "unweighted"), job.expected["token-mean"][1]) > CONTROL
