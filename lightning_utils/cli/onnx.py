"""`export` to an ONNX file, which holds the network as well as its weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_utils._common.errors import warn
from lightning_utils.binary import export_onnx
from lightning_utils.cli import supply, weights
from lightning_utils.cli.application import Application
from lightning_utils.data.preparation import KEY, Preparation
from lightning_utils.models import NormalizeByChannelMeanStd


class _ReadyToPredict(Application):
    """Builds the model as `predict --images` does, for one black image, and stops there."""

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        """Make no Trainer: none is needed, and the run's devices may be absent here."""

    def find_images(self, preparation: Preparation) -> Sequence[Tensor]:
        self.preparation = preparation
        return [torch.zeros(preparation.dims, dtype=torch.uint8)]

    def after_instantiate_classes(self) -> None:
        supply.check_model_suits_data(self.model, self.datamodule)
        weights.load_into(self.model, self.file, to_train=False, is_mean_given="model.mean" in self.given)  # type: ignore[arg-type]
        self.subcommand = None  # Lightning then runs nothing


def write(checkpoint: str, path: str, options: Sequence[str]) -> None:
    """Export the network that the `options` of `predict` describe, with the weights in `checkpoint`."""
    built = _ReadyToPredict(["predict", *options, "--weights", checkpoint, "--images", "."])
    built.run(from_python=True)
    model: nn.Module = built.model
    preparation, image = built.preparation, built.datamodule.dataset_test[0][0]
    if preparation.normalization is not None:
        mean, std = (torch.tensor(values).expand(preparation.dims[0]) for values in preparation.normalization)
        model = nn.Sequential(NormalizeByChannelMeanStd(mean, std), model)
    if preparation.test_transforms is not None:
        warn(f"The file cannot hold the run's {preparation.test_transforms}. Apply that to its input.")
    if preparation.eval_crops > 1:
        warn(f"The run scored {preparation.eval_crops} views of each image. The file scores the one it gets.")
    needed = {name: getattr(preparation, name) for name in ("dims", "decoding", "eval_crops", "test_transforms")}
    example = image[:1] if preparation.eval_crops > 1 else image[None]
    export_onnx(model, example, path, class_names=preparation.class_names, metadata={KEY: needed})
