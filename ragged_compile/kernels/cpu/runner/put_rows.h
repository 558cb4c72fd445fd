// `pages[rows] = values` for a few rows, which takes torch longer to set up than to do.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstring>

namespace ragged {
namespace {

constexpr int64_t kMostPutBytes = 1 << 16;

// With no subclass, lazy negation or derivative.
bool is_plain(const at::Tensor& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet plain({DispatchKey::CPU, DispatchKey::ADInplaceOrView,
                                       DispatchKey::AutogradCPU, DispatchKey::AutocastCPU});
  return tensor.defined() && plain.isSupersetOf(tensor.key_set()) && !tensor.requires_grad() &&
         !tensor._fw_grad(0).defined();
}

// Takes the arguments of `index_put_`. Does nothing, and returns false, for any other call.
bool put_rows(c10::ArrayRef<c10::IValue> given) {
  const c10::ArrayRef<c10::IValue> indices = given[1].toListRef();
  if (indices.size() != 1 || !indices[0].isTensor() || given[3].toBool()) return false;
  const at::Tensor &pages = given[0].toTensor(), &rows = indices[0].toTensor(),
                   &values = given[2].toTensor();
  const bool has_mode =
      !c10::default_included_set.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_);
  if (has_mode || !is_plain(pages) || !is_plain(rows) || !is_plain(values) ||
      pages.is_inference() || rows.scalar_type() != at::kLong ||
      values.scalar_type() != pages.scalar_type() || !pages.dim() || !pages.is_contiguous() ||
      !rows.is_contiguous() || !values.numel() || values.nbytes() > kMostPutBytes ||
      values.dim() != rows.dim() + pages.dim() - 1 ||
      values.sizes().slice(0, rows.dim()) != rows.sizes() ||
      values.sizes().slice(rows.dim()) != pages.sizes().slice(1) || pages.is_alias_of(values) ||
      pages.is_alias_of(rows)) {
    return false;
  }
  int64_t width = 1;
  for (int64_t dim = values.dim() - 1; dim >= rows.dim(); width *= values.size(dim--)) {
    if (values.size(dim) != 1 && values.stride(dim) != width) return false;
  }
  const c10::IntArrayRef places(rows.const_data_ptr<int64_t>(), rows.numel());
  for (const int64_t place : places) {
    if (place < 0 || place >= pages.size(0)) return false;
  }
  const int64_t size = pages.itemsize();
  char* target = static_cast<char*>(pages.mutable_data_ptr());
  for (size_t i = 0; i < places.size(); ++i) {
    const char* source = static_cast<const char*>(values.const_data_ptr());
    for (int64_t dim = rows.dim() - 1, left = i; dim >= 0; left /= rows.size(dim--)) {
      source += left % rows.size(dim) * values.stride(dim) * size;
    }
    std::memcpy(target + places[i] * width * size, source, width * size);
  }
  pages.unsafeGetTensorImpl()->bump_version();
  return true;
}

}  // namespace
}  // namespace ragged
