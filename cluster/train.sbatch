#!/usr/bin/env bash
#SBATCH --job-name=hgclr
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal=B:TERM@300
#
# Usage, with hgclr on PATH: sbatch cluster/train.sbatch --data /shared/dataset --out /shared/runs/first
# Five minutes before the time limit, the run writes a checkpoint and stops. Submit it again to resume.
set -euo pipefail

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

head_node=$(hostname --short) # Slurm runs this script on the first node.
address=$head_node:$((20000 + SLURM_JOB_ID % 10000))
gpus_per_node=${SLURM_GPUS_PER_NODE##*:}

srun --nodes=1 --ntasks=1 --nodelist="$head_node" \
  ray start --head --port="${address##*:}" --num-gpus="$gpus_per_node" --include-dashboard=false --block &
for _ in $(seq 60); do
  ray status --address="$address" &>/dev/null && break
  sleep 2
done
other_node_count=$((SLURM_JOB_NUM_NODES - 1))
if ((other_node_count > 0)); then
  srun --nodes="$other_node_count" --ntasks="$other_node_count" --exclude="$head_node" \
    ray start --address="$address" --num-gpus="$gpus_per_node" --block &
fi

# With exec, Slurm's signal reaches the driver. The Ray steps end with the job.
exec hgclr train --cluster.address "$address" --cluster.device cuda \
  --cluster.workers $((SLURM_JOB_NUM_NODES * gpus_per_node)) "$@"
