#!/bin/sh
# Create the Python environment in the folder $1, and install distgp from this checkout into it.
set -eu
venv=$1
conda=${CONDA:-$(command -v micromamba || command -v mamba || command -v conda || echo none)}

constraints=deploy/constraints.txt
# deploy/environment.yml has a CPU-only torch, so a machine with a GPU takes pip's CUDA build instead.
if nvidia-smi -L 2>/dev/null | grep -q GPU; then
    echo "Found an NVIDIA GPU: installing a CUDA build of torch with pip."
    conda=none
    driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader | head -n 1)
    if [ "${driver%%.*}" -lt 580 ]; then
        constraints=deploy/constraints-cuda12.txt
    fi
fi

if [ ! -x "$venv/bin/python" ]; then
    case $(basename "$conda") in
        none) "${PYTHON:-python3}" -m venv "$venv" ;;
        micromamba) "$conda" create --yes --quiet --prefix "$PWD/$venv" --file deploy/environment.yml ;;
        *) "$conda" env create --quiet --prefix "$PWD/$venv" --file deploy/environment.yml ;;
    esac
fi

if [ -d "$venv/conda-meta" ]; then
    "$venv/bin/python" -m pip install --quiet --editable '.[serve]'
else
    "$venv/bin/python" -m pip install --quiet --constraint "$constraints" --editable '.[serve]'
fi

# This fails if there is a GPU that torch cannot use.
"$venv/bin/distgp" doctor
