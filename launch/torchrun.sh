#!/usr/bin/env bash
# Train with torchrun, which starts the ranks again from the last checkpoint when one of them fails.
#
#   torchrun.sh [--num_gpus N] [--max_restarts 3] --run_name NAME FLAGS...
#   torchrun.sh --nnodes N --master_addr HOST [--master_port 29500] ...      the same on each of N machines
#
# FLAGS are those of `pretrain train --help`. --auto_resume is added to them.
set -u
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname -- "$(readlink -f -- "$0")")/common.sh"
sort_arguments "num_gpus max_restarts nnodes master_addr master_port" "$@"
flags=(--auto_resume=true "${flags[@]}")
make_state

meeting=(--standalone --local_addr 127.0.0.1)
if ((${option[nnodes]-1} > 1)); then
  [[ -n ${option[master_addr]-} ]] || refuse "--nnodes needs --master_addr, the name of one of the machines"
  meeting=(--nnodes "${option[nnodes]}" --rdzv_backend c10d --rdzv_id pretrain
    --rdzv_endpoint "${option[master_addr]}:${option[master_port]-29500}")
fi
# A new store for each attempt: machines count their restarts differently, so a shared one can't tell attempts apart.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
ranks=${option[num_gpus]-$("$PYTHON" -c 'import torch; print(torch.cuda.device_count() or 1)')}
supervise "$PYTHON" -m torch.distributed.run "${meeting[@]}" --nproc_per_node "$ranks" \
  --max_restarts "${option[max_restarts]-3}" --no_python
