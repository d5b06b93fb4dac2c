// This is the gated delta rule of recurrent/delta_rule.py, from its convolutions to its gated norm.
//
// Prompts take the recurrent form too. The chunked one has more arithmetic, which only matrix instructions repay.
// A state's columns do not meet, so a *strip* of them stays in the first-level cache for a *run* of tokens.
#pragma once

#include <algorithm>
#include <cmath>

#include "../pool.h"
#include "activation.h"
#include "elementwise.h"

namespace snug {
namespace {

constexpr Index kWidestState = 256, kMostTaps = 16;  // native.py has the same limits.

INLINE Floats silu(Floats x) { return x / (1 + exp(-x)); }

// log(1 + s) is 2 * atanh(s / (2 + s)). That series converges quickly, and does not round a small s away.
INLINE Floats softplus(Floats x) {
    const Floats small = exp(x > 0 ? -x : x), z = small / (2 + small);
    Floats series = {};
    for (int power = 15; power > 0; power -= 2) series = series * z * z + 1.0f / power;
    return (x > 0 ? x : Floats{}) + 2 * z * series;
}

// One thread takes a key head, and all its members, through a span.
class DeltaHead {
  public:
    DeltaHead(const DeltaRule& op, Index span, Index key_head)
        : op_(op), span_(span), key_head_(key_head), slot_(op.slots[span]), first_(op.query_starts[span]),
          position_(op.lengths[span] - (op.query_starts[span + 1] - first_)) {}

    void run() {
        const Index snapshot = op_.snapshot_rows[span_];
        if (snapshot >= 0 && op_.saved_states) {
            advance_to(op_.snapshot_lengths[span_]);
            save(snapshot);
        }
        advance_to(op_.accepted_lengths ? op_.accepted_lengths[span_] : op_.lengths[span_]);
    }

  private:
    static constexpr Index kRun = 16, kVectors = 4, kStrip = kVectors * kLanes;
    using Rows = float[kRun][kWidestState];  // by token
    using StripRow = Floats[kVectors];

    Index head(Index member) const { return key_head_ * op_.members + member; }

    // Returns where a member's state starts, in a slot or in a snapshot.
    Index state_start(Index row, Index member) const {
        return (row * op_.key_heads * op_.members + head(member)) * op_.key_width * op_.value_width;
    }

    void advance_to(Index length) {
        for (; position_ < length; first_ += tokens_, position_ += tokens_) {
            tokens_ = least(kRun, length - position_);
            prepare_queries_and_keys();
            for (Index member = 0; member < op_.members; ++member) {
                convolve(op_.values, member, op_.members, op_.value_width, values_);
                prepare_gates(member);
                for (Index first = 0; first < op_.value_width; first += kStrip) take_strip(member, first);
                if (!op_.accepted_lengths) norm_and_gate(member);
            }
        }
    }

    void save(Index snapshot) const {
        const Index size = op_.members * op_.key_width * op_.value_width;
        std::copy_n(&op_.states[state_start(slot_, 0)], size, &op_.saved_states[state_start(snapshot, 0)]);
        save_rings(op_.queries, op_.key_width, snapshot);
        save_rings(op_.keys, op_.key_width, snapshot);
        save_rings(op_.values, op_.members * op_.value_width, snapshot);
    }

    // A key head has `channels` of each entry.
    void save_rings(const Convolution& source, Index channels, Index snapshot) const {
        const Index ring_size = op_.taps * op_.key_heads * channels;
        for (Index entry = 0; entry < op_.taps; ++entry) {
            const Index start = (entry * op_.key_heads + key_head_) * channels;
            const Array saved = source.saved_rings + (snapshot * ring_size + start);
            std::memcpy(saved.data, (source.rings + (slot_ * ring_size + start)).data, bytes(saved.type, channels));
        }
    }

    // Convolves the run, and puts its last inputs in the ring. The results are padded with zeros to whole strips.
    void convolve(const Convolution& source, Index member, Index members, Index width, Rows& results) const {
        const Index taps = op_.taps, channels = op_.key_heads * members * width;
        const Index first_channel = (key_head_ * members + member) * width;
        const auto entry = [&](Index position) {
            return source.rings + ((slot_ * taps + position % taps) * channels + first_channel);
        };
        for (Index i = 0; i < round_up(width, kStrip); i += kLanes) {
            Floats weights[kMostTaps], history[kMostTaps + kRun];
            for (Index tap = 0; tap < taps; ++tap) {
                weights[tap] = load(Array::of(&source.taps[tap * channels + first_channel]), i, width);
            }
            Floats* inputs = history + taps - 1;
            for (Index back = 1; back < taps; ++back) {
                inputs[-back] = position_ >= back ? load(entry(position_ - back), i, width) : Floats{};
            }
            for (Index token = 0; token < tokens_; ++token) {
                inputs[token] = load(source.x.at(first_ + token, key_head_) + member * width, i, width);
                Floats total = {};
                for (Index tap = 0; tap < taps; ++tap) total += history[token + tap] * weights[tap];
                write(&results[token][i], silu(total));
                const bool is_kept = op_.keeps_states && token + taps >= tokens_ && i < width;
                if (is_kept) store(entry(position_ + token), i, width, inputs[token]);
            }
        }
    }

    float dot(const float* a, const float* b) const {
        Floats total = {};
        for (Index i = 0; i < op_.key_width; i += kLanes) total += read<Floats>(a + i) * read<Floats>(b + i);
        return sum(total);
    }

