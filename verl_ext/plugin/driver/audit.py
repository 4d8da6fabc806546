"""The driver's side of ``ext.audit``: a checksum of each pooled row, taken in its first step."""

from collections.abc import Iterable, Sequence
from typing import Any

from verl_ext.core.records import Rollout
from verl_ext.plugin import transfer
from verl_ext.plugin.rows import episode_name, split_key
from verl_ext.plugin.workers.audit import AUDIT, FIELDS, AuditError, checksum


class FirstAppearances:
    def __init__(self) -> None:
        self._checksums: dict[str, int] = {}

    def note(self, rollouts: Sequence[Rollout]) -> None:
        keys = [key for rollout in rollouts for key in rollout.keys]
        self._checksums.update(zip(keys, map(checksum, transfer.read(keys, FIELDS)), strict=True))

    def keep_only(self, keys: Iterable[str]) -> None:
        self._checksums = {key: self._checksums[key] for key in keys if key in self._checksums}

    def settings(self, drawn: Sequence[Rollout], step: int, tau_max: int | None) -> dict[str, Any]:
        """For the workers: the checksums that each replayed episode's rows must have."""
        expected = {}
        for rollout in drawn:
            if not 1 <= step - rollout.born <= (tau_max or step):
                raise AuditError(f"{rollout.keys[0]} was born in step {rollout.born}, and drawn in step {step}.")
            if rollout.keys[0] in self._checksums:  # not so if it came from a checkpoint
                uid, session, _ = split_key(rollout.keys[0])
                expected[episode_name(uid, session)] = [self._checksums[key] for key in rollout.keys]
        return {AUDIT: expected}
