// output = activation(x @ weight.T + bias), for several weights side by side.
#pragma once

#include "by_library.h"
#include "floats.h"
#include "int8.h"

namespace ragged {

// Torch's libraries reach matrix units that vector code cannot, once there are rows to fill them.
Arithmetic choose_arithmetic(const Matrix& x, Precision precision) {
  if (precision == Precision::Int8) return {Arithmetic::Int8};
  if (precision == Precision::Int4) return {Arithmetic::Int4};
  const bool is_bf16 = precision == Precision::BFloat16 || x.dtype == Dtype::BFloat16;
  if (is_bf16 && has_bf16_matrix_unit && x.rows > kFewRows) {
    return {Arithmetic::Library, Dtype::BFloat16};
  }
#if defined(__APPLE__)
  if (x.rows > kFewRows) return {Arithmetic::Library, Dtype::Float};
#endif
  if (is_bf16 && kHasBf16x2) return {Arithmetic::Bf16x2};
  return {precision == Precision::BFloat16 ? Arithmetic::RoundedFloats : Arithmetic::Floats};
}

// A copy gains few rows no speed, but it gives their sums the order that many rows have.
bool takes_a_copy(Arithmetic arithmetic, const Matrix& weight) {
  return arithmetic.kind != Arithmetic::Library || !is_dense(weight, arithmetic.dtype);
}

Prepacked prepack_weight(const Matrix& weight, Arithmetic arithmetic) {
  const Arithmetic::Kind kind = arithmetic.kind;
  if (kind == Arithmetic::Int8) return quantise_weight(weight, false);
  if (kind == Arithmetic::Int4) return quantise_weight(weight, takes_four_bits(weight));
  if (kind == Arithmetic::Library) return dense_copy(weight, arithmetic.dtype);
  if (kind == Arithmetic::RoundedFloats || (kind == Arithmetic::Floats && may_fit_bf16(weight))) {
    if (Prepacked halved = prepack_panels(weight, kind, true); halved.words) return halved;
  }
  return prepack_panels(weight, kind, false);
}

bool sum_alike(const LinearCall& one, const LinearCall& other) {
  const bool few_alike = (one.lone_rows <= kFewRows) == (other.lone_rows <= kFewRows);
  const auto is_read_alike = [&](const Projection& a, const Projection& b) {
    return a.prepacked.words == b.prepacked.words && (a.prepacked.words || few_alike);
  };
  return one.arithmetic.kind != Arithmetic::Library &&
         one.arithmetic.kind == other.arithmetic.kind && one.x.dtype == other.x.dtype &&
         std::ranges::equal(one.projections, other.projections, is_read_alike);
}

void linear(const LinearCall& call) {
  switch (call.arithmetic.kind) {
    case Arithmetic::Int8:
    case Arithmetic::Int4:
      return Int8Linear(call).run();
    case Arithmetic::Library:
      return linear_by_library(call);
    case Arithmetic::Bf16x2:
      return FloatLinear<kHasBf16x2>(call).run();
    default:
      return FloatLinear<false>(call).run();
  }
}

}  // namespace ragged
