// The linear ops' arguments, checked and turned into calls of the kernel.
#pragma once

#include "../common/workers.h"
#include "prepacked_weights.h"

namespace ragged {
namespace {

// The names are in the order of their enums.
constexpr std::string_view kActivations[] = {"none", "gelu", "gelu_tanh", "relu", "silu"};
constexpr std::string_view kPrecisions[] = {"full", "int8", "bfloat16", "int4"};

template <typename Enum>
std::optional<Enum> named(std::span<const std::string_view> names, Value given) {
  const auto found = std::ranges::find(names, given.toStringView());
  if (found == names.end()) return std::nullopt;
  return static_cast<Enum>(found - names.begin());
}

// Reads a weight, or a bias as one row.
std::optional<Matrix> parse_parameter(const Tensor& tensor, int64_t rank, Dtype x_dtype) {
  const bool is_integers = rank == 2 && tensor.scalar_type() == interface::kInt8;
  const auto dtype = is_integers ? Dtype::Int8 : dtype_of(tensor);
  if (tensor.dim() != rank || !(is_integers || dtype == x_dtype || dtype == Dtype::Float)) {
    return std::nullopt;
  }
  return Matrix{.data = bytes_of(tensor),
                .dtype = *dtype,
                .rows = rank == 2 ? tensor.size(0) : 1,
                .columns = tensor.size(-1),
                .row_stride = tensor.stride(0),
                .column_stride = tensor.stride(-1)};
}

// Merges the leading dimensions into rows. That takes a copy unless they have one stride together.
Matrix as_rows(const Tensor& x, Dtype dtype) {
  const int64_t inputs = x.size(-1);
  Matrix matrix = row_major(bytes_of(x), dtype, 1, inputs, inputs);
  if (inputs > 1) matrix.column_stride = x.stride(-1);
  for (int64_t dim = x.dim() - 2; dim >= 0; --dim) {
    if (x.size(dim) == 1) continue;
    if (matrix.rows == 1) matrix.row_stride = x.stride(dim);
    if (x.stride(dim) != matrix.rows * matrix.row_stride) return as_rows(x.contiguous(), dtype);
    matrix.rows *= x.size(dim);
  }
  return matrix;
}

// A call whose result has been made, but not yet filled.
struct BoundLinear {
  LinearCall call;
  Tensor output;
};

std::optional<BoundLinear> bind_linear(const Tensor& x, Arguments arguments) {
  const Arguments weights = arguments[1].toListRef(), biases = arguments[2].toListRef();
  const auto activation = named<Activation>(kActivations, arguments[3]);
  // A call from Python leaves out a last argument that has its default.
  const auto precision =
      arguments.size() > 6 ? named<Precision>(kPrecisions, arguments[6]) : Precision::Full;
  const bool gated = arguments[4].toBool(), frozen = arguments[5].toBool();
  const auto dtype = dtype_of(x);
  if (!dtype || !activation || !precision || x.dim() == 0 || x.numel() == 0 || weights.empty() ||
      weights.size() != biases.size() || (gated && weights.size() != 2) ||
      (precision != Precision::Full && !frozen)) {
    return {};
  }

  const int64_t inputs = x.size(-1);
  LinearCall call{.x = as_rows(x, *dtype), .activation = *activation, .gated = gated};
  call.lone_rows = call.x.rows;
  call.arithmetic = choose_arithmetic(call.x, *precision);

  int64_t outputs = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto weight = parse_parameter(weights[i].toTensor(), 2, *dtype);
    if (!weight || weight->rows == 0 || weight->columns != inputs) return {};
    Projection& projection = call.projections.emplace_back(Projection{.weight = *weight});
    if (biases[i].isTensor()) {
      const auto bias = parse_parameter(biases[i].toTensor(), 1, *dtype);
      if (!bias || bias->columns != weight->rows) return {};
      projection.bias = *bias;
    }
    if (frozen && takes_a_copy(call.arithmetic, *weight)) {
      projection.prepacked = PrepackedWeights::instance().get(weights[i].toTensor(), *weight,
                                                              call.arithmetic, *precision);
    }
    outputs += weight->rows;
  }
  const Projection &first = call.projections[0], &last = call.projections.back();
  const bool is_pair = first.weight.rows == last.weight.rows &&
                       first.prepacked.has_nibbles == last.prepacked.has_nibbles;
  if (gated && !is_pair) return {};

