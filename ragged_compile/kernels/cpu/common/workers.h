// Sharing work among torch's threads, and the scratch memory that they use.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <memory>
#include <new>
#include <vector>

#include "team.h"

#if defined(__SANITIZE_THREAD__)
#include <sanitizer/tsan_interface.h>
#endif

namespace ragged {

using std::max;
using std::min;

constexpr int64_t kCacheLine = 64;
constexpr int64_t kSerialWork = 1 << 18;  // multiply-adds that take as long as waking threads

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// OpenMP's threads do not survive a fork, and a child that waited for them would hang.
inline bool lost_threads = false;
inline const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { lost_threads = true; });

// Two functions of torch's stable C API, set when the core is loaded. Both return an error code.
inline int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Share, void* context);
inline int32_t (*get_num_threads)(uint32_t* count);

inline int64_t usable_threads() {
  uint32_t count = 1;
  if (!lost_threads) get_num_threads(&count);
  return count;
}

// ThreadSanitizer cannot see that OpenMP orders its threads at a region's start and at its end.
struct Ordering {
#if defined(__SANITIZE_THREAD__)
  void release() { __tsan_release(this); }
  void acquire() { __tsan_acquire(this); }
#else
  void release() {}
  void acquire() {}
#endif
};

// Calls body(begin, end) on equal shares of [0, count).
template <typename Body>
void in_parallel(int64_t count, int64_t threads, const Body& body) {
  if (count <= 0) return;
  // Torch would turn an exception into an error code.
  struct Work {
    const Body& body;
    std::atomic<bool> failed;
    std::exception_ptr error;
    Ordering start, end;
  } work{body};
  const Share share = [](int64_t begin, int64_t end, void* context) __attribute__((noinline)) {
    Work& work = *static_cast<Work*>(context);
    work.start.acquire();
    try {
      work.body(begin, end);
    } catch (...) {
      if (!work.failed.exchange(true)) work.error = std::current_exception();
    }
    work.end.release();
  };
  work.start.release();
  if (min(count, threads) == 1) {
    share(0, count, &work);
  } else if (Team::led) {
    Team::led->run(count, ceil_div(count, threads), share, &work);
  } else if (parallel_for(0, count, ceil_div(count, threads), share, &work)) {
    throw std::bad_alloc();  // nothing else can fail there
  }
  work.end.acquire();
  if (work.error) std::rethrow_exception(work.error);
}

// Calls `body`, which must not throw. Torch's own ops have one thread meanwhile.
inline void with_team(void (*body)(void*), void* context) {
  Team team;
  const int64_t threads = Team::led ? 1 : usable_threads();
  if (threads == 1) return body(context);
  in_parallel(threads, threads, [&](int64_t begin, int64_t) {
    if (begin) return team.help();
    Team::led = &team;
    body(context);
    Team::led = nullptr;
    team.dismiss();
  });
}

// Each thread makes a body, then calls it on the next free task, since tasks differ in length.
template <typename MakeBody>
void share_tasks(int64_t tasks, int64_t threads, const MakeBody& make_body) {
  std::atomic<int64_t> next{0};
  in_parallel(min(threads, tasks), threads, [&](int64_t, int64_t) {
    auto body = make_body();
    for (int64_t task = next++; task < tasks; task = next++) body(task);
  });
}

// For tasks of one size. A thread runs its share in order, so that it can fetch ahead, calling
// body(task, whether task + 1 follows). It then helps its neighbour, whose core may be busy with
// other work, from the far end of that share.
template <typename Body>
void run_in_order(int64_t tasks, int64_t threads, const Body& body) {
  struct alignas(kCacheLine) Claims {
    std::atomic<int64_t> count{0};
  };
  const int64_t shares = min(tasks, threads);
  std::vector<Claims> claims(shares);
  const auto start = [&](int64_t share) { return tasks * share / shares; };
  const auto claim = [&](int64_t share) {
    return claims[share].count++ < start(share + 1) - start(share);
  };
  in_parallel(shares, threads, [&](int64_t first, int64_t last) {
    for (int64_t own = first; own < last; ++own) {
      for (int64_t task = start(own); claim(own); ++task) body(task, task + 1 < start(own + 1));
      const int64_t other = (own + 1) % shares;
      for (int64_t task = start(other + 1) - 1; claim(other); --task) body(task, false);
    }
  });
}

inline float* allocate(int64_t floats) {
  void* memory =
      std::aligned_alloc(kCacheLine, round_up(max<int64_t>(floats, 1) * sizeof(float), kCacheLine));
  if (!memory) throw std::bad_alloc();
  return static_cast<float*>(memory);
}

// Aligned scratch that only grows. Growing loses the contents.
class Buffer {
 public:
  float* reserve(int64_t floats) {
    if (floats > capacity_) {
      data_.reset(allocate(floats));
      capacity_ = floats;
    }
    return data_.get();
  }

 private:
  std::unique_ptr<float, void (*)(void*)> data_{nullptr, std::free};
  int64_t capacity_ = -1;
};

}  // namespace ragged
