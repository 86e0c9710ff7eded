"""Low-bit training's part in Lightning's checkpoints."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule

from lightning_utils.binary import QuantizedTraining
from lightning_utils.binary.training.distributed import gathered, placed_like
from lightning_utils.binary.training.plan import Plan
from lightning_utils.binary.training.record import KEY, Record, tensors_of
from lightning_utils.callbacks.module_hook import ModuleHook
from lightning_utils.callbacks.quantize.averaging import with_averaged_quantizers
from lightning_utils.checkpoints import description
from lightning_utils.scheme import inputs
from lightning_utils.scheme.layout import weighted_layers

UNAVERAGED = "current_model_state"  # where WeightAveraging keeps the weights that are being trained


def add_to_checkpoint(
    training: QuantizedTraining, checkpoint: dict[str, Any], keep_real: bool, averaging: dict[str, Any] | None
) -> None:
    """Bake the checkpoint's `state_dict`, say how, and put the latent weights beside it."""
    layers = training.layers or training._choose([])
    if training.layers is None and UNAVERAGED in checkpoint:
        for input in (input for input in layers.inputs if input.is_calibrated):
            input.fixed = None  # what the layer has is not the average
    state, record, scheme = training._saved(checkpoint["state_dict"], layers)
    if keep_real:
        state.update({key: placed_like(value, state[key]) for key, value in record.real.items() if key in state})
        scheme = {name: {**layer, "weights": None} for name, layer in scheme.items() if layer["input"]}
    checkpoint.update({"state_dict": state, KEY: replace(record, averaging=averaging).stored()})
    described = checkpoint.setdefault(description.KEY, description.Description.to_store(training.model).stored())
    if description.is_description(described):
        unselected = described["scheme"].keys() - set(record.selected) if keep_real else described["scheme"].keys()
        merged = {name: described["scheme"][name] for name in described["scheme"] if name in unselected}
        for name, layer in scheme.items():
            merged[name] = {part: note or merged.get(name, {}).get(part) for part, note in layer.items()}
        checkpoint[description.KEY] = {**described, "scheme": merged}


def keep_unaveraged_latent(training: QuantizedTraining, checkpoint: dict[str, Any]) -> None:
    """WeightAveraging goes on from these, so they must not be the baked copies of the module's state dict."""
    state = checkpoint[UNAVERAGED] = dict(checkpoint[UNAVERAGED])
    if training.layers:
        for weight in training.layers.weights:
            state.update({key: gathered(weight.parameter) for key in weight.keys if key in state})


def add_to_next_checkpoint(module: LightningModule, plan: Plan, record: Record, keep_real: bool) -> None:
    """After a run, apply `add_to_checkpoint` to the checkpoint being collected, once all other hooks have run."""

    def add_once(checkpoint: dict[str, Any]) -> None:
        hook.close()
        saved = record
        if UNAVERAGED in checkpoint:
            checkpoint[UNAVERAGED] = {**checkpoint[UNAVERAGED], **record.real}
            saved = with_averaged_quantizers(record)
        add_to_checkpoint(QuantizedTraining._of(module, plan, saved), checkpoint, keep_real, record.averaging)

    hook = ExitStack()
    hook.enter_context(ModuleHook(module, "on_save_checkpoint", after=add_once).installed())


def record_in(checkpoint: dict[str, Any], training: QuantizedTraining, is_fit: bool) -> Record | None:
    """The checkpoint's record or, for the evaluation of one that has none, the selection of the last run."""
    if KEY not in checkpoint:
        return None if is_fit or training.record is None else training.record.without_weights()
    record = Record.read({"state_dict": tensors_of(training.model), **checkpoint})
    consequence = "Training goes on with the present ones."
    if not is_fit:
        consequence = "Its selection of layers is used, and any latent weights in it get the present quantizer."
    training.plan.warn_of_changes(record, consequence)
    return replace(record, candidates=list(weighted_layers(training.model)))


def prepare_to_load(training: QuantizedTraining, checkpoint: dict[str, Any], is_fit: bool, keep_real: bool) -> None:
    """Give the checkpoint's states the latent weights where they are wanted, and make them and the module fit."""
    if "state_dict" not in checkpoint:  # FSDP2 has loaded it
        return
    record = training.record
    if record is not None and (is_fit or keep_real) and record.belongs_to(checkpoint["state_dict"]):
        checkpoint["state_dict"].update(record.real)
    if (
        record is not None
        and is_fit
        and record.options.get("activations") == training.plan.options().get("activations")
    ):
        # These go on from the record. The module keeps the buffers that it has, which an average has copied too.
        present = inputs.entries_in(tensors_of(training.model))
        modules = dict(training.model.named_modules(remove_duplicate=False))
        learned = {modules.get(name) for name in record.inputs}
        names = {name for name, module in modules.items() if module in learned}  # a layer may have several
        for key in checkpoint.keys() & {"state_dict", UNAVERAGED}:
            checkpoint[key] = inputs.without_inputs(checkpoint[key], names)
            for name in present.keys() & names:
                checkpoint[key].update(inputs.keyed(name, present[name]))
    # WeightAveraging would load its latent, unaveraged weights over the validated ones.
    if KEY in checkpoint and not is_fit and UNAVERAGED in checkpoint:
        checkpoint[UNAVERAGED] = checkpoint["state_dict"]
    training._put_inputs(checkpoint["state_dict"])
