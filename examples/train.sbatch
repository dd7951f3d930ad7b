#!/bin/bash
# A SLURM job that goes on after a pre-emption, its time limit or the loss of a node. See docs/recipes.md.
#
#   sbatch examples/train.sbatch CONFIG FOLDER [more arguments of `mm-datamodule fit`]
#
# FOLDER gets the logs and checkpoints. It must be this run's alone, and on a disk that all nodes share.

#SBATCH --job-name=train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the time limit, the ranks are told to save and requeue. Allow for one step and one save.
#SBATCH --signal=SIGUSR1@300

set -euo pipefail
config=${1:?Give a config and a folder for the run.} folder=${2:?Give a folder for the run after the config.}
shift 2

# A pre-emption sends SIGTERM to this shell too. If the shell ended, the job would end before the ranks had saved.
trap : TERM

srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" mm-datamodule fit --config "$config" \
    --trainer.num_nodes="$SLURM_JOB_NUM_NODES" \
    --trainer.devices="$SLURM_NTASKS_PER_NODE" \
    --trainer.default_root_dir="$folder" \
    --trainer.enable_checkpointing=true \
    --trainer.enable_progress_bar=false \
    --trainer.callbacks+=ModelCheckpoint \
    --trainer.callbacks.dirpath="$folder/checkpoints" \
    --trainer.callbacks.every_n_train_steps="${SAVE_EVERY:-500}" \
    --ckpt_path=last "$@"
