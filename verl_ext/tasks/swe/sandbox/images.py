"""Where Apptainer's images are kept, and the fetching of each one once."""

import fcntl
import os
import re
import subprocess
from contextlib import closing, suppress
from pathlib import Path

from verl_ext.config import SweConfig
from verl_ext.tasks.swe.failures import SandboxError
from verl_ext.tasks.swe.sandbox.scratch import Scratch


def image_path(image: str, config: SweConfig) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "verl-ext", "images")
    path = Path(config.image_dir or cache, re.sub("[/:]", "_", image) + ".sif").absolute()
    return Path(image) if image.startswith("/") and not (config.image_dir and path.exists()) else path


def local_image(image: str, config: SweConfig) -> Path:
    """A SIF file or a folder. Only the default folder is filled during a run."""
    if not (path := image_path(image, config)).exists():
        if config.image_dir is not None and not image.startswith("/"):
            raise SandboxError(f"The image {image} is not at {path}. Fetch it with verl-ext swe pull.")
        pull_sif(image, config, config.start_timeout)
    return path.resolve()


def pull_sif(image: str, config: SweConfig, seconds: float | None = None) -> None:
    """The file appears whole or not at all. Apptainer sees this process's variables, and so the user's login."""
    path = image_path(image, config)
    if image.startswith("/") and not path.exists():
        raise SandboxError(f"The image {image} does not exist.")
    partial, lock_path = path.with_name(f".{path.name}.partial"), path.with_name(f".{path.name}.lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(lock_path, "a") as lock, closing(Scratch()) as scratch:
            with suppress(OSError):  # a file system may have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                source = image if "://" in image else f"docker://{image}"
                # By default Apptainer would keep every layer in the home folder, a second copy of each image.
                variables = dict.fromkeys(("APPTAINER_TMPDIR", "APPTAINER_CACHEDIR"), str(scratch.path)) | os.environ
                try:
                    _fetch(
                        image, ["apptainer", "--quiet", "build", "--force", str(partial), source], seconds, variables
                    )
                    partial.rename(path)
                finally:
                    partial.unlink(missing_ok=True)
            lock_path.unlink(missing_ok=True)  # whoever still waits for it will find the image
    except OSError as error:
        raise SandboxError(f"Could not fetch {image}: {error}") from error


def docker_has(image: str) -> bool:
    return not subprocess.run(["docker", "image", "inspect", "--", image], capture_output=True).returncode


def pull_into_docker(image: str) -> None:
    _fetch(image, ["docker", "pull", "--quiet", "--", image], None, dict(os.environ))


def _fetch(image: str, command: list[str], seconds: float | None, variables: dict[str, str]) -> None:
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=seconds, env=variables
        )
    except subprocess.TimeoutExpired:
        raise SandboxError(f"{command[0]} could not fetch {image} in time. Use verl-ext swe pull.") from None
    if result.returncode:
        raise SandboxError(f"{command[0]} could not fetch {image}: {result.stderr.strip()[-1000:]}")
