// Stands in for torch's header: its plain C++ vectors, at the width of AVX-512.
#pragma once

#include <ATen/NumericUtils.h>
#include <x86intrin.h>

#define _mm512_load_si512(from) (*(const __m512i*)(from))
#define _mm512_store_si512(to, words) (*(__m512i*)(to) = (words))
#define _mm512_and_si512(a, b) ((a) & (b))
#define _mm512_or_si512(a, b) ((a) | (b))
#define _mm512_xor_si512(a, b) ((a) ^ (b))

#define CPU_CAPABILITY_AVX512
#include <ATen/cpu/vec/vec_base.h>
#undef CPU_CAPABILITY_AVX512

#include <ATen/cpu/vec/vec_convert.h>
#include <ATen/cpu/vec/vec_n.h>
