"""``verl-ext init``: writes the recipes and the Slurm launcher into a folder."""

import os
from pathlib import Path

from verl_ext.errors import ExtError

_LAUNCHER = Path("scripts", "slurm.sh")


def write_workspace(folder: Path) -> str:
    """Writes the files that are missing, and touches no other. Returns what to tell the user."""
    package = Path(__file__).parents[1]
    # A wheel has the files inside the package, and an editable install has them beside it, in the checkout.
    source = package / "shipped" if (package / "shipped").is_dir() else package.parent
    names = [_LAUNCHER, *sorted(path.relative_to(source) for path in source.glob("recipes/**/*.yaml"))]
    written, kept = 0, []
    try:
        for name in names:
            target, content = folder / name, (source / name).read_bytes()
            if not os.path.lexists(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                target.touch(0o777 if name == _LAUNCHER else 0o666, exist_ok=False)
                target.write_bytes(content)
                written += 1
            elif not target.is_file() or target.read_bytes() != content:
                kept.append(f"Kept {target}, which differs from this version's. Move it away to get that one.")
    except OSError as error:
        raise ExtError(f"Can't write the recipes and the launcher into {folder}: {error}") from None
    summary = f"Wrote {written} of {len(names)} files into {folder}. From there, see `{_LAUNCHER} --help`."
    return "\n".join([*kept, summary])
