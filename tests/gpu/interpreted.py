"""The CUDA back end on an emulated card, with a stand-in for CUDA graphs that is as strict."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from evener.planning.memory import GIB
from worker_svc.devices.host import EmulatedCard
from worker_svc.devices.replay import Replayer
from worker_svc.kernels.cpu.backend import CpuBackend
from worker_svc.kernels.cuda.backend import CudaBackend

_READS_A_VALUE = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "bincount"}


def call_helpers_directly(monkeypatch):
    """The interpreter spends most of its time patching its language anew for each inner call."""
    call = InterpretedFunction.__call__

    def direct(self, *args, **kwargs):
        if self.fn.__module__.startswith("worker_svc."):
            return self.rewrite()(*args, **kwargs)
        return call(self, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "__call__", direct)


class Recorder(TorchDispatchMode):
    """Like a graph, it repeats operations and launches with the arguments that they first had.

    While recording, nothing is written to tensors that already exist.
    """

    calls = None

    @contextlib.contextmanager
    def session(self):
        run = InterpretedFunction.run

        def launch(*args, **kwargs):
            self.calls.append(lambda: run(*args, **kwargs))

        with mock.patch.object(InterpretedFunction, "run", launch), self:
            yield

    def begin(self):
        self.calls = []

    def end(self):
        calls, self.calls = self.calls, None
        return lambda: [call() for call in calls]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert op.overloadpacket.__name__ not in _READS_A_VALUE | {"item"}, f"{op} waits"
        if op._schema.is_mutable:
            self.calls.append(lambda: op(*args, **kwargs))
            return args[0]
        outputs = op(*args, **kwargs)
        given = {x.untyped_storage().data_ptr() for x in tree_leaves(args) if torch.is_tensor(x)}

        def again():
            for output, new in zip(*map(tree_leaves, (outputs, op(*args, **kwargs))), strict=True):
                output.copy_(new)

        if tree_leaves(outputs)[0].untyped_storage().data_ptr() not in given:
            self.calls.append(again)
        return outputs


class ReplayingCard(EmulatedCard):
    def __init__(self):
        super().__init__(GIB, link_gbps=100)
        self._recorder = Recorder()
        replayer = Replayer(self._recorder)
        self.replay, self.interlude = replayer.replay, replayer.interlude

    def upload(self, x):
        assert self._recorder.calls is None, "a graph cannot upload"
        return super().upload(x)

    def download(self, *tensors):
        assert self._recorder.calls is None, "a graph cannot wait for the device"
        return super().download(*tensors)


class Interpreted:
    threads = 1

    def __init__(self):
        self.card = ReplayingCard()

    def backend(self, add_layer):
        return CudaBackend(self.card, CpuBackend(1, repack=False), add_layer)
