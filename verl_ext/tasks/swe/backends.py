"""The four kinds of sandbox, on mini-swe-agent's environments, with its permissive defaults replaced."""

import os
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from verl_ext.config import SweConfig
from verl_ext.tasks.swe.sandbox import WORKDIR, Sandbox, SandboxError
from verl_ext.tasks.swe.task import SweTask

os.environ.setdefault("MSWEA_SILENT_STARTUP", "1")

try:
    from minisweagent.environments.docker import DockerEnvironment
    from minisweagent.environments.extra.bubblewrap import BubblewrapEnvironment
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.environments.singularity import SingularityEnvironment
except ImportError as error:
    raise ImportError("The SWE agent needs the extra 'swe'. In a checkout, run: pip install '.[swe]'") from error

_PATH = "/usr/local/bin:/usr/bin:/bin"


def new_sandbox(task: SweTask, config: SweConfig) -> Sandbox:
    backend: str = config.backend
    if backend == "auto":
        backend = "bubblewrap" if not task.image else "apptainer" if shutil.which("apptainer") else "docker"
    if backend in ("apptainer", "docker") and not task.image:
        raise SandboxError(f"ext.swe.backend={backend} needs tasks with an image. Use bubblewrap for this one.")
    if backend in ("bubblewrap", "unisolated") and not task.repo:
        raise SandboxError(f"ext.swe.backend={backend} can't run the image {task.image}. Use apptainer or docker.")
    kinds = {"apptainer": Apptainer, "docker": Docker, "bubblewrap": Bubblewrap, "unisolated": Unisolated}
    return kinds[backend](task, config)  # type: ignore[abstract]


class Bubblewrap(Sandbox):
    """The host's programs, read-only, around three private folders."""

    program = "bwrap"
    _WRITABLE = (WORKDIR, "/tmp", "/root")
    _SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
    _FOR_NETWORK = ("/etc/resolv.conf", "/etc/hosts", "/etc/ssl")

    def _create(self) -> None:
        for path in self._WRITABLE:
            (self.files / path[1:]).mkdir(parents=True)

    def _open(self) -> Any:
        arguments = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        arguments += ["--hostname", "sandbox", "--clearenv", "--setenv", "PATH", _PATH]
        arguments += ["--proc", "/proc", "--dev", "/dev", *["--share-net"] * self.config.network]
        for path in self._WRITABLE:
            arguments += ["--bind", str(self.files / path[1:]), path]
        for path in self._SYSTEM + self._FOR_NETWORK * self.config.network:
            arguments += ["--ro-bind-try", path, path]
        for path in self.config.read_only:
            arguments += ["--ro-bind", path, path]
        # The library goes on to mount a folder at the host's own path, which would differ between sandboxes.
        # End bwrap's options here, and run only the last three words: "bash -c COMMAND".
        arguments += ["--remount-ro", "/", "--", "bash", "-c", 'exec "${@: -3}"']
        environment = BubblewrapEnvironment(executable=self.executable, wrapper_args=arguments)
        environment.cleanup()  # of that folder
        return environment


class Unisolated(Bubblewrap):
    """A private folder and no more: commands can do whatever the training job can."""

    program = "bash"

    def _open(self) -> Any:
        self.workdir, self.home = str(self.files / WORKDIR[1:]), str(self.files / "root")
        return LocalEnvironment(cwd=str(self.files))

    def _execute(self, command: str, seconds: float) -> dict[str, Any]:
        return super()._execute(shlex.join([self.executable, "-c", command]), seconds)


class Apptainer(Sandbox):
    """A writable copy of the image, unpacked into the sandbox's folder."""

    program = "apptainer"
    host_variables = ("PATH", "HOME", "APPTAINER_CACHEDIR", "https_proxy", "HTTPS_PROXY")

    def _create(self) -> None:
        self._on_host(self.executable, "--quiet", "build", "--sandbox", "--fix-perms", self.files, self._source())

    def _source(self) -> str:
        image = str(self.task.image)
        if self.config.image_dir is not None:
            return str(Path(self.config.image_dir, re.sub("[/:]", "_", image) + ".sif").absolute())
        return image if image.startswith("/") or "://" in image else f"docker://{image}"

    def _open(self) -> Any:
        files = self.files

        class Unpacked(SingularityEnvironment):
            def _build_sandbox(self) -> Path:
                return files

        arguments = ["--containall", "--no-home", "--no-mount", "hostfs,bind-paths,cwd,tmp", "--hostname", "sandbox"]
        arguments += ["--userns", "--no-privs"]
        arguments += [] if self.config.network else ["--net", "--network", "none"]
        return Unpacked(image=self._source(), executable=self.executable, exec_args=arguments)


class Docker(Sandbox):
    """One container. A copy starts from a commit of it."""

    program = "docker"
    host_variables = ("PATH", "HOME", "DOCKER_HOST", "DOCKER_CONFIG", "DOCKER_CONTEXT", "XDG_RUNTIME_DIR")
    keep_stdin = True
    _commit: str | None = None

    def _create(self) -> None:
        if str(self.task.image).startswith("-"):
            raise SandboxError(f"{self.task.image!r} is not the name of an image.")

    def _copy(self, source: Sandbox) -> None:
        self._commit = f"verl-ext-copy:{self.folder.name}"
        self._on_host(self.executable, "commit", source._environment.container_id, self._commit)

    def _open(self) -> Any:
        arguments = ["--rm", "--label", self.folder.name, "--hostname", "sandbox", "--pids-limit", "4096"]
        arguments += ["--security-opt", "no-new-privileges", *["--network", "none"] * (not self.config.network)]
        return DockerEnvironment(
            image=self._commit or self.task.image,
            executable=self.executable,
            run_args=arguments,
            interpreter=["bash", "-c"],
            container_timeout="24h",  # a container that outlives a killed job removes itself
            pull_timeout=int(self.config.start_timeout) + 10,
        )

    def _execute(self, command: str, seconds: float) -> dict[str, Any]:
        reply = super()._execute(command, seconds)
        # Killing the client leaves the command running. This ends all but the container's first process.
        self._set_limits(self.config.command_timeout)
        super()._execute("kill -KILL -1", self.config.command_timeout)
        return reply

    def close(self) -> None:
        if self._environment is not None:
            self._environment.container_id = None  # or the library stops it again, in the background
        with suppress(OSError, subprocess.SubprocessError):
            self._set_limits(self.config.start_timeout)
            # By label, because a start that timed out leaves a container whose id we never saw.
            found = subprocess.check_output([self.executable, "ps", "-aq", "--filter", f"label={self.folder.name}"])
            if found.split():
                self._on_host(self.executable, "rm", "--force", *found.decode().split())
            if self._commit:
                self._on_host(self.executable, "rmi", self._commit)
        super().close()
