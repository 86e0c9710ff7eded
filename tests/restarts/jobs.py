"""Small training jobs, each described by a dict of options, and what one ends with."""

import os
import random
from datetime import timedelta
from functools import partial

import numpy as np
import schedulefree
import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch import callbacks as stock
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader, Dataset, Subset, WeightedRandomSampler
from torchvision import transforms
from torchvision.transforms import v2

import lightning_utils as lu
from lightning_utils import binary, schedules
from lightning_utils.attacks import PGD
from lightning_utils.data import Cutout
from tests.methods import Clipped

# For each option, its values. The first is the plainest, and what a job has that leaves the option out.
OPTIONS = {
    "limit": ["epochs", "steps", "steps in an epoch", "both", "both, epochs first"],
    "saver": ["step", "2 steps", "3 steps", "epoch", "2 epochs", "time", "best", "best by steps", "after validation"],
    "keep": ["all", "newest", "two", "last", "link"],
    "second_saver": [None, "step", "3 steps", "epoch", "best", "weights"],
    "on_exception": [False, True],
    "validation": ["epoch", "none", "each batch", "2 batches", "3 batches", "2 epochs", "7 steps", "limited"],
    "sanity": [0, 1],
    "accumulate": [1, 2, 3, "scheduled"],
    "limit_train": [1.0, 3, 0.8, "overfit"],
    "data": ["plain", "drop_last", "unshuffled", "transforms", "reloaded", "fold"],
    "loader": [None, "alone", "plain", "plain, own generator", "plain, weighted", "two plain"],
    "augment": [None, "crops", "colours", "policies", "mixing", "per image"],
    "noise": [None, "dropout", "numpy", "attack"],
    "method": [None, "XNOR", "LearnedScale", "IRNet", "ReCU", "Ternary", "BitNet", "start", "Bop"],
    "optimizer": ["sgd", "adam", "nadam", "rmsprop", "adagrad", "lbfgs", "schedule-free"],
    "module": [None, "means", "manual", "two optimizers", "uncounted"],
    "schedule": [None, "cosine", "epoch", "step", "one cycle", "plateau", "plateau by validation"],
    "average": [None, "steps", "epochs"],
    "stop": [None, "early", "early, later", "threshold"],
    "other": [None, "best", "statistics", "robustness", "timer"],
    "precision": ["32-true", "bf16-mixed", "64-true", "bf16-true"],
    "bits": [None, "4 / 4", "2 / 8 from start", "weights", "signs", "own inputs"],
}
LIMITS = {
    "epochs": {"max_epochs": 3},
    "steps": {"max_steps": 10, "max_epochs": -1},
    "steps in an epoch": {"max_steps": 7, "max_epochs": -1},
    "both": {"max_steps": 8, "max_epochs": 3},
    "both, epochs first": {"max_steps": 99, "max_epochs": 3},
}
VALIDATION = {
    "epoch": {},
    "none": {"limit_val_batches": 0},
    "each batch": {"val_check_interval": 1},
    "2 batches": {"val_check_interval": 2},
    "3 batches": {"val_check_interval": 3},
    "2 epochs": {"check_val_every_n_epoch": 2},
    "7 steps": {"val_check_interval": 7, "check_val_every_n_epoch": None},
    "limited": {"limit_val_batches": 1},
}
BEST = {"monitor": "val_loss", "save_top_k": 2}
SAVERS = {
    "step": {"every_n_train_steps": 1},
    "2 steps": {"every_n_train_steps": 2},
    "3 steps": {"every_n_train_steps": 3},
    "epoch": {"unit": "epoch"},
    "2 epochs": {"every_n_epochs": 2},
    "time": {"train_time_interval": timedelta(milliseconds=5)},
    "best": BEST,
    "best by steps": {**BEST, "every_n_train_steps": 2},
    "after validation": {"save_on_train_epoch_end": False},
    "weights": {"every_n_train_steps": 2, "save_weights_only": True},
}
PLATEAU = partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.5, factor=0.5)
SCHEDULES = {
    None: {},
    "cosine": {"lr_scheduler": schedules.CosineSchedule()},
    "epoch": {"lr_scheduler": partial(lr_scheduler.StepLR, step_size=1, gamma=0.5)},
    "step": {"lr_scheduler": partial(lr_scheduler.ExponentialLR, gamma=0.9), "lr_interval": "step"},
    "one cycle": {"lr_scheduler": partial(lr_scheduler.OneCycleLR, max_lr=0.1, cycle_momentum=False, total_steps=99)},
    "plateau": {"lr_scheduler": PLATEAU},
    "plateau by validation": {"lr_scheduler": PLATEAU, "lr_interval": "step"},
}
AUGMENTATIONS = {
    None: True,
    "crops": [v2.RandomCrop(4, 1, padding_mode="reflect"), v2.RandomResizedCrop(4), v2.RandomAffine(20), Cutout(2)],
    "colours": [v2.ColorJitter(0.4, 0.4), v2.RandomApply([v2.GaussianBlur(3)]), v2.GaussianNoise(), v2.RandomErasing()],
    "policies": [v2.RandomChoice([v2.TrivialAugmentWide(), v2.RandAugment(), v2.AutoAugment()])],
    "mixing": [v2.RandomHorizontalFlip(), v2.RandomChoice([v2.MixUp(), v2.CutMix()])],
    "per image": [v2.RandomVerticalFlip(), v2.RandomPerspective()],
}
BITS = {
    "4 / 4": {"weights": 4, "activations": 4},
    "2 / 8 from start": {"weights": {"net.1": 8, "*": 2}, "activations": 8, "start": 0.4},
    "weights": {"weights": 3},
    "signs": {"weights": 1, "activations": binary.BinaryActivation(channels=8)},
    "own inputs": {"activations": Clipped()},
}
STOPS = {"early": {"min_delta": 9, "patience": 1}, "threshold": {"stopping_threshold": 9}}
STOPS["early, later"] = STOPS["early"]


