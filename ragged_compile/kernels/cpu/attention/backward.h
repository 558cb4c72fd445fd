// The gradients of attention. The weights P are computed again, block by block:
//   dV = P^T dO      dS = P * (dO V^T - rowsum(dO * O))      dQ = dS K      dK = dS^T Q
// dS is the bias's gradient. The scale, and the slope of a cap, apply on the way to dQ and dK.
#pragma once

#include "block.h"

namespace ragged {
namespace {

class Backward {
 public:
  Backward(const AttentionCall& call, const AttentionGradients& gradients)
      : call_(call),
        gradients_(gradients),
        group_(group_size(call)),
        queries_per_block_(max<int64_t>(kQueryRows / group_, 1)),
        key_stride_(round_up(call.key.width, kLanes)),
        value_stride_(round_up(call.value.width, kLanes)),
        cover_(call) {
    static thread_local Buffer buffers[13];
    Buffer* next = buffers;
    const int64_t rows = queries_per_block_ * group_, widest = max(key_stride_, value_stride_);
    queries_ = next++->reserve(rows * key_stride_);
    query_sums_ = next++->reserve(rows * key_stride_);
    upstream_ = next++->reserve(rows * value_stride_);
    peaks_ = next++->reserve(rows);
    inverses_ = next++->reserve(rows);
    along_ = next++->reserve(rows);
    weights_ = next++->reserve(rows * kBlockKeys);
    slopes_ = next++->reserve(rows * kBlockKeys);
    cap_slopes_ = next++->reserve(call.scoring.softcap ? rows * kBlockKeys : 0);
    keys_ = next++->reserve(kBlockKeys * key_stride_);
    transposed_ = next++->reserve(widest * kBlockKeys);
    key_sums_ = next++->reserve(kBlockKeys * widest);
    outputs_ = next++->reserve(rows * value_stride_ + kLanes);  // a product reads whole vectors
  }

  void run(int64_t sequence, int64_t head) {
    const int64_t end = call_.query_offsets[sequence + 1];
    const int64_t keys = call_.key_offsets[sequence + 1] - call_.key_offsets[sequence];
    for (int64_t first = call_.query_offsets[sequence]; first < end; first += queries_per_block_) {
      const int64_t last = min(first + queries_per_block_, end), width = call_.key.width;
      begin_queries(first, last, head);
      for (int64_t key = 0; key < keys; key += kBlockKeys) {
        const Block block{.sequence = sequence,
                          .first = first,
                          .last = last,
                          .key = key,
                          .count = min(kBlockKeys, keys - key)};
        if (!is_out_of_reach(call_, block)) run_block(block, head);
      }
      for_rows(first, last, head, [&](int64_t row, int64_t query, int64_t h) {
        store_row(query_sums_ + row * key_stride_, width, call_.scoring.scale,
                  gradients_.query + (query * call_.query.heads + h) * width);
      });
    }
  }

 private:
  template <typename Body>
  void for_rows(int64_t first, int64_t last, int64_t head, const Body& body) const {
    for (int64_t query = first, row = 0; query < last; ++query) {
      for (int64_t h = head; h < head + group_; ++h) body(row++, query, h);
    }
  }

  void begin_queries(int64_t first, int64_t last, int64_t head) {
    const int64_t heads = call_.query.heads, width = call_.value.width, rows = call_.query.rows;
    const auto like_output = [&](const char* data) {
      return Heads{.data = data,
                   .rows = rows,
                   .page_size = rows,
                   .heads = heads,
                   .width = width,
                   .slot_stride = heads * width,
                   .head_stride = width};
    };
    const auto stage = [&](const Heads& source, float* target) {
      stage_queries(source, call_.dtype, first, last, head, head + group_, group_, target);
    };
    stage(call_.query, queries_);
    stage(like_output(gradients_.output), upstream_);
    stage(like_output(call_.output), outputs_);
    std::fill_n(query_sums_, (last - first) * group_ * key_stride_, 0.f);
    for_rows(first, last, head, [&](int64_t row, int64_t query, int64_t h) {
      peaks_[row] = call_.stats[2 * (query * heads + h)];
      inverses_[row] = call_.stats[2 * (query * heads + h) + 1];
      float *upstream = upstream_ + row * value_stride_, *output = outputs_ + row * value_stride_;
      // A row that saw nothing passes nothing back, even where it was made NaN.
      if (inverses_[row] == 0) {
        std::fill_n(upstream, value_stride_, 0.f);
        along_[row] = 0;
        return;
      }
      // along = rowsum(dO * O), by the same product as dP. Where one key has all the weight, the
      // two then cancel exactly, and large keys cannot magnify their rounding.
      float sums[kLanes];
      multiply({.a = upstream, .b = output, .b_stride = 1, .depth = width, .c = sums}, 1, 1);
      along_[row] = sums[0];
    });
  }

