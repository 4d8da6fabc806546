"""A training step. verl's trainer, the benchmarks and ``check`` all make these calls, in this order."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from verl_ext.config import ExtConfig
from verl_ext.core.auto import Auto, Seconds
from verl_ext.core.prefix.scheduler import PrefixScheduler
from verl_ext.core.price import Tokens, count_tokens
from verl_ext.core.prompts.memory import PromptMemory
from verl_ext.core.prompts.queue import PromptQueue
from verl_ext.core.records import (
    Advantage,
    Episode,
    Group,
    Prompt,
    Request,
    Rollout,
    Selection,
    Setup,
    StepReport,
    UpdatePlan,
    Work,
)
from verl_ext.core.replay.pool import RolloutPool
from verl_ext.core.stateful import Stateful
from verl_ext.core.store import RowStore
from verl_ext.core.update.layout import Grid
from verl_ext.core.update.plan import lay_out, measure
from verl_ext.core.update.selection import select


class TrainingStep:
    """Between ``begin`` and ``finish`` a trainer may send prompts, receive groups and update any number of times."""

    def __init__(self, ext: ExtConfig, setup: Setup, store: RowStore) -> None:
        self.setup, self.store, self.auto = setup, store, Auto(ext)
        self.memory = PromptMemory(ext.prompts, ext.seed)
        self.queue = PromptQueue(setup, ext.prefix.enable, self.memory if ext.prompts.enable else None)
        self.scheduler = PrefixScheduler(ext.prefix, setup.batch_size, ext.seed, store)
        self.pool = RolloutPool(ext.replay, ext.seed)
        self.parts: dict[str, Stateful] = {"groups": self.queue}
        self.parts |= {"prompts": self.memory} if ext.prompts.enable else {}
        self.parts |= {"prefix": self.scheduler} if ext.prefix.enable else {}
        self.parts |= {"replay": self.pool} if ext.replay.enable else {}
        self.parts |= {"auto": self.auto} if ext.left_to_auto else {}
        self.begin(0)

    def begin(self, number: int) -> None:
        self.ext = self.auto.settings()
        self._groups: list[Group] = []
        self._planned = Work(set(), set())
        self._plans: list[UpdatePlan] = []
        self._rng = np.random.default_rng([self.ext.seed, 2, number])  # so a resume needs no state to thin alike
        self.memory.begin(number)
        self.scheduler.expire(number)
        self.store.clear(self.pool.expire(number))

    def plan_prompts(self, count: int, fetch: Callable[[], Iterable[Prompt]]) -> list[Request]:
        """Prefix sampling: waiting jobs take the place of dataset prompts. Prompt memory: some prompts rest."""
        return self.queue.send(self.scheduler.take(count), count, fetch)

    def observe(self, episodes: Iterable[Episode], are_dropped: bool = False) -> list[Group]:
        """Every finished group comes here. A controller that missed those that a filter drops would be misled."""
        groups = self.queue.receive(episodes)
        self._groups += groups
        if are_dropped and self.ext.prefix.enable:
            self.scheduler.rescue(groups)
        return groups

    def select(self, groups: Sequence[Group]) -> Selection:
        """Skipping and thinning. The trainer then makes its passes, and computes advantages from whole groups."""
        selection = select(groups, self.ext, self.setup, self._rng)
        self._planned.scored.update(selection.scored)
        return selection

    def plan_update(
        self,
        selection: Selection,
        batch: Sequence[str | None],
        grid: Grid,
        advantages: Mapping[str, Advantage] | None = None,
        fields: Collection[str] = (),
    ) -> UpdatePlan:
        """Replay: rollouts from the pool join the fresh ones, in proportion to those that have an advantage.

        The store is asked for the ``advantages`` that are not given. ``fields`` are those that the fresh rows have.
        """
        known = dict(advantages or {})
        missing = [key for key in selection.keys if key not in known]
        known.update(zip(missing, self.store.advantages(missing), strict=True))
        rollouts = measure(selection, known, self.ext.skip_zero_advantage and not self.setup.flat_rows_have_loss)
        replayed = self.pool.draw(len(self.newcomers(rollouts))) if self.ext.replay.enable else []
        if replayed and not self.store.can_train([key for each in replayed for key in each.keys], fields):
            self.store.clear(self.pool.evict_all())
            replayed = []
        self._plans.append(lay_out(rollouts, replayed, selection, batch, grid, self.setup.workload))
        self._planned.trained.update(key for each in self._plans[-1].fresh for key in each.keys)
        return self._plans[-1]

    def newcomers(self, fresh: Iterable[Rollout]) -> list[Rollout]:
        """Those that will join the pool."""
        return [each for each in fresh if each.advantage and each.weight] if self.ext.replay.enable else []

    def finish(self, seconds: Seconds | None = None, work: Work | None = None) -> StepReport:
        """Skewed groups become jobs, prefixed ones steer the ratios, and rollouts with an advantage are pooled.

        A trainer that passed over or trained on other rows than were planned gives its own ``work``.
        """
        self._groups.sort(key=lambda group: group.request.order)
        self.queue.settle(self._groups, self.store.unfinished)
        self.memory.observe(self._groups)
        fresh = [each for plan in self._plans for each in plan.fresh]
        if self.ext.prefix.enable:
            self.scheduler.observe(self._groups)
        newcomers = self.newcomers(fresh)
        keys = [key for each in newcomers for key in each.keys]
        sizes = dict(zip(keys, self.store.sizes(keys), strict=True))
        for each in newcomers:
            each.nbytes = sum(sizes[key] for key in each.keys)
        evicted = self.pool.admit(newcomers)
        tokens = count_tokens(
            self._groups, work or self._planned, [each for plan in self._plans for each in plan.replayed]
        )
        metrics = self._metrics(tokens)
        notice = self.auto.observe(seconds) if seconds and "auto" in self.parts else None
        return StepReport(set(keys), evicted, metrics, self._groups, self._plans, notice)

    def _metrics(self, tokens: Tokens) -> dict[str, float]:
        rows: Counter[str] = Counter()
        for plan in self._plans:
            rows.update(plan.counts)
        sections: dict[str, dict] = {name: part.metrics() for name, part in self.parts.items()}
        sections |= {"rows": rows, "tokens": tokens._asdict()}
        return {f"ext/{name}/{key}": value for name, section in sections.items() for key, value in section.items()}
