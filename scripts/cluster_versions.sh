#!/bin/bash
# Builds verl's cluster versions in FOLDER (10 GB; no GPU needed), runs the image's install step there, and then the
# Megatron and vLLM tests. flash-attn and Transformer Engine need a GPU, and are left out.
#
#   scripts/cluster_versions.sh FOLDER [PYTEST OPTIONS...]
set -euo pipefail

folder=$(realpath -m "${1:?Name a folder for the environment.}")
cd "$(dirname "$0")/.."
[[ -d $folder ]] || "${PYTHON:-python3.12}" -m venv "$folder"
python=$folder/bin/python
"$python" -m pip install --quiet uv
"$python" -m uv pip install --quiet --compile-bytecode --python "$python" \
    "verl[vllm]==0.9.1" TransferQueue==0.1.11 megatron-core==0.18.0 pytest hypothesis

before=$("$python" -m pip list --format=freeze --exclude verl-ext)
"$python" -m pip install --quiet .
if comm -23 <(sort <<<"$before") <("$python" -m pip list --format=freeze | sort) | grep .; then
    echo "Installing verl-ext replaced the packages above." >&2
    exit 1
fi
echo "Installing verl-ext replaced no package."

PYTHON=$python scripts/install_in_image.sh
"$python" -m pytest tests/trainer/test_megatron.py tests/cluster/test_vllm.py "${@:2}"
