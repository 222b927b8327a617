#!/bin/bash
# Train on several nodes of 8 GPUs. Copy this file, add your partition and account, and give it what `train` takes:
#
#   sbatch --nodes=16 multi-node.sbatch llama-8b data.path=datasets/web
#
#SBATCH --job-name=manyheads
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@300
#SBATCH --open-mode=append
#SBATCH --requeue

set -e
# Whatever puts `manyheads` on the PATH, if the shell that calls sbatch does not have it there:
# module load cuda
# source .venv/bin/activate

# Only if NCCL picks the wrong network by itself; `ip -brief address` and `ibstat` on a node list the names.
# export NCCL_SOCKET_IFNAME=ib0 GLOO_SOCKET_IFNAME=ib0 NCCL_IB_HCA=mlx5

# Starts one rank for each task with srun, and restarts or requeues them until the run ends.
exec manyheads supervise "$@"
