// Puts operands into the layouts that the product tiles read: rows of words, and panels.
#pragma once

#include "../common/product.h"
#include "slabs.h"

namespace ragged {
namespace {

int64_t count_words(int64_t inputs, bool bf16x2) { return bf16x2 ? ceil_div(inputs, 2) : inputs; }

bool is_words(const Matrix& matrix, bool bf16x2) {
  if (matrix.column_stride != 1) return false;
  if (!bf16x2) return matrix.dtype == Dtype::Float;
  return matrix.dtype == Dtype::BFloat16 && matrix.columns % 2 == 0 && matrix.row_stride % 2 == 0 &&
         reinterpret_cast<uintptr_t>(matrix.data) % sizeof(float) == 0;
}

const float* words_at(const Matrix& matrix, int64_t row, int64_t column = 0) {
  return reinterpret_cast<const float*>(matrix.at(row, column));
}

// The words of a matrix that is_words, as if each were a float.
Matrix as_words(const Matrix& matrix, bool bf16x2) {
  if (!bf16x2) return matrix;
  return row_major(matrix.data, Dtype::Float, matrix.rows, matrix.columns / 2,
                   matrix.row_stride / 2);
}

// Writes each row of `source` as words, padded with zeros to whole vectors.
void copy_as_words(const Matrix& source, bool bf16x2, float* target, int64_t stride) {
  if (!bf16x2) return copy_matrix(source, target, stride);
  constexpr int64_t kRows = 16, kColumns = 256;
  alignas(kCacheLine) float wide[kRows * kColumns];
  for (int64_t row = 0; row < source.rows; row += kRows) {
    for (int64_t column = 0; column < source.columns; column += kColumns) {
      const Matrix block = source.block(row, column, min(kRows, source.rows - row),
                                        min(kColumns, source.columns - column));
      copy_matrix(block, wide, kColumns);
      for (int64_t i = 0; i < block.rows; ++i) {
        store_row(wide + i * kColumns, round_up(block.columns, kLanes), 1.f,
                  reinterpret_cast<BFloat16*>(target + (row + i) * stride + column / 2));
      }
    }
  }
}

// The panel of a bfloat16 weight that is stored transposed: each word joins two of its columns.
void interleave_columns(const Matrix& weight, uint32_t* panel) {
  static constexpr uint16_t kZeros[kTileColumns] = {};
  const auto column = [&](int64_t k) {
    return k < weight.columns ? reinterpret_cast<const uint16_t*>(weight.at(0, k)) : kZeros;
  };
  for (int64_t k = 0; k < weight.columns; k += 2, panel += kTileColumns) {
    const uint16_t *low = column(k), *high = column(k + 1);
    for (int64_t j = 0; j < weight.rows; ++j) panel[j] = low[j] | uint32_t{high[j]} << 16;
    std::fill(panel + weight.rows, panel + kTileColumns, 0);
  }
}

// panel[word][output], for at most kTileColumns outputs.
void fill_panel(const Matrix& weight, bool bf16x2, float* panel, Buffer& staging) {
  if (bf16x2 && weight.dtype == Dtype::BFloat16 && weight.row_stride == 1) {
    return interleave_columns(weight, reinterpret_cast<uint32_t*>(panel));
  }
  Matrix words = as_words(weight, bf16x2);
  if (bf16x2 && !is_words(weight, bf16x2)) {
    const int64_t depth = count_words(weight.columns, bf16x2), stride = round_up(depth, kLanes);
    float* rows = staging.reserve(weight.rows * stride);
    copy_as_words(weight, bf16x2, rows, stride);
    words = row_major(rows, Dtype::Float, weight.rows, depth, stride);
  }
  copy_matrix(words.transposed(), panel, kTileColumns);
}

// Many checkpoints are bfloat16 values, whatever dtype they are loaded in. Storing such a weight
// as bfloat16 loses nothing, and halves what there is to read. This looks at a sample.
bool may_fit_bf16(const Matrix& weight) {
  if (weight.dtype != Dtype::Float) return weight.dtype != Dtype::Half;
  uint32_t bits = 0;
  for (int64_t k = 0; k < min<int64_t>(weight.columns, 8); ++k) {
    bits |= *reinterpret_cast<const uint32_t*>(weight.at(0, k));
  }
  return (bits & 0xFFFF) == 0;
}

// Returns whether nothing was lost.
bool store_as_bf16(const float* panel, int64_t depth, float* target) {
  Bits all = {};
  for (int64_t at = 0; at < depth * kTileColumns; at += 2 * kLanes) {
    const Bits even = std::bit_cast<Bits>(vload(panel + at));
    const Bits odd = std::bit_cast<Bits>(vload(panel + at + kLanes));
    vstore(target + at / 2, std::bit_cast<Vec>(even >> 16 | odd));
    all |= even | odd;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    if (all[lane] & 0xFFFF) return false;
  }
  return true;
}

void round_to_bf16(float* values, int64_t count) {
  for (float* at = values; at < values + count; at += kLanes) {
    vstore(at, BFloat16::widen(BFloat16::narrow(vload(at).lanes)));
  }
}

void widen_panel(const float* stored, int64_t depth, float* panel) {
  for (int64_t at = 0; at < depth * kTileColumns; at += 2 * kLanes) {
    vstore(panel + at, load_bf16(stored + at / 2, 0));
    vstore(panel + at + kLanes, load_bf16(stored + at / 2, 1));
  }
}

// Gives no words if the weight is to be stored as bfloat16 and does not fit.
Prepacked prepack_panels(const Matrix& weight, Arithmetic::Kind kind, bool stored_as_bf16) {
  const bool bf16x2 = kind == Arithmetic::Bf16x2;
  const int64_t depth = count_words(weight.columns, bf16x2), whole = depth * kTileColumns;
  const int64_t panels = ceil_div(weight.rows, kTileColumns);
  const int64_t size = stored_as_bf16 ? whole / 2 : whole;
  const std::shared_ptr<float> words = allocate_prepacked(panels * size);
  std::atomic<bool> fits{true};
  in_parallel(panels, usable_threads(), [&](int64_t begin, int64_t end) {
    Buffer staging, wide;
    for (int64_t i = begin; i < end && fits; ++i) {
      const int64_t first = i * kTileColumns, count = min(kTileColumns, weight.rows - first);
      float* target = words.get() + i * size;
      float* panel = stored_as_bf16 ? wide.reserve(whole) : target;
      if (count < kTileColumns) std::fill_n(panel, whole, 0.f);
      fill_panel(weight.block(first, 0, count, weight.columns), bf16x2, panel, staging);
      if (kind == Arithmetic::RoundedFloats) round_to_bf16(panel, whole);
      if (stored_as_bf16 && !store_as_bf16(panel, depth, target)) fits = false;
    }
  });
  return fits ? Prepacked{.words = words, .stored_as_bf16 = stored_as_bf16} : Prepacked{};
}

// target = first * second, or `first` where there is no second.
void write_rows(const float* first, const float* second, int64_t stride, const Matrix& target) {
  with_type(target.dtype, [&]<typename T>(T) {
    T* to = reinterpret_cast<T*>(const_cast<char*>(target.data));
    const int64_t rows = target.rows, width = target.columns, to_stride = target.row_stride;
    for (int64_t i = 0, at = 0; i < rows; ++i, at += stride, to += to_stride) {
      for_vectors(width, [=](int64_t j, int64_t lanes) {
        const Vec result = vload(first + at + j);
        vstore(to + j, second ? result * vload(second + at + j) : result, lanes);
      });
    }
  });
}

// Part of a projection's bias, or zeros, padded with zeros to `padded` floats.
void copy_bias(const Projection& projection, int64_t first, int64_t count, float* target,
               int64_t padded) {
  std::fill_n(target, padded, 0.f);
  if (projection.bias.data) copy_matrix(projection.bias.block(0, first, 1, count), target, padded);
}

// Some outputs of one projection.
struct Strip {
  const Projection* projection;  // under `gated`, the first of the two
  int64_t first, count;          // among the projection's outputs
  int64_t column;                // in the result
};

}  // namespace
}  // namespace ragged
