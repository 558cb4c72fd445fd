// Cuts an attention call into tasks.
//
// With many queries, a bundle is a run of one sequence's queries, and threads take whole bundles.
// With few, a bundle holds neighbouring sequences whose key rows begin alike (beams), so that they
// read that prefix once, and threads take parts of its keys.
//
// A sequence's result must not depend on its batch. So packed keys, which are those with positions,
// are summed in one way for any number of queries. A single query that shares no prefix is cut into
// blocks and parts by its own keys alone, from the first that it sees.
#pragma once

#include "block.h"

namespace ragged {
namespace {

constexpr int64_t kSharedKeys = 16;   // a shorter prefix is not worth a block of its own
constexpr int64_t kStagingRows = 12;  // reading a key costs about as much as this many rows
constexpr int64_t kTasksPerThread = 4;
constexpr int64_t kBriefRows = 2 * kFewQueryRows;  // up to here, threads share out the keys
constexpr int64_t kStateFloats = 1 << 15;  // for a task's queries and sums, to stay in the cache

// Whether these rows read their keys in place, which sums them in another order.
inline bool are_few(const AttentionCall& call, int64_t rows) {
  return rows <= kFewQueryRows && !call.key_positions;
}

// Query rows [first, last) and the blocks [block, block_end) that cover their keys.
struct Bundle {
  int64_t first, last, block, block_end, cost;
  // With more than one part, each leaves its state in the partials, to be merged.
  int64_t parts = 1, partials = 0;
};

struct Task {
  int64_t bundle, head, head_end, part;
};

class Plan {
 public:
  std::vector<Block> blocks;
  std::vector<Bundle> bundles;
  std::vector<Task> tasks;
  int64_t threads = 1, partial_rows = 0;

  explicit Plan(const AttentionCall& call)
      : call_(call), group_(group_size(call)), queries_(max<int64_t>(kQueryRows / group_, 1)) {
    for (int64_t sequence = 0; sequence < call.sequences;) sequence = add_bundles(sequence);
    int64_t total = 0;
    for (const Bundle& bundle : bundles) total += bundle.cost;
    threads = total < kSerialWork ? 1 : usable_;
    const int64_t share = threads == 1 ? total : total / (threads * kTasksPerThread);
    for (size_t i = 0; i < bundles.size(); ++i) add_tasks(i, max(share, kSerialWork / 2));
  }

 private:
  int64_t keys_of(int64_t sequence) const {
    return call_.key_offsets[sequence + 1] - call_.key_offsets[sequence];
  }

  // How many of the first `limit` rows two sequences have in common.
  int64_t count_equal(const int64_t* table, int64_t one, int64_t other, int64_t limit) const {
    const int64_t* rows = table + call_.key_offsets[one];
    return std::mismatch(rows, rows + limit, table + call_.key_offsets[other]).first - rows;
  }

  int64_t left_padding(int64_t sequence) const {
    const ScoreOperand& mask = call_.mask;
    if (!mask.data || mask.head_stride || call_.key_positions || call_.scoring.fill != -kInfinity) {
      return 0;
    }
    const int64_t position = query_position(call_, sequence, call_.query_offsets[sequence]);
    const char* line = mask.data + mask.row(sequence, 0, position);
    int64_t key = 0;
    while (key < keys_of(sequence) && !line[key * mask.key_stride]) ++key;
    return key;
  }

