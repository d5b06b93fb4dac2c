// Each codec has a decoder, which reads a matrix's weights as they are stored, a step of two vectors at a time.
//
// A decoder has these members:
//   Scales<kColumns>          holds what the groups of some rows share, such as a `GroupScales`;
//   bytes(columns)            returns the size of the values of a row's first columns;
//   decode(source, factors)   returns a step's weights before their scale, in any order, given its entry in `Scales`;
//   arrange(inputs)           puts a step of inputs in that order.
#pragma once

#include "fp8.h"
#include "int4.h"
#include "plain.h"

namespace snug {
namespace {

// Calls `body` with the matrix's decoder as a constant.
template <class Body>
INLINE auto with_decoder(const Matrix& matrix, const Body& body) {
    switch (matrix.codec) {
        case Codec::plain:
            if (matrix.values.type == Type::bfloat16) return body.template operator()<PlainDecoder<Type::bfloat16>>();
            if (matrix.values.type == Type::float16) return body.template operator()<PlainDecoder<Type::float16>>();
            return body.template operator()<PlainDecoder<Type::float32>>();
        case Codec::fp8: return body.template operator()<Fp8Decoder>();
        case Codec::int4: return body.template operator()<Int4Decoder>();
    }
    __builtin_trap();  // The compiler warns of a codec that is missing above.
}

// Returns a step of an input row, in the order in which this matrix's decoder gives its columns.
INLINE Pair arrange(Array row, Index column, const Matrix& matrix) {
    const Pair pair = {load(row, column, matrix.columns), load(row, column + kLanes, matrix.columns)};
    return with_decoder(matrix, [&]<class Decoder> { return Decoder::arrange(pair); });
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
                const auto factors = scales.row(row)[group];
                const auto step = [&](const Byte* stored) {
                    const Pair weights = Decoder::decode(stored, factors);
                    take(top + row, column, Pair{weights.low * factors.scale, weights.high * factors.scale});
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
