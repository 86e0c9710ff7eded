"""`export`: from a checkpoint to a file that can be handed on."""

import argparse
import os
from collections.abc import Sequence

import fsspec

from lightning_utils.binary.packing import pack_state
from lightning_utils.binary.weights_file import WeightsFile
from lightning_utils.data import preparation


def main(args: Sequence[str]) -> None:
    """Run `lightning-utils export` with the words that follow it."""
    parser = argparse.ArgumentParser("lightning-utils export", description="Pack binary and ternary weights.")
    parser.add_argument("checkpoint", help="a checkpoint of a run with BinarizeWeights, or a state dict")
    parser.add_argument("file", help="the safetensors file to write, for `load_packed` or `--weights`")
    parser.add_argument(
        "--weights_only", choices=["true", "false"], default="true", help="false lets the checkpoint run any code"
    )
    options = parser.parse_args(args)
    if os.path.exists(options.file) and os.path.samefile(options.checkpoint, options.file):
        raise ValueError("The packed file would replace the checkpoint, and its real weights. Choose another name.")
    source = WeightsFile.read(options.checkpoint, options.weights_only == "true")
    images = preparation.Preparation.among(source.rest)
    report = pack_state(source.state, options.file, {preparation.KEY: images.stored()} if images else None)
    weights, packed = sum(tensor.nbytes for tensor in source.state.values()), os.path.getsize(options.file)
    whole = fsspec.core.url_to_fs(options.checkpoint)[0].size(options.checkpoint)
    print(f"{options.checkpoint}: {whole:,} bytes, of which {weights:,} are the float state dict")
    print(f"{options.file}: {packed:,} bytes, {weights / packed:.1f}x smaller than that state dict")
    print(report)
