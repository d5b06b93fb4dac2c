// These are the operations on bytes that each instruction set has its own way to do. A vector's lane is one row of a
// matrix, and holds four of its bytes.
#pragma once

#include <algorithm>
#include <array>

#include "../numbers.h"

namespace snug {
namespace {

// Every instruction set multiplies levels from 0 to 127. Those that span a whole byte are *wide*. VNNI and AMX take
// them unsigned, and the others signed.
constexpr int kWide = 255;
#ifdef __AVX512VNNI__
constexpr int kWideZero = 128;
#else
constexpr int kWideZero = 0;
#endif

using Quad = std::array<Words, 4>;
using Table = std::array<int8_t, 16>;

// Returns one of the four levels in each lane.
INLINE Floats level_at(Words levels, int place) {
    const Words highest = levels << (24 - 8 * place);
    return to_floats(kWideZero ? highest >> 24 : Words(Ints(highest) >> 24));
}

// Returns 16 bytes of every fourth row, end to end.
INLINE Floats every_fourth_row(const Byte* first, Index pitch) {
#if defined(__AVX512F__)
    __m512 rows = _mm512_broadcast_f32x4(read<__m128>(first));
    rows = _mm512_mask_broadcast_f32x4(rows, 0x00F0, read<__m128>(first + 4 * pitch));
    rows = _mm512_mask_broadcast_f32x4(rows, 0x0F00, read<__m128>(first + 8 * pitch));
    return _mm512_mask_broadcast_f32x4(rows, 0xF000, read<__m128>(first + 12 * pitch));
#elif defined(__AVX2__)
    return _mm256_set_m128(read<__m128>(first + 4 * pitch), read<__m128>(first));
#else
    (void)pitch;
    return read<Floats>(first);
#endif
}

// Of each four lanes, these take two from the first vector and then the same two from the second.
template <int kFirst, int kSecond>
constexpr int two_of_four(int lane) {
    return lane / 4 * 4 + (lane % 2 ? kSecond : kFirst) + (lane % 4 < 2 ? 0 : kLanes);
}

// Returns four neighbouring words of kLanes rows.
INLINE Quad read_across(const Byte* first, Index pitch) {
    Floats rows[4];
    UNROLL for (int i = 0; i < 4; ++i) rows[i] = every_fourth_row(first + i * pitch, pitch);
    const Pair early = {shuffle<two_of_four<0, 1>>(rows[0], rows[1]), shuffle<two_of_four<0, 1>>(rows[2], rows[3])};
    const Pair late = {shuffle<two_of_four<2, 3>>(rows[0], rows[1]), shuffle<two_of_four<2, 3>>(rows[2], rows[3])};
    return {
        Words(shuffle<two_of_four<0, 2>>(early.low, early.high)),
        Words(shuffle<two_of_four<1, 3>>(early.low, early.high)),
        Words(shuffle<two_of_four<0, 2>>(late.low, late.high)),
        Words(shuffle<two_of_four<1, 3>>(late.low, late.high)),
    };
}

// Replaces each byte, which is under 16, by its entry.
INLINE Words look_up(const Table& table, Words codes) {
#if defined(__AVX512F__)
    return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(&table)), __m512i(codes)));
#elif defined(__AVX2__)
    return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(&table)), __m256i(codes)));
#elif defined(__aarch64__)
    return Words(vqtbl1q_s8(read<int8x16_t>(&table), uint8x16_t(codes)));
#else
    auto entries = std::bit_cast<Table>(codes);
    for (int8_t& entry : entries) entry = table[entry];
    return std::bit_cast<Words>(entries);
#endif
}

// Replaces each word by its entry.
INLINE Words gather(const Byte* words, Words indices) {
#if defined(__AVX512F__)
    return Words(_mm512_mask_i32gather_epi32(__m512i{}, 0xFFFF, __m512i(indices), words, 4));
#elif defined(__AVX2__)
    return Words(_mm256_i32gather_epi32(reinterpret_cast<const int*>(words), __m256i(indices), 4));
#else
    UNROLL for (int lane = 0; lane < kLanes; ++lane) indices[lane] = read<uint32_t>(words + 4 * indices[lane]);
    return indices;
#endif
}

