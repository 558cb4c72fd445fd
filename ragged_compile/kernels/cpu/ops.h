// The table of ops. Python defines their schemas, and a bridge connects the two by name.
//
// Each `run_*` checks everything that its kernel relies on, and returns no results for a call that
// it does not take. That call goes to the op's reference, which computes it or names the mistake.
#pragma once

#include <algorithm>

#include "attention/parser.h"
#include "common/workers.h"
#include "fused/binding.h"
#include "fused/dropout.h"
#include "fused/pooling.h"
#include "fused/recurrence.h"
#include "linear/binding.h"
#include "sharing/equal_rows.h"

namespace ragged {
namespace {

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

template <auto run>
int64_t entry(interface::Host* caller, const interface::Value* arguments, int64_t count,
              int64_t* handles) {
  // A request to the bridge may run Python, which may call another op.
  struct Restore {
    interface::Host* outer;
    ~Restore() { host = outer; }
  } restore{std::exchange(host, caller)};
  try {
    auto results = run(Arguments(arguments, count));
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
    {"_linear_of_each", entry<run_linear_of_each>},
    {"_grouped_linear", entry<run_grouped_linear>},
    {"_attention", entry<run_attention<false>>},
    {"_attention_with_stats", entry<run_attention<true>>},
    {"_attention_backward", entry<run_attention_backward>},
    {"_equal_rows", entry<run_equal_rows>},
    {"_norm", entry<run_norm>},
    {"_rotary", entry<run_rotary>},
    {"_pooled_sum", entry<run_pooled_sum>},
    {"_dropout", entry<run_dropout>},
    {"_delta_step", entry<run_delta<false>>},
    {"_delta_scan", entry<run_delta<true>>},
    {"_short_convolution", entry<run_short_convolution>},
    {},
};

}  // namespace
}  // namespace ragged
