// The linear layer with its products in torch's library, and the epilogue here.
#pragma once

#include "../common/arguments.h"
#include "../common/functions.h"
#include "panels.h"

namespace ragged {
namespace {

bool is_dense(const Matrix& matrix, Dtype dtype) {
  return matrix.dtype == dtype && matrix.column_stride == 1 && matrix.row_stride == matrix.columns;
}

std::shared_ptr<float> allocate_matrix(int64_t rows, int64_t columns, Dtype dtype) {
  return {allocate(ceil_div(rows * columns * size_of(dtype), sizeof(float))), std::free};
}

Prepacked dense_copy(const Matrix& source, Dtype dtype) {
  const int64_t width = source.columns, stride = round_up(width, kLanes);
  const auto words = allocate_matrix(source.rows, width, dtype);
  const Matrix copy = row_major(words.get(), dtype, source.rows, width, width);
  in_parallel(ceil_div(source.rows, kLanes), usable_threads(), [&](int64_t begin, int64_t end) {
    Buffer buffer;
    float* wide = buffer.reserve(kLanes * stride);
    for (int64_t row = begin * kLanes; row < min(end * kLanes, source.rows); row += kLanes) {
      const int64_t count = min(kLanes, source.rows - row);
      copy_matrix(source.block(row, 0, count, width), wide, stride);
      write_rows(wide, nullptr, stride, copy.block(row, 0, count, width));
    }
  });
  return {.words = words};
}

void linear_by_library(const LinearCall& call) {
  const Dtype dtype = call.arithmetic.dtype;
  const auto dense = [&](const Matrix& matrix, Prepacked& copy) -> const void* {
    if (!copy.words && !is_dense(matrix, dtype)) copy = dense_copy(matrix, dtype);
    return copy.words ? static_cast<const void*>(copy.words.get()) : matrix.data;
  };
  const int64_t rows = call.x.rows, parts = call.gated ? 2 : 1;
  int64_t width = 0, column = 0;
  for (const Projection& projection : call.projections) width += projection.weight.rows;
  width /= parts;
  Prepacked x_copy;
  const void* x = dense(call.x, x_copy);

  for (size_t first = 0; first < call.projections.size(); first += parts) {
    const Projection* projections = &call.projections[first];
    const int64_t outputs = projections->weight.rows, stride = round_up(outputs, kLanes);
    const auto memory = allocate_matrix(parts * rows, outputs, dtype);
    const Matrix products = row_major(memory.get(), dtype, parts * rows, outputs, outputs);
    Buffer buffer;
    float* biases = buffer.reserve(parts * stride);
    for (int64_t part = 0; part < parts; ++part) {
      Prepacked copy = projections[part].prepacked;
      ask_host(&interface::Host::multiply, dtype == Dtype::Float ? kFloat : interface::kBFloat16,
               rows, call.x.columns, outputs, x, dense(projections[part].weight, copy),
               static_cast<void*>(const_cast<char*>(products.at(part * rows, 0))));
      copy_bias(projections[part], 0, outputs, biases + part * stride, stride);
    }
    // output = activation(products[0] + biases[0]), times products[1] + biases[1] if gated
    const Matrix output = row_major(call.output, call.x.dtype, rows, width, width);
    in_parallel(rows, usable_threads(), [&](int64_t begin, int64_t end) {
      Buffer own;
      float* sums = own.reserve(parts * stride);
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t part = 0; part < parts; ++part) {
          copy_matrix(products.block(part * rows + row, 0, 1, outputs), sums + part * stride, 0);
        }
        for (int64_t j = 0; j < parts * stride; j += kLanes) {
          vstore(sums + j, vload(sums + j) + vload(biases + j));
        }
        apply_activation(call.activation, sums, stride / kLanes);
        write_rows(sums, call.gated ? sums + stride : nullptr, 0,
                   output.block(row, column, 1, outputs));
      }
    });
    column += outputs;
  }
}

}  // namespace
}  // namespace ragged