// `dot` multiplies each lane's levels, from kCount vectors, by the same 4 * kCount inputs, and returns the exact sums.
// No level exceeds kMost, and no input is -128.
#if defined(__AVX512VNNI__)

template <int kCount, int kMost>
INLINE Ints dot(const Words* levels, const int8_t* inputs) {
    __m512i sums = {};
    UNROLL for (int i = 0; i < kCount; ++i) {
        sums = _mm512_dpbusd_epi32(sums, __m512i(levels[i]), _mm512_set1_epi32(read<int32_t>(inputs + 4 * i)));
    }
    return Ints(sums);
}

#elif defined(__ARM_FEATURE_DOTPROD)

template <int kCount, int kMost>
INLINE Ints dot(const Words* levels, const int8_t* inputs) {
    int32x4_t sums = {};
    UNROLL for (int i = 0; i < kCount; i += 4) {
        const int8x16_t sixteen = vld1q_s8(inputs + 4 * i);
        sums = vdotq_laneq_s32(sums, int8x16_t(levels[i]), sixteen, 0);
        sums = vdotq_laneq_s32(sums, int8x16_t(levels[i + 1]), sixteen, 1);
        sums = vdotq_laneq_s32(sums, int8x16_t(levels[i + 2]), sixteen, 2);
        sums = vdotq_laneq_s32(sums, int8x16_t(levels[i + 3]), sixteen, 3);
    }
    return Ints(sums);
}

#else

using Shorts = Vector<int16_t, 2 * kLanes>;

// Returns the sum of each two neighbouring bytes' products. x86 takes one side unsigned, so a wide level gives its
// sign to the input.
template <int kMost>
INLINE Shorts multiply_pairs(Words levels, Words inputs) {
#if defined(__AVX512F__)
    const auto a = __m512i(levels), b = __m512i(inputs);
    if constexpr (kMost < kWide) return Shorts(_mm512_maddubs_epi16(a, b));
    const __m512i turned = _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), __m512i{}, b);
    return Shorts(_mm512_maddubs_epi16(_mm512_abs_epi8(a), turned));
#elif defined(__AVX2__)
    const auto a = __m256i(levels), b = __m256i(inputs);
    if constexpr (kMost < kWide) return Shorts(_mm256_maddubs_epi16(a, b));
    return Shorts(_mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a)));
#else
    return (Shorts(levels << 8) >> 8) * (Shorts(inputs << 8) >> 8) + (Shorts(levels) >> 8) * (Shorts(inputs) >> 8);
#endif
}

INLINE Ints add_pairs(Shorts shorts) {
#if defined(__AVX512F__)
    return Ints(_mm512_madd_epi16(__m512i(shorts), _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
    return Ints(_mm256_madd_epi16(__m256i(shorts), _mm256_set1_epi16(1)));
#else
    return (Ints(Words(shorts) << 16) >> 16) + (Ints(shorts) >> 16);
#endif
}

template <int kCount, int kMost>
INLINE Ints dot(const Words* levels, const int8_t* inputs) {
    // So many pairs of products can be summed in 16 bits.
    constexpr int kTogether = std::clamp<int>(std::bit_floor(INT16_MAX / (2u * 127 * kMost)), 1, kCount);
    Ints sums = {};
    UNROLL for (int first = 0; first < kCount; first += kTogether) {
        Shorts pairs = {};
        UNROLL for (int i = first; i < first + kTogether; ++i) {
            pairs += multiply_pairs<kMost>(levels[i], Words{} + read<uint32_t>(inputs + 4 * i));
        }
        sums += add_pairs(pairs);
    }
    return sums;
}

#endif

}  // namespace
}  // namespace snug
