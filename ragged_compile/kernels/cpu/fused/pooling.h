// The sum of [batch, length, width] along its length, in an order that padding does not change.
#pragma once

#include "../common/arguments.h"

namespace ragged {
namespace {

Results run_pooled_sum(Arguments arguments) {
  constexpr int64_t kStrip = 256;
  const Tensor x = arguments[0].toTensor();
  if (x.dim() != 3 || x.scalar_type() != kFloat || !x.numel()) return {};
  const int64_t width = x.size(2), strips = ceil_div(width, kStrip), step = x.stride(2);
  const Tensor output = empty({x.size(0), width}, kFloat);
  const int64_t threads = x.numel() < kSerialWork ? 1 : usable_threads();
  in_parallel(x.size(0) * strips, threads, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t sequence = task / strips, first = task % strips * kStrip;
      const int64_t count = min(kStrip, width - first);
      const float* row = x.const_data_ptr<float>() + sequence * x.stride(0) + first * step;
      double sums[kStrip];
      std::fill_n(sums, count, 0.0);
      for (int64_t i = 0; i < x.size(1); ++i, row += x.stride(1)) {
        int64_t j = 0;
        for (; step == 1 && j + 16 <= count; j += 16) {
          for (int64_t k = 0; k < 16; ++k) sums[j + k] += row[j + k];
        }
        for (; j < count; ++j) sums[j] += row[j * step];
      }
      std::copy_n(sums, count, output.mutable_data_ptr<float>() + sequence * width + first);
    }
  });
  return {output};
}

}  // namespace
}  // namespace ragged
