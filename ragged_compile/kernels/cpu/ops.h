// The table of ops. Python defines their schemas, and a bridge connects the two by name.
//
// Each `run_*` checks everything that its kernel relies on, and returns no results for a call that
// it does not take. That call goes to the op's reference, which computes it or names the mistake.
#pragma once

#include <algorithm>

#include "attention/parser.h"
#include "common/workers.h"
#include "fused/binding.h"
#include "linear/prepacked_weights.h"
#include "sharing/equal_rows.h"

namespace ragged {
namespace {

// The names are in the order of their enums.
constexpr std::string_view kActivations[] = {"none", "gelu", "gelu_tanh", "relu", "silu"};
constexpr std::string_view kPrecisions[] = {"full", "int8", "bfloat16"};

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

Results run_linear(Arguments arguments) {
  const Tensor x = arguments[0].toTensor();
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
    if (frozen && prepacking_pays(call, *weight, *precision)) {
      projection.prepacked =
          PrepackedWeights::instance().get(weights[i].toTensor(), *weight, call.arithmetic);
    }
    outputs += weight->rows;
  }
  if (gated && outputs != 2 * call.projections[0].weight.rows) return {};

  std::vector<int64_t> shape(x.shape, x.shape + x.dim());
  shape.back() = gated ? outputs / 2 : outputs;
  Tensor output = empty(shape, x.scalar_type());
  call.output = static_cast<char*>(output.mutable_data_ptr());
  linear(call);
  return {output};
}

template <bool with_stats>
Results run_attention(Arguments arguments) {
  AttentionParser parser(arguments);
  if (!parser.parse()) return {};
  AttentionCall& call = parser.call;
  const int64_t rows = call.query.rows, heads = call.query.heads;
  Results results{empty({rows, heads, call.value.width}, parser.tensor(kQuery).scalar_type())};
  call.output = static_cast<char*>(results[0].mutable_data_ptr());
  if (with_stats) {
    results.push_back(empty({rows, heads, 2}, kFloat));
    call.stats = results[1].mutable_data_ptr<float>();
  }
  attention(call);
  return results;
}

Results run_attention_backward(Arguments arguments) {
  // These follow the arguments of the forward.
  enum { kGrad, kOutput, kStats, kBiasNeedsGrad, kExtras };
  const Arguments extras = arguments.slice(arguments.size() - kExtras);
  AttentionParser parser(arguments.slice(0, arguments.size() - kExtras));
  if (!parser.parse()) return {};
  AttentionCall& call = parser.call;
  const ScalarType dtype = parser.tensor(kQuery).scalar_type();
  const Tensor grad = extras[kGrad].toTensor().contiguous();
  const Tensor output = extras[kOutput].toTensor().contiguous();
  const Tensor stats = extras[kStats].toTensor().contiguous();
  const auto is = [&](const Tensor& tensor, int64_t width, ScalarType type) {
    const int64_t shape[] = {call.query.rows, call.query.heads, width};
    return tensor.scalar_type() == type && std::ranges::equal(tensor.sizes(), shape);
  };
  if (!is(grad, call.value.width, dtype) || !is(output, call.value.width, dtype) ||
      !is(stats, 2, kFloat)) {
    return {};
  }
  call.output = const_cast<char*>(bytes_of(output));
  call.stats = const_cast<float*>(stats.const_data_ptr<float>());

  const bool with_bias = extras[kBiasNeedsGrad].toBool() && parser.has(kBias);
  Results results;
  const auto add_result = [&](int place) {
    results.push_back(empty(parser.tensor(place).sizes(), kFloat));
    float* zeros = results.back().mutable_data_ptr<float>();
    const int64_t count = results.back().numel();
    in_parallel(count, count < kSerialWork ? 1 : usable_threads(),
                [=](int64_t begin, int64_t end) { std::fill(zeros + begin, zeros + end, 0.f); });
    return zeros;
  };
  AttentionGradients gradients{.output = bytes_of(grad),
                               .query = add_result(kQuery),
                               .key = add_result(kKey),
                               .value = add_result(kValue)};
  if (with_bias) {
    gradients.bias = add_result(kBias);
    gradients.bias_layout = layout_of(results.back());
  }
  attention_backward(call, gradients);
  for (int place : {kQuery, kKey, kValue}) results[place] = results[place].to(dtype);
  if (with_bias) {
    results.back() = results.back().to(parser.tensor(kBias).scalar_type());
  } else {
    results.push_back(empty({0}, dtype));
  }
  return results;
}

template <Results (*run)(Arguments)>
int64_t entry(interface::Host* caller, const interface::Value* arguments, int64_t count,
              int64_t* handles) {
  // A request to the bridge may run Python, which may call another op.
  struct Restore {
    interface::Host* outer;
    ~Restore() { host = outer; }
  } restore{std::exchange(host, caller)};
  try {
    Results results = run(Arguments(arguments, count));
    for (int64_t i = 0; i < results.size(); ++i) handles[i] = results[i].handle;
    return results.size();
  } catch (const HostFailed&) {
    return interface::kHostFailed;
  } catch (const std::exception&) {
    return interface::kOutOfMemory;  // the kernels throw for no other reason
  }
}

constexpr interface::Op kOps[] = {
    {"_linear", entry<run_linear>},
    {"_attention", entry<run_attention<false>>},
    {"_attention_with_stats", entry<run_attention<true>>},
    {"_attention_backward", entry<run_attention_backward>},
    {"_equal_rows", entry<run_equal_rows>},
    {"_norm", entry<run_norm>},
    {"_rotary", entry<run_rotary>},
    {},
};

}  // namespace
}  // namespace ragged
