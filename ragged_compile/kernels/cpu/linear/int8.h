// The linear layer in 8-bit integers.
//
// A task is a block of rows by one panel of outputs. Each output sums its groups in one order, so a
// row's result is the same to the bit whatever other rows the call has.
#pragma once

#include "../common/functions.h"
#include "byte_products.h"
#include "nibbles.h"

namespace ragged {
namespace {

// c[i][j] = bias[j] + panel's step[j] * sum over groups of (a's step[i] * a[i] . panel[j])
struct Int8Product {
  const float* a;
  const RowLayout& layout;
  const float *panel, *bias;
  float* c;
  int64_t c_row;
  const char* ahead;  // as in Product
  int64_t ahead_step;
};

template <Dot dot, int rows, bool streaming, bool has_nibbles = false>
void int8_tile(const Int8Product& p) {
  const int64_t a_row = p.layout.words, step = p.ahead_step, gap = step / kTileVectors;
  const float *a = p.a, *a_steps = a + p.layout.steps, *b = p.panel;
  const char* ahead = p.ahead;
  // The integer sums fill the registers, so the float totals are kept in memory.
  alignas(kCacheLine) float memory[rows * kTileColumns];
  float* totals = memory;
  asm("" : "+r"(totals));
  UNROLLED for (int i = 0; i < rows; ++i) {
    const Vec offset(a[i * a_row + p.layout.offset]);
    UNROLLED for (int j = 0; j < kTileColumns; j += kLanes) {
      vstore(totals + i * kTileColumns + j, offset);
    }
  }
  for (int64_t left = p.layout.groups; left > 0; --left, ++a_steps) {
    Integers sums[rows][kTileVectors];
    const auto fetch = [&]() __attribute__((always_inline)) {
      streaming ? fetch_ahead<kTileVectors>(ahead, gap) : __builtin_prefetch(ahead, 0, 2);
      ahead += step;
    };
    alignas(kCacheLine) float bytes[has_nibbles ? kGroupWords * kTileColumns : 1];
    if constexpr (has_nibbles) widen_group(b, bytes);
    sum_group<dot>(a, a_row, has_nibbles ? bytes : b, fetch, sums);
    a += kGroupWords, b += (has_nibbles ? kNibbleGroupWords : kGroupWords) * kTileColumns;
    UNROLLED for (int i = 0; i < rows; ++i) {
      const Vec a_step(a_steps[i * a_row]);
      UNROLLED for (int j = 0; j < kTileVectors; ++j) {
        float* total = totals + i * kTileColumns + j * kLanes;
        vstore(total, fmadd(to_floats(sums[i][j]), a_step, vload(total)));
      }
    }
  }
  float* const c = p.c;
  const int64_t c_row = p.c_row;
  UNROLLED for (int j = 0; j < kTileColumns; j += kLanes) {
    const Vec b_step = vload(b + j), bias = vload(p.bias + j);
    UNROLLED for (int i = 0; i < rows; ++i) {
      vstore(c + i * c_row + j, fmadd(vload(totals + i * kTileColumns + j), b_step, bias));
    }
  }
}

using Int8Tile = void (*)(const Int8Product&);

template <Dot dot>
Int8Tile find_int8_tile(int64_t rows, bool streaming, bool has_nibbles) {
  Int8Tile tile = nullptr;
  with_constant<int8_tile_rows(dot)>(rows, [&](auto height) {
    tile = streaming ? int8_tile<dot, height(), true> : int8_tile<dot, height(), false>;
    if (has_nibbles) tile = int8_tile<dot, height(), true, true>;
  });
  return tile;
}

class Int8Linear {
 public:
  explicit Int8Linear(const LinearCall& call)
      : call_(call), rows_(call.x.rows), layout_(call.x.columns), number_(++calls_) {
    for (size_t i = 0; i < (call.gated ? 1 : call.projections.size()); ++i) {
      const int64_t outputs = call.projections[i].weight.rows;
      for (int64_t first = 0; first < outputs; first += kTileColumns) {
        strips_.push_back({.projection = &call.projections[i],
                           .first = first,
                           .count = min(kTileColumns, outputs - first),
                           .column = width_ + first});
      }
      width_ += outputs;
    }
  }

  void run() const {
    const bool serial = max(rows_, kLanes) * width_ * layout_.steps < kSerialWork;
    const int64_t threads = serial ? 1 : usable_threads(), strips = strips_.size();
    // Threads that share a block each quantise it, so they take blocks of their own if they can.
    int64_t blocks = ceil_div(rows_, kMostRows);
    blocks = max(blocks, min(round_up(blocks, threads), rows_ / kLeastRows));
    run_in_order(blocks * strips, threads, [&](int64_t task, bool) {
      const int64_t block = task / strips, row = rows_ * block / blocks;
      const int64_t count = rows_ * (block + 1) / blocks - row;
      const Strip &strip = strips_[task % strips], &next = strips_[(task + 1) % strips];
      with_best_dot([&](auto dot) { run_task<dot()>(strip, next, row, count); });
    });
  }

