// Registers the kernels as the CPU implementations of the raw ops, which Python defines.
//
// Each `run_*` checks everything that its kernel relies on, and returns no results for a call that
// it does not take. That call goes to the op's reference, which computes it or names the mistake.
#include <algorithm>
#include <cmath>

#include "arguments.h"
#include "packed_weights.h"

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

// The places of the arguments in the attention ops' schemas.
enum {
  kQuery, kKey, kValue, kQueryOffsets, kKeyOffsets, kKeyRows, kQueryPositions, kKeyPositions, kMask,
  kBias, kSeed, kFill, kScale, kCausal, kDropout, kNanIfEmpty, kGrad, kOutput, kStats, kBiasGrad
};

ScoreOperand layout_of(const Tensor& tensor) {
  const auto stride = [&](int dim) { return tensor.size(dim) == 1 ? 0 : tensor.stride(dim); };
  return {bytes_of(tensor), Dtype::Float, stride(0), stride(1), stride(2), stride(3)};
}

bool all_below(const int64_t* first, const int64_t* last, int64_t limit) {
  return std::all_of(first, last, [=](int64_t index) { return 0 <= index && index < limit; });
}

// Fills in an AttentionCall, and keeps alive the copies that it points to.
class AttentionReader {
 public:
  AttentionCall call;

  explicit AttentionReader(Arguments arguments) : arguments_(arguments) {}

  bool read() {
    const auto dtype = dtype_of(tensor(kQuery));
    if (!dtype || !read_heads(kQuery, call.query) || !read_heads(kKey, call.key) ||
        !read_heads(kValue, call.value) || call.key.width != call.query.width ||
        call.key.rows != call.value.rows) {
      return false;
    }
    call.dtype = *dtype;
    call.fill = arguments_[kFill].toDouble();
    call.scale = arguments_[kScale].isNone() ? 1 / std::sqrt(call.query.width)
                                             : arguments_[kScale].toDouble();
    call.causal = arguments_[kCausal].toBool();
    call.dropout_p = arguments_[kDropout].toDouble();
    call.nan_if_empty = arguments_[kNanIfEmpty].toBool();
    if (!(0 <= call.dropout_p && call.dropout_p <= 1)) return false;
    if (call.dropout_p > 0) {
      if (!has(kSeed) || tensor(kSeed).scalar_type() != at::kLong || tensor(kSeed).dim()) return false;
      call.seed = *tensor(kSeed).const_data_ptr<int64_t>();
    }
    return read_tables() && read_operand(kMask, call.mask) && read_operand(kBias, call.bias);
  }

  bool has(int place) const { return arguments_[place].isTensor() && tensor(place).defined(); }
  const Tensor& tensor(int place) const { return arguments_[place].toTensor(); }
  const Tensor& contiguous(int place) {
    if (tensor(place).is_contiguous()) return tensor(place);
    return copies_[place] = tensor(place).contiguous();
  }

 private:
  bool read_heads(int place, Heads& heads) {
    const int64_t rank = tensor(place).dim();
    if ((rank != 3 && rank != 4) || tensor(place).numel() == 0 ||
        tensor(place).scalar_type() != tensor(kQuery).scalar_type()) {
      return false;
    }
    const Tensor& source = tensor(place).stride(-1) == 1 ? tensor(place) : contiguous(place);
    const int64_t page = source.size(-3), rows = rank == 4 ? source.size(0) * page : page;
    // Pages that follow one another are one page, which saves a division for each row.
    const bool flat = source.stride(0) == page * source.stride(-3);
    heads = {bytes_of(source), rows,             flat ? rows : page, source.size(-2),
             source.size(-1),  source.stride(0), source.stride(-3),  source.stride(-2)};
    return call.query.heads % heads.heads == 0;
  }

  bool read_table(int place, int64_t size, const int64_t*& table) {
    if (!has(place)) return true;
    const Tensor& source = tensor(place);
    if (source.scalar_type() != at::kLong || source.dim() != 1 || source.numel() != size) return false;
    table = contiguous(place).const_data_ptr<int64_t>();
    return true;
  }

  bool read_offsets(int place, int64_t limit, const int64_t*& offsets) {
    if (!read_table(place, call.sequences + 1, offsets) || !offsets) return false;
    return offsets[0] >= 0 && offsets[call.sequences] <= limit &&
           std::is_sorted(offsets, offsets + call.sequences + 1);
  }

  bool read_tables() {
    call.sequences = tensor(kQueryOffsets).numel() - 1;
    const int64_t entries = has(kKeyRows) ? tensor(kKeyRows).numel() : call.key.rows;
    if (call.sequences < 0 || !read_offsets(kQueryOffsets, call.query.rows, call.query_offsets) ||
        !read_offsets(kKeyOffsets, entries, call.key_offsets) ||
        !read_table(kKeyRows, entries, call.key_rows) ||
        !read_table(kQueryPositions, call.query.rows, call.query_positions) ||
        !read_table(kKeyPositions, entries, call.key_positions)) {
      return false;
    }
    return !call.key_rows || positions_fit(call.key_offsets, call.key_rows, call.key.rows);
  }

  bool positions_fit(const int64_t* offsets, const int64_t* positions, int64_t limit) const {
    if (positions) return all_below(positions + offsets[0], positions + offsets[call.sequences], limit);
    for (int64_t i = 0; i < call.sequences; ++i) {
      if (offsets[i + 1] - offsets[i] > limit) return false;
    }
    return true;
  }

  bool read_operand(int place, ScoreOperand& operand) const {
    if (!has(place)) return true;
    const Tensor& source = tensor(place);
    const auto dtype = dtype_of(source);
    if (source.dim() != 4 || (place == kMask ? source.scalar_type() != at::kBool : !dtype)) return false;
    operand = layout_of(source);
    operand.dtype = dtype.value_or(Dtype::Float);
    const auto size = source.sizes();
    return (size[0] == 1 || size[0] == call.sequences) &&
           (size[1] == 1 || size[1] == call.query.heads) &&
           (size[2] == 1 || positions_fit(call.query_offsets, call.query_positions, size[2])) &&
           (size[3] == 1 || positions_fit(call.key_offsets, call.key_positions, size[3]));
  }

  Arguments arguments_;
  Tensor copies_[kBiasGrad];
};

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
