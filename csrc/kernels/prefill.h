// This is grouped-query attention for spans of many tokens. A *row* is one token's query head. Vectors run across the
// rows that share a KV head, so the softmax needs no sum across lanes.
#pragma once

#include <algorithm>

#include "elementwise.h"

namespace snug {
namespace {

// A span's new tokens start at `first_token` of the step's, and follow `prefix` cached ones.
struct PrefillSpan {
    Index first_token, tokens, prefix;
    const int32_t* pages;
};

// Some rows of one span and KV head, with a running softmax over kKeys keys at a time.
class RowsAttention {
  public:
    static constexpr Index kVectors = 3, kRows = kVectors * kLanes;

    RowsAttention(const PrefillAttention& op, const PrefillSpan& span, Index kv_head, Index first_row)
        : op_(op),
          span_(span),
          kv_head_(kv_head),
          group_(op.heads / op.cache.kv_heads),
          width_(op.cache.head_dim),
          first_row_(first_row),
          rows_(least(kRows, span.tokens * group_ - first_row)) {}

    void run() {
        start();
        const Index begin = op_.window ? std::max<Index>(0, position(0) + 1 - op_.window) : 0;
        const Index end = position(kRows - 1) + 1;
        for (Index first = begin; first < end; first += kKeys) {
            read_entries(first, end);
            multiply<kPitch, 1>(scores_, kKeys, keys_[0], queries_, width_, nullptr);
            Rows decay;
            soften(first, decay);
            multiply<1, kPitch>(totals_, width_, values_[0], scores_, kKeys, decay);
        }
        finish();
    }

  private:
    static constexpr Index kKeys = 32, kAtOnce = 4;
    static constexpr Index kPitch = kWidestHead + 16;  // A power of two would put every key in one set of the cache.
    static constexpr float kBelowAnyScore = -1e30f;
    using Rows = Floats[kVectors];

    // Past the last real row, these repeat it.
    Index own(Index row) const { return first_row_ + least(row, rows_ - 1); }
    Index position(Index row) const { return span_.prefix + own(row) / group_; }
    Index head(Index row) const { return kv_head_ * group_ + own(row) % group_; }
    Index offset(Index row) const { return ((span_.first_token + own(row) / group_) * op_.heads + head(row)) * width_; }

    void start() {
        for (Index v = 0; v < kVectors; ++v) {
            Array rows[kLanes];
            for (int lane = 0; lane < kLanes; ++lane) {
                rows[lane] = op_.queries + offset(v * kLanes + lane);
                positions_[v][lane] = position(v * kLanes + lane);
            }
            for (Index i = 0; i < width_; i += kLanes) {
                Floats square[kLanes];
                for (int lane = 0; lane < kLanes; ++lane) square[lane] = load(rows[lane], i, width_) * float(op_.scale);
                transpose(square);
                for (int k = 0; k < kLanes; ++k) queries_[i + k][v] = square[k], totals_[i + k][v] = Floats{};
            }
            // A sink is a first key, with its own score and a value of zeros.
            for (int lane = 0; lane < kLanes; ++lane) {
                peaks_[v][lane] = op_.sinks ? op_.sinks[head(v * kLanes + lane)] : kBelowAnyScore;
            }
            masses_[v] = splat(op_.sinks ? 1 : 0);
        }
    }

    // With a window, the cached keys are in a ring, and the new ones in the step's own cache.
    Array key_at(Index position) const {
        Cache cache = op_.cache;
        const Index size = cache.page_size;
        if (!op_.window) return cache.key(span_.pages[position / size], position % size, kv_head_);
        Index location = span_.pages[0] * size + position % op_.window;
        if (position >= span_.prefix) {
            cache.entries = op_.step_cache;
            location = span_.first_token + position - span_.prefix;
        }
        return cache.key(location / size, location % size, kv_head_);
    }

    // Past `end` this reads the last entry again: unwritten cache may hold NaN.
    void read_entries(Index first, Index end) {
        const Index to_value = op_.cache.page_size * op_.cache.kv_heads * width_;
        with_float_type(op_.cache.entries.type, [&]<Type kType> {
            for (Index k = 0; k < kKeys; ++k) {
                const Array key = key_at(least(first + k, end - 1)), value = key + to_value;
                for (Index i = 0; i < width_; i += kLanes) {
                    write(&keys_[k][i], load<kType>(key.data, i, width_));
                    write(&values_[k][i], load<kType>(value.data, i, width_));
                }
            }
        });
    }

