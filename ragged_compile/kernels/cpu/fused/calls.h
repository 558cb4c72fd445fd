// What binding.h hands to the fused kernels, each of which works on one row at a time.
#pragma once

#include "../kernels.h"

namespace ragged {

constexpr int kRowDims = 3;

// The rows of an operand, contiguous along the width. Broadcast strides are 0.
struct Rows {
  const char* data = nullptr;
  Dtype dtype = Dtype::Float;
  int64_t strides[kRowDims] = {};
};

// A contiguous result.
struct RowsOutput {
  char* data = nullptr;
  Dtype dtype = Dtype::Float;
  int64_t sizes[kRowDims] = {1, 1, 1}, width = 0;
};

struct NormCall {
  RowsOutput output;
  char* sum = nullptr;             // laid out as the output, or null
  Rows x, residual, weight, bias;  // all but x may have no data
  float eps = 0;
  bool centered = false;
};

struct RotaryCall {
  RowsOutput output;
  Rows x, cos, sin;
};

void norm(const NormCall& call);
void rotary(const RotaryCall& call);

}  // namespace ragged
