// The register tiles behind every matrix product, in linear layers and in attention.
//
// Operands are 32-bit words: floats, or pairs of bfloat16 where the CPU multiplies those directly.
#pragma once

#include <array>
#include <bit>
#include <utility>

#include "simd.h"

namespace ragged {

// A tile's sums fill three quarters of the vector registers.
constexpr int64_t kTileRows = 6;
#if defined(CPU_CAPABILITY_AVX512) || defined(__aarch64__)
constexpr int64_t kTileVectors = 4;
#else
constexpr int64_t kTileVectors = 2;
#endif
constexpr int64_t kTileColumns = kTileVectors * kLanes;

// A Vec without the constructor, which would clear each array of sums in memory first.
using Register = float __attribute__((vector_size(sizeof(Vec))));

INLINE Register as_register(Vec values) { return std::bit_cast<Register>(values); }
INLINE Vec as_vec(Register values) { return std::bit_cast<Vec>(values); }

#if defined(CPU_CAPABILITY_AVX512) && defined(__AVX512BF16__)
constexpr bool kHasPairs = true;
INLINE Register multiply_pairs(Register a, Register b, Register sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#else
constexpr bool kHasPairs = false;
Register multiply_pairs(Register a, Register b, Register sum);
#endif

template <bool pairs>
INLINE Register multiply_add(Register a, Register b, Register sum) {
  if constexpr (pairs) {
    return multiply_pairs(a, b, sum);
  } else {
    return a * b + sum;
  }
}

// c[i][j] = start[i][j] + sum over k of a[i][k] * b[k][j]
struct Product {
  const float* a;
  int64_t a_row, a_step;
  const float* b;
  int64_t b_stride;
  int64_t depth;
  float* c;
  int64_t c_row;
  const float* start = nullptr;  // null for zeros
  int64_t start_row = 0;
  // Memory that the caller reads next, to fetch `ahead_step` bytes of at each step of the depth.
  const char* ahead = nullptr;
  int64_t ahead_step = 0;
  // Where the caller writes the finished rows, and the bytes between them.
  const char* destination = nullptr;
  int64_t destination_row = 0;

  // From here on, add to c.
  void accumulate() { start = c, start_row = c_row; }

  void skip_rows(int64_t rows) {
    a += rows * a_row;
    c += rows * c_row;
    destination += rows * destination_row;
    if (start) start += rows * start_row;
  }
  void skip_columns(int64_t columns, int64_t b_words) {
    b += b_words;
    c += columns;
    if (start) start += columns;
  }
};

// Where memory sets the pace, a step fetches as many vectors as it reads, right into L1.
INLINE void fetch_ahead(const char* ahead, int64_t gap) {
  UNROLLED for (int j = 0; j < kTileVectors; ++j) __builtin_prefetch(ahead + j * gap, 0, 3);
}

// What a tile asks memory for while it works.
enum class Fetch {
  Nothing,
  Trickle,  // a line of `ahead` a step, the next tile's rows of `a`, and the destination
  Flood,    // `ahead`, as fast as `b` is read
};

// Columns lie across the lanes, and each word of `a` is broadcast.
template <bool pairs, int rows, int vectors, Fetch fetch>
void outer_tile(const Product& p) {
  Register sums[rows][vectors];
  UNROLLED for (int i = 0; i < rows; ++i) {
    UNROLLED for (int j = 0; j < vectors; ++j) {
      sums[i][j] = p.start ? as_register(vload(p.start + i * p.start_row + j * kLanes)) : Register{};
    }
  }
  const float *a = p.a, *b = p.b;
  const char* ahead = p.ahead;
  const int64_t a_row = p.a_row, a_step = p.a_step, b_stride = p.b_stride, step = p.ahead_step;
  const int64_t gap = min<int64_t>(step / kTileVectors, sizeof(Vec));
  const int64_t run = fetch == Fetch::Trickle ? kCacheLine / sizeof(float) : p.depth;
  for (int64_t left = p.depth; left > 0; left -= run) {
    if constexpr (fetch == Fetch::Trickle) {
      UNROLLED for (int i = 0; i < rows; ++i) __builtin_prefetch(a + (rows + i) * a_row, 0, 2);
      if (const int64_t row = (left - 1) / run; row < rows) {
        prefetch(p.destination + row * p.destination_row, vectors * sizeof(Vec));
      }
    }
    for (int64_t k = min(left, run); k > 0; --k, a += a_step, b += b_stride, ahead += step) {
      if constexpr (fetch == Fetch::Trickle) __builtin_prefetch(ahead, 0, 2);
      if constexpr (fetch == Fetch::Flood) fetch_ahead(ahead, gap);
      Register columns[vectors];
      UNROLLED for (int j = 0; j < vectors; ++j) columns[j] = as_register(vload(b + j * kLanes));
      UNROLLED for (int i = 0; i < rows; ++i) {
        const Register word = as_register(Vec(a[i * a_row]));
        UNROLLED for (int j = 0; j < vectors; ++j) {
          sums[i][j] = multiply_add<pairs>(word, columns[j], sums[i][j]);
        }
      }
    }
  }
  float* c = p.c;
  const int64_t c_row = p.c_row;
  UNROLLED for (int i = 0; i < rows; ++i) {
    UNROLLED for (int j = 0; j < vectors; ++j) vstore(c + i * c_row + j * kLanes, as_vec(sums[i][j]));
  }
}

// Writes the sum of the lanes of values[i] to totals[i], by adding neighbours level by level.
template <int count, int lanes = kLanes>
INLINE void sum_each(const Register* values, float* totals) {
  if constexpr (lanes == 1) {
    UNROLLED for (int i = 0; i < count; ++i) vstore(totals + i * kLanes, as_vec(values[i]));
  } else {
    Register halved[(count + 1) / 2];
    UNROLLED for (int i = 0; i < count; i += 2) {
      const auto [even, odd] = at::vec::deinterleave2(as_vec(values[i]), as_vec(values[min(i + 1, count - 1)]));
      halved[i / 2] = as_register(even + odd);
    }
    sum_each<(count + 1) / 2, lanes / 2>(halved, totals);
  }
}

// The depth lies across the lanes, so `b` is read as b[j][k], which is how weights are stored.
// The depth is a whole number of vectors, and `start` is not null.
template <bool pairs, int rows>
void dot_tile(const Product& p) {
  constexpr int columns = kTileVectors;
  Register sums[rows * columns];
  UNROLLED for (int i = 0; i < rows * columns; ++i) sums[i] = Register{};
  const float *a = p.a, *b = p.b;
  const char* ahead = p.ahead;
  const int64_t a_row = p.a_row, b_stride = p.b_stride, step = p.ahead_step;
  for (int64_t left = p.depth; left > 0; left -= kLanes, a += kLanes, b += kLanes, ahead += step) {
    fetch_ahead(ahead, step / columns);
    Register weights[columns];
    UNROLLED for (int j = 0; j < columns; ++j) {
      weights[j] = as_register(vload(b + j * b_stride));
    }
    UNROLLED for (int i = 0; i < rows; ++i) {
      Register words = as_register(vload(a + i * a_row));
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
      // Left alone, the compiler loads these words again for every column.
      asm("" : "+v"(words));
#endif
      UNROLLED for (int j = 0; j < columns; ++j) {
        sums[i * columns + j] = multiply_add<pairs>(words, weights[j], sums[i * columns + j]);
      }
    }
  }
  float totals[round_up(rows * columns, kLanes)];
  sum_each<rows * columns>(sums, totals);
  UNROLLED for (int i = 0; i < rows; ++i) {
    float row[columns];
    UNROLLED for (int j = 0; j < columns; ++j) row[j] = p.start[i * p.start_row + j];
    UNROLLED for (int j = 0; j < columns; ++j) p.c[i * p.c_row + j] = row[j] + totals[i * columns + j];
  }
}

using Tile = void (*)(const Product&);

template <bool pairs>
inline Tile find_outer_tile(int64_t rows, int64_t vectors) {
  static constexpr auto tiles = []<int... n>(std::integer_sequence<int, n...>) {
    return std::array<Tile, sizeof...(n)>{
        outer_tile<pairs, n / kTileVectors + 1, n % kTileVectors + 1, Fetch::Nothing>...};
  }(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  return tiles[(rows - 1) * kTileVectors + vectors - 1];
}

template <bool pairs, Fetch fetch>
inline Tile find_wide_tile(int64_t rows) {
  static constexpr auto tiles = []<int... n>(std::integer_sequence<int, n...>) {
    return std::array<Tile, sizeof...(n)>{outer_tile<pairs, n + 1, kTileVectors, fetch>...};
  }(std::make_integer_sequence<int, kTileRows>());
  return tiles[rows - 1];
}

template <bool pairs>
inline Tile find_dot_tile(int64_t rows) {
  static constexpr auto tiles = []<int... n>(std::integer_sequence<int, n...>) {
    return std::array<Tile, sizeof...(n)>{dot_tile<pairs, n + 1>...};
  }(std::make_integer_sequence<int, kTileRows>());
  return tiles[rows - 1];
}

// A product of floats, of any size. The columns of `b` and `c` are padded to whole vectors.
inline void multiply(Product product, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row += kTileRows) {
    if (row) product.skip_rows(kTileRows);
    Product tile = product;
    for (int64_t column = 0; column < columns; column += kTileColumns) {
      if (column) tile.skip_columns(kTileColumns, kTileColumns);
      const int64_t vectors = min(kTileVectors, ceil_div(columns - column, kLanes));
      find_outer_tile<false>(min(kTileRows, rows - row), vectors)(tile);
    }
  }
}

}  // namespace ragged
