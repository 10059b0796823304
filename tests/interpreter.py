"""Adjusts Triton's interpreter on import: to add as a GPU does, to check bounds and PDL's rules, and for speed."""

import weakref
from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

_patch_language, _launch, _patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()
_set_program, _call_helper = interpreter.InterpreterBuilder.set_grid_idx, interpreter.InterpretedFunction.__call__


class Launch:
    """The running kernel."""

    storages = ()  # the address range and a weak reference of each that it was given
    written, written_by_predecessor = weakref.WeakSet(), weakref.WeakSet()
    has_waited = False  # in the running program


def ordered_dot(_builder, a, b, total, *_precision):
    """The interpreter calls BLAS, whose order depends on the tile. A GPU adds to the total in order of k."""
    products = np.multiply(a.data[:, :, None], b.data, dtype="float32", order="C")
    products[:, 0] += total.data
    return interpreter.TensorHandle(products.sum(1), total.dtype.scalar)


def patch_language_once(function):
    """It would do so at every call of a helper, which takes longer than most helpers."""
    if function.__module__ not in _patched:
        _patched.add(function.__module__)
        return _patch_language(function)


def check_accesses(name, pointers_index, mask_index, writes):
    access = getattr(interpreter.InterpreterBuilder, name)

    def checked(builder, *arguments):
        if (used := arguments[pointers_index].data[arguments[mask_index].data != 0]).size:
            low, high = int(used.min()), int(used.max())
            storage = next((it() for start, end, it in Launch.storages if start <= low and high < end), None)
            assert storage is not None, f"{name} is out of bounds"
            if not Launch.has_waited:
                assert not writes and storage not in Launch.written_by_predecessor, f"{name} precedes the PDL wait"
            if writes:
                Launch.written.add(storage)
        return access(builder, *arguments)

    setattr(interpreter.InterpreterBuilder, name, checked)


def start_program(*arguments):
    Launch.has_waited = False
    _set_program(*arguments)


def call_helper(helper, *arguments, **options):
    Launch.has_waited |= helper.fn.__name__ == "wait_for_predecessor"
    assert Launch.has_waited or helper.fn.__name__ != "release_successor", "the PDL release precedes the wait"
    return _call_helper(helper, *arguments, **options)


def launch(*arguments, **options):
    _patched.clear()
    storages = (leaf.untyped_storage() for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor))
    Launch.storages = [(it.data_ptr(), it.data_ptr() + it.nbytes(), weakref.ref(it)) for it in storages]
    Launch.written, Launch.written_by_predecessor = weakref.WeakSet(), Launch.written
    return _launch(*arguments, **options)


interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
interpreter.InterpreterBuilder.create_dot = ordered_dot
check_accesses("create_masked_load", 0, 1, writes=False)
check_accesses("create_masked_store", 0, 2, writes=True)
check_accesses("create_atomic_rmw", 1, 3, writes=True)
interpreter.InterpreterBuilder.set_grid_idx, interpreter.InterpretedFunction.__call__ = start_program, call_helper
interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_language_once, launch
