// Included first, this has the kernels use the tiles of AVX-512, in plain vectors, on any x86 CPU.
#include <immintrin.h>

using WideFloats = float __attribute__((vector_size(64)));
using WideWords = unsigned __attribute__((vector_size(64)));

inline WideFloats add_products_of_pairs(WideFloats sum, WideWords a, WideWords b) {
  const auto low = [](WideWords words) { return (WideFloats)(words << 16); };
  const auto high = [](WideWords words) { return (WideFloats)(words & 0xFFFF0000); };
  return sum + high(a) * high(b) + low(a) * low(b);
}

#define RAGGED_LANES 16
#define __AVX512BF16__ 1
#define __m512bh WideWords
#define _mm512_dpbf16_ps add_products_of_pairs
