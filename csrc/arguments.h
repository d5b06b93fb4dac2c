// What Python passes. Every field is made of 8-byte words, which `native.pack` writes in the order given here.
#pragma once

#include <cstdint>

namespace snug {

using Index = int64_t;
using Byte = uint8_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
constexpr Index least(Index a, Index b) { return a < b ? a : b; }

enum class Type : Index { float32, bfloat16, float16, fp8, int4, int32 };

constexpr Index bytes(Type type, Index count) {
    switch (type) {
        case Type::int4: return (count + 1) >> 1;
        case Type::fp8: return count;
        case Type::bfloat16:
        case Type::float16: return 2 * count;
        default: return 4 * count;
    }
}

// A contiguous tensor, or None.
template <class Element>
struct Tensor {
    Element* data;
    Type type;

    explicit operator bool() const { return data != nullptr; }
    Element& operator[](Index index) const { return data[index]; }
};

// One whose type is known only at run time.
struct Array {
    Byte* data;
    Type type;

    static Array of(float* data) { return {reinterpret_cast<Byte*>(data), Type::float32}; }
    explicit operator bool() const { return data != nullptr; }
    Array operator+(Index index) const { return {data + bytes(type, index), type}; }
};

// As in matrix.py: one matrix, or the first of a stack.
struct Matrix {
    Array values;        // [rows, pitch]
    Array scales;        // [groups, scale_pitch]
    Tensor<Byte> zeros;  // like `scales`
    Index rows, columns, scale_rows, group;

    Index row_bytes() const { return bytes(values.type, values.type == Type::int4 ? round_up(columns, 8) : columns); }
    const Byte* row(Index index) const { return values.data + index * row_bytes(); }
    Index scale_pitch() const { return ceil_div(rows, scale_rows); }

    Matrix operator[](Index slot) const {
        Matrix entry = *this;
        entry.values.data += slot * rows * row_bytes();
        if (scales) {
            const Index first = slot * ceil_div(columns, group) * scale_pitch();
            entry.scales = scales + first;
            if (zeros) entry.zeros.data += first;
        }
        return entry;
    }
};

// As in spec/activation.py.
enum class Activation : Index { silu = 0, gelu_tanh = 1 };

// Memory that the planner counted.
struct Scratch {
    Tensor<Byte> memory;
    Index size;
};

// The operations. Their tensors' shapes are given with the Python classes of the same names.

struct Linear {
    Array out, x, bias;
    Matrix matrix;
    Index tokens;
    Scratch scratch;
};

struct FusedExperts {
    Array out, x, shared;
    Tensor<int32_t> experts, slot_of;  // Without `slot_of`, `experts` holds slots.
    Tensor<float> weights;
    Matrix gate_up, down;
    Index tokens, top_k;
    Activation activation;
    Scratch scratch;
};

struct GatedActivation {
    Array out, gate_up;
    Index tokens, width;
    Activation activation;
};

struct AddRmsNorm {
    Array out, x, residual, weight;
    Index tokens, width;
    double eps, scale;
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
    Cache cache;
    Index tokens, heads, rotary_width;
    double eps;
};

struct DecodeAttention {
    Array out, queries;
    Tensor<int32_t> lengths, page_starts, pages;
    Cache cache;
    Index spans, heads;
    double scale;
};

struct Route {
    Tensor<int32_t> chosen;
    Tensor<float> weights, logits, bias;
    Index tokens, experts, top_k, groups, top_groups, sigmoid, renormalise;
    double scale;
    Tensor<float> scratch;  // [2 * experts + groups]
};

}  // namespace snug
