// Registers the core's ops as the CPU implementations of the raw ops, which Python defines.
//
// This unit alone uses torch's C++ API, so it is built for one release of torch and for any CPU.
// A call that the core declines goes to the op's reference, which computes it or names the mistake.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include <algorithm>

#include "interface.h"
// Part of this unit, so that torch's headers are read once.
#include "runner/interpreter.cpp"

namespace ragged::interface {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;

constexpr at::ScalarType kTorchTypes[kOtherType] = {at::kFloat, at::kBFloat16, at::kHalf,
                                                    at::kLong,  at::kBool,     at::kChar};

c10::OperatorHandle find_op(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
}

Tensor describe(const at::Tensor& tensor) {
  return {.type = ScalarType(std::ranges::find(kTorchTypes, tensor.scalar_type()) - kTorchTypes),
          .rank = tensor.dim(),
          .data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())),
          .shape = tensor.sizes().data(),
          .strides = tensor.strides().data(),
          .handle = reinterpret_cast<int64_t>(tensor.unsafeGetTensorImpl())};
}

at::Tensor tensor_of(int64_t handle) {
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(
      reinterpret_cast<c10::TensorImpl*>(handle)));
}

size_t count_values(Arguments given) {
  size_t count = given.size();
  for (const c10::IValue& one : given) count += one.isList() ? count_values(one.toListRef()) : 0;
  return count;
}

// Writes the values at `next`, then the items of their lists. Returns the end of what it wrote.
Value* describe(Arguments given, Value* next) {
  Value* end = next + given.size();
  for (const c10::IValue& one : given) {
    Value& value = *next++;
    // Through the dispatcher, a missing tensor may arrive as an undefined one.
    if (one.isTensor() && one.toTensor().defined()) {
      value = {.kind = Value::kTensor, .tensor = describe(one.toTensor())};
    } else if (one.isInt() || one.isBool()) {
      value = {.kind = Value::kInteger, .integer = one.isInt() ? one.toInt() : one.toBool()};
    } else if (one.isDouble()) {
      value = {.kind = Value::kReal, .real = one.toDouble()};
    } else if (one.isString()) {
      const std::string& text = one.toStringRef();
      value = {.kind = Value::kText, .items = {text.data(), std::ssize(text)}};
    } else if (one.isList()) {
      value = {.kind = Value::kList, .items = {end, std::ssize(one.toListRef())}};
      end = describe(one.toListRef(), end);
    } else {
      TORCH_CHECK_TYPE(one.isNone() || one.isTensor(), "a kernel cannot take a ", one.tagKind());
      value.kind = Value::kNone;
    }
  }
  return end;
}

// Owns the tensors that one call makes, and holds an error until the core has returned.
struct Call : Host {
  c10::SmallVector<at::Tensor, 8> made;
  std::exception_ptr error;

  Call()
      : Host{.empty = guarded<&Call::make_empty>,
             .convert = guarded<&Call::make_converted>,
             .identify = guarded<&Call::read_identity>,
             .watch = guarded<&Call::start_watching>,
             .multiply = guarded<&Call::multiply_matrices>} {}

  template <auto method, typename... Given>
  static void guarded(Host* host, Given... given) {
    Call* call = static_cast<Call*>(host);
    try {
      (call->*method)(given...);
      call->answered = 1;
    } catch (...) {
      call->error = std::current_exception();
    }
  }

  void make_empty(ScalarType type, int64_t rank, const int64_t* shape, Tensor* result) {
    const c10::IntArrayRef sizes(shape, rank);
    *result = describe(made.emplace_back(at::detail::empty_cpu(sizes, kTorchTypes[type])));
  }

  void make_converted(int64_t handle, ScalarType type, Tensor* result) {
    *result = describe(made.emplace_back(tensor_of(handle).to(kTorchTypes[type]).contiguous()));
  }

