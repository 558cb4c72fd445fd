// Finds the rows of a batch that are equal. ops/equal_rows.py has the definition.
//
// The visible rows of all the sequences form a tree of prefixes. A hash only finds the candidates
// for a row's node: each is then compared with the row itself.
#pragma once

#include <cstring>
#include <map>
#include <unordered_map>
#include <vector>

#include "../common/arguments.h"

namespace ragged {
namespace {

class EqualRows {
 public:
  enum { kKeep, kIsVisible, kIsOpen, kIsUnique, kFeatures, kPairs };

  // Checks every shape that `run` relies on.
  bool parse(Arguments arguments) {
    const Tensor keep = arguments[kKeep].toTensor();
    if (keep.dim() != 2) return false;
    batch_ = keep.size(0), length_ = keep.size(1);
    for (int place = kKeep; place <= kIsUnique; ++place) {
      const Tensor flags = arguments[place].toTensor();
      if (flags.scalar_type() != kBool || flags.dim() != 2) return false;
      if (!add(flags_, flags, {0, 1})) return false;
    }
    const Arguments features = arguments[kFeatures].toListRef(),
                    pairs = arguments[kPairs].toListRef();
    for (size_t i = 0; i < features.size(); ++i) {
      const Tensor given = features[i].toTensor();
      if (given.dim() != 3 || !add(features_, given, {0, 1})) return false;
    }
    for (size_t i = 0; i < pairs.size(); ++i) {
      const Tensor given = pairs[i].toTensor();
      if (given.dim() != 4 || !add(pairs_, given, {0, 2, 3})) return false;
    }
    return true;
  }

  Tensor run() {
    const Tensor result = empty({batch_, length_}, kLong);
    int64_t* owners = result.mutable_data_ptr<int64_t>();
    std::fill_n(owners, batch_ * length_, -1);
    chains_.resize(batch_);
    // The first row that depends on a whole sequence, by that sequence's last node and its own.
    std::map<std::pair<int64_t, int64_t>, int64_t> in_whole;
    std::vector<int64_t> open;
    for (int64_t b = 0; b < batch_; ++b) {
      int64_t parent = -1;
      bool sees_open = false;
      open.clear();
      for (int64_t l = 0; l < length_; ++l) {
        if (!flag(kKeep, b, l)) continue;
        const int64_t node = find_node(b, l, parent), row = b * length_ + l;
        if (sees_open || flag(kIsOpen, b, l)) {
          owners[row] = node;
          open.push_back(row);
        } else {
          if (nodes_[node].owner < 0) nodes_[node].owner = row;
          owners[row] = nodes_[node].owner;
        }
        if (flag(kIsVisible, b, l)) {
          parent = node, sees_open |= flag(kIsOpen, b, l);
          chains_[b].push_back(l);
        }
      }
      for (int64_t row : open) {
        owners[row] = in_whole.try_emplace({parent, owners[row]}, row).first->second;
      }
    }
    return result;
  }

 private:
  // Elements by sequence, position, a second position and an index within those. Steps are bytes.
  struct Values {
    const char* data;
    int64_t size, steps[3], count, count_step;

    uint64_t at(int64_t b, int64_t l, int64_t m, int64_t i) const {
      const char* place = data + b * steps[0] + l * steps[1] + m * steps[2] + i * count_step;
      switch (size) {
        case 1:
          return *reinterpret_cast<const uint8_t*>(place);
        case 2:
          return *reinterpret_cast<const uint16_t*>(place);
        case 4:
          return *reinterpret_cast<const uint32_t*>(place);
        default:
          return *reinterpret_cast<const uint64_t*>(place);
      }
    }
  };

  // A row, after `depth` visible rows whose last has the node `parent`, `gap` positions back.
  struct Node {
    int64_t b, l, parent, depth, gap, owner = -1;
  };

  // `dims` are the tensor's batch and its positions, each of which may be broadcast.
  bool add(std::vector<Values>& list, const Tensor& tensor, std::initializer_list<int> dims) const {
    constexpr int64_t kSizes[interface::kOtherType] = {4, 2, 2, 8, 1, 1};
    if (tensor.scalar_type() == interface::kOtherType) return false;
    Values values{.data = tensor.data, .size = kSizes[tensor.scalar_type()], .count = 1};
    int place = 0;
    for (int dim : dims) {
      if (tensor.size(dim) != 1 && tensor.size(dim) != (place ? length_ : batch_)) return false;
      values.steps[place++] = tensor.size(dim) == 1 ? 0 : tensor.stride(dim) * values.size;
    }
    if (tensor.dim() > 2) {
      const int inner = tensor.dim() == 3 ? 2 : 1;
      values.count = tensor.size(inner), values.count_step = tensor.stride(inner) * values.size;
    }
    list.push_back(values);
    return true;
  }

  bool flag(int which, int64_t b, int64_t l) const { return flags_[which].at(b, l, 0, 0); }

  int64_t find_node(int64_t b, int64_t l, int64_t parent) {
    const std::vector<int64_t>& chain = chains_[b];
    const Node row{b, l, parent, std::ssize(chain), chain.empty() ? 0 : l - chain.back()};
    if (!flag(kIsUnique, b, l)) {
      uint64_t hash = parent * 0x9E3779B97F4A7C15 + row.gap;
      for (const Values& values : features_) {
        for (int64_t i = 0; i < values.count; ++i) {
          hash = (hash ^ hash >> 32 ^ values.at(b, l, 0, i)) * 0x9E3779B97F4A7C15;
        }
      }
      for (auto [found, end] = by_hash_.equal_range(hash); found != end; ++found) {
        if (are_equal(nodes_[found->second], row)) return found->second;
      }
      by_hash_.emplace(hash, nodes_.size());
    }
    nodes_.push_back(row);
    return nodes_.size() - 1;
  }

  bool are_equal(const Node& x, const Node& y) const {
    if (x.parent != y.parent || x.gap != y.gap) return false;
    if (flag(kIsVisible, x.b, x.l) != flag(kIsVisible, y.b, y.l)) return false;
    const auto agree = [&](const Values& values, int64_t xl, int64_t xm, int64_t yl, int64_t ym) {
      for (int64_t i = 0; i < values.count; ++i) {
        if (values.at(x.b, xl, xm, i) != values.at(y.b, yl, ym, i)) return false;
      }
      return true;
    };
    for (const Values& values : features_) {
      if (!agree(values, x.l, 0, y.l, 0)) return false;
    }
    for (const Values& values : pairs_) {
      if (!agree(values, x.l, x.l, y.l, y.l)) return false;
      for (int64_t k = 0; k < x.depth; ++k) {
        const int64_t xk = chains_[x.b][k], yk = chains_[y.b][k];
        if (!agree(values, x.l, xk, y.l, yk) || !agree(values, xk, x.l, yk, y.l)) return false;
      }
    }
    return true;
  }

  int64_t batch_ = 0, length_ = 0;
  std::vector<Values> flags_, features_, pairs_;
  std::vector<std::vector<int64_t>> chains_;  // the positions of each sequence's visible rows
  std::vector<Node> nodes_;
  std::unordered_multimap<uint64_t, int64_t> by_hash_;
};

Results run_equal_rows(Arguments arguments) {
  EqualRows finder;
  return finder.parse(arguments) ? Results{finder.run()} : Results{};
}

}  // namespace
}  // namespace ragged
