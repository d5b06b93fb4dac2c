// Reading a matrix's weights as they are stored, two vectors at a time.
#pragma once

#include <array>

#include "numbers.h"

namespace snug {
namespace {

constexpr Index kStep = 2 * kLanes;  // columns; no scale group is narrower

template <class Body>
INLINE void with_weight_type(Type type, const Body& body) {
    type == Type::int4 ? body.template operator()<Type::int4>() : with_float_type(type, body);
}

constexpr bool is_scaled(Type type) { return type == Type::fp8 || type == Type::int4; }

// Weights before their scale. int4 gives its even columns and then its odd ones, so `arrange` does that to inputs.
template <Type kType>
INLINE Pair decode(const Byte* source, [[maybe_unused]] float zero) {
    if constexpr (kType == Type::int4) {
        const Words packed = zero_extend<Byte>(source);
#ifdef __AVX512F__
        const Floats levels = Floats{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} - zero;
        return {_mm512_permutexvar_ps(__m512i(packed), levels), _mm512_permutexvar_ps(__m512i(packed >> 4), levels)};
#else
        return {to_floats(packed & 15) - zero, to_floats(packed >> 4) - zero};
#endif
    } else if constexpr (kType == Type::fp8) {
        using Shorts = Vector<uint16_t, kStep>;
#if defined(__AVX512F__)
        const auto both = __m512i(fp8_as_float16(Shorts(_mm512_cvtepi8_epi16(read<__m256i>(source)))));
        return {_mm512_cvtph_ps(_mm512_castsi512_si256(both)), _mm512_cvtph_ps(_mm512_extracti64x4_epi64(both, 1))};
#elif defined(__AVX2__)
        const auto both = __m256i(fp8_as_float16(Shorts(_mm256_cvtepi8_epi16(read<__m128i>(source)))));
        return {_mm256_cvtph_ps(_mm256_castsi256_si128(both)), _mm256_cvtph_ps(_mm256_extracti128_si256(both, 1))};
#else
        const Shorts both = fp8_as_float16(__builtin_convertvector(read<Vector<int8_t, kStep>>(source), Shorts));
        const auto halves = std::bit_cast<std::array<Halves, 2>>(both);
        return {from_float16(halves[0]), from_float16(halves[1])};
#endif
    } else {
        return {widen<kType>(source), widen<kType>(source + bytes(kType, kLanes))};
    }
}

// A step of an input row, in the order in which `decode` gives this matrix's columns.
INLINE Pair arrange(Array row, Index column, const Matrix& matrix) {
    const Pair pair = {load(row, column, matrix.columns), load(row, column + kLanes, matrix.columns)};
    return matrix.values.type == Type::int4 ? unzip(pair) : pair;
}

// The scales and zeros of up to kLanes rows, for the groups that hold some columns. In memory, each of a row's is on
// another cache line, so reading them together first lets the misses overlap.
template <Type kType, Index kColumns>
struct Scales {
    struct Group {
        Floats scales, zeros;  // with a lane for each row
    } groups[kColumns / 32];

    struct Row {
        const float* lane;  // in the first group

        float scale(Index group) const {
            return is_scaled(kType) ? lane[group * 2 * kLanes] * (kType == Type::fp8 ? kFp8Factor : 1) : 1;
        }
        float zero(Index group) const { return kType == Type::int4 ? lane[(group * 2 + 1) * kLanes] : 0; }
    };

    void read(const Matrix& matrix, Index first_row, Index rows, Index begin, Index end) {
        if constexpr (is_scaled(kType)) {
            const Index pitch = matrix.scale_pitch(), height = matrix.scale_rows, first = first_row / height;
            const int shift = std::countr_zero(uint64_t(matrix.group));
            const Index rows_in_first = (first + 1) * height - first_row;
            for (Index group = begin >> shift, i = 0; group << shift < end; ++group, ++i) {
                const Array stored = matrix.scales + (group * pitch + first);
                const Byte* levels = matrix.zeros ? &matrix.zeros[group * pitch + first] : nullptr;
                auto& [scales, zeros] = groups[i];
                prefetch(stored.data + kCacheLine);
                if (levels) prefetch(levels + kCacheLine);
                if (height == 1 && first + kLanes <= pitch) {
                    scales = load(stored, 0, kLanes);
                    zeros = levels ? to_floats(zero_extend<Byte>(levels)) : splat(8);
                } else if (rows <= rows_in_first) {
                    scales = splat(load(stored, 0, least(kLanes, pitch - first))[0]);
                    zeros = splat(levels ? *levels : 8);
                } else {
                    for (Index row = 0; row < kLanes; ++row) {
                        const Index own = (first_row + least(row, rows - 1)) / height - first;
                        scales[row] = load(stored, own, own + 1)[0];
                        zeros[row] = levels ? levels[own] : 8;
                    }
                }
            }
        }
    }

    Row row(Index lane) const { return {reinterpret_cast<const float*>(groups) + lane}; }
};

// Calls `take(row, column, weights)` for each step of a block, with both counted from its corner.
template <Type kType, Index kColumns, class Take>
INLINE void decode_block(const Matrix& matrix, Index first_row, Index rows, Index begin, Index end, const Take& take) {
    const Index width = end - begin, group_width = least(matrix.group, kColumns), row_bytes = matrix.row_bytes();
    const Byte* corner = matrix.row(first_row) + bytes(kType, begin);
    for (Index top = 0; top < rows; top += kLanes) {
        const Index height = least(kLanes, rows - top);
        Scales<kType, kColumns> scales;
        scales.read(matrix, first_row + top, height, begin, end);
        for (Index row = 0; row < height; ++row) {
            const Byte* source = corner + (top + row) * row_bytes;
            for (Index group = 0, column = 0; column < width; ++group) {
                const float scale = scales.row(row).scale(group), zero = scales.row(row).zero(group);
                const auto step = [&](const Byte* stored) {
                    const Pair weights = decode<kType>(stored, zero);
                    take(top + row, column, Pair{weights.low * scale, weights.high * scale});
                    column += kStep;
                };
                const Index last = least(column + group_width, width);
                while (column + kStep <= last) step(source + bytes(kType, column));
                if (column < last) step(Padded(source + bytes(kType, column), bytes(kType, last - column)).data);
            }
        }
    }
}

}  // namespace
}  // namespace snug
