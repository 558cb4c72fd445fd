// The two products of attention for few queries. Keys and values are read once, wherever they lie
// and in their own dtype. Their widths are whole vectors.
#pragma once

#include "block.h"

namespace ragged {
namespace {

// One head of a block's keys or values.
struct BlockHead {
  const BlockRows* rows;
  int64_t offset, width;  // in elements
  Dtype dtype;

  template <typename T>
  const T* row(int64_t j) const {
    return reinterpret_cast<const T*>(rows->address[j]) + offset;
  }

  // Asks for some of the rows, to arrive while others are being multiplied.
  INLINE void prefetch(int64_t first, int64_t count) const {
    const int64_t bytes = size_of(dtype), last = min(first + count, rows->count);
    for (int64_t j = first; j < last; ++j) {
      ragged::prefetch(rows->address[j] + offset * bytes, width * bytes);
    }
  }
};

struct Operands {
  BlockHead key, value;
};

// Spreads the fetching of rows [next, end) over the steps of a product.
struct Fetcher {
  const Operands& operands;
  int64_t next, end, each = 0;

  void spread_over(int64_t steps) { each = ceil_div(end - next, steps); }
  INLINE void step() {
    operands.key.prefetch(next, min(each, end - next));
    operands.value.prefetch(next, min(each, end - next));
    next += each;
  }
};

// scores[i][j] = queries[i] . keys[j], for j in [begin, end).
template <typename T, int rows>
void score_tile(const float* queries, const BlockHead& keys, int64_t begin, int64_t end,
                float* scores, Fetcher& fetcher) {
  for (int64_t first = begin; first < end; first += kDotColumns) {
    fetcher.step();
    const T* key[kDotColumns];
  UNROLLED for (int j = 0; j < kDotColumns; ++j) key[j] = keys.row<T>(min(first + j, end - 1));
    const Dots<false, rows> dots(queries, keys.width, key, keys.width, [] {});
    UNROLLED for (int i = 0; i < rows; ++i) {
      std::memcpy(scores + i * kBlockKeys + first, dots.at[i], sizeof(dots.at[i]));
    }
  }
}

void score_in_place(const float* queries, int64_t rows, const BlockHead& keys, int64_t begin,
                    int64_t end, float* scores, Fetcher fetcher) {
  fetcher.spread_over(ceil_div(rows, kDotRows) * ceil_div(end - begin, kDotColumns));
  with_type(keys.dtype, [&]<typename T>(T) {
    for_tiles<kDotRows>(rows, [&](int64_t first, int64_t count) {
      with_constant<kDotRows>(count, [&](auto height) {
        score_tile<T, height()>(queries + first * keys.width, keys, begin, end,
                                scores + first * kBlockKeys, fetcher);
      });
    });
  });
}

constexpr int64_t kValueRun = 16;  // values multiplied between two steps of the fetcher

// sums[i] += weights[i][j] * values[j], for j in [begin, end), in some vectors from `column` on.
template <typename T, int rows, int vectors>
void value_tile(const float* weights, const BlockHead& values, int64_t begin, int64_t end,
                int64_t column, float* target, Fetcher& fetcher) {
  Register sums[rows][vectors];
  target += column;
  const int64_t width = values.width;
  UNROLLED for (int i = 0; i < rows; ++i) {
    UNROLLED for (int v = 0; v < vectors; ++v) {
      sums[i][v] = vload(target + i * width + v * kLanes).lanes;
    }
  }
  for (int64_t first = begin; first < end; first += kValueRun) {
    fetcher.step();
    for (int64_t j = first, last = min(first + kValueRun, end); j < last; ++j) {
      const T* value = values.row<T>(j) + column;
      Register parts[vectors];
      UNROLLED for (int v = 0; v < vectors; ++v) parts[v] = vload(value + v * kLanes).lanes;
      UNROLLED for (int i = 0; i < rows; ++i) {
        const Register weight = Vec(weights[i * kBlockKeys + j]).lanes;
        UNROLLED for (int v = 0; v < vectors; ++v) sums[i][v] += weight * parts[v];
      }
    }
  }
  UNROLLED for (int i = 0; i < rows; ++i) {
    UNROLLED for (int v = 0; v < vectors; ++v) {
      vstore(target + i * width + v * kLanes, sums[i][v]);
    }
  }
}

void add_values_in_place(const float* weights, int64_t rows, const BlockHead& values, int64_t begin,
                         int64_t end, float* sums, Fetcher fetcher) {
  const int64_t width = values.width, wide = width / kTileColumns * kTileColumns;
  const int64_t strips = wide / kTileColumns + (width - wide) / kLanes;
  fetcher.spread_over(ceil_div(rows, kTileRows) * strips * ceil_div(end - begin, kValueRun));
  with_type(values.dtype, [&]<typename T>(T) {
    for_tiles<kTileRows>(rows, [&](int64_t first, int64_t count) {
      with_constant<kTileRows>(count, [&](auto height) {
        for (int64_t column = 0; column < width; column += column < wide ? kTileColumns : kLanes) {
          const auto tile =
              column < wide ? value_tile<T, height(), kTileVectors> : value_tile<T, height(), 1>;
          tile(weights + first * kBlockKeys, values, begin, end, column, sums + first * width,
               fetcher);
        }
      });
    });
  });
}

}  // namespace
}  // namespace ragged
