// The arguments and results of an op. The methods have the names and meanings that they have in
// torch, whose tensors the bridge owns.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <span>
#include <string_view>

#include "../interface.h"
#include "../kernels.h"

namespace ragged {

using interface::kBool, interface::kFloat, interface::kLong, interface::ScalarType;
using Shape = std::span<const int64_t>;

// The bridge that made this thread's current call.
inline thread_local interface::Host* host = nullptr;

// The bridge has the error, and raises it once the op has returned.
struct HostFailed {};

template <typename Request, typename... Given>
void ask_host(Request interface::Host::* request, Given... given) {
  host->answered = 0;
  (host->*request)(host, given...);
  if (!host->answered) throw HostFailed();
}

struct Tensor : interface::Tensor {
  ScalarType scalar_type() const { return type; }
  int64_t dim() const { return rank; }
  Shape sizes() const { return Shape(shape, rank); }
  int64_t size(int64_t dim) const { return shape[dim < 0 ? dim + rank : dim]; }
  int64_t stride(int64_t dim) const { return strides[dim < 0 ? dim + rank : dim]; }
  int64_t numel() const { return std::reduce(shape, shape + rank, int64_t{1}, std::multiplies()); }

  template <typename T = void>
  const T* const_data_ptr() const {
    return reinterpret_cast<const T*>(data);
  }
  // Only for a tensor that the op has made.
  template <typename T = void>
  T* mutable_data_ptr() const {
    return reinterpret_cast<T*>(data);
  }

  bool is_contiguous() const {
    for (int64_t dim = rank - 1, step = 1; dim >= 0; step *= shape[dim--]) {
      if (shape[dim] != 1 && strides[dim] != step) return false;
    }
    return true;
  }
  Tensor contiguous() const { return to(type); }
  // The result is contiguous.
  Tensor to(ScalarType wanted) const {
    Tensor result = *this;
    if (wanted != type || !is_contiguous()) {
      ask_host(&interface::Host::convert, handle, wanted, &result);
    }
    return result;
  }
};

class Arguments;

class Value {
 public:
  explicit Value(const interface::Value& value) : value_(value) {}

  bool isNone() const { return value_.kind == interface::Value::kNone; }
  bool isTensor() const { return value_.kind == interface::Value::kTensor; }
  Tensor toTensor() const { return {value_.tensor}; }
  bool toBool() const { return value_.integer; }
  int64_t toInt() const { return value_.integer; }
  double toDouble() const { return value_.real; }
  std::string_view toStringView() const {
    return std::string_view(static_cast<const char*>(value_.items.start), value_.items.size);
  }
  Arguments toListRef() const;

  template <typename T>
  std::optional<T> toOptional() const {
    if (isNone()) return std::nullopt;
    return std::is_integral_v<T> ? T(toInt()) : T(toDouble());
  }

 private:
  const interface::Value& value_;
};

class Arguments {
 public:
  Arguments(const interface::Value* values, size_t count) : values_(values), count_(count) {}

  size_t size() const { return count_; }
  bool empty() const { return count_ == 0; }
  Value operator[](size_t place) const { return Value(values_[place]); }
  Arguments slice(size_t first) const { return slice(first, count_ - first); }
  Arguments slice(size_t first, size_t count) const { return {values_ + first, count}; }

 private:
  const interface::Value* values_;
  size_t count_;
};

inline Arguments Value::toListRef() const {
  return Arguments(static_cast<const interface::Value*>(value_.items.start), value_.items.size);
}

// With no results, the op declines the call.
class Results {
 public:
  Results(std::initializer_list<Tensor> tensors = {}) {
    for (const Tensor& tensor : tensors) push_back(tensor);
  }

  int64_t size() const { return count_; }
  void push_back(const Tensor& tensor) { tensors_[count_++] = tensor; }
  Tensor& operator[](int64_t place) { return tensors_[place]; }
  Tensor& back() { return tensors_[count_ - 1]; }

 private:
  Tensor tensors_[interface::kMostResults];
  int64_t count_ = 0;
};

inline std::optional<Dtype> dtype_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case interface::kFloat:
      return Dtype::Float;
    case interface::kBFloat16:
      return Dtype::BFloat16;
    case interface::kHalf:
      return Dtype::Half;
    default:
      return std::nullopt;
  }
}

inline const char* bytes_of(const Tensor& tensor) { return tensor.data; }

inline Tensor empty(Shape shape, ScalarType type) {
  Tensor result;
  ask_host(&interface::Host::empty, type, std::ssize(shape), shape.data(), &result);
  return result;
}

inline Tensor empty(std::initializer_list<int64_t> shape, ScalarType type) {
  return empty(Shape(shape.begin(), shape.size()), type);
}

}  // namespace ragged
