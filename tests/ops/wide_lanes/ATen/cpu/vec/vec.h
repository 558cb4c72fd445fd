// Stands in for torch's header: its plain C++ vectors, at the width of AVX-512.
#pragma once

#define CPU_CAPABILITY_AVX512
#include <ATen/cpu/vec/vec_base.h>
#undef CPU_CAPABILITY_AVX512

#include <ATen/cpu/vec/vec_convert.h>
#include <ATen/cpu/vec/vec_n.h>
