// Attention by blocks of keys, with a running softmax.
#pragma once

#include "attention_plan.h"

namespace ragged {
namespace {

// For each row so far: the largest score, the sum of exp(score - peak) in each lane, and the sum of
// those weights times the values.
struct Running {
  float *weighted, *totals, *peaks;
  int64_t stride;

  static int64_t floats(int64_t rows, int64_t stride) { return rows * (stride + kLanes + 1); }
  static Running over(float* memory, int64_t rows, int64_t stride) {
    return {memory, memory + rows * stride, memory + rows * (stride + kLanes), stride};
  }
  Running from(int64_t row) const {
    return {weighted + row * stride, totals + row * kLanes, peaks + row, stride};
  }

  void clear(int64_t rows) const {
    std::fill_n(weighted, rows * stride, 0.f);
    std::fill_n(totals, rows * kLanes, 0.f);
    std::fill_n(peaks, rows, -kInfinity);
  }

  INLINE void raise_peak(int64_t row, float peak) const {
    if (!(peak > peaks[row])) return;
    if (peaks[row] > -kInfinity) {
      const Vec shrink = exp_below(Vec(peaks[row]), Vec(peak));
      vstore(totals + row * kLanes, vload(totals + row * kLanes) * shrink);
      float* sums = weighted + row * stride;
      for (int64_t j = 0; j < stride; j += kLanes) vstore(sums + j, vload(sums + j) * shrink);
    }
    peaks[row] = peak;
  }

  // What scores are measured from: -inf would turn scores of -inf into NaN.
  float origin(int64_t row) const { return peaks[row] > -kInfinity ? peaks[row] : 0.f; }

  void absorb(const Running& other, int64_t rows) const {
    for (int64_t row = 0; row < rows; ++row) {
      raise_peak(row, other.peaks[row]);
      const Vec shrink = exp_below(Vec(other.peaks[row]), Vec(origin(row)));
      const auto add = [&](float* to, const float* from, int64_t at) {
        vstore(to + at, fmadd(vload(from + at), shrink, vload(to + at)));
      };
      add(totals, other.totals, row * kLanes);
      for (int64_t j = 0; j < stride; j += kLanes) add(weighted, other.weighted, row * stride + j);
    }
  }
};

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
    keys_ = keys.reserve(call_.key.width * kBlockKeys);
    values_ = values.reserve(kBlockKeys * value_stride_);
    float* staged = queries.reserve(rows * key_stride_);
    const Running running =
        bundle.parts > 1
            ? part_of(bundle, task.part).from(count * task.head)
            : Running::over(state.reserve(Running::floats(rows, value_stride_)), rows, value_stride_);
    running.clear(rows);
    for (int64_t head = task.head; head < task.head_end; head += group_) {
      stage_queries(call_.query, call_.dtype, bundle.first, bundle.last, head, group_,
                    staged + (head - task.head) * count * key_stride_);
    }

