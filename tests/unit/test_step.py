"""The core's step, with its rows in memory."""

import copy

import pytest
from harness import stream
from harness.player import Player


@pytest.mark.parametrize(
    "case", ["both replay.warmup_steps=0", "thin prefix.enable=true replay.enable=true replay.warmup_steps=0"]
)
def test_a_step_restored_from_its_parts_decides_as_an_unbroken_one(case):
    unbroken, restored = Player(case), Player(case)
    for number in range(1, 13):
        states = copy.deepcopy({name: part.state_dict() for name, part in restored.step.parts.items()})
        restored.step = restored.new_step()
        for name, state in states.items():
            restored.step.parts[name].load_state_dict(state)
        assert restored.play(number) == unbroken.play(number)


def test_a_pool_that_the_loss_can_no_longer_use_is_emptied(monkeypatch):
    player = Player("replay replay.warmup_steps=0")
    pooled = player.play(1)["kept"]
    monkeypatch.setattr(player.store, "can_train", lambda keys, fields: False)
    after = player.play(2)
    assert after["draws"] == [] and after["metrics"]["ext/replay/evicted/incompatible"] == len(pooled) > stream.GROUP
    assert not set(pooled) & set(after["kept"])
