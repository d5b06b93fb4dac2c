// The GEMV serves few tokens, whose time goes to reading the matrix. Each weight goes from memory to a register and
// is used there. Inputs are rows of float32.
//
// A block is read as kRuns runs of consecutive rows, side by side. Each run is then a long stream of bytes, which the
// processor's prefetcher follows. Neighbouring rows side by side share pages, and are read a third more slowly.
#pragma once

#include "block.h"
#include "codecs/decoders.h"

namespace snug {
namespace {
namespace gemv {

constexpr int kRuns = 4, kMostTokens = kLanes == 16 ? 4 : 2;  // whose sums fit the registers
constexpr Index kStripe = 8192;                               // columns whose scales are at hand at once
constexpr Index kAhead = 512;                                 // bytes that a run asks for early
constexpr Index kFarAhead = 8192;  // bytes that all runs ask for earlier still, across the ends of rows and blocks

inline void lay_out(float* inputs, const Array* tokens, Index count, const Matrix& matrix) {
    const Index width = padded(matrix.columns);
    for (Index token = 0; token < count; ++token) {
        for (Index column = 0; column < width; column += kStep) {
            write(inputs + token * width + column, load_step(tokens[token], column, matrix.columns));
        }
    }
}

// A stripe is a block's columns from `begin` to `end`, with their scales.
template <class Decoder>
struct Stripe {
    using Scales = typename Decoder::template Scales<kStripe>;

    Index begin, end;
    Scales scales[kBlockRows / kLanes];

    Stripe(const Block& block, Index begin) : begin(begin), end(least(begin + kStripe, block.matrix.columns)) {
        for (Index top = 0; top < block.rows; top += kLanes) {
            scales[top / kLanes].read(block.matrix, block.first_row + top, least(kLanes, block.rows - top), begin, end);
        }
    }
};

// Adds the products of row `turn` of each run.
template <class Decoder, int kTokens>
void add_products(const Block& block, const Stripe<Decoder>& stripe, Index turn, Index token, Results& results) {
    constexpr Index kStepBytes = Decoder::bytes(kStep);
    const Matrix& matrix = block.matrix;
    const Index width = padded(matrix.columns);
    const Index run = ceil_div(block.rows, kRuns);
    const Index end = stripe.end;
    const float* inputs = block.inputs + token * width;
    const Index later = turn + least(ceil_div(kFarAhead, kRuns * matrix.row_bytes()), run);
    const Byte *rows[kRuns], *later_rows[kRuns];
    typename Stripe<Decoder>::Scales::Row scales[kRuns];
    UNROLL for (int r = 0; r < kRuns; ++r) {
        const size_t row = least(r * run + turn, block.rows - 1);  // Past the last real one, they repeat it.
        rows[r] = matrix.row(block.first_row + row);
        later_rows[r] = block.upcoming(r * run + (later < run ? later : later - run + block.rows));
        scales[r] = stripe.scales[row / kLanes].row(row % kLanes);
    }

    Floats totals[kRuns][kTokens] = {};
    for (Index group = 0, column = stripe.begin; column < end; ++group) {
        Floats sums[kRuns][kTokens] = {};
        const auto step = [&](int r, const Byte* source) ALWAYS_INLINE {
            const Pair weights = Decoder::decode(source);
            UNROLL for (int t = 0; t < kTokens; ++t) {
                sums[r][t] += weights.low * read<Floats>(inputs + t * width + column);
                sums[r][t] += weights.high * read<Floats>(inputs + t * width + column + kLanes);
            }
        };
        const Index last = least(column + matrix.group, end);
        for (; column + kStep <= last; column += kStep) {
            const Index offset = Decoder::bytes(column);
            UNROLL for (int r = 0; r < kRuns; ++r) {
                prefetch<Level::first>(rows[r] + offset + kAhead);
                if (kStepBytes > kCacheLine) prefetch<Level::first>(rows[r] + offset + kAhead + kCacheLine);
                prefetch(later_rows[r] + offset);
                if (kStepBytes > kCacheLine) prefetch(later_rows[r] + offset + kCacheLine);
                step(r, rows[r] + offset);
            }
        }
        if (column < last) [[unlikely]] {
            UNROLL for (int r = 0; r < kRuns; ++r) {
                step(r, Padded(rows[r] + Decoder::bytes(column), Decoder::bytes(last - column)).data);
            }
            column = last;
        }
        UNROLL for (int r = 0; r < kRuns; ++r) {
            UNROLL for (int t = 0; t < kTokens; ++t) totals[r][t] += sums[r][t] * scales[r][group];
        }
    }
    UNROLL for (int r = 0; r < kRuns; ++r) {
        UNROLL for (int t = 0; t < kTokens; ++t) results[token + t][r * run + turn] += sum(totals[r][t]);
    }
}

// Takes the tokens from `token` on, in passes as wide as can be.
template <class Decoder, int kTokens = kMostTokens>
INLINE void add_passes(const Block& block, const Stripe<Decoder>& stripe, Index turn, Index token, Results& results) {
    for (; token + kTokens <= block.tokens; token += kTokens) {
        add_products<Decoder, kTokens>(block, stripe, turn, token, results);
    }
    if constexpr (kTokens > 1) add_passes<Decoder, kTokens - 1>(block, stripe, turn, token, results);
}

template <class Decoder>
void multiply(const Block& block, Results& results) {
    std::memset(results, 0, block.tokens * sizeof results[0]);
    for (Index begin = 0; begin < block.matrix.columns; begin += kStripe) {
        const Stripe<Decoder> stripe(block, begin);
        for (Index turn = 0; turn < ceil_div(block.rows, kRuns); ++turn) add_passes(block, stripe, turn, 0, results);
    }
}

}  // namespace gemv
}  // namespace
}  // namespace snug
