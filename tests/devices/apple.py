"""What torch can compute on Apple's GPU (MPS), as its wheels tell.

    pip download --no-deps --only-binary :all: --platform macosx_14_0_arm64 torch==2.9.1
    python -m tests.devices.apple torch-2.9.1-*.whl

prints those of `operators.txt` that the wheel has no kernel for, or that torch's own tests expect to fail there.
"""

import ast
import re
import sys
import zipfile
from pathlib import Path

import torch
import yaml

aten = torch.ops.aten
OPERATORS = Path(__file__).with_name("operators.txt")
COMPARISONS = [getattr(aten, name + suffix) for name in ("eq", "ne", "lt", "le", "gt", "ge") for suffix in ("", "_")]


def refuse(operator, args, tensors, results):
    """Raise for the arguments that an operator with a kernel still does not take, or takes by a rarely used path."""
    name, problem = operator.overloadpacket, None
    if any(tensor.dtype == torch.float64 for tensor in tensors):
        problem = "float64"
    elif name in COMPARISONS and results[0].dtype != torch.bool:
        problem = "a comparison that writes into numbers"
    elif name in (aten.scatter_add, aten.scatter_add_) and args[0].dtype == torch.int64:
        problem = "a sum that is scattered into int64"
    elif name is aten._adaptive_avg_pool2d:
        pairs = list(zip(args[0].shape[-2:], args[1], strict=True))
        if any(given % wanted for given, wanted in pairs) and any(wanted % given for given, wanted in pairs):
            problem = "sizes of which neither divides the other"
    if problem:
        raise TypeError(f"{operator} has {problem}, which is not for Apple's GPU.")


def listed():
    """The pairs of operator and dtype in `operators.txt`."""
    lines = [line.split() for line in OPERATORS.read_text(encoding="utf-8").splitlines() if not line.startswith("#")]
    return {(name, getattr(torch, dtype)) for name, *dtypes in lines for dtype in dtypes}


def as_lines(pairs):
    return [
        " ".join([name, *sorted(str(dtype).removeprefix("torch.") for other, dtype in pairs if other == name)])
        for name in sorted({name for name, _ in pairs})
    ]


def without_kernel(names, native_functions):
    """Those of `names` that `native_functions.yaml` gives neither an MPS kernel nor one made of other operators."""
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(native_functions, yaml.CSafeLoader)}

    def has_kernel(name):
        entry = entries[name]
        keys = {key.strip() for line in entry.get("dispatch", ()) for key in line.split(",")}
        if "MPS" in keys or "structured_delegate" not in entry:
            return not keys or any(key == "MPS" or re.fullmatch("Composite.*Autograd.*", key) for key in keys)
        return has_kernel(entry["structured_delegate"])

    return sorted(name for name in names if name not in entries or not has_kernel(name))


def expected_failures(pairs, common_mps):
    """Those of `pairs` whose function is in one of the lists of failures in torch's `common_mps.py`."""
    failures = set()
    for node in ast.walk(ast.parse(common_mps)):
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            for key, dtypes in zip(node.value.keys, node.value.values, strict=True):
                names = re.findall(r"torch\.(\w+)", ast.unparse(dtypes)) or [None]
                failures |= {(key.value.removeprefix("nn.functional."), name) for name in names}

    def fails(name, dtype):
        function = re.sub(r"^_|^native_|_backward|_forward|_with_indices|_$", "", name.partition(".")[0])
        return bool({(function, None), (function, str(dtype).removeprefix("torch."))} & failures)

    return {pair for pair in pairs if fails(*pair)}


if __name__ == "__main__":
    for path in sys.argv[1:]:
        with zipfile.ZipFile(path) as wheel:
            table = wheel.read("torchgen/packaged/ATen/native/native_functions.yaml")
            tests = wheel.read("torch/testing/_internal/common_mps.py")
        print(path, "has no kernel for:", *without_kernel({name for name, _ in listed()}, table))
        print("Its tests skip, or expect a failure of:", *as_lines(expected_failures(listed(), tests)), sep="\n  ")
