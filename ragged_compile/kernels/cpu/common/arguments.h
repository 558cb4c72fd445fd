// Tensors and ops as a boxed call sees them.
#pragma once

#include <ATen/EmptyTensor.h>
#include <torch/library.h>

#include "../kernels.h"

namespace ragged {

using at::Tensor;
using Arguments = c10::ArrayRef<c10::IValue>;
using Results = c10::SmallVector<Tensor, 4>;

inline std::optional<Dtype> dtype_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return Dtype::Float;
    case at::kBFloat16:
      return Dtype::BFloat16;
    case at::kHalf:
      return Dtype::Half;
    default:
      return std::nullopt;
  }
}

inline const char* bytes_of(const Tensor& tensor) {
  return static_cast<const char*>(tensor.const_data_ptr());
}

inline Tensor empty(c10::IntArrayRef shape, at::ScalarType dtype) {
  return Tensor(at::detail::empty_cpu(shape, dtype));
}

inline c10::OperatorHandle find_op(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
}

}  // namespace ragged