  void run_block(const Block& block, int64_t head) {
    const int64_t rows = (block.last - block.first) * group_;
    cover_.build(block, head);
    const KeyRange range = cover_.range(0, rows, peaks_);
    if (range.empty()) return;
    key_rows_.find(call_, block, call_.key, call_.key_rows);
    value_rows_.find(call_, block, call_.value, call_.value_rows);
    const int64_t from = range.begin, count = min(range.end, block.count) - from;
    const int64_t key_head = head_offset(call_, call_.key, head);
    const int64_t key_width = call_.key.width, value_width = call_.value.width;

    // S = Q K^T
    copy_transposed(call_.dtype, key_rows_.address + from, count, key_head, key_width, transposed_,
                    kBlockKeys);
    multiply({.a = queries_,
              .a_row = key_stride_,
              .b = transposed_,
              .b_stride = kBlockKeys,
              .depth = key_width,
              .c = weights_ + from,
              .c_row = kBlockKeys},
             rows, count);
    // dP = dO V^T
    copy_transposed(call_.dtype, value_rows_.address + from, count,
                    head_offset(call_, call_.value, head), value_width, transposed_, kBlockKeys);
    multiply({.a = upstream_,
              .a_row = value_stride_,
              .b = transposed_,
              .b_stride = kBlockKeys,
              .depth = value_width,
              .c = slopes_ + from,
              .c_row = kBlockKeys},
             rows, count);
    differentiate_softmax(block, head, range);
    if (gradients_.bias) add_to_bias(block, head, from, count);
    // dS *= 1 - tanh^2
    for (int64_t at = 0; call_.scoring.softcap && at < rows * kBlockKeys; at += kBlockKeys) {
      for (int64_t j = at + range.begin; j < at + range.end; ++j) slopes_[j] *= cap_slopes_[j];
    }

    // dQ += dS K
    copy_rows(call_.dtype, key_rows_.address + from, count, key_head, key_width, keys_,
              key_stride_);
    multiply({.a = slopes_ + from,
              .a_row = kBlockKeys,
              .b = keys_,
              .b_stride = key_stride_,
              .depth = count,
              .c = query_sums_,
              .c_row = key_stride_,
              .start = query_sums_,
              .start_row = key_stride_},
             rows, key_stride_);
    // key_sums = by_key^T by_row
    const auto sum_over_rows = [&](const float* by_key, const float* by_row, int64_t stride) {
      multiply({.a = by_key + from,
                .a_row = 1,
                .a_step = kBlockKeys,
                .b = by_row,
                .b_stride = stride,
                .depth = rows,
                .c = key_sums_,
                .c_row = stride},
               count, stride);
    };
    // dK += dS^T Q
    sum_over_rows(slopes_, queries_, key_stride_);
    add_to_rows(gradients_.key, call_.key, head, key_rows_.index + from, count,
                call_.scoring.scale);
    // dV += P^T dO
    sum_over_rows(weights_, upstream_, value_stride_);
    add_to_rows(gradients_.value, call_.value, head, value_rows_.index + from, count, 1.f);
  }

