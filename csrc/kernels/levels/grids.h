// These decode GGUF's grid types. A span is one of GGUF's blocks, whose indices each pick several weights from a
// codebook. Python passes that as the extras: an entry is a word with a nibble for each weight, which holds the rank
// of its magnitude. The nibble's last bit takes the weight's sign, and a table then gives its level.
#pragma once

#include "codes.h"

namespace snug {
namespace {

constexpr Table kIq1Values = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7};  // eighths; the last bit picks the shift's sign
constexpr Table kIq2Values = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
constexpr Table kIq3XxsValues = {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62};
constexpr Table kIq3SValues = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};

// Moves each of eight bits to the last bit of its own nibble.
INLINE Words eight_signs(Words bits) {
    bits = (bits | bits << 12) & 0x000F000F;
    bits = (bits | bits << 6) & 0x03030303;
    return (bits << 3 | bits << 6) & 0x88888888;
}

// The eighth sign makes the number of negative weights even.
INLINE Words seven_signs(Words bits) {
    const Words signs = eight_signs(bits);
    return signs | ((signs >> 3) * 0x11111111 << 3 & 0x80000000);
}

// This is a span's bytes.
template <int kSize>
class GridBlock {
  public:
    static constexpr int kBytes = kSize;

    INLINE GridBlock(const Strip& strip, Index span) : codebook_(strip.matrix.extras.data) {
        strip.copy_words(words_, span * kBytes);
    }

    // Returns `width` bits, from `bit` bits past byte `start`. They lie in one word.
    INLINE Words field(size_t start, size_t bit, int width) const {
        return words_[start / 4 + bit / 32] >> uint32_t(bit % 32) & ((1u << width) - 1);
    }

    INLINE Words byte(size_t start, size_t index) const { return field(start, 8 * index, 8); }
    INLINE Words entry(Words index) const { return gather(codebook_, index); }
    INLINE Words entries(Words first, Words second) const { return entry(first) | entry(second) << 16; }

  private:
    const Byte* codebook_;
    std::array<Words, round_up(kBytes, 16) / 4> words_;
};

// Each type has these two functions. `nibbles` gives word `i` of chunk `c`, which is 8 weights. `step` gives the n of a
// group, whose scale is 2 * n + 1 times kUnit times the span's.

struct Iq1S : GridBlock<48> {
    using GridBlock::GridBlock;
    static constexpr int kGroup = 32;
    static constexpr float kUnit = 1.0f / 8;

    INLINE Words nibbles(size_t c, int i) const {
        const Words is_lowered = field(32, 16 * c + 15, 1);
        return entry(byte(0, 4 * c + i) | field(32, 16 * c + 3 * i, 3) << 8) | (-is_lowered & 0x88888888);
    }
    INLINE Words step(size_t group) const { return field(32, 16 * group + 12, 3); }
};

struct Iq1M : GridBlock<56> {
    using GridBlock::GridBlock;
    static constexpr int kGroup = 16;
    static constexpr float kUnit = 1.0f / 8;

    INLINE Words nibbles(size_t c, int i) const {
        const Words high = field(32, 16 * c + 4 * i, 4);
        return entry(byte(0, 4 * c + i) | (high & 7) << 8) | (-(high >> 3) & 0x88888888);
    }
    INLINE Words step(size_t group) const { return field(48, group / 4 * 16 + group % 4 * 3, 3); }
};

struct Iq2Xxs : GridBlock<64> {
    using GridBlock::GridBlock;
    static constexpr int kGroup = 32;
    static constexpr float kUnit = 1.0f / 8;

    INLINE Words nibbles(size_t c, int i) const {
        return entry(byte(8 * c, i)) | seven_signs(field(8 * c + 4, 7 * i, 7));
    }
    INLINE Words step(size_t group) const { return field(8 * group + 4, 28, 4); }
};

struct Iq2Xs : GridBlock<72> {
    using GridBlock::GridBlock;
    static constexpr int kGroup = 16;
    static constexpr float kUnit = 1.0f / 8;

    INLINE Words nibbles(size_t c, int i) const {
        return entry(field(8 * c, 16 * i, 9)) | seven_signs(field(8 * c, 16 * i + 9, 7));
    }
    INLINE Words step(size_t group) const { return field(64, 4 * group, 4); }
};

struct Iq2S : GridBlock<80> {
    using GridBlock::GridBlock;
    static constexpr int kGroup = 16;
    static constexpr float kUnit = 1.0f / 8;

    INLINE Words nibbles(size_t c, int i) const {
        return entry(byte(4 * c, i) | field(64, 8 * c + 2 * i, 2) << 8) | eight_signs(byte(32 + 4 * c, i));
    }
    INLINE Words step(size_t group) const { return field(72, 4 * group, 4); }
};

struct Iq3Xxs : GridBlock<96> {
    using GridBlock::GridBlock;
    static constexpr int kGroup = 32;
    static constexpr float kUnit = 1.0f / 4;

    INLINE Words nibbles(size_t c, int i) const {
        return entries(byte(8 * c, 2 * i), byte(8 * c, 2 * i + 1)) | seven_signs(field(64 + 4 * c, 7 * i, 7));
    }
    INLINE Words step(size_t group) const { return field(64 + 4 * group, 28, 4); }
};

struct Iq3S : GridBlock<108> {
    using GridBlock::GridBlock;
    static constexpr int kGroup = 32;
    static constexpr float kUnit = 1;

    INLINE Words index(size_t c, int i) const { return byte(8 * c, i) | field(64, 8 * c + i, 1) << 8; }
    INLINE Words nibbles(size_t c, int i) const {
        return entries(index(c, 2 * i), index(c, 2 * i + 1)) | eight_signs(byte(72 + 4 * c, i));
    }
    INLINE Words step(size_t group) const { return field(104, 4 * group, 4); }
};

template <class Stored, const Table& kValues>
class Grid {
    using Codes = TableCodes<kValues>;

  public:
    static constexpr int kGroup = Stored::kGroup, kMost = Codes::kMost;
    static constexpr int kChunkBytes = ceil_div(Stored::kBytes, kSpanChunks);

    INLINE Grid(const Strip& strip, Index span)
        : block_(strip, span), unit_(strip.floats<Type::float16>(strip.matrix.scales, span) * Stored::kUnit) {}

    INLINE void decode(const Strip&, Index index, Chunk& chunk) const {
        constexpr int kGroups = kChunk / kGroup;
        const size_t c = size_t(index) % kSpanChunks;
        Quad nibbles;
        UNROLL for (int i = 0; i < 4; ++i) nibbles[i] = block_.nibbles(c, i);
        Codes::expand(nibbles, chunk.levels);
        UNROLL for (int i = 0; i < kGroups; ++i) {
            chunk.scales[i] = unit_ * to_floats(2 * block_.step(c * kGroups + i) + 1);
            chunk.offsets[i] = chunk.scales[i] * float(Codes::kZero);
        }
    }

  private:
    Stored block_;
    Floats unit_;
};

using IQ1_S = Grid<Iq1S, kIq1Values>;
using IQ1_M = Grid<Iq1M, kIq1Values>;
using IQ2_XXS = Grid<Iq2Xxs, kIq2Values>;
using IQ2_XS = Grid<Iq2Xs, kIq2Values>;
using IQ2_S = Grid<Iq2S, kIq2Values>;
using IQ3_XXS = Grid<Iq3Xxs, kIq3XxsValues>;
using IQ3_S = Grid<Iq3S, kIq3SValues>;

}  // namespace
}  // namespace snug
