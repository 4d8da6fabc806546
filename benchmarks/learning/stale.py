"""The loop, with rollouts from earlier weights, as in verl's asynchronous modes."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from learning.arms import Arm
from learning.loop import Loop
from learning.protocol import Setting
from learning.samples import Learner, Sample
from verl_ext.core.prefix.cuts import Prefix
from verl_ext.core.records import UpdatePlan

WEIGHT_LIMIT = 2.0
"""verl's default for ``rollout_is_threshold``."""


class StaleLoop(Loop):
    """Each group is as many steps stale as a draw from ``lags``, which has the shares of 0, 1, 2 and more steps.

    With ``bypasses`` the ratio is to the sampler's log-probs. Without, it is to those of the weights before the update,
    and each token has a truncated importance weight.
    """

    def __init__(
        self, learner: Learner, arm: Arm, setting: Setting, seed: int, lags: Sequence[float], bypasses: bool
    ) -> None:
        super().__init__(learner, arm, setting, seed)
        self._lags, self._bypasses, self._rng = lags, bypasses, np.random.default_rng([seed, 1])
        self._versions = deque([self._weights()] * len(lags), maxlen=len(lags))
        self.prompts_rolled = 0

    def _weights(self) -> torch.Tensor:
        return parameters_to_vector(self._parameters).detach()

    def _load(self, lag: int) -> None:
        parts = self._versions[lag].split([each.numel() for each in self._parameters])
        for parameter, part in zip(self._parameters, parts, strict=True):
            parameter.data.copy_(part.view_as(parameter))

    def _roll(self, starts: Sequence[tuple[int, Prefix]]) -> list[list[Sample]]:
        self.prompts_rolled += len(starts)
        lags, groups = self._rng.choice(len(self._lags), len(starts), p=self._lags), {}
        for lag in np.unique(lags):
            self._load(lag)
            places = np.flatnonzero(lags == lag)
            groups |= dict(zip(places, super()._roll([starts[place] for place in places]), strict=True))
        self._load(0)
        return [groups[place] for place in range(len(starts))]

    def _update(self, plan: UpdatePlan) -> None:
        samples = [each for key in plan.places if key and (each := self._store.rows[key].payload).advantage]
        if samples and not self._bypasses:
            with torch.no_grad():
                old = self.learner.log_probs(samples).split([len(each.live) for each in samples])
            for sample, log_probs in zip(samples, (each.numpy() for each in old), strict=True):
                sample.importance = np.minimum(np.exp(log_probs - sample.log_probs), WEIGHT_LIMIT)
                sample.log_probs = log_probs
        super()._update(plan)
        self._versions.appendleft(self._weights())
