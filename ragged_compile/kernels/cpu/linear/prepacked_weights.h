// The prepacked copies of frozen weights.
#pragma once

#include <array>
#include <cstring>
#include <map>
#include <mutex>

#include "../common/arguments.h"

namespace ragged {

class PrepackedWeights {
 public:
  // Never destroyed: weights may be freed while the process exits.
  static PrepackedWeights& instance() {
    static auto* cache = new PrepackedWeights;
    return *cache;
  }

  Prepacked get(const Tensor& tensor, const Matrix& weight, Arithmetic arithmetic,
                Precision precision) {
    const bool is_narrow = precision != Precision::Full;
    int64_t storage, version;
    ask_host(&interface::Host::identify, tensor.handle, &storage, &version);
    const Key key = {storage,
                     reinterpret_cast<int64_t>(weight.data),
                     weight.rows,
                     weight.columns,
                     weight.row_stride,
                     weight.column_stride,
                     static_cast<int64_t>(weight.dtype),
                     arithmetic.kind,
                     static_cast<int64_t>(arithmetic.dtype)};
    const Stamp stamp = stamp_of(weight, version, is_narrow);
    {
      std::lock_guard lock(mutex_);
      const auto found = entries_.find(key);
      if (found != entries_.end() && found->second.stamp == stamp) return found->second.prepacked;
    }
    // Python calls forget() when the storage dies, which is before its address can be used again.
    auto prepacked = prepack_weight(weight, arithmetic);
    ask_host(&interface::Host::watch, tensor.handle, weight.data, is_narrow ? span_of(weight) : 0);
    std::lock_guard lock(mutex_);
    entries_[key] = {.stamp = stamp, .prepacked = prepacked};
    return prepacked;
  }

  // Drops the copies of one storage, or of all for 0.
  void forget(int64_t storage) {
    std::lock_guard lock(mutex_);
    if (storage == 0) return entries_.clear();
    entries_.erase(entries_.lower_bound({storage}), entries_.lower_bound({storage + 1}));
  }

  int64_t count() {
    std::lock_guard lock(mutex_);
    return entries_.size();
  }

 private:
  static constexpr int64_t kSamples = 8;
  using Key = std::array<int64_t, 9>;
  using Stamp = std::array<uint32_t, kSamples + 1>;
  struct Entry {
    Stamp stamp;
    Prepacked prepacked;
  };

  static int64_t span_of(const Matrix& weight) {
    return weight.at(weight.rows - 1, weight.columns - 1) - weight.data;
  }

  // The version counter misses writes through `.data`, and the views that Inductor makes have their
  // own. A few values along the diagonal catch a whole update in those cases too. Behind a
  // narrow copy, only the first values are kept in memory.
  static Stamp stamp_of(const Matrix& weight, int64_t version, bool is_narrow) {
    Stamp stamp = {};
    for (int64_t i = 0; i < kSamples; ++i) {
      const char* sample = weight.at(weight.rows * i / kSamples, weight.columns * i / kSamples);
      const int64_t early = i % (weight.column_stride == 1 ? weight.columns : weight.rows);
      if (is_narrow) sample = weight.column_stride == 1 ? weight.at(0, early) : weight.at(early, 0);
      std::memcpy(&stamp[i], sample, size_of(weight.dtype));
    }
    stamp[kSamples] = version;
    return stamp;
  }

  std::mutex mutex_;
  std::map<Key, Entry> entries_;
};

}  // namespace ragged
