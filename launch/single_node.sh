#!/usr/bin/env bash
# Train on this machine's GPUs with DeepSpeed's launcher.
#
#   single_node.sh [--num_gpus N | --include localhost:0,2 | --exclude localhost:1] [--master_port PORT] FLAGS...
#
# FLAGS are those of `pretrain train --help`.
set -u
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname -- "$(readlink -f -- "$0")")/common.sh"
sort_arguments "num_gpus include exclude master_port" "$@"
make_state

# Left to itself, DeepSpeed reads /job/hostfile, and drops CUDA_VISIBLE_DEVICES when it is given an option above.
if [[ -n ${CUDA_VISIBLE_DEVICES-} ]]; then
  IFS=, read -ra devices <<<"$CUDA_VISIBLE_DEVICES"
  echo "localhost slots=${#devices[@]}" >"$state/hostfile"
fi
supervise_deepspeed --hostfile "$state/hostfile" --no_ssh_check --master_addr 127.0.0.1 \
  --master_port "${option[master_port]-$(free_port)}"
