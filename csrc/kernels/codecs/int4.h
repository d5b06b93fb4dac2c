// This decodes the layout of codecs/int4.py.
#pragma once

#include "scales.h"

namespace snug {
namespace {

// It gives a step's even columns and then its odd ones, which are the low nibbles and the high ones.
struct Int4Decoder {
    template <Index kColumns>
    using Scales = GroupScales<kColumns, 1, 8>;

    static constexpr Index bytes(Index columns) { return (columns + 1) >> 1; }

    INLINE static Pair arrange(Pair inputs) { return unzip(inputs); }

    INLINE static Pair decode(const Byte* source, Factors factors) {
        const Words packed = zero_extend<Byte>(source);
#ifdef __AVX512F__
        const Floats levels = Floats{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} - factors.zero;
        return {_mm512_permutexvar_ps(__m512i(packed), levels), _mm512_permutexvar_ps(__m512i(packed >> 4), levels)};
#else
        return {to_floats(packed & 15) - factors.zero, to_floats(packed >> 4) - factors.zero};
#endif
    }
};

}  // namespace
}  // namespace snug
