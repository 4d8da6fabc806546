from verl_ext.core.records import Prompt
from verl_ext.plugin.checkpoint.columns import refit

WAITING = {uid: Prompt(uid, {"uid": uid, "raw_prompt": f"{uid}?", "level": 1}, 8) for uid in "ab"}


def rows(dataset, before=None):
    return [prompt.row for prompt in refit(WAITING, before, dataset).values()]


def test_the_same_columns_change_nothing_and_say_nothing(caplog):
    assert rows([{"raw_prompt": "other?", "level": 2}]) == [each.row for each in WAITING.values()]
    assert not caplog.text


def test_a_lost_column_is_taken_from_every_waiting_prompt(caplog):
    assert rows([{"raw_prompt": "other?"}]) == [{"uid": uid, "raw_prompt": f"{uid}?"} for uid in "ab"]
    assert "lost the columns ['level']" in caplog.text and "2 go on" in caplog.text


def test_a_gained_column_comes_from_the_prompts_own_row_and_a_prompt_without_one_is_dropped(caplog):
    dataset = [{"raw_prompt": f"{name}?", "level": 1, "topic": name.upper()} for name in "cb"]
    assert rows(dataset) == [{**WAITING["b"].row, "topic": "B"}]
    assert "gained the columns ['topic']" in caplog.text and "1 are dropped" in caplog.text


def test_a_column_that_a_users_trainer_adds_is_not_taken_for_lost():
    assert rows([{"raw_prompt": "other?"}], before=["raw_prompt"]) == [each.row for each in WAITING.values()]
