// One register of floats, and its loads and stores in each dtype.
//
// The compiler's own vector types serve every instruction set. An intrinsic stands only where they
// have no such operation, or compile it badly.
#pragma once

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define UNROLLED _Pragma("GCC unroll 32")
#define INLINE inline __attribute__((always_inline))

// The tests set the lanes themselves, to run the tiles of AVX-512 on a CPU that lacks it.
#if defined(RAGGED_LANES)
#elif defined(__AVX512BW__) && defined(__AVX512VL__)
#define RAGGED_AVX512
#define RAGGED_LANES 16
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define RAGGED_AVX2
#define RAGGED_LANES 8
#else
#define RAGGED_LANES 4
#endif

namespace ragged {

constexpr int64_t kLanes = RAGGED_LANES;

using Register = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));
using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));

template <typename Vector, typename Lane, int... i>
INLINE Vector from_lanes(const Lane& lane, std::integer_sequence<int, i...>) {
  return Vector{lane(i)...};
}

template <typename Pick, int... i>
INLINE Register shuffle(Register a, Register b, Pick, std::integer_sequence<int, i...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick()(i)...);
#else
  constexpr Integers places = {Pick()(i)...};
  return __builtin_shuffle(a, b, places);
#endif
}

constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

// result[i] = concatenate(a, b)[pick(i)]
template <typename Pick>
INLINE Register shuffle(Register a, Register b, Pick pick) {
  return shuffle(a, b, pick, kEachLane);
}

// A comparison gives a mask: each lane has all of its bits set, or none.
struct Vec {
  Register lanes;

  Vec() = default;
  INLINE Vec(Register values) : lanes(values) {}
  INLINE explicit Vec(Integers bits) : lanes(std::bit_cast<Register>(bits)) {}
  INLINE explicit Vec(float value) : lanes(value - Register{}) {}

  INLINE Integers bits() const { return std::bit_cast<Integers>(lanes); }
  INLINE Vec abs() const { return Vec(bits() & 0x7FFFFFFF); }

  INLINE friend Vec operator+(Vec a, Vec b) { return a.lanes + b.lanes; }
  INLINE friend Vec operator-(Vec a, Vec b) { return a.lanes - b.lanes; }
  INLINE friend Vec operator*(Vec a, Vec b) { return a.lanes * b.lanes; }
  INLINE friend Vec operator/(Vec a, Vec b) { return a.lanes / b.lanes; }
  INLINE friend Vec operator&(Vec a, Vec b) { return Vec(a.bits() & b.bits()); }
  INLINE friend Vec operator|(Vec a, Vec b) { return Vec(a.bits() | b.bits()); }
  INLINE friend Vec operator~(Vec a) { return Vec(~a.bits()); }
  INLINE friend Vec operator<(Vec a, Vec b) { return Vec(a.lanes < b.lanes); }
  INLINE friend Vec operator<=(Vec a, Vec b) { return Vec(a.lanes <= b.lanes); }
};

INLINE Vec first_lanes(int64_t count) {
  const Integers places = from_lanes<Integers>([](int i) { return i; }, kEachLane);
  return Vec(places < static_cast<int32_t>(count));
}

INLINE Vec where(Vec mask, Vec a, Vec b) { return mask.bits() < 0 ? a.lanes : b.lanes; }

INLINE bool any(Vec mask) {
#if defined(RAGGED_AVX512)
  return _mm512_test_epi32_mask((__m512i)mask.lanes, (__m512i)mask.lanes);
#elif defined(RAGGED_AVX2)
  return _mm256_movemask_ps(mask.lanes);
#else
  int32_t found = 0;
  UNROLLED for (int i = 0; i < kLanes; ++i) found |= mask.bits()[i];
  return found;
#endif
}

// The build lets the compiler fuse the two steps.
INLINE Vec fmadd(Vec a, Vec b, Vec c) { return a * b + c; }

// In both clamps, a NaN in `x` stays.
INLINE Vec clamp_min(Vec x, Vec low) {
#if defined(RAGGED_AVX512)
  return _mm512_max_ps(low.lanes, x.lanes);
#elif defined(RAGGED_AVX2)
  return _mm256_max_ps(low.lanes, x.lanes);
#else
  return low.lanes > x.lanes ? low.lanes : x.lanes;
#endif
}

INLINE Vec clamp_max(Vec x, Vec high) {
#if defined(RAGGED_AVX512)
  return _mm512_min_ps(high.lanes, x.lanes);
#elif defined(RAGGED_AVX2)
  return _mm256_min_ps(high.lanes, x.lanes);
#else
  return high.lanes < x.lanes ? high.lanes : x.lanes;
#endif
}

INLINE Bits zero_extend(Narrow halves) {
#if defined(RAGGED_AVX512)
  return (Bits)_mm512_cvtepu16_epi32((__m256i)halves);
#elif defined(RAGGED_AVX2)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

// Each word must fit 16 bits.
INLINE Narrow truncate(Bits words) {
#if defined(RAGGED_AVX2)
  return (Narrow)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)words),
                                  _mm256_extracti128_si256((__m256i)words, 1));
