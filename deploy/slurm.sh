#!/bin/bash
# jobs/reddit.yaml on Slurm, with one trainer per GPU. From a checkout that all nodes see, with distgp on the PATH:
#
#   sbatch deploy/slurm.sh OUT [FLAGS OF distgp run]
#
# OUT is a folder that all nodes see, or an s3:// URI. Submitting again with the same OUT resumes the job.
#
#SBATCH --job-name=distgp-reddit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --mem=0
#SBATCH --time=04:00:00
# Ray's ports are fixed, so two clusters cannot share a node.
#SBATCH --exclusive
set -euo pipefail

out=${1:?usage: sbatch deploy/slurm.sh OUT [FLAGS OF distgp run]}
shift
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address=${nodes[0]}:6379
gpus=${SLURM_GPUS_ON_NODE:-0}
if ((gpus > 0)); then
    gpu_flag=--gpus-per-node=$gpus
fi

# The token reaches the nodes in the environment, so it is in no file and on no command line.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
# The host cache is memory-mapped, so it belongs on each node's own disk and not in a shared home.
export DISTGP_CACHE=${DISTGP_CACHE:-${TMPDIR:-/tmp}/distgp-cache-$UID}

# This script runs on the first node. Without this file in HOME, a Ray head asks cloud metadata addresses where it runs.
home=$(mktemp -d)
echo '{}' > "$home/ray_bootstrap_config.yaml"
export DISTGP_REAL_HOME=$HOME
export AWS_SHARED_CREDENTIALS_FILE=${AWS_SHARED_CREDENTIALS_FILE:-$HOME/.aws/credentials}
export AWS_CONFIG_FILE=${AWS_CONFIG_FILE:-$HOME/.aws/config}

# Ending its own steps ends Ray, and no other process.
steps=()
trap 'kill "${steps[@]}" 2> /dev/null || true; rm -rf "$home"' EXIT
start_ray() {
    srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_PER_TASK" ${gpu_flag:+"$gpu_flag"} \
        env HOME="$2" ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="$gpus" "${@:3}" &
    steps+=($!)
}

start_ray "${nodes[0]}" "$home" --head --port=6379 --include-dashboard=false
until ray health-check --address="$address" 2> /dev/null; do
    if ((SECONDS > 300)) || ! kill -0 "${steps[0]}" 2> /dev/null; then
        echo "Ray's head did not start on ${nodes[0]}." >&2
        exit 1
    fi
    sleep 2
done
for node in "${nodes[@]:1}"; do
    start_ray "$node" "$HOME" --address="$address"
done
python deploy/wait_for_hosts.py "$address" "${#nodes[@]}"

# Without GPUs, as many trainers as there are nodes.
distgp run jobs/reddit.yaml --out "$out" --address "$address" --workers $((${#nodes[@]} * (gpus > 0 ? gpus : 1))) "$@"
