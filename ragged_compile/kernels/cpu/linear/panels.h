// Puts operands into the layouts that the product tiles read: rows of words, and panels.
#pragma once

#include <sys/mman.h>

#include "../common/product.h"

namespace ragged {
namespace {

constexpr int64_t kHugePage = 2 << 20;
constexpr int64_t kFewestSlabWords = 1 << 15;  // a smaller copy is not worth a huge page
#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kSlabWords = 0;  // a slab would hide a read past the end of a copy
#else
constexpr int64_t kSlabWords = 8 * kHugePage / sizeof(float);
#endif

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

// Many checkpoints are bfloat16 values, whatever dtype they are loaded in. A narrow copy of such a
// weight loses nothing, and halves what there is to read. This looks at a sample.
bool may_be_narrow(const Matrix& weight, Dtype x_dtype) {
  if (uses_pairs(x_dtype)) return false;
  if (weight.dtype != Dtype::Float) return weight.dtype == Dtype::BFloat16;
  uint32_t bits = 0;
  for (int64_t k = 0; k < min<int64_t>(weight.columns, 8); ++k) {
    bits |= *reinterpret_cast<const uint32_t*>(weight.at(0, k));
  }
  return (bits & 0xFFFF) == 0;
}

// Returns whether nothing was lost.
bool narrow_panel(const float* panel, int64_t depth, float* target) {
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

void widen_panel(const float* narrow, int64_t depth, float* panel) {
  for (int64_t at = 0; at < depth * kTileColumns; at += 2 * kLanes) {
    vstore(panel + at, as_vec(load_narrow(narrow + at / 2, 0)));
    vstore(panel + at + kLanes, as_vec(load_narrow(narrow + at / 2, 1)));
  }
}

std::shared_ptr<float> allocate_pages(int64_t words) {
  const int64_t bytes = words * sizeof(float);
  float* memory = allocate(words, bytes >= kHugePage ? kHugePage : kCacheLine);
#ifdef MADV_HUGEPAGE
  if (bytes >= kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return {memory, [](float* start) { std::free(start); }};
}

// Huge pages stream faster, so small copies share a slab of them, which goes with its last copy.
std::shared_ptr<float> allocate_packed(int64_t words) {
  if (words < kFewestSlabWords || words > kSlabWords / 4) return allocate_pages(words);
  static thread_local std::weak_ptr<float> current;
  static thread_local int64_t used = 0;
  std::shared_ptr<float> slab = current.lock();
  if (!slab || used + words > kSlabWords) current = slab = allocate_pages(kSlabWords), used = 0;
  return {slab, slab.get() + std::exchange(used, used + words)};
}

// Gives no words if the weight does not fit in a narrow copy.
Packed pack_panels(const Matrix& weight, bool pairs, bool narrow) {
  const int64_t depth = count_words(weight.columns, pairs), whole = depth * kTileColumns;
  const int64_t panels = ceil_div(weight.rows, kTileColumns), size = narrow ? whole / 2 : whole;
  const auto words = allocate_packed(panels * size);
  std::atomic<bool> fits{true};
  in_parallel(panels, usable_threads(), [&](int64_t begin, int64_t end) {
    Buffer staging, wide;
    for (int64_t i = begin; i < end && fits; ++i) {
      const int64_t first = i * kTileColumns, count = min(kTileColumns, weight.rows - first);
      float *target = words.get() + i * size, *panel = narrow ? wide.reserve(whole) : target;
      if (count < kTileColumns) std::fill_n(panel, whole, 0.f);
      pack_panel(weight.block(first, 0, count, weight.columns), pairs, panel, staging);
      if (narrow && !narrow_panel(panel, depth, target)) fits = false;
    }
  });
  return fits ? Packed{words, narrow} : Packed{};
}

}  // namespace

Packed pack_weight(const Matrix& weight, Dtype x_dtype) {
  const bool pairs = uses_pairs(x_dtype);
  if (may_be_narrow(weight, x_dtype)) {
    if (Packed packed = pack_panels(weight, pairs, true); packed.words) return packed;
  }
  return pack_panels(weight, pairs, false);
}

}  // namespace ragged
