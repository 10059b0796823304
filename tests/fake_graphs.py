"""Fake CUDA graphs for a CPU, which enforce the real ones' rules.

A capture records every torch op and kernel with its arguments, and a replay repeats just those: no other Python runs.
Reading a tensor or making one from host data is an error, and so is replaying over memory that has been freed.
"""

import weakref
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from specpipe_kernels.graphs import Graphs

HOST_FUNCTIONS = {"tolist", "numpy", "item", "cpu", "tensor", "as_tensor", "__int__", "__bool__", "__index__"}
HOST_OPS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2"}


class Address:
    """What a graph knows of a tensor that it did not allocate."""

    def __init__(self, tensor):
        self.storage, self.dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self.view = tensor.storage_offset(), tensor.shape, tensor.stride()

    def get_tensor(self):
        assert self.storage() is not None, "a graph uses memory that has been freed"
        return torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.view)


class Launch(NamedTuple):
    function: object
    arguments: object
    results: list


class NoHost(TorchFunctionMode):
    def __torch_function__(self, function, _types, arguments=(), options=None):
        assert function.__name__ not in HOST_FUNCTIONS, f"{function.__name__} in a capture"
        return function(*arguments, **options or {})


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches, self.pool = [], {}

    def __torch_dispatch__(self, op, _types, arguments=(), options=None):
        name, result = op.overloadpacket.__name__, op(*arguments, **options or {})
        assert name not in HOST_OPS, f"{name} in a capture"
        if name == "lift_fresh":
            assert not result.dim(), "host data in a capture"
            self.pool[id(result.untyped_storage())] = result
        elif not op.is_view:
            self.record_launch(op, arguments, options or {}, result)
        return result

    def record_launch(self, function, arguments, options, result):
        def list_tensors(values):
            return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]

        def weaken_reference(leaf):
            is_outside = isinstance(leaf, torch.Tensor) and id(leaf.untyped_storage()) not in self.pool
            return Address(leaf) if is_outside else leaf

        given = {id(tensor.untyped_storage()) for tensor in list_tensors((arguments, options))}
        allocated = [None if id(tensor.untyped_storage()) in given else tensor for tensor in list_tensors(result)]
        self.launches.append(Launch(function, tree_map(weaken_reference, (arguments, options)), allocated))
        self.pool |= {id(tensor.untyped_storage()): tensor for tensor in allocated if tensor is not None}

    def replay(self):
        for function, recorded, allocated in self.launches:
            arguments, options = tree_map(
                lambda leaf: leaf.get_tensor() if isinstance(leaf, Address) else leaf, recorded
            )
            results = [leaf for leaf in tree_leaves(function(*arguments, **options)) if isinstance(leaf, torch.Tensor)]
            for buffer, result in zip(allocated, results, strict=True):
                if buffer is not None:
                    buffer.copy_(result)


class FakeGraphs(Graphs):
    def __init__(self):
        super().__init__()
        self.tape, self.captures, self.replays = None, 0, 0

    def wrap_kernel(self, function):
        """`function` as one launch, whatever it does inside."""

        def launch_kernel(*arguments, **options):
            if (tape := self.tape) is None:
                return function(*arguments, **options)
            with self._activate_tape(None), _disable_current_modes(), torch._C.DisableTorchFunction():
                result = function(*arguments, **options)
                tape.record_launch(function, arguments, options, result)
            return result

        return launch_kernel

    @contextmanager
    def _activate_tape(self, tape):
        earlier, self.tape = self.tape, tape
        try:
            yield
        finally:
            self.tape = earlier

    def capture_graph(self, work):
        """Here the capture does the work, and so the first replay must not."""
        with self._activate_tape(tape := Tape()), NoHost(), tape:
            result = work()
        self.captures, is_done = self.captures + 1, [True]

        def replay():
            if is_done:
                is_done.clear()
            else:
                self.replays += 1
                tape.replay()
            return result

        return replay
