"""An indexer's queries and keys give a selection: the keys, or the groups of tokens, that each token attends to."""

from functools import partial
from typing import Self

import torch
from torch import Tensor

from snugllm.kernels.compression.counts import CountKeys, KeyCounts, Reach
from snugllm.kernels.indexer.scores import ROW_ALIGNMENT, IndexScores
from snugllm.kernels.indexer.top_k import ChooseKeys
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.hints import Hints
from snugllm.model.parts import KeyCost
from snugllm.model.stores import Store
from snugllm.spec.placement import Cut
from snugllm.spec.sizes import round_up
from snugllm.spec.step import PAGE_SIZE, StepShape

MOST_SCORES = 2**25
"""Tokens are scored in runs that have at most this many keys in all, or else one at a time."""

_MOST_UNCUT_TOKENS = 64  # of a step with prompts, on a GPU


def key_counts(builder: Builder, reach: Reach) -> KeyCounts:
    """Return the tables that all the blocks with this reach share. They are filled once a step."""

    def make() -> KeyCounts:
        counts = KeyCounts(*(builder.table(builder.limits.max_num_batched_tokens) for _ in KeyCounts._fields))

        def count(batch: Batch) -> None:
            if not batch.keeps_choice:
                batch.run(CountKeys(batch.inputs.visible, reach, into=counts))

        builder.preludes.append(count)
        return counts

    return builder.shared((KeyCounts, reach), make)


class Selection:
    """This is the latest choice, which all the blocks with one reach share. To attention, what is chosen is a page."""

    def __init__(self, builder: Builder, reach: Reach) -> None:
        tokens = builder.limits.max_num_batched_tokens
        self.reach = reach
        self.counts = key_counts(builder, reach)
        self._chosen = builder.table(tokens, reach.most_groups + reach.reads_tokens)
        self.pages = self._chosen.flatten()
        self.page_starts = builder.table(tokens).copy_(torch.arange(tokens) * self._chosen.shape[1])
        self.most_tokens = self._chosen.shape[1] * reach.ratio
        self._most_groups = _groups_in(builder.limits.max_model_len, reach)
        self._most_uncut_tokens = _MOST_UNCUT_TOKENS if builder.gpu else 0
        if builder.gpu:
            builder.hints.append(Hints(step_sizes=frozenset({_MOST_UNCUT_TOKENS})))

    @classmethod
    def of(cls, builder: Builder, reach: Reach) -> Self:
        reach = reach._replace(most_groups=min(reach.most_groups, _groups_in(builder.limits.max_model_len, reach)))
        return builder.shared((Selection, reach), lambda: cls(builder, reach))

    def store_keys(self, builder: Builder, name: str, width: int) -> Tensor:
        """Return the cache of an indexer's keys, which has one for each group."""
        page = (PAGE_SIZE // self.reach.ratio, width)
        return builder.store(name, Store("token", page, builder.cache_dtype, heads=Cut.of(1)))

    def scoring_cost(self, cache: Tensor, heads: int) -> KeyCost:
        return KeyCost(bytes=cache[0].nbytes / PAGE_SIZE, flops=2 * heads * cache.shape[2] / self.reach.ratio)

    def choose(self, batch: Batch, cache: Tensor, queries: Tensor, weights: Tensor) -> None:
        """With the host, long spans are scored by their true lengths, so that a run holds more of their tokens."""
        if batch.bucket.has_prompts and batch.bucket.tokens > self._most_uncut_tokens:
            batch.on_host(partial(self._choose_by_shape, batch, cache), queries, weights)
        else:
            self._choose(batch, cache, queries, weights, range(len(queries)), self._most_groups, share_keys=False)

    def _choose_by_shape(self, batch: Batch, cache: Tensor, shape: StepShape, queries: Tensor, weights: Tensor) -> None:
        choose = partial(self._choose, batch, cache, queries, weights)
        choose(range(shape.short_tokens), self._most_groups, share_keys=False)
        if shape.long_spans:
            longest = min(_groups_in(max(map(sum, shape.long_sizes)), self.reach), self._most_groups)
            choose(range(shape.short_tokens, shape.tokens), longest, share_keys=True)

    def _choose(
        self,
        batch: Batch,
        cache: Tensor,
        queries: Tensor,
        weights: Tensor,
        tokens: range,
        longest: int,
        *,
        share_keys: bool,
    ) -> None:
        """Choose for these tokens, which see at most `longest` keys. Its memory depends on the bucket alone."""
        first_pages = batch.inputs.first_pages
        longest_row = round_up(self._most_groups, ROW_ALIGNMENT)
        room = min(batch.bucket.tokens * longest_row, max(MOST_SCORES, longest_row))
        all_scores = weights.new_empty(room)
        candidates = weights.new_empty(room, dtype=torch.int32)
        row_length = round_up(longest, ROW_ALIGNMENT)
        at_once = room // row_length
        for first in tokens[::at_once]:
            rows = min(at_once, tokens.stop - first)
            scores = IndexScores(
                queries=queries,
                weights=weights,
                cache=cache,
                lengths=self.counts.groups,
                page_starts=first_pages,
                pages=batch.table.pages,
                first_token=first,
                top_k=self.reach.most_groups,
                share_keys=share_keys,
                into=all_scores[: rows * row_length].view(rows, row_length),
            )
            batch.run(
                ChooseKeys(
                    scores=batch.run(scores),
                    candidates=candidates,
                    lengths=self.counts.groups,
                    page_starts=first_pages,
                    pages=batch.table.pages,
                    page_size=cache.shape[1],
                    first_token=first,
                    into=self._chosen,
                    tails=self.counts.tails if self.reach.reads_tokens else None,
                )
            )


def _groups_in(tokens: int, reach: Reach) -> int:
    return max(1, tokens // reach.ratio)
