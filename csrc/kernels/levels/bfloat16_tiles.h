// This engine rounds decoded weights to bfloat16, and multiplies them in AMX's tiles. Sums then stay in the tiles from
// chunk to chunk, which repays the decoding where tokens are many.
#pragma once

#include "../block.h"
#include "../tiles.h"
#include "kernels.h"

namespace snug {
namespace {

using Bfloat16Inputs = __m512bh;

INLINE Bfloat16Inputs to_bfloat16(const FloatInputs& inputs) {
    return _mm512_cvtne2ps_pbh(inputs.vectors[1], inputs.vectors[0]);
}

// Registers 0 to 3 hold sums, 4 and 5 two tiles of tokens, and 6 and 7 a chunk of two strips.
class Bfloat16Tiles {
  public:
    Bfloat16Tiles(const Block& block, const Kernels& kernels) : block_(block), kernels_(kernels) {}

    void multiply(Results& results) {
        const Index chunks = ceil_div(block_.matrix.columns, kChunk);
        std::memset(results, 0, round_up(block_.tokens, kLanes) * sizeof results[0]);
        for (Index top = 0; top < block_.rows; top += kRows) {
            for (Index first = 0; first < chunks; first += kDepth) {
                const Index end = least(first + kDepth, chunks);
                kernels_.group == 16 ? fill<16>(top, first, end) : fill<32>(top, first, end);
                add(results, top, first, end);
            }
        }
    }

  private:
    static constexpr Index kRows = 2 * kLanes, kDepth = 2 * kSpanChunks;

    // A lane of the result holds that lane of both.
    INLINE static Words side_by_side(Floats first, Floats second) {
        const Words order = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (kLanes << 16);
        return Words(_mm512_permutexvar_epi16(__m512i(order), __m512i(_mm512_cvtne2ps_pbh(second, first))));
    }

    template <int kGroup>
    void fill(Index top, Index first, Index end) {
        Panel panel;
        for (Index strip = 0; strip < 2; ++strip) {
            const Index row = top + strip * kLanes;
            for (panel.first = first; panel.first < end; panel.first += kSpanChunks) {
                panel.count = least(kSpanChunks, end - panel.first);
                kernels_.fill(panel, block_.matrix, {block_.first_row + row, block_.upcoming(row + kRows)});
                for (Index i = 0; i < panel.count; ++i) {
                    Floats weights[kChunk];
                    to_weights<kGroup>(panel.chunks[i], weights);
                    Words* tile = weights_[panel.first - first + i][strip];
                    UNROLL for (int k = 0; k < kChunk; k += 2) tile[k / 2] = side_by_side(weights[k], weights[k + 1]);
                }
            }
        }
    }

    // It reads and writes whole tiles of tokens. What lies past the last token is ignored.
    void add(Results& results, Index top, Index first, Index end) const {
        constexpr Index kPitch = sizeof(results[0]);
        const Index tokens = block_.tokens;
        fence_tiles();
        for (Index token = 0; token < tokens; token += 2 * kLanes) {
            const bool both = token + kLanes < tokens;
            _tile_loadd(0, &results[token][top], kPitch);
            _tile_loadd(1, &results[token][top + kLanes], kPitch);
            if (both) {
                _tile_loadd(2, &results[token + kLanes][top], kPitch);
                _tile_loadd(3, &results[token + kLanes][top + kLanes], kPitch);
            }
            for (Index chunk = first; chunk < end; ++chunk) {
                const auto* inputs = reinterpret_cast<const Bfloat16Inputs*>(block_.inputs) + chunk * tokens + token;
                _tile_stream_loadd(4, inputs, 64);
                _tile_loadd(6, weights_[chunk - first][0], 64);
                _tile_dpbf16ps(0, 4, 6);
                _tile_loadd(7, weights_[chunk - first][1], 64);
                _tile_dpbf16ps(1, 4, 7);
                if (both) {
                    _tile_stream_loadd(5, inputs + kLanes, 64);
                    _tile_dpbf16ps(2, 5, 6);
                    _tile_dpbf16ps(3, 5, 7);
                }
            }
            _tile_stored(0, &results[token][top], kPitch);
            _tile_stored(1, &results[token][top + kLanes], kPitch);
            if (both) {
                _tile_stored(2, &results[token + kLanes][top], kPitch);
                _tile_stored(3, &results[token + kLanes][top + kLanes], kPitch);
            }
        }
        fence_tiles();
    }

    const Block& block_;
    const Kernels& kernels_;
    const Tiles registers_{kWholeTiles};
    Words weights_[kDepth][2][kChunk / 2];
};

}  // namespace
}  // namespace snug
