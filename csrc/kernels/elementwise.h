// These are the operations between matmuls. In decode, each would cost more in calls to torch than it has arithmetic.
#pragma once

#include <cmath>

#include "../pool.h"
#include "activation.h"
#include "numbers.h"

namespace snug {
namespace {

constexpr Index kWidestHead = 1024;  // `WIDEST_HEAD` in native.py is the same.

// A few tokens are not worth another thread's cache misses.
template <class Body>
void for_each_token(Index tokens, const Body& body) {
    constexpr Index kTogether = 8;
    parallel(ceil_div(tokens, kTogether), [&](Index task) {
        for (Index token = task * kTogether; token < least((task + 1) * kTogether, tokens); ++token) body(token);
    });
}

inline void rms_norm(Array out, Array x, Array weight, Index width, float eps) {
    Floats squares = {};
    for (Index i = 0; i < width; i += kLanes) {
        const Floats part = load(x, i, width);
        squares += part * part;
    }
    const float factor = 1 / std::sqrt(sum(squares) / width + eps);
    for (Index i = 0; i < width; i += kLanes) store(out, i, width, load(x, i, width) * factor * load(weight, i, width));
}

inline void add_rms_norm(const AddRmsNorm& op) {
    const Index width = op.width;
    for_each_token(op.tokens, [&](Index token) {
        const Array x = op.x + token * width, total = op.residual ? op.residual + token * width : x;
        for (Index i = 0; op.residual && i < width; i += kLanes) {
            store(total, i, width, load(total, i, width) + float(op.scale) * load(x, i, width));
        }
        rms_norm(op.out + token * width, total, op.weight, width, op.eps);
    });
}

inline void gated_activation(const GatedActivation& op) {
    const Index width = op.width;
    for_each_token(op.tokens, [&](Index token) {
        const Array gate = op.gate_up + 2 * token * width, up = gate + width;
        for (Index i = 0; i < width; i += kLanes) {
            const Floats gated = activate(op.activation, load(gate, i, width), load(up, i, width));
            store(op.out + token * width, i, width, gated);
        }
    });
}

// `norm` is 0 for a query and 1 for a key.
inline void rotate_head(const RopeAndCache& op, Array out, Array source, Index token, Index norm, float factor) {
    const Index width = op.cache.head_dim, half = op.rotary_width / 2;
    float buffer[kWidestHead];
    const Array low = Array::of(buffer), high = low + half;
    op.norm_weights ? rms_norm(low, source, op.norm_weights + norm * width, width, op.eps) : copy(low, source, width);
    const Array cosines = op.rotations + op.positions[token] * op.rotary_width, sines = cosines + half;
    for (Index i = 0; i < half; i += kLanes) {
        const Floats a = load(low, i, half), b = load(high, i, half);
        const Floats cos = load(cosines, i, half), sin = load(sines, i, half);
        store(low, i, half, a * cos - b * sin);
        store(high, i, half, b * cos + a * sin);
    }
    copy(out, low, width, factor);
}

inline void rope_and_cache(const RopeAndCache& op) {
    const Cache& cache = op.cache;
    const Index width = cache.head_dim;
    const auto scale = [&](Index side, Index head) {
        return op.cache_scales ? op.cache_scales[side * cache.kv_heads + head] : 1;
    };
    for_each_token(op.tokens, [&](Index token) {
        const Array queries = op.qkv + token * (op.heads + 2 * cache.kv_heads) * width;
        const Array keys = queries + op.heads * width, values = keys + cache.kv_heads * width;
        for (Index head = 0; head < op.heads; ++head) {
            const Array out = op.out + (token * op.heads + head) * width;
            rotate_head(op, out, queries + head * width, token, 0, scale(0, head * cache.kv_heads / op.heads));
        }
        if (op.locations[token] < 0) return;
        const Index page = op.locations[token] / cache.page_size, offset = op.locations[token] % cache.page_size;
        for (Index head = 0; head < cache.kv_heads; ++head) {
            rotate_head(op, cache.key(page, offset, head), keys + head * width, token, 1, 1 / scale(0, head));
            copy(cache.value(page, offset, head), values + head * width, width, 1 / scale(1, head));
        }
    });
}

}  // namespace
}  // namespace snug
