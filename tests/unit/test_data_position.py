"""A checkpoint's place in the data, as torchdata's own loader saves it."""

import pytest
import torch
from omegaconf import OmegaConf
from torchdata.stateful_dataloader import StatefulDataLoader
from verl.trainer.ppo.utils import create_rl_sampler

from verl_ext.errors import ExtError
from verl_ext.plugin.checkpoint.data_position import require_steps_left, rows_read


@pytest.mark.parametrize(("shuffle", "workers"), [(True, 0), (False, 0), (True, 1)])
def test_the_rows_read_are_the_fewest_that_the_loader_can_resume_with(tmp_path, shuffle, workers):
    def loader(rows, state=None):
        sampler = create_rl_sampler(OmegaConf.create({"shuffle": shuffle, "seed": 0}), range(rows))
        made = StatefulDataLoader(range(rows), batch_size=4, sampler=sampler, num_workers=workers, drop_last=True)
        made.load_state_dict(state or {})
        return made

    batches = iter(first := loader(40))
    for _ in range(3):
        next(batches)
    torch.save(first.state_dict(), tmp_path / "data.pt")
    assert rows_read(tmp_path) == 12
    iter(loader(12, first.state_dict()))
    with pytest.raises(StopIteration):
        iter(loader(11, first.state_dict()))


def test_a_cut_file_is_named_and_a_missing_one_is_the_start(tmp_path):
    assert rows_read(tmp_path) == 0
    (tmp_path / "data.pt").write_bytes(b"PK")
    with pytest.raises(ExtError, match=r"data\.pt can't be read"):
        rows_read(tmp_path)


def test_only_a_run_that_would_end_short_without_a_step_is_refused(tmp_path):
    def require(rows, steps=None):
        values = {"data": {"train_batch_size": 4}, "trainer": {"total_epochs": 2, "total_training_steps": steps}}
        require_steps_left(OmegaConf.create(values), tmp_path / "global_step_10", rows)

    require(20)
    require(16, steps=10)
    for steps in (None, 11):
        with pytest.raises(ExtError, match=r"ends at step 8, .* Raise trainer\.total_epochs above 2\."):
            require(16, steps)
    with pytest.raises(ExtError, match="more rows"):
        require(3)
