// Inputs are laid out as [chunks][tokens], with each chunk's columns in the order of its levels.
#pragma once

#include "strip.h"

namespace snug {
namespace {

constexpr int kChunkVectors = kChunk / kLanes;

// A float32 model's inputs are not rounded.
struct FloatInputs {
    Floats vectors[kChunkVectors];

    float operator[](int index) const { return read<float>(reinterpret_cast<const Byte*>(vectors) + 4 * index); }
};

// An input is its level times the scale. The sums are of those rounded inputs, and meet the weights' offsets.
struct ByteInputs {
    int8_t levels[kChunk];
    float scale, sum, half_sums[2];

    template <int kGroup>
    INLINE float sum_of(int group) const {
        return kGroup == kChunk ? sum : half_sums[group];
    }
};

// Of each eight columns, the even ones come first.
template <int kFirst>
constexpr int by_nibbles(int lane) {
    const int place = kFirst + lane;
    return place / 8 * 8 + place % 4 * 2 + place / 4 % 2;
}

constexpr bool is_by_nibbles(Codec codec) { return codec != Codec::q8_0; }

INLINE FloatInputs read_inputs(Array row, Index chunk, const Matrix& matrix) {
    FloatInputs inputs;
    UNROLL for (int i = 0; i < kChunkVectors; i += 2) {
        const Floats low = load(row, chunk * kChunk + i * kLanes, matrix.columns);
        const Floats high = load(row, chunk * kChunk + (i + 1) * kLanes, matrix.columns);
        inputs.vectors[i] = is_by_nibbles(matrix.codec) ? shuffle<by_nibbles<0>>(low, high) : low;
        inputs.vectors[i + 1] = is_by_nibbles(matrix.codec) ? shuffle<by_nibbles<kLanes>>(low, high) : high;
    }
    return inputs;
}

template <int kDistance = kLanes / 2>
INLINE int32_t greatest(Ints x) {
    if constexpr (kDistance == 0) {
        return x[0];
    } else {
        const Ints other = Ints(shuffle<across<kDistance>>(Floats(x), Floats(x)));
        return greatest<kDistance / 2>(x > other ? x : other);
    }
}

// Sizes are compared as integers, among which NaN is the greatest. So an input that is not finite gives such a scale.
INLINE ByteInputs quantise(const FloatInputs& inputs) {
    constexpr float kSmallest = 1e-36f;  // whose inverse, times 127, is finite
    Ints sizes = {};
    for (const Floats x : inputs.vectors) {
        const Ints size = Ints(x) & INT32_MAX;
        sizes = size > sizes ? size : sizes;
    }
    const float peak = std::bit_cast<float>(greatest(sizes));
    const float inverse = peak > kSmallest ? 127 / peak : 0;

    int32_t levels[kChunk];
    Floats halves[2] = {};
    UNROLL for (int i = 0; i < kChunkVectors; ++i) {
        const Floats rounded = inputs.vectors[i] * inverse + kRound;
        write(levels + i * kLanes, rounded);
        halves[2 * i / kChunkVectors] += rounded - kRound;
    }
    ByteInputs bytes;
    for (int i = 0; i < kChunk; ++i) bytes.levels[i] = int8_t(levels[i]);
    bytes.scale = peak * (1.0f / 127);
    for (int half = 0; half < 2; ++half) bytes.half_sums[half] = sum(halves[half]) * bytes.scale;
    bytes.sum = bytes.half_sums[0] + bytes.half_sums[1];
    return bytes;
}

}  // namespace
}  // namespace snug