#else
  return __builtin_convertvector(words, Narrow);
#endif
}

// Narrowing rounds to the nearest value, and a tie to the even one.
struct BFloat16 {
  uint16_t bits;

  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
  INLINE static Register widen(Narrow halves) { return (Register)(zero_extend(halves) << 16); }
  INLINE static Narrow narrow(Register values) {
    const Bits words = (Bits)values, rounded = (words + 0x7FFF + (words >> 16 & 1)) >> 16;
    return truncate(values == values ? rounded : Bits{} + 0x7FC0);
  }
};

struct Half {
  uint16_t bits;

  operator float() const { return widen(Narrow{bits})[0]; }
#if defined(RAGGED_AVX512)
  INLINE static Register widen(Narrow halves) { return _mm512_cvtph_ps((__m256i)halves); }
  INLINE static Narrow narrow(Register values) { return (Narrow)_mm512_cvtps_ph(values, 0); }
#elif defined(RAGGED_AVX2)
  INLINE static Register widen(Narrow halves) { return _mm256_cvtph_ps((__m128i)halves); }
  INLINE static Narrow narrow(Register values) { return (Narrow)_mm256_cvtps_ph(values, 0); }
#else
  // A float's exponent has a bias of 127 and a half's of 15, and its fraction has 13 more bits.
  static constexpr int32_t kRebias = (127 - 15) << 23;

  INLINE static Register widen(Narrow halves) {
    const Bits words = zero_extend(halves);
    const Integers size = (Integers)words & 0x7FFF;
    const Integers subnormal = (Integers)(__builtin_convertvector(size, Register) * 0x1p-24f);
    const Integers normal = (size << 13) + kRebias + ((size >= 0x7C00) & kRebias);
    return (Register)((Bits)(size < 0x400 ? subnormal : normal) | (words & 0x8000) << 16);
  }
  INLINE static Narrow narrow(Register values) {
    const Vec size = Vec(values).abs();
    const Bits words = (Bits)size.lanes;
    // The last place of 0.5 is worth 2^-24, which is the step between subnormal halves.
    const Bits subnormal = (Bits)(size.lanes + 0.5f) & 0xFFFF;
    const Bits normal = (words - kRebias + 0xFFF + (words >> 13 & 1)) >> 13;
    const Bits beyond = values == values ? Bits{} + 0x7C00 : Bits{} + 0x7E00;
    const Bits rounded = size.lanes < 0x1p-14f ? subnormal : size.lanes < 65520.f ? normal : beyond;
    return truncate(rounded | ((Bits)values >> 16 & 0x8000));
  }
#endif
};

// Unlike memcpy, an access of this type is never split into pieces.
template <typename Vector>
struct __attribute__((packed, may_alias)) Unaligned {
  Vector values;
};

// The lanes past `count` are zero. Any T of 32 bits is read as it is.
template <typename T>
INLINE Vec vload(const T* source, int64_t count = kLanes) {
  if (count != kLanes) {
#if defined(RAGGED_AVX512)
    if constexpr (sizeof(T) == 4) {
      return _mm512_maskz_loadu_ps((1u << count) - 1, source);
    } else {
      return T::widen((Narrow)_mm256_maskz_loadu_epi16((1u << count) - 1, source));
    }
#elif defined(RAGGED_AVX2)
    if constexpr (sizeof(T) == 4) {
      return _mm256_maskload_ps((const float*)source, (__m256i)first_lanes(count).lanes);
    }
#endif
  }
  std::conditional_t<sizeof(T) == 4, Register, Narrow> stored;
  if (count == kLanes) {
    stored = reinterpret_cast<const Unaligned<decltype(stored)>*>(source)->values;
  } else {
    decltype(stored) part = {};
    std::memcpy(&part, source, count * sizeof(T));
    stored = part;
  }
  if constexpr (sizeof(T) == 4) {
    return stored;
  } else {
    return T::widen(stored);
  }
}

template <typename T>
INLINE void vstore(T* target, Vec values, int64_t count = kLanes) {
  std::conditional_t<sizeof(T) == 4, Register, Narrow> stored;
  if constexpr (sizeof(T) == 4) {
    stored = values.lanes;
  } else {
    stored = T::narrow(values.lanes);
  }
  if (count == kLanes) {
    reinterpret_cast<Unaligned<decltype(stored)>*>(target)->values = stored;
    return;
  }
#if defined(RAGGED_AVX512)
  if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_ps(target, (1u << count) - 1, stored);
  } else {
    _mm256_mask_storeu_epi16(target, (1u << count) - 1, (__m256i)stored);
  }
#else
  const auto part = stored;
  std::memcpy(target, &part, count * sizeof(T));
#endif
}

}  // namespace ragged
