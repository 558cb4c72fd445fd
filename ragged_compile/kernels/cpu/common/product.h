// The register tiles behind every matrix product, in linear layers and in attention.
//
// Operands are 32-bit words: floats, or two bfloat16 (bf16x2) where the CPU multiplies those.
#pragma once

#include <array>
#include <utility>

#include "simd.h"

namespace ragged {

// A tile's sums fill three quarters of the vector registers.
constexpr int64_t kTileRows = 6;
#if RAGGED_LANES == 16 || defined(__aarch64__)
constexpr int64_t kTileVectors = 4;
#else
constexpr int64_t kTileVectors = 2;
#endif
constexpr int64_t kTileColumns = kTileVectors * kLanes;
constexpr int64_t kDotColumns = 4, kDotRows = kTileRows * kTileVectors / kDotColumns;

#if RAGGED_LANES == 16 && defined(__AVX512BF16__)
constexpr bool kHasBf16x2 = true;
INLINE Register multiply_bf16x2(Register a, Register b, Register sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#else
constexpr bool kHasBf16x2 = false;
Register multiply_bf16x2(Register a, Register b, Register sum);
#endif

template <bool bf16x2>
INLINE Register multiply_add(Register a, Register b, Register sum) {
  if constexpr (bf16x2) {
    return multiply_bf16x2(a, b, sum);
  } else {
    return a * b + sum;
  }
}

// c[i][j] = start[i][j] + sum over k of a[i][k] * b[k][j]
struct Product {
  const float* a;
  int64_t a_row, a_step = 1;
  const float* b;
  int64_t b_stride;
  int64_t depth;
  float* c;
  int64_t c_row;
  const float* start = nullptr;  // null for zeros
  int64_t start_row = 0;
  // Memory that the caller reads next, to fetch `ahead_step` bytes of at each step of the depth.
  // Where memory sets the pace, several runs of it are fetched at once, `ahead_gap` bytes apart:
  // one run alone does not fill the bandwidth.
  const char* ahead = nullptr;
  int64_t ahead_step = 0, ahead_gap = 0;
  int64_t c_step = 1;  // between the columns of `c` and `start`, in a dot tile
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

template <int runs>
INLINE void fetch_ahead(const char* ahead, int64_t gap) {
  UNROLLED for (int j = 0; j < runs; ++j) __builtin_prefetch(ahead + j * gap, 0, 3);
}

// What a tile asks memory for while it works.
enum class Prefetch {
  Nothing,
  L2,         // a line of `ahead` a step, the next tile's rows of `a`, and the destination
  Streaming,  // `ahead`, as fast as `b` is read
};

// Vector `j` of a row stored as bfloat16: each vector of words holds the upper halves of two.
INLINE Register load_bf16(const float* row, int j) {
  const Bits words = std::bit_cast<Bits>(vload(row + j / 2 * kLanes));
  return std::bit_cast<Register>(j % 2 ? words & 0xFFFF0000 : words << 16);
}

// Columns lie across the lanes, and each word of `a` is broadcast.
template <bool bf16x2, int rows, int vectors, Prefetch fetch, bool stored_as_bf16 = false>
void outer_tile(const Product& p) {
  Register sums[rows][vectors];
  UNROLLED for (int i = 0; i < rows; ++i) {
    UNROLLED for (int j = 0; j < vectors; ++j) {
      sums[i][j] = p.start ? vload(p.start + i * p.start_row + j * kLanes).lanes : Register{};
    }
  }
  const float *a = p.a, *b = p.b;
  const char* ahead = p.ahead;
  const int64_t a_row = p.a_row, a_step = p.a_step, b_stride = p.b_stride, step = p.ahead_step;
  const int64_t gap = p.ahead_gap;
  constexpr int runs = stored_as_bf16 ? vectors / 2 : vectors;
  const int64_t run = fetch == Prefetch::L2 ? kCacheLine / sizeof(float) : p.depth;
  for (int64_t left = p.depth; left > 0; left -= run) {
    if constexpr (fetch == Prefetch::L2) {
      UNROLLED for (int i = 0; i < rows; ++i) __builtin_prefetch(a + (rows + i) * a_row, 0, 2);
      if (const int64_t row = (left - 1) / run; row < rows) {
        prefetch(p.destination + row * p.destination_row, vectors * sizeof(Vec));
      }
    }
    for (int64_t k = min(left, run); k > 0; --k, a += a_step, b += b_stride, ahead += step) {
      if constexpr (fetch == Prefetch::L2) __builtin_prefetch(ahead, 0, 2);
      if constexpr (fetch == Prefetch::Streaming) fetch_ahead<runs>(ahead, gap);
      Register columns[vectors];
      UNROLLED for (int j = 0; j < vectors; ++j) {
        columns[j] = stored_as_bf16 ? load_bf16(b, j) : vload(b + j * kLanes).lanes;
      }
      UNROLLED for (int i = 0; i < rows; ++i) {
        const Register word = Vec(a[i * a_row]).lanes;
        UNROLLED for (int j = 0; j < vectors; ++j) {
          sums[i][j] = multiply_add<bf16x2>(word, columns[j], sums[i][j]);
        }
      }
    }
  }
  float* c = p.c;
  const int64_t c_row = p.c_row;
  UNROLLED for (int i = 0; i < rows; ++i) {
    UNROLLED for (int j = 0; j < vectors; ++j) {
      vstore(c + i * c_row + j * kLanes, sums[i][j]);
    }
  }
}

// One level of sum_each: each half of the result holds the lanes of `a` or `b`, added in pairs.
template <int lanes>
INLINE Register add_pairs(Register a, Register b) {
#if defined(RAGGED_AVX2)
  // Crossing the middle of a register is slow, so it is left to the last level.
  if (lanes == 2) return _mm256_permute2f128_ps(a, b, 0x20) + _mm256_permute2f128_ps(a, b, 0x31);
  return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xDD);
#else
  return shuffle(a, b, [](int i) { return 2 * i; }) + shuffle(a, b, [](int i) { return 2 * i + 1; });
#endif
}

// Writes the sum of the lanes of values[i] to totals[i], by adding neighbours level by level.
template <int count, int lanes = kLanes>
INLINE void sum_each(const Register* values, float* totals) {
  if constexpr (lanes == 1) {
    UNROLLED for (int i = 0; i < count; ++i) vstore(totals + i * kLanes, values[i]);
  } else {
    Register halved[(count + 1) / 2];
    UNROLLED for (int i = 0; i < count; i += 2) {
      halved[i / 2] = add_pairs<lanes>(values[i], values[min(i + 1, count - 1)]);
    }
    sum_each<(count + 1) / 2, lanes / 2>(halved, totals);
  }
}

// at[i][j] = the dot product of a[i] and b[j]. The depth lies across the lanes, which is how
// weights and keys are stored, and is a whole number of vectors.
template <bool bf16x2, int rows>
struct Dots {
  float at[round_up(rows * kDotColumns, kLanes) / kDotColumns][kDotColumns];

  template <typename T, typename AtEachStep>
  INLINE Dots(const float* a, int64_t a_row, const T* const* b, int64_t depth,
              const AtEachStep& at_each_step) {
    Register sums[rows * kDotColumns];
    UNROLLED for (Register& sum : sums) sum = Register{};
    for (int64_t k = 0; k < depth; k += kLanes) {
      at_each_step();
      Register words[rows];
      UNROLLED for (int i = 0; i < rows; ++i) {
        words[i] = held(vload(a + i * a_row + k)).lanes;
      }
      UNROLLED for (int j = 0; j < kDotColumns; ++j) {
        const Register column = held(vload(b[j] + k)).lanes;
        UNROLLED for (int i = 0; i < rows; ++i) {
          Register& sum = sums[i * kDotColumns + j];
          sum = multiply_add<bf16x2>(words[i], column, sum);
        }
      }
    }
    sum_each<rows * kDotColumns>(sums, at[0]);
  }
};

// A product whose `b` holds T and is read as b[j][k], and whose `start` is not null.
template <bool bf16x2, int rows, typename T>
void dot_tile(const Product& p) {
  const T* b[kDotColumns];
  UNROLLED for (int j = 0; j < kDotColumns; ++j) {
    b[j] = reinterpret_cast<const T*>(p.b) + j * p.b_stride;
  }
  const char* ahead = p.ahead;
  const int64_t step = p.ahead_step, gap = p.ahead_gap;
  const Dots<bf16x2, rows> dots(p.a, p.a_row, b, p.depth, [&] {
    fetch_ahead<kDotColumns>(ahead, gap);
    ahead += step;
  });
  UNROLLED for (int i = 0; i < rows; ++i) {
    UNROLLED for (int j = 0; j < kDotColumns; ++j) {
      p.c[i * p.c_row + j * p.c_step] = p.start[i * p.start_row + j * p.c_step] + dots.at[i][j];
    }
  }
}

// Calls body(first, count) for tiles of nearly equal height: a last tile of one or two rows would
// wait on its loads.
template <int64_t tallest, typename Body>
INLINE void for_tiles(int64_t rows, const Body& body) {
  const int64_t tiles = ceil_div(rows, tallest), low = rows / tiles, taller = rows % tiles;
  for (int64_t tile = 0, first = 0; tile < tiles; ++tile) {
    const int64_t count = low + (tile < taller);
    body(first, count);
    first += count;
  }
}

// Calls `body` with `count`, which lies in [1, limit], as a constant.
template <int limit, typename Body>
INLINE void with_constant(int64_t count, const Body& body) {
  if constexpr (limit > 1) {
    if (count < limit) return with_constant<limit - 1>(count, body);
  }
  body(std::integral_constant<int, limit>());
}

using Tile = void (*)(const Product&);

template <bool bf16x2>
inline Tile find_outer_tile(int64_t rows, int64_t vectors) {
  static constexpr auto tiles = []<int... n>(std::integer_sequence<int, n...>) {
    return std::array<Tile, sizeof...(n)>{
        outer_tile<bf16x2, n / kTileVectors + 1, n % kTileVectors + 1, Prefetch::Nothing>...};
  }(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  return tiles[(rows - 1) * kTileVectors + vectors - 1];
}

template <bool bf16x2, Prefetch fetch, bool stored_as_bf16 = false>
inline Tile find_wide_tile(int64_t rows) {
  static constexpr auto tiles = []<int... n>(std::integer_sequence<int, n...>) {
    return std::array<Tile, sizeof...(n)>{
        outer_tile<bf16x2, n + 1, kTileVectors, fetch, stored_as_bf16>...};
  }(std::make_integer_sequence<int, kTileRows>());
  return tiles[rows - 1];
}

template <bool bf16x2>
inline Tile find_dot_tile(int64_t rows, Dtype b_dtype) {
  Tile tile = nullptr;
  with_type(b_dtype, [&]<typename T>(T) {
    using Word = std::conditional_t<bf16x2, float, T>;
    with_constant<kDotRows>(rows, [&](auto height) { tile = dot_tile<bf16x2, height(), Word>; });
  });
  return tile;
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
