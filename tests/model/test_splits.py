from hypothesis import given, settings
from hypothesis import strategies as st

from snugllm.model.blocks.attention import AttentionSpec
from snugllm.model.blocks.moe import MoeSpec
from snugllm.model.blocks.rotary import RopeSpec
from snugllm.spec.placement import Offload, Placement, Shard
from snugllm.spec.routing import RouterSpec

any_split = settings(max_examples=200, deadline=None, derandomize=True)
RANKS, BLOCKS = st.integers(1, 40), st.sampled_from([1, 8, 32, 128])


def shards(ranks, **placement):
    return [Shard(Placement(ranks, **placement), rank) for rank in range(ranks)]


def attention(heads, kv_heads, head_dim=128):
    return AttentionSpec("self_attn", heads, kv_heads, head_dim, 1.0, RopeSpec(head_dim, 1e4))


@any_split
@given(RANKS, BLOCKS, st.integers(1, 3000))
def test_widths_are_covered_once_in_whole_blocks(ranks, block, width):
    cuts = [shard.width(width) for shard in shards(ranks, block=block)]
    assert [column for cut in cuts for column in cut.own] == list(range(width))
    assert all(cut.own.start % block == 0 for cut in cuts if cut)
    assert max(map(len, cuts)) - min(map(len, cuts)) < 2 * max(block, 16)


@any_split
@given(RANKS, BLOCKS, st.integers(1, 12), st.integers(1, 12), st.sampled_from([20, 64, 80, 128]))
def test_each_query_head_is_on_one_rank_with_its_kv_head(ranks, block, kv_heads, group, head_dim):
    parts = [attention(kv_heads * group, kv_heads, head_dim).split(shard) for shard in shards(ranks, block=block)]
    assert sorted(head for queries, _ in parts for head in queries.own) == list(range(kv_heads * group))
    for queries, kv in (part for part in parts if part.queries):
        assert queries.own.start * head_dim % block == 0
        local_group = len(queries) // len(kv)
        assert [head // group for head in queries.own] == [head for head in kv.own for _ in range(local_group)]


def test_kv_heads_are_repeated_when_ranks_outnumber_them():
    parts = [attention(64, 4).split(shard) for shard in shards(8, block=128)]
    assert sorted((kv.own.start, len(kv), len(queries)) for queries, kv in parts) == [(n // 2, 1, 8) for n in range(8)]


@any_split
@given(RANKS, st.integers(1, 64), st.data())
def test_whole_experts_are_each_in_one_place(ranks, experts, data):
    offload = Offload(data.draw(st.integers(0, experts)), 512, 1)
    spec = MoeSpec(experts, 384, RouterSpec(1, True))
    shares = [spec.split(shard) for shard in shards(ranks, whole_experts=True, offload=offload)]
    assert [expert for share in shares for expert in (*share.resident, *share.hosted)] == list(range(experts))
    assert sum(len(share.resident) for share in shares) == offload.gpu_experts
