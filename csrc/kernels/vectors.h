// These are the widest vectors of the instruction set that is being compiled for, in the compiler's portable notation.
#pragma once

#include <bit>
#include <cstring>
#include <utility>

#ifdef __AVX2__
// GCC 12 warns of the deliberately undefined operands in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "../arguments.h"

// For what inner loops call: an array of vectors stays in registers only if every loop over it is unrolled.
#define INLINE [[gnu::always_inline]] inline
#define ALWAYS_INLINE __attribute__((always_inline))  // for a lambda
#define UNROLL _Pragma("GCC unroll 16")

namespace snug {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr Index kCacheLine = 64;

template <class Element, int kCount = kLanes>
using Vector [[gnu::vector_size(sizeof(Element) * kCount)]] = Element;
using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using Ints = Vector<int32_t>;

struct Pair {
    Floats low, high;
};

template <class Value>
INLINE Value read(const void* source) {
    Value value;
    std::memcpy(&value, source, sizeof value);
    return value;
}

template <class Value>
INLINE void write(void* target, const Value& value) {
    std::memcpy(target, &value, sizeof value);
}

INLINE Floats splat(float value) { return value - Floats{}; }

enum class Level { first = 3, second = 2 };  // of cache. The second can wait for more lines at once.

template <Level kLevel = Level::second>
INLINE void prefetch(const Byte* address) {
    __builtin_prefetch(address, 0, int(kLevel));
}

// Lane i of the result is lane `kPick(i)` of `a` and `b` end to end.
template <auto kPick>
INLINE Floats shuffle(Floats a, Floats b) {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
#ifdef __clang__
        return __builtin_shufflevector(a, b, kPick(kLane)...);
#else
        return __builtin_shuffle(a, b, Ints{kPick(kLane)...});
#endif
    }(std::make_integer_sequence<int, kLanes>());
}

constexpr int even_lanes(int lane) { return 2 * lane; }
constexpr int odd_lanes(int lane) { return 2 * lane + 1; }
template <int kDistance>
constexpr int across(int lane) { return lane ^ kDistance; }

INLINE Pair unzip(Pair pair) {
    return {shuffle<even_lanes>(pair.low, pair.high), shuffle<odd_lanes>(pair.low, pair.high)};
}

// Each round rotates the bits of an element's index by one, and a row's number has log2(kLanes) of them.
INLINE void transpose(Floats (&rows)[kLanes]) {
    UNROLL for (int round = 1; round < kLanes; round *= 2) {
        Pair pairs[kLanes / 2];
        UNROLL for (int i = 0; i < kLanes / 2; ++i) pairs[i] = unzip({rows[2 * i], rows[2 * i + 1]});
        UNROLL for (int i = 0; i < kLanes / 2; ++i) rows[i] = pairs[i].low, rows[kLanes / 2 + i] = pairs[i].high;
    }
}

template <int kDistance = kLanes / 2>
INLINE float sum(Floats x) {
    if constexpr (kDistance == 0) {
        return x[0];
    } else {
        return sum<kDistance / 2>(x + shuffle<across<kDistance>>(x, x));
    }
}

constexpr float kRound = 0x1.8p23f;  // Adding it leaves a whole number in the mantissa's last bits.

// 2**n * e**r, for a whole n and a small r. It saturates near the ends of float32's range, and keeps NaN.
INLINE Floats exp(Floats x) {
    x = x < -87.0f ? splat(-87) : x > 87.0f ? splat(87) : x;
    const Floats rounded = x * 1.44269504f + kRound, n = rounded - kRound;
    const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
    Floats series = splat(1.0f / 720);
    for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + term;
    return series * Floats((Words(rounded) + 127) << 23);
}

}  // namespace
}  // namespace snug
