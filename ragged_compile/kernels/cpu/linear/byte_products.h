// The integer sums of one group of inputs, with whichever instructions the CPU turns out to have.
//
// Each is written out in assembly, so that one build serves the CPUs that have it and those that do
// not. All give the same sums: of the weights' unsigned bytes times the inputs' signed ones.
#pragma once

#include "quantise.h"

#if defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace ragged {
namespace {

enum class Dot { None, Vnni, Sdot, I8mm };

template <Dot dot>
using DotConstant = std::integral_constant<Dot, dot>;

// Calls body(DotConstant) for the best that this CPU has.
template <typename Body>
INLINE void with_best_dot(const Body& body) {
#if defined(RAGGED_AVX512) && !defined(RAGGED_NO_VNNI)
  if (__builtin_cpu_supports("avx512vnni")) return body(DotConstant<Dot::Vnni>());
#elif defined(__aarch64__)
#if defined(__APPLE__)
  const auto has = [](const char* name) {
    int found = 0;
    size_t size = sizeof(found);
    return !sysctlbyname(name, &found, &size, nullptr, 0) && found;
  };
  static const bool has_sdot = has("hw.optional.arm.FEAT_DotProd");
  static const bool has_i8mm = has("hw.optional.arm.FEAT_I8MM");
#else
  static const bool has_sdot = getauxval(AT_HWCAP) >> 20 & 1;
  static const bool has_i8mm = getauxval(AT_HWCAP2) >> 13 & 1;
#endif
  if (has_i8mm) return body(DotConstant<Dot::I8mm>());
  if (has_sdot) return body(DotConstant<Dot::Sdot>());
#endif
  body(DotConstant<Dot::None>());
}

// Without such an instruction, a product needs two more registers.
constexpr int64_t int8_tile_rows(Dot dot) { return dot == Dot::None ? kTileRows - 1 : kTileRows; }

#define ARM_PRODUCT(extension, instruction, sum, left, right)                            \
  asm(".arch armv8.2-a+fp16+dotprod" extension "\n" instruction " %0.4s, %1.16b, %2.16b" \
      : "+w"(sum)                                                                        \
      : "w"(left), "w"(right))

// sum += the four products of the bytes in each word. Under Sdot, the weights are signed too.
template <Dot dot>
INLINE Integers add_products(Integers sum, Register weights, Register inputs) {
  if constexpr (dot != Dot::None) {
#if defined(__aarch64__)
    if constexpr (dot == Dot::Sdot) ARM_PRODUCT("", "sdot", sum, weights, inputs);
    if constexpr (dot == Dot::I8mm) ARM_PRODUCT("+i8mm", "usdot", sum, weights, inputs);
#else
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
#endif
    return sum;
  }
#if defined(RAGGED_AVX512)
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs);
  sum += (Integers)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#elif defined(RAGGED_AVX2)
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs);
  sum += (Integers)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#else
  UNROLLED for (int i = 0; i < 4; ++i) {
    sum += (Integers)((Bits)weights >> 8 * i & 255) * ((Integers)((Bits)inputs << 24 - 8 * i) >> 24);
  }
#endif
  return held(Vec(sum)).bits();
}

// As an integer, since arithmetic on a float could change the bits of what looks like a NaN.
INLINE Register broadcast_word(const float* at) {
  return (Register)(Integers{} + *reinterpret_cast<const int32_t*>(at));
}

#if defined(__aarch64__)
// Each usmmla multiplies two outputs by two rows, over two words.
template <int rows, typename Fetch>
INLINE void sum_by_pairs(const float* a, int64_t a_row, const float* b, const Fetch& fetch,
                         Integers (&sums)[rows][kTileVectors]) {
  using Longs = int64_t __attribute__((vector_size(16)));
  constexpr int pairs = (rows + 1) / 2;
  Integers blocks[pairs][2 * kTileVectors] = {};
  _Pragma("GCC unroll 1") for (int k = 0; k < kGroupWords; k += 2, b += 2 * kTileColumns) {
    fetch(), fetch();
    Longs inputs[pairs];
    UNROLLED for (int i = 0; i < pairs; ++i) {
      const auto words = [&](int row) {
        return *reinterpret_cast<const int64_t*>(a + min(row, rows - 1) * a_row + k);
      };
      inputs[i] = Longs{words(2 * i), words(2 * i + 1)};
    }
    UNROLLED for (int j = 0; j < kTileVectors; ++j) {
      const Register first = vload(b + j * kLanes).lanes;
      const Register second = vload(b + kTileColumns + j * kLanes).lanes;
      const Register low = shuffle(first, second, [](int i) { return i % 2 * 4 + i / 2; });
      const Register high = shuffle(first, second, [](int i) { return i % 2 * 4 + i / 2 + 2; });
      UNROLLED for (int i = 0; i < pairs; ++i) {
        ARM_PRODUCT("+i8mm", "usmmla", blocks[i][2 * j], low, inputs[i]);
        ARM_PRODUCT("+i8mm", "usmmla", blocks[i][2 * j + 1], high, inputs[i]);
      }
    }
  }
  UNROLLED for (int i = 0; i < rows; ++i) {
    UNROLLED for (int j = 0; j < kTileVectors; ++j) {
      const auto low = (Register)blocks[i / 2][2 * j], high = (Register)blocks[i / 2][2 * j + 1];
      sums[i][j] = (Integers)(i % 2 ? shuffle(low, high, [](int n) { return 2 * n + 1; })
                                    : shuffle(low, high, [](int n) { return 2 * n; }));
    }
  }
}
#endif

// sums[i][j] = a[i] . b[j], over one group. `fetch` is called once for each word.
template <Dot dot, int rows, typename Fetch>
INLINE void sum_group(const float* a, int64_t a_row, const float* b, const Fetch& fetch,
                      Integers (&sums)[rows][kTileVectors]) {
#if defined(__aarch64__)
  if constexpr (dot == Dot::I8mm && rows > 1) return sum_by_pairs(a, a_row, b, fetch, sums);
#endif
  // Flipping a byte's top bit takes the zero point from it, so Sdot starts with what that removes.
  const Integers flip = Integers{} + (dot == Dot::Sdot ? int32_t(0x80808080) : 0);
  UNROLLED for (int i = 0; i < rows; ++i) {
    Integers removed = {};
    UNROLLED for (int k = 0; dot == Dot::Sdot && k < kGroupWords; k += kLanes) {
      removed = add_products<dot>(removed, (Register)flip, vload(a + i * a_row + k).lanes);
    }
    const int32_t start = -(removed[0] + removed[1] + removed[2] + removed[3]);
    UNROLLED for (int j = 0; j < kTileVectors; ++j) sums[i][j] = Integers{} + start;
  }
  _Pragma("GCC unroll 1") for (int k = 0; k < kGroupWords; ++k, ++a, b += kTileColumns) {
    fetch();
    Register columns[kTileVectors];
    UNROLLED for (int j = 0; j < kTileVectors; ++j) {
      columns[j] = (Register)(held(vload(b + j * kLanes)).bits() ^ flip);
    }
    UNROLLED for (int i = 0; i < rows; ++i) {
      const Register word = broadcast_word(a + i * a_row);
      UNROLLED for (int j = 0; j < kTileVectors; ++j) {
        sums[i][j] = add_products<dot>(sums[i][j], columns[j], word);
      }
    }
  }
}

}  // namespace
}  // namespace ragged
