"""Kill a job at random moments while it saves, restart it each time, and check every file that it leaves.

python tests/restarts/kill_while_saving.py [KILLS]
"""

import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
import warnings
import zipfile
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_utils import CheckpointPath, TemplateCheckpoint


class Heavy(LightningModule):
    """Takes far longer to save than to train."""

    def __init__(self, starts):
        super().__init__()
        self.starts, self.weight = starts, torch.nn.Parameter(torch.ones(1))
        self.register_buffer("ballast", torch.ones(4_000_000))

    def on_train_start(self):
        self.starts.send(self.global_step)

    def training_step(self, batch, batch_idx):
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def job(template, starts):
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    if os.path.isdir("/dev/shm"):  # another filesystem, from which a rename would be a copy
        os.environ["TMPDIR"] = tempfile.tempdir = "/dev/shm"
    saver = TemplateCheckpoint(template, every_n_train_steps=1, keep_last=2)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    run = Trainer(accelerator="cpu", max_epochs=-1, callbacks=[saver], **quiet)
    run.fit(Heavy(starts), torch.utils.data.DataLoader(range(1000)), ckpt_path="last")


def main(kills):
    random.seed(0)
    context, in_mid_write = multiprocessing.get_context("fork"), 0
    torch.optim.SGD([torch.ones(1)])  # the first optimizer imports much, and each child would do so again
    with tempfile.TemporaryDirectory(dir=".") as folder:
        files = CheckpointPath(f"{folder}/model.%.pt")
        for kill in range(kills):
            newest = max(files.steps(), default=0)
            starts, to_parent = context.Pipe(duplex=False)
            child = context.Process(target=job, args=(files.template, to_parent))
            child.start()
            try:
                assert starts.poll(240), "the job did not start"
                assert starts.recv() == newest
                time.sleep(random.uniform(0.05, 0.5))
                while kill == kills - 1 and child.is_alive() and not files.steps():  # however slow the machine is
                    time.sleep(0.05)
            finally:
                child.kill()
                child.join()
            partial = list(Path(folder).glob(".*.partial"))
            assert len(partial) <= 1, "a restart clears what the last kill left"
            in_mid_write += len(partial)
            for step in files.steps():
                with zipfile.ZipFile(files.path(step)) as archive:
                    assert archive.testzip() is None
                saved = torch.load(files.path(step), weights_only=True)
                assert saved["global_step"] == 1 - saved["state_dict"]["weight"].item() == step
        assert files.steps()
        print(f"{kills} kills, {in_mid_write} of them in mid-write, up to step {files.steps()[-1]}: no damaged file")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 50)
