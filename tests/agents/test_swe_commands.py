"""``verl-ext swe pull``, ``verify`` and ``try``, beyond the rewards of ``test_swe_grading``."""

import base64
import gzip
import hashlib
import io
import json
import os
import platform
import pwd
import tarfile
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow.parquet
import pytest
from harness import repos

from verl_ext.cli import main

MEND = "sed -i 's|2]|2] - .5|' lib.py"


def test_verify_writes_out_only_the_tasks_that_behave(swe, tmp_path):
    task = repos.make_task(tmp_path, "median").model_dump()
    fix, wrong = (repos.shell(task["repo"], f"{each}; git diff; git checkout -q .") for each in (MEND, "echo >>lib.py"))
    already = {"test_files": {}, "expected": {"test_is_callable": "PASSED"}}
    changes = [{"patch": wrong}, {"patch": fix}, {"patch": fix, **already}, {"patch": "no diff"}, {}]
    status, lines, said = swe("verify", [{**task, **each} for each in changes])
    assert [(line["fix"], line["no_fix"], line["kept"]) for line in lines] == [
        (0, 0, False),
        (1, 0, True),
        (1, 1, False),
        (None, 0, False),
        (None, 0, True),
    ]
    assert lines[0]["reason"] == "test_bug is FAILED, not PASSED" and "does not apply" in lines[3]["error"]
    assert status == 0 and "Wrote 2 of 5 tasks" in said and "1 of those kept have no patch" in said
    given, kept = (pyarrow.parquet.read_table(tmp_path / f"tasks{end}.parquet") for end in ("", "-verified"))
    assert kept == given.take([1, 4])


def test_verify_names_a_missing_program(swe, tmp_path, monkeypatch):
    rows = [repos.make_task(tmp_path, name).model_dump() for name in ("median", "tags")]
    monkeypatch.setenv("PATH", str(tmp_path))
    status, _, said = swe("verify", rows)
    assert status == 1 and "2 x bwrap is not on PATH. Install bubblewrap" in said


def test_a_task_as_the_last_release_stored_it_is_graded_and_a_broken_one_is_named(tmp_path, capsys):
    task = repos.make_task(tmp_path, "median")
    released = {"image": None, "repo": task.repo, "shell_setup": "", "hidden": [], "protected": []}
    released |= {"test_files": task.test_files, "test_script": task.test_script, "swebench": None}
    statuses = ({"test_is_callable": "PASSED", "test_bug": status} for status in ("PASSED", "fine"))
    rows = [{"extra_info": {"swe": json.dumps({**released, "expected": each})}} for each in statuses]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "old.parquet")
    assert main(["swe", "try", str(tmp_path / "old.parquet"), "--run", "cp lib.py a", "--run", f"rm a && {MEND}"]) == 0
    good, bad = map(json.loads, capsys.readouterr().out.splitlines())
    assert good["reward"] == 1 and bad["reward"] is None and "'fine' of 'test_bug' is none of PASSED" in bad["error"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.parquet"], "absent.parquet is not a file"),
        (["rows.jsonl"], "verl-ext prepare makes one"),
        (["math.parquet"], "has no SWE task"),
        (["math.parquet", "ext.swe.netwrk=true"], "Did you mean ext.swe.network?"),
        (["math.parquet", "ext.swe.read_only=[a"], "Can't read the overrides"),
        (["math.parquet", "trainer.nnodes=2"], "nor an override such as"),
    ],
)
def test_bad_input_is_named(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text("{}")
    pyarrow.parquet.write_table(pyarrow.table({"extra_info": [{"index": 0}]}), "math.parquet")
    assert main(["swe", "verify", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.fixture
def registry():
    """On loopback. It wants a login, and serves one tiny image under any name that is not ``down``."""

    def stored(content, kind):
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        blobs[digest] = content
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest, "size": len(content)}

    blobs, layer = {}, io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("file"))
    machine = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    layers = {"type": "layers", "diff_ids": [stored(layer.getvalue(), "")["digest"]]}
    config = json.dumps({"architecture": machine, "os": "linux", "config": {}, "rootfs": layers}).encode()
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": stored(config, "config.v1+json"),
        "layers": [stored(gzip.compress(layer.getvalue()), "layer.v1.tar+gzip")],
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, last = self.path.split("/")[2], self.path.split("/")[-1]
            server.asked[name] += 1
            is_known = self.headers["Authorization"] == f"Basic {base64.b64encode(b'me:word').decode()}"
            body = blobs.get(last, json.dumps(manifest).encode())
            self.send_response(401 if not is_known else 404 if name in server.down else 200)
            self.send_header("WWW-Authenticate", 'Basic realm="test"')
            self.send_header("Content-Type", manifest["mediaType"])
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.down = Counter(), set()
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.usefixtures("apptainer_image")
def test_pull_logs_in_tries_again_and_goes_on_where_it_stopped(swe, registry, tmp_path, monkeypatch):
    monkeypatch.setattr("verl_ext.commands.swe._FIRST_WAIT_SECONDS", 0)
    login = {"APPTAINER_DOCKER_USERNAME": "me", "APPTAINER_DOCKER_PASSWORD": "word", "APPTAINER_NOHTTPS": "true"}
    monkeypatch.delenv("APPTAINER_CACHEDIR", raising=False)
    caches = [Path(home, ".apptainer/cache") for home in (tmp_path, pwd.getpwuid(os.getuid()).pw_dir)]
    cached = {path for cache in caches for path in cache.rglob("*")}
    for name, value in {**login, "HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    host, folder = f"127.0.0.1:{registry.server_port}", tmp_path / "images"
    task = {"test_script": "true", "expected": {"test": "PASSED"}}
    rows = [{**task, "image": f"{host}/{name}:1"} for name in ("one", "two", "one")]
    registry.down = {"two"}
    status, _, said = swe("pull", rows, "--retries", 1, f"ext.swe.image_dir={folder}")
    assert status == 1 and f"[1/2] {host}/one:1 was fetched" in said
    assert said.count("Trying again") == 1 and "1 of 2 images are missing" in said
    assert [each.name for each in folder.glob("[!.]*")] == [f"127.0.0.1_{registry.server_port}_one_1.sif"]
    _, lines, _ = swe("try", rows[1:2], "--run", "true", f"ext.swe.image_dir={folder}")
    assert "Fetch it with verl-ext swe pull" in lines[0]["error"]

    registry.down, registry.asked = set(), Counter()
    status, _, said = swe("pull", rows, f"ext.swe.image_dir={folder}")
    assert status == 0 and "one:1 was there already" in said and "two:1 was fetched" in said
    assert "one" not in registry.asked and len(list(folder.iterdir())) == 2
    assert {path for cache in caches for path in cache.rglob("*")} == cached
