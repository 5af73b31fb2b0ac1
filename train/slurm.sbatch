#!/usr/bin/env bash
# sbatch train/slurm.sbatch --config configs/llama3_8b_128k.yaml parallel.fsdp=auto data.batch_size=2
# Submit it from an environment that has jaxcp, in a folder that all nodes share.
#SBATCH --job-name=jaxcp
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# Even with --exclusive, a job gets all of a node's memory only if it asks.
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The tasks get SIGTERM 10 minutes before the time is up, which must be enough for a step and a save.
#SBATCH --signal=TERM@600

# srun returns only the highest of its tasks' exit codes. If one task exits with 75, which asks for a restart, others
# may abort with 134. So each task runs in a shell that passes SIGTERM on, and turns 75 into a code above all others.
task() {
  jaxcp train "$@" &
  local trainer=$!
  trap 'kill -TERM "$trainer"' TERM
  while kill -0 "$trainer" 2>/dev/null; do wait "$trainer"; done    # a signal ends a wait early
  wait "$trainer"
  local code=$?
  exit $((code == 75 ? 254 : code))
}

# When Slurm itself ends the job (scancel, or a preemption with no GraceTime), this script gets SIGTERM too. It must
# outlive the tasks, which have KillWait to save in, and it must not bring a cancelled job back.
ended_by_slurm=0
trap 'ended_by_slurm=1' TERM
# The two options overrule a site's KillOnBadExit and WaitTime. The tasks end by themselves once one is gone.
srun --kill-on-bad-exit=0 --wait=0 bash -c "$(declare -f task); task \"\$@\"" jaxcp "$@"
code=$?
((code == 254)) && code=75

# Code 75 also means a stall, or a service that was out of reach. A job that keeps ending within minutes is given up.
is_hopeless=$((${SLURM_RESTART_COUNT:-0} >= 20 && SECONDS < 600))
if ((code == 75 && !ended_by_slurm && !is_hopeless)); then
  # One element of an array has the array's own id, which would requeue them all.
  job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
  scontrol requeue "${job:-$SLURM_JOB_ID}"
fi
exit "$code"
