"""The parts of verl and TransferQueue that we override, wrap or lean on. A failure names the one that changed.

After an upgrade, read the new code of each method named, mend our side, and paste its new fingerprint here.
"""

import ast
import hashlib
import inspect
import json
import pkgutil
import textwrap
from pathlib import Path

import pytest

FINGERPRINTS = json.loads((Path(__file__).parent / "contracts.json").read_text())


def fingerprint(name):
    """Of the code alone: comments, docstrings and layout don't count."""
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    parent = pkgutil.resolve_name(f"{module}:{owner}")
    function = getattr(getattr(parent, "__ray_actor_class__", parent), attribute)
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    words = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and ast.get_docstring(node):
            del node.body[0]
        if not isinstance(node, ast.Constant) or node.value != "":  # Python versions differ on these in f-strings
            words += [type(node).__name__, *(repr(value) for _, value in ast.iter_fields(node) if is_atom(value))]
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:12]


def is_atom(value):
    return isinstance(value, str | int | float)


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_seam_is_unchanged(name):
    assert fingerprint(name) == FINGERPRINTS[name], f"{name} has changed"


def test_every_override_has_a_contract():
    from verl.trainer.ppo.v1.trainer_base import PPOTrainer

    from verl_ext.plugin.driver.extension import OVERRIDES

    overrides = {
        name
        for part in OVERRIDES
        for name, value in vars(part).items()
        if inspect.isfunction(value) and name in vars(PPOTrainer)
    }
    prefix = f"{PPOTrainer.__module__}:PPOTrainer."
    assert overrides <= {name.removeprefix(prefix) for name in FINGERPRINTS}


def test_a_changed_method_is_noticed(monkeypatch):
    from verl.trainer.ppo.v1.trainer_base import PPOTrainer

    name = f"{PPOTrainer.__module__}:PPOTrainer._update_actor"
    monkeypatch.setattr(PPOTrainer, "_update_actor", PPOTrainer._update_critic)
    with pytest.raises(AssertionError, match="_update_actor has changed"):
        test_seam_is_unchanged(name)
