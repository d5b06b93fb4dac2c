// This is grouped-query attention for spans of one token.
#pragma once

#include "elementwise.h"

namespace snug {
namespace {

// One query head, with a running softmax over kLanes keys at a time.
template <Type kCacheType>
class HeadAttention {
  public:
    HeadAttention(Array query, Index width, Index stride, float scale) : width_(width), stride_(stride) {
        for (Index i = 0; i < width; i += kLanes) {
            query_[i / kLanes] = load(query, i, width) * scale;
            total_[i / kLanes] = Floats{};
        }
    }

    // A sink is a first key, with this score and a value of zeros.
    void start_with_sink(float score) {
        peak_ = score;
        mass_[0] = 1;
    }

    void fold(const Byte* keys, const Byte* values, Index count) {
        // Past `count` this reads the last key again: unwritten cache may hold NaN.
        Floats products[kLanes] = {};
        for (Index i = 0; i < width_; i += kLanes) {
            UNROLL for (int key = 0; key < kLanes; ++key) {
                const Byte* entry = keys + least(key, count - 1) * stride_;
                products[key] += query_[i / kLanes] * load<kCacheType>(entry, i, width_);
            }
        }
        UNROLL for (int left = kLanes / 2; left > 0; left /= 2) {  // Each round halves the lanes that a key's sum has.
            UNROLL for (int i = 0; i < left; ++i) {
                const Pair halves = unzip({products[2 * i], products[2 * i + 1]});
                products[i] = halves.low + halves.high;
            }
        }
        const Floats scores = products[0];
        float peak = peak_;
        UNROLL for (int key = 0; key < kLanes; ++key) peak = scores[key] > peak ? scores[key] : peak;
        const float decay = peak > peak_ ? std::exp(peak_ - peak) : 1;
        Floats odds = exp(scores - peak);
        for (Index key = count; key < kLanes; ++key) odds[key] = 0;
        peak_ = peak;
        mass_ = mass_ * decay + odds;
        for (Index i = 0; i < width_; i += kLanes) {
            Floats added = {};
            for (Index key = 0; key < count; ++key) {
                added += odds[key] * load<kCacheType>(values + key * stride_, i, width_);
            }
            total_[i / kLanes] = total_[i / kLanes] * decay + added;
        }
    }

    // With no keys it is zeros. The sigmoid of any gate multiplies it.
    void finish(Array out, Array gate) const {
        const float mass = sum(mass_), factor = mass == 0 ? 0 : 1 / mass;
        for (Index i = 0; i < width_; i += kLanes) {
            const Floats attended = total_[i / kLanes] * factor;
            store(out, i, width_, gate ? attended / (1 + exp(-load(gate, i, width_))) : attended);
        }
    }

  private:
    const Index width_, stride_;  // The stride is in bytes, from one token's entry to the next.
    float peak_ = -INFINITY;
    Floats mass_ = {}, query_[kWidestHead / kLanes], total_[kWidestHead / kLanes];
};

template <Type kCacheType>
void attend(const DecodeAttention& op, Index span, Index head) {
    const Cache& cache = op.cache;
    const Index width = cache.head_dim, stride = bytes(kCacheType, cache.kv_heads * width), length = op.lengths[span];
    if (length == 0) return;  // It is padding, or no decode.
    const Index row = (span * op.heads + head) * width, kv_head = head / (op.heads / cache.kv_heads);
    HeadAttention<kCacheType> attention(op.queries + row, width, stride, op.scale);
    if (op.sinks) attention.start_with_sink(op.sinks[head]);
    const int32_t* page = &op.pages[op.page_starts[span]];
    for (Index first = 0; first < length; first += cache.page_size, ++page) {
        if (first + cache.page_size < length) {  // A head's entries are too far apart for the processor to foresee.
            const Byte* following = cache.key(page[1], 0, kv_head).data;
            for (Index entry = 0; entry < 2 * cache.page_size; ++entry, following += stride) {
                for (Index at = 0; at < bytes(kCacheType, width); at += kCacheLine) prefetch(following + at);
            }
        }
        const Index count = least(cache.page_size, length - first);
        for (Index offset = 0; offset < count; offset += kLanes) {
            const Array keys = cache.key(*page, offset, kv_head), values = cache.value(*page, offset, kv_head);
            attention.fold(keys.data, values.data, least(kLanes, count - offset));
        }
    }
    attention.finish(op.out + row, op.gates ? op.gates + (span * op.gates_pitch + (2 * head + 1) * width) : Array{});
}

inline void decode_attention(const DecodeAttention& op) {
    with_float_type(op.cache.entries.type, [&]<Type kCacheType> {
        parallel(op.spans * op.heads, [&](Index task) { attend<kCacheType>(op, task / op.heads, task % op.heads); });
    });
}

}  // namespace
}  // namespace snug
