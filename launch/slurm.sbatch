#!/usr/bin/env bash
# Train under SLURM, one task for each GPU, through as many time limits as the run needs.
#
#   sbatch --nodes 8 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 8 --time 4:00:00 \
#     slurm.sbatch --checkpoint_dir DIR --run_name NAME FLAGS...
#
# Submit it from the environment in which pretrain is installed, or set PYTHON to that environment's interpreter.
# In a job array, %a in FLAGS stands for the element's index, as in --run_name seed%a --seed %a.
# A rank's data loader, saver and offloaded Adam each need a core; most sites would give it one in all.
#SBATCH --cpus-per-task=4
#SBATCH --job-name=pretrain
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
: "${SLURM_JOB_ID:?submit this file with sbatch}"
readonly STOPPED_BY_USR1=138

job=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_TASK_ID-} ]]; then
  # One element's SLURM_JOB_ID is also the id of the whole array.
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  set -- "${@//%a/$SLURM_ARRAY_TASK_ID}"
fi

request=
trap 'request=USR1' USR1
trap 'request=TERM' TERM INT

# Some SLURM versions don't hand --cpus-per-task from sbatch on to srun.
[[ -z ${SLURM_CPUS_PER_TASK-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
# NCCL must see a machine's other GPUs, which --gpus-per-task would hide. Each rank picks its own by its local rank.
# srun --gpu-bind=none won't do: SLURM 22.05 then leaves CUDA_VISIBLE_DEVICES unset, which can show other jobs' GPUs.
[[ -z ${SLURM_GPUS_PER_TASK-} ]] || unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_TRES_BIND
# A stopped rank exits with a code other than 0, for which the rest must not be killed.
srun --kill-on-bad-exit=0 --wait=60 "${PYTHON:-python}" -u -m pretrain.train --auto_resume=true "$@" &
step=$!

while kill -0 "$step" 2>/dev/null; do
  if [[ -n $request ]]; then
    # To the ranks, since srun answers a SIGTERM by killing them; and again, since they may not have started yet.
    scancel --signal="$request" "$job"
    for _ in {1..10}; do kill -0 "$step" 2>/dev/null && sleep 1; done
  else
    sleep 1
  fi
done
wait "$step"
code=$?

if ((code == STOPPED_BY_USR1)); then
  echo "Requeueing job $job, which will go on from its last checkpoint" >&2
  scontrol requeue "$job"
fi
exit "$code"
