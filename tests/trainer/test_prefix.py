"""What reaches the optimizer, as far as prefix sampling is concerned."""

from collections import Counter

import pytest
from harness.lab import TRAINING
from harness.records import QUESTION_TOKENS, episodes_by_prompt, passed, question
from harness.scenarios import TRAINING_RUNS
from transformers import AutoTokenizer

pytestmark = pytest.mark.parametrize("run", TRAINING_RUNS, indirect=True)


def answer(row):
    return row["input_ids"][QUESTION_TOKENS:].tolist()


def prefixed_groups(run):
    """(step, prefix, episodes) of each trained group that had room for its prefix."""
    groups = [
        (step, run.prefixes[uid], episodes)
        for step in run.steps
        for uid, episodes in episodes_by_prompt(run.rows("fresh", step)).items()
        if uid in run.prefixes and episodes[0]["extra_fields"].get("fault") != "no budget"
    ]
    assert groups
    return groups


def test_siblings_share_a_prefix_from_the_right_side_of_an_earlier_group(run):
    seen = [
        (event["step"], episodes)
        for event in run.history("fresh") + run.history("dropped")
        for uid, episodes in episodes_by_prompt(event["rows"]).items()
        if uid not in run.prefixes and len(episodes) == run.config.actor_rollout_ref.rollout.n
    ]
    for step, prefix, siblings in prefixed_groups(run):
        assert all(answer(row)[: len(prefix)] == prefix for row in siblings)
        sources = []
        for earlier_step, episodes in seen:
            rate = sum(map(passed, episodes)) / len(episodes)
            if earlier_step < step and question(episodes[0]) == question(siblings[0]) and not 0.3 <= rate <= 0.7:
                sources += [answer(row) for row in episodes if 0 < rate < 1 and passed(row) == (rate < 0.3)]
        assert any(source[: len(prefix)] == prefix and len(prefix) < len(source) for source in sources)


def test_both_masks_are_zero_over_the_prefix_and_nowhere_else(run):
    rows = [row for step in run.steps for row in run.trained(step)]
    assert any(row["uid"] in run.prefixes for row in rows)
    for row in rows:
        live = run.live_tokens(row)
        assert row["response_mask"].tolist() == row["loss_mask"].tolist() == live.long().tolist()
        for name in ("responses", "rollout_log_probs", "old_log_probs", "advantages"):
            assert len(row[name]) == len(live)
        assert not row["rollout_log_probs"][~live].any()


def test_the_reward_saw_the_prefix(run):
    tokenizer = AutoTokenizer.from_pretrained(run.model)
    graded = {(event["text"], event["truth"]) for event in run.history("reward")}
    for _, _, siblings in prefixed_groups(run):
        for row in siblings:
            text, truth = tokenizer.decode(answer(row), skip_special_tokens=True), row["reward_model"]["ground_truth"]
            assert (text, truth) in graded
            assert row["extra_fields"].get("fault") or passed(row) == (text == truth)


def test_the_length_limit_counts_the_prefix(run):
    lengths = [len(answer(row)) for _, _, siblings in prefixed_groups(run) for row in siblings]
    assert max(lengths) <= run.config.data.max_response_length
    for _, _, siblings in prefixed_groups(run):  # the server stopped in time; the loop did not have to cut
        for row in siblings:
            assert row["extra_fields"]["verl_ext"]["turns"][-1][1] == len(row["input_ids"])


def test_jobs_take_the_place_of_dataset_prompts(run):
    batch_size = run.config.data.train_batch_size
    refills = run.config.algorithm.filter_groups.enable or run.config.trainer.v1.trainer_mode != "sync"
    for step in run.steps:
        sent = run.rows("dispatch", step)
        assert sum(row["uid"] in run.prefixes for row in sent) <= run.config.ext.prefix.max_share * batch_size
        if not refills:
            assert len(sent) == batch_size
        if not run.events("episode"):  # no crashes
            rows_per_prompt = Counter(row["uid"] for row in run.rows("fresh", step) if row["key"].endswith("_0"))
            assert list(rows_per_prompt.values()) == [run.config.actor_rollout_ref.rollout.n] * batch_size


def test_dataset_prompts_are_delayed_but_never_skipped_or_repeated(run):
    if run.config.ext.prompts.enable:
        pytest.skip("some prompts rest")
    sent = {row["uid"]: question(row) for event in run.history("dispatch") for row in event["rows"]}
    dataset = TRAINING[: run.config.data.train_max_samples] if run.config.data.train_max_samples > 0 else TRAINING
    plain = [text for uid, text in sent.items() if uid not in run.prefixes]
    assert plain == (dataset * 10)[: len(plain)]


def test_the_controllers_see_every_whole_prefixed_group_even_if_it_is_dropped(run):
    for step in run.steps:
        rows = run.rows("fresh", step) + run.rows("dropped", step)
        groups = [
            episodes
            for uid, episodes in episodes_by_prompt(rows).items()
            if uid in run.prefixes
            and len(episodes) == run.config.actor_rollout_ref.rollout.n
            and episodes[0]["extra_fields"].get("fault") not in ("no budget", "reward is NaN")
        ]
        metrics = run.metrics[step]
        buckets = [f"ext/prefix/{name}" for name in ("very_hard", "hard", "easy", "very_easy")]
        assert sum(metrics[f"{bucket}/groups"] for bucket in buckets) == len(groups)
        passes = sum(metrics[f"{bucket}/groups"] * metrics.get(f"{bucket}/pass_rate", 0) for bucket in buckets)
        assert passes == pytest.approx(sum(sum(map(passed, group)) / len(group) for group in groups))
