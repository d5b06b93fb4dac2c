// This is the matmul for weights that are *levels*, which are small integers, times scales. Vectors run across rows
// and inputs are broadcast, so one layout serves any number of tokens, and no sum crosses lanes.
#pragma once

#include "../block.h"
#include "kernels.h"

#ifdef __AMX_TILE__
#include "bfloat16_tiles.h"
#include "byte_tiles.h"
#endif

namespace snug {
namespace {
namespace levels {

enum class Form { floats, bytes, byte_tiles, bfloat16_tiles };

// `type` is the model's. AMX pads tokens to 16, and scaling its sums of bytes costs too much in groups of 16.
inline Form form_for(Type type, [[maybe_unused]] Index tokens, [[maybe_unused]] const Kernels& kernels) {
    if (type == Type::float32) return Form::floats;
#ifdef __AMX_TILE__
    if (type == Type::bfloat16 && tokens > (kernels.group == 16 ? 24 : 40)) return Form::bfloat16_tiles;
    if (kernels.group == 32 && tokens > 24) return Form::byte_tiles;
#endif
    return Form::bytes;
}

// Lays out `count` of a batch's `tokens`, from `first` on.
inline void lay_out(float* inputs, Form form, const Array* rows, Index first, Index count, Index tokens,
                    const Matrix& matrix) {
    const Index chunks = ceil_div(matrix.columns, kChunk);
    const auto lay_out_as = [&](const auto& convert) {
        auto* target = reinterpret_cast<decltype(convert(FloatInputs{}))*>(inputs);
        for (Index chunk = 0; chunk < chunks; ++chunk) {
            for (Index i = 0; i < count; ++i) {
                target[chunk * tokens + first + i] = convert(read_inputs(rows[i], chunk, matrix));
            }
        }
    };
    if (form == Form::floats) return lay_out_as([](const FloatInputs& floats) { return floats; });
#ifdef __AMX_TILE__
    if (form == Form::bfloat16_tiles) return lay_out_as([](const FloatInputs& floats) { return to_bfloat16(floats); });
    if (form == Form::byte_tiles && first == 0) {  // The last tile reads on, and must meet no slow subnormals.
        ByteInputs* end = reinterpret_cast<ByteInputs*>(inputs) + chunks * tokens;
        std::fill_n(end, round_up(tokens, kLanes) - tokens, ByteInputs{});
    }
#endif
    lay_out_as([](const FloatInputs& floats) { return quantise(floats); });
}

// Calls `add(totals, turn)` for each strip, and keeps the totals.
template <class Add>
void for_each_strip(const Block& block, Results& results, const Add& add) {
    constexpr Index kLeastAhead = 4096;  // bytes, which take longer to multiply than to fetch
    const Index ahead = kLanes * ceil_div(kLeastAhead, kLanes * std::max<Index>(1, block.matrix.pitch));
    for (Index top = 0; top < block.rows; top += kLanes) {
        Floats totals[kBlockTokens];
        for (Index token = 0; token < round_up(block.tokens, kLanes); token += kLanes) {
            UNROLL for (int i = 0; i < kLanes; ++i) totals[token + i] = Floats{};
        }
        add(totals, Turn{block.first_row + top, block.upcoming(top + ahead)});
        for (Index token = 0; token < block.tokens; ++token) write(&results[token][top], totals[token]);
    }
}

template <class Inputs>
void add_by_panels(Floats* totals, const Block& block, Turn turn, const Kernels& kernels,
                   void (*add)(Floats*, const Panel&, const Inputs*, Index)) {
    for_each_panel(block.matrix, turn, kernels, [&](const Panel& panel) {
        add(totals, panel, reinterpret_cast<const Inputs*>(block.inputs), block.tokens);
    });
}

inline void multiply(const Block& block, const Kernels& kernels, Form form, Results& results) {
#ifdef __AMX_TILE__
    if (form == Form::bfloat16_tiles) return Bfloat16Tiles(block, kernels).multiply(results);
    if (form == Form::byte_tiles) {
        const Tiles registers(kByteTiles);
        return for_each_strip(block, results, [&](Floats* totals, Turn turn) {
            add_by_panels(totals, block, turn, kernels, add_byte_tiles);
        });
    }
#endif
    for_each_strip(block, results, [&](Floats* totals, Turn turn) {
        if (form == Form::floats) {
            add_by_panels(totals, block, turn, kernels, kernels.add_floats);
        } else if (is_edge(block.matrix, turn.first_row)) {
            add_by_panels(totals, block, turn, kernels, kernels.add_bytes);
        } else {
            const auto inputs = reinterpret_cast<const ByteInputs*>(block.inputs);
            kernels.add_directly(totals, block.matrix, turn, inputs, block.tokens);
        }
    });
}

}  // namespace levels
}  // namespace
}  // namespace snug
