// The exponential, tanh and the activations.
//
// Each is one long chain of dependent steps. So they work on a few vectors side by side, which
// keeps the CPU busy while one chain waits.
#pragma once

#include "simd.h"

namespace ragged {

constexpr float kLog2e = 1.44269504f;

// result = c0 + x * (c1 + x * (...))
template <int n, typename... Rest>
INLINE void polynomial(Vec (&result)[n], const Vec (&x)[n], float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
  UNROLLED for (int i = 0; i < n; ++i) result[i] = Vec(c0);
  } else {
    polynomial(result, x, rest...);
    UNROLLED for (int i = 0; i < n; ++i) result[i] = held(fmadd(result[i], x[i], Vec(c0)));
  }
}

// 2^x for x <= 128, to 2 units in the last place. Exactly 0 from -127 down; NaN stays NaN.
template <int n>
INLINE void exp2(Vec (&x)[n]) {
  // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits, with the exponent's bias.
  const Vec shifter(12582912.f + 127.f);
  Vec fraction[n], power[n];
  UNROLLED for (int i = 0; i < n; ++i) {
    const Vec bounded = clamp_min(x[i], Vec(-127.f)), shifted = bounded + shifter;
    fraction[i] = bounded - (shifted - shifter);
    power[i] = Vec(shifted.bits() << 23);
  }
  polynomial(x, fraction, 1.f, 0.693146978f, 0.24022242f, 0.0555073375f, 0.00967151667f,
             0.00132647387f);
  UNROLLED for (int i = 0; i < n; ++i) x[i] = x[i] * power[i];
}

// exp(score - peak)
INLINE Vec exp_below(Vec score, Vec peak) {
  Vec x[] = {(score - peak) * Vec(kLog2e)};
  exp2(x);
  return x[0];
}

// tanh(|x|) = (1 - e) / (1 + e), with e = exp(-2|x|). That cancels near 0, where the series serves.
INLINE Vec tanh_of(Vec x) {
  const Vec size = x.abs(), decay = exp_below(Vec(0.f), size + size), square[] = {x * x};
  Vec series[1];
  polynomial(series, square, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835, -1382.f / 155925);
  const Vec far = ((Vec(1.f) - decay) / (Vec(1.f) + decay)) | (x & Vec(-0.f));
  return where(size < Vec(0.4f), x * series[0], far);
}

template <Activation kind, int n>
INLINE void activate(float* values) {
  const auto x = [&](int i) { return vload(values + i * kLanes); };
  const auto set = [&](int i, Vec result) { vstore(values + i * kLanes, result); };
  if constexpr (kind == Activation::Relu) {
    UNROLLED for (int i = 0; i < n; ++i) set(i, clamp_min(x(i), Vec(0.f)));
  } else if constexpr (kind == Activation::Gelu) {
    // gelu(x) = relu(x) - |x| * Phi(-|x|). The polynomial is a minimax fit of log2(Phi(-a)), good
    // to 2e-8 in the result, and it falls below -127 before a reaches 11.
    Vec a[n], tail[n];
    UNROLLED for (int i = 0; i < n; ++i) a[i] = clamp_max(x(i).abs(), Vec(11.f));
    polynomial(tail, a, -1.f, -1.15110605f, -0.459198236f, -0.0525337859f, 0.00712715923f,
               -0.000191960499f, -0.000161174848f, 3.37101765e-05f, -2.33242475e-06f);
    exp2(tail);
    UNROLLED for (int i = 0; i < n; ++i) set(i, clamp_min(x(i), Vec(0.f)) - a[i] * tail[i]);
  } else {
    // Both are x * sigmoid(gate). For the tanh form of gelu, (1 + tanh(u)) / 2 = sigmoid(2u), with
    // u = sqrt(2 / pi) * (x + 0.044715 x^3).
    Vec decay[n];
    UNROLLED for (int i = 0; i < n; ++i) {
      Vec gate = x(i);
      if (kind == Activation::GeluTanh) {
        gate = gate * fmadd(gate * gate, Vec(0.0713548163f), Vec(1.59576912f));
      }
      decay[i] = clamp_max(gate * Vec(-kLog2e), Vec(128.f));
    }
    exp2(decay);
    UNROLLED for (int i = 0; i < n; ++i) set(i, x(i) / (Vec(1.f) + decay[i]));
  }
}

template <Activation kind>
void apply_activation(float* values, int64_t vectors) {
  constexpr int kTogether = 6;
  for (; vectors >= kTogether; vectors -= kTogether, values += kTogether * kLanes) {
    activate<kind, kTogether>(values);
  }
  for (; vectors > 0; --vectors, values += kLanes) activate<kind, 1>(values);
}

inline void apply_activation(Activation kind, float* values, int64_t vectors) {
  switch (kind) {
    case Activation::None:
      return;
    case Activation::Gelu:
      return apply_activation<Activation::Gelu>(values, vectors);
    case Activation::GeluTanh:
      return apply_activation<Activation::GeluTanh>(values, vectors);
    case Activation::Relu:
      return apply_activation<Activation::Relu>(values, vectors);
    case Activation::Silu:
      return apply_activation<Activation::Silu>(values, vectors);
  }
}

}  // namespace ragged
