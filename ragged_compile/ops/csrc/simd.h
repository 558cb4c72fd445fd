// Vector building blocks: loads in any dtype, transposing copies, exp and the activations.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <limits>

#include "kernels.h"
#include "workers.h"

#define UNROLLED _Pragma("GCC unroll 32")
#define INLINE inline __attribute__((always_inline))

namespace ragged {

using Vec = at::vec::Vectorized<float>;
using at::vec::clamp_max;
using at::vec::clamp_min;
using at::vec::fmadd;

constexpr int64_t kLanes = Vec::size();
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2e = 1.44269504f;

// Calls `body` with a value of the C++ type of `dtype`.
template <typename Body>
INLINE void with_type(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::Float:
      return body(float());
    case Dtype::BFloat16:
      return body(c10::BFloat16());
    case Dtype::Half:
      return body(c10::Half());
  }
}

// The lanes past `count` are zero.
template <typename T>
INLINE Vec vload(const T* source, int64_t count = kLanes) {
  if constexpr (std::is_same_v<T, float>) {
    return count == kLanes ? Vec::loadu(source) : Vec::loadu(source, count);
  } else {
    return at::vec::convert<float>(at::vec::Vectorized<T>::loadu(source, count));
  }
}

template <typename T>
INLINE void vstore(T* target, Vec values, int64_t count = kLanes) {
  if constexpr (std::is_same_v<T, float>) {
    values.store(target, count);
  } else {
    at::vec::convert<T>(values).store(target, count);
  }
}

INLINE void prefetch(const void* start, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(start) + at, 0, 3);
  }
}

// Calls body(start, lanes) over [0, size), with a constant lane count for the whole vectors.
template <typename Body>
INLINE void for_vectors(int64_t size, const Body& body) {
  int64_t start = 0;
  for (; start + kLanes <= size; start += kLanes) body(start, kLanes);
  if (start < size) body(start, size - start);
}

INLINE float sum_lanes(Vec v) {
  return at::vec::vec_reduce_all<float>([](Vec a, Vec b) { return a + b; }, v);
}
INLINE float max_lanes(Vec v) {
  return at::vec::vec_reduce_all<float>([](Vec a, Vec b) { return clamp_min(a, b); }, v);
}

// The copies below read `rows[i] + offset`, which serves strided and gathered rows alike. They
// write whole vectors, padded with zeros.

template <typename T>
INLINE void copy_row(const T* row, int64_t width, float* target) {
  for_vectors(width, [=](int64_t j, int64_t lanes) { vstore(target + j, vload(row + j, lanes)); });
}

// target[i][j] = rows[i][j]
inline void copy_rows(Dtype dtype, const char* const* rows, int64_t count, int64_t offset,
                      int64_t width, float* target, int64_t target_stride) {
  with_type(dtype, [&]<typename T>(T) {
    for (int64_t i = 0; i < count; ++i) {
      copy_row(reinterpret_cast<const T*>(rows[i]) + offset, width, target + i * target_stride);
    }
  });
}

INLINE void transpose(at::vec::VectorizedN<float, kLanes>& block) {
#if defined(CPU_CAPABILITY_AVX2)
  at::vec::transpose_block(block);
#else
  // Interleaving the two halves log2(kLanes) times is a transpose.
  UNROLLED for (int64_t round = 1; round < kLanes; round *= 2) {
    at::vec::VectorizedN<float, kLanes> mixed;
    UNROLLED for (int i = 0; i < kLanes / 2; ++i) {
      std::tie(mixed[2 * i], mixed[2 * i + 1]) =
          at::vec::interleave2(block[i], block[i + kLanes / 2]);
    }
    UNROLLED for (int i = 0; i < kLanes; ++i) block[i] = mixed[i];
  }
#endif
}

// target[j][i] = rows[i][j]
inline void copy_transposed(Dtype dtype, const char* const* rows, int64_t count, int64_t offset,
                            int64_t width, float* target, int64_t target_stride) {
  with_type(dtype, [&]<typename T>(T) {
    for (int64_t first = 0; first < count; first += kLanes) {
      // Repeating the last row keeps the loads free of branches; `present` then clears it.
      const T* source[kLanes];
      for (int64_t i = 0; i < kLanes; ++i) {
        source[i] = reinterpret_cast<const T*>(rows[min(first + i, count - 1)]) + offset;
      }
      const Vec present = Vec::arange(0.f, 1.f) < Vec(static_cast<float>(count - first));
      float* to = target + first;
      int64_t j = 0;
      for (; j + kLanes <= width; j += kLanes) {
        at::vec::VectorizedN<float, kLanes> block;
  UNROLLED for (int i = 0; i < kLanes; ++i) block[i] = vload(source[i] + j);
        transpose(block);
        UNROLLED for (int i = 0; i < kLanes; ++i, to += target_stride) vstore(to, block[i] & present);
      }
      for (; j < width; ++j, to += target_stride) {
        float column[kLanes];
        for (int64_t i = 0; i < kLanes; ++i) column[i] = static_cast<float>(source[i][j]);
        vstore(to, vload(column) & present);
      }
    }
  });
}

