// This is the GEMM's engine for AMX, which multiplies tiles of bfloat16 and sums in float32.
#pragma once

#include "gemm.h"
#include "tiles.h"

namespace snug {
namespace {
namespace gemm {

// Registers 0 to 3 hold sums, 4 and 5 the panel's two halves, and 6 and 7 two tiles of tokens.
struct AmxEngine {
    static constexpr Index kRows = 32, kDepth = 512, kColumnsPerLane = 2;

    alignas(kCacheLine) uint16_t panel[kDepth / kStep][kRows][kStep];  // so that each register's load is contiguous

    const Tiles registers{kWholeTiles};

    static Floats input(Pair step, int = 0) { return Floats(_mm512_cvtne2ps_pbh(step.high, step.low)); }

    template <class Decoder>
    void fill(const Matrix& matrix, Index first_row, Index rows, Index begin, Index end) {
        if (std::is_same_v<Decoder, PlainDecoder<Type::bfloat16>> && (end - begin) % kStep == 0) {
            for (Index row = 0; row < rows; ++row) {
                const Byte* source = matrix.row(first_row + row) + Decoder::bytes(begin);
                for (Index step = 0; step < (end - begin) / kStep; ++step) {
                    write(panel[step][row], read<Floats>(source + Decoder::bytes(step * kStep)));
                }
            }
            return;
        }
        const auto take = [this](Index row, Index column, Pair weights) {
            write(panel[column / kStep][row], input(weights));
        };
        decode_block<Decoder, kDepth>(matrix, first_row, rows, begin, end, take);
    }

    void add(Sums* sums, const float* inputs, Index tile_size, Index tile, Index tiles, Index depth, Lookahead& next) {
        // The next panel has at most a line for each row and step of this one.
        const Index lines = ceil_div(kRows, ceil_div(tiles, 2));
        fence_tiles();
        for (; tile < tiles; tile += 2) {
            const bool both = tile + 1 < tiles;
            _tile_loadd(0, &sums[0][tile], sizeof(Sums));
            _tile_loadd(1, &sums[16][tile], sizeof(Sums));
            if (both) {
                _tile_loadd(2, &sums[0][tile + 1], sizeof(Sums));
                _tile_loadd(3, &sums[16][tile + 1], sizeof(Sums));
            }
            for (Index step = 0; step < depth / kStep; ++step) {
                const float* x = inputs + tile * tile_size + step * 16 * kLanes;
                _tile_loadd(4, panel[step][0], 64);
                _tile_stream_loadd(6, x, 64);
                _tile_dpbf16ps(0, 4, 6);
                _tile_loadd(5, panel[step][16], 64);
                _tile_dpbf16ps(1, 5, 6);
                if (both) {
                    _tile_stream_loadd(7, x + tile_size, 64);
                    _tile_dpbf16ps(2, 4, 7);
                    _tile_dpbf16ps(3, 5, 7);
                }
                for (Index line = 0; line < lines; ++line) next.fetch_line();
            }
            _tile_stored(0, &sums[0][tile], sizeof(Sums));
            _tile_stored(1, &sums[16][tile], sizeof(Sums));
            if (both) {
                _tile_stored(2, &sums[0][tile + 1], sizeof(Sums));
                _tile_stored(3, &sums[16][tile + 1], sizeof(Sums));
            }
        }
        fence_tiles();
    }
};

}  // namespace gemm
}  // namespace
}  // namespace snug
