"""A quick sample of the search over kills, and proof that it can fail."""

from functools import partial

import pytest

from lightning_utils.callbacks.checkpoint import resume
from tests.restarts import search
from tests.restarts.kills import Kill, in_real_processes

pytestmark = pytest.mark.filterwarnings("ignore:WeightStatistics has no logger", "ignore:.*has binary activations")


@pytest.mark.parametrize("seed", [*range(10), 925, 933])
def test_in_this_process(seed):
    assert search.try_seed(seed) is None


@pytest.mark.parametrize(("seed", "ranks"), [(1000, 1), (1001, 1), (1002, 2), (1003, 2)])
def test_under_real_signals(seed, ranks):
    assert search.try_seed(seed, partial(in_real_processes, ranks=ranks)) is None


def test_a_ranks_own_buffers_are_restored():
    """An attack reads BatchNorm's statistics, which DDP does not share inside a window or after a validation."""
    options = {"noise": "attack", "accumulate": 3, "average": "steps", "validation": "2 batches", "saver": "best"}
    assert not search.faults(options, [Kill(90), Kill(90), Kill(130)], partial(in_real_processes, ranks=2))


def test_a_bare_loader_goes_on_with_its_augmentation_on_two_ranks():
    assert not search.faults({"loader": "alone", "augment": "crops"}, [Kill(200)], partial(in_real_processes, ranks=2))


def test_an_average_does_not_replace_the_weights_before_the_start():
    assert not search.faults({"average": "steps", "precision": "64-true", "bits": "2 / 8 from start"}, [Kill(39)])


def test_a_mean_that_is_logged_twice_in_a_batch_rounds_as_in_the_unbroken_run():
    options = {"limit_train": "overfit", "loader": "plain, weighted", "noise": "numpy", "optimizer": "lbfgs"}
    assert not search.faults(options | {"module": "means"}, [Kill(285), Kill(8, "SIGTERM"), Kill(66)])


def test_a_fault_is_found_and_shrunk(monkeypatch):
    monkeypatch.setattr(resume, "restore_rank", lambda *args, **options: None)
    options, kills = {"noise": "dropout", "optimizer": "adam"}, [Kill(5), Kill(120, "SIGTERM")]
    assert any("weights" in line for line in search.faults(options, kills))
    assert search.shrink(options, kills, search.faults) == ({"noise": "dropout"}, [Kill(120)])
