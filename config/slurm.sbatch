#!/bin/bash
# A Ray cluster on all the nodes of a Slurm job, for as long as COMMAND runs. The job ends with
# COMMAND's exit code. Submit it with nodectl and Ray on PATH. See docs/guides/slurm.md.
#
#   sbatch --nodes=4 slurm.sbatch python train.py
#
#SBATCH --job-name=ray
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00
# Slurm's own SIGKILL follows its SIGTERM by 30 s, too soon for a drain. So ask for a warning.
#SBATCH --signal=B:TERM@120
set -euo pipefail
: "${1:?usage: sbatch slurm.sbatch COMMAND...}"

# A name, a port and a token for this job alone, since jobs may share a machine.
head=$SLURMD_NODENAME
port=$(python -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')
export NODECTL_NAME=job-$SLURM_JOB_ID RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
ray_flags=(--num-cpus="$SLURM_CPUS_PER_TASK")
workers=$((SLURM_JOB_NUM_NODES - 1))

on_workers() {
  ((workers == 0)) || srun --overlap --exclude="$head" --nodes="$workers" --ntasks="$workers" \
    --cpus-per-task="$SLURM_CPUS_PER_TASK" "$@"
}

command_pid=
stop_cluster() {
  # COMMAND gets 20 s to save its work while the cluster is still there.
  if [[ $command_pid ]] && kill "$command_pid" 2>/dev/null; then
    timeout 20 tail --pid="$command_pid" -f /dev/null || true
  fi
  # The head goes last: a worker node cannot drain without it.
  on_workers nodectl stop --grace-period=45s || true
  nodectl stop --grace-period=45s
}
trap stop_cluster EXIT
trap 'exit 143' TERM

nodectl start --head --port="$port" --include-dashboard=false "${ray_flags[@]}"
export RAY_ADDRESS=$head:$port

if ((workers > 0)); then
  # `run`, since Slurm ends a step's processes with the step. It stays until `nodectl stop`.
  on_workers nodectl run --address="$RAY_ADDRESS" "${ray_flags[@]}" &
  nodectl nodes --wait "$SLURM_JOB_NUM_NODES" --timeout 5m &
  wait -n # For whichever ends first, so that a worker that cannot start ends the job at once.
fi

# In the background, since bash runs no trap while it waits for a command in the foreground.
"$@" &
command_pid=$!
wait "$command_pid"
