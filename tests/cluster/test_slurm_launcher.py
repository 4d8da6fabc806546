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
if name == "scontrol" and arguments[1] == "job":
    print("JobId=7 JobName=verl-ext\\n   JobState=" + env.get("JOB_STATE", "RUNNING Reason=None"), "Dependency=(null)")
elif name == "scontrol":
    print({"hostnames": "n1\\nn2\\nn3", "node": "NodeName=n1 NodeAddr=127.0.0.1 Port=1"}.get(arguments[1], ""))
elif name == "srun":
    host = next((each for each in arguments if each.startswith("--nodelist=")), "=all").partition("=")[2]
    command = arguments[next(i for i, each in enumerate(arguments) if each[0] != "-") :]
    os.execvpe(command[0], command, {**env, **json.loads(env.get("STEP_VARIABLES", "{}")), "HOST": host})
elif name == "apptainer":
    command = arguments[arguments.index("image.sif") + 1 :]
    os.execvp(command[0], command)
elif name == "enroot":
    sys.exit("ENROOT_DATA_PATH" in env and open("wrong store", "w"))
elif name == "ray":
    with open("variables-" + env["HOST"], "w") as file:
        json.dump(dict(env), file)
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
elif env.get("KILLED"):  # its step outlasts the warning
    if env["KILLED"] == "after a save":
        open(env["VERL_EXT_STOP_FILE"] + ".saved", "w").close()
    open("training", "w").close()
    while env["KILLED"] == "too late" or not os.path.exists("signalled"):
        time.sleep(0.05)
    sys.exit(143)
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
    for name in ("srun", "scontrol", "ray", "verl-ext", "apptainer", "enroot"):
        (tmp_path / "bin" / name).write_text(f"#!{sys.executable} -S{STAND_IN}")
        (tmp_path / "bin" / name).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def run(*signals, task=(), **variables):
        for name in ("calls", "training", "signalled"):
            (tmp_path / name).unlink(missing_ok=True)
        slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-3]", "VERL_EXT_PORT": str(port), "HF_TOKEN": "hunter2"}
        environment = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "HOME": str(tmp_path), **slurm, **variables}
        with open(tmp_path / "log", "w") as log:
            job = subprocess.Popen([SCRIPT, *task, *ARGUMENTS], cwd=tmp_path, env=environment, stdout=log, stderr=log)
        while signals and job.poll() is None and not (tmp_path / "training").exists():
            time.sleep(0.05)
        for each in signals:
            job.send_signal(each)
            while job.poll() is None and f"Got {each.name[3:]}" not in (tmp_path / "log").read_text():
                time.sleep(0.05)
        (tmp_path / "signalled").touch()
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
    for call in (call for call in calls if call[0] == "srun" and {"ray", "verl-ext"} & set(call)):
        assert ("apptainer" in call, "--container-image=image.sif" in call) == (
            runtime == "apptainer",
            runtime == "pyxis",
        )
    assert not (tmp_path / "injected").exists()


