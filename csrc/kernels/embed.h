// This looks tokens up in a quantised table.
#pragma once

#include "codecs/decoders.h"
#include "elementwise.h"
#include "levels/kernels.h"

namespace snug {
namespace {

inline void embed_floats(Array out, const Matrix& table, Index row) {
    constexpr Index kColumns = 256;
    for (Index begin = 0; begin < table.columns; begin += kColumns) {
        const Index width = least(kColumns, table.columns - begin);
        const auto take = [&](Index, Index column, Pair weights) {
            store(out + begin, column, width, weights.low);
            if (column + kLanes < width) store(out + begin, column + kLanes, width, weights.high);
        };
        with_decoder(table, [&]<class Decoder> {
            decode_block<Decoder, kColumns>(table, row, 1, begin, begin + width, take);
        });
    }
}

// It decodes the strip that starts with the row, and keeps the first lane.
inline void embed_levels(Array out, const Matrix& table, Index row, const Kernels& kernels) {
    for_each_panel(table, {row, table.row(row)}, kernels, [&](const Panel& panel) {
        for (Index i = 0; i < panel.count; ++i) {
            Floats weights[kChunk];
            kernels.group == 16 ? to_weights<16>(panel.chunks[i], weights) : to_weights<32>(panel.chunks[i], weights);
            float own[kChunk];
            for (int k = 0; k < kChunk; ++k) own[is_by_nibbles(table.codec) ? by_nibbles<0>(k) : k] = weights[k][0];
            const Index column = (panel.first + i) * kChunk;
            copy(out + column, Array::of(own), least(kChunk, table.columns - column));
        }
    });
}

inline void embed(const Embed& op) {
    const Kernels* kernels = kernels_of(op.table.codec);
    for_each_token(op.tokens, [&](Index token) {
        const Array out = op.out + token * op.table.columns;
        kernels ? embed_levels(out, op.table, op.rows[token], *kernels) : embed_floats(out, op.table, op.rows[token]);
    });
}

}  // namespace
}  // namespace snug
