// Building blocks on vectors: loops, reductions, and copies that may transpose.
#pragma once

#include <limits>

#include "../kernels.h"
#include "vector.h"
#include "workers.h"

namespace ragged {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Has the values in a register here and now. Left alone, the compiler loads them again for each
// use, and finishes one chain of steps before it begins the next.
INLINE Vec held(Vec values) {
  Register pinned = values.lanes;
#if defined(RAGGED_AVX512) || defined(RAGGED_AVX2)
  asm("" : "+v"(pinned));
#elif defined(__aarch64__)
  asm("" : "+w"(pinned));
#endif
  return pinned;
}

// Calls `body` with a value of the C++ type of `dtype`.
template <typename Body>
INLINE void with_type(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::Float:
      return body(float());
    case Dtype::BFloat16:
      return body(BFloat16());
    case Dtype::Half:
      return body(Half());
    case Dtype::Int8:
      __builtin_unreachable();  // copy_matrix alone reads these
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

template <int distance = kLanes / 2, typename Combine>
INLINE float reduce_lanes(Vec v, const Combine& combine) {
  if constexpr (distance == 0) {
    return v.lanes[0];
  } else {
    const Vec across = shuffle(v.lanes, v.lanes, [](int i) { return i ^ distance; });
    return reduce_lanes<distance / 2>(combine(v, across), combine);
  }
}

INLINE float sum_lanes(Vec v) {
  return reduce_lanes(v, [](Vec a, Vec b) { return a + b; });
}
INLINE float max_lanes(Vec v) {
  return reduce_lanes(v, [](Vec a, Vec b) { return clamp_min(a, b); });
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

// In each square of twice this size, exchanges the two squares that lie off the diagonal.
template <int size>
INLINE void exchange_squares(Register (&block)[kLanes]) {
  UNROLLED for (int row = 0; row < kLanes; ++row) {
    if (row & size) continue;
    const Register a = block[row], b = block[row + size];
    block[row] = shuffle(a, b, [](int i) -> int { return i & size ? kLanes + i - size : i; });
    block[row + size] = shuffle(a, b, [](int i) -> int { return i & size ? kLanes + i : i + size; });
  }
  if constexpr (2 * size < kLanes) exchange_squares<2 * size>(block);
}

// Exchanging squares of every size is a transpose. For the smallest, it is cheaper to interleave
// two rows within each four lanes, which leaves the middle two of each four rows swapped.
INLINE void transpose(Register (&block)[kLanes]) {
  UNROLLED for (int row = 0; row < kLanes; row += 2) {
    const Register a = block[row], b = block[row + 1];
    block[row] = shuffle(a, b, [](int i) -> int { return i % 2 * kLanes + i / 4 * 4 + i % 4 / 2; });
    block[row + 1] =
        shuffle(a, b, [](int i) -> int { return i % 2 * kLanes + i / 4 * 4 + i % 4 / 2 + 2; });
  }
  exchange_squares<2>(block);
  UNROLLED for (int row = 0; row < kLanes; row += 4) std::swap(block[row + 1], block[row + 2]);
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
      const Vec present = first_lanes(count - first);
      float* to = target + first;
      int64_t j = 0;
      for (; j + kLanes <= width; j += kLanes) {
        Register block[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i) block[i] = vload(source[i] + j).lanes;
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

inline void copy_matrix(const Matrix& source, float* target, int64_t target_stride);

// Widens the runs that lie together in memory, and leaves any transposing to copy_matrix.
inline void copy_integers(const Matrix& source, float* target, int64_t target_stride) {
  static thread_local Buffer buffer;
  const bool by_rows = source.column_stride == 1;
  const Matrix runs = by_rows ? source : source.transposed();
  float* wide = buffer.reserve(runs.rows * runs.columns);
  for (int64_t i = 0; i < runs.rows; ++i) {
    const int8_t* __restrict from = reinterpret_cast<const int8_t*>(runs.at(i, 0));
    float* __restrict to = wide + i * runs.columns;
    if (runs.column_stride == 1) {
      std::copy_n(from, runs.columns, to);
    } else {
      for (int64_t j = 0; j < runs.columns; ++j) to[j] = from[j * runs.column_stride];
    }
  }
  const Matrix floats = row_major(wide, Dtype::Float, runs.rows, runs.columns, runs.columns);
  copy_matrix(by_rows ? floats : floats.transposed(), target, target_stride);
}

// target[i][j] = source[i][j], for any strides.
inline void copy_matrix(const Matrix& source, float* target, int64_t target_stride) {
  constexpr int64_t kBatch = 64;
  const char* lines[kBatch];
  if (source.dtype == Dtype::Int8) {
    copy_integers(source, target, target_stride);
  } else if (source.column_stride == 1) {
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
