// This decodes the layout of codecs/plain.py, in each of the types that a model may have.
#pragma once

#include "scales.h"

namespace snug {
namespace {

template <Type kType>
struct PlainDecoder {
    template <Index kColumns>
    using Scales = NoScales;

    static constexpr Index bytes(Index columns) { return snug::bytes(kType, columns); }

    INLINE static Pair decode(const Byte* source) {
        return {widen<kType>(source), widen<kType>(source + bytes(kLanes))};
    }
};

}  // namespace
}  // namespace snug
