// This engine multiplies bytes in AMX's tiles: 16 tokens by one chunk of a strip, whose levels are already laid out as
// AMX wants its right side. Each chunk has its own scales, so its sums leave the tile before the next is begun.
#pragma once

#include "../tiles.h"
#include "engines.h"

namespace snug {
namespace {

// Two chunks are under way at once. Registers 0 and 1 hold their sums, 2 and 3 their inputs, and 4 and 5 their levels.
constexpr TileShapes kByteTiles = {
    .row_bytes = {64, 64, kChunk, kChunk, 64, 64},
    .rows = {16, 16, 16, 16, kChunk / 4, kChunk / 4},
};

// It takes groups of 32, and reads and writes whole tiles of tokens. What lies past the last token is ignored.
inline void add_byte_tiles(Floats* totals, const Panel& panel, const ByteInputs* inputs, Index tokens) {
    for (Index first = 0; first < tokens; first += kLanes) {
        const auto inputs_of = [&](Index chunk) { return inputs + (panel.first + chunk) * tokens + first; };
        Ints sums[4][kLanes];
        Floats held[kLanes];
        UNROLL for (int t = 0; t < kLanes; ++t) held[t] = totals[first + t];

        // The vector units scale one pair of chunks while the tiles multiply the next.
        for (Index next = 0; next < panel.count + 2; next += 2) {
            fence_tiles();
            if (next < panel.count) {
                const Index second = least(next + 1, panel.count - 1);
                _tile_zero(0);
                _tile_loadd(2, inputs_of(next), sizeof(ByteInputs));
                _tile_loadd(4, panel.chunks[next].levels, sizeof(Words));
                _tile_dpbsud(0, 2, 4);
                _tile_zero(1);
                _tile_loadd(3, inputs_of(second), sizeof(ByteInputs));
                _tile_loadd(5, panel.chunks[second].levels, sizeof(Words));
                _tile_dpbsud(1, 3, 5);
            }
            for (Index i = std::max<Index>(0, next - 2); i < least(next, panel.count); ++i) {
                const Chunk& chunk = panel.chunks[i];
                const ByteInputs* own = inputs_of(i);
                UNROLL for (int t = 0; t < kLanes; ++t) {
                    held[t] -= chunk.offsets[0] * own[t].sum;
                    held[t] += to_floats(Words(sums[i % 4][t])) * chunk.scales[0] * own[t].scale;
                }
            }
            if (next < panel.count) {
                _tile_stored(0, sums[next % 4], sizeof(Ints));
                _tile_stored(1, sums[next % 4 + 1], sizeof(Ints));
            }
        }
        UNROLL for (int t = 0; t < kLanes; ++t) totals[first + t] = held[t];
    }
}

}  // namespace
}  // namespace snug