def draw_job(generator):
    """About half of the options are left out."""
    return {name: generator.choice(values[1:]) for name, values in OPTIONS.items() if generator.random() < 0.5}


class Noise(nn.Module):
    def forward(self, x):
        return x * (1 + self.training * (np.random.rand() + random.random()) / 4)


class Jittered(Dataset):
    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image, label = self.images[index]
        return image * torch.rand(()), label


class Classifier(lu.ImageClassifier):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        is_of_two_loaders = not isinstance(batch[0], torch.Tensor)
        return [torch.cat(parts) for parts in zip(*batch, strict=True)] if is_of_two_loaders else batch


class Means(Classifier):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("mean_loss", loss, on_step=False, on_epoch=True, batch_size=len(batch[0]), sync_dist=True)
        return loss


class Manual(Classifier):
    """It accumulates by itself, also across the end of an epoch."""

    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        for place, optimizer in enumerate(
            self.optimizers() if len(self.trainer.optimizers) > 1 else [self.optimizers()]
        ):
            if place or batch_idx % 2:
                self.take_step(optimizer)
                optimizer.zero_grad()

    def take_step(self, optimizer):
        optimizer.step()


class TwoOptimizers(Manual):
    def configure_optimizers(self):
        return [self._make_optimizer(part.parameters()) for part in (self.net[:-1], self.net[-1])]


class Uncounted(Manual):
    def take_step(self, optimizer):
        optimizer.optimizer.step()


MODULES = {None: Classifier, "means": Means, "manual": Manual, "two optimizers": TwoOptimizers, "uncounted": Uncounted}
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "adam": partial(torch.optim.Adam, lr=0.05),
    "nadam": partial(torch.optim.NAdam, lr=0.05),
    "rmsprop": partial(torch.optim.RMSprop, lr=0.01, momentum=0.5),
    "adagrad": partial(torch.optim.Adagrad, lr=0.05),
    "lbfgs": partial(torch.optim.LBFGS, lr=0.1, max_iter=2, history_size=3),
    "schedule-free": partial(schedulefree.AdamWScheduleFree, lr=0.05),
}