    void scale_to(float length, float* vector) const {
        const float factor = length / std::sqrt(dot(vector, vector) + 1e-6f);
        for (Index i = 0; i < op_.key_width; i += kLanes) write(vector + i, read<Floats>(vector + i) * factor);
    }

    void prepare_queries_and_keys() {
        convolve(op_.queries, 0, 1, op_.key_width, queries_);
        convolve(op_.keys, 0, 1, op_.key_width, keys_);
        for (Index token = 0; token < tokens_; ++token) {
            scale_to(1 / std::sqrt(float(op_.key_width)), queries_[token]);
            scale_to(1, keys_[token]);
            overlaps_[token] = dot(queries_[token], keys_[token]);
        }
    }

    void prepare_gates(Index member) {
        const Index width = op_.decay_width;
        const float rate = std::exp(op_.log_rates[head(member)]), bound = op_.least_log_decay;
        const Array bias = Array::of(&op_.decay_bias[head(member) * width]);
        for (Index token = 0; token < tokens_; ++token) {
            betas_[token] = 1 / (1 + exp(-load(op_.betas.at(first_ + token, key_head_) + member, 0, 1))[0]);
            const Array logits = op_.decays.at(first_ + token, key_head_) + member * width;
            float* decays = decays_[token];
            for (Index i = 0; i < width; i += kLanes) {
                const Floats x = load(logits, i, width) + load(bias, i, width);
                write(decays + i, exp(bound < 0 ? bound * sigmoid(rate * x) : -rate * softplus(x)));
            }
            if (width == 1) std::fill_n(decays, op_.key_width, decays[0]);
        }
    }

    // Takes the run through one strip of a member's state, and replaces those columns of the values by what is read.
    void take_strip(Index member, Index column) {
        const Index rows = op_.key_width, width = op_.value_width;
        float* state = &op_.states[state_start(slot_, member)];
        StripRow strip[kWidestState];
        for (Index row = 0; row < rows; ++row) {
            const Byte* source = Array::of(state + row * width).data;
            UNROLL for (Index v = 0; v < kVectors; ++v) {
                strip[row][v] = position_ ? load<Type::float32>(source, column + v * kLanes, width) : Floats{};
            }
        }
        // Meanwhile, memory delivers a strip's worth of the next head's state, in its own order.
        const Byte* ahead = Array::of(state + rows * (width + column)).data;
        for (Index token = 0; token < tokens_; ++token) step(strip, token, &values_[token][column], ahead);
        if (!op_.keeps_states) return;
        for (Index row = 0; row < rows; ++row) {
            UNROLL for (Index v = 0; v < kVectors; ++v) {
                const Index i = column + v * kLanes;
                if (i < width) store(Array::of(state + row * width), i, width, strip[row][v]);
            }
        }
    }

    // The query reads the state before the update, and then its overlap with the key accounts for that.
    INLINE void step(StripRow* __restrict strip, Index token, float* values, const Byte* ahead) const {
        const Index rows = op_.key_width;
        const float *query = queries_[token], *key = keys_[token], *decay = decays_[token];
        StripRow predicted = {}, recalled = {}, change;
        for (Index row = 0; row < rows; ++row) {
            for (Index line = 0; token == 0 && line < Index(sizeof(StripRow)); line += kCacheLine) {
                prefetch(ahead + row * sizeof(StripRow) + line);
            }
            const Floats decayed_key = splat(key[row]) * decay[row], decayed_query = splat(query[row]) * decay[row];
            UNROLL for (Index v = 0; v < kVectors; ++v) {
                predicted[v] += decayed_key * strip[row][v];
                recalled[v] += decayed_query * strip[row][v];
            }
        }
        UNROLL for (Index v = 0; v < kVectors; ++v) {
            change[v] = betas_[token] * (read<Floats>(values + v * kLanes) - predicted[v]);
            write(values + v * kLanes, recalled[v] + overlaps_[token] * change[v]);
        }
        for (Index row = 0; row < rows; ++row) {
            const Floats kept = splat(decay[row]), weight = splat(key[row]);
            UNROLL for (Index v = 0; v < kVectors; ++v) strip[row][v] = kept * strip[row][v] + weight * change[v];
        }
    }

    void norm_and_gate(Index member) {
        const Index width = op_.value_width, turn = key_head_ % op_.interleaved;
        const Index place = (key_head_ - turn) * op_.members + member * op_.interleaved + turn;  // in the result
        for (Index token = 0; token < tokens_; ++token) {
            const Array recalled = Array::of(values_[token]);
            const Array gates = op_.gates.at(first_ + token, key_head_) + member * width;
            const Array out = op_.out + ((first_ + token) * op_.key_heads * op_.members + place) * width;
            const float factor = inverse_rms(recalled, width, op_.eps);
            for (Index i = 0; i < width; i += kLanes) {
                const Floats normalised = load(recalled, i, width) * factor * load(op_.gain, i, width);
                const Floats gate = load(gates, i, width);
                store(out, i, width, normalised * (op_.sigmoid_gates ? sigmoid(gate) : silu(gate)));
            }
        }
    }

    const DeltaRule& op_;
    const Index span_, key_head_, slot_;
    Index first_, position_, tokens_ = 0;  // of the run
    alignas(kCacheLine) Rows queries_, keys_, values_, decays_;
    float betas_[kRun], overlaps_[kRun];  // An overlap is a token's query times its key.
};

inline void delta_rule(const DeltaRule& op) {
    const Index spans = op.prefill_spans[1];
    parallel(spans * op.key_heads, [&](Index task) { DeltaHead(op, task / op.key_heads, task % op.key_heads).run(); });
}

}  // namespace
}  // namespace snug
