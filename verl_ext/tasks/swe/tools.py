"""What the agent can do in its sandbox. Each tool blocks, and returns the text that the agent sees."""

import shlex
from typing import Any

from verl_ext.tasks.swe.repository import read_bytes
from verl_ext.tasks.swe.sandbox.base import Result, Sandbox
from verl_ext.tasks.swe.sandbox.node import GB

_MAX_FILE_BYTES = 8 << 20


def _schema(name: str, description: str, **parameters: str) -> dict[str, Any]:
    properties = {key: {"type": "string", "description": text} for key, text in parameters.items()}
    arguments = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": arguments}}


SCHEMAS = [
    _schema(
        "bash",
        "Run a command in a new shell, in the repository. Only files last from one command to the next.",
        command="The command.",
    ),
    _schema(
        "edit",
        "Replace one piece of text in a file, or write a whole file.",
        path="The file.",
        old="Text that occurs exactly once in the file. Leave it empty to write the whole file.",
        new="The text to put there.",
    ),
]


def call(sandbox: Sandbox, name: str, arguments: dict[str, Any]) -> str:
    wanted = next(each["function"]["parameters"]["required"] for each in SCHEMAS if each["function"]["name"] == name)
    if sorted(arguments) != sorted(wanted) or not all(isinstance(value, str) for value in arguments.values()):
        return f"Error: {name} takes these strings: {', '.join(wanted)}."
    arguments = {key: value.encode(errors="replace").decode() for key, value in arguments.items()}  # lone surrogates
    return _bash(sandbox, **arguments) if name == "bash" else _edit(sandbox, **arguments)


def _run(sandbox: Sandbox, script: str, stdin: bytes = b"") -> Result:
    return sandbox.run(script, sandbox.config.command_timeout, sandbox.config.max_output_bytes, stdin)


def _bash(sandbox: Sandbox, command: str) -> str:
    result = _run(sandbox, command)
    ending = f"killed {result.killed}" if result.killed else f"exit status {result.status}"
    if sandbox.bytes_used >= sandbox.config.max_disk_gb * GB:
        ending += "; the disk is full, so delete some files"
    return f"{result.output}\n[{ending}]"


def _edit(sandbox: Sandbox, path: str, old: str, new: str) -> str:
    quoted, content = shlex.quote(path), new.encode()
    if old:
        before, target = read_bytes(sandbox, f"cat -- {quoted}", _MAX_FILE_BYTES), old.encode()
        if before is None:
            return f"Error: can't read {path}, or it is too large."
        if (count := before.count(target)) != 1:
            return f"Error: the old text occurs {count} times in {path}, and must occur once."
        content = before.replace(target, content)
    result = _run(sandbox, f'mkdir -p -- "$(dirname -- {quoted})" && cat > {quoted}', content)
    return f"Error: can't write {path}. {result.output}" if result.status else f"Wrote {path}."
