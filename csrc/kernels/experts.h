// This runs the routed experts of one layer. As in grouped.py, a *pair* is one token's use of one expert.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>

#include "activation.h"
#include "matmul.h"

namespace snug {
namespace {

class ExpertLayer {
  public:
    ExpertLayer(const FusedExperts& op, Carver& carver)
        : op_(op), hidden_(op.down.rows), width_(op.down.columns), wave_(op.x.type) {
        const Index rows = wave_rows(op.tokens * op.top_k);
        pairs_ = carver.take<Use>(op.tokens * op.top_k);
        totals_ = carver.take<float>(op.tokens * padded(hidden_));
        inputs_ = carver.take<float>(rows * padded(std::max(hidden_, width_)));
        activations_ = carver.take<float>(rows * padded(width_));
    }

    void run() {
        const Index count = sort_pairs();
        Index next = 0;
        do {  // Even with no pairs, one wave writes the output.
            const bool is_first = next == 0;
            next = fill_wave(next, count);
            wave_.lay_out(inputs_, op_.gate_up, std::bind_front(&ExpertLayer::input, this));
            gate_all();
            wave_.lay_out(inputs_, op_.down, std::bind_front(&ExpertLayer::activation, this));
            // One thread takes a block of the output through every expert, so sums need no lock and have one order.
            wave_.for_each_block(hidden_, [&](Index first, Index rows) {
                if (is_first) start_totals(first, rows);
                for (const Batch& batch : wave_) add_down(batch, first, rows);
                if (next == count) store_totals(first, rows);
            });
        } while (next < count);
    }

  private:
    struct Use {
        int32_t slot, token;
        float weight;

        bool operator<(const Use& other) const { return slot != other.slot ? slot < other.slot : token < other.token; }
    };

    Array input(const Batch& batch, Index i) const { return op_.x + pairs_[batch.first + i].token * hidden_; }
    Array activation(const Batch& batch, Index i) const {
        return Array::of(activations_ + (batch.row + i) * padded(width_));
    }
    Array total(Index token, Index first) const { return Array::of(totals_ + token * padded(hidden_) + first); }

    // Lists the pairs that have a slot, by slot, and counts them.
    Index sort_pairs() {
        Index count = 0;
        for (int32_t token = 0; token < op_.tokens; ++token) {
            for (Index pair = token * op_.top_k; pair < (token + 1) * op_.top_k; ++pair) {
                const int32_t expert = op_.experts[pair];  // It is -1 for padding.
                const int32_t slot = op_.slot_of && expert >= 0 ? op_.slot_of[expert] : expert;
                if (slot >= 0) pairs_[count++] = {slot, token, op_.weights[pair]};
            }
        }
        std::sort(pairs_, pairs_ + count);
        return count;
    }

    // Takes pairs from `next` on, and returns the first that did not fit.
    Index fill_wave(Index next, Index count) {
        wave_.clear();
        while (next < count) {
            const Index slot = pairs_[next].slot, limit = least(next + kBlockTokens, count);
            Index end = next + 1;
            while (end < limit && pairs_[end].slot == slot) ++end;
            if (!wave_.add(slot, next, end - next)) break;
            next = end;
        }
        return next;
    }

    // Guessed experts come first, before the others' weights push theirs out of the caches.
    void gate_all() const {
        if (!op_.guesses || op_.tokens > kFewTokens) {
            return wave_.for_each_batch_and_block(width_, [&](const Batch& batch, Index first, Index rows) {
                gate(batch, first, rows, batch, first + rows);
            });
        }
        int16_t order[kWaveRows];
        int16_t* const end = order + (wave_.end() - wave_.begin());
        std::iota(order, end, 0);
        int16_t* unguessed = order;
        for (Index rank = 0; rank < kGuesses; ++rank) {
            const int32_t slot = __atomic_load_n(&op_.guesses[rank], __ATOMIC_RELAXED);
            const auto is_guessed = [&](int16_t batch) { return wave_.begin()[batch].slot == slot; };
            unguessed = std::partition(unguessed, end, is_guessed);
        }
        wave_.for_each_slice(width_, order, std::bind_front(&ExpertLayer::gate, this));
    }

    void gate(const Batch& batch, Index first, Index rows, const Batch& next, Index next_first) const {
        const Matrix matrix = op_.gate_up[batch.slot];
        alignas(kCacheLine) Results gates, ups;
        wave_.multiply(batch, inputs_, matrix, first, rows, matrix.row(width_ + first), gates);
        wave_.multiply(batch, inputs_, matrix, width_ + first, rows, op_.gate_up[next.slot].row(next_first), ups);
        if (op_.gate_up_bias) {
            const Array biases = op_.gate_up_bias + (batch.slot * 2 * width_ + first);
            add_bias(batch, biases, rows, gates);
            add_bias(batch, biases + width_, rows, ups);
        }
        for (Index i = 0; i < batch.tokens; ++i) {
            for (Index row = 0; row < rows; row += kLanes) {
                const Floats gate = read<Floats>(&gates[i][row]);
                const Floats gated = activate(op_.activation, gate, read<Floats>(&ups[i][row]));
                store(activation(batch, i) + first, row, rows, gated);
            }
        }
    }

    void add_down(const Batch& batch, Index first, Index rows) const {
        alignas(kCacheLine) Results results;
        const bool is_last = &batch + 1 == wave_.end();
        const Batch& next = is_last ? *wave_.begin() : (&batch)[1];
        const Byte* following = op_.down[next.slot].row(is_last ? first + rows : first);
        wave_.multiply(batch, inputs_, op_.down[batch.slot], first, rows, following, results);
        if (op_.down_bias) add_bias(batch, op_.down_bias + (batch.slot * hidden_ + first), rows, results);
        for (Index i = 0; i < batch.tokens; ++i) {
            const Use pair = pairs_[batch.first + i];
            const Array sums = total(pair.token, first);
            for (Index row = 0; row < rows; row += kLanes) {
                store(sums, row, rows, load(sums, row, rows) + pair.weight * read<Floats>(&results[i][row]));
            }
        }
    }

    static void add_bias(const Batch& batch, Array biases, Index rows, Results& results) {
        for (Index row = 0; row < rows; row += kLanes) {
            const Floats bias = load(biases, row, rows);
            for (Index i = 0; i < batch.tokens; ++i) write(&results[i][row], read<Floats>(&results[i][row]) + bias);
        }
    }

    void start_totals(Index first, Index rows) const {
        for (Index token = 0; token < op_.tokens; ++token) {
            if (op_.shared) {
                copy(total(token, first), op_.shared + (token * hidden_ + first), rows);
            } else {
                std::memset(total(token, first).data, 0, rows * sizeof(float));
            }
        }
    }

    void store_totals(Index first, Index rows) const {
        for (Index token = 0; token < op_.tokens; ++token) {
            copy(op_.out + (token * hidden_ + first), total(token, first), rows);
        }
    }

    const FusedExperts& op_;
    const Index hidden_, width_;
    Wave wave_;
    Use* pairs_;
    float* totals_;       // [tokens, padded hidden]
    float* inputs_;       // the wave's, for one matmul and then for the other
    float* activations_;  // [the wave's rows, padded width]
};

inline bool fused_experts(const FusedExperts& op) {
    Carver carver(op.scratch);
    ExpertLayer layer(op, carver);
    if (carver.sufficed()) layer.run();
    return carver.sufficed();
}

}  // namespace
}  // namespace snug
