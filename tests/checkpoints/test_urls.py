"""Files in a store that may refuse, and that lists late."""

import functools
import http.server
import pickle
import threading
import uuid
from pathlib import Path

import fsspec
import onnx
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

import lightning_utils as lu
from lightning_utils.binary import binarized, export_onnx, load_packed, save_packed
from lightning_utils.checkpoints import load_weights
from lightning_utils.cli import main
from lightning_utils.models import ConvNet
from tests.callbacks.test_checkpoint import every, fit, numbers
from tests.helpers import Stranger, assert_identical, loader, snapshot, trainer


class Store(MemoryFileSystem):
    protocol, refuses, lists = "store", "", True

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).replace("store://", "memory://"))

    def _open(self, path, mode="rb", **options):
        if mode[0] in Store.refuses:
            raise PermissionError("The token has expired.")
        return super()._open(path, mode, **options)

    def ls(self, path, detail=True, **options):
        return super().ls(path, detail, **options) if Store.lists else []


@pytest.fixture
def folder(monkeypatch):
    fsspec.register_implementation("store", Store, clobber=True)
    monkeypatch.setattr(Store, "refuses", "")
    monkeypatch.setattr(Store, "lists", True)
    return f"store://{uuid.uuid4().hex}"


class Mine(TorchCheckpointIO):
    pass


@pytest.mark.parametrize("plugin", [TorchCheckpointIO, AsyncCheckpointIO, Mine])
def test_a_refused_save_is_an_error_and_costs_no_file(folder, plugin):
    def expire(run, *_):
        if run.global_step == 3:
            run.strategy.checkpoint_io.teardown()
            Store.refuses = "w"

    with pytest.raises(OSError, match="m.4.pt|expired"):
        fit(every(1, f"{folder}/m.%.pt", keep_last=2), LambdaCallback(on_train_batch_start=expire), plugins=[plugin()])
    assert numbers(f"{folder}/m.%.pt") == [2, 3]


def test_a_store_that_lists_late_still_gives_its_newest_file(folder):
    Store.lists = False
    fit(every(1, f"{folder}/m.%.pt", keep_last=1), max_steps=3)
    assert fit(every(1, f"{folder}/m.%.pt", keep_last=1), max_steps=5, ckpt_path="last").started_at == 3
    with pytest.raises(FileExistsError, match="m.5.pt is further on"):
        fit(every(1, f"{folder}/m.%.pt"))
    Store.lists = True
    assert numbers(f"{folder}/m.%.pt") == [5]


def test_a_store_that_cannot_be_read_does_not_pass_for_empty(folder):
    fit(every(5, f"{folder}/m.%.pt"))
    Store.refuses = "r"
    with pytest.raises(PermissionError):
        fit(every(5, f"{folder}/m.%.pt"), max_epochs=2, ckpt_path="last")


def test_a_name_is_no_pattern(folder):
    bystanders = [f"{folder}/{name}" for name in ("ma.1.pt", "mb.1.pt", "m[ab]x.1.pt")]
    for path in bystanders:
        Store().pipe_file(path, b"another's")
    for template in (f"{folder}/m[ab].%.pt", f"{folder}/m*.%.pt", "a::b/m?.%.pt"):
        fit(every(1, template, keep_last=1), max_steps=2)
        assert numbers(template) == [2]
        load_weights(Stranger(), template.replace("%", "2"))
    assert [Store().cat_file(path) for path in bystanders] == [b"another's"] * 3


def test_every_reader_and_writer_takes_a_url(folder):
    model = lu.ImageClassifier(ConvNet(in_channels=1, width=4), 10)
    saver = lu.TemplateCheckpoint(f"{folder}/%.pt")
    trainer(lu.BinarizeWeights(), saver, max_steps=1).fit(model, lu.DigitsDataModule(train_size=20))
    save_packed(model, f"{folder}/a*.safetensors")
    main(["export", f"{folder}/1.pt", f"{folder}/b.safetensors"])
    export_onnx(model, torch.rand(1, 1, 8, 8), f"{folder}/m.onnx")
    assert onnx.load_from_string(Store().cat_file(f"{folder}/m.onnx")).graph.node
    for name in ("1.pt", "a*.safetensors", "b.safetensors"):
        assert_identical(snapshot(lu.load_model(f"{folder}/{name}")), snapshot(model))
    for option, name in (("--weights", "b.safetensors"), ("--ckpt_path", "1.pt")):
        main(["test", "--data", "DigitsDataModule", "--data.test_size", "10", option, f"{folder}/{name}"])
    assert [path.name for path in Path().iterdir()] == ["lightning_logs"]
    Store.refuses = "w"
    with pytest.raises(PermissionError, match="Could not save store://.*c.safetensors"):
        save_packed(model, f"{folder}/c.safetensors")


@pytest.fixture
def server():
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=Path.cwd())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_a_file_from_the_web_is_read_without_trust_and_not_written(server):
    with binarized(ConvNet(width=2)) as net:
        save_packed(net, "m.safetensors")
        load_packed(other := ConvNet(width=2), f"{server}/m.safetensors")
        assert_identical(snapshot(other), snapshot(net))
        with pytest.raises(lu.UsageError, match="cannot be written"):
            save_packed(net, f"{server}/n.safetensors")
    fit(every(5))
    torch.save({**torch.load("run/m.5.pt"), "object": Path("x")}, "untrusted.pt")
    with pytest.raises(pickle.UnpicklingError):
        trainer(every(5)).test(Stranger(), loader(), ckpt_path=f"{server}/untrusted.pt")
