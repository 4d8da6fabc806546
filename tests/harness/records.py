"""What the probe recorded in one run, arranged for assertions."""

import pickle
from array import array
from collections import defaultdict
from functools import cached_property

import torch

from harness.settings import compose_config
from verl_ext.cpu.launch import cpu_arguments
from verl_ext.io.logs import read_metrics
from verl_ext.plugin.compose import compose

QUESTION_TOKENS = 14  # every problem, with the chat template


def identity(row):
    """Which row this is. The outputs of one episode differ in length."""
    return row["uid"], row["session_id"], len(row["input_ids"])


def question(row):
    return row["raw_prompt"][0]["content"]


def is_padding(row):
    return row["uid"].startswith("pad")


def passed(row):
    return float(row["rm_scores"].sum()) > 0


def has_advantage(row):
    return bool((row["advantages"] * row["response_mask"]).any())


def episodes_by_prompt(rows):
    """uid -> the last output of each of its episodes."""
    groups = defaultdict(dict)
    for row in sorted(rows, key=identity):
        groups[row["uid"]][row["session_id"]] = row
    return {uid: list(episodes.values()) for uid, episodes in groups.items()}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        """megatron-core, which this process may lack, puts its own loader into every pickled tensor."""
        return (
            torch.storage._load_from_bytes
            if module == "megatron.core.safe_globals"
            else super().find_class(module, name)
        )


class Run:
    def __init__(self, folder, arguments, status, model, earlier):
        self.folder, self.arguments, self.status, self.model, self.earlier = folder, arguments, status, model, earlier
        self.checkpoints = folder / "checkpoints"
        self.log = (folder / "log").read_text(errors="replace")
        self.metrics = read_metrics(folder / "metrics.jsonl") if (folder / "metrics.jsonl").exists() else {}
        self.steps = [step for step, values in self.metrics.items() if "training/global_step" in values]

    @cached_property
    def config(self):
        if "--config-name" in self.arguments:
            return compose(cpu_arguments(self.arguments))[0]
        return compose_config(*self.arguments)

    @cached_property
    def _events(self):
        events = []
        for path in self.folder.glob("events-*.pkl"):
            with open(path, "rb") as file:
                while file.peek(1):
                    events.append(_Unpickler(file).load())
        events.sort(key=lambda event: event["time"])
        # A rank fetches only the fields that it uses. Its rows get the others from what was stored at the time.
        stored = {}
        for event in events:
            if event["kind"] == "sent":
                stored = {identity(row): row for row in event["rows"]}
            elif event["kind"] == "update":
                event["fields"] = list(event["rows"][0])
                event["rows"] = [{**stored[identity(row)], **row} for row in event["rows"]]
        return events

    def events(self, kind, step=None):
        return [event for event in self._events if event["kind"] == kind and step in (None, event["step"])]

    def rows(self, kind, step=None):
        return [row for event in self.events(kind, step) for row in event["rows"]]

    def history(self, kind):
        """Events of this run, after those of the runs that it resumes, up to their checkpoint."""
        first = self.events("stored")[0]["step"]
        before = [event for event in self.earlier.history(kind) if event["step"] < first] if self.earlier else []
        return before + self.events(kind)

    def mini_batches(self, step):
        """For each optimizer step, each rank's record."""
        by_rank = defaultdict(list)
        for event in self.events("update", step):
            by_rank[event["rank"]].append(event)
        return list(zip(*(by_rank[rank] for rank in sorted(by_rank)), strict=True))

    def trained(self, step):
        return [row for row in self.rows("update", step) if not is_padding(row)]

    def replayed(self, step):
        fresh = set(map(identity, self.rows("fresh", step)))
        return [row for row in self.trained(step) if identity(row) not in fresh]

    @cached_property
    def first_seen(self):
        """identity -> (step, row), as verl made it, before any update."""
        return {identity(row): (event["step"], row) for event in self.history("fresh") for row in event["rows"]}

    @cached_property
    def prefixes(self):
        """uid -> the tokens that were sent out with the prompt, for the prompts that had any."""
        jobs = {row["uid"]: row.get("verl_ext") for event in self.history("dispatch") for row in event["rows"]}
        tokens = {
            uid: array("i", b"".join([*job["turns"], job["opening"]])).tolist() for uid, job in jobs.items() if job
        }
        return {uid: prefix for uid, prefix in tokens.items() if prefix}

    def live_tokens(self, row):
        """Which response tokens should have a loss, going by the job alone, or by the scripted server's log."""
        positions = torch.arange(len(row["prompts"]), len(row["input_ids"]))
        if self.events("generate"):
            live = torch.zeros_like(positions, dtype=torch.bool)
            for start, end in self.generated_spans(row):
                live |= (start <= positions) & (positions < end)
            return live
        replayed = len(self.prefixes.get(row["uid"], ())) if row["extra_fields"].get("fault") != "no budget" else 0
        return positions >= QUESTION_TOKENS + replayed

    def weight(self, row):
        """How many rollouts a trained row stands for: its side of its group, over those of them first trained on."""
        if "ext" not in self.config or not (self.config.ext.majority_ratio or self.config.ext.skip_zero_advantage):
            return 1
        step, _ = self.first_seen[identity(row)]
        run = self if self.events("fresh", step) else self.earlier
        side, kept = (
            sum(each["uid"] == row["uid"] and passed(each) == passed(row) for each in rows)
            for rows in (run.rows("fresh", step), run.trained(step))
        )
        return side / kept

    def generated_spans(self, row):
        """Where the row holds a reply that the server gave in the row's own step, or in any if it ran on."""
        ids = row["input_ids"].tolist()
        spans, is_sync = {}, self.config.trainer.v1.trainer_mode == "sync"
        for call in self.events("generate", row["global_steps"] if is_sync else None):
            start, end = len(call["prompt"]), len(call["prompt"]) + len(call["reply"])
            if ids[start + 1 : end] == call["reply"][1:]:  # one loop rewrites a first token
                spans[start] = end
        return sorted(spans.items())

    def prefixes_in_flight(self, step):
        """The prefixed prompts that were sent out before ``step``'s checkpoint, and unfinished after it."""
        tags = self.events("stored", step + 1)[0]["tags"]
        return {uid for uid in self.prefixes if tags.get(uid, {}).get("status") in ("pending", "running")}

    def step_with_prefix_in_flight(self):
        return next(step for step in reversed(self.steps) if self.prefixes_in_flight(step))
