// Stands in for torch's header, and has the kernels take their AVX-512 branches on any x86 CPU.
#pragma once

#include <ATen/cpu/vec/functional_base.h>

using WideFloats = float __attribute__((vector_size(64)));
using WideWords = unsigned __attribute__((vector_size(64)));

inline WideFloats add_products_of_pairs(WideFloats sum, WideWords a, WideWords b) {
  const auto low = [](WideWords words) { return (WideFloats)(words << 16); };
  const auto high = [](WideWords words) { return (WideFloats)(words & 0xFFFF0000); };
  return sum + high(a) * high(b) + low(a) * low(b);
}

#define CPU_CAPABILITY_AVX512
#define __AVX512BF16__ 1
#define __m512bh WideWords
#define _mm512_dpbf16_ps add_products_of_pairs
#define asm(...)
