// Vector building blocks: loads and stores in any dtype, and copies that may transpose.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <bit>
#include <limits>

#include "../kernels.h"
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

// A Vec without the constructor, which would clear each array of sums in memory first.
using Register = float __attribute__((vector_size(sizeof(Vec))));

INLINE Register as_register(Vec values) { return std::bit_cast<Register>(values); }
INLINE Vec as_vec(Register values) { return std::bit_cast<Vec>(values); }

// Has the values in a register here and now. Left alone, the compiler loads them again for each
// use, and finishes one chain of steps before it begins the next.
INLINE Vec held(Vec values) {
  Register pinned = as_register(values);
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  asm("" : "+v"(pinned));
#endif
  return as_vec(pinned);
}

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
#if defined(CPU_CAPABILITY_AVX2)
    // Torch moves half a register through the stack.
    if (count == kLanes) {
      const __m128i half = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
      return at::vec::convert<float>(at::vec::Vectorized<T>(_mm256_castsi128_si256(half)));
    }
#endif
    return at::vec::convert<float>(at::vec::Vectorized<T>::loadu(source, count));
  }
}

template <typename T>
INLINE void vstore(T* target, Vec values, int64_t count = kLanes) {
  if constexpr (std::is_same_v<T, float>) {
    values.store(target, count);
  } else {
    const at::vec::Vectorized<T> narrow = at::vec::convert<T>(values);
#if defined(CPU_CAPABILITY_AVX2)
    if (count == kLanes) {
      return _mm_storeu_si128(reinterpret_cast<__m128i*>(target), _mm256_castsi256_si128(narrow));
    }
#endif
    narrow.store(target, count);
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
        UNROLLED for (int i = 0; i < kLanes; ++i, to += target_stride) {
          vstore(to, block[i] & present);
        }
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

}  // namespace ragged
