"""docs/reference.md is the public surface. It must list exactly the keys and metrics that exist."""

import json
import re
from pathlib import Path

from verl_ext.config import defaults_by_key

PAGE = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()


def test_the_keys_and_their_defaults():
    listed = dict(re.findall(r"^\| `(ext\.[\w.]+)` \| `(.*?)` \|", PAGE, re.MULTILINE))
    assert listed == {key: json.dumps(value).strip('"') for key, value in defaults_by_key().items()}


def test_the_metrics(runs):
    listed = set()
    for stem, choices in re.findall(r"^\| `(ext/[\w/]+)(?:\{(.*?)\})?` \|", PAGE, re.MULTILINE):
        listed |= {stem + choice for choice in choices.split(",")}
    steps = [*runs.two_ranks.metrics.values(), *runs.auto_killed.metrics.values()]
    names = {name for values in steps for name in values if name.startswith("ext/")}
    assert {re.sub(r"\d+$", "K", re.sub(r"(very_)?(hard|easy)", "BUCKET", name)) for name in names} == listed
