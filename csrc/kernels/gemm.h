// The GEMM serves many tokens, whose time goes to arithmetic. A panel of the matrix is decoded into the first-level
// cache and multiplied by every token. Vectors run across tokens, which is why the matrix needs no repacking.
//
// An engine does the arithmetic. Its inputs are tiles of kLanes tokens: [padded columns / kColumnsPerLane][kLanes].
#pragma once

#include "block.h"
#include "codecs/decoders.h"

namespace snug {
namespace {
namespace gemm {

using Sums = Floats[kBlockTokens / kLanes];  // of one row

// Asks for the next panel's bytes a few lines at a time, so that they arrive during this one's arithmetic.
class Lookahead {
  public:
    // `offset` and `length` are in bytes, and pick a part of each row.
    Lookahead(const Matrix& matrix, Index first_row, Index rows, Index offset, Index length)
        : row_(matrix.row(first_row) + offset), row_bytes_(matrix.row_bytes()), length_(length), rows_(rows) {}

    INLINE void fetch_line() {
        if (rows_ <= 0) return;
        prefetch(row_ + offset_);
        offset_ += kCacheLine;
        if (offset_ >= length_) offset_ = 0, row_ += row_bytes_, --rows_;
    }

  private:
    const Byte* row_;
    Index row_bytes_, length_, rows_, offset_ = 0;
};

// This engine does multiply-adds in float32.
struct VectorEngine {
    static constexpr Index kRows = kLanes == 16 ? 8 : 4, kDepth = 256, kColumnsPerLane = 1;

    alignas(kCacheLine) float panel[kRows][kDepth];

    static Floats input(Pair step, int part) { return part ? step.high : step.low; }

    template <class Decoder>
    void fill(const Matrix& matrix, Index first_row, Index rows, Index begin, Index end) {
        const auto take = [this](Index row, Index column, Pair weights) {
            write(&panel[row][column], weights.low);
            write(&panel[row][column + kLanes], weights.high);
        };
        decode_block<Decoder, kDepth>(matrix, first_row, rows, begin, end, take);
    }

    template <int kTiles = 3>
    void add(Sums* sums, const float* inputs, Index tile_size, Index tile, Index tiles, Index depth, Lookahead& next) {
        // Two passes of two tiles keep the multipliers busier than one of three and one of one.
        for (; tile + kTiles <= tiles && (kTiles != 3 || tiles - tile != 4); tile += kTiles) {
            Lookahead ahead = next;
            Floats held[kRows][kTiles];
            UNROLL for (int r = 0; r < kRows; ++r) {
                UNROLL for (int t = 0; t < kTiles; ++t) held[r][t] = sums[r][tile + t];
            }
            for (Index first = 0; first < depth; first += 4) {
                ahead.fetch_line();
                _Pragma("GCC unroll 1") for (Index k = first; k < first + 4; ++k) {
                    Floats x[kTiles];
                    UNROLL for (int t = 0; t < kTiles; ++t) {
                        x[t] = read<Floats>(inputs + (tile + t) * tile_size + k * kLanes);
                    }
                    UNROLL for (int r = 0; r < kRows; ++r) {
                        UNROLL for (int t = 0; t < kTiles; ++t) held[r][t] += x[t] * panel[r][k];
                    }
                }
            }
            UNROLL for (int r = 0; r < kRows; ++r) {
                UNROLL for (int t = 0; t < kTiles; ++t) sums[r][tile + t] = held[r][t];
            }
            next = ahead;
        }
        if constexpr (kTiles > 1) add<kTiles - 1>(sums, inputs, tile_size, tile, tiles, depth, next);
    }
};

// Lays out up to kLanes tokens as one tile.
template <class Engine>
void lay_out(float* tile, const Array* tokens, Index count, const Matrix& matrix) {
    constexpr int kParts = 2 / Engine::kColumnsPerLane;  // vectors to a step
    for (Index column = 0; column < padded(matrix.columns); column += kStep) {
        Floats parts[kParts][kLanes];
        for (Index token = 0; token < kLanes; ++token) {
            const Pair step = token < count ? load_step(tokens[token], column, matrix.columns) : Pair{};
            UNROLL for (int part = 0; part < kParts; ++part) parts[part][token] = Engine::input(step, part);
        }
        for (auto& part : parts) transpose(part);
        std::memcpy(tile + column / Engine::kColumnsPerLane * kLanes, parts, sizeof parts);
    }
}

template <class Engine, class Decoder>
void multiply(const Block& block, Results& results) {
    const Matrix& matrix = block.matrix;
    const Index tiles = ceil_div(block.tokens, kLanes), tile_size = padded(matrix.columns) * kLanes;
    const Index height = round_up(block.rows, Engine::kRows > kLanes ? Engine::kRows : kLanes);
    Sums sums[kBlockRows];
    for (Index row = 0; row < height; ++row) std::memset(sums[row], 0, tiles * sizeof(Floats));

    Engine engine;
    const auto panel_at = [&](Index top, Index begin) {
        if (top >= block.rows) top = 0, begin += Engine::kDepth;
        if (begin >= matrix.columns) top = block.rows, begin = 0;  // The thread's next block is usually the one below.
        const Index end = least(begin + Engine::kDepth, matrix.columns);
        return Lookahead(matrix, block.first_row + top, Engine::kRows, Decoder::bytes(begin),
                         Decoder::bytes(end - begin));
    };
    for (Index begin = 0; begin < matrix.columns; begin += Engine::kDepth) {
        const Index end = least(begin + Engine::kDepth, matrix.columns);
        const float* inputs = block.inputs + begin / Engine::kColumnsPerLane * kLanes;
        for (Index top = 0; top < block.rows; top += Engine::kRows) {
            const Index rows = least(Engine::kRows, block.rows - top);
            if (rows < Engine::kRows) std::memset(engine.panel, 0, sizeof engine.panel);
            engine.template fill<Decoder>(matrix, block.first_row + top, rows, begin, end);
            Lookahead next = panel_at(top + Engine::kRows, begin);
            engine.add(sums + top, inputs, tile_size, 0, tiles, round_up(end - begin, kStep), next);
        }
    }

    for (Index top = 0; top < block.rows; top += kLanes) {
        for (Index tile = 0; tile < tiles; ++tile) {
            Floats square[kLanes];
            UNROLL for (int i = 0; i < kLanes; ++i) square[i] = sums[top + i][tile];
            transpose(square);
            UNROLL for (int i = 0; i < kLanes; ++i) write(&results[tile * kLanes + i][top], square[i]);
        }
    }
}

}  // namespace gemm
}  // namespace
}  // namespace snug
