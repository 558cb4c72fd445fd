// What forward and backward share: a block of keys, its mask, and the rows that attend to it.
//
// A row is one query under one head. The heads of a group read the same keys and values, so a group
// of queries by heads is one matrix, and each key is read once for all of it.
#pragma once

#include <cmath>
#include <cstring>
#include <numeric>

#include "../common/dropout.h"
#include "../common/functions.h"
#include "../common/product.h"

namespace ragged {
namespace {

constexpr int64_t kBlockKeys = 128;
constexpr int64_t kQueryRows = 16 * kTileRows;    // rows that share the cost of staging a block
constexpr int64_t kFewQueryRows = 2 * kTileRows;  // up to here, a block is not staged
constexpr int64_t kQueriesAhead = 2;              // how early a query, or its output, is fetched

// A score this low has no weight in a row that has a score a tenth as low.
constexpr float kFaint = -1e30f;

inline int64_t group_size(const AttentionCall& call) {
  return std::gcd(call.query.heads / call.key.heads, call.query.heads / call.value.heads);
}

inline const char* row_address(const Heads& heads, Dtype dtype, int64_t row) {
  const int64_t page = row < heads.page_size ? 0 : row / heads.page_size;
  const int64_t slot = row - page * heads.page_size;
  return heads.data + (page * heads.page_stride + slot * heads.slot_stride) * size_of(dtype);
}

// Where, within a row of `heads`, the head that serves a query head begins.
inline int64_t head_offset(const AttentionCall& call, const Heads& heads, int64_t query_head) {
  return query_head / (call.query.heads / heads.heads) * heads.head_stride;
}

// Query rows [first, last), which begin in `sequence`, and keys [key, key + count) of the sequence.
// Queries of later sequences may be included where those have the same key rows.
struct Block {
  int64_t sequence, first, last, key, count;
};

// target[group][query][head in the group][:], for the queries [first, last) and the heads
// [head, head_end).
inline void stage_queries(const Heads& source, Dtype dtype, int64_t first, int64_t last,
                          int64_t head, int64_t head_end, int64_t group, float* target) {
  const int64_t width = source.width, stride = round_up(width, kLanes), step = source.head_stride;
  const int64_t group_stride = (last - first) * group * stride;
  with_type(dtype, [&]<typename T>(T) {
    for (int64_t query = first; query < last; ++query, target += group * stride) {
      const T* from = reinterpret_cast<const T*>(row_address(source, dtype, query)) + head * step;
      if (query + kQueriesAhead < last) {
        const T* later =
            reinterpret_cast<const T*>(row_address(source, dtype, query + kQueriesAhead));
        for (int64_t h = head; h < head_end; ++h) prefetch(later + h * step, width * sizeof(T));
      }
      float* to = target;
      for (int64_t h = head; h < head_end; h += group, to += group_stride) {
        for (int64_t i = 0; i < group; ++i, from += step) copy_row(from, width, to + i * stride);
      }
    }
  });
}

// Where a block's keys, or its values, are.
struct BlockRows {
  int64_t count = 0;
  int64_t index[kBlockKeys];
  const char* address[kBlockKeys];

  void find(const AttentionCall& call, const Block& block, const Heads& heads,
            const int64_t* table) {
    const int64_t entry = call.key_offsets[block.sequence] + block.key;
    count = block.count;
    for (int64_t j = 0; j < block.count; ++j) {
      index[j] = table ? table[entry + j] : entry + j;
      address[j] = row_address(heads, call.dtype, index[j]);
    }
  }
};

// The positions of a block's keys in one sequence.
struct KeyPositions {
  int64_t at[kBlockKeys];
  bool adjacent;

