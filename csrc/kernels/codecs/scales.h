// A decoder reads the scales of a block of rows into one of these, before it reads their values.
#pragma once

#include "../numbers.h"

namespace snug {
namespace {

constexpr Index kStep = 2 * kLanes;  // columns that a decoder gives at once
constexpr Index kNarrowestGroup = 32;

// This serves weights that have no scales.
struct NoScales {
    struct Row {
        float operator[](Index) const { return 1; }
    };

    void read(const Matrix&, Index, Index, Index, Index) {}
    Row row(Index) const { return {}; }
};

// Reads the scales of up to kLanes rows, for the groups from column `begin` to `end`. In memory, each of a row's is on
// another cache line, so reading them together lets the misses overlap.
inline void read_scales(Floats* groups, const Matrix& matrix, Index first_row, Index rows, Index begin, Index end) {
    const Index pitch = matrix.scale_pitch();
    const Index height = matrix.scale_rows;
    const Index first = first_row / height;
    const int shift = std::countr_zero(uint64_t(matrix.group));
    const Index rows_in_first = (first + 1) * height - first_row;
    for (Index group = begin >> shift, i = 0; group << shift < end; ++group, ++i) {
        const Array stored = matrix.scales + (group * pitch + first);
        Floats& scales = groups[i];
        prefetch(stored.data + kCacheLine);
        if (matrix.codec == Codec::mxfp8) {
            const bool is_whole = first + kLanes <= pitch;
            scales = from_exponents(extend<Byte>(is_whole ? stored.data : Padded(stored.data, rows).data));
        } else if (height == 1 && first + kLanes <= pitch) {
            scales = load(stored, 0, kLanes);
        } else if (rows <= rows_in_first) {
            scales = splat(load(stored, 0, least(kLanes, pitch - first))[0]);
        } else {
            for (Index row = 0; row < kLanes; ++row) {
                const Index own = (first_row + least(row, rows - 1)) / height - first;
                scales[row] = load(stored, own, own + 1)[0];
            }
        }
    }
}

// This holds those scales for up to kColumns columns, and multiplies them by kFactor.
template <Index kColumns, int kFactor>
struct GroupScales {
    Floats groups[kColumns / kNarrowestGroup];  // with a lane for each row

    struct Row {
        const float* lane;  // in the first group

        float operator[](Index group) const { return lane[group * kLanes] * kFactor; }
    };

    void read(const Matrix& matrix, Index first_row, Index rows, Index begin, Index end) {
        read_scales(groups, matrix, first_row, rows, begin, end);
    }

    Row row(Index lane) const { return {reinterpret_cast<const float*>(groups) + lane}; }
};

}  // namespace
}  // namespace snug
