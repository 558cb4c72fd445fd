// Checks the arguments of the fused ops, as ops.h does for the others.
#pragma once

#include "../common/arguments.h"
#include "calls.h"

namespace ragged {

// Reads an optional operand that broadcasts to the rows of `x`. False if the kernels cannot.
inline bool parse_rows(Value given, const Tensor& x, Rows& rows) {
  if (!given.isTensor()) return true;
  const Tensor tensor = given.toTensor();
  const auto dtype = dtype_of(tensor);
  if (!dtype || tensor.dim() == 0 || tensor.dim() > x.dim() || x.dim() > kRowDims + 1 ||
      x.numel() == 0 || tensor.size(-1) != x.size(-1)) {
    return false;
  }
  if (tensor.stride(-1) != 1 && tensor.size(-1) != 1) return false;
  rows = {.data = bytes_of(tensor), .dtype = *dtype};
  for (int64_t dim = -2; dim >= -tensor.dim(); --dim) {
    if (tensor.size(dim) == 1) continue;
    if (tensor.size(dim) != x.size(dim)) return false;
    rows.strides[kRowDims + 1 + dim] = tensor.stride(dim);
  }
  return true;
}

inline RowsOutput rows_output(const Tensor& tensor) {
  RowsOutput output{.data = static_cast<char*>(tensor.mutable_data_ptr()),
                    .dtype = *dtype_of(tensor),
                    .width = tensor.size(-1)};
  for (int64_t dim = -2; dim >= -tensor.dim(); --dim) {
    output.sizes[kRowDims + 1 + dim] = tensor.size(dim);
  }
  return output;
}

inline Results run_norm(Arguments arguments) {
  const Tensor x = arguments[0].toTensor();
  NormCall call{.eps = static_cast<float>(arguments[4].toDouble()),
                .centered = arguments[5].toBool()};
  Rows* operands[] = {&call.x, &call.residual, &call.weight, &call.bias};
  for (int place = 0; place < 4; ++place) {
    if (!parse_rows(arguments[place], x, *operands[place])) return {};
  }
  const bool keeps_sum = arguments[6].toBool();
  if (keeps_sum && !call.residual.data) return {};
  const bool is_mixed = call.residual.data && call.residual.dtype != call.x.dtype;
  const ScalarType dtype = is_mixed ? kFloat : x.scalar_type();
  Results results{empty(x.sizes(), dtype), keeps_sum ? empty(x.sizes(), dtype) : empty({0}, dtype)};
  call.output = rows_output(results[0]);
  if (keeps_sum) call.sum = static_cast<char*>(results[1].mutable_data_ptr());
  norm(call);
  return results;
}

inline Results run_rotary(Arguments arguments) {
  const Tensor x = arguments[0].toTensor();
  RotaryCall call;
  if (!parse_rows(arguments[0], x, call.x) || !parse_rows(arguments[1], x, call.cos) ||
      !parse_rows(arguments[2], x, call.sin) || !call.cos.data || !call.sin.data ||
      x.size(-1) % 2) {
    return {};
  }
  Results results{empty(x.sizes(), x.scalar_type())};
  call.output = rows_output(results[0]);
  rotary(call);
  return results;
}

}  // namespace ragged
