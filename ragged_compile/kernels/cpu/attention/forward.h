// The forward pass: each task runs its rows over blocks of keys, in one of two inner loops.
#pragma once

#include "in_place.h"
#include "plan.h"
#include "running_softmax.h"

namespace ragged {
namespace {

class Forward {
 public:
  Forward(const AttentionCall& call, const Plan& plan, const Running& partials)
      : call_(call),
        plan_(plan),
        partials_(partials),
        group_(group_size(call)),
        key_stride_(round_up(call.key.width, kLanes)),
        value_stride_(partials.stride),
        cover_(call) {}

  void operator()(int64_t index) {
    static thread_local Buffer queries, state, keys, values;
    const Task& task = plan_.tasks[index];
    const Bundle& bundle = plan_.bundles[task.bundle];
    const int64_t count = bundle.last - bundle.first, rows = count * (task.head_end - task.head);
    keys_ = keys.reserve(key_stride_ * kBlockKeys);
    values_ = values.reserve(kBlockKeys * value_stride_);
    float* staged = queries.reserve(rows * key_stride_);
    const Running running = bundle.parts > 1
                                ? part_of(bundle, task.part).from(count * task.head)
                                : Running::over(state.reserve(Running::floats(rows, value_stride_)),
                                                rows, value_stride_);
    running.clear(rows);
    stage_queries(call_.query, call_.dtype, bundle.first, bundle.last, task.head, task.head_end,
                  group_, staged);

    // A part takes every n-th block, which evens out causal masks and the beams' short tails.
    BlockRows located[2][2];
    BlockRows *now = located[0], *next = located[1];
    const auto locate = [&](int64_t i) {
      const Block block = i < bundle.block_end ? plan_.blocks[i] : Block{};
      next[0].find(call_, block, call_.key, call_.key_rows);
      next[1].find(call_, block, call_.value, call_.value_rows);
    };
    locate(bundle.block + task.part);
    for (int64_t i = bundle.block + task.part; i < bundle.block_end; i += bundle.parts) {
      const Block& block = plan_.blocks[i];
      std::swap(now, next);
      locate(i + bundle.parts);
      for (int64_t head = task.head; head < task.head_end; head += group_) {
        if (head == task.head || cover_.per_head()) cover_.build(block, head);
        const int64_t row = (head - task.head) * count + (block.first - bundle.first) * group_;
        const bool last = head + group_ == task.head_end;
        const Step step{.block = block,
                        .head = head,
                        .rows = (block.last - block.first) * group_,
                        .queries = staged + row * key_stride_,
                        .running = running.from(row),
                        .now = head_of(now, head),
                        .next = last ? head_of(next, task.head) : head_of(now, head + group_)};
        const KeyRange range = cover_.range(0, step.rows, step.running.peaks);
        if (range.empty()) continue;
        const bool few = are_few(call_, step.rows) && key_stride_ == call_.key.width &&
                         value_stride_ == call_.value.width;
        few ? attend_few(step, range) : attend_many(step, range);
      }
    }
    if (bundle.parts == 1) write(bundle, task.head, task.head_end, running);
  }

  void merge_parts(const Bundle& bundle) const {
    const Running first = part_of(bundle, 0);
    for (int64_t part = 1; part < bundle.parts; ++part) {
      first.absorb(part_of(bundle, part), (bundle.last - bundle.first) * call_.query.heads);
    }
    write(bundle, 0, call_.query.heads, first);
  }

 private:
  // One block under one group of heads.
  struct Step {
    const Block& block;
    int64_t head, rows;
    const float* queries;
    Running running;
    Operands now, next;
  };

  Running part_of(const Bundle& bundle, int64_t part) const {
    return partials_.from(bundle.partials +
                          part * (bundle.last - bundle.first) * call_.query.heads);
  }

  Operands head_of(const BlockRows* rows, int64_t head) const {
    return {
        .key = {rows, head_offset(call_, call_.key, head), call_.key.width, call_.dtype},
        .value = {rows + 1, head_offset(call_, call_.value, head), call_.value.width, call_.dtype}};
  }

  // Bound by arithmetic: the keys are transposed once, and every tile of rows reads them from L1.
  void attend_many(const Step& step, KeyRange needed) {
    const auto& [key, value] = step.now;
    const int64_t from = needed.begin, count = min(needed.end, step.block.count) - from;
    copy_transposed(call_.dtype, key.rows->address + from, count, key.offset, key.width,
                    keys_ + from, kBlockKeys);
    copy_rows(call_.dtype, value.rows->address + from, count, value.offset, value.width,
              values_ + from * value_stride_, value_stride_);

    alignas(kCacheLine) float scores[kTileRows * kBlockKeys];
    Fetcher fetcher{.operands = step.next, .next = 0, .end = step.next.key.rows->count};
    fetcher.spread_over(2 * ceil_div(step.rows, kTileRows));
    for (int64_t first = 0; first < step.rows; first += kTileRows) {
      const int64_t height = min(kTileRows, step.rows - first);
      const KeyRange range = cover_.range(first, height, step.running.peaks);
      if (range.empty()) continue;
      fetcher.step();
      // S = Q K^T
      multiply({.a = step.queries + first * key_stride_,
                .a_row = key_stride_,
                .b = keys_ + range.begin,
                .b_stride = kBlockKeys,
                .depth = key.width,
                .c = scores + range.begin,
                .c_row = kBlockKeys},
               height, range.end - range.begin);
      weigh(step, scores, first, height, range);
      fetcher.step();
      float* sums = step.running.weighted + first * value_stride_;
      // O += P V
      multiply({.a = scores + range.begin,
                .a_row = kBlockKeys,
                .b = values_ + range.begin * value_stride_,
                .b_stride = value_stride_,
                .depth = min(range.end, step.block.count) - range.begin,
                .c = sums,
                .c_row = value_stride_,
                .start = sums,
                .start_row = value_stride_},
               height, value_stride_);
    }
  }

