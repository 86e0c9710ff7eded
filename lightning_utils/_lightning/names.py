"""The list of the private names, and the check that the installed Lightning has them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn

import lightning
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_utils._common.errors import WrongStateError
from lightning_utils._common.version import __version__

TESTED_VERSIONS = "2.6.1", "2.6.6"
# For each use: the Trainer's parts, and their names. After the name of a method that we wrap come its arguments.
NAMES = {
    "progress": {"fit_loop.epoch_loop": "batch_progress.current.processed"},
    "restarts": {
        "_checkpoint_connector": "_hpc_resume_path dump_checkpoint resume_start(checkpoint_path,weights_only)",
        "_signal_connector": "received_sigterm _sigterm_notifier_fn(signum,_) _slurm_sigusr_handler_fn(signum,_)",
        "fit_loop": "_last_train_dl_reload_epoch done epoch_progress on_advance_end() on_iteration_done on_run_end "
        "on_run_start() reset restarted_mid_epoch restarted_on_epoch_end run() setup_data",
        "fit_loop.epoch_loop": "_batches_that_stepped _broadcast_sigterm_tensor() _num_ready_batches_reached "
        "_results.result_metrics done on_advance_end(data_fetcher) on_run_start(data_fetcher) val_loop",
    },
}


def check_lightning(trainer: Trainer, use: str) -> None:
    """Raise unless Lightning has all the private names that this `use` needs."""
    entries = [(trainer, f"{part}.{name}") for part, names in NAMES[use].items() for name in names.split()]
    if use == "restarts":
        entries.append((ModelCheckpoint, "_find_last_checkpoints(self,trainer)"))  # type: ignore[arg-type]
    for owner, entry in entries:
        name, is_wrapped, arguments = entry.removesuffix(")").partition("(")
        path, _, last = name.rpartition(".")
        try:
            inspect.getattr_static(holder := attrgetter(path)(owner) if path else owner, last)
        except AttributeError:
            refuse_version(f"it has no `{name}`")
        if is_wrapped and not _takes(getattr(holder, last), arguments.replace(",", " ").split()):
            refuse_version(f"its `{name}` takes other arguments")


def _takes(method: Callable[..., Any], arguments: list[str]) -> bool:
    """Whether `method` takes so many arguments. A wrapper of somebody else's may take any."""
    parameters = inspect.signature(method).parameters.values()
    return len(parameters) == len(arguments) or any(each.kind is each.VAR_POSITIONAL for each in parameters)


def refuse_version(cause: str) -> NoReturn:
    """Raise the error for a Lightning whose insides have changed."""
    first, last = TESTED_VERSIONS
    raise WrongStateError(
        f"lightning_utils {__version__} cannot work with Lightning {lightning.__version__}: {cause}. It is tested with "
        f'Lightning {first} to {last}. Upgrade lightning_utils, or run: pip install "lightning<={last}"'
    )


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, a call of the object's method is one of `wrapper(method, ...)`."""
    earlier = vars(owner).get(name)
    setattr(owner, name, partial(wrapper, getattr(owner, name)))
    try:
        yield
    finally:
        delattr(owner, name)
        if earlier is not None:
            setattr(owner, name, earlier)
