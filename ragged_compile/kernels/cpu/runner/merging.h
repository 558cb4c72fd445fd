// Runs that arrive from several threads go through their linear layers together.
//
// Only that op is shared, and it gives each row the bits that it would have alone. All else runs
// for each caller by itself, on its own tensors, so no result can depend on the calls beside it.
//
// There is no thread of our own, and no timer. A caller that finds the cores free leads: it steps
// the groups, one linear layer at a time, until its own run is through. The others sleep meanwhile.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <list>
#include <map>

#include "../interface.h"
#include "program.h"

namespace ragged {
namespace {

// A group takes runs up to this many rows. A run with half of them has nothing left to gain.
constexpr int64_t kGroupRows = 512;

std::atomic<int64_t> merged_calls{0};

bool is_same(const IValue& one, const IValue& other) {
  if (one.isList()) return std::ranges::equal(one.toListRef(), other.toListRef(), is_same);
  if (!one.isTensor() || !other.isTensor())
    return one.isTensor() == other.isTensor() && one == other;
  const at::Tensor &a = one.toTensor(), &b = other.toTensor();
  return a.is_same(b) || (a.defined() && b.defined() && a.dtype() == b.dtype() &&
                          a.const_data_ptr() == b.const_data_ptr() && a.sizes() == b.sizes() &&
                          a.strides() == b.strides());
}

interface::WithTeam core_with_team = nullptr;

// It follows from a run's own inputs, since torch's ops may round differently on one thread.
enum class Threads { Torch, Team, TeamForBf16 };

template <typename Body>
void with(Threads threads, Body body) {
  if (threads == Threads::Torch) return body();
  std::exception_ptr error;
  auto guarded = [&] {
    try {
      body();
    } catch (...) {
      error = std::current_exception();
    }
  };
  const auto call = [](void* given) { (*static_cast<decltype(guarded)*>(given))(); };
  core_with_team(call, &guarded, threads == Threads::TeamForBf16);
  if (error) std::rethrow_exception(error);
}

struct Caller {
  Run& run;
  const bool is_main;
  const Threads threads;
  bool is_waiting = false, is_through = false;
  std::exception_ptr error;
  std::condition_variable woken;
};

// Runs that are likely to meet the same weights: the first of those, and the number of layers.
// All large runs have the same route, so that they take turns and do not hold memory at once.
using Route = std::pair<const void*, size_t>;

struct Group {
  Route route;
  Threads threads;
  int64_t rows = 0;
  std::vector<Caller*> callers;
  size_t linear = 0;  // which of its programs' linear layers comes next
  bool is_started = false, is_running = false;
  std::chrono::nanoseconds served{};

  // One linear layer, and what follows it up to the next. An error stays with its own caller.
  void step() {
    share_linear();
    ++linear;
    for (Caller* caller : callers) {
      const std::vector<size_t>& linears = caller->run.program.linears;
      try {
        caller->run.advance_to(linear < linears.size() ? linears[linear] : linears.back() + 1);
      } catch (...) {
        caller->error = std::current_exception();
      }
    }
  }

 private:
  // A run that is not served here executes the instruction by itself.
  void share_linear() const {
    if (callers.size() < 2) return;
    static const c10::OperatorHandle op = find_overload("ragged::_linear_of_each");
    try {
      Values stack{IValue()};
      for (size_t i = 1; i < op.schema().arguments().size(); ++i) {
        stack.push_back(callers[0]->run.argument(i));
      }
      std::vector<Run*> runs;
      c10::List<at::Tensor> inputs;
      for (Caller* caller : callers) {
        size_t i = 1;
        while (i < stack.size() && is_same(stack[i], caller->run.argument(i))) ++i;
        if (i < stack.size()) continue;
        runs.push_back(&caller->run);
        inputs.push_back(caller->run.argument(0).toTensor());
      }
      if (runs.size() < 2) return;
      stack[0] = std::move(inputs);
      at::AutoDispatchBelowADInplaceOrView untracked;
      op.callBoxed(stack);
      for (size_t i = 0; i < runs.size(); ++i) runs[i]->accept(stack[0].toListRef()[i]);
      merged_calls += runs.size();
    } catch (const std::exception&) {
      // Each run tries again alone, and so gets its own error or none.
    }
  }
};

class Queue {
 public:
  // `lanes` is how many groups the cores can step at once.
  void pass_through(Caller& own, Route route, int64_t rows, size_t lanes) {
    std::unique_lock lock(mutex_);
    lanes_ = lanes;
    join(own, route, rows);
    while (!own.is_through) {
      Group* group = next_for(own);
      if (group) start_step(*group);
      wake_a_leader();
      if (group) {
        lock.unlock();
        with(group->threads, [&] { lead(own, group); });
        lock.lock();
      } else {
        own.is_waiting = true;
        own.woken.wait(lock);
        own.is_waiting = false;
      }
    }
    wake_a_leader();
  }

 private:
  // Steps this group, and any next one that takes the same threads.
  void lead(Caller& own, Group* group) {
    const Threads threads = group->threads;
    while (true) {
      const auto start = std::chrono::steady_clock::now();
      group->step();
      const auto taken = std::chrono::steady_clock::now() - start;
      std::lock_guard lock(mutex_);
      end_step(*group, taken);
      group = own.is_through ? nullptr : next_for(own);
      if (!group || group->threads != threads) return;
      start_step(*group);
      wake_a_leader();
    }
  }

