#include "worker.h"

#include "numa.h"
#include "paths.h"
#include "patience.h"
#include "pool.h"

namespace snug {
namespace {

constexpr int kPosted = 0, kTokens = 1, kDone = 16;  // Each side writes to a cache line of its own.
constexpr std::chrono::microseconds kNap{50};
constexpr Index kMostWarmed = 4;  // experts, which outlast a hand-off
constexpr Index kLineBytes = 64;

// Asks for some rows' values, and is false if it gave up because a job has been posted.
bool prefetch_rows(const Matrix& matrix, Index first, Index end, const int32_t* posted) {
    for (Index row = first; row < end; ++row) {
        if (__atomic_load_n(posted, __ATOMIC_RELAXED)) return false;
        for (const Byte* line = matrix.row(row); line < matrix.row(row + 1); line += kLineBytes) {
            __builtin_prefetch(line, 0, 2);
        }
    }
    return true;
}

}  // namespace

Worker::Worker(int32_t* signals, std::vector<FusedExperts> layers)
    : signals_(signals), layers_(std::move(layers)), thread_(&Worker::serve, this) {}

Worker::~Worker() {
    {
        const std::lock_guard lock(mutex_);
        closing_ = true;
    }
    changed_.notify_one();
    thread_.join();
}

void Worker::expect(Index jobs) {
    {
        const std::lock_guard lock(mutex_);
        outstanding_ += jobs;
    }
    changed_.notify_one();
}

void Worker::serve() {
    move_to_node(0);  // as the pool's first thread
    while (await_expected()) {
        const Index layer = await_request() - 1;
        // A job that makes no sense gets no answer, which the other side reports as a stall.
        if (layer < 0 || layer >= std::ssize(layers_)) continue;
        FusedExperts job = layers_[layer];
        const Index tokens = signals_[kTokens];
        if (tokens < 0 || tokens > job.tokens) continue;
        job.tokens = tokens;
        if (!path().fused_experts(job)) continue;
        __atomic_store_n(signals_ + kDone, 1, __ATOMIC_RELEASE);
        if (tokens <= kFewTokens && layer + 1 < std::ssize(layers_)) warm(layers_[layer + 1]);
    }
}

// Reads the guessed experts' first matrices until a job is posted. Each thread takes the rows that it will multiply.
void Worker::warm(const FusedExperts& layer) const {
    const Index width = layer.down.columns, slices = pool_size();
    parallel(slices, [&](Index slice) {
        const Index first = width * slice / slices, end = width * (slice + 1) / slices;
        for (Index rank = 0, warmed = 0; rank < kGuesses && warmed < kMostWarmed; ++rank) {
            const int32_t slot = __atomic_load_n(&layer.guesses[rank], __ATOMIC_RELAXED);
            if (slot < 0) continue;
            ++warmed;
            const Matrix matrix = layer.gate_up[slot];
            if (!prefetch_rows(matrix, first, end, signals_ + kPosted)) return;
            if (!prefetch_rows(matrix, width + first, width + end, signals_ + kPosted)) return;
        }
    });
}

// Takes one outstanding job, and sleeps while there is none. It is false on closing.
bool Worker::await_expected() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return outstanding_ > 0 || closing_; });
    --outstanding_;
    return !closing_;
}

// It is 0 on closing.
int32_t Worker::await_request() {
    for (Patience patience; !closing_;) {
        if (const int32_t request = __atomic_load_n(signals_ + kPosted, __ATOMIC_ACQUIRE)) {
            __atomic_store_n(signals_ + kPosted, 0, __ATOMIC_RELAXED);
            return request;
        }
        if (!patience.spin()) std::this_thread::sleep_for(kNap);
    }
    return 0;
}

}  // namespace snug
