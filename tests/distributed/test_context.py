import os
from datetime import timedelta
from unittest.mock import patch

import torch.distributed as dist

from pretrain.distributed.context import init_distributed
from pretrain.distributed.launch_env import launch_env
from tests import forks


def gather():
    with (
        init_distributed(launch_env(), timedelta(minutes=5)) as ctx,
        patch.object(dist, "isend", wraps=dist.isend) as sends,
    ):
        assert ctx.all_gather_floats([int(os.environ["RANK"]), 0.1]).tolist() == [[x, 0.1] for x in range(5)]
        assert sends.call_count == 3
        ctx.all_gather(None)


def test_five_ranks_gather_in_three_rounds():
    with forks.ranks(5, gather) as ranks:
        for rank in ranks:
            rank.ends_with(0)
