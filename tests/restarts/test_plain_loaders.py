"""A plain DataLoader goes on in mid-epoch with the samples that remain."""

from contextlib import suppress
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler, SubsetRandomSampler
from torchmetrics import SumMetric

from lightning_utils import TemplateCheckpoint
from tests.helpers import TWO_RANKS, Stranger, trainer
from tests.restarts.test_clusters import Killed, at


class Numbers(Dataset):
    def __init__(self):
        self.reads = 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.reads += 1
        return torch.full((2,), index / 40), index % 2, index


class Seen(Callback):
    def on_train_batch_end(self, run, module, outputs, batch, index):
        with open("seen", "a") as file:
            print(*batch[2].view(-1).tolist(), file=file)


def seen(loader, *callbacks, **options):
    """The numbers of the samples that one start trains on."""
    seed_everything(0, verbose=False)
    Path("seen").write_text("")
    with suppress(Killed, torch.multiprocessing.ProcessRaisedException):
        trainer(Seen(), *callbacks, **options).fit(
            Stranger(nn.Linear(2, 2)), loader, ckpt_path="last" if callbacks else None
        )
    return [int(number) for number in Path("seen").read_text().split()]


def saver():
    return TemplateCheckpoint("%.pt", every_n_train_steps=1, keep_last=1)


def generator():
    return torch.Generator().manual_seed(1)


LOADERS = {
    "shuffled": lambda: DataLoader(Numbers(), 8, shuffle=True),
    "subset": lambda: DataLoader(Numbers(), 4, sampler=SubsetRandomSampler(range(5, 25))),
    "drawn as it goes": lambda: DataLoader(Numbers(), 16, sampler=RandomSampler(range(40), True, 80, generator())),
    "workers": lambda: DataLoader(Numbers(), 8, shuffle=True, num_workers=1, generator=generator()),
}


@pytest.mark.filterwarnings("ignore:.*workers start anew")
@pytest.mark.parametrize("kind", LOADERS)
def test_the_order_is_that_of_a_run_without_the_callback(kind):
    parts = [seen(LOADERS[kind](), saver(), at(step), max_epochs=3) for step in (2, 5, 8, 99)]
    assert all(parts)
    assert [number for part in parts for number in part] == seen(LOADERS[kind](), max_epochs=3)


def test_a_sampler_that_lightning_wraps_for_two_ranks_keeps_its_generator():
    def loader():
        return DataLoader(Numbers(), 4, sampler=SubsetRandomSampler(range(32), generator()))

    parts = [seen(loader(), saver(), at(step), max_epochs=2, **TWO_RANKS) for step in (6, 99)]
    whole = seen(loader(), max_epochs=2, **TWO_RANKS)
    assert sorted(parts[1]) == sorted(whole[-16:])


def test_what_was_served_is_not_read_again_and_the_users_loader_is_unchanged():
    seen(LOADERS["shuffled"](), saver(), at(3))
    before = dict(vars(loader := LOADERS["shuffled"]()))
    assert len(seen(loader, saver())) == loader.dataset.reads == 16
    assert vars(loader)["batch_sampler"] is before["batch_sampler"]


@pytest.mark.parametrize(("sizes", "ranks"), [((8, 3), {}), ((3, 16), {}), ((4, 6), TWO_RANKS)])
def test_another_batch_size_serves_the_rest_once(sizes, ranks):
    first, rest = (
        seen(DataLoader(Numbers(), size, shuffle=True), saver(), at(step), **ranks)
        for size, step in zip(sizes, (2, 99), strict=True)
    )
    assert len(first) == 2 * sizes[0] * ranks.get("devices", 1)
    assert sorted(first + rest) == list(range(40))


def test_an_epochs_mean_and_metric_cover_all_its_batches():
    class Logging(Stranger):
        def __init__(self):
            super().__init__(nn.Linear(2, 2))
            self.total = SumMetric()

        def training_step(self, batch, batch_idx):
            self.total.update(batch[2])
            self.log("total", self.total, on_step=False, on_epoch=True)
            for name in ("mean", "max", "sum"):
                value = getattr(batch[2].float(), name)()
                self.log(name, value, on_step=False, on_epoch=True, reduce_fx=name, batch_size=len(batch[2]))
            return super().training_step(batch, batch_idx)

    for step in (1, 3, 99):
        with suppress(Killed):
            (run := trainer(saver(), at(step))).fit(Logging(), DataLoader(Numbers(), 7, shuffle=True), ckpt_path="last")
    assert {name: float(x) for name, x in run.callback_metrics.items()} == {
        "total": 780,
        "mean": 19.5,
        "max": 39,
        "sum": 780,
    }