  // Returns the next sequence that is in no bundle.
  int64_t add_bundles(int64_t sequence) {
    const int64_t* offsets = call_.query_offsets;
    int64_t end = sequence + 1, shared = keys_of(sequence);
    while (call_.key_rows && !call_.key_positions && end < call_.sequences &&
           offsets[end + 1] - offsets[sequence] <= queries_) {
      int64_t same = count_equal(call_.key_rows, sequence, end, min(shared, keys_of(end)));
      if (call_.value_rows != call_.key_rows)
        same = count_equal(call_.value_rows, sequence, end, same);
      // A newcomer must save more reads than it costs the others by shortening their prefix.
      if (same < kSharedKeys || same < (shared - same) * (end - sequence - 1)) break;
      shared = same;
      ++end;
    }

    const int64_t count = offsets[end] - offsets[sequence];
    const int64_t step = count ? ceil_div(count, ceil_div(count, queries_)) : 1;
    const int64_t start = count == 1 && end == sequence + 1 ? left_padding(sequence) : 0;
    for (int64_t first = offsets[sequence]; first < offsets[end]; first += step) {
      const int64_t last = min(first + step, offsets[end]), block = blocks.size();
      bundles.push_back({.first = first, .last = last, .block = block, .block_end = block});
      add_blocks({.sequence = sequence,
                  .first = first,
                  .last = last,
                  .key = start,
                  .count = shared - start});
      for (int64_t own = sequence; own < end && end > sequence + 1; ++own) {
        add_blocks({.sequence = own,
                    .first = offsets[own],
                    .last = offsets[own + 1],
                    .key = shared,
                    .count = keys_of(own) - shared});
      }
    }
    return end;
  }

  void add_blocks(const Block& span) {
    if (span.first == span.last) return;
    const int64_t rows = (span.last - span.first) * group_;
    const int64_t step = are_few(call_, rows) ? kBlockKeys / 2 : kBlockKeys;
    const int64_t per_key = (call_.key.width + call_.value.width) * (call_.query.heads / group_);
    for (int64_t key = 0; key < span.count; key += step) {
      const int64_t count = min(step, span.count - key);
      const Block block{.sequence = span.sequence,
                        .first = span.first,
                        .last = span.last,
                        .key = span.key + key,
                        .count = count};
      if (is_out_of_reach(call_, block)) continue;
      blocks.push_back(block);
      bundles.back().cost += (rows + kStagingRows) * round_up(count, kLanes) * per_key;
    }
    bundles.back().block_end = blocks.size();
  }

  void add_tasks(int64_t index, int64_t share) {
    Bundle& bundle = bundles[index];
    const int64_t heads = call_.query.heads, groups = heads / group_;
    const int64_t rows = (bundle.last - bundle.first) * group_;
    // Each task starts on cold memory, which counts where memory sets the pace.
    if (rows <= kBriefRows) share *= 2;
    const int64_t pieces = max<int64_t>((bundle.cost + share / 2) / share, 1);
    // Parts of the keys keep each thread on memory of its own, and are cheap to merge for few rows.
    const bool is_brief = rows <= kBriefRows || rows == group_;
    if (!call_.key_positions && (is_brief || pieces > groups)) {
      const int64_t most = !is_brief ? pieces : usable_ == 1 ? 1 : usable_ * kTasksPerThread / 2;
      bundle.parts = std::clamp<int64_t>((bundle.block_end - bundle.block) / 2, 1, most);
    }
    if (bundle.parts > 1) {
      bundle.partials = partial_rows;
      partial_rows += bundle.parts * rows * groups;
    }
    const int64_t fitting = kStateFloats / (rows * (call_.key.width + call_.value.width));
    const bool by_keys_alone = rows <= kBriefRows && bundle.parts >= threads;
    const int64_t wanted =
        by_keys_alone ? groups : ceil_div(groups, ceil_div(pieces, bundle.parts));
    const int64_t step = std::clamp<int64_t>(fitting, 1, wanted) * group_;
    for (int64_t part = 0; part < bundle.parts; ++part) {
      for (int64_t head = 0; head < heads; head += step) {
        tasks.push_back(
            {.bundle = index, .head = head, .head_end = min(head + step, heads), .part = part});
      }
    }
  }

  const AttentionCall& call_;
  const int64_t group_, queries_, usable_ = usable_threads();
};

}  // namespace
}  // namespace ragged
