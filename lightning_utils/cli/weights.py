"""`--weights`: start from the weights in a file, or score them."""

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from lightning_utils._common.errors import MissingFileError, warn
from lightning_utils.binary.weights_file import WeightsFile
from lightning_utils.checkpoints.state import load_state
from lightning_utils.classifier import ImageClassifier
from lightning_utils.data import ImageDataModule
from lightning_utils.models import NormalizeByChannelMeanStd


def has_normalization(file: WeightsFile) -> bool:
    """Whether the file says how its images were normalized."""
    return any(key.endswith("normalize.mean") or key.rpartition(".")[2] == "mu" for key in file.state)


def load_into(model: LightningModule, file: WeightsFile, *, to_train: bool, is_mean_given: bool) -> None:
    """Load `file` into `model`. With `to_train`, real weights are preferred, and a head of another size is left out."""
    if is_overridden("configure_model", model):
        model.configure_model()
    target: nn.Module = model
    normalize = model.normalize if isinstance(model, ImageClassifier) else None
    if isinstance(normalize, NormalizeByChannelMeanStd) and not has_normalization(file):
        target = model.get_submodule("net")
        if not is_mean_given:
            (rank_zero_info if to_train else warn)(
                f"{file.path} holds no normalization, so the data's is used: {normalize.extra_repr()}. If the weights "
                "were trained with another, pass `--model.mean` and `--model.std`, or `null` to both for none."
            )
    state = (file.to_train() if to_train else file.to_score()).state
    if head := load_state(target, state, file.path, new_head=to_train):
        warn(f"{file.path} has no head of this size, so these are left out and start anew: {', '.join(head)}.")
    rank_zero_info(f"Loaded the weights in {file.path}")


class CompareData(Callback):
    """Warn, as `ckpt_path` does, if the file was trained on other classes or on the images that it is scored on."""

    def __init__(self, file: WeightsFile) -> None:
        self.stored = file.rest

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        data = getattr(trainer, "datamodule", None)
        if isinstance(data, ImageDataModule) and (state := self.stored.get(type(data).__qualname__)):
            data.load_state_dict(state)


class RequireCheckpoint(Callback):
    """Stop where Lightning finds no file for `--ckpt_path last`, and would evaluate untrained weights."""

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path is None:
            raise MissingFileError(
                "`--ckpt_path` led to no file. Give the checkpoint's path, or use a TemplateCheckpoint for `last`."
            )

    on_validation_start = on_predict_start = on_test_start
