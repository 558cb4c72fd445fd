// Dropout in float32. ops/dropout.py has the formula.
#pragma once

#include "../common/arguments.h"
#include "../common/dropout.h"

namespace ragged {
namespace {

Results run_dropout(Arguments arguments) {
  Tensor x = arguments[0].toTensor(), streams = arguments[1].toTensor();
  Tensor columns = arguments[2].toTensor();
  if (x.scalar_type() != kFloat || !x.dim() || !x.numel()) return {};
  const int64_t width = x.size(-1), rows = x.numel() / width;
  if (streams.scalar_type() != kLong || streams.dim() != x.dim() || streams.size(-1) != 1 ||
      !std::equal(x.shape, x.shape + x.dim() - 1, streams.shape) ||
      columns.scalar_type() != kLong || columns.dim() != 1 || columns.numel() != width) {
    return {};
  }
  x = x.contiguous(), streams = streams.contiguous(), columns = columns.contiguous();
  const Dropout dropout(arguments[3].toDouble());
  const Tensor output = empty(x.sizes(), kFloat);
  const int64_t* at = columns.const_data_ptr<int64_t>();
  const int64_t threads = 16 * x.numel() < kSerialWork ? 1 : usable_threads();
  in_parallel(rows, threads, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const uint32_t stream = streams.const_data_ptr<int64_t>()[row];
      const float* __restrict given = x.const_data_ptr<float>() + row * width;
      float* __restrict result = output.mutable_data_ptr<float>() + row * width;
      const Dropout own = dropout;
      for (int64_t j = 0; j < width; ++j) result[j] = given[j] * own.factor(stream, at[j]);
    }
  });
  return {output};
}

}  // namespace
}  // namespace ragged
