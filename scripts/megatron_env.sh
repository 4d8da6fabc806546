#!/bin/bash
# Makes FOLDER a Python 3.12 environment with this checkout, megatron-core and Megatron-Bridge, at the cluster's
# versions where those are published. It has no vLLM and nothing that compiles CUDA code, and takes about 7 GB.
#
#   scripts/megatron_env.sh FOLDER
set -euo pipefail

folder=$(realpath -m "${1:?Name a folder for the environment.}")
cd "$(dirname "$0")/.."
uv=(.venv/bin/uv --quiet)
export VIRTUAL_ENV=$folder UV_NATIVE_TLS=1 UV_COMPILE_BYTECODE=1

[[ -x $folder/bin/python ]] || PYENV_VERSION=3.12 "${uv[@]}" venv --python 3.12 "$folder"
"${uv[@]}" pip install --constraint <(grep -v '^torch=' constraints.txt) \
    torch==2.11.0 nvidia-modelopt==0.44.0 einops --editable '.[math]'
# Their own requirements are mostly CUDA code, and models that we don't load.
"${uv[@]}" pip install --no-deps megatron-core==0.18.0 megatron-bridge==0.5.1