  void read_identity(int64_t handle, int64_t* storage, int64_t* version) {
    auto* tensor = reinterpret_cast<c10::TensorImpl*>(handle);
    *storage = reinterpret_cast<int64_t>(tensor->storage().unsafeGetStorageImpl());
    *version = tensor->is_inference() ? 0 : tensor->version_counter().current_version();
  }

  void start_watching(int64_t handle, const char* start, int64_t bytes) {
    torch::jit::Stack stack{tensor_of(handle), reinterpret_cast<int64_t>(start), bytes};
    find_op("ragged::_watch_prepacked").callBoxed(stack);
  }

  void multiply_matrices(ScalarType type, int64_t rows, int64_t inputs, int64_t outputs,
                         const void* x, const void* weight, void* product) {
    const auto matrix = [&](const void* data, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
      return at::from_blob(const_cast<void*>(data), sizes, strides, kTorchTypes[type]);
    };
    at::Tensor result = matrix(product, {rows, outputs}, {outputs, 1});
    at::mm_out(result, matrix(x, {rows, inputs}, {inputs, 1}),
               matrix(weight, {inputs, outputs}, {1, inputs}));
  }
};

void call_reference(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  find_op(op.schema().name() + "_reference").callBoxed(stack);
}

class KernelOrReference : public c10::OperatorKernel {
 public:
  explicit KernelOrReference(Op kernel) : kernel_(kernel) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const Arguments arguments = torch::jit::last(*stack, op.schema().arguments().size());
    c10::SmallVector<Value, 32> values;
    values.resize_for_overwrite(count_values(arguments));
    describe(arguments, values.data());

    Call call;
    c10::SmallVector<int64_t, 32> results;
    results.resize_for_overwrite(kMostResults + values.size());
    const int64_t count = kernel_.run(&call, values.data(), arguments.size(), results.data());
    if (count == kDeclined) return call_reference(op, stack);
    if (count == kHostFailed) std::rethrow_exception(call.error);
    if (count == kOutOfMemory) throw std::bad_alloc();
    torch::jit::drop(*stack, arguments.size());
    if (op.schema().returns()[0].type()->kind() == c10::TypeKind::ListType) {
      c10::List<at::Tensor> list;
      for (int64_t i = 0; i < count; ++i) list.push_back(tensor_of(results[i]));
      return stack->push_back(std::move(list));
    }
    for (int64_t i = 0; i < count; ++i) stack->emplace_back(tensor_of(results[i]));
  }

 private:
  const Op kernel_;
};

bool needs_derivative(const c10::IValue& argument) {
  if (argument.isList()) return std::ranges::any_of(argument.toListRef(), needs_derivative);
  if (!argument.isTensor() || !argument.toTensor().defined()) return false;
  const at::Tensor& tensor = argument.toTensor();
  return (tensor.requires_grad() && c10::GradMode::is_enabled()) || tensor._fw_grad(0).defined();
}

// The autograd kernel of ops/library.py, without Python for a call that needs no derivative.
void guard_derivatives(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
  const Arguments arguments = torch::jit::last(*stack, op.schema().arguments().size());
  if (std::ranges::any_of(arguments, needs_derivative)) return call_reference(op, stack);
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

}  // namespace

EXPORTED void ragged_register(const Op* ops, WithTeam with_team) {
  core_with_team = with_team;
  using torch::CppFunction;
  static torch::Library library(torch::Library::FRAGMENT, "ragged", {}, __FILE__, __LINE__);
  for (const Op* op = ops; op->name; ++op) {
    auto kernel = CppFunction::makeFromBoxedFunctor(std::make_unique<KernelOrReference>(*op));
    library.impl(op->name, torch::dispatch(c10::DispatchKey::CPU, std::move(kernel)));
    library.impl(op->name,
                 torch::dispatch(c10::DispatchKey::AutogradCPU,
                                 CppFunction::makeFromBoxedFunction<&guard_derivatives>()));
  }
}

}  // namespace ragged::interface
