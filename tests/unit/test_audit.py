"""The audit must be able to fail. The trainer's tests show it passing on real runs."""

import pytest
import torch
from verl.utils import tensordict_utils as tu

from verl_ext.plugin.workers.audit import AuditError, audit_rows, checksum


def audit(loss_mask=(0, 0, 1), loss_from=3, advantage=1.0):
    """A prompt of 2 tokens and a response of 3, of which 2 were replayed. The row is also drawn from the pool."""
    mask = torch.tensor([0, 0, 1])
    first = {"input_ids": torch.arange(5), "prompts": torch.arange(2), "response_mask": mask, "loss_mask": mask}
    first |= {"old_log_probs": torch.zeros(3), "advantages": torch.ones(3)}
    row = {**first, "loss_mask": torch.tensor(loss_mask), "advantages": torch.full((3,), advantage)}
    columns = {name: torch.nested.as_nested_tensor([value], layout=torch.jagged) for name, value in row.items()}
    trace = {"verl_ext": {"turns": [[2, 5]], "tokens_replayed": 2}}
    data = tu.get_tensordict({**columns, "uid": ["u"], "session_id": [0], "extra_fields": [trace]})
    log_probs = torch.nested.as_nested_tensor([torch.zeros(5)], layout=torch.jagged)
    expected = {"u_0": [checksum({**first, "loss_mask": row["loss_mask"]})]}
    return audit_rows(lambda values: values[loss_from:4].sum(), log_probs, data, expected)


def test_a_sound_row_is_counted():
    assert list(audit().values()) == [1, 1, 1]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"loss_mask": (0, 1, 1)}, "loss on its prefix"),
        ({"loss_from": 2}, "loss on its prefix"),
        ({"advantage": 2.0}, "differs"),
    ],
)
def test_a_fault_stops_the_run(fault, message):
    with pytest.raises(AuditError, match=message):
        audit(**fault)
