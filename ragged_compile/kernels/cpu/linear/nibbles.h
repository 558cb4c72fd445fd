// Int8 weights that are stored in four bits, as ops/quantise.py defines it.
//
// Each run of 32 bytes of an output lies on 16 evenly spaced levels. Three vector ops turn nibbles
// back into those bytes, so the int8 tiles serve as they are.
#pragma once

#include "quantise.h"

namespace ragged {
namespace {

// For each output, a group is a word with the gap and the first level of its two runs, and then
// eight words. Those have the first run in their low nibbles, and the second in their high ones.
constexpr int64_t kRunWords = kGroupWords / 2, kNibbleGroupWords = 1 + kRunWords;

inline bool takes_four_bits(const Matrix& weight) {
  const bool is_head = weight.rows >= 20000 && weight.rows > 7 * weight.columns;
  return weight.dtype != Dtype::Int8 && weight.rows >= 128 && !is_head &&
         weight.columns <= 2 * weight.rows;
}

inline int64_t panel_words(int64_t inputs, bool has_nibbles) {
  const int64_t each = has_nibbles ? kNibbleGroupWords : kGroupWords;
  return (ceil_div(inputs, kGroup) * each + 1) * kTileColumns;
}

// The floats here are small integers, so every step is exact.
inline void fit_run(const float* bytes, int half, float* group) {
  const auto floor_of = [](Vec x) { return to_floats(__builtin_convertvector(x.lanes, Integers)); };
  Vec values[4 * kRunWords], low(255.f), high(0.f);
  for (int i = 0; i < 4 * kRunWords; ++i) {
    values[i] = to_floats(vload(bytes + i / 4 * kTileColumns).bits() >> i % 4 * 8 & 255);
    low = clamp_max(low, values[i]), high = clamp_min(high, values[i]);
  }
  const auto level_of = [&](Vec value, Vec start, Vec inverse) {
    return floor_of(clamp_max(clamp_min((value - start) * inverse, Vec(0.f)), Vec(15.f)));
  };
  const auto start_of = [](Vec first, Vec gap) { return first - gap * Vec(0.5f) - Vec(0.25f); };
  Vec least(kInfinity), best_gap(1.f), best_first(0.f);
  for (const float wider : {-1.f, 0.f, 1.f}) {
    Vec gap = floor_of((high - low + Vec(7.5f)) * Vec(1.f / 15)) + Vec(wider);
    gap = clamp_max(clamp_min(gap, Vec(1.f)), Vec(17.f));
    for (const float shift : {-2.f, -1.f, 0.f, 1.f, 2.f}) {
      Vec first = (low + high + Vec(1.f)) * Vec(0.5f) + gap * Vec((shift - 30) / 4);
      first = clamp_max(floor_of(clamp_min(first, Vec(0.f))), Vec(255.f) - gap * Vec(15.f));
      const Vec start = start_of(first, gap), inverse = Vec(1.f) / gap;
      Vec error(0.f);
      for (const Vec& value : values) {
        const Vec miss = fmadd(level_of(value, start, inverse), gap, first - value);
        error = fmadd(miss, miss, error);
      }
      const Vec wins = error < least;
      least = where(wins, error, least);
      best_gap = where(wins, gap, best_gap), best_first = where(wins, first, best_first);
    }
  }
  const auto put = [&](int64_t word, Vec value, int shift) {
    float* at = group + word * kTileColumns;
    vstore(at, vload(at) | Vec((Integers)(__builtin_convertvector(value.lanes, Bits) << shift)));
  };
  put(0, best_gap, 16 * half), put(0, best_first, 16 * half + 8);
  const Vec start = start_of(best_first, best_gap), inverse = Vec(1.f) / best_gap;
  for (int i = 0; i < 4 * kRunWords; ++i) {
    put(1 + i / 4, level_of(values[i], start, inverse), i % 4 * 8 + 4 * half);
  }
}

inline void store_as_nibbles(const float* panel, int64_t groups, float* target) {
  std::fill_n(target, groups * kNibbleGroupWords * kTileColumns, 0.f);
  for (; groups > 0; --groups, target += kNibbleGroupWords * kTileColumns) {
    for (int half = 0; half < 2; ++half, panel += kRunWords * kTileColumns) {
      for (int64_t j = 0; j < kTileColumns; j += kLanes) fit_run(panel + j, half, target + j);
    }
  }
  std::copy_n(panel, kTileColumns, target);
}

// byte = nibble * gap + first. No byte overflows, so one product serves two.
INLINE void widen_group(const float* group, float* bytes) {
  using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));
  UNROLLED for (int j = 0; j < kTileColumns; j += kLanes) {
    const Bits levels = (Bits)vload(group + j).bits();
    const Bits both[] = {levels & 0xFFFF | levels << 16, levels & 0xFFFF0000 | levels >> 16};
    UNROLLED for (int half = 0; half < 2; ++half) {
      const Shorts gap = (Shorts)both[half] & 255;
      const Shorts first = (Shorts)both[half] & 0xFF00 | (Shorts)both[half] >> 8;
      UNROLLED for (int k = 0; k < kRunWords; ++k) {
        const Shorts nibbles = (Shorts)vload(group + (1 + k) * kTileColumns + j).bits() >> 4 * half;
        vstore(bytes + (half * kRunWords + k) * kTileColumns + j,
               Vec((Integers)((nibbles & 0x0F0F) * gap + first)));
      }
    }
  }
}

inline const float* widen_nibbles(const float* panel, int64_t groups, Buffer& buffer) {
  float* bytes = buffer.reserve(panel_words(groups * kGroup, false));
  for (int64_t i = 0; i < groups; ++i, panel += kNibbleGroupWords * kTileColumns) {
    widen_group(panel, bytes + i * kGroupWords * kTileColumns);
  }
  std::copy_n(panel, kTileColumns, bytes + groups * kGroupWords * kTileColumns);
  return bytes;
}

Prepacked quantise_weight(const Matrix& weight, bool has_nibbles) {
  const int64_t depth = round_up(weight.columns, kGroup), size = panel_words(depth, has_nibbles);
  const int64_t panels = ceil_div(weight.rows, kTileColumns);
  const std::shared_ptr<float> words = allocate_prepacked(panels * size);
  in_parallel(panels, usable_threads(), [&](int64_t begin, int64_t end) {
    Buffer buffer, staging;
    float* wide = buffer.reserve(depth * kTileColumns);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i * kTileColumns, count = min(kTileColumns, weight.rows - first);
      std::fill_n(wide, depth * kTileColumns, 0.f);
      copy_matrix(weight.block(first, 0, count, weight.columns).transposed(), wide, kTileColumns);
      float* target = words.get() + i * size;
      float* bytes = has_nibbles ? staging.reserve(panel_words(depth, false)) : target;
      quantise_panel(wide, depth, weight.dtype == Dtype::Int8, bytes);
      if (has_nibbles) store_as_nibbles(bytes, depth / kGroup, target);
    }
  });
  return {.words = words, .has_nibbles = has_nibbles};
}

}  // namespace
}  // namespace ragged
