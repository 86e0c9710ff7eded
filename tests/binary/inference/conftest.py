import pytest
import torch

from lightning_utils.binary.inference import schedule, target


@pytest.fixture(params=[each.name for each in target.TARGETS])
def kernel(request, monkeypatch):
    if request.param not in target.available():
        pytest.skip(f"this CPU cannot run the {request.param} kernel")
    monkeypatch.setenv(target.SETTING, request.param)
    return request.param


@pytest.fixture
def three_parts(monkeypatch):
    """Even the least work is cut into three parts. Threads of torch would make the forked ranks of later tests hang."""
    monkeypatch.setattr(schedule, "_LEAST_WORK_FOR_A_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