  void find(const AttentionCall& call, const Block& block, int64_t sequence) {
    const int64_t entry = call.key_offsets[sequence] + block.key;
    uint64_t gaps = 0;
    for (int64_t j = 0; j < block.count; ++j) {
      at[j] = call.key_positions ? call.key_positions[entry + j] : block.key + j;
      gaps |= static_cast<uint64_t>(at[j]) - at[0] - j;
    }
    adjacent = gaps == 0;
  }
};

inline int64_t query_position(const AttentionCall& call, int64_t sequence, int64_t query) {
  return call.query_positions ? call.query_positions[query] : query - call.query_offsets[sequence];
}

// The positions from `low` to `high`, both included.
struct Span {
  int64_t low, high;
};

// The positions of entries [first, last) of a sequence whose entries begin at `start`.
inline Span span_of(const int64_t* positions, int64_t start, int64_t first, int64_t last) {
  if (!positions) return {first - start, last - 1 - start};
  const auto [low, high] = std::minmax_element(positions + first, positions + last);
  return {*low, *high};
}

// The keys that `causal` and `window` leave to a query.
inline Span reach_of(const Scoring& scoring, int64_t position) {
  Span reach{INT64_MIN, INT64_MAX};
  if (const auto window = scoring.window) {
    reach = {max(position, reach.low + *window) - *window,
             min(position, reach.high - *window) + *window};
  }
  if (scoring.causal) reach.high = position;
  return reach;
}

enum class Overlap { None, Partial, Whole };

// How far a block's keys lie within the reach of those of its queries that are in `sequence`.
inline Overlap overlap_in(const AttentionCall& call, const Block& block, int64_t sequence) {
  if (!call.scoring.causal && !call.scoring.window) return Overlap::Whole;
  const int64_t start = call.query_offsets[sequence], key_start = call.key_offsets[sequence];
  const int64_t first = max(block.first, start),
                last = min(block.last, call.query_offsets[sequence + 1]);
  if (first >= last) return Overlap::None;
  const int64_t entry = key_start + block.key;
  const Span queries = span_of(call.query_positions, start, first, last);
  const Span keys = span_of(call.key_positions, key_start, entry, entry + block.count);
  const Span earliest = reach_of(call.scoring, queries.low),
             latest = reach_of(call.scoring, queries.high);
  if (keys.high < earliest.low || keys.low > latest.high) return Overlap::None;
  return keys.low >= latest.low && keys.high <= earliest.high ? Overlap::Whole : Overlap::Partial;
}

// Such a block is skipped without a look at its keys, its mask or its bias.
inline bool is_out_of_reach(const AttentionCall& call, const Block& block) {
  for (int64_t sequence = block.sequence; call.query_offsets[sequence] < block.last; ++sequence) {
    if (overlap_in(call, block, sequence) != Overlap::None) return false;
  }
  return true;
}

// Mask, bias, fill, reach and the end of the block, for one row: score = (product & keep) * factor
// + add. The keys outside [begin, end), a range of whole vectors, are faint or hidden.
struct alignas(kCacheLine) CoverRow {
  int32_t keep[kBlockKeys];
  float add[kBlockKeys];
  int64_t begin, end;
  bool has_faint;

  INLINE Vec kept(Vec values, int64_t key) const { return values & vload(keep + key); }
  INLINE Vec score(Vec product, Vec factor, int64_t key) const {
    return fmadd(kept(product, key), factor, vload(add + key));
  }
};

struct KeyRange {
  int64_t begin = kBlockKeys, end = 0;
  bool empty() const { return begin >= end; }
};

// Under a cap, products = tanh(q.k * scale / cap), and the cap is their factor in the score.
INLINE void apply_cap(const Scoring& scoring, float* products, KeyRange range) {
  if (!scoring.softcap) return;
  const Vec inner(scoring.scale / *scoring.softcap);
  for (int64_t j = range.begin; j < range.end; j += kLanes) {
    vstore(products + j, tanh_of(vload(products + j) * inner));
  }
}

inline float product_factor(const Scoring& scoring) {
  return scoring.softcap.value_or(scoring.scale);
}

// The cover of every row of a block. Rows that cannot differ share one.
class Cover {
 public:
  explicit Cover(const AttentionCall& call)
      : call_(call),
        group_(group_size(call)),
        per_head_(call.mask.head_stride || call.bias.head_stride) {}

  bool per_head() const { return per_head_; }
  const CoverRow& operator[](int64_t row) const { return rows_[index_[row]]; }

  void build(const Block& block, int64_t head) {
    static thread_local Buffer storage;
    const int64_t rows = (block.last - block.first) * group_, heads = per_head_ ? group_ : 1;
    rows_ = reinterpret_cast<CoverRow*>(storage.reserve(rows * sizeof(CoverRow) / sizeof(float)));
    index_.resize(rows);
    count_ = block.count;
    KeyPositions positions;
    int64_t built = 0, row = 0;
    for (int64_t sequence = block.sequence, query = block.first; query < block.last; ++sequence) {
      positions.find(call_, block, sequence);
      const int64_t first = query, last = min(block.last, call_.query_offsets[sequence + 1]);
      const bool partial = overlap_in(call_, block, sequence) != Overlap::Whole;
      for (; query < last; ++query) {
        if (partial || !call_.keys_only() || query == first) {
          const int64_t position = query_position(call_, sequence, query);
          for (int64_t h = 0; h < heads; ++h) {
            fill(rows_[built++], positions, sequence, head + h, position, partial);
          }
        }
        for (int64_t h = 0; h < group_; ++h) index_[row++] = built - (per_head_ ? heads - h : 1);
      }
    }
  }