  void join(Caller& caller, Route route, int64_t rows) {
    const bool is_large = rows > kGroupRows / 2;
    auto group = std::ranges::find_if(groups_, [&](const Group& other) {
      return !is_large && !other.is_started && other.route == route &&
             other.threads == caller.threads && other.rows + rows <= kGroupRows;
    });
    if (group == groups_.end()) {
      group = groups_.insert(group, {is_large ? Route{} : route, caller.threads});
    }
    group->callers.push_back(&caller);
    group->rows += rows;
  }

  // The group that has had least of the cores, so that a long prompt stalls nobody. A new group
  // gathers callers for as long as one ahead of it on its route could use the lane.
  Group* next_for(const Caller& leader) {
    if (leaders_ >= lanes_) return nullptr;
    Group* next = nullptr;
    for (Group& group : groups_) {
      const auto is_ahead = [&](const Group& other) {
        return other.is_started && !other.is_running && other.route == group.route;
      };
      // An op in Python could raise the main thread's KeyboardInterrupt in another caller's run.
      const bool is_own = group.callers.size() == 1 && group.callers[0] == &leader;
      if (group.is_running || (leader.is_main && !(is_own && groups_.size() <= lanes_))) continue;
      if (!group.is_started) {
        if (std::ranges::any_of(groups_, is_ahead)) continue;
        group.served = clock_;
      }
      if (!next || group.served < next->served) next = &group;
    }
    return next;
  }

  void start_step(Group& group) {
    group.is_started = group.is_running = true;
    ++leaders_;
  }

  void end_step(Group& group, std::chrono::nanoseconds taken) {
    group.is_running = false;
    --leaders_;
    clock_ = group.served += taken;
    for (const Group& other : groups_) {
      if (other.is_started) clock_ = std::min(clock_, other.served);
    }
    std::erase_if(group.callers, [&](Caller* caller) {
      caller->is_through = caller->error || group.linear == caller->run.program.linears.size();
      if (caller->is_through) caller->woken.notify_one();
      return caller->is_through;
    });
    groups_.remove_if([](const Group& other) { return other.callers.empty(); });
  }

  void wake_a_leader() {
    for (const Group& group : groups_) {
      for (Caller* caller : group.callers) {
        if (caller->is_waiting && next_for(*caller)) return caller->woken.notify_one();
      }
    }
  }

  std::mutex mutex_;
  std::list<Group> groups_;  // in order of arrival
  size_t lanes_ = 1, leaders_ = 0;
  std::chrono::nanoseconds clock_{};  // what a group that starts now counts as served
};

// All that a thread has of its own and that an op can see. Only threads that agree share a queue.
auto modes_of_this_thread() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  volatile float denormal = 1e-40f;
  return std::tuple(keys.included_.raw_repr(), keys.excluded_.raw_repr(),
                    c10::GradMode::is_enabled(), c10::InferenceMode::is_enabled(),
                    at::autocast::get_autocast_dtype(at::kCPU), at::get_num_threads(),
                    denormal == 0);
}

Queue& queue_of_this_thread() {
  struct Queues {
    std::mutex mutex;
    std::map<decltype(modes_of_this_thread()), Queue> by_modes;
  };
  // Never destroyed, since a thread may wait while the process exits. A child has no such threads.
  static Queues* queues = new Queues;
  static const int handler = pthread_atfork(nullptr, nullptr, [] { queues = new Queues; });
  std::lock_guard lock(queues->mutex);
  return queues->by_modes[modes_of_this_thread()];
}

// Takes a run past its last linear layer, or does nothing. With no `cores`, merging is off.
void run_linears_with_others(Run& run, int64_t cores, bool is_main) {
  // An op in Python may call a model again, as a finalizer or a signal handler can.
  static thread_local bool is_inside = false;
  const std::vector<size_t>& linears = run.program.linears;
  const c10::DispatchKeySet own_handlers(
      {c10::DispatchKey::Python, c10::DispatchKey::FuncTorchDynamicLayerFrontMode});
  const bool has_handler = c10::impl::tls_local_dispatch_key_set().included_.has_any(own_handlers);
  if (linears.empty() || is_inside || has_handler) return;
  run.advance_to(linears[0]);
  const IValue x = run.argument(0), weights = run.argument(1);
  if (!x.toTensor().dim() || weights.toListRef().empty()) return;
  const int64_t rows = x.toTensor().numel() / std::max<int64_t>(x.toTensor().size(-1), 1);
  const Route route(weights.toListRef()[0].toTensor().const_data_ptr(), linears.size());

  const at::ScalarType type = x.toTensor().scalar_type();
  const bool has_bf16 = type == at::kBFloat16 || run.argument(6).toStringRef() == "bfloat16";
  const bool is_brief = run.program.is_light && rows <= kGroupRows && type != at::kDouble;
  const Threads threads = !is_brief  ? Threads::Torch
                          : has_bf16 ? Threads::TeamForBf16
                                     : Threads::Team;
  if (!cores) return with(threads, [&] { run.advance_to(linears.back() + 1); });

  Caller caller{run, is_main, threads};
  {
    is_inside = true;
    const auto leave = c10::make_scope_exit([] { is_inside = false; });
    const size_t lanes = std::max<int64_t>(cores / at::get_num_threads(), 1);
    queue_of_this_thread().pass_through(caller, route, rows, lanes);
  }
  if (caller.error) std::rethrow_exception(caller.error);
}

}  // namespace
}  // namespace ragged
