// This decodes fp8 and mxfp8, which differ only in their scales.
#pragma once

#include <array>

#include "scales.h"

namespace snug {
namespace {

// It gives 1/256 of each value, and the scales make up for that.
struct Fp8Decoder {
    template <Index kColumns>
    using Scales = GroupScales<kColumns, int(kFp8Factor)>;

    static constexpr Index bytes(Index columns) { return columns; }

    INLINE static Pair decode(const Byte* source) {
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
    }
};

}  // namespace
}  // namespace snug
