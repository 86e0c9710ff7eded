"""Keep the copies that Lightning's averaging callbacks hold in step with the module's quantized inputs."""

import copy

from lightning.pytorch import LightningModule, Trainer
from torch.optim.swa_utils import AveragedModel

from lightning_utils.scheme.inputs import input_of, set_inputs
from lightning_utils.scheme.layout import weighted_layers


def give_averages_the_inputs(trainer: Trainer, module: LightningModule) -> None:
    """They load the module's keys, and swap their buffers with the module's by position."""
    layers = weighted_layers(module)
    kept = (each for callback in trainer.callbacks for each in vars(callback).values())  # type: ignore[attr-defined]
    for average in (each.module for each in kept if isinstance(each, AveragedModel)):
        pairs = [(layer, input_of(layers[name])) for name, layer in weighted_layers(average).items() if name in layers]
        set_inputs(average, {layer: copy.deepcopy(fixed) for layer, fixed in pairs if fixed or input_of(layer)})
