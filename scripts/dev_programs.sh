#!/bin/bash
# Installs the programs that the tests run, or stops and names them. dev_setup.sh calls this first.
set -euo pipefail
cd "$(dirname "$0")/.."

stop() {
    echo "$*" >&2
    exit 1
}

has() { command -v "$1" >/dev/null; }

missing_packages() {
    has bwrap || echo bubblewrap
    has chromium || echo chromium
    has chromedriver || echo chromium-driver
    has git || echo git
    has unshare || echo util-linux
    # A sandbox sees only /usr, so the tasks' own tests run with the system's pytest.
    /usr/bin/python3 -I -c 'import pytest' 2>/dev/null || echo python3-pytest
    "${PYTHON:-python3}" -c 'import ensurepip' 2>/dev/null || echo python3-venv
}

apt_install() {
    local as_root=()
    if ((EUID)); then
        as_root=(sudo)
        [[ -t 0 ]] || as_root+=(--non-interactive)
    fi
    has apt-get && "${as_root[@]}" apt-get update -qq &&
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >/dev/null
}

mapfile -t missing < <(missing_packages)
if ((${#missing[@]})); then
    echo "Installing ${missing[*]}." >&2
    apt_install "${missing[@]}" || true # what it left out is named next
    mapfile -t missing < <(missing_packages)
    ((!${#missing[@]})) || stop "The tests need these packages. On Debian or Ubuntu, run: sudo apt-get install ${missing[*]}"
fi

if ! said=$({ bwrap --unshare-all --ro-bind / / --proc /proc true && unshare --user --map-root-user --mount true; } 2>&1); then
    stop "The tests' sandboxes need user namespaces, which this machine refuses ($said)." \
        "On Ubuntu, run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0. In a container, use --privileged."
fi

# Debian has no Apptainer. tests/conftest.py finds this one.
if ! has apptainer && [[ ! -x build/apptainer/bin/apptainer ]]; then
    if installer=$(type -P micromamba mamba conda | head -1) || [[ -n $installer ]]; then
        echo "Installing Apptainer into build/apptainer." >&2
        "$installer" create --yes --quiet --prefix "$PWD/build/apptainer" --override-channels --channel conda-forge apptainer ||
            stop "The tests need Apptainer, and $installer could not install it. Install it, and run this again."
    else
        echo "Apptainer can't be installed without micromamba or conda, so the sandboxes are tested in bubblewrap alone." >&2
    fi
fi
