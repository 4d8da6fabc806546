"""A root file system made of this machine's own programs, so that no registry is needed."""

import re
import shutil
import subprocess
from pathlib import Path

PROGRAMS = (
    "bash sh cat chmod cp dirname base64 env git head id kill ln ls mkdir mktemp mv python3 rm setsid sleep sha256sum"
)
PROGRAMS += " find sort tar touch true xargs yes"
PACKAGES = "pytest _pytest pluggy iniconfig packaging attr py py.py pygments"


def copy_into(root, path):
    target = root / path.relative_to("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        unused = shutil.ignore_patterns("config-*", "test", "lib2to3", "pydoc_data", "distutils", "lexers")
        shutil.copytree(path, target, dirs_exist_ok=True, ignore=unused, ignore_dangling_symlinks=True)
    elif path.exists():
        shutil.copy(path, target)


def make_root(root):
    programs = [Path("/usr/bin", name) for name in PROGRAMS.split()]
    libraries = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    stdlib = Path("/usr/lib", Path("/usr/bin/python3").resolve().name)
    packages = [Path("/usr/lib/python3/dist-packages", name) for name in PACKAGES.split()]
    for path in {*programs, *map(Path, re.findall(r"(/\S+) \(0x", libraries)), stdlib, *packages}:
        copy_into(root, path)
    (root / "bin").symlink_to("usr/bin")
    for folder in ("testbed", "tmp", "root", "etc", "proc", "dev", "sys", "var/tmp"):
        (root / folder).mkdir(parents=True)
    for name in ("passwd", "group", "hosts", "hostname", "resolv.conf"):
        (root / "etc" / name).touch()


def make_sif(root, path):
    """Not compressed, which would take most of the time."""
    options = ["--mksquashfs-args", "-noI -noD -noF -processors 1"]
    subprocess.run(["apptainer", "--quiet", "build", *options, path, root], check=True)