  // The keys that can have weight in some rows, given a lower bound on each row's largest score.
  KeyRange range(int64_t first, int64_t count, const float* peaks) const {
    KeyRange range;
    for (int64_t row = first; row < first + count; ++row) {
      const CoverRow& cover = (*this)[row];
      if (cover.has_faint && !(peaks[row] > kFaint / 10)) return {0, round_up(count_, kLanes)};
      range = {min(range.begin, cover.begin), max(range.end, cover.end)};
    }
    return range;
  }

 private:
  void fill(CoverRow& row, const KeyPositions& positions, int64_t sequence, int64_t head,
            int64_t position, bool partial) const {
    const int64_t count = count_, padded = round_up(count, kLanes);
    const int64_t* at = positions.at;
    int32_t* __restrict keep = row.keep;
    float* __restrict add = row.add;
    for (int64_t j = 0; j < padded; j += kLanes) {
      vstore(keep + j, ~Vec(0.f));
      vstore(add + j, Vec(0.f));
    }
    // add = bias
    if (const ScoreOperand& bias = call_.bias; bias.data) {
      const char* line = bias.data + bias.row(sequence, head, position) * size_of(bias.dtype);
      if (positions.adjacent && bias.key_stride == 1) {
        copy_rows(bias.dtype, &line, 1, at[0], count, add, 0);
      } else {
        with_type(bias.dtype, [&]<typename T>(T) {
          const T* values = reinterpret_cast<const T*>(line);
          for (int64_t j = 0; j < count; ++j) add[j] = values[at[j] * bias.key_stride];
        });
      }
    }
    // keep = mask, add = where(mask, add, fill)
    if (const ScoreOperand& mask = call_.mask; mask.data) {
      const char* line = mask.data + mask.row(sequence, head, position);
      if (positions.adjacent && mask.key_stride == 1) {
        line += at[0];
        for (int64_t j = 0; j < count; ++j) keep[j] = -(line[j] != 0);
      } else {
        for (int64_t j = 0; j < count; ++j) keep[j] = -(line[at[j] * mask.key_stride] != 0);
      }
      for (int64_t j = 0; j < padded; j += kLanes) {
        vstore(add + j, where(vload(keep + j), vload(add + j), Vec(call_.scoring.fill)));
      }
    }
    // Out of reach, and past the end of the block: keep = 0, add = -inf
    if (partial) {
      const auto [low, high] = reach_of(call_.scoring, position);
      for (int64_t j = 0; j < count; ++j) {
        const bool outside = (at[j] < low) | (at[j] > high);
        keep[j] &= -!outside;
        add[j] = outside ? -kInfinity : add[j];
      }
    }
    for (int64_t j = count; j < padded; ++j) keep[j] = 0, add[j] = -kInfinity;

    row.begin = kBlockKeys, row.end = 0, row.has_faint = false;
    for (int64_t j = 0; j < padded; j += kLanes) {
      const Vec values = vload(add + j);
      if (any(~(values <= Vec(kFaint)))) {
        row.begin = min(row.begin, j), row.end = j + kLanes;
      } else if (any(Vec(-kInfinity) < values)) {
        row.has_faint = true;
      }
    }
  }

  const AttentionCall& call_;
  const int64_t group_;
  const bool per_head_;
  int64_t count_ = 0;
  CoverRow* rows_ = nullptr;
  std::vector<int32_t> index_;
};

// Each weight's factor under dropout. It is a hash of the seed and the two positions, as in
// ops/dropout.py, so the backward finds the same factors without storing them.
inline void dropout_factors(const AttentionCall& call, const Block& block, int64_t query,
                            int64_t head, KeyRange range, float* factors) {
  int64_t sequence = block.sequence;
  while (call.query_offsets[sequence + 1] <= query) ++sequence;
  const uint32_t seed = call.seeds[sequence * call.query.heads + head];
  const uint32_t stream = mix(seed ^ mix(query_position(call, sequence, query)));
  const Dropout dropout(call.scoring.dropout_p);
  const auto factor_at = [=](uint32_t key) { return dropout.factor(stream, key); };
  if (!call.key_positions) {
    for (int64_t j = range.begin; j < range.end; ++j) factors[j] = factor_at(block.key + j);
    return;
  }
  const int64_t* at = call.key_positions + call.key_offsets[sequence] + block.key;
  const int64_t end = min(range.end, block.count);
  for (int64_t j = range.begin; j < end; ++j) factors[j] = factor_at(at[j]);
  for (int64_t j = end; j < range.end; ++j) factors[j] = 0;
}

}  // namespace
}  // namespace ragged
