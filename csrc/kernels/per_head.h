// Latent attention multiplies each head by rows of its own. This takes matrices whose weights are floats.
#pragma once

#include "../pool.h"
#include "block.h"
#include "codecs/decoders.h"

namespace snug {
namespace {

// This is one head's work for a few tokens. It decodes the head's weights once, a panel at a time.
class HeadMatmul {
  public:
    static constexpr Index kTokens = 16;

    HeadMatmul(const PerHeadMatmul& op, Index head, Index first_token)
        : op_(op), head_(head), first_token_(first_token), tokens_(least(kTokens, op.tokens - first_token)) {}

    void absorb() {
        for (Index begin = 0; begin < op_.matrix.columns; begin += kColumns) {
            const Index width = least(kColumns, op_.matrix.columns - begin);
            float sums[kTokens][kColumns];
            std::memset(sums, 0, tokens_ * sizeof sums[0]);
            for (Index top = 0; top < op_.rows; top += kRows) {
                const Index height = decode_panel(top, begin, width);
                for (Index token = 0; token < tokens_; ++token) {
                    add_rows(input(token) + top, height, width, sums[token]);
                }
            }
            for (Index token = 0; token < tokens_; ++token) {
                copy(op_.out + (place(token) * op_.matrix.columns + begin), Array::of(sums[token]), width);
            }
        }
    }

    void expand() {
        for (Index top = 0; top < op_.rows; top += kRows) {
            float sums[kTokens][kRows] = {};
            Index height = 0;
            for (Index begin = 0; begin < op_.matrix.columns; begin += kColumns) {
                const Index width = least(kColumns, op_.matrix.columns - begin);
                height = decode_panel(top, begin, width);
                for (Index token = 0; token < tokens_; ++token) {
                    add_dots(input(token) + begin, height, width, sums[token]);
                }
            }
            for (Index token = 0; token < tokens_; ++token) {
                copy(op_.out + (place(token) * op_.rows + top), Array::of(sums[token]), height);
            }
        }
    }

  private:
    static constexpr Index kRows = 8, kColumns = 512;

    Index place(Index token) const { return (first_token_ + token) * op_.heads + head_; }
    Array input(Index token) const { return op_.x + place(token) * op_.x_width; }

    // Returns the panel's real rows. Any others are zeros.
    Index decode_panel(Index top, Index begin, Index width) {
        const Index height = least(kRows, op_.rows - top);
        const Index first_row = head_ * (op_.matrix.rows / op_.heads) + op_.first_row + top;
        const auto take = [&](Index row, Index column, Pair weights) { write(&panel_[row][column], weights); };
        with_decoder(op_.matrix, [&]<class Decoder> {
            decode_block<Decoder, kColumns>(op_.matrix, first_row, height, begin, begin + width, take);
        });
        std::memset(panel_ + height, 0, (kRows - height) * sizeof panel_[0]);
        return height;
    }

    // Adds the panel's rows to `sums`, each times one of `x`.
    void add_rows(Array x, Index height, Index width, float* sums) const {
        float factors[kRows] = {};
        copy(Array::of(factors), x, height);
        for (Index column = 0; column < width; column += kLanes) {
            Floats total = read<Floats>(sums + column);
            UNROLL for (Index row = 0; row < kRows; ++row) total += factors[row] * read<Floats>(&panel_[row][column]);
            write(sums + column, total);
        }
    }

    // Adds the product of each of the panel's rows with `x` to one of `sums`.
    void add_dots(Array x, Index height, Index width, float* sums) const {
        Floats totals[kRows] = {};
        for (Index column = 0; column < width; column += kLanes) {
            const Floats values = load(x, column, width);
            UNROLL for (Index row = 0; row < kRows; ++row) totals[row] += values * read<Floats>(&panel_[row][column]);
        }
        for (Index row = 0; row < height; ++row) sums[row] += sum(totals[row]);
    }

    const PerHeadMatmul& op_;
    const Index head_, first_token_, tokens_;
    alignas(kCacheLine) float panel_[kRows][kColumns];
};

inline void per_head_matmul(const PerHeadMatmul& op) {
    const Index groups = ceil_div(op.tokens, HeadMatmul::kTokens);
    parallel(op.heads * groups, [&](Index task) {
        HeadMatmul work(op, task / groups, task % groups * HeadMatmul::kTokens);
        op.absorb ? work.absorb() : work.expand();
    });
}

}  // namespace
}  // namespace snug
