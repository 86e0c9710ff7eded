import argparse
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_utils.checkpoints import load_weights
from tests.helpers import Stranger, assert_identical, small_net, snapshot


@pytest.mark.parametrize("container", [None, "model", "state_dict"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "net.", "module._orig_mod.net."])
@pytest.mark.parametrize("wrapped", [False, True])
def test_what_scripts_save(container, prefix, wrapped):
    source, net = small_net(), small_net()
    state = {prefix + key: value for key, value in source.state_dict().items()}
    extras = {"best": np.float64(0.5), "history": np.arange(3.0), "args": argparse.Namespace(lr=0.1), "epoch": 3}
    torch.save({container: state, **extras} if container else state, "w.pt")
    load_weights(Stranger(net) if wrapped else net, "w.pt")
    assert_identical(snapshot(net), snapshot(source))
    assert argparse.Namespace not in torch.serialization.get_safe_globals()


def test_an_old_file_from_a_gpu():
    source, net = small_net(), small_net()
    torch.save(source.state_dict(), "w.pt", _use_new_zipfile_serialization=False)
    data = Path("w.pt").read_bytes()
    assert b"X\x03\0\0\0cpu" in data
    Path("w.pt").write_bytes(data.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:3"))
    try:
        torch.load("w.pt", map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # this torch trusts no file of that age
        with pytest.raises(ValueError, match="before 1.6.*`weights_only` to false"):
            load_weights(net, "w.pt")
        load_weights(net, "w.pt", weights_only=False)
    else:
        load_weights(net, "w.pt")
    assert_identical(snapshot(net), snapshot(source))


def test_a_misfit_is_named_and_changes_nothing():
    net, state = small_net(), small_net(classes=7).state_dict()
    before = snapshot(net)
    state["extra.weight"] = state.pop("0.bias")
    torch.save(state, "w.pt")
    with pytest.raises(ValueError, match=r"(?s)missing: 0\.bias.*unexpected: extra\.weight.*9\.weight is \(7, 8\)"):
        load_weights(net, "w.pt")
    assert_identical(snapshot(net), before)


def test_files_that_hold_no_weights():
    class Code:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"model": Code()}, "code.pt")
    torch.save(small_net(), "module.pt")
    torch.save({"epoch": 1}, "empty.pt")
    Path("cut.pt").write_bytes(Path("module.pt").read_bytes()[:500])
    for name, message in {"code": "mkdir", "module": "state_dict", "empty": "no state dict", "cut": "damaged"}.items():
        with pytest.raises(ValueError, match=f"{name}.pt.*{message}"):
            load_weights(small_net(), f"{name}.pt")
    assert not Path("ran").exists()
