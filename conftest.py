"""Keep the tests, and the docstrings' examples, off the network, the screen and the checkout."""

import functools
import gc
import os
import socket
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

os.environ.update(MPLBACKEND="Agg", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(__file__).parent / folder) for folder in ("tests/startup", ""))
gc.set_threshold(50_000)


def pytest_addoption(parser: pytest.Parser) -> None:
    """For `make quick`."""
    parser.addoption("--first-cases", action="store_true", help="run only the first case of a parametrized test")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Apply `--first-cases`."""
    if config.getoption("first_cases"):
        first: dict[str, pytest.Item] = {}
        for item in items:
            first.setdefault(item.nodeid.partition("[")[0], item)
        items[:] = first.values()


def pytest_configure(config: pytest.Config) -> None:
    """In pyproject.toml these filters would import torch before its threads are set, and forked ranks would hang."""
    config.addinivalue_line("filterwarnings", "error::lightning_utils.UsageWarning")
    config.addinivalue_line("filterwarnings", "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


def pytest_collection_finish() -> None:
    """Spare the tests what would take a tenth of their time.

    The garbage collector need not look at all that the imports have made, nor each Trainer at every installed package.
    """
    from lightning.fabric.utilities import registry

    gc.freeze()
    registry.entry_points = functools.cache(registry.entry_points)


@pytest.fixture(autouse=True, scope="session")
def _first_backward() -> None:
    """A forked child cannot run a backward pass if its parent ran the first one after `torch.export`."""
    import torch

    if "LIGHTNING_UTILS_SIMULATED" not in os.environ:  # that device must be registered before the first
        torch.ones(1, requires_grad=True).sum().backward()


@pytest.fixture(autouse=True)
def _isolated(monkeypatch: pytest.MonkeyPatch, tmp_path: Path, user_cache: Path) -> Iterator[None]:
    import matplotlib.pyplot as plt
    import torch

    from lightning_utils.callbacks.checkpoint import fallback

    resolve, environment = socket.getaddrinfo, dict(os.environ)

    def loopback_only(host: Any, *args: Any, **kwargs: Any) -> Any:
        if host not in (None, "localhost", "127.0.0.1", "::1"):
            pytest.fail(f"A test tried to reach {host}.")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setattr(fallback, "_FREE_SECONDS", float("inf"))  # or a busy machine would save an older state
    monkeypatch.chdir(tmp_path)
    os.environ.update(no_proxy="*", NO_PROXY="*", XDG_CACHE_HOME=str(user_cache.parent))
    torch.manual_seed(0)
    yield
    plt.close("all")
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(autouse=True)
def _files_for_docstrings(request: pytest.FixtureRequest, _isolated: None) -> None:
    """Give the examples of the DataModules tiny copies of the datasets that they name."""
    if isinstance(request.node, pytest.DoctestItem) and request.node.name.endswith("DataModule"):
        from tests.data import formats

        for files in (formats.mnist, formats.cifar10, formats.cifar100, formats.svhn):
            formats.write("data", files())
        formats.write("data/tiny-imagenet-200", formats.tiny_imagenet())
        formats.write("data/eth80", formats.eth80())
        formats.write("photos", formats.class_folders())
        warnings.filterwarnings("ignore", ".*is not the official")


@pytest.fixture
def user_cache(tmp_path: Path) -> Path:
    """What stands in for our folder in the user's cache. It lies beside the test's own folder."""
    return tmp_path.with_name(f"{tmp_path.name}-cache") / "lightning_utils"


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Skip what needs a GPU where there is none."""
    import torch

    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def samples() -> Path:
    """The folder of real datasets."""
    if not (folder := os.environ.get("LIGHTNING_UTILS_SAMPLES")):
        pytest.skip("set LIGHTNING_UTILS_SAMPLES to a folder that holds the six datasets' archives")
    return Path(folder)


@pytest.fixture(scope="session")
def whole_cifar10() -> Path:
    """The folder of all of CIFAR-10."""
    if not (folder := os.environ.get("LIGHTNING_UTILS_CIFAR10")):
        pytest.skip("set LIGHTNING_UTILS_CIFAR10 to a folder that holds all of CIFAR-10")
    return Path(folder)


@pytest.fixture(scope="session")
def cache(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Where the real datasets are decoded to."""
    return tmp_path_factory.mktemp("cache")
