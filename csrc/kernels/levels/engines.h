// An engine multiplies decoded chunks by every token, and adds the products to the strip's totals.
#pragma once

#include "inputs.h"

namespace snug {
namespace {

// A panel is some neighbouring chunks of a strip, decoded into the first-level cache.
struct Panel {
    static constexpr Index kChunks = 2 * kSpanChunks;

    Chunk chunks[kChunks];
    Index first, count;
};

// This is a chunk's product with one token, as each group's exact sum and the factor that it needs.
template <int kGroup>
struct Product {
    Ints sums[kChunk / kGroup];
    Floats factors[kChunk / kGroup];

    INLINE void add_to(Floats& total) const {
        UNROLL for (int i = 0; i < kChunk / kGroup; ++i) total += to_floats(Words(sums[i])) * factors[i];
    }
};

// Takes the offsets' part of a product off `total`, and returns the rest.
template <int kGroup, int kMost>
INLINE Product<kGroup> start_product(Floats& total, const Chunk& chunk, const ByteInputs& inputs) {
    Product<kGroup> product;
    UNROLL for (int i = 0; i < kChunk / kGroup; ++i) {
        product.sums[i] = dot<kGroup / 4, kMost>(chunk.levels + i * kGroup / 4, inputs.levels + i * kGroup);
        product.factors[i] = chunk.scales[i] * inputs.scale;
        total -= chunk.offsets[i] * inputs.sum_of<kGroup>(i);
    }
    return product;
}

template <int kGroup, int kMost>
INLINE void add_products(Floats* totals, const Chunk& chunk, const ByteInputs* inputs, Index tokens) {
    _Pragma("GCC unroll 2") for (Index token = 0; token < tokens; ++token) {
        Floats total = totals[token];
        start_product<kGroup, kMost>(total, chunk, inputs[token]).add_to(total);
        totals[token] = total;
    }
}

template <int kGroup, int kMost>
[[gnu::noinline]] void add_bytes(Floats* totals, const Panel& panel, const ByteInputs* inputs, Index tokens) {
    for (Index i = 0; i < panel.count; ++i) {
        add_products<kGroup, kMost>(totals, panel.chunks[i], inputs + (panel.first + i) * tokens, tokens);
    }
}

// Takes the tokens from `token` on, in passes as wide as can be. A narrow pass splits its sums, or each multiply-add
// would wait for the last.
template <int kTokens = 8>
INLINE void add_float_passes(Floats* totals, const Floats* weights, const FloatInputs* inputs, Index token, Index end) {
    constexpr int kSplits = 8 / kTokens;
    for (; token + kTokens <= end; token += kTokens) {
        Floats sums[kTokens][kSplits] = {};
        for (int first = 0; first < kChunk; first += kSplits) {
            UNROLL for (int i = 0; i < kSplits; ++i) {
                const int k = first + i;
                UNROLL for (int t = 0; t < kTokens; ++t) sums[t][i] += weights[k] * inputs[token + t][k];
            }
        }
        UNROLL for (int t = 0; t < kTokens; ++t) {
            UNROLL for (int i = 1; i < kSplits; ++i) sums[t][0] += sums[t][i];
            totals[token + t] += sums[t][0];
        }
    }
    if constexpr (kTokens > 1) add_float_passes<kTokens / 2>(totals, weights, inputs, token, end);
}

// The weights are in the order of the levels.
template <int kGroup>
INLINE void to_weights(const Chunk& chunk, Floats (&weights)[kChunk]) {
    UNROLL for (int vector = 0; vector < kChunk / 4; ++vector) {
        const int group = 4 * vector / kGroup;
        UNROLL for (int place = 0; place < 4; ++place) {
            const Floats level = level_at(chunk.levels[vector], place);
            weights[4 * vector + place] = level * chunk.scales[group] - chunk.offsets[group];
        }
    }
}

template <int kGroup>
[[gnu::noinline]] void add_floats(Floats* totals, const Panel& panel, const FloatInputs* inputs, Index tokens) {
    for (Index i = 0; i < panel.count; ++i) {
        Floats weights[kChunk];
        to_weights<kGroup>(panel.chunks[i], weights);
        add_float_passes(totals, weights, inputs + (panel.first + i) * tokens, 0, tokens);
    }
}

}  // namespace
}  // namespace snug
