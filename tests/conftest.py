import logging
import os
import shutil
import signal

import pytest
import torch

from snugllm.system.console import StderrHandler
from tests.support.checkpoints import SMALL, save_random
from tests.support.gpus import RTX_4090


def pytest_configure():
    """A shell's background jobs ignore Ctrl-C, and so would every process that a test interrupts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # pytest configures logging, so notices would reach `caplog` alone, and not standard error.
    logging.getLogger("snugllm").addHandler(StderrHandler())
    logging.getLogger("snugllm").setLevel(logging.INFO)


def pytest_collection_modifyitems(items):
    interpreting = os.environ.get("TRITON_INTERPRET") == "1"
    for item in items:
        if bool(item.get_closest_marker("interpreter")) != interpreting:
            item.add_marker(pytest.mark.skip(reason="TRITON_INTERPRET=1 is for tests marked interpreter alone"))
        elif item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SNUG_CACHE_DIR", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(autouse=True)
def untuned(own_cache):
    """No test sees the tiles that the user or another test has tuned."""
    yield
    shutil.rmtree(own_cache, ignore_errors=True)


@pytest.fixture(autouse=True)
def propagating_logs():
    """A command that ran in this process has cut Snug's loggers off from the root's handlers."""
    logging.getLogger("snugllm").propagate = True


@pytest.fixture(params=[None, RTX_4090.shared_memory], ids=["uncapped", "capped"])
def shared_memory(request):
    """GPU tests run with the card's own limit, and again with an RTX 4090's."""
    return request.param


@pytest.fixture(scope="session")
def small_moe(tmp_path_factory):
    """The folder of a small Qwen3-MoE without a tokeniser. Tests that change it take a copy."""
    return save_random(SMALL["qwen3_moe"], tmp_path_factory.mktemp("small_moe"))
