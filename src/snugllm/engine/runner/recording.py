"""A pass on the CPU is recorded as a list of calls, much as a GPU's is captured as a graph.

Replaying it skips the model's Python, which would take as long as a small quantised model's kernels.
"""

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from snugllm.engine.runner.dispatch import Dispatcher
from snugllm.engine.runner.views import unowned_view
from snugllm.kernels import native
from snugllm.kernels.backend import NATIVE
from snugllm.kernels.operation import Operation, Out
from snugllm.model.batch import Batch, at_once
from snugllm.model.program import Program
from snugllm.spec.step import Bucket, StepShape

_UNFILLED = {torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty}


class Buffers:
    """They hold the tensors of recorded passes. A buffer serves another tensor of its size once the last is dropped."""

    def __init__(self) -> None:
        self._owned: dict[int, Tensor] = {}  # by address
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)  # by size

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._owned.values())

    def lend(self, like: Tensor) -> Tensor:
        """Return a tensor with the same sizes and type, in a buffer.

        It holds zeros, which are valid indices for whatever torch does with a result that was not computed.
        """
        size = like.untyped_storage().nbytes()
        free = self._free[size]
        buffer = free.pop().zero_() if free else torch.zeros(size, dtype=torch.uint8)
        self._owned[buffer.data_ptr()] = buffer
        lent = unowned_view(like, buffer)
        weakref.finalize(lent.untyped_storage(), free.append, buffer)
        return lent

    def has_lent(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.untyped_storage().data_ptr() in self._owned

    def kept(self, values: Any) -> Any:
        """Return these values for a call to keep. A lent tensor becomes a view that does not prolong its loan."""

        def keep(tensor: Tensor) -> Tensor:
            buffer = self._owned.get(tensor.untyped_storage().data_ptr())
            return tensor if buffer is None else unowned_view(tensor, buffer)

        return tree_map_only(Tensor, keep, values)


class RecordedPasses:
    """They are those of a bucket without prompts. All may share their buffers, since only one runs at a time."""

    def __init__(self, program: Program, dispatcher: Dispatcher, bucket: Bucket, buffers: Buffers) -> None:
        """Record the passes, whose inputs must be valid. No operation is computed."""
        # The CPU does not pad steps, so a bucket of decodes has only one shape.
        on_host = at_once(StepShape.decoding(bucket.rows, bucket.drafts))

        def record(body: Callable[[Batch], object]) -> _Recorder:
            recorder = _Recorder(dispatcher, buffers)
            with recorder, native.deferring(recorder.add_native):
                body(program.batch(recorder.add_operation, bucket, on_host))
            return recorder

        self._proposal = record(program.propose) if bucket.drafts else None
        self._forward = record(program.forward)
        self._acceptance = record(program.accept)

    def propose(self) -> None:
        assert self._proposal
        self._proposal.replay()

    def forward(self, shape: StepShape) -> None:
        self._forward.replay()

    def accept(self) -> None:
        self._acceptance.replay()


class _Recorder(TorchDispatchMode):
    """It lists the operations, and what blocks ask of torch between them. Views need no call."""

    def __init__(self, dispatcher: Dispatcher, buffers: Buffers) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Callable[[], object]] = []
        self.addressed: list[Any] = []  # arguments of which the library has only the addresses
        self._dispatcher = dispatcher
        self._buffers = buffers

    def replay(self) -> None:
        for call in self.calls:
            call()

    def add_operation(self, operation: Operation[Out], /) -> Out:
        backend = self._dispatcher.choose(operation.case, operation.backends, operation)
        out = operation.output()
        if backend is NATIVE:
            backend.run(operation, out, self._dispatcher.launcher)
            return out
        # A reference may branch on values, so it runs anew each time.
        twin = copy.copy(operation)
        with _disable_current_modes():
            kept_out, fields = self._buffers.kept((out, vars(operation)))
        vars(twin).update(fields)
        self.calls.append(partial(backend.run, twin, kept_out, self._dispatcher.launcher))
        return out

    def add_native(self, call: Callable[[], None], arguments: Mapping[str, Any]) -> None:
        self.calls.append(call)
        self.addressed += [each for each in arguments.values() if not self._buffers.has_lent(each)]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.overloadpacket in _UNFILLED:
            return self._buffers.lend(result)
        if not func._schema.is_mutable and _addresses(result) <= _addresses((args, kwargs)):
            return result
        kept_args, kept_kwargs = self._buffers.kept((args, kwargs))
        call = partial(func, *kept_args, **kept_kwargs)
        if func._schema.is_mutable:
            self.calls.append(call)
            return result
        lent = tree_map_only(Tensor, lambda tensor: self._buffers.lend(tensor).copy_(tensor), result)
        self.calls.append(partial(_compute_into, self._buffers.kept(lent), call))
        return lent


def _addresses(values: Any) -> set[int]:
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)}


def _compute_into(targets: Tensor | Sequence[Tensor], call: Callable[[], Any]) -> None:
    if isinstance(targets, Tensor):
        targets.copy_(call())
        return
    for target, result in zip(targets, call(), strict=True):
        target.copy_(result)
