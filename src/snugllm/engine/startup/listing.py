"""A listing has a checkpoint's tensors under the names that the layers give them."""

from collections.abc import Sequence
from functools import cached_property

from snugllm.checkpoint.shards import are_weights_on_disk, list_tensors, tensor_names
from snugllm.checkpoint.source import HubSource, ModelSource
from snugllm.checkpoint.stored import StoredTensor
from snugllm.spec.quantisation import own_name


class Listing:
    """`renamed` has the ways in which the checkpoint's names start, and what the layers have there."""

    def __init__(self, source: ModelSource, renamed: Sequence[tuple[str, str]]) -> None:
        self._source = source
        self._renamed = renamed

    @cached_property
    def is_on_disk(self) -> bool:
        return are_weights_on_disk(self._source)

    @cached_property
    def names(self) -> dict[str, None] | None:
        """These are the tensors' names, in the checkpoint's order, if they can be had without the weights."""
        names = tensor_names(self._source)
        return dict.fromkeys(own_name(name, self._renamed) for name in names) if names else None

    @cached_property
    def headers(self) -> dict[str, StoredTensor]:
        """This downloads the weights."""
        return {own_name(name, self._renamed): tensor for name, tensor in list_tensors(self._source).items()}

    def require_weights(self) -> None:
        """Refuse a folder that only describes a model, which is enough for a plan."""
        if not isinstance(self._source, HubSource):
            _ = self.headers
