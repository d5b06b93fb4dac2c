// These functions convert between float32 and the types that numbers are stored in.
#pragma once

#include <type_traits>

#include "vectors.h"

namespace snug {
namespace {

// Calls `body` with the type as a constant.
template <class Body>
INLINE auto with_float_type(Type type, const Body& body) {
    switch (type) {
        case Type::bfloat16: return body.template operator()<Type::bfloat16>();
        case Type::float16: return body.template operator()<Type::float16>();
        case Type::fp8: return body.template operator()<Type::fp8>();
        default: return body.template operator()<Type::float32>();
    }
}

// Reads an integer for each lane. Only bytes may be signed.
template <class Element>
INLINE Words extend(const Byte* source) {
    if constexpr (sizeof(Element) == 4) return read<Words>(source);
#if defined(__AVX512F__)
    if constexpr (sizeof(Element) == 2) return Words(_mm512_cvtepu16_epi32(read<__m256i>(source)));
    if constexpr (std::is_signed_v<Element>) return Words(_mm512_cvtepi8_epi32(read<__m128i>(source)));
    return Words(_mm512_cvtepu8_epi32(read<__m128i>(source)));
#elif defined(__AVX2__)
    if constexpr (sizeof(Element) == 2) return Words(_mm256_cvtepu16_epi32(read<__m128i>(source)));
    if constexpr (std::is_signed_v<Element>) return Words(_mm256_cvtepi8_epi32(_mm_loadu_si64(source)));
    return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(source)));
#else
    return __builtin_convertvector(read<Vector<Element>>(source), Words);
#endif
}

INLINE Floats to_floats(Words whole) { return __builtin_convertvector(Ints(whole), Floats); }

// Returns 2 to the power of each byte less 127. The least gives zero.
INLINE Floats from_exponents(Words biased) { return Floats(biased << 23); }

using Halves = Vector<uint16_t>;

INLINE Floats from_float16(Halves halves) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(__m256i(halves));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(__m128i(halves));
#elif defined(__aarch64__)
    return Floats(vcvt_f32_f16(float16x4_t(halves)));
#else
    const Words bits = __builtin_convertvector(halves, Words), size = bits & 0x7FFF;
    const Words normal = (size << 13) + (112 << 23), subnormal = Words(to_floats(size) * 0x1p-24f);
    return Floats((size < 0x400 ? subnormal : size < 0x7C00 ? normal : normal | 0x7F800000) | (bits ^ size) << 16);
#endif
}

// The bits of a float with a shorter mantissa and exponent, for a size that it can hold. Ties go to even.
template <int kMantissa, int kBias>
INLINE Words shorten(Floats size) {
    constexpr int kDropped = 23 - kMantissa;
    constexpr float kSmallestNormal = 2.0f / (1 << kBias), kCounter = kSmallestNormal * (1 << kDropped);
    const Words bits = Words(size), rounded = (bits + ((1 << (kDropped - 1)) - 1) + (bits >> kDropped & 1)) >> kDropped;
    const Words subnormal = Words(size + kCounter) & 0xFFFF;  // There, float32 counts in the subnormals' steps.
    return size < kSmallestNormal ? subnormal : rounded - ((127 - kBias) << kMantissa);
}

// An fp8's fields, moved to their places in a float16, give 1/256 of its value. Moved to their places in a float32
// they would make subnormals, which Intel's processors multiply a hundred times more slowly.
constexpr float kFp8Factor = 256;

template <class Shorts>
INLINE Shorts fp8_as_float16(Shorts sign_extended) {
    return sign_extended << 7 & 0xBFFF;
}

// It extends their signs.
INLINE Halves bytes_as_halves(const Byte* source) {
#if defined(__AVX512F__)
    return Halves(_mm256_cvtepi8_epi16(read<__m128i>(source)));
#elif defined(__AVX2__)
    return Halves(_mm_cvtepi8_epi16(_mm_loadu_si64(source)));
#else
    return __builtin_convertvector(read<Vector<int8_t>>(source), Halves);
#endif
}

template <Type kType>
INLINE Floats widen(const Byte* source) {
    if constexpr (kType == Type::bfloat16) {
        return Floats(extend<uint16_t>(source) << 16);
    } else if constexpr (kType == Type::float16) {
        return from_float16(read<Halves>(source));
    } else if constexpr (kType == Type::fp8) {
        return from_float16(fp8_as_float16(bytes_as_halves(source))) * kFp8Factor;
    } else {
        return read<Floats>(source);
    }
}

// fp8 saturates, as `saturated` does in fp8.py.
template <Type kType>
INLINE auto narrow(Floats x) {
    const Words bits = Words(x), sign = bits & 0x80000000;
    const Floats size = Floats(bits ^ sign);
    if constexpr (kType == Type::bfloat16) {
        return __builtin_convertvector(x == x ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : Words{} + 0x7FC0, Halves);
    } else if constexpr (kType == Type::float16) {
        const Words finite = shorten<10, 15>(size < 65536.0f ? size : splat(65536));
        return __builtin_convertvector(x == x ? finite | sign >> 16 : Words{} + 0x7E00, Halves);
    } else if constexpr (kType == Type::fp8) {
        return __builtin_convertvector(shorten<3, 7>(size < 448.0f ? size : splat(448)) | sign >> 24, Vector<Byte>);
    } else {
        return x;
    }
}

// A ragged end, with zeros after it.
struct Padded {
    Byte data[sizeof(Pair)] = {};

    [[gnu::noinline]] Padded(const Byte* source, Index size) { std::memcpy(data, source, size); }
};

// The vector at `index` of a row that ends at `end`. Past the end it holds zeros.
template <Type kType>
INLINE Floats load(const Byte* row, Index index, Index end) {
    if (index + kLanes <= end) [[likely]] return widen<kType>(row + bytes(kType, index));
    return index < end ? widen<kType>(Padded(row + bytes(kType, index), bytes(kType, end - index)).data) : Floats{};
}

INLINE Floats load(Array row, Index index, Index end) {
    return with_float_type(row.type, [&]<Type kType> { return load<kType>(row.data, index, end); });
}

INLINE void store(Array row, Index index, Index end, Floats x) {
    with_float_type(row.type, [&]<Type kType> {
        const auto narrowed = narrow<kType>(x);
        if (index + kLanes <= end) [[likely]] return write(row.data + bytes(kType, index), narrowed);
        std::memcpy(row.data + bytes(kType, index), &narrowed, bytes(kType, end - index));
    });
}

inline void copy(Array target, Array source, Index count, float factor = 1) {
    for (Index i = 0; i < count; i += kLanes) store(target, i, count, load(source, i, count) * factor);
}

}  // namespace
}  // namespace snug
