// This is the matmul for weights that are small integers times scales. Vectors run across rows, and inputs are
// broadcast, so one layout serves any number of tokens, and no sum crosses lanes.
//
// A decoder is made for each span of a strip, and has these members:
//   kGroup                        is the number of columns that share a scale within a chunk: 16 or 32;
//   kMost                         is its highest level, or kWide;
//   kChunkBytes                   is the size of a chunk's values in one row;
//   decode(strip, index, chunk)   fills a `Chunk`.
#pragma once

#include "../block.h"
#include "engines.h"
#include "grids.h"
#include "planar.h"

#ifdef __AMX_INT8__
#include "amx.h"
#endif

namespace snug {
namespace {
namespace levels {

#ifndef TILE_TOKENS
#define TILE_TOKENS 10
#endif
constexpr Index kTileTokens = TILE_TOKENS;  // from which AMX is faster than VNNI

// Lays out `count` of a batch's `tokens`, from `first` on.
inline void lay_out(float* inputs, bool as_bytes, const Array* rows, Index first, Index count, Index tokens,
                    const Matrix& matrix) {
    for (Index chunk = 0; chunk < ceil_div(matrix.columns, kChunk); ++chunk) {
        for (Index i = 0; i < count; ++i) {
            const FloatInputs floats = read_inputs(rows[i], chunk, matrix);
            const Index place = chunk * tokens + first + i;
            if (as_bytes) {
                reinterpret_cast<ByteInputs*>(inputs)[place] = quantise(floats);
            } else {
                reinterpret_cast<FloatInputs*>(inputs)[place] = floats;
            }
        }
    }
#ifdef __AMX_INT8__
    if (as_bytes && tokens >= kTileTokens && first == 0) {  // The last tile reads on, and might meet slow subnormals.
        ByteInputs* end = reinterpret_cast<ByteInputs*>(inputs) + ceil_div(matrix.columns, kChunk) * tokens;
        std::fill_n(end, round_up(tokens, kLanes) - tokens, ByteInputs{});
    }
#endif
}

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
[[gnu::noinline]] void add_directly(Floats* totals, const Matrix& stored, Index first_row, const ByteInputs* inputs,
                                    Index tokens) {
    constexpr int kGroup = Decoder::kGroup, kMost = Decoder::kMost;
    const Matrix matrix = stored;  // The compiler can see that nothing writes to a copy.
    const Strip strip(matrix, first_row, false);
    const Index chunks = ceil_div(matrix.columns, kChunk);
    if (tokens == 1) {
        Floats total = {};
        for_each_chunk<Decoder>(strip, 0, chunks, [&](Index index, const Chunk& chunk) ALWAYS_INLINE {
            total = add_product<kGroup, kMost>(total, chunk, inputs[index]);
        });
        totals[0] = total;
        return;
    }
    for_each_chunk<Decoder>(strip, 0, chunks, [&](Index index, const Chunk& chunk) ALWAYS_INLINE {
        add_products<kGroup, kMost>(totals, chunk, inputs + index * tokens, tokens);
    });
}

template <class Decoder>
[[gnu::noinline]] void fill(Panel& panel, const Matrix& matrix, Index first_row) {
    const Strip strip(matrix, first_row, is_edge(matrix, first_row));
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
    void (*add_directly)(Floats*, const Matrix&, Index, const ByteInputs*, Index);
    void (*fill)(Panel&, const Matrix&, Index);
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

// Calls `add(totals, first_row)` for each strip, and keeps the totals.
template <class Add>
void for_each_strip(const Block& block, Results& results, const Add& add) {
    for (Index top = 0; top < block.rows; top += kLanes) {
        Floats totals[kBlockTokens];
        for (Index token = 0; token < round_up(block.tokens, kLanes); token += kLanes) {
            UNROLL for (int i = 0; i < kLanes; ++i) totals[token + i] = Floats{};
        }
        add(totals, block.first_row + top);
        for (Index token = 0; token < block.tokens; ++token) write(&results[token][top], totals[token]);
    }
}

template <class Inputs>
void add_by_panels(Floats* totals, const Block& block, Index first_row, const Kernels& kernels,
                   void (*add)(Floats*, const Panel&, const Inputs*, Index)) {
    const Index chunks = ceil_div(block.matrix.columns, kChunk);
    Panel panel;
    for (panel.first = 0; panel.first < chunks; panel.first += Panel::kChunks) {
        panel.count = least(Panel::kChunks, chunks - panel.first);
        kernels.fill(panel, block.matrix, first_row);
        add(totals, panel, reinterpret_cast<const Inputs*>(block.inputs), block.tokens);
    }
}

inline void multiply(const Block& block, const Kernels& kernels, bool as_bytes, Results& results) {
#ifdef __AMX_INT8__
    if (as_bytes && block.tokens >= kTileTokens) {
        const bool is_narrow = kernels.group == 16;
        const Tiles tiles(is_narrow ? kByteTiles<16> : kByteTiles<32>);
        return for_each_strip(block, results, [&](Floats* totals, Index first_row) {
            add_by_panels(totals, block, first_row, kernels, is_narrow ? add_tiles<16> : add_tiles<32>);
        });
    }
#endif
    for_each_strip(block, results, [&](Floats* totals, Index first_row) {
        if (!as_bytes) return add_by_panels(totals, block, first_row, kernels, kernels.add_floats);
        if (is_edge(block.matrix, first_row)) return add_by_panels(totals, block, first_row, kernels, kernels.add_bytes);
        const auto inputs = reinterpret_cast<const ByteInputs*>(block.inputs);
        kernels.add_directly(totals, block.matrix, first_row, inputs, block.tokens);
    });
}

}  // namespace levels
}  // namespace
}  // namespace snug
