// The unit of a product's work: some rows of a matrix times some tokens.
#pragma once

#include "weights.h"

namespace snug {
namespace {

constexpr Index kBlockRows = 64, kBlockTokens = 192;

using Results = float[kBlockTokens][kBlockRows];

struct Block {
    const Matrix& matrix;
    Index first_row, rows;
    const float* inputs;  // as the form that multiplies them has laid them out
    Index tokens;
};

// The floats that one token's input takes in any layout.
constexpr Index padded(Index columns) { return round_up(columns, 32); }

}  // namespace
}  // namespace snug
