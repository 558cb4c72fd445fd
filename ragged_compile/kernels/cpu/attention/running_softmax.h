// A softmax over blocks of keys, which rescales its sums whenever a larger score turns up.
#pragma once

#include "block.h"

namespace ragged {
namespace {

// For each row so far: the largest score, the sum of exp(score - peak) in each lane, and the sum of
// those weights times the values.
struct Running {
  float *weighted, *totals, *peaks;
  int64_t stride;

  static int64_t floats(int64_t rows, int64_t stride) { return rows * (stride + kLanes + 1); }
  static Running over(float* memory, int64_t rows, int64_t stride) {
    return {.weighted = memory,
            .totals = memory + rows * stride,
            .peaks = memory + rows * (stride + kLanes),
            .stride = stride};
  }
  Running from(int64_t row) const {
    return {weighted + row * stride, totals + row * kLanes, peaks + row, stride};
  }

  void clear(int64_t rows) const {
    std::fill_n(weighted, rows * stride, 0.f);
    std::fill_n(totals, rows * kLanes, 0.f);
    std::fill_n(peaks, rows, -kInfinity);
  }

  // sums *= exp(old peak - new peak)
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

  // Turns some rows of products into weights exp(score - peak).
  void weigh(float* scores, int64_t first, int64_t count, const Cover& cover, KeyRange range,
             float factor) const {
    for (int64_t i = 0; i < count; ++i) {
      const CoverRow& row_cover = cover[first + i];
      float* row = scores + i * kBlockKeys;
      Vec peak(-kInfinity);
      for (int64_t j = range.begin; j < range.end; j += kLanes) {
        const Vec score = row_cover.score(vload(row + j), Vec(factor), j);
        vstore(row + j, score);
        peak = clamp_min(peak, score);
      }
      raise_peak(first + i, max_lanes(peak));
    }
    for (int64_t i = 0; i < count; ++i) {
      float *row = scores + i * kBlockKeys, *row_total = totals + (first + i) * kLanes;
      const Vec peak(origin(first + i));
      Vec total = vload(row_total);
      for (int64_t j = range.begin; j < range.end; j += kLanes) {
        const Vec weight = exp_below(vload(row + j), peak);
        vstore(row + j, weight);
        total = total + weight;
      }
      vstore(row_total, total);
    }
  }

  // sums += other's sums * exp(other's peak - peak)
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

}  // namespace
}  // namespace ragged