    // A part takes every n-th block, which evens out causal masks and the beams' short tails.
    for (int64_t i = bundle.block + task.part; i < bundle.block_end; i += bundle.parts) {
      const Block& block = plan_.blocks[i];
      block_rows_.find(call_, block);
      for (int64_t head = task.head; head < task.head_end; head += group_) {
        if (head == task.head || cover_.per_head()) cover_.build(block, head);
        const int64_t row = (head - task.head) * count + (block.first - bundle.first) * group_;
        attend(block, head, staged + row * key_stride_, running.from(row));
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
  Running part_of(const Bundle& bundle, int64_t part) const {
    return partials_.from(bundle.partials + part * (bundle.last - bundle.first) * call_.query.heads);
  }

  void attend(const Block& block, int64_t head, const float* queries, const Running& running) {
    const int64_t rows = (block.last - block.first) * group_;
    const KeyRange needed = cover_.range(0, rows, running.peaks);
    if (needed.empty()) return;
    const int64_t from = needed.begin, count = min(needed.end, block.count) - from;
    copy_transposed(call_.dtype, block_rows_.key + from, count, head_offset(call_, call_.key, head),
                    call_.key.width, keys_ + from, kBlockKeys);
    copy_rows(call_.dtype, block_rows_.value + from, count, head_offset(call_, call_.value, head),
              call_.value.width, values_ + from * value_stride_, value_stride_);

    alignas(kCacheLine) float scores[kTileRows * kBlockKeys];
    for (int64_t first = 0; first < rows; first += kTileRows) {
      const int64_t height = min(kTileRows, rows - first);
      const KeyRange range = cover_.range(first, height, running.peaks);
      if (range.empty()) continue;
      multiply({queries + first * key_stride_, key_stride_, 1, keys_ + range.begin, kBlockKeys,
                call_.key.width, scores + range.begin, kBlockKeys},
               height, range.end - range.begin);
      weigh(scores, first, height, range, running);
      if (call_.dropout_p > 0) drop(scores, block, head, first, height, range);
      float* sums = running.weighted + first * value_stride_;
      multiply({scores + range.begin, kBlockKeys, 1, values_ + range.begin * value_stride_,
                value_stride_, min(range.end, block.count) - range.begin, sums, value_stride_, sums,
                value_stride_},
               height, value_stride_);
    }
  }

  // Turns the products q.k into weights exp(score - peak).
  void weigh(float* scores, int64_t first, int64_t height, KeyRange range, Running running) const {
    const Vec scale(call_.scale);
    for (int64_t i = 0; i < height; ++i) {
      const CoverRow& cover = cover_[first + i];
      float* row = scores + i * kBlockKeys;
      Vec peak(-kInfinity);
      for (int64_t j = range.begin; j < range.end; j += kLanes) {
        const Vec score = cover.score(vload(row + j), scale, j);
        vstore(row + j, score);
        peak = clamp_min(peak, score);
      }
      running.raise_peak(first + i, max_lanes(peak));
    }
    for (int64_t i = 0; i < height; ++i) {
      float *row = scores + i * kBlockKeys, *totals = running.totals + (first + i) * kLanes;
      const Vec origin(running.origin(first + i));
      Vec total = vload(totals);
      for (int64_t j = range.begin; j < range.end; j += kLanes) {
        const Vec weight = exp_below(vload(row + j), origin);
        vstore(row + j, weight);
        total = total + weight;
      }
      vstore(totals, total);
    }
  }

  void drop(float* weights, const Block& block, int64_t head, int64_t first, int64_t height,
            KeyRange range) const {
    float factors[kBlockKeys];
    for (int64_t row = first; row < first + height; ++row, weights += kBlockKeys) {
      dropout_factors(call_, block.first + row / group_, head + row % group_, block.key, range,
                      factors);
      for (int64_t j = range.begin; j < range.end; ++j) weights[j] *= factors[j];
    }
  }

  void write(const Bundle& bundle, int64_t head, int64_t head_end, const Running& running) const {
    const int64_t width = call_.value.width, bytes = width * size_of(call_.dtype);
    for (int64_t row = 0; head < head_end; head += group_) {
      for (int64_t query = bundle.first; query < bundle.last; ++query) {
        for (int64_t h = 0; h < group_; ++h, ++row) {
          const int64_t place = query * call_.query.heads + head + h;
          const float total = sum_lanes(vload(running.totals + row * kLanes));
          const float inverse = total == 0 ? 0.f : 1 / total;
          float* sums = running.weighted + row * value_stride_;
          if (total == 0) std::fill_n(sums, width, call_.nan_if_empty ? NAN : 0.f);
          store_row(call_.dtype, sums, width, inverse, call_.output + place * bytes);
          if (call_.stats) {
            call_.stats[2 * place] = running.origin(row);
            call_.stats[2 * place + 1] = inverse;
          }
        }
      }
    }
  }

  const AttentionCall& call_;
  const Plan& plan_;
  const Running partials_;
  const int64_t group_, key_stride_, value_stride_;
  Cover cover_;
  BlockRows block_rows_;
  float *keys_ = nullptr, *values_ = nullptr;  // [width][key] and [key][width]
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
  const Running partials = Running::over(
      memory.reserve(Running::floats(plan.partial_rows, stride)), plan.partial_rows, stride);
  share_tasks(plan.tasks.size(), plan.threads, [&] { return Forward(call, plan, partials); });
  for (const Bundle& bundle : plan.bundles) {
    if (bundle.parts > 1) Forward(call, plan, partials).merge_parts(bundle);
  }
}

}  // namespace ragged
