"""From a file to a classifier that is ready to use."""

import torch
from torch import nn

from lightning_utils import models
from lightning_utils._common.devices import seeded
from lightning_utils._common.errors import UsageError, WrongTypeError
from lightning_utils._common.files import AnyPath
from lightning_utils.binary.weights_file import WeightsFile
from lightning_utils.checkpoints.description import remember
from lightning_utils.checkpoints.networks import OwnNetwork
from lightning_utils.checkpoints.trained_on import marks_of
from lightning_utils.classifier.module import ImageClassifier
from lightning_utils.models.normalize import normalizes


def load_model(path: AnyPath, *, net: nn.Module | None = None, weights_only: bool = True) -> ImageClassifier:
    """Return the classifier in a checkpoint or a packed file, as it was validated: on the CPU, and in eval mode.

    It has the file's normalization and `class_names`, and its `prepare` makes an image into its input.

    Args:
        path: A path or a URL.
        net: A network to hold the weights. It is needed unless the file's is one of ours.
        weights_only: With False, the file may run any code.

    >>> from lightning.pytorch import Trainer
    >>> from PIL import Image
    >>> from lightning_utils import DigitsDataModule, TemplateCheckpoint
    >>> saver, quiet = TemplateCheckpoint("model.%.pt"), {"enable_progress_bar": False, "enable_model_summary": False}
    >>> trainer = Trainer(max_steps=1, callbacks=[saver], logger=False, **quiet)
    >>> trainer.fit(ImageClassifier(models.ConvNet(in_channels=1), 10), DigitsDataModule())
    >>> model = load_model("model.1.pt")
    >>> scores = model(model.prepare(Image.new("RGB", (40, 30)))[None])
    >>> model.class_names[scores.argmax()] in "0123456789"
    True
    """
    if not (net is None or isinstance(net, nn.Module)):
        raise WrongTypeError(f"`net` must be a network that has been built, got {net!r:.80}.")
    file = WeightsFile.read(path, weights_only).to_score()
    net = _built(file) if net is None else net
    file.load_without_normalization(net)
    if not file.shows_its_normalization:
        raise UsageError(
            f"{path} holds a network alone, and does not say how its images were normalized. Build the ImageClassifier "
            "with its `mean` and `std`, and load the file into its `net`, by `load_weights` or `load_packed`."
        )
    mean, std = (None if normalizes(net) else file.normalization) or (None, None)
    model = ImageClassifier(net, _count_of_classes(file, net), mean=mean, std=std)
    file.description.check_network(model, path)
    model._preparation = file.description.data
    remember(model, file.description, marks_of(model))
    return model.eval()


def _built(file: WeightsFile) -> nn.Module:
    described = file.description.networks.get("", {})
    kind = getattr(models, described["class"]) if described.get("class") in models.__all__ else None
    if not (isinstance(kind, type) and issubclass(kind, OwnNetwork)) or described["is_edited"]:
        raise UsageError(f"{file.path} does not name one of our networks as it is built. Pass its network as `net`.")
    with seeded(0, torch.device("cpu")):  # so that loading draws none of the user's random numbers
        return kind(**described["arguments"])


def _count_of_classes(file: WeightsFile, net: nn.Module) -> int:
    if file.description.data is not None:
        return len(file.description.data.class_names)
    if count := file.rest.get("hyper_parameters", {}).get("num_classes"):
        return count
    return len([weight for weight in net.parameters() if weight.ndim > 1][-1])
