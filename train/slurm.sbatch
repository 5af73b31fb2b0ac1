#!/usr/bin/env bash
# sbatch train/slurm.sbatch --config configs/llama3_8b_128k.yaml parallel.fsdp=auto data.batch_size=2
# Submit it from an environment that has jaxcp, in a folder that all nodes share.
#SBATCH --job-name=jaxcp
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The tasks get SIGTERM 10 minutes before the time is up, which must be enough for a step and a save.
#SBATCH --signal=TERM@600

trap : TERM    # a preemption signals this script too, and it must outlive the tasks
srun jaxcp train "$@"
code=$?
if ((code == 75)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
