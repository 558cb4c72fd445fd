// One step of a recurrent layer, in float32. ops/recurrence.py has the formulas.
#pragma once

#include "../common/arguments.h"
#include "../common/simd.h"

namespace ragged {
namespace {

bool has_shape(const Tensor& tensor, std::initializer_list<int64_t> shape) {
  return tensor.scalar_type() == kFloat && std::ranges::equal(tensor.sizes(), shape);
}

Results run_delta_step(Arguments arguments) {
  enum { kState, kDecay, kKey, kValue, kBeta, kQuery, kOperands };
  Tensor given[kOperands];
  for (int i = 0; i < kOperands; ++i) given[i] = arguments[i].toTensor();
  if (given[kState].dim() != 4 || !given[kState].numel()) return {};
  const int64_t* size = given[kState].shape;
  const int64_t batch = size[0], heads = size[1], depth = size[2], width = size[3];
  if (!has_shape(given[kState], {batch, heads, depth, width}) ||
      !has_shape(given[kDecay], {batch, heads, 1, 1}) ||
      !has_shape(given[kKey], {batch, heads, depth, 1}) ||
      !has_shape(given[kValue], {batch, heads, width}) ||
      !has_shape(given[kBeta], {batch, heads, 1}) ||
      !has_shape(given[kQuery], {batch, heads, depth, 1})) {
    return {};
  }
  for (Tensor& tensor : given) tensor = tensor.contiguous();
  Results results{empty(given[kState].sizes(), kFloat), empty({batch, heads, width}, kFloat)};
  const int64_t threads = 4 * given[kState].numel() < kSerialWork ? 1 : usable_threads();
  in_parallel(batch * heads, threads, [&](int64_t begin, int64_t end) {
    for (int64_t head = begin; head < end; ++head) {
      const auto at = [&](int which, int64_t each) {
        return given[which].const_data_ptr<float>() + head * each;
      };
      const float *state = at(kState, depth * width), *key = at(kKey, depth);
      const float *query = at(kQuery, depth), *value = at(kValue, width);
      float* updated = results[0].mutable_data_ptr<float>() + head * depth * width;
      const Vec decay(*at(kDecay, 1)), beta(*at(kBeta, 1));
      prefetch(state, depth * width * sizeof(float));
      for_vectors(width, [&](int64_t j, int64_t lanes) {
        const auto decayed = [&](int64_t k) { return vload(state + k * width + j, lanes) * decay; };
        Vec recalled(0.f), output(0.f);
        for (int64_t k = 0; k < depth; ++k) recalled = fmadd(decayed(k), Vec(key[k]), recalled);
        const Vec delta = (vload(value + j, lanes) - recalled) * beta;
        for (int64_t k = 0; k < depth; ++k) {
          const Vec row = fmadd(Vec(key[k]), delta, decayed(k));
          vstore(updated + k * width + j, row, lanes);
          output = fmadd(row, Vec(query[k]), output);
        }
        vstore(results[1].mutable_data_ptr<float>() + head * width + j, output, lanes);
      });
    }
  });
  return results;
}

Results run_short_convolution(Arguments arguments) {
  const Tensor x = arguments[0].toTensor(), weight = arguments[1].toTensor();
  if (x.dim() != 3 || weight.dim() != 3 || !x.numel() || x.scalar_type() != kFloat) return {};
  const int64_t channels = x.size(1), taps = weight.size(2), length = x.size(2) - taps + 1;
  const bool has_bias = arguments[2].isTensor();
  if (length < 1 || !has_shape(weight, {channels, 1, taps}) ||
      (has_bias && !has_shape(arguments[2].toTensor(), {channels}))) {
    return {};
  }
  const float *rows = x.contiguous().const_data_ptr<float>(),
              *weights = weight.contiguous().const_data_ptr<float>(),
              *bias = has_bias ? arguments[2].toTensor().contiguous().const_data_ptr<float>() : nullptr;
  const Tensor output = empty({x.size(0), channels, length}, kFloat);
  float* next = output.mutable_data_ptr<float>();
  for (int64_t entry = 0; entry < x.size(0); ++entry) {
    for (int64_t channel = 0; channel < channels; ++channel, rows += x.size(2)) {
      for (int64_t i = 0; i < length; ++i) {
        float sum = bias ? bias[channel] : 0.f;
        for (int64_t k = 0; k < taps; ++k) sum += rows[i + k] * weights[channel * taps + k];
        *next++ = sum;
      }
    }
  }
  return {output};
}

}  // namespace
}  // namespace ragged
