"""Brings the state of an older checkpoint up to today's format."""

from typing import Any

FORMAT = 3
PROMPT = "$prompt"
"""``{PROMPT: uid}`` stands for a prompt whose row is in TransferQueue's snapshot."""
RESULTS = "$results"
"""``{RESULTS: count}`` stands for the prompt memory's results, which have a file of their own."""


def upgrade(state: dict[str, Any], written_in: int) -> dict[str, Any]:
    for migrate in (_from_format_1, _from_format_2)[written_in - 1 :]:
        state = migrate(state)
    return state


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Its parts had no common form, and named their prompts by bare uids."""
    old, prompts = state["rollouts"], {uid: {PROMPT: uid} for uid in state["prompts"]}
    flights = [{"uid": uid, "prompt": prompts.get(uid), **flight} for uid, flight in old["flights"].items()]
    jobs = [
        {"prompt": prompts[job["prompt_id"]], **{name: job[name] for name in ("bucket", "trajectory", "born")}}
        for job in old["scheduler"]["waiting"]
    ]
    # Some have a `last_used`, which means nothing once its step is over.
    rollouts = [{k: v for k, v in each.items() if k != "last_used"} for each in state["pool"]["rollouts"]]
    parts = {
        "groups": {"delayed": [prompts[uid] for uid in old["delayed"]], "flights": flights, "sent": old["sent"]},
        "prefix": {**old["scheduler"], "waiting": jobs},
        "replay": {**state["pool"], "rollouts": rollouts},
    }
    return {name: state[name] for name in ("tokenizer", "snapshot", "prompts")} | {"parts": parts, "columns": None}


def _from_format_2(state: dict[str, Any]) -> dict[str, Any]:
    """It kept each prefix's parent apart, and could hold a prefix gate's evidence, and pilots.

    A group that ended with its pilot now counts as one whose other episodes crashed.
    """
    parts = dict(state["parts"])
    parents = parts.pop("parents", {})
    flights = [
        {k: v for k, v in each.items() if k != "pilot"}
        | {"prefix": {**each["prefix"], "parent": parents.get(each["uid"], "")}}
        for each in parts["groups"]["flights"]
    ]
    parts["groups"] = {**parts["groups"], "flights": flights}
    if prefix := parts.get("prefix"):
        jobs = [
            {**job, "trajectory": {**job["trajectory"], "key": parents.get(job["prompt"][PROMPT], "")}}
            for job in prefix["waiting"]
        ]
        parts["prefix"] = {"rng": prefix["rng"], "controllers": prefix["controllers"], "waiting": jobs}
    return {**state, "parts": parts}
