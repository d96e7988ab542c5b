import functools
import gc
import os

import pytest
from hypothesis import HealthCheck, settings
from loguru import logger

# Tiny models gain nothing from threads, and test processes run side by side. Set before torch is imported.
os.environ["OMP_NUM_THREADS"] = "1"
pytest.register_assert_rewrite("tests.jobs", "tests.forks")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


# Workers take files in this order. The first needs CPU Adam, which a new environment takes over a minute to compile,
# and the next ones don't. Then come the longest, so that the workers finish together.
FIRST = (
    "training/test_resume.py",
    "data/",
    "model/",
    "training/test_splits.py",
    "training/test_stopping.py",
    "training/test_trouble.py",
    "tasks/",
    "commands/",
    "launch/",
    "training/",
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # imports make a million objects and no garbage
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    def place(item):
        return next((n for n, start in enumerate(FIRST) if item.nodeid.startswith(f"tests/{start}")), len(FIRST))

    items.sort(key=place)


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


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRETRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def git_asked_once():
    from tests import git_once

    git_once.install()


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Spares the garbage collector the libraries' objects, which take it half a second each time."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def log():
    """The messages that are logged in this process."""
    messages = []
    sink = logger.add(lambda line: messages.append(line.record["message"]))
    yield messages
    logger.remove(sink)
