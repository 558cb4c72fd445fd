// The hash that decides which elements dropout keeps. ops/dropout.py has the formula.
#pragma once

#include "simd.h"

namespace ragged {

INLINE uint32_t mix(uint32_t word) {
  word = (word ^ word >> 16) * 0x21F0AAADu;
  word = (word ^ word >> 15) * 0x735A2D97u;
  return word ^ word >> 15;
}

class Dropout {
 public:
  explicit Dropout(double rate)
      : threshold_(rate * (1 << 24)), kept_(rate < 1 ? 1 / (1 - rate) : 0) {}

  INLINE float factor(uint32_t stream, uint32_t column) const {
    return static_cast<int32_t>(mix(stream ^ mix(column)) >> 8) >= threshold_ ? kept_ : 0.f;
  }

 private:
  int32_t threshold_;
  float kept_;
};

}  // namespace ragged
