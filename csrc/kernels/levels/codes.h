// These turn the codes that a matrix stores into levels. Each class has kMost, its highest level, and kZero, which is
// what it adds to every level.
//
// A word of nibbles gives two vectors of levels: its even columns, and then its odd ones.
#pragma once

#include "strip.h"

namespace snug {
namespace {

// Moves kBits bits of each byte from one place to another, and clears the rest.
template <int kBits>
INLINE Words move_bits(Words word, int from, int to) {
    return (from > to ? word >> (from - to) : word << (to - from)) & (0x01010101u * ((1 << kBits) - 1) << to);
}

// A plane holds kBits bits of each code. A word of 2 bits serves two words of nibbles, and a word of 1 bit serves four.
template <int kBits>
class Plane {
  public:
    INLINE Plane(const Strip& strip, Index start, Index span) {
        strip.copy_words(words_, start + span * kSpanChunks * 4 * kBits);
    }

    // Returns its part of one of a chunk's vectors of levels, moved up to bit `to`.
    INLINE Words bits(Index chunk, int vector, int to) const {
        constexpr int kServed = 4 / kBits;
        const int word = vector / 2;
        const Words stored = words_[chunk % kSpanChunks * kBits + word / kServed];
        return move_bits<kBits>(stored, word % kServed * kBits + vector % 2 * 4, to);
    }

  private:
    std::array<Words, kSpanChunks * kBits> words_;
};

template <>
struct Plane<0> {
    INLINE Plane(const Strip&, Index, Index) {}
    INLINE Words bits(Index, int, int) const { return Words{}; }
};

// A row is a plane of its codes' low bits, and then one of their high bits. A level is the code itself.
template <int kLow, int kHigh = 0>
class PlanarCodes {
  public:
    static constexpr int kBits = kLow + kHigh, kMost = (1 << kBits) - 1, kZero = 0;

    INLINE PlanarCodes(const Strip& strip, Index span)
        : low_(strip, 0, span), high_(strip, strip.matrix.columns / 8 * kLow, span) {}

    INLINE void read(const Strip& strip, Index chunk, Words* levels) const {
        const Quad nibbles = kLow == 4 ? strip.words(16 * chunk) : Quad{};
        UNROLL for (int i = 0; i < 8; ++i) {
            const Words low = kLow == 4 ? move_bits<4>(nibbles[i / 2], i % 2 * 4, 0) : low_.bits(chunk, i, 0);
            levels[i] = low | high_.bits(chunk, i, kLow);
        }
    }

  private:
    Plane<kLow == 4 ? 0 : kLow> low_;  // Nibbles are read as they are needed.
    Plane<kHigh> high_;
};

// A code is a signed byte. Its levels alone are in the order of their columns.
struct ByteCodes {
    static constexpr int kBits = 8, kMost = kWide, kZero = kWideZero;

    INLINE ByteCodes(const Strip&, Index) {}

    INLINE void read(const Strip& strip, Index chunk, Words* levels) const {
        UNROLL for (int half = 0; half < 2; ++half) {
            const Quad stored = strip.words(32 * chunk + 16 * half);
            UNROLL for (int i = 0; i < 4; ++i) levels[4 * half + i] = stored[i] ^ 0x01010101u * kZero;
        }
    }
};

// A code is a nibble that picks one of kValues. An even column's is at bit kEvenBit of its byte.
template <const Table& kValues, int kEvenBit = 0>
struct TableCodes {
    static constexpr int kLowest = std::ranges::min(kValues), kRange = std::ranges::max(kValues) - kLowest;
    static constexpr int kBits = 4, kMost = kRange < 128 ? kRange : kWide, kZero = kRange < 128 ? -kLowest : kWideZero;
    static constexpr Table kLevels = [] {
        Table levels = kValues;
        for (int8_t& level : levels) level = int8_t(level + kZero);
        return levels;
    }();

    INLINE TableCodes(const Strip&, Index) {}

    INLINE void read(const Strip& strip, Index chunk, Words* levels) const { expand(strip.words(16 * chunk), levels); }

    INLINE static void expand(const Quad& nibbles, Words* levels) {
        UNROLL for (int i = 0; i < 8; ++i) {
            levels[i] = look_up(kLevels, move_bits<4>(nibbles[i / 2], i % 2 * 4 ^ kEvenBit, 0));
        }
    }
};

}  // namespace
}  // namespace snug
