"""The launcher against stand-ins for Slurm, Ray and the trainer. ``test_real_slurm`` runs the real ones."""

import contextlib
import json
import os
import re
import resource
import shlex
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
SIZES = ["trainer.nnodes=${verl_ext_trainer_share:3,4}", "trainer.n_gpus_per_node=4"]

STAND_IN = """
import json, os, resource, socket, sys, time
name, arguments, env = os.path.basename(sys.argv[0]), sys.argv[1:], os.environ
with open("calls", "a") as file:
    print(json.dumps([name, env.get("HOST"), *arguments]), file=file)
if name == "scontrol" and arguments[1] == "job":
    print("JobId=7 JobName=verl-ext\\n   JobState=" + env.get("JOB_STATE", "RUNNING Reason=None"), "Dependency=(null)")
elif name == "scontrol" and arguments[0] == "requeue":
    sys.exit("NO_REQUEUE" in env)
elif name == "scontrol":
    node = "NodeName=n1 NodeAddr=127.0.0.1 Port=1\\n   State=" + env.get("NODE_STATE", "ALLOCATED")
    print({"hostnames": "n1\\nn2\\nn3", "node": node}[arguments[1]])
elif name == "srun":
    host = next((each for each in arguments if each.startswith("--nodelist=")), "=all").partition("=")[2]
    command = arguments[next(i for i, each in enumerate(arguments) if each[0] != "-") :]
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    variables = json.loads(env.get("STEP_VARIABLES", '{"SLURM_GPUS_ON_NODE": "4"}'))
    os.execvpe(command[0], command, {**env, **variables, "HOST": host})
elif name == "apptainer":
    command = arguments[arguments.index("image.sif") + 1 :]
    os.execvp(command[0], command)
elif name == "enroot":
    sys.exit("ENROOT_DATA_PATH" in env and open("wrong store", "w"))
elif name == "ray":
    with open("variables-" + env["HOST"], "w") as file:
        json.dump({**env, "open files": resource.getrlimit(resource.RLIMIT_NOFILE)[0]}, file)
    if env.get("RAY_DIES") == env["HOST"]:
        sys.exit(9)
    if "--head" in arguments and not env.get("HEAD_HANGS"):
        time.sleep(0.5)
        server = socket.create_server(("127.0.0.1", int(env["VERL_EXT_PORT"])))
    elif "--head" not in arguments:
        socket.create_connection(("127.0.0.1", int(env["VERL_EXT_PORT"])))  # fails if the head was not waited for
    time.sleep(60)
elif arguments[0] == "check":
    if env.get("WARNED_IN_CHECK"):
        open("training", "w").close()
        while not os.path.exists("signalled"):
            time.sleep(0.05)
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
    if env.get("SAVES"):
        open(env["VERL_EXT_STOP_FILE"] + ".saved", "w").close()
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
            steps = psutil.Process(job.pid).children(recursive=True) if each == signal.SIGKILL else []
            job.send_signal(each)
            for step in steps:  # the node is lost
                with contextlib.suppress(psutil.NoSuchProcess):
                    step.kill()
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
        assert "hunter2" not in output and (status == -signal.SIGKILL or not list(tmp_path.glob(".verl-ext-stop*")))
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
        ["n1", step, *SIZES, *ARGUMENTS] for step in ("check", "train")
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
    ("variables", "message"),
    [
        ({"TRAIN_STATUS": "3"}, "The trainer ended with status 3"),
        ({"RAY_DIES": "n1"}, "Ray ended on n1"),
        ({"RAY_DIES": "n3", "TRAINS_UNTIL_STOPPED": "yes"}, "Ray ended on n3"),
        ({"HEAD_HANGS": "1", "VERL_EXT_WAIT_SECONDS": "1"}, "did not open"),
    ],
)
def test_a_fault_requeues_the_job(launch, variables, message):
    status, output, calls = launch(**variables)
    assert (status, requeued(calls)) == (0, ["7"]) and message in output


@pytest.mark.parametrize(
    ("variables", "expected", "message"),
    [
        ({"CHECK_STATUS": "4"}, 4, "ends with status 4"),
        ({"VERL_EXT_RUNTIME": "pyxis"}, 2, "needs VERL_EXT_IMAGE"),
        ({"task": ["eval"], "TRAIN_STATUS": "3"}, 3, "ends with status 3"),
        ({"task": ["eval"], "RAY_DIES": "n1"}, 1, "Ray ended on n1"),
        ({"TRAIN_STATUS": "137", "JOB_STATE": "COMPLETING Reason=None"}, 143, "Stopped by scancel"),
    ],
)
def test_a_refusal_an_evaluation_and_a_cancelled_job_are_not_requeued(launch, variables, expected, message):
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


def test_a_job_that_crashes_is_requeued_for_as_long_as_it_saves(launch):
    for restart, saves in enumerate(["", "", "yes", "", "", ""]):
        status, output, calls = launch(TRAIN_STATUS="1", SAVES=saves, SLURM_RESTART_COUNT=str(restart))
        assert (status, requeued(calls)) == ((0, ["7"]) if restart < 5 else (1, []))
    assert "3 starts in a row saved no checkpoint" in output
    assert launch(SLURM_RESTART_COUNT="6")[0] == 0  # requeued by hand


def test_a_job_that_may_not_be_requeued_ends_with_the_trainers_status(launch):
    assert launch(TRAIN_STATUS="3", NO_REQUEUE="1")[0] == 3


@pytest.mark.parametrize(("state", "expected"), [("RUNNING Reason=None", (4, [])), (TIMED_OUT, (0, ["7"]))])
def test_after_the_warning_a_failed_check_is_requeued_only_if_the_time_limit_ended_it(launch, state, expected):
    status, _, calls = launch(signal.SIGUSR1, WARNED_IN_CHECK="yes", CHECK_STATUS="4", JOB_STATE=state)
    assert (status, requeued(calls)) == expected


@pytest.mark.parametrize(("node", "statuses"), [("DOWN+NOT_RESPONDING", [1, 1, 1, 1]), ("IDLE", [143, 143, 143, 0])])
def test_slurms_own_requeues_count_after_a_lost_node_but_not_after_pre_emption(launch, node, statuses):
    for restart in range(3):
        variables = {"JOB_STATE": CANCELLED, "NODE_STATE": node, "SLURM_RESTART_COUNT": str(restart)}
        status, _, calls = launch(signal.SIGTERM, KILLED="yes", **variables)
        assert (status, requeued(calls)) == (statuses[restart], [])
    status, _, calls = launch(SLURM_RESTART_COUNT="3")
    assert status == statuses[3] and any(call[0] == "ray" for call in calls) == (status == 0)


@pytest.mark.parametrize(("killed", "expected"), [("yes", 1), ("after a save", 0)])
def test_a_start_that_is_lost_with_the_launchers_own_node_counts_unless_it_saved(launch, killed, expected):
    for restart in range(2):
        launch(RAY_DIES="n1", SLURM_RESTART_COUNT=str(restart))
    launch(signal.SIGKILL, KILLED=killed, SLURM_RESTART_COUNT="2")
    assert launch(SLURM_RESTART_COUNT="3")[0] == expected


def test_every_node_may_open_all_the_files_it_can_and_has_a_lock_folder_of_its_own(launch, tmp_path):
    launch()
    for host in ("n1", "n2", "n3"):
        variables = json.loads((tmp_path / f"variables-{host}").read_text())
        assert variables["open files"] == resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        assert variables["MEGATRON_CONFIG_LOCK_DIR"] == f"/tmp/verl-ext-locks-{os.getuid()}"


def test_an_allocation_that_counts_no_gpus_leaves_their_number_to_the_config(launch):
    calls = launch(STEP_VARIABLES="{}")[2]
    assert ["verl-ext", "n1", "train", "trainer.nnodes=${verl_ext_trainer_share:3}", *ARGUMENTS] in calls


def without_slurm(folder, *arguments, **variables):
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **variables}
    return subprocess.run([SCRIPT, *arguments], cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(("task", "runtime"), [([], "apptainer"), (["eval"], "bare")])
def test_a_dry_run_prints_the_steps_of_a_real_one_and_does_nothing(launch, tmp_path, task, runtime):
    settings = {"VERL_EXT_RUNTIME": runtime, "VERL_EXT_IMAGE": "image.sif", "VERL_EXT_PORT": "1"}
    allocation = {"SLURM_JOB_NUM_NODES": "3", "SLURM_GPUS_ON_NODE": "4", "VERL_EXT_HEAD_ADDRESS": "127.0.0.1"}
    variables = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "RAY_AUTH_TOKEN": "t0ken", **allocation}
    result = without_slurm(tmp_path, "--dry-run", *task, *ARGUMENTS, **settings, **variables)
    assert (result.returncode, result.stderr) == (0, "") and "t0ken" not in result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]
    del settings["VERL_EXT_PORT"]
    calls = launch(task=task, **settings)[2]
    port = json.loads((tmp_path / "variables-n1").read_text())["VERL_EXT_PORT"]
    lines = result.stdout.replace("=NODE", "=n").replace("port=1", f"port={port}").replace(".1:1", f".1:{port}")
    printed = [shlex.split(line)[1:] for line in lines.splitlines() if "--cpu-bind=none" in line]
    assert sorted(printed) == sorted(call[2:] for call in calls if "--cpu-bind=none" in call) != []


def test_help_needs_no_slurm_and_names_the_variables_of_the_manual(tmp_path):
    result, manual = without_slurm(tmp_path, "--help"), (SCRIPT.parents[1] / "docs" / "cluster.md").read_text()
    assert result.returncode == 0 and "--dry-run" in result.stdout
    assert set(re.findall(r"VERL_EXT_\w+", result.stdout)) == set(re.findall(r"VERL_EXT_\w+", manual))
    assert without_slurm(tmp_path).returncode == 2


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
        CHECK_STATUS="3",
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
    assert [call for call in calls if call[0] == "verl-ext"] == [["verl-ext", "n1", "eval", *SIZES, *ARGUMENTS]]
    assert (status, requeued(calls)) == (143, [])
