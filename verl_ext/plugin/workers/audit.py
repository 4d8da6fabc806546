"""``ext.audit``: checks, in the workers of a real run, what the plugin promises about each row."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDict

from verl_ext.core.records import Trace
from verl_ext.plugin.rows import episode_name, to_rows
from verl_ext.plugin.workers.agent_loop import COLUMN

AUDIT = "verl_ext_audit"
COUNTS = ("verl_ext/audited_rows", "verl_ext/audited_prefixed", "verl_ext/audited_replayed")
FIELDS = ["input_ids", "response_mask", "loss_mask", "old_log_probs", "advantages"]


class AuditError(RuntimeError):
    pass


def checksum(row: Mapping[str, Any]) -> int:
    return zlib.crc32(b"".join(row[name].double().cpu().numpy().tobytes() for name in FIELDS))


def audit_rows(
    loss_of: Callable[[torch.Tensor], torch.Tensor], log_probs: torch.Tensor, data: TensorDict, expected: Mapping
) -> dict[str, float]:
    """In a worker: check one micro-batch, and count the prefixed and replayed rows in it."""
    leaf = log_probs.values().detach().requires_grad_()
    (gradient,) = torch.autograd.grad(loss_of(leaf), leaf)
    if not gradient.isfinite().all():
        raise AuditError("The loss has a gradient that is not finite.")
    rows = to_rows(data.select("uid", "session_id", "extra_fields", "prompts", *FIELDS))
    prefixed = replayed = 0
    for row, row_gradient in zip(rows, gradient.split([len(row["input_ids"]) for row in rows]), strict=True):
        name, trace = episode_name(row["uid"], row["session_id"]), row["extra_fields"].get(COLUMN)
        if name in expected:
            replayed += 1
            if checksum(row) not in expected[name]:
                raise AuditError(f"Replayed row {name} differs from its first appearance.")
        if trace and trace["tokens_replayed"] and row["loss_mask"].any():
            prefixed += 1
            end = _prefix_end(Trace(**trace))
            hidden = max(end - len(row["prompts"]), 0)
            # The log-prob at position i is that of token i + 1.
            if row["loss_mask"][:hidden].any() or row["response_mask"][:hidden].any() or row_gradient[: end - 1].any():
                raise AuditError(f"Row {name} has a loss on its prefix.")
    return dict(zip(COUNTS, map(float, (len(rows), prefixed, replayed)), strict=True))


def _prefix_end(trace: Trace) -> int:
    remaining = trace.tokens_replayed
    for start, end in trace.turns:
        if remaining <= end - start:
            return start + remaining
        remaining -= end - start
    raise AuditError("An episode reports more replayed tokens than its turns hold.")
