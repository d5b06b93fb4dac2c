// These are the loops that are compiled for each codec of levels, around its decoder.
//
// A decoder is made for each span of a strip, and has these members:
//   kGroup                        is the number of columns that share a scale within a chunk: 16 or 32;
//   kMost                         is its highest level, or kWide;
//   kChunkBytes                   is the size of a chunk's values in one row;
//   decode(strip, index, chunk)   fills a `Chunk`.
#pragma once

#include "engines.h"
#include "grids.h"
#include "planar.h"

namespace snug {
namespace {

// Calls `take(index, chunk)` for the chunks from `begin`, which starts a span, to `end`.
template <class Decoder, class Take>
INLINE void for_each_chunk(const Strip& strip, Index begin, Index end, const Take& take) {
    for (Index first = begin; first < end; first += kSpanChunks) {
        const Decoder decoder(strip, size_t(first) / kSpanChunks);
        const Index last = least(first + kSpanChunks, end);
        _Pragma("GCC unroll 1") for (Index index = first; index < last; ++index) {
            Chunk chunk;
            strip.fetch_ahead<Decoder::kChunkBytes>(index);
            decoder.decode(strip, index, chunk);
            take(index, chunk);
        }
    }
}

// Levels go from memory to registers, and meet every token there. The strip is no edge.
template <class Decoder>
[[gnu::noinline]] void add_directly(Floats* totals, const Matrix& stored, Turn turn, const ByteInputs* inputs,
                                    Index tokens) {
    constexpr int kGroup = Decoder::kGroup, kMost = Decoder::kMost;
    const Matrix matrix = stored;  // The compiler can see that nothing writes to a copy.
    const Strip strip(matrix, turn, false);
    const Index chunks = ceil_div(matrix.columns, kChunk);
    if (tokens == 1) {
        // A chunk's sums are scaled during the next chunk, when they are ready.
        Floats total = {};
        Product<kGroup> last = {};
        for_each_chunk<Decoder>(strip, 0, chunks, [&](Index index, const Chunk& chunk) ALWAYS_INLINE {
            last.add_to(total);
            last = start_product<kGroup, kMost>(total, chunk, inputs[index]);
        });
        last.add_to(total);
        totals[0] = total;
        return;
    }
    for_each_chunk<Decoder>(strip, 0, chunks, [&](Index index, const Chunk& chunk) ALWAYS_INLINE {
        add_products<kGroup, kMost>(totals, chunk, inputs + index * tokens, tokens);
    });
}

template <class Decoder>
[[gnu::noinline]] void fill(Panel& panel, const Matrix& matrix, Turn turn) {
    const Strip strip(matrix, turn, is_edge(matrix, turn.first_row));
    const Index first = panel.first;
    for_each_chunk<Decoder>(strip, first, first + panel.count, [&](Index index, const Chunk& chunk) ALWAYS_INLINE {
        Chunk& kept = panel.chunks[index - first];
        UNROLL for (int i = 0; i < kChunk / 4; ++i) kept.levels[i] = chunk.levels[i];
        UNROLL for (int i = 0; i < kChunk / Decoder::kGroup; ++i) {
            kept.scales[i] = chunk.scales[i];
            kept.offsets[i] = chunk.offsets[i];
        }
    });
}

// These are the functions that depend on a matrix's codec.
struct Kernels {
    void (*add_directly)(Floats*, const Matrix&, Turn, const ByteInputs*, Index);
    void (*fill)(Panel&, const Matrix&, Turn);
    void (*add_bytes)(Floats*, const Panel&, const ByteInputs*, Index);
    void (*add_floats)(Floats*, const Panel&, const FloatInputs*, Index);
    int group;
};

template <class Decoder>
constexpr Kernels kKernels = {
    add_directly<Decoder>,       fill<Decoder>,   add_bytes<Decoder::kGroup, Decoder::kMost>,
    add_floats<Decoder::kGroup>, Decoder::kGroup,
};

// It is null for a codec whose weights are floats.
inline const Kernels* kernels_of(Codec codec) {
    switch (codec) {
        case Codec::plain:
        case Codec::fp8:
        case Codec::mxfp8: return nullptr;
        case Codec::int4: return &kKernels<Int4>;
        case Codec::mxfp4: return &kKernels<Mxfp4>;
        case Codec::nvfp4: return &kKernels<Nvfp4>;
        case Codec::q4_0: return &kKernels<Q4_0>;
        case Codec::q4_1: return &kKernels<Q4_1>;
        case Codec::q5_0: return &kKernels<Q5_0>;
        case Codec::q5_1: return &kKernels<Q5_1>;
        case Codec::q8_0: return &kKernels<Q8_0>;
        case Codec::q2_k: return &kKernels<Q2_K>;
        case Codec::q3_k: return &kKernels<Q3_K>;
        case Codec::q4_k: return &kKernels<Q4_K>;
        case Codec::q5_k: return &kKernels<Q5_K>;
        case Codec::q6_k: return &kKernels<Q6_K>;
        case Codec::iq4_nl: return &kKernels<IQ4_NL>;
        case Codec::iq4_xs: return &kKernels<IQ4_XS>;
        case Codec::iq1_s: return &kKernels<IQ1_S>;
        case Codec::iq1_m: return &kKernels<IQ1_M>;
        case Codec::iq2_xxs: return &kKernels<IQ2_XXS>;
        case Codec::iq2_xs: return &kKernels<IQ2_XS>;
        case Codec::iq2_s: return &kKernels<IQ2_S>;
        case Codec::iq3_xxs: return &kKernels<IQ3_XXS>;
        case Codec::iq3_s: return &kKernels<IQ3_S>;
    }
    __builtin_trap();  // The compiler warns of a codec that is missing above.
}

// Calls `take(panel)` for each panel of a strip.
template <class Take>
void for_each_panel(const Matrix& matrix, Turn turn, const Kernels& kernels, const Take& take) {
    const Index chunks = ceil_div(matrix.columns, kChunk);
    Panel panel;
    for (panel.first = 0; panel.first < chunks; panel.first += Panel::kChunks) {
        panel.count = least(Panel::kChunks, chunks - panel.first);
        kernels.fill(panel, matrix, turn);
        take(panel);
    }
}

}  // namespace
}  // namespace snug