def test_the_sites_apptainer_is_mounted_and_on_the_path_of_every_node(launch, tmp_path, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("apptainer")
    settings = {"VERL_EXT_RUNTIME": "pyxis", "VERL_EXT_IMAGE": "image.sif", "VERL_EXT_APPTAINER": str(prefix)}
    assert launch(**settings)[0] == 2
    (prefix / "bin").mkdir()
    (prefix / "bin" / "apptainer").touch(0o755)
    status, _, calls = launch(**settings)
    assert status == 0 and all(f",{prefix}:{prefix}" in str(call) for call in calls if "ray" in call[2:])
    assert json.loads((tmp_path / "variables-n3").read_text())["PATH"].endswith(f":{prefix}/bin")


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


def requeued(calls):
    return [call[3] for call in calls if call[0] == "scontrol" and call[2] == "requeue"]


TIMED_OUT, CANCELLED = "COMPLETING Reason=TimeLimit", "COMPLETING Reason=None"


@pytest.mark.parametrize("signals", [(signal.SIGUSR1, signal.SIGTERM), (signal.SIGUSR1,)], ids=["TERM", "step first"])
@pytest.mark.parametrize(("state", "expected"), [(TIMED_OUT, (0, ["7"])), (CANCELLED, (143, []))])
def test_after_the_warning_the_time_limit_requeues_and_scancel_does_not(launch, signals, state, expected):
    status, _, calls = launch(*signals, KILLED="yes", JOB_STATE=state)
    assert (status, requeued(calls)) == expected


def test_the_requeue_at_the_time_limit_does_not_wait_for_a_hung_step(launch):
    status, _, calls = launch(signal.SIGUSR1, signal.SIGTERM, KILLED="too late", JOB_STATE=TIMED_OUT)
    assert (status, requeued(calls)) == (0, ["7"])


def test_a_task_of_an_array_requeues_itself_alone(launch):
    _, _, calls = launch(signal.SIGUSR1, KILLED="yes", SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID="2")
    assert requeued(calls) == ["7_2"]


def test_a_job_that_never_saves_is_not_requeued_for_ever(launch):
    for restart, killed in enumerate(["yes", "after a save", "yes", "yes", "yes"]):
        status, output, calls = launch(
            signal.SIGUSR1, KILLED=killed, JOB_STATE=TIMED_OUT, SLURM_RESTART_COUNT=str(restart)
        )
        assert (status, requeued(calls)) == ((0, ["7"]) if restart < 4 else (1, []))
    assert "3 starts in a row saved no checkpoint" in output


@pytest.mark.parametrize(("cuda", "rocr"), [("0,1", None), ("", "0,1")])
def test_amds_variable_is_dropped_from_a_step_that_has_nvidias(launch, tmp_path, cuda, rocr):
    launch(STEP_VARIABLES=json.dumps({"CUDA_VISIBLE_DEVICES": cuda, "ROCR_VISIBLE_DEVICES": "0,1"}))
    assert json.loads((tmp_path / "variables-n1").read_text()).get("ROCR_VISIBLE_DEVICES") == rocr


def test_pyxis_gets_the_cache_and_tmpdir_and_keeps_no_container(launch, tmp_path, tmp_path_factory):
    outside = tmp_path_factory.mktemp("node")
    status, _, calls = launch(
        VERL_EXT_RUNTIME="pyxis",
        VERL_EXT_IMAGE="image.sif",
        VERL_EXT_MOUNTS="/data/hub:/hub:ro",
        HOME=str(outside),
        HF_HUB_CACHE="/hub/models",
        TMPDIR=str(outside / "job 7"),
        SLURMD_NODENAME="n1",
        ENROOT_DATA_PATH="/ignored-by-pyxis",
        TRAIN_STATUS="3",
    )
    cache, temporary = outside / ".cache/huggingface", outside / "job 7"
    assert status == 3 and cache.is_dir() and temporary.is_dir()
    mounts = f"--container-mounts={tmp_path}:{tmp_path},/data/hub:/hub:ro,{cache}:{cache},{temporary}:{temporary}"
    for call in (call for call in calls if "--container-image=image.sif" in call):
        assert mounts in call and ("--container-name=verl-ext-7-0" in call) == ("--nodelist=n1" in call)
    variables = json.loads((tmp_path / "variables-n1").read_text())
    assert (variables["HF_HOME"], variables["RAY_TMPDIR"]) == (str(cache), "/tmp")
    # Without srun, which a cancelled job can no longer use.
    assert [call for call in calls if "enroot" in call] == [["enroot", None, "remove", "--force", "pyxis_verl-ext-7-0"]]
    assert not (tmp_path / "wrong store").exists()


def test_eval_gets_its_arguments_and_is_never_requeued(launch):
    status, _, calls = launch(signal.SIGUSR1, task=["eval"], KILLED="yes", JOB_STATE=TIMED_OUT)
    assert [call for call in calls if call[0] == "verl-ext"] == [["verl-ext", "n1", "eval", *ARGUMENTS]]
    assert (status, requeued(calls)) == (143, [])
