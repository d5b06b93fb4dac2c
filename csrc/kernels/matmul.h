// Dense layers and experts share this matmul, which divides the work. Weights that are floats go to the GEMV or the
// GEMM, and the others to levels/.
//
// A *batch* is up to kBlockTokens tokens that meet the same matrix. A *wave* is as many batches as the scratch holds
// the inputs of. That bounds the scratch whatever the step's size, and keeps it in cache.
#pragma once

#include "../numa.h"
#include "../pool.h"
#include "gemm.h"
#include "gemv.h"
#include "levels/multiply.h"

#ifdef __AMX_BF16__
#include "amx.h"
#endif

namespace snug {
namespace {

constexpr Index kWaveRows = 576;

// Returns the rows of input that a wave may need for this many uses of a token. native.py has the same function.
constexpr Index wave_rows(Index uses) { return least(kWaveRows, 4 * uses); }

struct Batch {
    Index slot;
    Index first, tokens;  // among the operation's uses of tokens
    Index row;            // where its inputs start in the wave's
    bool is_gemm;
};

class Wave {
  public:
    // `type` is the model's. Only a bfloat16 model's inputs may be rounded to bfloat16, and a float32 model's are
    // never rounded to bytes.
    explicit Wave(Type type) : type_(type) {
#ifdef __AMX_BF16__
        uses_amx_ = type == Type::bfloat16;
#endif
    }

    const Batch* begin() const { return batches_; }
    const Batch* end() const { return batches_ + count_; }
    void clear() { count_ = rows_ = most_tokens_ = 0; }

    // It is false if there is no room. Padding to whole tiles at most quadruples a batch.
    bool add(Index slot, Index first, Index tokens) {
        const bool is_gemm = tokens > most_for_gemv();
        const Index rows = is_gemm ? round_up(tokens, kLanes) : tokens;
        if (rows_ + rows > kWaveRows) return false;
        batches_[count_++] = {slot, first, tokens, rows_, is_gemm};
        rows_ += rows;
        if (tokens > most_tokens_) most_tokens_ = tokens;
        return true;
    }

    // Fills `inputs` from `source(batch, token)`, which gives a row with the matrix's columns.
    template <class Source>
    void lay_out(float* inputs, const Matrix& matrix, const Source& source) const {
        const Index tiles = ceil_div(most_tokens_, kLanes);
        parallel(count_ * tiles, [&](Index task) {
            const Batch& batch = batches_[task / tiles];
            const Index first = task % tiles * kLanes, count = least(kLanes, batch.tokens - first);
            if (count <= 0) return;
            Array tokens[kLanes];
            for (Index i = 0; i < count; ++i) tokens[i] = source(batch, first + i);
            float* start = inputs + batch.row * padded(matrix.columns);
            if (const Kernels* kernels = kernels_of(matrix.codec)) {
                const levels::Form form = levels::form_for(type_, batch.tokens, *kernels);
                return levels::lay_out(start, form, tokens, first, count, batch.tokens, matrix);
            }
            float* target = start + first * padded(matrix.columns);
            if (!batch.is_gemm) return gemv::lay_out(target, tokens, count, matrix);
            with_engine([&]<class Engine> { gemm::lay_out<Engine>(target, tokens, count, matrix); });
        });
    }

    void multiply(const Batch& batch, const float* inputs, const Matrix& matrix, Index first_row, Index rows,
                  const Byte* following, Results& results) const {
        const float* own = inputs + batch.row * padded(matrix.columns);
        const Block block = {matrix, first_row, rows, own, batch.tokens, following};
        if (const Kernels* kernels = kernels_of(matrix.codec)) {
            return levels::multiply(block, *kernels, levels::form_for(type_, batch.tokens, *kernels), results);
        }
        with_decoder(matrix, [&]<class Decoder> {
            if (!batch.is_gemm) return gemv::multiply<Decoder>(block, results);
            with_engine([&]<class Engine> { gemm::multiply<Engine, Decoder>(block, results); });
        });
    }

