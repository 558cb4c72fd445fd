// Registers the kernels as the CPU implementations of the raw ops, which Python defines.
//
// Each `run_*` checks everything that its kernel relies on, and returns no results for a call that
// it does not take. That call goes to the op's reference, which computes it or names the mistake.
#include <algorithm>

#include "attention/parser.h"
#include "linear/prepacked_weights.h"

namespace ragged {
namespace {

using Results = c10::SmallVector<Tensor, 4>;

template <Results (*run)(Arguments)>
void kernel_or_reference(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  Results results = run(torch::jit::last(*stack, count));
  if (results.empty()) return find_op(op.schema().name() + "_reference").callBoxed(stack);
  torch::jit::drop(*stack, count);
  for (Tensor& result : results) stack->emplace_back(std::move(result));
}

std::optional<Activation> activation_named(std::string_view name) {
  constexpr std::string_view names[] = {"none", "gelu", "gelu_tanh", "relu", "silu"};
  const auto found = std::find(std::begin(names), std::end(names), name);
  if (found == std::end(names)) return std::nullopt;
  return static_cast<Activation>(found - names);
}

// Reads a weight, or a bias as one row.
std::optional<Matrix> read_parameter(const Tensor& tensor, int64_t rank, Dtype x_dtype) {
  const auto dtype = dtype_of(tensor);
  if (tensor.dim() != rank || (dtype != x_dtype && dtype != Dtype::Float)) return std::nullopt;
  return Matrix{bytes_of(tensor), *dtype,           rank == 2 ? tensor.size(0) : 1,
                tensor.size(-1),  tensor.stride(0), tensor.stride(-1)};
}

Results run_linear(Arguments arguments) {
  Tensor x = arguments[0].toTensor();
  const Arguments weights = arguments[1].toListRef(), biases = arguments[2].toListRef();
  const auto activation = activation_named(arguments[3].toStringView());
  const bool gated = arguments[4].toBool(), frozen = arguments[5].toBool();
  const auto dtype = dtype_of(x);
  if (!dtype || !activation || x.dim() == 0 || x.numel() == 0 || weights.empty() ||
      weights.size() != biases.size() || (gated && weights.size() != 2)) {
    return {};
  }

  c10::DimVector shape(x.sizes());
  const int64_t inputs = shape.back(), rows = x.numel() / inputs;
  if (!x.is_contiguous() && x.dim() != 2) x = x.reshape({rows, inputs});
  LinearCall call{{bytes_of(x), *dtype, rows, inputs, inputs, 1}, {}, *activation, gated};
  if (!x.is_contiguous()) call.x.row_stride = x.stride(0), call.x.column_stride = x.stride(1);
  if (library_is_faster(call.x)) return {};

  int64_t outputs = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto weight = read_parameter(weights[i].toTensor(), 2, *dtype);
    if (!weight || weight->rows == 0 || weight->columns != inputs) return {};
    Projection& projection = call.projections.emplace_back(Projection{*weight});
    // Through the dispatcher, a missing bias may arrive as an undefined tensor.
    if (biases[i].isTensor() && biases[i].toTensor().defined()) {
      const auto bias = read_parameter(biases[i].toTensor(), 1, *dtype);
      if (!bias || bias->columns != weight->rows) return {};
      projection.bias = *bias;
    }
    if (frozen && packing_pays(call.x, *weight)) {
      projection.packed = PackedWeights::instance().get(weights[i].toTensor(), *weight, *dtype);
    }
    outputs += weight->rows;
  }
  if (gated && outputs != 2 * call.projections[0].weight.rows) return {};

  shape.back() = gated ? outputs / 2 : outputs;
  Tensor output = empty(shape, x.scalar_type());
  call.output = static_cast<char*>(output.mutable_data_ptr());
  linear(call);
  return {output};
}

template <bool with_stats>
Results run_attention(Arguments arguments) {
  AttentionReader reader(arguments);
  if (!reader.read()) return {};
  AttentionCall& call = reader.call;
  const int64_t rows = call.query.rows, heads = call.query.heads;
  Results results{empty({rows, heads, call.value.width}, reader.tensor(kQuery).scalar_type())};
  call.output = static_cast<char*>(results[0].mutable_data_ptr());
  if (with_stats) {
    results.push_back(empty({rows, heads, 2}, at::kFloat));
    call.stats = results[1].mutable_data_ptr<float>();
  }
  attention(call);
  return results;
}

Results run_attention_backward(Arguments arguments) {
  AttentionReader reader(arguments);
  if (!reader.read()) return {};
  AttentionCall& call = reader.call;
  const at::ScalarType dtype = reader.tensor(kQuery).scalar_type();
  const auto is = [&](int place, int64_t width, at::ScalarType type) {
    const Tensor& tensor = reader.tensor(place);
    return tensor.scalar_type() == type &&
           tensor.sizes().equals({call.query.rows, call.query.heads, width});
  };
  if (!is(kGrad, call.value.width, dtype) || !is(kOutput, call.value.width, dtype) ||
      !is(kStats, 2, at::kFloat)) {
    return {};
  }
  call.output = const_cast<char*>(bytes_of(reader.contiguous(kOutput)));
  call.stats = const_cast<float*>(reader.contiguous(kStats).const_data_ptr<float>());

  const bool with_bias = arguments[kBiasGrad].toBool() && reader.has(kBias);
  Results results;
  const auto add_result = [&](int place) {
    results.push_back(empty(reader.tensor(place).sizes(), at::kFloat).zero_());
    return results.back().mutable_data_ptr<float>();
  };
  AttentionGradients gradients{bytes_of(reader.contiguous(kGrad)), add_result(kQuery),
                               add_result(kKey), add_result(kValue)};
  if (with_bias) {
    gradients.bias = add_result(kBias);
    gradients.bias_layout = layout_of(results.back());
  }
  attention_backward(call, gradients);
  for (Tensor& result : results) {
    result = result.to(&result == results.begin() + 3 ? reader.tensor(kBias).scalar_type() : dtype);
  }
  if (!with_bias) results.push_back(empty({0}, dtype));
  return results;
}

template <Results (*run)(Arguments)>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<&kernel_or_reference<run>>();
}

}  // namespace

TORCH_LIBRARY_IMPL(ragged, CPU, library) {
  library.impl("_linear", boxed<run_linear>());
  library.impl("_attention", boxed<run_attention<false>>());
  library.impl("_attention_with_stats", boxed<run_attention<true>>());
  library.impl("_attention_backward", boxed<run_attention_backward>());
}

}  // namespace ragged

extern "C" C10_EXPORT void ragged_forget_packed(int64_t storage) {
  ragged::PackedWeights::instance().forget(storage);
}

extern "C" C10_EXPORT int64_t ragged_count_packed() {
  return ragged::PackedWeights::instance().count();
}
