// This engine multiplies bytes in AMX's tiles: 16 tokens by one group of a strip. A group's levels are already laid out
// as AMX wants its right side. Each group has its own scales, so its sums leave the tile before the next is begun.
#pragma once

#include "../tiles.h"
#include "engines.h"

namespace snug {
namespace {

// Two groups are under way at once. Registers 0 and 1 hold their sums, 2 and 3 their inputs, and 4 and 5 their levels.
template <int kGroup>
constexpr TileShapes kByteTiles = {
    .row_bytes = {64, 64, kGroup, kGroup, 64, 64},
    .rows = {16, 16, 16, 16, kGroup / 4, kGroup / 4},
};

// It reads whole tiles of inputs and writes whole tiles of totals. What lies past the last token is ignored.
template <int kGroup>
[[gnu::noinline]] void add_tiles(Floats* totals, const Panel& panel, const ByteInputs* inputs, Index tokens) {
    constexpr size_t kGroups = kChunk / kGroup;
    const size_t groups = panel.count * kGroups;
    for (Index first = 0; first < tokens; first += kLanes) {
        const auto inputs_of = [&](size_t group) { return inputs + (panel.first + group / kGroups) * tokens + first; };
        const auto left = [&](size_t group) { return inputs_of(group)->levels + group % kGroups * kGroup; };
        const auto right = [&](size_t group) { return panel.chunks[group / kGroups].levels + group % kGroups * 4; };
        Ints sums[4][kLanes];
        Floats held[kLanes];
        UNROLL for (int t = 0; t < kLanes; ++t) held[t] = totals[first + t];

        // The vector units scale one pair of groups while the tiles multiply the next.
        for (size_t next = 0; next < groups + 2; next += 2) {
            fence_tiles();
            if (next < groups) {
                const size_t second = least(next + 1, groups - 1);
                _tile_zero(0);
                _tile_loadd(2, left(next), sizeof(ByteInputs));
                _tile_loadd(4, right(next), sizeof(Words));
                _tile_dpbsud(0, 2, 4);
                _tile_zero(1);
                _tile_loadd(3, left(second), sizeof(ByteInputs));
                _tile_loadd(5, right(second), sizeof(Words));
                _tile_dpbsud(1, 3, 5);
            }
            for (size_t group = next - 2; next > 0 && group < size_t(least(next, groups)); ++group) {
                const Floats scale = panel.chunks[group / kGroups].scales[group % kGroups];
                const Floats offset = panel.chunks[group / kGroups].offsets[group % kGroups];
                const ByteInputs* own = inputs_of(group);
                UNROLL for (int t = 0; t < kLanes; ++t) {
                    held[t] -= offset * own[t].sum_of<kGroup>(group % kGroups);
                    held[t] += to_floats(Words(sums[group % 4][t])) * scale * own[t].scale;
                }
            }
            if (next < groups) {
                _tile_stored(0, sums[next % 4], sizeof(Ints));
                _tile_stored(1, sums[next % 4 + 1], sizeof(Ints));
            }
        }
        UNROLL for (int t = 0; t < kLanes; ++t) totals[first + t] = held[t];
    }
}

}  // namespace
}  // namespace snug
