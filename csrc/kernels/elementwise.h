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

// Returns 1 over the root mean square of a row. `part(i)` is its vector at i, which has zeros past the row's end.
template <class Part>
INLINE float inverse_rms(Index width, float eps, const Part& part) {
    Floats squares = {};
    for (Index i = 0; i < width; i += kLanes) {
        const Floats values = part(i);
        squares += values * values;
    }
    return 1 / std::sqrt(sum(squares) / width + eps);
}

inline float inverse_rms(Array x, Index width, float eps) {
    return inverse_rms(width, eps, [&](Index i) { return load(x, i, width); });
}

// Multiplies a row by a factor, and by `offset` plus its weights.
inline void weigh(Array out, Array x, Array weight, Index width, float factor, float offset = 0) {
    for (Index i = 0; i < width; i += kLanes) {
        store(out, i, width, load(x, i, width) * factor * (offset + load(weight, i, width)));
    }
}

inline void rms_norm(Array out, Array x, Array weight, Index width, float eps, bool zero_centred) {
    weigh(out, x, weight, width, inverse_rms(x, width, eps), zero_centred ? 1 : 0);
}

inline void add_rms_norm(const AddRmsNorm& op) {
    const Index width = op.width;
    for_each_token(op.tokens, [&](Index token) {
        const Array x = op.x + token * width, total = op.residual ? op.residual + token * width : x;
        for (Index i = 0; op.residual && i < width; i += kLanes) {
            store(total, i, width, load(total, i, width) + float(op.scale) * load(x, i, width));
        }
        rms_norm(op.out + token * width, total, op.weight, width, op.eps, op.zero_centred);
    });
}

// Adds a token's normalised result to its residual.
inline void add_result(const SandwichNorm& op, Index token) {
    const Index width = op.width, row = token * width;
    const Array x = op.x + row, residual = op.residual + row;
    const float x_factor = op.from_experts ? inverse_rms(x, width, op.eps) : 1;
    const float experts_factor = op.from_experts ? inverse_rms(op.from_experts + row, width, op.eps) : 1;
    const auto result = [&](Index i) {
        if (!op.from_experts) return load(x, i, width);
        return load(x, i, width) * x_factor * load(op.branch_weights, i, width) +
               load(op.from_experts + row, i, width) * experts_factor * load(op.branch_weights + width, i, width);
    };
    const float factor = inverse_rms(width, op.eps, result);
    const float scalar = op.layer_scalar ? load(op.layer_scalar, 0, 1)[0] : 1;
    for (Index i = 0; i < width; i += kLanes) {
        const Floats added = result(i) * factor * load(op.post_weight, i, width);
        store(residual, i, width, (load(residual, i, width) + added) * scalar);
    }
}

inline void sandwich_norm(const SandwichNorm& op) {
    const Index width = op.width;
    for_each_token(op.tokens, [&](Index token) {
        add_result(op, token);
        const Index row = token * width;
        const Array residual = op.residual + row;
        const float factor = inverse_rms(residual, width, op.eps);
        weigh(op.out + row, residual, op.next_weights, width, factor);
        if (!op.for_experts) return;
        weigh(op.for_experts + row, residual, op.next_weights + width, width, factor);
        weigh(op.for_router + row, residual, op.next_weights + 2 * width, width, factor / std::sqrt(float(width)));
    });
}

inline void gated_activation(const GatedActivation& op) {
    const Index width = op.width;
    for_each_token(op.tokens, [&](Index token) {
        const Array gate = op.gate_up + 2 * token * width, up = gate + width;
        const float weight = op.weights ? op.weights[(token + 1) * op.weights_per_token - 1] : 1;
        for (Index i = 0; i < width; i += kLanes) {
            const Floats gated = activate(op.activation, load(gate, i, width), load(up, i, width));
            store(op.out + token * width, i, width, weight * gated);
        }
    });
}

// `norm` is 0 for a query and 1 for a key.
inline void rotate_head(const RopeAndCache& op, Array out, Array source, Index token, Index norm, float factor) {
    const Index width = op.cache.head_dim, half = op.rotary_width / 2, angles = op.angles;
    float buffer[kWidestHead];
    const Array low = Array::of(buffer), high = low + half;
    if (op.norm_weights) {
        rms_norm(low, source, op.norm_weights + norm * width, width, op.eps, op.zero_centred);
    } else {
        copy(low, source, width);
    }
    const Array cosines = op.rotations + op.positions[token] * 2 * angles, sines = cosines + angles;
    for (Index i = 0; i < angles; i += kLanes) {
        const Floats a = load(low, i, angles), b = load(high, i, angles);
        const Floats cos = load(cosines, i, angles), sin = load(sines, i, angles);
        store(low, i, angles, a * cos - b * sin);
        store(high, i, angles, b * cos + a * sin);
    }
    copy(out, low, width, factor);
}

inline void rope_and_cache(const RopeAndCache& op) {
    const Cache& cache = op.cache;
    const Index width = cache.head_dim, query_pitch = op.gated ? 2 * width : width;
    const Index to_keys = op.heads * query_pitch, kv_width = cache.kv_heads * width;
    const Index to_values = op.keys_are_values ? to_keys : to_keys + kv_width;
    const auto scale = [&](Index side, Index head) {
        return op.cache_scales ? op.cache_scales[side * cache.kv_heads + head] : 1;
    };
    for_each_token(op.tokens, [&](Index token) {
        const Array queries = op.qkv + token * (to_values + kv_width);
        const Array keys = queries + to_keys, values = queries + to_values;
        for (Index head = 0; head < op.heads; ++head) {
            const Array out = op.out + (token * op.heads + head) * width;
            rotate_head(op, out, queries + head * query_pitch, token, 0, scale(0, head * cache.kv_heads / op.heads));
        }
        if (op.locations[token] < 0) return;
        const Index page = op.locations[token] / cache.page_size, offset = op.locations[token] % cache.page_size;
        for (Index head = 0; head < cache.kv_heads; ++head) {
            rotate_head(op, cache.key(page, offset, head), keys + head * width, token, 1, 1 / scale(0, head));
            const Array value = values + head * width;
            const float factor = op.norms_values ? inverse_rms(value, width, op.eps) : 1;
            copy(cache.value(page, offset, head), value, width, factor / scale(1, head));
        }
    });
}

}  // namespace
}  // namespace snug
