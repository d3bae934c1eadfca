#!/bin/bash
# Runs a training program with Riffle replicas beside it, on the job's first nodes.
#
#   sbatch --nodes=16 --ntasks-per-node=8 --gpus-per-node=8 deploy/slurm/train.sbatch RECIPE FOLDER COMMAND...
#
# FOLDER must be shared by the nodes. It keeps the state store from one start of the job to the next.
# COMMAND runs once for each task, and must resume from its own last checkpoint, as deploy/train.py does.
# Set REPLICAS, RIFFLE_MEMORY, RIFFLE_CACHE and RIFFLE_DISK to change the defaults.
#SBATCH --job-name=train
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

recipe=${1:?give a recipe} folder=${2:?give a shared folder}
shift 2
: "${1:?give a training command}"
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n "${REPLICAS:-4}")
port=$((20000 + SLURM_JOB_ID % 10000))
joined() { paste -s -d ,; }

export RIFFLE_STATE=${RIFFLE_STATE:-$folder/state}
export RIFFLE_CACHE=${RIFFLE_CACHE:-${TMPDIR:-/tmp}/riffle-cache-$UID}
riffle index "$recipe" # quick after the first start; a wrong recipe ends the job here

# One key, which only this user can read, identifies replicas and ranks alike, so that the cluster's other users
# cannot read the data. It is made at each start, because a requeued job may get other nodes.
tls=$folder/tls-$SLURM_JOB_ID
install -d -m 700 "$tls"
export RIFFLE_CA=$tls/job.crt RIFFLE_CERT=$tls/job.crt RIFFLE_KEY=$tls/job.key
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 366 -subj "/CN=job-$SLURM_JOB_ID" \
    -addext "subjectAltName=$(printf 'DNS:%s\n' "${nodes[@]}" | joined)" -keyout "$RIFFLE_KEY" -out "$RIFFLE_CERT"

# Replicas share the CPUs and the memory of their nodes with the ranks. While one restarts, the others do its work.
srun --job-name=riffle --overlap --whole --cpu-bind=none --gres=none \
    --nodelist="$(printf '%s\n' "${nodes[@]}" | joined)" --nodes=${#nodes[@]} --ntasks=${#nodes[@]} --ntasks-per-node=1 \
    bash -c 'until "$@"; do sleep 5; done' replica \
    riffle serve "$recipe" --listen="0.0.0.0:$port" \
    --tls-cert="$RIFFLE_CERT" --tls-key="$RIFFLE_KEY" --client-ca="$RIFFLE_CA" &
replicas=$!
trap 'kill $replicas; rm -r "$tls"' EXIT

RIFFLE_SERVER=$(printf "%s:$port\n" "${nodes[@]}" | joined)
export RIFFLE_SERVER RIFFLE_PATIENCE=${RIFFLE_PATIENCE:-300} # the ranks may be up before the replicas
# shellcheck disable=SC2016 # each task expands its own variables
srun --overlap --kill-on-bad-exit bash -c 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS exec "$@"' rank "$@"
