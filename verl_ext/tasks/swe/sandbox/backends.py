"""The four kinds of sandbox."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from verl_ext.config import SweConfig
from verl_ext.tasks.swe.failures import SandboxError, say_once
from verl_ext.tasks.swe.sandbox import layers
from verl_ext.tasks.swe.sandbox.base import Sandbox
from verl_ext.tasks.swe.sandbox.images import local_image
from verl_ext.tasks.swe.sandbox.limits import Watch
from verl_ext.tasks.swe.sandbox.node import GB
from verl_ext.tasks.swe.sandbox.scratch import DOCKER_MARK
from verl_ext.tasks.swe.task import WORKDIR, SweTask

_PATH = "/usr/local/bin:/usr/bin:/bin"
_BASE = "base"
"""In a sandbox's folder, the copy that its layer lies on, if the original can't serve."""
_THREADS_PER_PROCESS = 8
# Before Linux 5.14, ulimit -u counts all of a user's threads, the trainer's too, rather than those of one namespace.
_COUNTS_BY_NAMESPACE = [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]] >= [5, 14]


def backend_for(task: SweTask, config: SweConfig) -> str:
    backend: str = config.backend
    if backend == "auto":
        has_docker_alone = shutil.which("docker") and not shutil.which("apptainer")
        backend = "bubblewrap" if not task.image else "docker" if has_docker_alone else "apptainer"
    if backend in ("apptainer", "docker") and not task.image:
        raise SandboxError(f"ext.swe.backend={backend} needs tasks with an image. Use bubblewrap for this one.")
    if backend in ("bubblewrap", "unisolated") and not task.repo:
        raise SandboxError(f"ext.swe.backend={backend} can't run the image {task.image}. Use apptainer or docker.")
    return backend


def new_sandbox(task: SweTask, config: SweConfig) -> Sandbox:
    kinds = {"apptainer": Apptainer, "docker": Docker, "bubblewrap": Bubblewrap, "unisolated": Unisolated}
    sandbox = kinds[backend_for(task, config)](task, config)  # type: ignore[abstract]
    with sandbox.starting():
        sandbox.create()
    return sandbox


class OnHost(Sandbox):
    """Its files are in its own folder: a layer over those of others where overlays work, or else a whole copy."""

    layered = ""
    """The part of ``files`` that can be a layer."""
    folders: tuple[str, ...] = ("",)
    _lowers: tuple[Path, ...] = ()
    _image: layers.MountedImage | None = None

    def _may_layer(self) -> bool:
        return self.config.overlay and layers.are_available(tempfile.gettempdir())

    def _lie_on(self, lowers: tuple[Path, ...], image: layers.MountedImage | None = None) -> None:
        self._lowers, self._image, self.is_layer = lowers, image, True
        for name in self.folders:
            (self.files / name).mkdir(parents=True, exist_ok=True)
        layers.link(self.folder, self.files / self.layered, lowers)

    def above(self) -> "OnHost":
        if not self.is_layer:
            return self.copy()
        other = type(self)(self.task, self.config)
        with other.starting():
            other._lie_on((self.files / self.layered, *self._lowers), self._image)
        return other

    def _copy(self, source: "OnHost") -> None:
        self._on_host(*layers.AS_OWNER * source.is_layer, "cp", "-a", "--reflink=auto", source.files, self.files)
        self.bytes_used, self._bytes_at_start = source.bytes_used, source._bytes_at_start
        if source.is_layer:
            self._lie_on(source._lowers, source._image)

    def _mounting(self) -> tuple[list[str], str]:
        """The start of a command line, and where its rest finds the layered part."""
        if not self.is_layer:
            return [], str(self.files / self.layered)
        return layers.mounting(self.folder, len(self._lowers), self._image), str(self.folder / layers.MERGED)

    def _limits(self) -> str:
        threads = f"; ulimit -u {_THREADS_PER_PROCESS * self.config.max_processes}"
        return super()._limits() + threads * (_COUNTS_BY_NAMESPACE and self.is_layer)

    def disk_bytes(self) -> int:
        command = [*layers.AS_OWNER * self.is_layer, "du", "-s", "--block-size=1", self.files.name, _BASE]
        return sum(map(int, subprocess.run(command, cwd=self.folder, capture_output=True).stdout.split()[::2]))


class Bubblewrap(OnHost):
    """The host's programs, read-only, around four private folders."""

    program = "bwrap"
    layered = WORKDIR[1:]
    folders = (layered, "tmp", "root", "dev/shm")
    _SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
    _FOR_NETWORK = ("/etc/resolv.conf", "/etc/hosts", "/etc/ssl")

    def create(self) -> None:
        repo, may_layer = self.task.repo_folder(), self._may_layer()
        if may_layer and layers.can_lie_under(repo):
            return self._lie_on((repo,))
        for name in self.folders:
            (self.files / name).mkdir(parents=True)
        copy = self.folder / _BASE if may_layer else self.files / self.layered
        self._on_host("cp", "-RPT", "--preserve=mode,timestamps", "--reflink=auto", repo, copy)
        if may_layer:
            self._lie_on((copy,))

    def _entering(self) -> list[str]:
        mounting, repository = self._mounting()
        (self.folder / "hosts").write_text("127.0.0.1 localhost sandbox\n::1 localhost\n")
        arguments = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        arguments += ["--hostname", "sandbox", "--clearenv", "--setenv", "PATH", _PATH]
        arguments += ["--proc", "/proc", "--dev", "/dev", "--bind", repository, WORKDIR]
        for name in self.folders[1:]:
            arguments += ["--bind", str(self.files / name), f"/{name}"]
        arguments += ["--share-net"] if self.config.network else ["--ro-bind", str(self.folder / "hosts"), "/etc/hosts"]
        for path in self._SYSTEM + self._FOR_NETWORK * self.config.network:
            arguments += ["--ro-bind-try", path, path]
        for path in self.config.read_only:
            arguments += ["--ro-bind", path, path]
        return [*mounting, self.program, *arguments, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/", "--"]


class Unisolated(Bubblewrap):
    """A private folder and no more: commands can do whatever the training job can."""

    program = "bash"

    def __init__(self, task: SweTask, config: SweConfig) -> None:
        super().__init__(task, config)
        self.workdir, self.tmp, self.home = (str(self.files / name) for name in self.folders[:3])

    def _may_layer(self) -> bool:
        return False

    def _entering(self) -> list[str]:
        return []


class Apptainer(OnHost):
    program = "apptainer"
    host_variables = ("PATH", "HOME")

    def create(self) -> None:
        image, may_layer = local_image(str(self.task.image), self.config), self._may_layer()
        if may_layer and image.is_dir() and layers.can_lie_under(image):
            return self._lie_on((image,))
        if may_layer and image.is_file():
            try:
                mounted = layers.MountedImage(image, self.folder / "image", self.config.start_timeout)
            except OSError as error:
                say_once(f"Images can't be mounted, so each is unpacked once for its group ({error}).")
            else:
                self.on_close.callback(mounted.close)
                return self._lie_on((mounted.root,), mounted)
        copy = self.folder / _BASE if may_layer else self.files
        self._on_host(
            self.program, "--quiet", "build", "--sandbox", "--fix-perms", "--tmpdir", self.folder, copy, image
        )
        if may_layer:
            self._lie_on((copy,))

    def _entering(self) -> list[str]:
        mounting, root = self._mounting()
        arguments = ["--containall", "--no-home", "--no-mount", "hostfs,bind-paths,cwd,tmp", "--hostname", "sandbox"]
        arguments += ["--userns", "--no-privs", "--pwd", "/"]
        arguments += [] if self.config.network else ["--net", "--network", "none"]
        return [*mounting, self.program, "--quiet", "exec", *arguments, "--writable", root]


class Docker(Sandbox):
    """One container. A copy starts from a commit of it."""

    program = "docker"
    host_variables = ("PATH", "HOME", "DOCKER_HOST", "DOCKER_CONFIG", "DOCKER_CONTEXT", "XDG_RUNTIME_DIR")
    _container = ""

    def create(self) -> None:
        if str(self.task.image).startswith("-"):
            raise SandboxError(f"{self.task.image!r} is not the name of an image.")
        self._start(str(self.task.image))

    def _copy(self, source: "Docker") -> None:
        (self.folder / DOCKER_MARK).touch()
        self._on_host(self.program, "commit", source._container, image := f"verl-ext-copy:{self.folder.name}")
        self._start(image)

    def _start(self, image: str) -> None:
        (self.folder / DOCKER_MARK).touch()
        arguments = ["--detach", "--rm", "--label", f"verl-ext={self.folder.name}", "--hostname", "sandbox"]
        arguments += ["--pids-limit", str(_THREADS_PER_PROCESS * self.config.max_processes)]
        arguments += ["--memory", str(int(self.config.max_memory_gb * GB)), "--security-opt", "no-new-privileges"]
        arguments += ["--network", "none"] * (not self.config.network)
        # A container that outlives a killed job removes itself.
        self._container = self._on_host(self.program, "run", *arguments, image, "sleep", "24h").strip()
        self._if_orphaned = shlex.join([self.program, "kill", self._container])

    def _entering(self) -> list[str]:
        return [self.program, "exec", "--interactive", self._container]

    def _execute(
        self, program: list[str], seconds: float, half_bytes: int, watch: Watch | None
    ) -> tuple[bytes, int, str | None]:
        reply = super()._execute(program, seconds, half_bytes, watch)
        # Killing the client leaves the command running. This ends all but the container's first process.
        super()._execute(["bash", "-c", "kill -KILL -1"], self.config.command_timeout, 100, None)
        return reply

    def repository_on_host(self) -> Path:
        if not self.files.exists():
            self.files.mkdir()
            try:
                self._on_host(self.program, "cp", f"{self._container}:{WORKDIR}", self.files)
            except subprocess.SubprocessError as error:
                said = getattr(error, "stderr", None) or str(error)
                if "Could not find the file" not in said:  # the agent may have deleted it
                    raise SandboxError(f"docker could not copy {WORKDIR} out: {said}") from error
        return super().repository_on_host()
