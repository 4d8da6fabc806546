"""Adds what happened to each rollout to verl's rollout dumps, and records beside them what each step replayed."""

import csv
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from transfer_queue import KVBatchMeta

from verl_ext.core.prefix.scheduler import Job
from verl_ext.core.prefix.sources import read_trajectories
from verl_ext.core.records import Advantage, Episode, Group, Prompt, Request, Row, StepReport
from verl_ext.core.step import TrainingStep
from verl_ext.core.store import MemoryStore, RowStore, StoredRow
from verl_ext.plugin import transfer
from verl_ext.plugin.patching import Proxy

REPLAYS = "__replayed__"
"""A folder of CSV files. pyarrow and datasets pass over such a name, and other readers take only JSON for rollouts."""
_PADDING: dict[str, Any] = {"prefix_tokens": 0, "prefix_chars": 0, "bucket": "", "parent": "", "weight": 0.0}
"""Not nulls: pyarrow and datasets take a field's type from the first file, where no group has a prefix."""


class Parents:
    """The key of the row that each prefix is cut from, from the step that makes its job until its group is back."""

    def __init__(self) -> None:
        self.keys: dict[str, str] = {}
        """By the uid of the parent's group while the job waits, and then by the request's."""

    def metrics(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return dict(self.keys)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.keys = dict(state)


class RecordedStep(TrainingStep):
    """The step of a run that writes dumps. It decides nothing differently, and only takes notes."""

    def __init__(self, ext: Any, setup: Any, store: RowStore, *args: Any, **kwargs: Any) -> None:
        def token_ids(keys: Sequence[str]) -> Iterator[list[int]]:
            for key, ids in zip(keys, store.token_ids(keys), strict=True):
                self._read.rows[key] = StoredRow(ids, Advantage(0, 0))
                yield ids

        watched: Any = Proxy(store, token_ids=token_ids)
        super().__init__(ext, setup, watched, *args, **kwargs)
        self.parts["parents"] = self._parents = Parents()

    def begin(self, number: int) -> None:
        super().begin(number)
        self._dumped_step = number
        self._read = MemoryStore()
        """The trajectories that the scheduler has read in this step."""

    def plan_prompts(self, count: int, fetch: Callable[[], Iterable[Prompt]]) -> list[Request]:
        requests, keys = super().plan_prompts(count, fetch), self._parents.keys
        for request in requests:
            # A job gets a new uid, while its dataset row still holds the first one.
            if request.bucket and request.prompt and (parent := keys.pop(request.prompt.row["uid"], None)):
                keys[request.uid] = parent
        return requests

    def finish(self, *args: Any) -> StepReport:
        report = super().finish(*args)
        groups, jobs = {group.request.uid: group for group in self._groups}, self.scheduler.waiting
        keys = self._parents.keys
        for job in jobs:
            if job.prompt.uid in groups:
                keys[job.prompt.uid] = self._source(job, groups[job.prompt.uid])
        alive = {*groups, *self.queue.flights, *(job.prompt.uid for job in jobs)}
        self._parents.keys = {uid: key for uid, key in keys.items() if uid in alive}
        return report

    def _source(self, job: Job, group: Group) -> str:
        found = read_trajectories([each for each in group.episodes if each.key in self._read.rows], self._read)
        return next((key for key, trajectory in found.items() if trajectory == job.trajectory), "")

    def annotating(self, batch: KVBatchMeta, tokenizer: Any, stock: Callable) -> Callable:
        """verl's ``_dump_generations``, for the step that has just finished."""

        def dump(*, outputs: list[str], reward_extra_infos_dict: dict, dump_path: str, **others: Any) -> None:
            texts = dict(zip(reward_extra_infos_dict["uid"], outputs, strict=True))
            fields = self._fields(dict(zip(batch.keys, batch.tags, strict=True)), texts, tokenizer)
            columns = {**reward_extra_infos_dict, "ext": [fields[key] for key in texts]}
            stock(outputs=outputs, reward_extra_infos_dict=columns, dump_path=dump_path, **others)
            self._write_replays(Path(dump_path, REPLAYS, f"{self._dumped_step}.csv"))

        return dump

    def _fields(self, tags: Mapping[str, Mapping], texts: Mapping[str, str], tokenizer: Any) -> dict[str, dict]:
        lengths = {key: int(tag["response_len"]) for key, tag in tags.items()}
        fields = {key: {**_PADDING, "passed": None, "tokens": length} for key, length in lengths.items()}
        weights = {key: weight for plan in self._plans for key, weight in plan.weights.items()}
        if self._plans:  # without a plan, nothing reads the advantages
            known = {key: each.advantage for plan in self._plans for each in plan.fresh for key in each.keys}
            fields = {key: {**each, "advantage": known.get(key, 0.0)} for key, each in fields.items()}
        unread = {}
        for request, episode in ((group.request, each) for group in self._groups for each in group.episodes):
            for row in (row for row in episode.rows if row.key in tags):
                replayed, end = _prefix_in(row, lengths[row.key], episode)
                fields[row.key] |= {
                    "prefix_tokens": replayed,
                    "bucket": request.bucket.value if request.bucket else "",
                    "parent": self._parents.keys.get(request.uid, "") if request.bucket else "",
                    "weight": float(weights.get(row.key, 1) if row.key in self.work.trained else 0),
                    "passed": episode.passed,
                }
                if end and end == replayed == len(request.prefix.opening):
                    fields[row.key]["prefix_chars"] = _characters(request.prefix.opening, texts[row.key], tokenizer)
                elif end:  # an agent's prefix has observations between its turns, which only the row holds
                    unread[row.key] = end
        for (key, end), stored in zip(unread.items(), transfer.read(list(unread), ["responses"]), strict=True):
            fields[key]["prefix_chars"] = _characters(stored["responses"][:end].tolist(), texts[key], tokenizer)
        return fields

    def _write_replays(self, path: Path) -> None:
        if not self.ext.replay.enable:
            path.unlink(missing_ok=True)  # an earlier run's would be taken for this one's
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft := path.with_suffix(".tmp"), "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["uid", "weight", "age"])
            for each in (each for plan in self._plans for each in plan.replayed):
                writer.writerows([key, each.weight, self._dumped_step - each.born] for key in each.keys)
        draft.replace(path)


def _prefix_in(row: Row, response_length: int, episode: Episode) -> tuple[int, int]:
    """How many tokens of the row's response were replayed, and the place in it after the last of them."""
    first, replayed, end = row.length - response_length, 0, 0
    left, turns = (episode.trace.tokens_replayed, episode.trace.turns) if episode.trace else (0, [])
    for start, stop in turns:
        taken = min(stop - start, left)
        left -= taken
        if (inside := min(start + taken, row.length) - max(start, first)) > 0:
            replayed, end = replayed + inside, min(start + taken, row.length) - first
    return replayed, end


def _characters(token_ids: list[int], text: str, tokenizer: Any) -> int:
    """How much of ``text`` these tokens spell. A character that the cut splits counts as new text."""
    opening = tokenizer.decode(token_ids, skip_special_tokens=True)
    return len(opening) if text.startswith(opening) else len(os.path.commonprefix([opening, text]))  # noqa: RUF071
