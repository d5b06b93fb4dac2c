// Waiting for something that is usually microseconds away.
#pragma once

#include <chrono>
#include <thread>

namespace snug {

class Patience {
  public:
    // Passes a moment. It is false once the wait has been so long that the thread should sleep instead.
    bool spin() {
        const auto waited = Clock::now() - start_;
        if (waited > kSelfish) {
            std::this_thread::yield();
        } else {
            for (int i = 0; i < 4; ++i) relax();
        }
        return waited < kAwake;
    }

  private:
    using Clock = std::chrono::steady_clock;
    static constexpr std::chrono::microseconds kSelfish{50};  // After this, any thread that wants the core gets it.
    static constexpr std::chrono::milliseconds kAwake{3};     // It outlasts the gaps between the layers of a step.

    static void relax() {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
    }

    Clock::time_point start_ = Clock::now();
};

}  // namespace snug
