// Threads that stay at hand between the small ops of a program.
//
// Once two threads of a process have each used OpenMP, as a server's have, its workers go to sleep
// after every op, and waking them takes a quarter of a decode step. So the runner stays in one
// parallel region for a whole stretch of ops, and the kernels hand their shares to its threads.
#pragma once

#include <sched.h>

#include <atomic>
#include <cstdint>

namespace ragged {

using Share = void (*)(int64_t begin, int64_t end, void* context);

class Team {
 public:
  static inline thread_local Team* led = nullptr;  // by this thread, unless it is in a share

  // The leader takes the shares that no helper has begun, so it never waits for one to wake.
  void run(int64_t count, int64_t each, Share share, void* context) {
    count_ = count, each_ = each, share_ = share, context_ = context;
    unfinished_ = (count - 1) / each;
    unclaimed_ = (count - 1) / each;
    led = nullptr;
    share(0, each, context);
    work_until([&] { return unfinished_ == 0; });
    led = this;
  }

  void help() {
    work_until([&] { return is_dismissed_.load(); });
  }

  void dismiss() { is_dismissed_ = true; }

 private:
  static constexpr int64_t kSpins = 256;  // a few microseconds, before other threads get the core

  template <typename Done>
  void work_until(const Done& is_done) {
    for (int64_t spins = 0; !is_done();) {
      if (int64_t left = unclaimed_; left > 0 && unclaimed_.compare_exchange_weak(left, left - 1)) {
        share_(left * each_, count_ - left * each_ < each_ ? count_ : (left + 1) * each_, context_);
        --unfinished_;
        spins = 0;
      } else if (++spins > kSpins) {
        sched_yield();
      } else {
#if defined(__x86_64__)
        __builtin_ia32_pause();  // The leader may be on the same core.
#endif
      }
    }
  }

  int64_t count_ = 0, each_ = 0;
  Share share_ = nullptr;
  void* context_ = nullptr;
  std::atomic<int64_t> unclaimed_{0}, unfinished_{0};
  std::atomic<bool> is_dismissed_{false};
};

}  // namespace ragged
