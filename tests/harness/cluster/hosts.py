"""A Slurm cluster of two hosts. Each has its own network, name, processes, temporary folder, shared memory and home.

Both see this machine's files read-only, as nodes see their image, and may write to one shared folder. One veth pair
joins them, and neither has any other route.
"""

import contextlib
import os
import shutil
import subprocess
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[3]
ADDRESSES = {"n1": "10.88.0.1", "n2": "10.88.0.2"}
PACKAGES = {"slurmctld": "slurm-wlm", "munged": "munge", "ip": "iproute2", "bwrap": "bubblewrap"}
HOME = "/tmp/home"
CONFIG = """
ClusterName=test
SlurmctldHost=n1
AuthInfo=socket=/tmp/munge.socket,cred_expire=10
StateSaveLocation=/tmp/slurm-state
SlurmdSpoolDir=/tmp/slurm-spool
SlurmctldPidFile=/tmp/slurmctld.pid
SlurmdPidFile=/tmp/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%h.log
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
MessageTimeout=30
SlurmdTimeout=60
ReturnToService=2
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
GresTypes=gpu
NodeName=n[1-2] CPUs=2 RealMemory=12000 Gres=gpu:1
PartitionName=all Nodes=n[1-2] Default=YES
"""
# Without this file in the home folder, Ray would ask cloud metadata addresses at start-up.
BOOT = f"""
mkdir {HOME} /tmp/slurm-spool && echo '{{}}' >{HOME}/ray_bootstrap_config.yaml
until ip link show cable >/dev/null 2>&1; do sleep 0.1; done
ip link set lo up && ip address add "$1/24" dev cable && ip link set cable up
munged --force --key-file="$2/key" --socket=/tmp/munge.socket --pid-file=/tmp/munge.pid --seed-file=/tmp/munge.seed \
    --log-file=/tmp/munge.log
[ "$(hostname)" = n2 ] || slurmctld
exec slurmd -D
"""


def wait_for(condition, seconds, what, interval=0.5):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, what()
        time.sleep(interval)


def install_slurm():
    assert os.geteuid() == 0, "Namespaces and Slurm's daemons need root."
    if missing := [package for program, package in PACKAGES.items() if not shutil.which(program)]:
        assert shutil.which("apt-get"), f"Install these packages: {' '.join(missing)}"
        variables = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        for command in (["update"], ["install", "--yes", *missing]):
            subprocess.run(["apt-get", "-qq", *command], env=variables, check=True)


class Hosts:
    def __init__(self, shared):
        self.shared, self._folder, self._processes = shared, shared / "slurm", {}
        self._variables = {"PATH": os.environ["PATH"], "HOME": HOME, "SLURM_CONF": str(self._folder / "slurm.conf")}

    def __enter__(self):
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        names = {"localhost": "127.0.0.1", **ADDRESSES}
        (self._folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
        (self._folder / "slurm.conf").write_text(CONFIG.format(folder=self._folder))
        (self._folder / "gres.conf").write_text("Name=gpu File=/dev/zero\n")
        (self._folder / "key").write_bytes(os.urandom(128))
        (self._folder / "key").chmod(0o600)
        try:
            self.boot(*ADDRESSES)
            wait_for(lambda: self.run("sinfo", "-h", "-o", "%D %T") == "2 idle", 90, self.logs)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in list(self._processes):
            self.power_off(name)

    def boot(self, *names):
        for name in names:
            command = ["bwrap", "--unshare-net", "--unshare-uts", "--unshare-ipc", "--unshare-pid", "--hostname", name]
            command += ["--die-with-parent", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
            command += ["--tmpfs", "/tmp", "--tmpfs", "/dev/shm", "--ro-bind", self._folder / "hosts", "/etc/hosts"]
            command += ["--ro-bind", ROOT, ROOT, "--bind", self.shared, self.shared, "--cap-add", "ALL"]
            with open(self._folder / f"boot-{name}.log", "ab") as log:
                self._processes[name] = subprocess.Popen(
                    [*command, "sh", "-ec", BOOT, "boot", ADDRESSES[name], self._folder],
                    env=self._variables,
                    stdout=log,
                    stderr=log,
                )
        wait_for(lambda: all(len(self.processes(name)) > 1 for name in ADDRESSES), 20, self.logs)
        first, second = (str(self.processes(name)[0].pid) for name in ADDRESSES)
        cable = ["cable", "netns", first, "type", "veth", "peer", "name", "cable", "netns", second]
        subprocess.run(["ip", "link", "add", *cable], check=True)

    def power_off(self, name):
        """Ending the first process of a PID namespace ends all of them."""
        for first in self.processes(name)[:1]:
            first.kill()
        self._processes.pop(name).wait()

    def processes(self, name):
        """All that run on the host, with its first process first."""
        return psutil.Process(self._processes[name].pid).children(recursive=True)

    def kill(self, name, title):
        """kill -9 the host's processes whose command starts with ``title``. Returns how many there were."""
        victims = []
        for process in self.processes(name):
            with contextlib.suppress(psutil.Error, IndexError):
                if os.path.basename(process.cmdline()[0]).startswith(title):
                    victims.append(process)
        for process in victims:
            process.kill()
        return len(victims)

    def run(self, *command, host="n1", cwd=None, **variables):
        inside = ["nsenter", "--all", f"--target={self.processes(host)[0].pid}", "env", f"--chdir={cwd or self.shared}"]
        result = subprocess.run(
            [*inside, *command], env={**self._variables, **variables}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        return result.stdout.decode().strip()

    def logs(self):
        return "".join(f"\n{path}:\n{path.read_text()[-2000:]}" for path in self._folder.glob("*.log"))
