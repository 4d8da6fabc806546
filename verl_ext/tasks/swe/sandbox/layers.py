"""Read-only bases under a writable layer, by the kernel's overlay file system in a user namespace.

We mount it ourselves. bubblewrap can only do so from 0.11 on, and Apptainer 1.4 leaves out ``userxattr``, without which
removing one of the image's folders is an I/O error.
"""

import functools
import os
import re
import select
import shutil
import signal
import subprocess
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from verl_ext.tasks.swe.failures import say_once
from verl_ext.tasks.swe.sandbox.scratch import Scratch

AS_OWNER = ("unshare", "--user", "--map-root-user")
"""Runs a program that may read all of our own files, whatever their modes."""
MERGED = "merged"
# A volatile mount never syncs the disk, and needs a new work folder each time. The shell stays, to keep the namespace:
# without it, an Apptainer that lies on a mounted file system loses the path to its own files.
_MOUNT = (
    f'cd "$1" && rm -rf work && mkdir -p work {MERGED} && '
    f'mount -n -t overlay -o "userxattr,volatile,lowerdir=$2,upperdir=upper,workdir=work" overlay {MERGED} && '
    'shift 2 && "$@"; exit'
)
# It ends when its input closes, so it can't outlive the job.
_HOLD = """
"$1" -f -o "ro,uid=0,gid=0,offset=$2" "$3" "$4" </dev/null >/dev/null &
trap 'kill -KILL $!; wait' EXIT
until mountpoint -q "$4"; do kill -0 $! || exit; sleep 0.02; done
echo mounted
read -r _
"""


def link(folder: Path, upper: Path, lowers: Sequence[Path]) -> None:
    """Give the layers short names in ``folder``: a mount's options can't hold every path, and commands can see them."""
    (folder / "upper").symlink_to(upper)
    for index, lower in enumerate(lowers):
        (folder / f"lower{index}").symlink_to(lower)


def mounting(folder: Path, count: int, image: "MountedImage | None" = None) -> list[str]:
    """The start of a command line, whose rest sees the layers that ``link`` named as ``folder / MERGED``."""
    enter = [*image.enter, "unshare"] if image else AS_OWNER
    lowers = ":".join(f"lower{index}" for index in range(count))
    return [*enter, "--mount", "sh", "-c", _MOUNT, "sh", str(folder), lowers]


def refusal(lower: Path | None = None, image: "MountedImage | None" = None) -> str | None:
    """Why a layer in TMPDIR can't be put on ``lower``, or on anything, found by trying."""
    with closing(Scratch()) as scratch:
        folder, trial = scratch.path, f"{MERGED}/{scratch.path.name}"
        (folder / "base" / folder.name / "inner").mkdir(parents=True)
        (folder / "files").mkdir()
        lowers = [folder / "base", *filter(None, [lower])]
        link(folder, folder / "files", lowers)
        command = [*mounting(folder, len(lowers), image), "sh", "-c", f"rm -r {trial} && mkdir {trial}"]
        try:
            result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        except (OSError, subprocess.SubprocessError) as error:
            return str(error)
        if result.returncode or not is_opaque(folder / "files" / folder.name):
            return " ".join(result.stderr.split()) or "its file system keeps no extended attributes"
    return None


@functools.cache
def are_available(tmpdir: str) -> bool:
    if why := refusal():
        say_once(f"Overlays can't be mounted in {tmpdir}, so each sandbox is a whole copy, which is slow ({why}).")
    return not why


def can_lie_under(folder: Path) -> bool:
    """Only this user exists in the namespace, so no command could change a file of anyone else's."""
    others = ["(", "!", "-uid", str(os.getuid()), "-o", "!", "-gid", str(os.getgid()), ")"]
    found = subprocess.run(["find", folder, *others, "-print", "-quit"], capture_output=True)
    return not (found.returncode or found.stdout or refusal(folder))


def is_opaque(folder: Path) -> bool:
    """Whether a folder of a layer replaces the one below, rather than adding to it."""
    try:
        return os.getxattr(folder, "user.overlay.opaque", follow_symlinks=False) == b"y"
    except OSError:
        return False


class MountedImage:
    """A SIF file, mounted at ``root`` in a namespace that all sandboxes of a task enter. They share its cache."""

    def __init__(self, sif: Path, root: Path, seconds: float) -> None:
        """Raises OSError where that is not possible."""
        apptainer = Path(shutil.which("apptainer") or "").resolve()
        places = os.pathsep.join([str(apptainer.parent.parent / "libexec/apptainer/bin"), os.environ.get("PATH", "")])
        if not (program := shutil.which("squashfuse_ll", path=places)):
            raise OSError("squashfuse_ll is not installed")
        listing = subprocess.run([apptainer, "sif", "list", sif], capture_output=True, text=True, timeout=seconds)
        if not (offset := re.search(r"\|(\d+)-\d+\s*\|FS \(Squashfs/\*System", listing.stdout)):
            raise OSError("it has no plain squashfs partition")
        root.mkdir()
        self.root = root
        command = [*AS_OWNER, "--mount", "bash", "-c", _HOLD, "bash", program, offset[1], str(sif), str(root)]
        with open(root.with_suffix(".log"), "w+") as log:
            self._holder = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, start_new_session=True
            )
            self.enter = ["nsenter", f"--target={self._holder.pid}", "--user", "--mount", "--preserve-credentials"]
            ready = select.poll()
            ready.register(reply := self._holder.stdout, select.POLLIN)  # type: ignore[arg-type]
            is_mounted = reply and ready.poll(seconds * 1000) and reply.readline()
            log.seek(0)
            why = refusal(root, self) if is_mounted else log.readline().strip() or "it timed out"
        if why:
            self.close()
            raise OSError(why)

    def close(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._holder.communicate(timeout=5)
        if self._holder.poll() is None:
            os.killpg(self._holder.pid, signal.SIGKILL)
            self._holder.wait()