  // Bound by memory: rows are read where they are, while those of the next step arrive.
  void attend_few(const Step& step, KeyRange range) {
    const int64_t end = min(range.end, step.block.count);
    alignas(kCacheLine) float scores[kFewQueryRows * kBlockKeys];
    const auto& [key, value] = step.now;
    const int64_t next = step.next.key.rows->count, half = next / 2;
    // S = Q K^T, then O += P V
    score_in_place(step.queries, step.rows, key, range.begin, end, scores, {step.next, 0, half});
    weigh(step, scores, 0, step.rows, range);
    add_values_in_place(scores, step.rows, value, range.begin, end, step.running.weighted,
                        {step.next, half, next});
  }

  // P = exp(score - peak) * dropout
  void weigh(const Step& step, float* scores, int64_t first, int64_t count, KeyRange range) const {
    for (int64_t i = 0; i < count; ++i) apply_cap(call_.scoring, scores + i * kBlockKeys, range);
    step.running.weigh(scores, first, count, cover_, range, product_factor(call_.scoring));
    if (call_.scoring.dropout_p == 0) return;
    float factors[kBlockKeys];
    for (int64_t row = first; row < first + count; ++row, scores += kBlockKeys) {
      dropout_factors(call_, step.block, step.block.first + row / group_, step.head + row % group_,
                      range, factors);
      for (int64_t j = range.begin; j < range.end; ++j) scores[j] *= factors[j];
    }
  }

  // output = O / sum(P)
  void write(const Bundle& bundle, int64_t head, int64_t head_end, const Running& running) const {
    const int64_t width = call_.value.width, count = bundle.last - bundle.first;
    with_type(call_.dtype, [&]<typename T>(T) {
      for (int64_t query = 0; query < count; ++query) {
        int64_t place = (bundle.first + query) * call_.query.heads + head;
        T* output = reinterpret_cast<T*>(call_.output);
        prefetch(output + (place + kQueriesAhead * call_.query.heads) * width,
                 (head_end - head) * width * sizeof(T));
        for (int64_t h = 0; h < head_end - head; h += group_) {
          for (int64_t i = 0, row = h * count + query * group_; i < group_; ++i, ++row, ++place) {
            if (call_.scoring.sink) running.raise_peak(row, 0);
            float total = sum_lanes(vload(running.totals + row * kLanes));
            if (call_.scoring.sink) total += std::exp(-running.peaks[row]);
            const float inverse = total == 0 ? 0.f : 1 / total;
            float* sums = running.weighted + row * value_stride_;
            if (total == 0) std::fill_n(sums, width, call_.scoring.nan_if_empty ? NAN : 0.f);
            store_row(sums, width, inverse, output + place * width);
            if (call_.stats) {
              call_.stats[2 * place] = running.origin(row);
              call_.stats[2 * place + 1] = inverse;
            }
          }
        }
      }
    });
  }

  const AttentionCall& call_;
  const Plan& plan_;
  const Running partials_;
  const int64_t group_, key_stride_, value_stride_;
  Cover cover_;
  float *keys_ = nullptr, *values_ = nullptr;
};

void clear_rows(const AttentionCall& call, int64_t first, int64_t last) {
  const int64_t heads = call.query.heads, bytes = heads * call.value.width * size_of(call.dtype);
  std::memset(call.output + first * bytes, 0, (last - first) * bytes);
  if (call.stats) std::fill(call.stats + first * heads * 2, call.stats + last * heads * 2, 0.f);
}

}  // namespace

void attention(const AttentionCall& call) {
  clear_rows(call, 0, call.query_offsets[0]);
  clear_rows(call, call.query_offsets[call.sequences], call.query.rows);

  const Plan plan(call);
  const int64_t stride = round_up(call.value.width, kLanes);
  static thread_local Buffer memory;
  const Running partials = Running::over(memory.reserve(Running::floats(plan.partial_rows, stride)),
                                         plan.partial_rows, stride);
  share_tasks(plan.tasks.size(), plan.threads, [&] { return Forward(call, plan, partials); });
  for (const Bundle& bundle : plan.bundles) {
    if (bundle.parts > 1) Forward(call, plan, partials).merge_parts(bundle);
  }
}

}  // namespace ragged
