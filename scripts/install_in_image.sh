#!/bin/bash
# Installs the plugin over verl's base image, and leaves the base's GPU stack as it was.
set -euo pipefail

python=${PYTHON:-python3}
scripts=$(dirname "$0")
held='verl|torch.*|triton|vllm.*|megatron.*|transformer.engine.*|flash.*|apex|ray'
# The base's are newer than torch allows, so pip finds no solution that keeps them. They are put back afterwards.
restored='nvidia.(nccl|cudnn).cu[0-9]+'

installed() {
    "$python" -m pip list --format=freeze | { grep -iE "^($1)==" || [[ $? == 1 ]]; }
}

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
installed "$held|$restored" >"$work/before"
installed "$held" >"$work/held"
installed "$restored" >"$work/restored"

# verl needs numpy 2, and vLLM below 2.4. Megatron-Bridge imports modelopt, which the base lacks.
wanted=('numpy>=2,<2.4' transformers==5.9.0 nvidia-modelopt==0.44.0)
# vllm-omni, which verl's text models don't use, pins 1.12. With that, transformers 5 fails to load a model for FSDP.
wanted+=('accelerate>=1.13')
# The base's steps pass through the newest transformers, which may leave a `kernels` that 5.9.0 fails to import.
[[ -z $(installed kernels) ]] || wanted+=('transformers[kernels]==5.9.0')
wanted+=(verl==0.9.1 TransferQueue==0.1.11)
# A base that has a verl is a team's own, whose stack needs none of this.
[[ -z $(installed verl) ]] || wanted=()
"$python" -m pip install --no-cache-dir --constraint "$work/held" "${wanted[@]}" "$scripts/..[math,swe]"
if [[ -s $work/restored ]]; then
    "$python" -m pip install --no-cache-dir --no-deps --requirement "$work/restored"
fi

installed "$held|$restored" >"$work/after"
if grep -vxFf "$work/after" "$work/before" >&2; then
    echo "The install replaced the packages above, which the base's compiled code was built against." >&2
    exit 1
fi
echo "Left as they were: $(paste -sd ' ' "$work/before")"

"$python" "$scripts/image/check_imports.py"