 private:
  // In a block: few enough to stay in L2, and enough to share the cost of reading a panel.
  static constexpr int64_t kMostRows = 120, kLeastRows = 24;
  static constexpr int64_t kStreamingLead = 4096;  // bytes
  static constexpr int64_t kWordBytes = kTileColumns * sizeof(float);  // of one word of a panel

  // The block is quantised at a thread's first task in it.
  const float* quantised_rows(int64_t row, int64_t count) const {
    static thread_local struct {
      Buffer rows, padded;
      std::pair<uint64_t, int64_t> holds;
    } own;
    float* rows = own.rows.reserve(count * layout_.words);
    if (own.holds == std::pair(number_, row)) return rows;
    const Matrix& x = call_.x;
    const int64_t depth = layout_.groups * kGroup;
    float* padded = is_words(x, false) && x.columns == depth ? nullptr : own.padded.reserve(depth);
    if (padded) std::fill_n(padded + depth - kGroup, kGroup, 0.f);
    for (int64_t i = 0; i < count; ++i) {
      if (padded) copy_matrix(x.block(row + i, 0, 1, x.columns), padded, 0);
      quantise_row(padded ? padded : words_at(x, row + i), layout_, rows + i * layout_.words);
    }
    own.holds = {number_, row};
    return rows;
  }

  const float* panel_of(const Strip& strip, int64_t part) const {
    const Prepacked& copy = strip.projection[part].prepacked;
    const int64_t size = panel_words(call_.x.columns, copy.has_nibbles);
    return copy.words.get() + strip.first / kTileColumns * size;
  }

  template <Dot dot>
  void run_task(const Strip& strip, const Strip& next, int64_t row, int64_t rows) const {
    alignas(kCacheLine) float biases[2][kTileColumns], sums[2][kTileRows * kTileColumns];
    const int64_t parts = call_.gated ? 2 : 1, tiles = ceil_div(rows, int8_tile_rows(dot));
    const Matrix output = row_major(call_.output, call_.x.dtype, rows_, width_, width_)
                              .block(row, strip.column, rows, strip.count);
    const bool sums_are_output = output.dtype == Dtype::Float && strip.count == kTileColumns &&
                                 call_.activation == Activation::None && !call_.gated;
    // The tiles fetch the next panel between them. A lone one has no time for that.
    const float *a = quantised_rows(row, rows), *panels[2];
    const char* ahead[2];
    const bool has_nibbles = strip.projection->prepacked.has_nibbles;
    for (int64_t part = 0; part < parts; ++part) {
      copy_bias(strip.projection[part], strip.first, strip.count, biases[part], kTileColumns);
      panels[part] = panel_of(strip, part);
      ahead[part] = tiles == 1 ? reinterpret_cast<const char*>(panels[part]) + kStreamingLead
                               : reinterpret_cast<const char*>(panel_of(next, part));
      // Several tiles share the work of widening a panel. A lone one widens it group by group.
      static thread_local Buffer widened[2];
      if (has_nibbles && tiles > 1) {
        panels[part] = widen_nibbles(panels[part], layout_.groups, widened[part]);
      }
    }
    const int64_t bytes = has_nibbles ? kWordBytes * kNibbleGroupWords / kGroupWords : kWordBytes;
    const int64_t ahead_step = ceil_div(bytes, tiles);

    for_tiles<int8_tile_rows(dot)>(rows, [&](int64_t first, int64_t count) {
      const Matrix target = output.block(first, 0, count, strip.count);
      for (int64_t i = 0; i < count; ++i) {
        prefetch(target.at(i, 0), strip.count * size_of(target.dtype));
      }
      const Int8Tile tile =
          find_int8_tile<dot>(count, ahead_step > kCacheLine, has_nibbles && tiles == 1);
      for (int64_t part = 0; part < parts; ++part) {
        tile({.a = a + first * layout_.words,
              .layout = layout_,
              .panel = panels[part],
              .bias = biases[part],
              .c = sums_are_output ? const_cast<float*>(words_at(target, 0)) : sums[part],
              .c_row = sums_are_output ? width_ : kTileColumns,
              .ahead = ahead[part],
              .ahead_step = ahead_step});
        ahead[part] += ahead_step * layout_.steps;
      }
      if (sums_are_output) return;
      apply_activation(call_.activation, sums[0], count * kTileVectors);
      write_rows(sums[0], call_.gated ? sums[1] : nullptr, kTileColumns, target);
    });
  }

  static inline std::atomic<uint64_t> calls_{0};
  const LinearCall& call_;
  const int64_t rows_;
  const RowLayout layout_;
  const uint64_t number_;
  int64_t width_ = 0;
  std::vector<Strip> strips_;
};

}  // namespace
}  // namespace ragged
