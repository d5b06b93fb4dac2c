// A *strip* is kLanes neighbouring rows of a matrix, one to a lane. Scales are stored by group, so a strip's are one
// load. A *chunk* is 32 of its columns, and a *span* is 8 chunks.
#pragma once

#include "bytes.h"

namespace snug {
namespace {

constexpr Index kChunk = 32, kSpanChunks = 8;

// A weight is its level times its group's scale, less the group's offset.
struct Chunk {
    Words levels[kChunk / 4];
    Floats scales[2], offsets[2];  // Only groups of 16 use the second of each.
};

// A decoder may read this many bytes past a row. They go unused, or meet inputs of zero.
constexpr Index kOverrun = 32;

// The Xeons that have AMX fetch several runs of memory faster than one, if each has pages of its own. Zen is slower so.
#ifdef __AMX_TILE__
constexpr Index kFetchedRuns = 4;
#else
constexpr Index kFetchedRuns = 1;
#endif
constexpr Index kSmallPage = 4096;

// Tells whether a strip lacks some rows, or shares scales between them.
inline bool is_irregular(const Matrix& matrix, Index first_row) {
    return first_row + kLanes > matrix.rows || matrix.scale_rows != 1;
}

// An *edge* must be read with care: it is irregular, or a decoder's overrun could leave the matrix.
inline bool is_edge(const Matrix& matrix, Index first_row) {
    const Index bytes_after = (matrix.rows - first_row - kLanes) * matrix.pitch;
    return is_irregular(matrix, first_row) || bytes_after < kOverrun;
}

// At an edge, these copy what the matrix has of a strip. The rest is zeros.
struct EdgeValues {
    Byte data[kLanes][16] = {};

    [[gnu::noinline]] EdgeValues(const Matrix& matrix, Index first_row, Index offset) {
        const Index size = least(16, matrix.pitch - offset);
        for (Index lane = 0; size > 0 && lane < least(kLanes, matrix.rows - first_row); ++lane) {
            std::memcpy(data[lane], matrix.row(first_row + lane) + offset, size);
        }
    }
};

struct EdgeEntries {
    Byte data[sizeof(Words)] = {};

    [[gnu::noinline]] EdgeEntries(const Matrix& matrix, Index first_row, const Byte* part, Index size, Index group) {
        const Index start = group * matrix.scale_pitch();
        for (Index lane = 0; lane < least(kLanes, matrix.rows - first_row); ++lane) {
            const Index entry = start + (first_row + lane) / matrix.scale_rows;
            std::memcpy(data + lane * size, part + entry * size, size);
        }
    }
};

// This says where a strip starts, and what to ask for while it is read.
struct Turn {
    Index first_row;
    const Byte* upcoming;
};

class Strip {
  public:
    const Matrix& matrix;

    INLINE Strip(const Matrix& matrix, Turn turn, bool is_edge)
        : matrix(matrix),
          values_(matrix.values.data + turn.first_row * matrix.pitch),
          upcoming_(turn.upcoming),
          pitch_(matrix.pitch),
          rows_(matrix.rows),
          first_row_(turn.first_row),
          is_edge_(is_edge),
          is_irregular_(is_edge && is_irregular(matrix, turn.first_row)) {}

    // Returns the four words at this many bytes into each row.
    INLINE Quad words(Index offset) const {
        if (is_irregular_ || (is_edge_ && offset + 16 > pitch_)) [[unlikely]] {
            return read_across(EdgeValues(matrix, first_row_, offset).data[0], 16);
        }
        return read_across(values_ + offset, pitch_);
    }

    // Fills an array with the words from `offset` on.
    template <size_t kCount>
    INLINE void copy_words(std::array<Words, kCount>& target, Index offset) const {
        static_assert(kCount % 4 == 0);
        for (size_t first = 0; first != kCount; first += 4) {
            const Quad quad = words(offset + 4 * first);
            UNROLL for (int i = 0; i < 4; ++i) target[first + i] = quad[i];
        }
    }

    // Returns each row's entry for a group, from the scales or the extras.
    template <class Element>
    INLINE Words integers(Array part, Index group) const {
        return entries<sizeof(Element), extend<Element>>(part, group);
    }

    template <Type kType>
    INLINE Floats floats(Array part, Index group) const {
        return entries<bytes(kType, 1), widen<kType>>(part, group);
    }

    // A strip is read across its rows, which the processor cannot foresee. So each chunk asks for its share of an
    // upcoming strip, in the order of their addresses.
    template <Index kChunkBytes>
    INLINE void fetch_ahead(Index chunk) const {
        constexpr Index kShare = kLanes * kChunkBytes;
        if constexpr (kFetchedRuns > 1 && kShare % (kFetchedRuns * kCacheLine) == 0) {
            const bool runs_fill_pages = kLanes / kFetchedRuns * pitch_ >= kSmallPage;
            if (runs_fill_pages) return fetch_runs<kFetchedRuns, kShare / kFetchedRuns>(chunk);
        }
        fetch_runs<1, kShare>(chunk);
    }

  private:
    // Asks for kBytes more of each of the upcoming strip's runs of rows.
    template <Index kRuns, Index kBytes>
    INLINE void fetch_runs(Index chunk) const {
        UNROLL for (Index run = 0; run < kRuns; ++run) {
            const Byte* share = upcoming_ + run * (kLanes / kRuns) * pitch_ + chunk * kBytes;
            UNROLL for (Index line = 0; line < kBytes; line += kCacheLine) prefetch(share + line);
        }
    }

    template <Index kSize, auto kWiden>
    INLINE auto entries(Array part, Index group) const {
        if (is_irregular_) [[unlikely]] return kWiden(EdgeEntries(matrix, first_row_, part.data, kSize, group).data);
        const Byte* first = part.data + (group * rows_ + first_row_) * kSize;
        prefetch(first + kCacheLine);  // for the strips below
        return kWiden(first);
    }

    const Byte* const values_;
    const Byte* const upcoming_;
    const Index pitch_, rows_, first_row_;
    const bool is_edge_, is_irregular_;
};

}  // namespace
}  // namespace snug
