"""A second device whose values live on the CPU.

It refuses what a GPU refuses, tensors from two devices in one operator and `.numpy()`, and what Apple's does not
compute. It has a random generator of its own, and notes each operator and each time that a real host would wait.

`install` cannot be undone, and torch then takes this device for the machine's accelerator. So it needs a process of
its own.
"""

from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.devices import apple

aten = torch.ops.aten
NAME = "simulated"
SWITCH = "LIGHTNING_UTILS_SIMULATED"  # the environment variable that puts the tests on this device
IS_POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
COPIES = (aten._to_copy, aten.copy_)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)

operators = set()  # of (name, dtype)
waits = []  # the operator of each


class Backend:
    """What `torch.simulated` offers, as `torch.cuda` does."""

    generator = torch.Generator()

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)


class Remote(torch.Tensor):
    """A tensor on the device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        where = {"storage_offset": values.storage_offset(), "dtype": values.dtype, "device": f"{NAME}:0"}
        tensor = cls._make_wrapper_subclass(cls, values.shape, strides=values.stride(), **where)
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _compute(operator, args, kwargs or {})

    # torch does these by reading the memory.

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"{self.detach().cpu()!r} on {self.device}"

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)


def _is_ours(device):
    return device is not None and torch.device(device).type == NAME


def _makes_the_host_wait(operator, args, kwargs, result_is_remote):
    if operator.overloadpacket in COPIES:
        source = args[1] if operator is aten.copy_.default else args[0]
        if isinstance(source, Remote):
            return not result_is_remote
        return not (kwargs.get("non_blocking") or args[2:] == (True,))
    if operator.overloadpacket in INDEXING:  # a mask gives a size that the host must know, and other indices travel
        return any(index.dtype == torch.bool or index.is_cpu for index in args[1] if index is not None)
    if operator is aten.repeat_interleave.Tensor and kwargs.get("output_size") is not None:
        return False
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))


def _check_devices(operator, args, tensors):
    if operator.overloadpacket in COPIES or operator is aten._has_compatible_shallow_copy_type.default:
        return
    if operator.overloadpacket in INDEXING and isinstance(args[0], Remote):
        tensors = tree_leaves(args[2:3])
    writes_to_host = operator._schema.is_mutable and isinstance(args[0], torch.Tensor) and args[0].is_cpu
    if writes_to_host or any(tensor.is_cpu and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"{operator} expected all tensors to be on the same device, but found {NAME} and cpu.")


@contextmanager
def _own_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(Backend.generator.get_state())
    try:
        yield
    finally:
        Backend.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _compute(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    remote = [tensor for tensor in tensors if isinstance(tensor, Remote)]
    if not remote and not any(isinstance(x, torch.device) and _is_ours(x) for x in (*args, *kwargs.values())):
        return operator(*args, **kwargs)
    if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        with _Operators():  # inference mode has not taken it apart yet
            return operator.decompose(*args, **kwargs)

    if operator is aten.copy_.default:
        result_is_remote = isinstance(args[0], Remote)
    else:
        result_is_remote = kwargs.get("device") is None or _is_ours(kwargs["device"])
    if remote:
        _check_devices(operator, args, tensors)
    if _makes_the_host_wait(operator, args, kwargs, result_is_remote):
        waits.append(operator)

    host_args, host_kwargs = tree_map_only(Remote, lambda tensor: tensor.on_host, (args, kwargs))
    if _is_ours(kwargs.get("device")):
        host_kwargs["device"] = torch.device("cpu")
    with _own_generator() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
        result = operator(*host_args, **host_kwargs)
    results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and result_is_remote]
    apple.refuse(operator, args, (remote if operator.overloadpacket in COPIES else tensors) + results, results)
    operators.update((operator.name().removeprefix("aten::"), x.dtype) for x in (remote or results)[:1])
    if not result_is_remote:
        return result

    changed = {id(tensor.on_host): tensor for tensor in remote} if operator._schema.is_mutable else {}
    # A view of an ordinary tensor is an ordinary one, also under inference mode.
    with torch.inference_mode(args[0].is_inference() if operator.is_view else torch.is_inference_mode_enabled()):
        return tree_map_only(torch.Tensor, lambda x: _same_or_new(x, changed.get(id(x))), result)


def _same_or_new(values, tensor):
    return tensor if tensor is not None and tensor.shape == values.shape else Remote(values)


class _Operators(TorchDispatchMode):
    """Catches the operators that make a tensor on the device from none that is there."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _compute(operator, args, kwargs or {})


class _FromPythonData(TorchFunctionMode):
    """Catches the functions that fill a tensor from Python's numbers, below the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and _is_ours(kwargs.get("device")):
            made = args[0] if isinstance(args[0], Remote) else function(*args, **{**kwargs, "device": "cpu"})
            return made.to(kwargs["device"])
        if function is torch.Tensor.new_tensor and isinstance(args[0], Remote):
            return args[0].on_host.new_tensor(*args[1:], **kwargs).to(args[0].device)
        if function is torch.Tensor.__getitem__ and isinstance(args[0], Remote) and isinstance(args[1], list):
            return args[0][torch.tensor(args[1])]
        if function == torch.Tensor.data.__set__ and isinstance(args[0], Remote):
            args[0].on_host = args[1].on_host
        return function(*args, **kwargs)


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


class Strategy(SingleDeviceStrategy):
    """What puts a Trainer on the device."""

    def __init__(self):
        super().__init__(install(), accelerator=_Accelerator())


def _linear_under_autocast(*tensors):
    with torch.autocast(NAME, enabled=False):
        return aten.linear(*tree_map_only(torch.Tensor, torch.Tensor.bfloat16, tensors))


@cache
def _register():
    """Returns the libraries, whose kernels last as long as they do. Autocast changes only Linear layers."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
    everything, core = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    core.impl("linear", _linear_under_autocast, "AutocastPrivateUse1")
    return everything, core


def install():
    """Register the device with torch, and return it."""
    _register()
    return torch.device(NAME, 0)


@contextmanager
def running():
    """Make the device work inside the block."""
    with _FromPythonData(), _Operators(), torch.autograd.set_multithreading_enabled(False):
        yield
