"""The files that a run keeps under one template: which to write, how they rank, and which to remove."""

from dataclasses import asdict, dataclass, field
from typing import Any
from weakref import proxy

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_utils._common.errors import UsageError
from lightning_utils._common.files import filesystem_of
from lightning_utils.callbacks.checkpoint.files import Files
from lightning_utils.callbacks.checkpoint.io import on_rank_zero, save
from lightning_utils.callbacks.checkpoint.newest import Reader
from lightning_utils.callbacks.checkpoint.triggers import Boundary, Triggers
from lightning_utils.checkpoints.path import exists


@dataclass
class Due:
    """What is to be done to the files, in this order."""

    writes: list[str] = field(default_factory=list)
    link_to: str | None = None  # for the `save_last` file
    removals: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Series:
    """The options and the ranking are the public attributes of `callback`, where loggers and users look for them.

    All ranks keep the same books, from the scores and the disk of the first.
    """

    callback: ModelCheckpoint
    files: Files
    triggers: Triggers
    keep_last: int | None
    overwrite: bool
    saved: list[int] = field(default_factory=list)  # the numbers of this run's files, oldest first
    due: Due = field(default_factory=Due)
    superseded: list[str] = field(default_factory=list)  # an earlier run's files, which go after the first good save
    is_pending: bool = False  # a numbered file is due, and waits for the epoch's end or for a score
    numbered_at: int = 0  # the last step whose numbered file was written, or passed over for its score
    done_at: int = 0  # the last step at which any file was due
    written_at: int = 0
    old_score: Tensor | None = None  # the monitored score as the batch began, which is of earlier weights
    _resumed: dict[str, Any] | None = None  # the stored state of the triggers
    _lacks_its_score: bool = False

    def number(self, step: int, epoch: int) -> int:
        """The number of a file from that step, in or at the end of that epoch."""
        return epoch + 1 if self.triggers.counts_epochs else step

    def start(self, step: int) -> None:
        if step == 0 and self._resumed is None:
            self.saved, self.callback.last_model_path = [], ""
            self._set_ranking({}, "")
        self.numbered_at = self.done_at = self.written_at = step
        self.is_pending = self._lacks_its_score = False
        self.triggers.start()

    def stop(self) -> None:
        self.due, self.superseded, self._resumed = Due(), [], None

    # Deciding

    def score(self, trainer: Trainer) -> Tensor | None:
        counters = {"step": trainer.global_step, "epoch": trainer.current_epoch}
        if (monitor := self.callback.monitor) in counters and monitor not in trainer.callback_metrics:
            return torch.tensor(counters[monitor])
        return trainer.callback_metrics.get(monitor) if monitor else None

    def plan(self, trainer: Trainer, at: Boundary, has_ever_validated: bool) -> None:
        """Make due what is due here. With a monitor, the numbered file waits for a score of these very weights."""
        is_due = self.triggers.fire(trainer, at) or at.is_last
        self.is_pending = (self.is_pending or is_due) and self.numbered_at != at.step
        if not self.is_pending:
            return
        if self.callback.monitor is None:
            if at.point == "epoch" or not at.is_epoch_over:  # an epoch's last file includes its last hooks
                self._settle(at, None)
            return
        score = self.score(trainer)
        is_new = score is not None and score is not self.old_score
        score, is_new = trainer.strategy.broadcast((None if score is None else torch.as_tensor(score).cpu(), is_new))
        if is_new:
            self._settle(at, score)
            return
        will_not_come = at.point == "epoch" and (has_ever_validated or not trainer.enable_validation)
        self._lacks_its_score = score is None and will_not_come
        if (at.is_last or self._lacks_its_score) and not self.saved:  # or the run would leave nothing
            self._settle(at, None)
        elif is_due and self.done_at != at.step:
            self.done_at = at.step
            self._add_last(None)

    def check_monitor(self, trainer: Trainer) -> None:
        if self._lacks_its_score:
            raise UsageError(
                f"TemplateCheckpoint could not find the monitored key {self.callback.monitor!r} among the logged "
                f"{sorted(trainer.callback_metrics)}. Correct `monitor`. The run so far is in {self.files.folder}."
            )

    def _settle(self, at: Boundary, score: Tensor | None) -> None:
        self.is_pending, self.numbered_at, self.done_at = False, at.step, at.step
        number = self.number(at.step, at.epoch)
        is_kept = self.callback.save_top_k != 0 and (
            score is None or self._rank(self.files.path(number), score.clone())
        )
        self._add_last(self._add(number) if is_kept else None)

    def plan_last_file(self, at: Boundary) -> None:
        """Make the present state due before SIGTERM ends the run, unless it is saved already."""
        number = self.number(at.step, at.epoch)
        if self.written_at != at.step and self.files.path(number) not in self.callback.best_k_models:
            self._add_last(self._add(number))

    def _add(self, number: int) -> str:
        path = self.files.path(number)
        if path not in self.due.writes:
            self.due.writes.append(path)
        if number not in self.saved:
            self.saved.append(number)
        if self.keep_last is not None:
            self.due.removals += map(self.files.path, self.saved[: -self.keep_last])
            del self.saved[: -self.keep_last]
        if self.callback.monitor is None:
            self.callback.best_model_path = path
        return path

    def _add_last(self, numbered: str | None) -> None:
        if not self.callback.save_last:
            return
        self.callback.last_model_path = self.files.last
        if self.callback.save_last == "link" and numbered is not None:
            self.due.link_to = numbered
        elif self.files.last not in self.due.writes:
            self.due.writes.append(self.files.last)

    def _rank(self, path: str, score: Tensor) -> bool:
        """Enter the score if it is among the best, in the place of the worst, and return whether it is."""
        callback, sign = self.callback, 1 if self.callback.mode == "max" else -1
        score, scores = torch.tensor(-sign * torch.inf) if score.isnan() else score, dict(callback.best_k_models)
        is_full = 0 < callback.save_top_k <= len(scores)
        # An epoch that a stop has cut short has its file already. Of several that are equally bad, the earliest goes.
        rival = path if path in scores else min(scores, key=lambda x: sign * float(scores[x])) if is_full else None
        is_kept = rival is None or sign * float(score) > sign * float(scores[rival])
        if callback.verbose:
            verdict = f"is saved in {path}" if is_kept else "is not among the best"
            rank_zero_info(f"{callback.monitor} of {float(score):.5f} {verdict}.")
        if is_kept:
            if rival not in (None, path):
                del scores[rival]
                self.due.removals.append(rival)
                self.saved = [number for number in self.saved if number != self.files.step(rival)]
            callback.current_score = score
            self._set_ranking({**scores, path: score}, "")
        return is_kept

    def _set_ranking(self, scores: dict[str, Tensor], newest: str) -> None:
        """Without scores, `newest` counts as the best."""
        callback, sign = self.callback, 1 if self.callback.mode == "max" else -1
        callback.best_k_models = scores
        callback.best_model_path = max(scores, key=lambda path: sign * float(scores[path]), default=newest)
        callback.kth_best_model_path = min(scores, key=lambda path: sign * float(scores[path]), default="")
        callback.best_model_score = scores.get(callback.best_model_path)
        callback.kth_value = scores.get(callback.kth_best_model_path, torch.tensor(-sign * torch.inf))

    # Doing

    def has_work(self) -> bool:
        return self.due != Due()

    def write(self, trainer: Trainer, step: int) -> None:
        for path in self.due.writes:
            save(trainer, path, self.callback.save_weights_only, before=self.files.check_claim)
            self.written_at = step
            if trainer.is_global_zero:
                for logger in trainer.loggers:
                    logger.after_save_checkpoint(proxy(self.callback))
        if self.due.writes or self.due.link_to:
            on_rank_zero(trainer, lambda: self.files.note_newest(self.due.writes, self.due.link_to))

    def unwanted(self, with_superseded: bool, spared: str | None) -> list[str]:
        """Close the books on what was due, and return the files to remove now.

        Those of the run that this one overwrites go once any callback has saved. Otherwise "last" might find them
        under a template that saves rarely. The ranking does not remove the `spared` file.
        """
        due, self.due = self.due, Due()
        paths = [path for path in due.removals if path != spared or self.callback.monitor is None]
        if with_superseded:
            kept = [*due.writes, due.link_to and self.files.last]
            paths, self.superseded = [*(x for x in reversed(self.superseded) if x not in kept), *paths], []
        return paths

    def write_copy(self, trainer: Trainer, checkpoint: dict[str, Any], step: int) -> None:
        """Write the copy of an earlier state after an exception, without the other ranks."""
        callback, plugin = self.callback, trainer.strategy.checkpoint_io
        path = self.files.path(self.number(step, checkpoint["epoch"]))
        if step <= self.written_at or (path in callback.best_k_models and path not in self.due.writes):
            return
        self.files.check_claim()
        for each in (paths := [path, self.files.last] if callback.save_last else [path]):
            plugin.save_checkpoint(checkpoint, each)
        self.files.note_newest(paths, None)
        for old in reversed(self.superseded):
            if old not in paths:
                plugin.remove_checkpoint(old)
        callback.best_model_path = callback.best_model_path if callback.monitor else path
        rank_zero_info(f"The state after step {step} is saved in {path}.")

    # State

    def state(self, trainer: Trainer | None) -> dict[str, Any]:
        has_new_score = (
            trainer is not None and (score := self.score(trainer)) is not None and score is not self.old_score
        )
        triggers = {"done_at": self.done_at, "ranked_at": self.numbered_at, "pending": self.is_pending}
        return {
            "saved": list(self.saved),
            "triggers": triggers | {"has_new_score": has_new_score},
            "due": asdict(self.due),
        }

    def books_in(self, state: dict[str, Any], source: str, reader: Reader | None) -> tuple[set[int], Due] | None:
        """Look at the disk for the `state` from the file `source`. Only a restart has a `reader`.

        Returns the numbers of its files that exist and what a kill has left undone, or None if the run branches off
        into another folder, and the files are not its own.
        """
        files, due = self.files, Due()
        is_from_here = files.holds(source)
        filesystem, earlier_folder = filesystem_of(state["dirpath"])
        if not (reader or is_from_here or state["dirpath"] == files.folder) and filesystem.exists(earlier_folder):
            return None
        if reader is not None:
            writes, removals = (
                [files.in_folder(x) for x in state["due"].get(key, [])] for key in ("writes", "removals")
            )
            link_to = state["due"].get("link_to") if self.callback.save_last == "link" else None
            unwritten = [path for path in writes if not reader.is_same_state(path, source)]
            due = Due(unwritten, link_to and files.in_folder(link_to), [path for path in removals if exists(path)])
        # A file that was saved on an exception does not list itself.
        numbers = {
            *state["saved"],
            *map(files.step, state["best_k_models"]),
            files.step(source) if is_from_here else None,
        }
        return {n for n in numbers if n is not None and (files.path(n) in due.writes or exists(files.path(n)))}, due

    def load(self, state: dict[str, Any], present: set[int], due: Due) -> None:
        files, self._resumed, self.due = self.files, state["triggers"] or {}, due
        self.saved = [number for number in state["saved"] if number in present] + sorted(present - set(state["saved"]))
        scores = {files.in_folder(x): score for x, score in state["best_k_models"].items() if files.step(x) in present}
        is_alike = state["monitor"] == self.callback.monitor
        newest = "" if self.callback.monitor else files.in_folder(state["best_model_path"])
        self._set_ranking(scores if is_alike else {}, newest)
        self.saved = self.saved if is_alike else []  # files that were kept by another rule stay
        self.callback.last_model_path = files.in_folder(state["last_model_path"])

    def resume(self, trainer: Trainer) -> None:
        """Go on deciding as the stored state did, now that its logged scores are back."""
        if triggers := self._resumed:
            self.done_at, self.numbered_at, self.is_pending = (triggers[x] for x in ("done_at", "ranked_at", "pending"))
            self.old_score = None if triggers["has_new_score"] else self.score(trainer)
