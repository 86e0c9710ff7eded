"""`export`: from a checkpoint to a file that can be handed on."""

import argparse
import os
from collections.abc import Sequence

import fsspec

from lightning_utils._common.errors import UsageError
from lightning_utils.binary.packing import pack_state
from lightning_utils.binary.weights_file import WeightsFile
from lightning_utils.cli import onnx
from lightning_utils.data.preparation import KEY, Preparation

_ABOUT_ONNX = "An ONNX file holds the network too, so describe that: with the run's `--config`, or `--model.net`."


def main(args: Sequence[str]) -> None:
    """Run `lightning-utils export` with the words that follow it."""
    parser = argparse.ArgumentParser(
        "lightning-utils export", description="Pack binary and ternary weights.", epilog=_ABOUT_ONNX
    )
    parser.add_argument("checkpoint", help="a checkpoint of a run with BinarizeWeights, or a state dict")
    parser.add_argument("file", help="what to write: NAME.onnx, or else a packed file for `load_packed` or `--weights`")
    parser.add_argument("--config", action="append", default=[], help="the run's config, for an ONNX file")
    parser.add_argument(
        "--weights_only", choices=["true", "false"], default="true", help="false lets the checkpoint run any code"
    )
    options, others = parser.parse_known_args(args)
    network = [*(f"--config={path}" for path in options.config), *others]
    if os.path.exists(options.file) and os.path.samefile(options.checkpoint, options.file):
        raise UsageError("The packed file would replace the checkpoint, and its real weights. Choose another name.")
    is_onnx = options.file.lower().endswith(".onnx")
    if is_onnx and not network:
        raise UsageError(_ABOUT_ONNX)
    if network and not is_onnx:
        parser.error(f"only a file whose name ends in .onnx takes {' '.join(network)}")

    source = WeightsFile.read(options.checkpoint, options.weights_only == "true")
    if is_onnx:
        onnx.write(options.checkpoint, options.file, [*network, "--weights_only", options.weights_only])
        _print_sizes(source, options.file)
    else:
        preparation = Preparation.among(source.rest)
        report = pack_state(source.state, options.file, {KEY: preparation.stored()} if preparation else None)
        _print_sizes(source, options.file)
        print(report)


def _print_sizes(source: WeightsFile, path: str) -> None:
    weights, written = sum(tensor.nbytes for tensor in source.state.values()), os.path.getsize(os.path.expanduser(path))
    whole = fsspec.core.url_to_fs(source.path)[0].size(source.path)
    print(f"{source.path}: {whole:,} bytes, of which {weights:,} are the float state dict")
    print(f"{path}: {written:,} bytes, {weights / written:.1f}x smaller than that state dict")
