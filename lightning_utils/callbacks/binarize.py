"""Binary-weight training for any LightningModule."""

from contextlib import nullcontext, suppress
from typing import Any, get_args

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_utils._requirements import refuse_mixed_imports
from lightning_utils.binary.centring import Centring
from lightning_utils.binary.forward import BinaryForward, attach
from lightning_utils.binary.latent import LatentWeights, rules_by_key
from lightning_utils.binary.rule import Filters, GradientRule, Rule, find_filters
from lightning_utils.binary.selection import NothingSelected, as_patterns, binary_layers, weight_of, weighted_layers
from lightning_utils.callbacks.module_hook import ModuleHook
from lightning_utils.checkpoints.formats import Format

STATE_KEY = "binarize_weights"
STATE = Format("The checkpoint's BinarizeWeights state")


class BinarizeWeights(Callback):
    """Train with binary weights, as XNOR-Net's Binary-Weight-Network (Rastegari et al., 2016).

    Forward and backward passes use `sign(w) * alpha`, and the optimizer updates the real weights `w`.
    After `fit`, and in a checkpoint's `state_dict`, the weights are binary. The real ones are kept
    beside them, for resuming and for `restore`. A Trainer takes one such callback, with all the `layers`.

    Args:
        layers: Module names or globs. By default, every trainable convolution and Linear layer but the
            first and the last.
        exclude: Module names or globs to leave real.
        binary_first: Let the default selection include its first layer.
        binary_last: Let the default selection include its last layer.
        scale: Multiply the signs by each filter's mean magnitude. With False the weights are -1 and 1.
        mean_center: Before each step, subtract the real weights' mean over the input channels.
        clamp: Before each step, clamp the real weights to [-1, 1].
        gradient: The factor on the gradient. "normalized" is XNOR-Net's at unit size, so that learning
            rates keep their meaning; "xnor" and "xnor_sgd" are its authors' sizes; "ste" is the clipped
            straight-through estimator.
        keep_real: Leave the real weights in the model and in the `state_dict`. They then need this
            callback, or `binarized`, to score as validated.
    """

    def __init__(
        self,
        *,
        layers: str | list[str] | tuple[str, ...] | None = None,
        exclude: str | list[str] | tuple[str, ...] = (),
        binary_first: bool = False,
        binary_last: bool = False,
        scale: bool = True,
        mean_center: bool = True,
        clamp: bool = True,
        gradient: GradientRule = "normalized",
        keep_real: bool = False,
    ) -> None:
        if gradient not in get_args(GradientRule):
            raise ValueError(f"`gradient` must be one of {get_args(GradientRule)}, got {gradient!r}.")
        self.keep_real = bool(keep_real)
        self._selection_options: dict[str, Any] = {
            "layers": None if layers is None else as_patterns(layers),
            "exclude": as_patterns(exclude),
            "binary_first": bool(binary_first),
            "binary_last": bool(binary_last),
        }
        self._rule_options: dict[str, Any] = {
            "scale": bool(scale),
            "mean_center": bool(mean_center),
            "clamp": bool(clamp),
            "gradient": str(gradient),
        }
        # What outlives a run.
        self._selected: list[str] = []
        self._selected_among: list[str] = []
        self._centring = Centring()
        self._latent = LatentWeights({}, {})
        self._announced = ""
        # What lasts for one run.
        self._forwards: dict[str, BinaryForward] = {}
        self._hooks: list[ModuleHook | RemovableHandle] = []
        self._continues = self._owes_binary = False
        self._warned_of_idle = False

    def restore(self, model: nn.Module) -> None:
        """Put the real weights back into the model that `fit` left binary."""
        if self._forwards or self.keep_real:
            return
        if not self._latent.belong_to(model.state_dict()):
            cause = (
                "the real weights that it kept do not binarize to this model's present weights"
                if self._latent.real
                else "it has not trained in this process (`ddp_spawn` and `ddp_notebook` train in others)"
            )
            raise RuntimeError(
                f"BinarizeWeights cannot restore: {cause}. A checkpoint has them: "
                f"`model.load_state_dict(torch.load(path)[{STATE_KEY!r}]['real'], strict=False)`."
            )
        self._latent.put_real(model)

    # Attaching and detaching

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_mixed_imports(self, trainer)
        if isinstance(trainer.strategy, FSDPStrategy | DeepSpeedStrategy | ModelParallelStrategy):
            raise ValueError(
                f"BinarizeWeights cannot work under {type(trainer.strategy).__name__}, which shards the "
                'filters or keeps its own master weights. Use DDP: `strategy="ddp"`.'
            )
        self._continues = False
        self._hooks = [
            ModuleHook(pl_module, "on_save_checkpoint", after=self._save),
            ModuleHook(pl_module, "on_load_checkpoint", before=self._load),
        ]
        if stage == "fit":
            self._warned_of_idle = False
            self._continues = self._owes_binary = self._latent.belong_to(pl_module.state_dict())
            if self._owes_binary:
                self._latent.put_real(pl_module)
            else:
                self._centring = Centring()
            # The Tuner trains without callbacks, before the stage starts.
            if any(isinstance(callback, BatchSizeFinder | LearningRateFinder) for callback in trainer.callbacks):  # type: ignore[attr-defined]
                built_late = is_overridden("configure_model", pl_module) or is_overridden("setup", pl_module)
                with suppress(ValueError) if built_late else nullcontext():
                    self._attach(pl_module, reuse=False)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._attach(pl_module, reuse=False)
        self._announce(pl_module)
        if all(find_filters(weight_of(forward.layer)) for forward in self._forwards.values()):
            rank_zero_warn(
                "The model's weights are already binary, and BinarizeWeights has no real ones for them, so "
                "training starts from the binary values. To go on from the real weights, use the same "
                "callback again or pass `ckpt_path`."
            )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._attach(pl_module, reuse=True)
            self._announce(pl_module)

    on_test_start = on_predict_start = on_validation_start

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._owes_binary = True
        self._finish(pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish(pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish(pl_module)

    def _attach(self, model: nn.Module, reuse: bool) -> None:
        available = weighted_layers(model)
        if not (reuse and self._selected and self._selected_among == list(available)):
            # A layer that has trained as binary stays so, also if it is frozen now.
            trained = self._selected if self._continues else []
            with suppress(NothingSelected) if trained else nullcontext():
                trained = [*trained, *binary_layers(model, **self._selection_options)]
            self._selected = [name for name in available if name in trained]
            self._selected_among = list(available)
        for forward in self._forwards.values():
            forward.remove()
        self._forwards = attach(model, self._rules(model, self._selected))

    def _rules(self, model: nn.Module, names: list[str], **options: Any) -> dict[str, Rule]:
        options = {**self._rule_options, **options}
        return {name: Rule(Filters.of(model.get_submodule(name)), **options) for name in names}

    def _binary_rules(self, model: nn.Module) -> dict[str, Rule]:
        """The rules, by state-dict key, of the selected layers that compute with binary weights."""
        idle = self._centring.still_idle(self._forwards)
        available = weighted_layers(model)
        names = [name for name in self._selected if name in available and name not in idle]
        return rules_by_key(model, self._rules(model, names))

    def _finish(self, model: nn.Module) -> None:
        if self._owes_binary:
            self._latent = LatentWeights.copied_from(model, self._binary_rules(model))
            self._owes_binary = False
            if not self.keep_real:
                self._latent.put_binary(model)
        for attached in [*self._forwards.values(), *self._hooks]:
            attached.remove()
        self._forwards, self._hooks = {}, []

    def _announce(self, model: nn.Module) -> None:
        real = [name for name in self._selected_among if name not in self._forwards]
        lines = [f"Binary weights in: {', '.join(self._forwards)}", f"Real weights in: {', '.join(real) or 'none'}"]
        narrow = [name for name, f in self._forwards.items() if not f.rule.centres(weight_of(f.layer))]
        if narrow and self._rule_options["mean_center"]:
            lines.append(f"Not centred, with one or two input channels a filter: {', '.join(narrow)}")
        if (message := "\n".join(lines)) != self._announced:
            self._announced = message
            rank_zero_info(message)

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._owes_binary = True
        self._hooks += [optimizer.register_step_post_hook(self._stepped) for optimizer in trainer.optimizers]

    def _stepped(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._centring.after_step(self._forwards, optimizer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._centring.before_batch(self._forwards)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        def on_any_rank(flags: list[bool]) -> list[bool]:
            counts = torch.tensor(flags, dtype=torch.long, device=pl_module.device)
            return trainer.strategy.reduce(counts, reduce_op="sum").bool().tolist()

        self._centring.after_batch(self._forwards, on_any_rank)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        idle = sorted(self._centring.still_idle(self._forwards))
        if idle and not self._warned_of_idle:
            self._warned_of_idle = True
            rank_zero_warn(
                f"These selected layers were never called, so they stay real and are saved as real: "
                f"{', '.join(idle)}. If the model reads their `weight` directly, pass them in `exclude`."
            )

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """A token, by which Lightning warns whoever loads the checkpoint without this callback."""
        return {"version": STATE.version}

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Cover saves that come after the run: `trainer.save_checkpoint`, and those on an exception."""
        if self._hooks or not self._latent.belong_to(pl_module.state_dict()):
            return

        def save_once(module: LightningModule, checkpoint: dict[str, Any]) -> None:
            hook.remove()
            self._save(module, checkpoint)

        hook = ModuleHook(pl_module, "on_save_checkpoint", after=save_once)

    def _save(self, model: LightningModule, checkpoint: dict[str, Any]) -> None:
        state = checkpoint["state_dict"]
        kept = not self._owes_binary and self._latent.belong_to(state)
        latent = self._latent if kept else LatentWeights(state, self._binary_rules(model))
        checkpoint[STATE_KEY] = {
            "version": STATE.version,
            "options": {**self._selection_options, **self._rule_options},
            "keep_real": self.keep_real,
            "selected": list(self._selected),
            **self._centring.state(),
            "real": dict(latent.real),
        }
        if not self.keep_real:
            latent.replace_by_binary(state)

    def _load(self, model: LightningModule, checkpoint: dict[str, Any]) -> None:
        saved, fitting = checkpoint.get(STATE_KEY), model.trainer.state.fn == "fit"
        if saved is None:
            if fitting:
                self._centring = Centring()
            return
        saved = STATE.read(saved)
        options = {**self._selection_options, **self._rule_options}
        if changed := {name: value for name, value in saved["options"].items() if options[name] != value}:
            rank_zero_warn(
                f"The checkpoint was trained with other BinarizeWeights options: {changed}. "
                + ("Training goes on with the present ones." if fitting else "Its selection of layers is used.")
            )
        self._continues = not changed.keys() & self._selection_options.keys()
        available = weighted_layers(model)
        self._selected = [name for name in saved["selected"] if name in available]
        self._selected_among = list(available)
        self._centring = Centring(saved["idle"], saved["centred"])
        rules = self._rules(model, self._selected, scale=saved["options"]["scale"])
        self._latent = LatentWeights(saved["real"], rules_by_key(model, rules))
        if (fitting or self.keep_real) and self._latent.belong_to(checkpoint["state_dict"]):
            checkpoint["state_dict"].update(self._latent.real)
        # WeightAveraging would load its real, unaveraged weights over the validated ones.
        if not fitting and "current_model_state" in checkpoint:
            checkpoint["current_model_state"] = checkpoint["state_dict"]
