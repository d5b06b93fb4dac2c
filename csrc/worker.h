// This is the CPU's half of hybrid decode: a thread that serves expert layers to a GPU through host memory.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "arguments.h"

namespace snug {

// The protocol is described in handoff.py.
class Worker {
  public:
    // Each layer's `tokens` is the most that a job may have.
    Worker(int32_t* signals, std::vector<FusedExperts> layers);
    ~Worker();

    void expect(Index jobs);

  private:
    void serve();
    void warm(const FusedExperts& layer) const;
    bool await_expected();
    int32_t await_request();

    int32_t* const signals_;
    const std::vector<FusedExperts> layers_;
    std::mutex mutex_;
    std::condition_variable changed_;
    Index outstanding_ = 0;
    std::atomic<bool> closing_ = false;
    std::thread thread_;
};

}  // namespace snug
