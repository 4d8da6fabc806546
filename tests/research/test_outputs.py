"""An interrupted command leaves its earlier output as it was."""

import json
import os
import stat

import pytest

from verl_ext.cli import main
from verl_ext.io.atomic import write_atomically


@pytest.mark.parametrize(
    "command",
    [
        "report log.jsonl --out out/old.html",
        "inspect dumps --out out/old.html",
        "prepare rows.jsonl --out out/old.html",
    ],
)
def test_ctrl_c_while_a_command_writes(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    for folder in ("dumps", "out"):
        os.mkdir(folder)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"problem": "Add 1 and 2.", "answer": 3}))
    rows = ({"input": "12", "output": "13", "score": score, "step": 1} for score in (0, 1))
    (tmp_path / "dumps/1.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "log.jsonl").write_text(json.dumps({"step": 1, "data": {"a/b": 1}}))
    (old := tmp_path / "out/old.html").write_text("earlier")

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", interrupt)
        assert main(command.split()) == 130
    assert os.listdir("out") == [old.name] and old.read_text() == "earlier"
    assert main(command.split()) == 0 and old.read_bytes() != b"earlier"


def test_no_part_of_a_new_file_is_ever_in_its_place(tmp_path):
    def pieces():
        yield "line\n" * 100_000
        assert not (tmp_path / "new").exists()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_atomically(tmp_path / "new", pieces())
    assert not list(tmp_path.iterdir())


def test_a_link_permissions_and_a_pipe_stay_what_they_are(tmp_path):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "link").symlink_to("file")
    write_atomically(tmp_path / "link", ["new"])
    assert (tmp_path / "file").read_text() == "new" and stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o600
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        write_atomically(tmp_path / "pipe", ["new"])
        assert pipe.read() == "new"
