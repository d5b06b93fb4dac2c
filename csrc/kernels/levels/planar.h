// These decode the layouts that keep codes and scales apart: int4, the 4-bit floats, and most of GGUF's types.
#pragma once

#include "codes.h"

namespace snug {
namespace {

struct GroupFactors {
    Floats scale, offset;
};

// A weight is its value, less `zero`, times the scale.
INLINE GroupFactors centred(Floats scale, int zero) { return {scale, zero ? scale * float(zero) : Floats{}}; }

// Returns the two float16s that each word holds.
INLINE Pair both_halves(Words words) {
    return {from_float16(__builtin_convertvector(words, Halves)),
            from_float16(__builtin_convertvector(words >> 16, Halves))};
}

// Each class of scales is made for a span. `read` is told what the codes have added to every level.

struct Int4Scales {
    static constexpr int kGroup = 32;  // A wider group's scale is read again for each chunk.
    int shift;

    INLINE Int4Scales(const Strip& strip, Index) : shift(std::countr_zero(uint64_t(strip.matrix.group / kGroup))) {}

    INLINE GroupFactors read(const Strip& strip, Index chunk, int) const {
        const Array scales = strip.matrix.scales, zeros = strip.matrix.extras;
        const Index group = chunk >> shift;
        const Floats scale = scales.type == Type::bfloat16  ? strip.floats<Type::bfloat16>(scales, group)
                             : scales.type == Type::float16 ? strip.floats<Type::float16>(scales, group)
                                                            : strip.floats<Type::float32>(scales, group);
        return {scale, scale * (zeros ? to_floats(strip.integers<Byte>(zeros, group)) : splat(8))};
    }
};

// The table of 4-bit floats holds twice their values, which are whole.
constexpr Table kDoubledE2m1 = {0, 0, 1, -1, 2, -2, 3, -3, 4, -4, 6, -6, 8, -8, 12, -12};

struct Mxfp4Scales {
    static constexpr int kGroup = 32;

    INLINE Mxfp4Scales(const Strip&, Index) {}

    INLINE GroupFactors read(const Strip& strip, Index group, int added) const {
        return centred(from_exponents(strip.integers<Byte>(strip.matrix.scales, group)) * 0.5f, added);
    }
};

struct Nvfp4Scales {
    static constexpr int kGroup = 16;
    Floats of_row;

    INLINE Nvfp4Scales(const Strip& strip, Index) : of_row(strip.floats<Type::float32>(strip.matrix.extras, 0) / 2) {}

    INLINE GroupFactors read(const Strip& strip, Index group, int added) const {
        const Index last = (strip.matrix.columns - 1) / kGroup;  // The last chunk may be half padding.
        return centred(strip.floats<Type::fp8>(strip.matrix.scales, least(group, last)) * of_row, added);
    }
};

// Each group has a float16 scale.
template <int kZero>
struct HalfScales {
    static constexpr int kGroup = 32;

    INLINE HalfScales(const Strip&, Index) {}

    INLINE GroupFactors read(const Strip& strip, Index group, int added) const {
        return centred(strip.floats<Type::float16>(strip.matrix.scales, group), kZero + added);
    }
};

// Each group has a float16 scale, and a float16 minimum that is added to its weights.
struct HalfScalesAndMinima {
    static constexpr int kGroup = 32;

    INLINE HalfScalesAndMinima(const Strip&, Index) {}

    INLINE GroupFactors read(const Strip& strip, Index group, int) const {
        const auto [scale, minimum] = both_halves(strip.integers<uint32_t>(strip.matrix.scales, group));
        return {scale, -minimum};
    }
};

// Each group's scale is a signed byte, in units of its span's float16.
template <int kColumns, int kZero>
struct NestedScales {
    static constexpr int kGroup = kColumns;
    Floats unit;

    INLINE NestedScales(const Strip& strip, Index span)
        : unit(strip.floats<Type::float16>(strip.matrix.extras, span)) {}

    INLINE GroupFactors read(const Strip& strip, Index group, int added) const {
        return centred(unit * to_floats(strip.integers<int8_t>(strip.matrix.scales, group)), kZero + added);
    }
};

// Each group's scale and offset are the halves of an `Entry`, in units of its span's two float16s.
template <int kColumns, class Entry>
struct NestedScalesAndOffsets {
    static constexpr int kGroup = kColumns, kHalf = 4 * sizeof(Entry);
    Pair units;

    INLINE NestedScalesAndOffsets(const Strip& strip, Index span)
        : units(both_halves(strip.integers<uint32_t>(strip.matrix.extras, span))) {}

    INLINE GroupFactors read(const Strip& strip, Index group, int) const {
        const Words entry = strip.integers<Entry>(strip.matrix.scales, group);
        return {units.low * to_floats(entry & ((1 << kHalf) - 1)), units.high * to_floats(entry >> kHalf)};
    }
};

template <class Codes, class Scales>
class Planar {
  public:
    static constexpr int kGroup = Scales::kGroup, kMost = Codes::kMost, kChunkBytes = 4 * Codes::kBits;

    INLINE Planar(const Strip& strip, Index span) : codes_(strip, span), scales_(strip, span) {}

    INLINE void decode(const Strip& strip, Index index, Chunk& chunk) const {
        constexpr int kGroups = kChunk / kGroup;
        codes_.read(strip, index, chunk.levels);
        UNROLL for (int i = 0; i < kGroups; ++i) {
            const GroupFactors factors = scales_.read(strip, index * kGroups + i, Codes::kZero);
            chunk.scales[i] = factors.scale;
            chunk.offsets[i] = factors.offset;
        }
    }

  private:
    Codes codes_;
    Scales scales_;
};

constexpr Table kIq4Values = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

using Int4 = Planar<PlanarCodes<4>, Int4Scales>;
using Mxfp4 = Planar<TableCodes<kDoubledE2m1, 4>, Mxfp4Scales>;
using Nvfp4 = Planar<TableCodes<kDoubledE2m1, 4>, Nvfp4Scales>;
using Q4_0 = Planar<PlanarCodes<4>, HalfScales<8>>;
using Q4_1 = Planar<PlanarCodes<4>, HalfScalesAndMinima>;
using Q5_0 = Planar<PlanarCodes<4, 1>, HalfScales<16>>;
using Q5_1 = Planar<PlanarCodes<4, 1>, HalfScalesAndMinima>;
using Q8_0 = Planar<ByteCodes, HalfScales<0>>;
using Q2_K = Planar<PlanarCodes<2>, NestedScalesAndOffsets<16, uint8_t>>;
using Q3_K = Planar<PlanarCodes<2, 1>, NestedScales<16, 4>>;
using Q4_K = Planar<PlanarCodes<4>, NestedScalesAndOffsets<32, uint16_t>>;
using Q5_K = Planar<PlanarCodes<4, 1>, NestedScalesAndOffsets<32, uint16_t>>;
using Q6_K = Planar<PlanarCodes<4, 2>, NestedScales<16, 32>>;
using IQ4_NL = Planar<TableCodes<kIq4Values>, HalfScales<0>>;
using IQ4_XS = Planar<TableCodes<kIq4Values>, NestedScales<32, 0>>;

}  // namespace
}  // namespace snug