  std::vector<int64_t> shape(x.shape, x.shape + x.dim());
  shape.back() = gated ? outputs / 2 : outputs;
  Tensor output = empty(shape, x.scalar_type());
  call.output = static_cast<char*>(output.mutable_data_ptr());
  return BoundLinear{std::move(call), output};
}

Results run_linear(Arguments arguments) {
  const auto bound = bind_linear(arguments[0].toTensor(), arguments);
  if (!bound) return {};
  linear(bound->call);
  return {bound->output};
}

// Stacks the calls' rows. Each result is copied out, so that none shares memory with another.
void run_as_one(std::span<const BoundLinear> parts) {
  LinearCall call = parts[0].call;
  if (parts.size() == 1) return linear(call);
  const Dtype dtype = call.x.dtype;
  const int64_t inputs = call.x.columns, x_bytes = inputs * size_of(dtype);
  const int64_t output_bytes = parts[0].output.size(-1) * size_of(dtype);
  int64_t rows = 0;
  for (const BoundLinear& part : parts) rows += part.call.x.rows;
  Buffer stacked, products;
  const auto reserve = [&](Buffer& buffer, int64_t row_bytes) {
    return reinterpret_cast<char*>(buffer.reserve(ceil_div(rows * row_bytes, sizeof(float))));
  };
  char* next = reserve(stacked, x_bytes);
  call.x = row_major(next, dtype, rows, inputs, inputs);
  for (const BoundLinear& part : parts) {
    for (int64_t row = 0; row < part.call.x.rows; ++row, next += x_bytes) {
      std::memcpy(next, part.call.x.at(row, 0), x_bytes);
    }
  }
  next = call.output = reserve(products, output_bytes);
  linear(call);
  for (const BoundLinear& part : parts) {
    std::memcpy(part.call.output, next, part.call.x.rows * output_bytes);
    next += part.call.x.rows * output_bytes;
  }
}

std::vector<Tensor> run_linear_of_each(Arguments arguments) {
  const Arguments inputs = arguments[0].toListRef();
  std::vector<std::vector<BoundLinear>> alike;
  std::vector<Tensor> outputs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    auto bound = bind_linear(inputs[i].toTensor(), arguments);
    if (!bound) return {};
    outputs.push_back(bound->output);
    const auto found = std::ranges::find_if(alike, [&](const auto& parts) {
      const LinearCall &one = parts[0].call, &other = bound->call;
      return one.x.column_stride == 1 && other.x.column_stride == 1 && sum_alike(one, other);
    });
    (found == alike.end() ? alike.emplace_back() : *found).push_back(std::move(*bound));
  }
  for (const auto& parts : alike) run_as_one(parts);
  return outputs;
}

Results run_grouped_linear(Arguments arguments) {
  const Tensor x = arguments[0].toTensor(), weights = arguments[1].toTensor();
  const auto precision = named<Precision>(kPrecisions, arguments[4]);
  const bool frozen = arguments[3].toBool();
  const auto dtype = dtype_of(x);
  if (!dtype || !precision || (precision != Precision::Full && !frozen) || x.dim() != 2 ||
      weights.dim() != 3 || dtype_of(weights) != dtype || !x.numel() || !weights.numel() ||
      weights.size(2) != x.size(1)) {
    return {};
  }
  const Tensor given = arguments[2].toTensor().to(kLong);
  const Shape ends(given.const_data_ptr<int64_t>(), given.numel());
  if (given.dim() != 1 || given.size(0) != weights.size(0) || !std::ranges::is_sorted(ends) ||
      ends.front() < 0 || ends.back() > x.size(0)) {
    return {};
  }
  const Matrix rows = as_rows(x, *dtype);
  const Tensor output = empty({rows.rows, weights.size(1)}, x.scalar_type());
  const int64_t row_bytes = weights.size(1) * size_of(*dtype);
  Matrix weight{bytes_of(weights), *dtype,           weights.size(1), weights.size(2),
                weights.stride(1), weights.stride(2)};
  int64_t start = 0;
  for (const int64_t end : ends) {
    if (start < end) {
      LinearCall call{.x = rows.block(start, 0, end - start, rows.columns),
                      .projections = {{.weight = weight}},
                      .lone_rows = end - start,
                      .output = output.data + start * row_bytes};
      call.arithmetic = choose_arithmetic(call.x, *precision);
      if (frozen && takes_a_copy(call.arithmetic, weight)) {
        call.projections[0].prepacked =
            PrepackedWeights::instance().get(weights, weight, call.arithmetic, *precision);
      }
      linear(call);
    }
    start = end, weight.data += weights.stride(0) * size_of(*dtype);
  }
  std::memset(output.data + start * row_bytes, 0, (rows.rows - start) * row_bytes);
  return {output};
}

}  // namespace
}  // namespace ragged
