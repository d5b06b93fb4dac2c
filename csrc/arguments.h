// Python passes these structures. native_arguments.py declares the same fields, and checks the sizes against these.
#pragma once

#include <cstdint>

namespace snug {

using Index = int64_t;
using Byte = uint8_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
constexpr Index least(Index a, Index b) { return a < b ? a : b; }

// This is the type of a tensor's elements. It says nothing of a matrix's layout, which its codec does.
enum class Type : Index { float32 = 0, bfloat16 = 1, float16 = 2, fp8 = 3, uint8 = 4, int32 = 5, int8 = 6, int16 = 7 };

// These are the kinds of kernels/codecs/, in the order of `CODEC_IDS` in native_arguments.py.
enum class Codec : Index {
    plain, fp8, int4, mxfp8, mxfp4, nvfp4,
    q4_0, q4_1, q5_0, q5_1, q8_0, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs,
    iq1_s, iq1_m, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s,
};

constexpr Index bytes(Type type, Index count) {
    switch (type) {
        case Type::int8:
        case Type::uint8:
        case Type::fp8: return count;
        case Type::int16:
        case Type::bfloat16:
        case Type::float16: return 2 * count;
        default: return 4 * count;
    }
}

// This is a contiguous tensor, or None.
template <class Element>
struct Tensor {
    Element* data;
    Type type;

    explicit operator bool() const { return data != nullptr; }
    Element& operator[](Index index) const { return data[index]; }
};

// This is a tensor whose type is known only at run time.
struct Array {
    Byte* data;
    Type type;

    static Array of(float* data) { return {reinterpret_cast<Byte*>(data), Type::float32}; }
    explicit operator bool() const { return data != nullptr; }
    Array operator+(Index index) const { return {data + bytes(type, index), type}; }
};

// This is one matrix, or the first of a stack. The fields are those of `Matrix` and `Layout` in matrix.py.
struct Matrix {
    Codec codec;
    Array values, scales, extras;
    Index rows, columns, scale_rows, group;
    Index pitch, scales_size, extras_size;  // in elements

    Index row_bytes() const { return bytes(values.type, pitch); }
    const Byte* row(Index index) const { return values.data + index * row_bytes(); }
    Index scale_pitch() const { return ceil_div(rows, scale_rows); }

    Matrix operator[](Index slot) const {
        Matrix entry = *this;
        entry.values = values + slot * rows * pitch;
        if (scales) entry.scales = scales + slot * scales_size;
        if (extras) entry.extras = extras + slot * extras_size;
        return entry;
    }
};

// This is the class of spec/activation.py.
struct Activation {
    enum class Function : Index { silu = 0, gelu_tanh = 1, clamped_swiglu = 2, situ = 3, clamped_silu = 4 } function;
    double slope, limit, up_limit;
};

// This is memory that the planner counted.
struct Scratch {
    Byte* data;
    Index size;
};

// Each operation has a structure. Its tensors' shapes are given with the Python class of the same name.

struct Linear {
    Array out, x, bias;
    Matrix matrix;
    Index tokens;
    Scratch scratch;
};

constexpr Index kGuesses = 16;   // as in handoff.py
constexpr Index kFewTokens = 4;  // as in launch.py. Only steps of up to this many have guesses.

struct FusedExperts {
    Array out, x, shared;
    Tensor<int32_t> experts, slot_of;  // Without `slot_of`, `experts` holds slots.
    Tensor<int32_t> guesses;           // If given, the worker has read the first of these slots into the caches.
    Tensor<float> weights;
    Matrix gate_up, down;
    Array gate_up_bias, down_bias;
    Index tokens, top_k;
    Activation activation;
    Scratch scratch;
};

struct GatedActivation {
    Array out, gate_up;
    Tensor<float> weights;
    Index tokens, width, weights_per_token;
    Activation activation;
};

struct AddRmsNorm {
    Array out, x, residual, weight;
    Index tokens, width, zero_centred;
    double eps, scale;
};

struct SandwichNorm {
    Array out, for_experts, for_router;  // The last two are there only before experts.
    Array x, from_experts, residual, branch_weights, post_weight, layer_scalar, next_weights;
    Index tokens, width;
    double eps;
};

struct Cache {
    Array entries;  // [pages, 2, page_size, kv_heads, head_dim]
    Index page_size, kv_heads, head_dim;

    Array key(Index page, Index offset, Index head) const {
        return entries + ((2 * page * page_size + offset) * kv_heads + head) * head_dim;
    }
    Array value(Index page, Index offset, Index head) const { return key(page, page_size + offset, head); }
};

struct RopeAndCache {
    Array out, qkv, norm_weights, rotations;
    Tensor<int32_t> positions, locations;
    Tensor<float> cache_scales;
    Cache cache;
    Index tokens, heads, angles, rotary_width, gated, keys_are_values, norms_values, zero_centred;
    double eps;
};

struct DecodeAttention {
    Array out, queries, gates;
    Tensor<float> sinks;
    Tensor<int32_t> lengths, page_starts, pages;
    Cache cache;
    Index spans, heads, gates_pitch;  // The pitch is the elements that `gates` has for each token.
    double scale;
};

struct PrefillAttention {
    Array out, queries, step_cache;
    Tensor<float> sinks;
    Tensor<int32_t> spans, query_starts, lengths, page_starts, pages;
    Cache cache;
    Index heads, window;  // A window of 0 is none.
    double scale;
};

// This is a view of [tokens, key heads, members, width], in which only the last two dimensions are contiguous.
struct Heads {
    Array first;
    Index token_stride, head_stride;  // in elements

    Array at(Index token, Index key_head) const { return first + (token * token_stride + key_head * head_stride); }
};

struct Convolution {
    Heads x;
    Tensor<float> taps;
    Array rings, saved_rings;
};

struct DeltaRule {
    Array out;
    Convolution queries, keys, values;
    Heads betas, decays, gates;
    Tensor<float> decay_bias, log_rates, states, saved_states;
    Array gain;
    Tensor<int32_t> query_starts, lengths, slots, snapshot_rows, snapshot_lengths, prefill_spans;
    Tensor<int32_t> accepted_lengths;  // If given, each span stops at its own, and has no result.
    Index keeps_states;                // If not, no span has more than one run.
    Index key_heads, members, key_width, value_width, decay_width, taps, interleaved, sigmoid_gates;
    double eps;
    double least_log_decay;  // 0 where the decay has no bound
};

struct Embed {
    Array out;
    Tensor<int32_t> rows;
    Matrix table;
    Index tokens;
};

struct PerHeadMatmul {
    Array out, x;
    Matrix matrix;
    Index tokens, heads, x_width, first_row, rows, absorb;
};

struct Route {
    Tensor<int32_t> chosen, visible, experts_by_token, token_ids;
    Tensor<float> weights, logits, bias, logit_bias, expert_scales;
    Index tokens, experts, gate_columns, top_k, groups, top_groups;
    enum class Scoring : Index { softmax = 0, sigmoid = 1, sqrtsoftplus = 2 } scoring;
    Index renormalise;
    double scale;
    Scratch scratch;  // of 2 * experts + groups floats
};

}  // namespace snug
