// The product for few tokens, whose time goes to reading the matrix. Each weight goes from memory to a register and
// is used there. Inputs are rows of float32.
#pragma once

#include "block.h"

namespace snug {
namespace {
namespace streamed {

constexpr int kRows = 4, kMostTokens = kLanes == 16 ? 4 : 2;  // whose sums fit the registers
constexpr Index kSlab = 8192;                                 // columns whose scales are at hand at once

inline void lay_out(float* inputs, const Array* tokens, Index count, const Matrix& matrix) {
    const Index width = padded(matrix.columns);
    for (Index token = 0; token < count; ++token) {
        for (Index column = 0; column < width; column += kStep) {
            write(inputs + token * width + column, arrange(tokens[token], column, matrix));
        }
    }
}

// Adds the products of kRows rows, from the block's `top`, over the columns from `begin` to `end`.
template <Type kType, int kTokens>
void add_products(const Block& block, Index top, Index token, Index begin, Index end,
                  const Scales<kType, kSlab>& scales, Results& results) {
    constexpr Index kStepBytes = bytes(kType, kStep);
    const Matrix& matrix = block.matrix;
    const Index width = padded(matrix.columns), lane = top % kLanes;
    const float* inputs = block.inputs + token * width;
    const Byte* rows[kRows];  // Past the last real one, they repeat it.
    UNROLL for (int r = 0; r < kRows; ++r) rows[r] = matrix.row(block.first_row + least(top + r, block.rows - 1));
    // The processor's own prefetcher stops at every page, so this asks for the next rows while it works on these.
    const Index ahead = kRows * matrix.row_bytes();

    Floats totals[kRows][kTokens] = {};
    for (Index group = 0, column = begin; column < end; ++group) {
        Floats sums[kRows][kTokens] = {};
        const auto step = [&](int r, const Byte* source) __attribute__((always_inline)) {
            const Pair weights = decode<kType>(source, scales.zero(group, lane + r));
            UNROLL for (int t = 0; t < kTokens; ++t) {
                sums[r][t] += weights.low * read<Floats>(inputs + t * width + column);
                sums[r][t] += weights.high * read<Floats>(inputs + t * width + column + kLanes);
            }
        };
        const Index last = least(column + matrix.group, end);
        for (; column + kStep <= last; column += kStep) {
            const Index offset = bytes(kType, column);
            UNROLL for (int r = 0; r < kRows; ++r) {
                prefetch(rows[r] + ahead + offset);
                if (kStepBytes > kCacheLine) prefetch(rows[r] + ahead + offset + kCacheLine);
                step(r, rows[r] + offset);
            }
        }
        if (column < last) [[unlikely]] {
            UNROLL for (int r = 0; r < kRows; ++r) {
                step(r, Padded(rows[r] + bytes(kType, column), bytes(kType, last - column)).data);
            }
            column = last;
        }
        UNROLL for (int r = 0; r < kRows; ++r) {
            UNROLL for (int t = 0; t < kTokens; ++t) totals[r][t] += sums[r][t] * scales.scale(group, lane + r);
        }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int t = 0; t < kTokens; ++t) results[token + t][top + r] += sum(totals[r][t]);
    }
}

// Takes the tokens from `token` on, in passes as wide as can be.
template <Type kType, int kTokens = kMostTokens>
INLINE void add_passes(const Block& block, Index top, Index token, Index begin, Index end,
                       const Scales<kType, kSlab>& scales, Results& results) {
    for (; token + kTokens <= block.tokens; token += kTokens) {
        add_products<kType, kTokens>(block, top, token, begin, end, scales, results);
    }
    if constexpr (kTokens > 1) add_passes<kType, kTokens - 1>(block, top, token, begin, end, scales, results);
}

template <Type kType>
void multiply(const Block& block, Results& results) {
    const Matrix& matrix = block.matrix;
    std::memset(results, 0, block.tokens * sizeof results[0]);
    for (Index first = 0; first < block.rows; first += kLanes) {
        const Index last = least(first + kLanes, block.rows);
        for (Index begin = 0; begin < matrix.columns; begin += kSlab) {
            const Index end = least(begin + kSlab, matrix.columns);
            const Scales<kType, kSlab> scales(matrix, block.first_row + first, last - first, begin, end);
            for (Index top = first; top < last; top += kRows) add_passes(block, top, 0, begin, end, scales, results);
        }
    }
}

}  // namespace streamed
}  // namespace
}  // namespace snug
