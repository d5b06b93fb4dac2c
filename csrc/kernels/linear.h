// This is a dense matmul.
#pragma once

#include "matmul.h"

namespace snug {
namespace {

inline bool linear(const Linear& op) {
    const Matrix& matrix = op.matrix;
    Carver carver(op.scratch);
    float* inputs = carver.take<float>(wave_rows(op.tokens) * padded(matrix.columns));
    if (!carver.sufficed()) return false;

    const auto input = [&](const Batch& batch, Index i) { return op.x + (batch.first + i) * matrix.columns; };
    Wave wave(op.x.type);
    for (Index next = 0; next < op.tokens; wave.clear()) {
        while (next < op.tokens && wave.add(0, next, least(kBlockTokens, op.tokens - next))) next += kBlockTokens;
        wave.lay_out(inputs, matrix, input);
        wave.for_each_batch_and_block(matrix.rows, [&](const Batch& batch, Index first, Index rows) {
            alignas(kCacheLine) Results results;
            wave.multiply(batch, inputs, matrix, first, rows, matrix.row(first + rows), results);
            for (Index i = 0; i < rows; i += kLanes) {
                const Floats bias = op.bias ? load(op.bias + first, i, rows) : Floats{};
                for (Index token = 0; token < batch.tokens; ++token) {
                    const Array out = op.out + ((batch.first + token) * matrix.rows + first);
                    store(out, i, rows, read<Floats>(&results[token][i]) + bias);
                }
            }
        });
    }
    return true;
}

}  // namespace
}  // namespace snug
