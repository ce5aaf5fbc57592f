#!/usr/bin/env bash
# A Slurm job that goes on from its last step after a preemption or its time limit.
#   sbatch --nodes 4 --gpus-per-node 8 train.sbatch ROOT [STEPS]
# It needs dcpd's wheel in the environment, and nothing installed on the nodes.
#SBATCH --job-name=train
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the time limit, this script gets USR1.
#SBATCH --signal=B:USR1@300
set -euo pipefail

root=$1
restart=${SLURM_RESTART_COUNT:-0}
# This script runs on the first node, and asks that node's daemon.
address=unix:/tmp/dcpd-job-$SLURM_JOB_ID.sock
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export DCPD_JOB=$SLURM_JOB_NAME

# A preemption sends SIGTERM to the step. torchrun then ends its ranks, and `dcpctl run` keeps the
# step alive until the newest snapshot is on storage. That must fit into the partition's GraceTime,
# or else into KillWait. Slurm itself requeues a job that it has preempted.
srun --kill-on-bad-exit=0 dcpctl run --address "$address" -- \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID-$restart" \
    --rdzv-endpoint "$first_node:$((20000 + (SLURM_JOB_ID + restart) % 10000))" \
    train.py "$@" &
step=$!

warned=
trap 'warned=yes; dcpctl save --stop --address "$address" || true' USR1
# scancel sends TERM too, and a job that the user has cancelled must stay cancelled.
trap 'warned=' TERM
# A signal ends the wait, but not the step.
until wait $step && code=0 || code=$?; ! kill -0 $step 2>/dev/null; do :; done

if [[ $warned && ! -e $root/finished ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
