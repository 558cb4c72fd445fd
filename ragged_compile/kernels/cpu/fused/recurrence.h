// Recurrent layers, in float32. ops/recurrence.py has the formulas.
#pragma once

#include "../common/arguments.h"
#include "../common/simd.h"

namespace ragged {
namespace {

bool has_shape(const Tensor& tensor, std::initializer_list<int64_t> shape) {
  return tensor.scalar_type() == kFloat && std::ranges::equal(tensor.sizes(), shape);
}

// One token under one head. Its decay is one number, or one for each row of the state.
struct DeltaToken {
  const float *decay, *key, *value, *query;
  int64_t decay_step;
  float beta, *output;
};

// Some vectors of the state's columns, from `column` on. The two states may be one.
template <int vectors>
INLINE void delta_columns(const DeltaToken& token, const float* state, float* updated,
                          int64_t depth, int64_t width, int64_t column, int64_t lanes) {
  Register delta[vectors] = {}, output[vectors] = {};
  const auto decayed = [&](int64_t k, int v) {
    return vload(state + k * width + column + v * kLanes, lanes) *
           Vec(token.decay[k * token.decay_step]);
  };
  for (int64_t k = 0; k < depth; ++k) {
  UNROLLED for (int v = 0; v < vectors; ++v) delta[v] += (decayed(k, v) * Vec(token.key[k])).lanes;
  }
  UNROLLED for (int v = 0; v < vectors; ++v) {
    delta[v] = (vload(token.value + column + v * kLanes, lanes).lanes - delta[v]) * token.beta;
  }
  for (int64_t k = 0; k < depth; ++k) {
    UNROLLED for (int v = 0; v < vectors; ++v) {
      const Vec row = fmadd(Vec(token.key[k]), Vec(delta[v]), decayed(k, v));
      vstore(updated + k * width + column + v * kLanes, row, lanes);
      output[v] += (row * Vec(token.query[k])).lanes;
    }
  }
  UNROLLED for (int v = 0; v < vectors; ++v) vstore(token.output + column + v * kLanes, Vec(output[v]), lanes);
}

// A strip of columns takes all the tokens in turn, and so stays in the cache.
template <typename TokenAt>
void delta_head(const TokenAt& token_at, int64_t tokens, const float* state, float* updated,
                int64_t depth, int64_t width) {
  constexpr int kVectors = 4;
  for (int64_t column = 0; column < width;) {
    const bool is_wide = width - column >= kVectors * kLanes;
    for (int64_t t = 0; t < tokens; ++t) {
      const float* before = t ? updated : state;
      if (is_wide) {
        delta_columns<kVectors>(token_at(t), before, updated, depth, width, column, kLanes);
      } else {
        delta_columns<1>(token_at(t), before, updated, depth, width, column, min(kLanes, width - column));
      }
    }
    column += is_wide ? kVectors * kLanes : kLanes;
  }
}

// The operands of a step have no dimension for the tokens.
template <bool is_scan>
Results run_delta(Arguments arguments) {
  enum { kState, kDecay, kKey, kValue, kBeta, kQuery, kOperands };
  Tensor given[kOperands];
  for (int i = 0; i < kOperands; ++i) given[i] = arguments[i].toTensor();
  if (given[kState].dim() != 4 || !given[kState].numel()) return {};
  const int64_t* size = given[kState].shape;
  const int64_t batch = size[0], heads = size[1], depth = size[2], width = size[3];
  const int64_t tokens = is_scan && given[kKey].dim() == 4 ? given[kKey].size(1) : 1;
  const int64_t decays = is_scan && has_shape(given[kDecay], {batch, tokens, heads, depth}) ? depth : 1;
  const auto fits = [&](int which, int64_t each, std::initializer_list<int64_t> in_a_step) {
    return is_scan ? has_shape(given[which], {batch, tokens, heads, each}) : has_shape(given[which], in_a_step);
  };
  if (!tokens || !has_shape(given[kState], {batch, heads, depth, width}) ||
      !fits(kDecay, decays, {batch, heads, 1, 1}) || !fits(kKey, depth, {batch, heads, depth, 1}) ||
      !fits(kValue, width, {batch, heads, width}) || !fits(kBeta, 1, {batch, heads, 1}) ||
      !fits(kQuery, depth, {batch, heads, depth, 1})) {
    return {};
  }
  for (Tensor& tensor : given) tensor = tensor.contiguous();
  Results results{empty(given[kState].sizes(), kFloat), empty(given[kValue].sizes(), kFloat)};
  const int64_t threads = 4 * tokens * given[kState].numel() < kSerialWork ? 1 : usable_threads();
  in_parallel(batch * heads, threads, [&](int64_t begin, int64_t end) {
    for (int64_t head = begin; head < end; ++head) {
      const auto token_at = [&](int64_t t) {
        const int64_t place = (head / heads * tokens + t) * heads + head % heads;
        const auto at = [&](int which, int64_t each) {
          return given[which].template const_data_ptr<float>() + place * each;
        };
        return DeltaToken{at(kDecay, decays), at(kKey, depth), at(kValue, width), at(kQuery, depth),
                          decays > 1, *at(kBeta, 1), results[1].template mutable_data_ptr<float>() + place * width};
      };
      const float* state = given[kState].template const_data_ptr<float>() + head * depth * width;
      prefetch(state, depth * width * sizeof(float));
      delta_head(token_at, tokens, state, results[0].template mutable_data_ptr<float>() + head * depth * width,
                 depth, width);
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
