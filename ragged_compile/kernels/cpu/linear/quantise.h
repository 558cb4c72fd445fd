// Floats to 8-bit integers, as ops/quantise.py defines it, in the layouts that the tiles read.
#pragma once

#include "panels.h"

namespace ragged {
namespace {

constexpr int64_t kGroup = 64;  // inputs that share a scale
constexpr int64_t kGroupWords = kGroup / 4, kGroupVectors = kGroup / kLanes;
constexpr int32_t kZeroPoint = 128;  // weights are stored unsigned, as the instructions want
constexpr float kLargest = 127, kLeastPeak = 0x1p-100f;

// Compared as integers, a NaN is the largest.
INLINE Vec larger_magnitude(Vec peak, Vec x) {
  const Integers a = peak.bits(), b = x.abs().bits();
  return Vec(a > b ? a : b);
}

template <int distance = kLanes / 2>
INLINE Vec largest_in_every_lane(Vec peak) {
  if constexpr (distance == 0) {
    return peak;
  } else {
    const Vec across = shuffle(peak.lanes, peak.lanes, [](int i) { return i ^ distance; });
    const Integers a = peak.bits(), b = across.bits();
    return largest_in_every_lane<distance / 2>(Vec(a > b ? a : b));
  }
}

struct Scale {
  Vec step, inverse;

  // An infinite peak gives a step of NaN, as NaN does.
  INLINE explicit Scale(Vec peak)
      : step(fmadd(peak, Vec(1 / kLargest), peak - peak)),
        inverse(Vec(kLargest) / clamp_min(peak, Vec(kLeastPeak))) {}

  // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits.
  INLINE Integers quantised(Vec x) const {
    const Vec shifter(12582912.f);
    return (Integers)((Bits)(held(x * inverse) + shifter).bits() - (Bits)shifter.bits());
  }
};

INLINE Vec to_floats(Integers values) { return __builtin_convertvector(values, Register); }

// Stores four vectors as bytes.
INLINE void store_bytes(const Integers* values, float* target) {
#if defined(RAGGED_AVX512)
  const auto halves = [&](int i) {
    return _mm512_packs_epi32((__m512i)values[i], (__m512i)values[i + 1]);
  };
  const Register words = (Register)_mm512_packs_epi16(halves(0), halves(2));
  vstore(target, shuffle(words, words, [](int i) { return i % 4 * 4 + i / 4; }));
#elif defined(RAGGED_AVX2)
  const auto halves = [&](int i) {
    return _mm256_packs_epi32((__m256i)values[i], (__m256i)values[i + 1]);
  };
  const Register words = (Register)_mm256_packs_epi16(halves(0), halves(2));
  vstore(target, shuffle(words, words, [](int i) { return i % 2 * 4 + i / 2; }));
#else
  int8_t* bytes = reinterpret_cast<int8_t*>(target);
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = values[i / kLanes][i % kLanes];
#endif
}

// A quantised row is its bytes, then the step of each group, then what the zero point adds to a
// product with it, negated.
struct RowLayout {
  int64_t groups, steps, offset, words;

  explicit RowLayout(int64_t inputs)
      : groups(ceil_div(inputs, kGroup)),
        steps(groups * kGroupWords),
        offset(steps + groups),
        words(round_up(offset + 1, kCacheLine / sizeof(float))) {}
};

// `x` is padded with zeros to whole groups. Without VNNI, two neighbouring products are added in
// 16 bits, with saturation. A scale that also covers the sum of each two inputs rules that out.
inline void quantise_row(const float* x, const RowLayout& layout, float* row) {
  Vec total(0.f);
  for (int64_t group = 0; group < layout.groups; ++group, x += kGroup) {
    Vec peak(0.f);
  UNROLLED for (int i = 0; i < kGroupVectors; ++i) {
      const Vec values = vload(x + i * kLanes);
      const Vec neighbours = shuffle(values.lanes, values.lanes, [](int j) { return j ^ 1; });
      peak = larger_magnitude(larger_magnitude(peak, values), values + neighbours);
    }
    const Scale scale(largest_in_every_lane(peak));
    Bits sum = {};
    UNROLLED for (int first = 0; first < kGroupVectors; first += 4) {
      Integers values[4];
      UNROLLED for (int i = 0; i < 4; ++i) {
        sum += (Bits)(values[i] = scale.quantised(vload(x + (first + i) * kLanes)));
      }
      store_bytes(values, row + group * kGroupWords + first / 4 * kLanes);
    }
    row[layout.steps + group] = scale.step.lanes[0];
    total = fmadd(to_floats((Integers)sum), scale.step, total);
  }
  row[layout.offset] = -kZeroPoint * sum_lanes(total);
}

// A panel is [word][output], with four inputs in each word, and then the step of each output.
// A weight that is integers already keeps them.
inline void quantise_panel(const float* wide, int64_t depth, bool is_integers, float* panel) {
  for (int64_t column = 0; column < kTileColumns; column += kLanes) {
    const auto at = [&](int64_t k) { return vload(wide + k * kTileColumns + column); };
    Vec peak(is_integers ? kLargest : 0.f);
    for (int64_t k = 0; k < depth && !is_integers; ++k) peak = larger_magnitude(peak, at(k));
    const Scale scale(peak);
    for (int64_t k = 0; k < depth; k += 4) {
      Bits word = {};
      UNROLLED for (int i = 0; i < 4; ++i) {
        word |= (((Bits)scale.quantised(at(k + i)) + kZeroPoint) & 255) << 8 * i;
      }
      vstore(panel + k / 4 * kTileColumns + column, Vec((Integers)word));
    }
    vstore(panel + depth / 4 * kTileColumns + column, scale.step);
  }
}

}  // namespace
}  // namespace ragged
