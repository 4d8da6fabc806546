"""What a job tells the math reward: whether a response was cut off, and whether its prompt opened <think>."""

import json

import pytest
from harness.lab import TRAINING
from harness.records import passed, question
from harness.settings import MODEL, ROLLOUT
from transformers import AutoTokenizer

from verl_ext.tasks import running_sums

REWARD = "reward.custom_reward_function"
VALIDATING = ["trainer.val_before_train=true", "trainer.validation_data_dir=validation"]


def validated(run):
    return [json.loads(line) for line in (run.folder / "validation" / "0.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def told(lab):
    """The model writes 8 digits and a stop token. The context has just room for that after a problem of 8 digits.

    A problem of 9 digits leaves too little, and after one of a single digit the template opens <think>.
    """
    data, template = lab.folder / "three_lengths.parquet", lab.folder / "thinking.jinja"
    running_sums.write_parquet(data, [(each, each + "1", each[0])[n % 3] for n, each in enumerate(TRAINING[:24])])
    opening = "{% if add_generation_prompt and messages[-1].content | length == 1 %}<think>{% endif %}"
    template.write_text(AutoTokenizer.from_pretrained(lab.model).chat_template + opening)
    overrides = [
        "+ext=prefix",
        "trainer.total_training_steps=3",
        f"data.train_files={data}",
        f"data.val_files={data}",
        f"{ROLLOUT}.max_model_len=23",
        f"{MODEL}.custom_chat_template=${{oc.env:TEMPLATE}}",
        f"{REWARD}.path=pkg://harness.wrapped_reward",
        *VALIDATING,
    ]
    return lab.train("told", overrides, variables={"TEMPLATE": template.read_text()})


def test_only_a_finished_response_is_paid_in_training_with_a_prefix_or_without(told):
    stop, seen = AutoTokenizer.from_pretrained(told.model).eos_token_id, set()
    for row in told.rows("fresh"):
        is_finished, is_thinking = int(row["responses"][-1]) == stop, len(question(row)) == 1
        assert row["extra_fields"]["reward_extra_info"]["paid"] == (is_finished and not is_thinking)
        assert list(row["extra_info"]) == ["index"]
        if not is_thinking and len(row["input_ids"]) == 23:
            seen.add((is_finished, row["uid"] in told.prefixes))
    assert len(seen) == 4


def test_validation_is_told_too(told):
    paid = {digits: [each["paid"] for each in validated(told) if len(each["gts"]) == digits] for digits in (1, 8, 9)}
    assert paid == {1: [0] * 8, 8: [1] * 8, 9: [0] * 8}


@pytest.mark.slow
def test_a_stock_job_does_not_pay_for_the_right_digits_without_their_stop_token(lab):
    grading = [f"{REWARD}.path=pkg://verl_ext.tasks.math_reward", f"{REWARD}.name=compute_score"]
    limits = ["data.max_response_length=8", "trainer.total_training_steps=1", f"{ROLLOUT}.val_kwargs.n=2"]
    run = lab.train("stock_cut_off", [*grading, *limits, *VALIDATING, "reward.reward_manager.name=dapo"])
    tokenizer, rows = AutoTokenizer.from_pretrained(run.model), run.rows("fresh")
    assert any(tokenizer.decode(row["responses"]) == row["reward_model"]["ground_truth"] for row in rows)
    assert not any(map(passed, rows))
    assert {each["acc"] for each in validated(run) if each["output"] == each["gts"]} == {0}