    // Sets `out[i]` to the sum of `left[i * kOuter + k * kInner] * right[k]`, plus any `decay` times what it held.
    template <Index kOuter, Index kInner>
    INLINE static void multiply(Rows* out, Index count, const float* left, const Rows* right, Index depth,
                                const Floats* decay) {
        for (Index first = 0; first < count; first += kAtOnce) {
            Floats held[kAtOnce][kVectors];
            UNROLL for (int i = 0; i < kAtOnce; ++i) {
                UNROLL for (int v = 0; v < kVectors; ++v) held[i][v] = decay ? out[first + i][v] * decay[v] : Floats{};
            }
            _Pragma("GCC unroll 1") for (Index k = 0; k < depth; ++k) {
                UNROLL for (int i = 0; i < kAtOnce; ++i) {
                    const float factor = left[(first + i) * kOuter + k * kInner];
                    UNROLL for (int v = 0; v < kVectors; ++v) held[i][v] += right[k][v] * factor;
                }
            }
            UNROLL for (int i = 0; i < kAtOnce; ++i) {
                UNROLL for (int v = 0; v < kVectors; ++v) out[first + i][v] = held[i][v];
            }
        }
    }

    // Turns the scores into odds, and gives the factor by which the earlier ones shrink.
    void soften(Index first, Rows& decay) {
        const uint32_t reach = op_.window ? op_.window : INT32_MAX;
        for (Index v = 0; v < kVectors; ++v) {
            const auto is_visible = [&](Index k) { return Words(positions_[v] - int32_t(first + k)) < reach; };
            Floats peak = peaks_[v], mass = {};
            for (Index k = 0; k < kKeys; ++k) {
                const Floats score = is_visible(k) ? scores_[k][v] : splat(kBelowAnyScore);
                peak = score > peak ? score : peak;
            }
            for (Index k = 0; k < kKeys; ++k) {
                scores_[k][v] = is_visible(k) ? exp(scores_[k][v] - peak) : Floats{};
                mass += scores_[k][v];
            }
            decay[v] = exp(peaks_[v] - peak);
            peaks_[v] = peak;
            masses_[v] = masses_[v] * decay[v] + mass;
        }
    }

    void finish() const {
        for (Index v = 0; v * kLanes < rows_; ++v) {
            for (Index i = 0; i < width_; i += kLanes) {
                Floats square[kLanes];
                for (int k = 0; k < kLanes; ++k) square[k] = totals_[i + k][v] / masses_[v];
                transpose(square);
                for (Index lane = 0; lane < least(kLanes, rows_ - v * kLanes); ++lane) {
                    store(op_.out + offset(v * kLanes + lane), i, width_, square[lane]);
                }
            }
        }
    }

    const PrefillAttention& op_;
    const PrefillSpan& span_;
    const Index kv_head_, group_, width_, first_row_, rows_;
    Ints positions_[kVectors];
    Rows peaks_, masses_, scores_[kKeys], queries_[kWidestHead], totals_[kWidestHead];
    float keys_[kKeys][kPitch], values_[kKeys][kPitch];
};

inline void prefill_attention(const PrefillAttention& op) {
    for (Index index = op.spans[0]; index < op.spans[1]; ++index) {
        const Index first_token = op.query_starts[index], tokens = op.query_starts[index + 1] - first_token;
        const PrefillSpan span = {first_token, tokens, op.lengths[index] - tokens, &op.pages[op.page_starts[index]]};
        const Index tiles = ceil_div(tokens * op.heads / op.cache.kv_heads, RowsAttention::kRows);
        parallel(op.cache.kv_heads * tiles, [&](Index task) {
            const Index tile = tiles - 1 - task % tiles;  // Late rows have the most keys, so they start first.
            RowsAttention(op, span, task / tiles, tile * RowsAttention::kRows).run();
        });
    }
}

}  // namespace
}  // namespace snug
