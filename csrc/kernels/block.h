// A block is the unit of a matmul's work: some rows of a matrix times some tokens.
#pragma once

#include "vectors.h"

namespace snug {
namespace {

constexpr Index kBlockRows = 64, kBlockTokens = 192;

using Results = float[kBlockTokens][kBlockRows];

struct Block {
    const Matrix& matrix;
    Index first_row, rows;
    const float* inputs;  // as the form of matmul that takes the block has laid them out
    Index tokens;
    const Byte* following;  // the values that this thread will probably read next

    // Returns the values that will be read this many rows after the block's first.
    const Byte* upcoming(Index row) const {
        return row < rows ? matrix.row(first_row + row) : following + (row - rows) * matrix.row_bytes();
    }
};

// Returns the floats that one token's input takes in any layout.
constexpr Index padded(Index columns) { return round_up(columns, 32); }

}  // namespace
}  // namespace snug