class EpochAverage(stock.WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


class Job:
    """All that one start of a job builds, as its command would."""

    def __init__(self, options, folder):
        self.options = {name: values[0] for name, values in OPTIONS.items()} | options
        vars(self).update(self.options)
        # Nothing can follow a score before its first validation.
        self._drop_what_cannot_go_together()
        self.has_score = self.validation not in ("none", "2 epochs", "7 steps")
        seed_everything(0, verbose=False)
        self.model, self.datamodule = self._model(), self._data()
        self.savers = [self._saver(f"{folder}/a.%.pt", self.saver, self.keep, self.on_exception)]
        if self.second_saver:
            self.savers.append(self._saver(f"{folder}/b.%.pt", self.second_saver, "all", False))
        self.callbacks = list(self._callbacks(folder))

    def _drop_what_cannot_go_together(self):
        if self.module in ("manual", "two optimizers", "uncounted"):
            self.accumulate, self.schedule, self.method = 1, None, self.method if self.module == "manual" else None
            self.optimizer = "sgd" if self.optimizer == "lbfgs" else self.optimizer
        if self.module in ("two optimizers", "uncounted") or self.optimizer == "lbfgs":
            self.bits = None
        if self.module == "uncounted":  # Lightning would never reach `max_steps`, or update an average
            self.limit, self.average = "epochs", None
        if self.module == "two optimizers" and self.optimizer == "schedule-free":
            self.optimizer = "adam"
        if self.optimizer == "lbfgs":  # it takes one group, and no accumulation
            self.method, self.accumulate = None, 1
        if self.loader and self.loader != "alone":
            self.augment = None

    def _loaders(self):
        data, size = self.datamodule, self.datamodule.batch_size
        if self.loader is None:
            return [data]
        if self.loader == "alone":
            return data.train_dataloader(), data.val_dataloader()
        images, generator = Jittered(data.dataset_train), torch.Generator().manual_seed(3)
        options = {"shuffle": self.data != "unshuffled", "drop_last": self.data == "drop_last"}
        if self.loader == "plain, own generator":
            options["generator"] = generator
        elif self.loader == "plain, weighted":
            options |= {"shuffle": False, "sampler": WeightedRandomSampler(range(1, len(images) + 1), len(images))}
        plain = DataLoader(images, size, **options)
        if self.loader == "two plain":
            plain = [plain, DataLoader(Subset(images, range(16)), size, shuffle=True)]
        return plain, DataLoader(data.dataset_val, size)

    def _model(self):
        noise = {"dropout": nn.Dropout(0.3), "numpy": Noise()}.get(self.noise, nn.Identity())
        hidden = nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Tanh(), noise, nn.Linear(8, 8), nn.Tanh()
        can_schedule = self.validation != "none" or "plateau" not in str(self.schedule)
        return MODULES[self.module](
            nn.Sequential(nn.Flatten(), *hidden, nn.Linear(8, 2)),
            2,
            optimizer=partial(binary.Bop, adaptivity=0.3) if self.method == "Bop" else OPTIMIZERS[self.optimizer],
            attack=PGD(0.1, steps=1) if self.noise == "attack" else None,
            **SCHEDULES[self.schedule if can_schedule else None],
        )

    def _data(self):
        """Five batches an epoch, of which the last is short."""
        options = {
            "fold": {"fold": (1, 4), "val_split": None},
            "drop_last": {"drop_last": True},
            "unshuffled": {"shuffle": False},
            "transforms": {
                "train_transforms": transforms.Compose([transforms.RandomHorizontalFlip(), transforms.ToTensor()])
            },
        }.get(self.data, {})
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        images = torch.rand(52, 1, 4, 4, generator=torch.Generator().manual_seed(0))
        sizes = {"val_split": 12, "test_split": 2, "batch_size": 8 // ranks}
        augment = AUGMENTATIONS[None if self.data == "transforms" else self.augment]
        return lu.TensorDataModule(images, torch.arange(52) % 2, augment=augment, **{**sizes, **options})

    def _saver(self, template, kind, keep, on_exception):
        options = SAVERS["step" if "best" in kind and self.validation == "none" else kind]
        if "monitor" in options:
            kept = {"newest": {"save_top_k": 1}, "last": {"save_last": True}, "link": {"save_last": True}}
        else:
            kept = {"newest": {"keep_last": 1}, "two": {"keep_last": 2}, "link": {"save_last": "link"}}
            kept["last"] = {"save_last": True, "keep_last": 1}
        return lu.TemplateCheckpoint(template, **{**options, **kept.get(keep, {})}, save_on_exception=on_exception)

    def _callbacks(self, folder):
        if self.bits and self.method != "Bop":
            yield lu.Quantize(**BITS[self.bits])
        elif self.method in ("XNOR", "Bop"):
            yield lu.BinarizeWeights(layers="net.5" if self.method == "Bop" else None)
        elif self.method == "start":
            yield lu.BinarizeWeights(start=0.4, quantizer=binary.LearnedScaleQuantizer())
        elif self.method:
            yield lu.BinarizeWeights(quantizer=getattr(binary, f"{self.method}Quantizer")())
        if self.average:
            kind = EpochAverage if self.average == "epochs" else stock.WeightAveraging
            yield kind(avg_fn=swa_utils.get_ema_avg_fn(0.7))
        if self.accumulate == "scheduled":
            yield stock.GradientAccumulationScheduler({0: 1, 1: 3, 2: 2})
        if self.stop and self.validation != "none":
            yield stock.EarlyStopping("val_loss", **STOPS[self.stop])
        if self.other == "best" and self.has_score:
            yield stock.ModelCheckpoint(f"{folder}/stock", monitor="val_loss")
        elif self.other == "statistics":
            yield lu.WeightStatistics(2)
        elif self.other == "robustness":
            yield lu.AdversarialEvaluation(PGD(0.1, steps=1))
        elif self.other == "timer":
            yield stock.Timer("01:00:00:00")

    def fit(self, before=(), between=(), after=(), **options):
        """Run it, with more callbacks before all others, between the savers, and after all."""
        self.trainer = Trainer(
            callbacks=[*before, *self.callbacks, self.savers[0], *between, *self.savers[1:], *after],
            accelerator="cpu",
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=self.sanity,
            accumulate_grad_batches=1 if self.accumulate == "scheduled" else self.accumulate,
            **({"overfit_batches": 3} if self.limit_train == "overfit" else {"limit_train_batches": self.limit_train}),
            reload_dataloaders_every_n_epochs=int(self.data == "reloaded"),
            min_epochs=2 if self.stop == "early, later" else None,
            precision=self.precision,
            **{**LIMITS[self.limit], **VALIDATION[self.validation], **options},
        )
        self.trainer.fit(self.model, *self._loaders(), ckpt_path="last")
        return self

    def result(self):
        """What the promise covers. The files come apart, since the clock or a kill may have triggered some."""
        trainer = self.trainer
        ranking = [saver for saver in trainer.checkpoint_callbacks if getattr(saver, "monitor", None)]
        return {
            "weights": self.model.state_dict(),
            "optimizer": [optimizer.state_dict() for optimizer in trainer.optimizers],
            "means": {name: x for name, x in trainer.callback_metrics.items() if name.startswith("mean_")},
            "schedule": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            "steps": trainer.global_step,
            "best score": [saver.best_model_score for saver in ranking],
            "best file": [os.path.basename(saver.best_model_path) for saver in ranking if saver in self.savers],
            "files": [_files_of(saver.dirpath, prefix) for saver, prefix in zip(self.savers, "ab", strict=False)],
        }


def _files_of(folder, prefix):
    names = sorted(name for name in os.listdir(folder) if name.lstrip(".").startswith(prefix))
    loaded = {name: torch.load(os.path.join(folder, name), weights_only=True) for name in names}
    return {name: {key: each.get(key) for key in ("global_step", "state_dict")} for name, each in loaded.items()}


def differences(actual, expected, path=""):
    """The places at which two results are not the same, bit for bit."""
    if isinstance(expected, dict | list | tuple) and type(actual) is type(expected):
        one, other = (x if isinstance(x, dict) else dict(enumerate(x)) for x in (actual, expected))
        if one.keys() != other.keys():
            return [f"{path}: {list(one)} for {list(other)}"]
        return [found for key in other for found in differences(one[key], other[key], f"{path}/{key}")]
    if isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
        return [] if torch.equal(actual, expected) else [path]
    return [] if actual == expected else [f"{path}: {actual} for {expected}"]
