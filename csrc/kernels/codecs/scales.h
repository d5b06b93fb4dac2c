// A decoder reads the scales of a block of rows into one of these, before it reads their values.
#pragma once

#include "../numbers.h"

namespace snug {
namespace {

constexpr Index kStep = 2 * kLanes;  // columns that a decoder gives at once
constexpr Index kNarrowestGroup = 32;

// The weights of one group of one row share these.
struct Factors {
    float scale, zero;
};

// This serves weights that have no scales.
struct NoScales {
    struct Row {
        Factors operator[](Index) const { return {1, 0}; }
    };

    void read(const Matrix&, Index, Index, Index, Index) {}
    Row row(Index) const { return {}; }
};

// This holds the scales of up to kLanes rows, for the groups in up to kColumns columns. In memory, each of a row's is
// on another cache line, so reading them together first lets the misses overlap.
//
// Scales are multiplied by kFactor. The matrix's extras are zero points, a byte each, which are kZero if it has none.
template <Index kColumns, int kFactor, int kZero>
struct GroupScales {
    struct Group {
        Floats scales, zeros;  // with a lane for each row
    } groups[kColumns / kNarrowestGroup];

    struct Row {
        const float* lane;  // in the first group

        Factors operator[](Index group) const {
            return {lane[group * 2 * kLanes] * kFactor, lane[(group * 2 + 1) * kLanes]};
        }
    };

    void read(const Matrix& matrix, Index first_row, Index rows, Index begin, Index end) {
        const Index pitch = matrix.scale_pitch();
        const Index height = matrix.scale_rows;
        const Index first = first_row / height;
        const int shift = std::countr_zero(uint64_t(matrix.group));
        const Index rows_in_first = (first + 1) * height - first_row;
        for (Index group = begin >> shift, i = 0; group << shift < end; ++group, ++i) {
            const Array stored = matrix.scales + (group * pitch + first);
            const Byte* levels = matrix.extras ? matrix.extras.data + (group * pitch + first) : nullptr;
            auto& [scales, zeros] = groups[i];
            prefetch(stored.data + kCacheLine);
            if (levels) prefetch(levels + kCacheLine);
            if (height == 1 && first + kLanes <= pitch) {
                scales = load(stored, 0, kLanes);
                zeros = levels ? to_floats(zero_extend<Byte>(levels)) : splat(kZero);
            } else if (rows <= rows_in_first) {
                scales = splat(load(stored, 0, least(kLanes, pitch - first))[0]);
                zeros = splat(levels ? *levels : kZero);
            } else {
                for (Index row = 0; row < kLanes; ++row) {
                    const Index own = (first_row + least(row, rows - 1)) / height - first;
                    scales[row] = load(stored, own, own + 1)[0];
                    zeros[row] = levels ? levels[own] : kZero;
                }
            }
        }
    }

    Row row(Index lane) const { return {reinterpret_cast<const float*>(groups) + lane}; }
};

}  // namespace
}  // namespace snug
