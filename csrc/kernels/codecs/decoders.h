// Each codec whose weights are floats has a decoder, which reads them as they are stored, a step of two vectors at a
// time. The other codecs are in ../levels/.
//
// A decoder has these members:
//   Scales<kColumns>   holds what the groups of some rows share, such as a `GroupScales`;
//   bytes(columns)     returns the size of the values of a row's first columns;
//   decode(source)     returns a step's weights before their scale.
#pragma once

#include "fp8.h"
#include "plain.h"

namespace snug {
namespace {

// Calls `body` with the matrix's decoder as a constant.
template <class Body>
INLINE auto with_decoder(const Matrix& matrix, const Body& body) {
    if (matrix.codec != Codec::plain) return body.template operator()<Fp8Decoder>();
    if (matrix.values.type == Type::bfloat16) return body.template operator()<PlainDecoder<Type::bfloat16>>();
    if (matrix.values.type == Type::float16) return body.template operator()<PlainDecoder<Type::float16>>();
    return body.template operator()<PlainDecoder<Type::float32>>();
}

INLINE Pair load_step(Array row, Index column, Index end) {
    return {load(row, column, end), load(row, column + kLanes, end)};
}

// Calls `take(row, column, weights)` for each step of a block, with both counted from its corner.
template <class Decoder, Index kColumns, class Take>
INLINE void decode_block(const Matrix& matrix, Index first_row, Index rows, Index begin, Index end, const Take& take) {
    const Index width = end - begin;
    const Index group_width = least(matrix.group, kColumns);
    const Index row_bytes = matrix.row_bytes();
    const Byte* corner = matrix.row(first_row) + Decoder::bytes(begin);
    for (Index top = 0; top < rows; top += kLanes) {
        const Index height = least(kLanes, rows - top);
        typename Decoder::template Scales<kColumns> scales;
        scales.read(matrix, first_row + top, height, begin, end);
        for (Index row = 0; row < height; ++row) {
            const Byte* source = corner + (top + row) * row_bytes;
            for (Index group = 0, column = 0; column < width; ++group) {
                const float scale = scales.row(row)[group];
                const auto step = [&](const Byte* stored) {
                    const Pair weights = Decoder::decode(stored);
                    take(top + row, column, Pair{weights.low * scale, weights.high * scale});
                    column += kStep;
                };
                const Index last = least(column + group_width, width);
                while (column + kStep <= last) step(source + Decoder::bytes(column));
                if (column < last) step(Padded(source + Decoder::bytes(column), Decoder::bytes(last - column)).data);
            }
        }
    }
}

}  // namespace
}  // namespace snug
