#include "worker.h"

#include "numa.h"
#include "paths.h"
#include "patience.h"

namespace snug {
namespace {

constexpr int kPosted = 0, kTokens = 1, kDone = 16;  // Each side writes to a cache line of its own.
constexpr std::chrono::microseconds kNap{50};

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
        if (path().fused_experts(job)) __atomic_store_n(signals_ + kDone, 1, __ATOMIC_RELEASE);
    }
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