// target[i][j] = source[i][j], for any strides.
inline void copy_matrix(const Matrix& source, float* target, int64_t target_stride) {
  constexpr int64_t kBatch = 64;
  const char* lines[kBatch];
  if (source.column_stride == 1) {
    for (int64_t first = 0; first < source.rows; first += kBatch) {
      const int64_t count = min(kBatch, source.rows - first);
      for (int64_t i = 0; i < count; ++i) lines[i] = source.at(first + i, 0);
      copy_rows(source.dtype, lines, count, 0, source.columns, target + first * target_stride,
                target_stride);
    }
  } else if (source.row_stride == 1) {
    for (int64_t first = 0; first < source.columns; first += kBatch) {
      const int64_t count = min(kBatch, source.columns - first);
      for (int64_t j = 0; j < count; ++j) lines[j] = source.at(0, first + j);
      copy_transposed(source.dtype, lines, count, 0, source.rows, target + first, target_stride);
    }
  } else {
    with_type(source.dtype, [&]<typename T>(T) {
      for (int64_t i = 0; i < source.rows; ++i) {
        float* to = target + i * target_stride;
        const T* row = reinterpret_cast<const T*>(source.at(i, 0));
        for (int64_t j = 0; j < source.columns; ++j) to[j] = row[j * source.column_stride];
        std::fill(to + source.columns, to + round_up(source.columns, kLanes), 0.f);
      }
    });
  }
}

// target[j] = source[j] * factor. The source is padded to whole vectors.
template <typename T>
INLINE void store_row(const float* source, int64_t width, float factor, T* target) {
  for_vectors(width, [=](int64_t j, int64_t lanes) {
    vstore(target + j, vload(source + j) * Vec(factor), lanes);
  });
}

// c0 + x * (c1 + x * (...))
template <typename... Rest>
INLINE Vec polynomial(Vec x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return Vec(c0);
  } else {
    return fmadd(polynomial(x, rest...), x, Vec(c0));
  }
}

// 2^x for x <= 128, to 2 units in the last place. Exactly 0 from -127 down; NaN stays NaN.
INLINE Vec exp2(Vec x) {
  // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits, with the exponent's bias.
  const Vec shifter(12582912.f + 127.f);
  x = clamp_min(x, Vec(-127.f));
  const Vec shifted = x + shifter;
  const Vec fraction = x - (shifted - shifter);
  const auto bits = at::vec::cast<int32_t>(shifted) << at::vec::Vectorized<int32_t>(23);
  return at::vec::cast<float>(bits) * polynomial(fraction, 1.f, 0.693146978f, 0.24022242f,
                                                 0.0555073375f, 0.00967151667f, 0.00132647387f);
}

// x * sigmoid(gate)
INLINE Vec times_sigmoid(Vec x, Vec gate) {
  return x / (Vec(1.f) + exp2(clamp_max(gate * Vec(-kLog2e), Vec(128.f))));
}

template <Activation kind>
INLINE Vec activate(Vec x) {
  if constexpr (kind == Activation::Gelu) {
    // gelu(x) = relu(x) - |x| * Phi(-|x|). The polynomial is a minimax fit of log2(Phi(-a)), good
    // to 2e-8 in the result, and it falls below -127 before a reaches 11.
    const Vec a = clamp_max(x.abs(), Vec(11.f));
    const Vec tail = exp2(polynomial(a, -1.f, -1.15110605f, -0.459198236f, -0.0525337859f,
                                     0.00712715923f, -0.000191960499f, -0.000161174848f,
                                     3.37101765e-05f, -2.33242475e-06f));
    return clamp_min(x, Vec(0.f)) - a * tail;
  } else if constexpr (kind == Activation::GeluTanh) {
    // (1 + tanh(u)) / 2 = sigmoid(2u), with u = sqrt(2 / pi) * (x + 0.044715 x^3).
    return times_sigmoid(x, x * polynomial(x * x, 1.59576912f, 0.0713548163f));
  } else if constexpr (kind == Activation::Relu) {
    return clamp_min(x, Vec(0.f));
  } else if constexpr (kind == Activation::Silu) {
    return times_sigmoid(x, x);
  } else {
    return x;
  }
}

}  // namespace ragged