  // Turns S into P * dropout, and dP into dS = P * (dP * dropout - along).
  void differentiate_softmax(const Block& block, int64_t head, KeyRange range) {
    float factors[kBlockKeys];
    std::fill(factors + range.begin, factors + range.end, 1.f);
    for_rows(block.first, block.last, head, [&](int64_t row, int64_t query, int64_t h) {
      if (call_.scoring.dropout_p > 0) dropout_factors(call_, block, query, h, range, factors);
      const CoverRow& cover = cover_[row];
      const Vec scale(product_factor(call_.scoring)), peak(peaks_[row]), inverse(inverses_[row]),
          along(along_[row]);
      float *weights = weights_ + row * kBlockKeys, *slopes = slopes_ + row * kBlockKeys;
      apply_cap(call_.scoring, weights, range);
      for (int64_t j = range.begin; call_.scoring.softcap && j < range.end; j += kLanes) {
        const Vec capped = vload(weights + j);
        vstore(cap_slopes_ + row * kBlockKeys + j, cover.kept(Vec(1.f) - capped * capped, j));
      }
      for (int64_t j = range.begin; j < range.end; j += kLanes) {
        const Vec weight = exp_below(cover.score(vload(weights + j), scale, j), peak) * inverse;
        const Vec factor = vload(factors + j);
        vstore(weights + j, weight * factor);
        vstore(slopes + j, cover.kept(weight * (vload(slopes + j) * factor - along), j));
      }
    });
  }

  void add_to_bias(const Block& block, int64_t head, int64_t from, int64_t count) const {
    const ScoreOperand& layout = gradients_.bias_layout;
    KeyPositions positions;
    positions.find(call_, block, block.sequence);
    for_rows(block.first, block.last, head, [&](int64_t row, int64_t query, int64_t h) {
      const int64_t position = query_position(call_, block.sequence, query);
      float* line = gradients_.bias + layout.row(block.sequence, h, position);
      for (int64_t j = from; j < from + count; ++j) {
        line[positions.at[j] * layout.key_stride] += slopes_[row * kBlockKeys + j];
      }
    });
  }

  void add_to_rows(float* gradient, const Heads& shape, int64_t query_head, const int64_t* rows,
                   int64_t count, float factor) const {
    const int64_t head = query_head / (call_.query.heads / shape.heads);
    for (int64_t i = 0; i < count; ++i) {
      const float* sums = key_sums_ + i * round_up(shape.width, kLanes);
      float* to = gradient + (rows[i] * shape.heads + head) * shape.width;
      for_vectors(shape.width, [=](int64_t j, int64_t lanes) {
        vstore(to + j, fmadd(vload(sums + j), Vec(factor), vload(to + j, lanes)), lanes);
      });
    }
  }

  const AttentionCall& call_;
  const AttentionGradients& gradients_;
  const int64_t group_, queries_per_block_, key_stride_, value_stride_;
  Cover cover_;
  BlockRows key_rows_, value_rows_;
  float *queries_, *query_sums_, *upstream_, *outputs_, *peaks_, *inverses_, *along_;  // by row
  float *weights_, *slopes_, *cap_slopes_;  // by row and key
  float *keys_, *transposed_, *key_sums_;   // by key
};

}  // namespace

void attention_backward(const AttentionCall& call, const AttentionGradients& gradients) {
  if (call.sequences == 0) return;
  // Sequences and heads that may add to the same gradient go in one task, so that there is no race
  // and the order of the sums is fixed.
  const int64_t heads = call.query.heads, group = group_size(call);
  const ScoreOperand& bias = gradients.bias_layout;
  const auto may_repeat = [&](const int64_t* rows) {
    if (!rows) return false;
    const int64_t* end = rows + call.key_offsets[call.sequences];
    return std::adjacent_find(rows + call.key_offsets[0], end, std::greater_equal()) != end;
  };
  const bool shared_by_sequences = may_repeat(call.key_rows) || may_repeat(call.value_rows) ||
                                   (gradients.bias && !bias.sequence_stride);
  const int64_t sequence_step = shared_by_sequences ? call.sequences : 1;
  const int64_t threads = usable_threads(), runs = call.sequences / sequence_step;
  const bool all_heads = (gradients.bias && !bias.head_stride) || runs >= 8 * threads;
  const int64_t head_step =
      all_heads ? heads : std::lcm(heads / call.key.heads, heads / call.value.heads);
  const int64_t spans = heads / head_step;

  share_tasks(runs * spans, threads, [&] {
    return [&, backward = Backward(call, gradients)](int64_t task) mutable {
      const int64_t first = task / spans * sequence_step, head = task % spans * head_step;
      for (int64_t sequence = first; sequence < first + sequence_step; ++sequence) {
        for (int64_t h = head; h < head + head_step; h += group) backward.run(sequence, h);
      }
    };
  });
}

}  // namespace ragged
