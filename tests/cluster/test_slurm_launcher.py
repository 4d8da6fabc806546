"""The launcher against stand-ins for Slurm, Ray and the trainer. ``test_real_slurm`` runs the real ones."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "slurm.sh"
ARGUMENTS = ["--config-name", "x", "a=two words", "b='[1, 2]'", "c=$(touch injected)", "d=*", "key=hunter2"]

STAND_IN = """
import json, os, socket, sys, time
name, arguments, env = os.path.basename(sys.argv[0]), sys.argv[1:], os.environ
with open("calls", "a") as file:
    print(json.dumps([name, env.get("HOST"), *arguments]), file=file)
if name == "scontrol":
    print({"hostnames": "n1\\nn2\\nn3", "node": "NodeName=n1 NodeAddr=127.0.0.1 Port=1"}.get(arguments[1], ""))
elif name == "srun":
    host = next(each for each in arguments if each.startswith("--nodelist=")).partition("=")[2]
    command = arguments[next(i for i, each in enumerate(arguments) if each[0] != "-") :]
    os.execvpe(command[0], command, {**env, "HOST": host})
elif name == "apptainer":
    command = arguments[arguments.index("image.sif") + 1 :]
    os.execvp(command[0], command)
elif name == "ray":
    if env.get("RAY_DIES") == env["HOST"]:
        sys.exit(9)
    if "--head" in arguments and not env.get("HEAD_HANGS"):
        time.sleep(0.5)
        server = socket.create_server(("127.0.0.1", int(env["VERL_EXT_PORT"])))
    elif "--head" not in arguments:
        socket.create_connection(("127.0.0.1", int(env["VERL_EXT_PORT"])))  # fails if the head was not waited for
    time.sleep(60)
elif arguments[0] == "check":
    sys.exit(int(env.get("CHECK_STATUS", 0)))
elif env.get("TRAINS_UNTIL_STOPPED"):
    open("training", "w").close()
    while not os.path.exists(env["VERL_EXT_STOP_FILE"]):
        time.sleep(0.05)
    if env["TRAINS_UNTIL_STOPPED"] == "with steps left":
        open(env["VERL_EXT_STOP_FILE"] + ".seen", "w").close()
else:
    sys.exit(int(env.get("TRAIN_STATUS", 0)))
"""


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "bin").mkdir()
    for name in ("srun", "scontrol", "ray", "verl-ext", "apptainer"):
        (tmp_path / "bin" / name).write_text(f"#!{sys.executable} -S{STAND_IN}")
        (tmp_path / "bin" / name).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def run(send=None, **variables):
        slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-3]", "VERL_EXT_PORT": str(port), "HF_TOKEN": "hunter2"}
        environment = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", **slurm, **variables}
        with open(tmp_path / "log", "w") as log:
            job = subprocess.Popen([SCRIPT, *ARGUMENTS], cwd=tmp_path, env=environment, stdout=log, stderr=log)
        while send and job.poll() is None and not (tmp_path / "training").exists():
            time.sleep(0.05)
        if send:
            job.send_signal(send)
        status, output = job.wait(timeout=30), (tmp_path / "log").read_text()
        left = [
            each for each in psutil.process_iter(["cmdline"]) if str(tmp_path) in " ".join(each.info["cmdline"] or ())
        ]
        deadline = time.monotonic() + 10
        while left := [each for each in left if is_alive(each)]:
            assert time.monotonic() < deadline, left
            time.sleep(0.05)
        assert "hunter2" not in output and not list(tmp_path.glob(".verl-ext-stop*"))
        calls = (tmp_path / "calls").read_text().splitlines() if (tmp_path / "calls").exists() else []
        return status, output, list(map(json.loads, calls))

    return run


@pytest.mark.parametrize("runtime", ["bare", "apptainer", "pyxis"])
def test_each_host_starts_once_and_the_arguments_arrive_intact(launch, runtime, tmp_path):
    status, _, calls = launch(VERL_EXT_RUNTIME=runtime, VERL_EXT_IMAGE="image.sif")
    assert status == 0
    assert sorted((call[1], "--head" in call) for call in calls if call[0] == "ray") == [
        ("n1", True),
        ("n2", False),
        ("n3", False),
    ]
    assert [call[1:] for call in calls if call[0] == "verl-ext"] == [
        ["n1", step, *ARGUMENTS] for step in ("check", "train")
    ]
    for call in (call for call in calls if call[0] == "srun"):
        assert ("apptainer" in call, "--container-image=image.sif" in call) == (
            runtime == "apptainer",
            runtime == "pyxis",
        )
    assert not (tmp_path / "injected").exists()


@pytest.mark.parametrize(
    ("variables", "expected", "message"),
    [
        ({"TRAIN_STATUS": "3"}, 3, "ends with status 3"),
        ({"CHECK_STATUS": "4"}, 4, "ends with status 4"),
        ({"RAY_DIES": "n1"}, 1, "Ray ended on n1"),
        ({"RAY_DIES": "n3", "TRAINS_UNTIL_STOPPED": "yes"}, 1, "Ray ended on n3"),
        ({"HEAD_HANGS": "1", "VERL_EXT_WAIT_SECONDS": "1"}, 1, "did not open"),
        ({"VERL_EXT_RUNTIME": "pyxis"}, 2, "needs VERL_EXT_IMAGE"),
    ],
)
def test_a_failure_reaches_slurm_and_is_not_requeued(launch, variables, expected, message):
    status, output, calls = launch(**variables)
    assert status == expected and message in output
    assert not any("requeue" in call for call in calls)


@pytest.mark.parametrize(
    ("sent", "ending", "expected", "requeues"),
    [
        (signal.SIGUSR1, "with steps left", 0, True),
        (signal.SIGUSR1, "at its last step", 0, False),
        (signal.SIGTERM, "with steps left", 143, False),
    ],
)
def test_a_signal_stops_the_trainer_and_only_usr1_requeues(launch, sent, ending, expected, requeues):
    status, _, calls = launch(sent, TRAINS_UNTIL_STOPPED=ending)
    assert (status, ["scontrol", None, "requeue", "7"] in calls) == (expected, requeues)
