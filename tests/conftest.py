import functools

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@functools.cache
def hub_problem():
    from pretrain import hub

    return hub.problem()


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and hub_problem():
        pytest.skip(f"needs the Hugging Face hub: {hub_problem()}")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
