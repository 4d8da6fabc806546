"""Compares the installed verl and TransferQueue with the code that the plugin was written against.

A seam is a function of theirs that we override, wrap or lean on. ``seams.json`` lists them by what uses them, each with
the fingerprint of its code, and then any parameters that we take or pass by name. Their files are parsed, which is much
quicker than an import.
"""

import ast
import functools
import hashlib
import json
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_ext.config import ExtConfig
from verl_ext.errors import ExtError
from verl_ext.plugin.checkpoint.resume import may_save, resume_folder
from verl_ext.tasks.swe import SWE_AGENT_NAME

SEAMS: dict[str, dict[str, str]] = json.loads(Path(__file__).with_suffix(".json").read_text())
TESTED = "verl==0.9.1 TransferQueue==0.1.11"
_LOGGERS = ("print", "pprint", "logger", "logging", "warnings")
_READERS = {"len", "str", "repr", "int", "float", "round", "min", "max", "get", "keys", "item", "format", "join"}
_NOT_CODE = ("annotation", "returns", "type_comment", "kind")


def uses_of(config: DictConfig, ext: ExtConfig) -> list[str]:
    trainer, rollout = config.trainer, config.actor_rollout_ref.rollout
    mode = OmegaConf.select(trainer, "v1.trainer_mode", default="sync")
    uses = {
        "every job": True,
        "changed updates": ext.changes_updates,
        "prefix sampling": ext.prefix.enable,
        "validation": trainer.val_before_train or trainer.val_only or trainer.test_freq > 0,
        "checkpoints": may_save(config) or resume_folder(config),
        "dumps": trainer.rollout_data_dir,
        "the async modes": mode != "sync",
        "separate_async": mode == "separate_async",
        "tool agents": rollout.multi_turn.enable or rollout.agent.default_agent_loop in ("tool_agent", SWE_AGENT_NAME),
    }
    return [use for use, is_used in uses.items() if is_used]


def check_seams(uses: Collection[str], reviewed: Collection[str]) -> None:
    """Refuse the job if a seam of these ``uses`` differs, unless the user has ``reviewed`` that very code."""
    broken, changed, marks = [], [], list(reviewed)
    use_by_name = {name: use for use in uses for name in SEAMS[use]}
    for name, use in use_by_name.items():
        (file, function), short = find(name), name.partition(":")[2]
        expected, *parameters = SEAMS[use][name].split()
        place = f"(for {use}; {file}{f':{function.lineno}' if function else ''})"
        if function is None:
            broken.append(f"{short} is missing {place}")
        elif lost := set(parameters) - {each.arg for each in function.args.args + function.args.kwonlyargs}:
            broken.append(f"{short} has no parameter {', '.join(sorted(lost))} {place}")
        elif (found := fingerprint(function)) != expected and f"{short}@{found}" not in reviewed:
            changed.append(f"{short} has other code {place}")
            marks.append(f"{short}@{found}")
    if broken or changed:
        review = (
            "compare each with that release. If it still takes and gives the same rows, fields, masks and files, add "
            f"'ext.reviewed_seams=[{','.join(marks)}]'"
        )
        remedy = "bring what is missing into your own, or run without what needs it." if broken else review
        heading = f"This job relies on code that differs from {TESTED}, and might fail or train wrongly:"
        raise ExtError("\n  ".join([heading, *broken, *changed]) + f"\nRun `pip install {TESTED}`, or {remedy}")


def find(name: str) -> tuple[Path, Any]:
    """The file and the syntax tree of ``module:Class.method``. The tree is None if there is no such function."""
    module, _, path = name.partition(":")
    package, *parts = module.split(".")
    spec = find_spec(package)
    file = Path(Path(spec.origin).parent if spec and spec.origin else package, *parts).with_suffix(".py")
    node = _parse(file.read_bytes()) if file.is_file() else None
    for part in path.split("."):
        node = {getattr(each, "name", None): each for each in getattr(node, "body", ())}.get(part)
    return file, node if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else None


_parse = functools.cache(ast.parse)


def fingerprint(function: ast.AST) -> str:
    """Comments, docstrings, layout, annotations and lines that only log don't count."""
    return hashlib.sha256(ascii(_shape(function)).encode()).hexdigest()[:12]


def _shape(node: Any) -> Any:
    """Empty fields are left out, and so are empty parts of f-strings, because Python's versions differ on them."""
    if isinstance(node, list):
        return [_shape(each) for each in node if not _only_logs(each)]
    if isinstance(node, ast.JoinedStr):
        return ["f", *(_shape(each) for each in node.values if getattr(each, "value", None) != "")]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _shape(value) for name, value in ast.iter_fields(node) if name not in _NOT_CODE}
    return type(node).__name__, {name: value for name, value in fields.items() if value not in (None, [])}


def _only_logs(node: Any) -> bool:
    """A docstring, a call of a logger whose arguments only read, or an ``if`` that holds nothing else."""
    if isinstance(node, ast.If):
        return all(map(_only_logs, node.body + node.orelse)) and _only_reads(node.test)
    if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
        return ast.unparse(call.func).partition(".")[0] in _LOGGERS and _only_reads(*call.args, *call.keywords)
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _only_reads(*expressions: ast.AST) -> bool:
    nodes = [node for each in expressions for node in ast.walk(each)]
    called = {ast.unparse(node.func).rpartition(".")[2] for node in nodes if isinstance(node, ast.Call)}
    return called <= _READERS and not any(isinstance(node, ast.NamedExpr | ast.Await | ast.Yield) for node in nodes)