    // Calls `body(batch, first_row, rows)` for each batch and each block of `rows`.
    template <class Body>
    void for_each_batch_and_block(Index rows, const Body& body) const {
        divide(rows, count_, [&](Index batch, Index first, Index height) { body(batches_[batch], first, height); });
    }

    // Does the same, but gives each thread one slice of the rows, which it takes through the batches in this `order`.
    // `body` also gets the batch and the first row that its thread will probably take next.
    template <class Body>
    void for_each_slice(Index rows, const int16_t* order, const Body& body) const {
        const Index height = block_height(rows, count_), blocks = ceil_div(rows, height);
        const Index slices = std::clamp<Index>(pool_size(), 1, blocks), most = ceil_div(blocks, slices);
        parallel(slices * count_ * most, [&](Index task) {
            const Index slice = task / (count_ * most), place = task / most % count_;
            const Index begin = blocks * slice / slices * height, end = blocks * (slice + 1) / slices * height;
            const Index first = begin + task % most * height;
            if (first >= end) return;
            const bool goes_on = first + height < end;
            const Batch& next = batches_[order[goes_on ? place : least(place + 1, count_ - 1)]];
            body(batches_[order[place]], first, least(height, rows - first), next, goes_on ? first + height : begin);
        });
    }

    // Calls `body(first_row, rows)` for each block of `rows`.
    template <class Body>
    void for_each_block(Index rows, const Body& body) const {
        divide(rows, 1, [&](Index, Index first, Index height) { body(first, height); });
    }

  private:
    Index most_for_gemv() const { return uses_amx_ || kLanes < 16 ? 4 : 8; }

    template <class Body>
    void with_engine(const Body& body) const {
#ifdef __AMX_BF16__
        if (uses_amx_) return body.template operator()<gemm::AmxEngine>();
#endif
        body.template operator()<gemm::VectorEngine>();
    }

    // Threads finish together if each has many blocks, but low blocks make short runs in the GEMV, and the
    // GEMM reads its inputs again for every block.
    Index block_height(Index rows, Index matrices) const {
        const bool is_gemm = most_tokens_ > most_for_gemv();
        const Index lowest = is_gemm ? 32 : std::max(8, kLanes);  // Blocks are whole strips.
        const Index wanted = pool_size() * (is_gemm ? 4 : matrices > 1 ? 16 : 8);
        Index height = kBlockRows;
        while (height > lowest && rows * matrices < wanted * height) height /= 2;
        return height;
    }

    // Tasks go by node, then by matrix, then down its rows. So a thread's own share is in its node's memory, and is
    // mostly one run of bytes.
    template <class Body>
    void divide(Index rows, Index matrices, const Body& body) const {
        const Index height = block_height(rows, matrices), nodes = node_count();
        const Index blocks = ceil_div(rows, height * nodes);  // of one matrix on one node
        parallel(nodes * matrices * blocks, [&](Index task) {
            const Index first = (task / (matrices * blocks) * blocks + task % blocks) * height;
            if (first < rows) body(task / blocks % matrices, first, least(height, rows - first));
        });
    }

    Batch batches_[kWaveRows];
    Index count_ = 0, rows_ = 0, most_tokens_ = 0;
    const Type type_;
    bool uses_amx_ = false;
};

// Hands out parts of the scratch, each on cache lines of its own.
class Carver {
  public:
    explicit Carver(const Scratch& scratch)
        : next_(reinterpret_cast<Index>(scratch.data)), end_(next_ + scratch.size) {}

    template <class Element>
    Element* take(Index count) {
        const Index start = round_up(next_, kCacheLine);
        next_ = start + count * sizeof(Element);
        return reinterpret_cast<Element*>(start);
    }

    bool sufficed() const { return next_ <= end_; }

  private:
    Index next_, end_;
};

}  // namespace
}  // namespace snug
