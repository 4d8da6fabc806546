#!/bin/bash
# Sets up all that the tests need: the programs that they run, and .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/dev_programs.sh
[[ -d .venv ]] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,math,swe]'
# Beside the environment, not in it: verl would import megatron-core in every worker of every test.
.venv/bin/python -m pip install --quiet --upgrade --no-deps --target .venv/megatron \
    megatron-core==0.16.1 mbridge==0.15.1 einops
