// Registers the kernels as the CPU implementations of the raw ops, which Python defines.
//
// Each `run_*` checks everything that its kernel relies on, and returns no results for a call that
// it does not take. That call goes to the op's reference, which computes it or names the mistake.
#include <c10/core/GradMode.h>

#include <algorithm>

#include "attention/parser.h"
#include "fused/binding.h"
#include "linear/prepacked_weights.h"

namespace ragged {
namespace {

void call_reference(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  find_op(op.schema().name() + "_reference").callBoxed(stack);
}

bool needs_derivative(const c10::IValue& argument) {
  if (argument.isList()) return std::ranges::any_of(argument.toListRef(), needs_derivative);
  if (!argument.isTensor() || !argument.toTensor().defined()) return false;
  const Tensor& tensor = argument.toTensor();
  return (tensor.requires_grad() && c10::GradMode::is_enabled()) || tensor._fw_grad(0).defined();
}

// The autograd kernel of ops/library.py, without Python for a call that needs no derivative.
void guard_derivatives(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
  const Arguments arguments = torch::jit::last(*stack, op.schema().arguments().size());
  if (std::ranges::any_of(arguments, needs_derivative)) return call_reference(op, stack);
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

template <Results (*run)(Arguments)>
void kernel_or_reference(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  Results results = run(torch::jit::last(*stack, count));
  if (results.empty()) return call_reference(op, stack);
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
std::optional<Matrix> parse_parameter(const Tensor& tensor, int64_t rank, Dtype x_dtype) {
  const auto dtype = dtype_of(tensor);
  if (tensor.dim() != rank || (dtype != x_dtype && dtype != Dtype::Float)) return std::nullopt;
  return Matrix{.data = bytes_of(tensor),
                .dtype = *dtype,
                .rows = rank == 2 ? tensor.size(0) : 1,
                .columns = tensor.size(-1),
                .row_stride = tensor.stride(0),
                .column_stride = tensor.stride(-1)};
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
  LinearCall call{.x = row_major(bytes_of(x), *dtype, rows, inputs, inputs),
                  .activation = *activation,
                  .gated = gated};
  if (!x.is_contiguous()) call.x.row_stride = x.stride(0), call.x.column_stride = x.stride(1);
  if (library_is_faster(call.x)) return {};

  int64_t outputs = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto weight = parse_parameter(weights[i].toTensor(), 2, *dtype);
    if (!weight || weight->rows == 0 || weight->columns != inputs) return {};
    Projection& projection = call.projections.emplace_back(Projection{.weight = *weight});
    // Through the dispatcher, a missing bias may arrive as an undefined tensor.
    if (biases[i].isTensor() && biases[i].toTensor().defined()) {
      const auto bias = parse_parameter(biases[i].toTensor(), 1, *dtype);
      if (!bias || bias->columns != weight->rows) return {};
      projection.bias = *bias;
    }
    if (frozen && prepacking_pays(call.x, *weight)) {
      projection.prepacked =
          PrepackedWeights::instance().get(weights[i].toTensor(), *weight, *dtype);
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
  AttentionParser parser(arguments);
  if (!parser.parse()) return {};
  AttentionCall& call = parser.call;
  const int64_t rows = call.query.rows, heads = call.query.heads;
  Results results{empty({rows, heads, call.value.width}, parser.tensor(kQuery).scalar_type())};
  call.output = static_cast<char*>(results[0].mutable_data_ptr());
  if (with_stats) {
    results.push_back(empty({rows, heads, 2}, at::kFloat));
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
  const at::ScalarType dtype = parser.tensor(kQuery).scalar_type();
  const Tensor grad = extras[kGrad].toTensor().contiguous();
  const Tensor output = extras[kOutput].toTensor().contiguous();
  const Tensor stats = extras[kStats].toTensor().contiguous();
  const auto is = [&](const Tensor& tensor, int64_t width, at::ScalarType type) {
    return tensor.scalar_type() == type &&
           tensor.sizes().equals({call.query.rows, call.query.heads, width});
  };
  if (!is(grad, call.value.width, dtype) || !is(output, call.value.width, dtype) ||
      !is(stats, 2, at::kFloat)) {
    return {};
  }
  call.output = const_cast<char*>(bytes_of(output));
  call.stats = const_cast<float*>(stats.const_data_ptr<float>());

  const bool with_bias = extras[kBiasNeedsGrad].toBool() && parser.has(kBias);
  Results results;
  const auto add_result = [&](int place) {
    results.push_back(empty(parser.tensor(place).sizes(), at::kFloat).zero_());
    return results.back().mutable_data_ptr<float>();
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
void add_kernel(torch::Library& library, const char* name) {
  using torch::CppFunction;
  library.impl(name,
               torch::dispatch(c10::DispatchKey::CPU,
                               CppFunction::makeFromBoxedFunction<&kernel_or_reference<run>>()));
  library.impl(name, torch::dispatch(c10::DispatchKey::AutogradCPU,
                                     CppFunction::makeFromBoxedFunction<&guard_derivatives>()));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ragged, library) {
  add_kernel<run_linear>(library, "_linear");
  add_kernel<run_attention<false>>(library, "_attention");
  add_kernel<run_attention<true>>(library, "_attention_with_stats");
  add_kernel<run_attention_backward>(library, "_attention_backward");
  add_kernel<run_norm>(library, "_norm");
  add_kernel<run_rotary>(library, "_rotary");
}

}  // namespace ragged

extern "C" C10_EXPORT void ragged_forget_prepacked(int64_t storage) {
  ragged::PrepackedWeights::instance().forget(storage);
}

extern "C" C10_EXPORT int64_t ragged_count_prepacked() {
  return ragged::PrepackedWeights::instance().count();
}
