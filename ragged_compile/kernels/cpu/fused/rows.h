// A residual sum with its norm, and the rotary embedding. Both compute in float.
#pragma once

#include <cmath>

#include "../common/simd.h"
#include "calls.h"

namespace ragged {
namespace {

constexpr int64_t kSerialElements = 1 << 15;

// One row of a call, with scratch for the operands that are not float.
struct Row {
  int64_t number, index[kRowDims], width;
  float* scratch;

  float* spare(int place) const { return scratch + place * round_up(width, kLanes); }

  const float* read(const Rows& rows, int place) const {
    if (!rows.data) return nullptr;
    int64_t offset = 0;
    for (int dim = 0; dim < kRowDims; ++dim) offset += index[dim] * rows.strides[dim];
    if (rows.dtype == Dtype::Float) return reinterpret_cast<const float*>(rows.data) + offset;
    copy_rows(rows.dtype, &rows.data, 1, offset, width, spare(place), 0);
    return spare(place);
  }
};

// Calls body(row, a value of the output's type) for each row.
template <typename Body>
void for_rows(const RowsOutput& output, int spares, const Body& body) {
  const int64_t* sizes = output.sizes;
  const int64_t count = sizes[0] * sizes[1] * sizes[2];
  const int64_t threads = count * output.width < kSerialElements ? 1 : usable_threads();
  in_parallel(count, threads, [&](int64_t begin, int64_t end) {
    thread_local Buffer scratch;
    Row row{.index = {begin / sizes[2] / sizes[1], begin / sizes[2] % sizes[1], begin % sizes[2]},
            .width = output.width,
            .scratch = scratch.reserve(spares * round_up(output.width, kLanes))};
    with_type(output.dtype, [&](auto type) {
      for (row.number = begin; row.number < end; ++row.number) {
        body(row, type);
        for (int dim = kRowDims - 1; ++row.index[dim] == sizes[dim] && dim > 0; --dim) {
          row.index[dim] = 0;
        }
      }
    });
  });
}

// The mean of term(x[j]). Short runs keep the rounding error of a wide row down.
template <typename Term>
INLINE float mean_of(const float* x, int64_t width, const Term& term) {
  constexpr int64_t kRun = 16 * kLanes;
  Vec total(0.f);
  for (int64_t start = 0; start < width; start += kRun) {
    Vec run(0.f);
    for_vectors(min(kRun, width - start), [&](int64_t j, int64_t lanes) {
      const Vec terms = term(vload(x + start + j, lanes));
      run = run + (lanes == kLanes ? terms : terms & first_lanes(lanes));
    });
    total = total + run;
  }
  return sum_lanes(total) / width;
}

}  // namespace

// output = (sum - mean) / sqrt(variance + eps) * weight + bias, with sum = x + residual
void norm(const NormCall& call) {
  for_rows(call.output, 4, [&]<typename T>(const Row& row, T) {
    const int64_t width = row.width;
    T* output = reinterpret_cast<T*>(call.output.data) + row.number * width;
    const float* x = row.read(call.x, 0);
    if (const float* residual = row.read(call.residual, 1)) {
      // Going through memory rounds the sum as eager does.
      T* sum = call.sum ? reinterpret_cast<T*>(call.sum) + row.number * width : output;
      for_vectors(width, [=](int64_t j, int64_t lanes) {
        vstore(sum + j, vload(x + j, lanes) + vload(residual + j, lanes), lanes);
      });
      x = Row{.width = width, .scratch = row.scratch}.read(
          {.data = reinterpret_cast<const char*>(sum), .dtype = call.output.dtype}, 0);
    }
    const Vec mean(call.centered ? mean_of(x, width, [](Vec v) { return v; }) : 0.f);
    const float variance = mean_of(x, width, [=](Vec v) { return (v - mean) * (v - mean); });
    const Vec scale(1.f / std::sqrt(variance + call.eps));
    const float *weight = row.read(call.weight, 2), *bias = row.read(call.bias, 3);
    for_vectors(width, [=](int64_t j, int64_t lanes) {
      Vec result = (vload(x + j, lanes) - mean) * scale;
      if (weight) result = result * vload(weight + j, lanes);
      vstore(output + j, bias ? result + vload(bias + j, lanes) : result, lanes);
    });
  });
}

// With x = [a, b], output = x * cos + [-b, a] * sin
void rotary(const RotaryCall& call) {
  for_rows(call.output, 3, [&]<typename T>(const Row& row, T) {
    const int64_t half = row.width / 2;
    T* output = reinterpret_cast<T*>(call.output.data) + row.number * row.width;
    const float *x = row.read(call.x, 0), *cos = row.read(call.cos, 1),
                *sin = row.read(call.sin, 2);
    for_vectors(half, [=](int64_t j, int64_t lanes) {
      const int64_t k = half + j;
      const Vec a = vload(x + j, lanes), b = vload(x + k, lanes);
      vstore(output + j, a * vload(cos + j, lanes) - b * vload(sin + j, lanes), lanes);
      vstore(output + k, b * vload(cos + k, lanes) + a * vload(sin + k, lanes), lanes);
    });
  });
}

}  // namespace ragged
