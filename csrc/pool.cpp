#include "pool.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "numa.h"
#include "patience.h"

namespace snug {
namespace {

// Runs `body` on `count` new threads, which are an OpenMP team if torch has loaded OpenMP. Then it counts them, sees
// that the cores are taken, and lets torch's own threads sleep between operations. Otherwise those would spin for
// milliseconds on the cores that the pool needs.
void start_threads(Index count, std::function<void()> body) {
    using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
    const auto team = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
    if (!team) {
        for (Index i = 0; i < count; ++i) std::thread(body).detach();
        return;
    }
    std::thread([=] {
        // OpenMP does not count a team's leader, so it only waits.
        auto member = [body, leader = std::this_thread::get_id()] {
            if (std::this_thread::get_id() != leader) body();
        };
        using Member = decltype(member);
        // Each runs a copy, since the thread sanitiser cannot see that the leader outlasts the team.
        team([](void* shared) { Member{*static_cast<Member*>(shared)}(); }, &member, count + 1, 0);
    }).detach();
}

// A job never waits for a helper to arrive, so one that is asleep, or has lost its core, delays nothing.
class Pool {
  public:
    // Its helpers start with the first job.
    explicit Pool(Index threads) : size_(threads) {}

    Index size() const { return size_.load(std::memory_order_relaxed); }

    void resize(Index threads) {
        const std::lock_guard turn(turn_);
        size_ = threads;
        staff();
    }

    void run(Index count, void (*task)(const void*, Index), const void* context) {
        const std::lock_guard turn(turn_);
        staff();
        const Index threads = size();
        task_ = task;
        context_ = context;
        for (Index i = 0; i < threads; ++i) {
            shares_[i].next.store(count * i / threads, std::memory_order_relaxed);
            shares_[i].end = count * (i + 1) / threads;
        }
        inside_.fetch_add(kOpen);
        announce();
        work(0);
        inside_.fetch_sub(kOpen);
        for (Patience patience; inside_.load() != 0;) patience.spin();
    }

  private:
    struct alignas(128) Share {  // Processors fetch cache lines in pairs.
        std::atomic<Index> next;
        Index end;
    };
    static constexpr uint32_t kOpen = 1u << 31;

    // Replaces the helpers, unless there are as many as there should be.
    void staff() {
        const Index threads = size();
        if (threads == std::ssize(shares_)) return;
        shares_ = std::vector<Share>(threads);
        const uint32_t generation = ++generation_;
        announce();  // The old helpers wake, and leave.
        const auto next = std::make_shared<std::atomic<Index>>(1);
        if (threads > 1) start_threads(threads - 1, [=, this] { help((*next)++, threads, generation); });
    }

    void announce() {
        ++epoch_;
        epoch_.notify_all();
    }

    void help(Index thread, Index threads, uint32_t generation) {
        move_to_node(thread * node_count() / threads);
        while (true) {
            const uint32_t seen = epoch_.load();
            const bool open = inside_.fetch_add(1) & kOpen, dismissed = generation_ != generation;
            if (open && !dismissed) work(thread);
            inside_.fetch_sub(1);
            if (dismissed) return;
            for (Patience patience; epoch_.load() == seen;) {
                if (!patience.spin()) epoch_.wait(seen);
            }
        }
    }

    void work(Index thread) {
        const Index threads = shares_.size();
        for (Index i = 0; i < threads; ++i) {
            Share& share = shares_[(thread + i) % threads];
            while (share.next.load(std::memory_order_relaxed) < share.end) {
                const Index task = share.next.fetch_add(1, std::memory_order_relaxed);
                if (task < share.end) task_(context_, task);
            }
        }
    }

    std::mutex turn_;
    alignas(128) std::atomic<Index> size_;
    std::atomic<uint32_t> generation_ = 0;  // of helpers
    std::vector<Share> shares_;
    void (*task_)(const void*, Index) = nullptr;
    const void* context_ = nullptr;
    alignas(128) std::atomic<uint32_t> epoch_ = 0;   // It changes when helpers should look for a job.
    alignas(128) std::atomic<uint32_t> inside_ = 0;  // helpers in the job, plus kOpen while it admits more
};

// It is never freed, since its helpers outlive `main`. A forked child has none of them, and may have been forked in
// the middle of a job, so it gets a new one.
Pool* pool = [] {
    pthread_atfork(nullptr, nullptr, [] { pool = new Pool(pool->size()); });
    return new Pool(0);
}();

}  // namespace

Index pool_size() { return pool->size(); }
void resize_pool(Index threads) { pool->resize(threads); }

void run_tasks(Index count, void (*run)(const void*, Index), const void* context) {
    if (count > 1 && pool_size() > 1) return pool->run(count, run, context);
    for (Index task = 0; task < count; ++task) run(context, task);
}

}  // namespace snug
