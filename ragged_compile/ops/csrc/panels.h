// Puts operands into the layouts that the product tiles read: rows of words, and panels.
#pragma once

#include <sys/mman.h>

#include "product.h"

namespace ragged {
namespace {

constexpr int64_t kHugePage = 2 << 20;

bool uses_pairs(Dtype x_dtype) { return kHasPairs && x_dtype == Dtype::BFloat16; }

int64_t count_words(int64_t inputs, bool pairs) { return pairs ? ceil_div(inputs, 2) : inputs; }

bool is_words(const Matrix& matrix, bool pairs) {
  if (matrix.column_stride != 1) return false;
  if (!pairs) return matrix.dtype == Dtype::Float;
  return matrix.dtype == Dtype::BFloat16 && matrix.columns % 2 == 0 && matrix.row_stride % 2 == 0 &&
         reinterpret_cast<uintptr_t>(matrix.data) % sizeof(float) == 0;
}

const float* words_at(const Matrix& matrix, int64_t row, int64_t column = 0) {
  return reinterpret_cast<const float*>(matrix.at(row, column));
}

// The words of a matrix that is_words, as if each were a float.
Matrix as_words(const Matrix& matrix, bool pairs) {
  if (!pairs) return matrix;
  return {matrix.data, Dtype::Float, matrix.rows, matrix.columns / 2, matrix.row_stride / 2, 1};
}

Matrix float_matrix(const float* data, int64_t rows, int64_t columns, int64_t stride) {
  return {reinterpret_cast<const char*>(data), Dtype::Float, rows, columns, stride, 1};
}

// Writes each row of `source` as words, padded with zeros to whole vectors.
void copy_as_words(const Matrix& source, bool pairs, float* target, int64_t stride) {
  if (!pairs) return copy_matrix(source, target, stride);
  constexpr int64_t kRows = 16, kColumns = 256;
  alignas(kCacheLine) float wide[kRows * kColumns];
  for (int64_t row = 0; row < source.rows; row += kRows) {
    for (int64_t column = 0; column < source.columns; column += kColumns) {
      const Matrix block = source.block(row, column, min(kRows, source.rows - row),
                                        min(kColumns, source.columns - column));
      copy_matrix(block, wide, kColumns);
      for (int64_t i = 0; i < block.rows; ++i) {
        store_row(wide + i * kColumns, round_up(block.columns, kLanes), 1.f,
                  reinterpret_cast<c10::BFloat16*>(target + (row + i) * stride + column / 2));
      }
    }
  }
}

// The panel of a bfloat16 weight that is stored transposed: each word pairs two of its columns.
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
void pack_panel(const Matrix& weight, bool pairs, float* panel, Buffer& staging) {
  if (pairs && weight.dtype == Dtype::BFloat16 && weight.row_stride == 1) {
    return interleave_columns(weight, reinterpret_cast<uint32_t*>(panel));
  }
  Matrix words = as_words(weight, pairs);
  if (pairs && !is_words(weight, pairs)) {
    const int64_t depth = count_words(weight.columns, pairs), stride = round_up(depth, kLanes);
    float* rows = staging.reserve(weight.rows * stride);
    copy_as_words(weight, pairs, rows, stride);
    words = float_matrix(rows, weight.rows, depth, stride);
  }
  copy_matrix(words.transposed(), panel, kTileColumns);
}

}  // namespace

std::shared_ptr<const float> pack_weight(const Matrix& weight, Dtype x_dtype) {
  const bool pairs = uses_pairs(x_dtype);
  const int64_t depth = count_words(weight.columns, pairs);
  const int64_t panels = ceil_div(weight.rows, kTileColumns);
  const int64_t words = panels * depth * kTileColumns, bytes = words * sizeof(float);
  float* packed = allocate(words, bytes >= kHugePage ? kHugePage : kCacheLine);
  std::shared_ptr<const float> owner(packed, [](float* memory) { std::free(memory); });
#ifdef MADV_HUGEPAGE
  if (bytes >= kHugePage) madvise(packed, bytes, MADV_HUGEPAGE);
#endif
  in_parallel(panels, usable_threads(), [&](int64_t begin, int64_t end) {
    Buffer staging;
    for (int64_t first = begin * kTileColumns; first < end * kTileColumns; first += kTileColumns) {
      const int64_t count = min(kTileColumns, weight.rows - first);
      pack_panel(weight.block(first, 0, count, weight.columns), pairs, packed + first * depth,
                 staging);
    }
  });
  return owner;
}

}  // namespace ragged
