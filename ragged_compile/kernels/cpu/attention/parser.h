// Checks the arguments of an attention op, so that the kernels never read out of bounds.
#pragma once

#include <algorithm>
#include <cmath>

#include "../common/arguments.h"

namespace ragged {

// The places of the tensors in the attention ops' schemas. The settings follow them.
enum {
  kQuery,
  kKey,
  kValue,
  kQueryOffsets,
  kKeyOffsets,
  kKeyRows,
  kValueRows,
  kQueryPositions,
  kKeyPositions,
  kMask,
  kBias,
  kSeeds,
  kOperands
};

// Gives nothing for a value that is out of range, or if Python has a setting that this lacks.
inline std::optional<Scoring> parse_scoring(Arguments settings, int64_t width) {
  enum { kFill, kScale, kCausal, kDropout, kNanIfEmpty, kSoftcap, kWindow, kSink, kSettings };
  if (settings.size() != kSettings) return std::nullopt;
  const double scale = settings[kScale].toOptional<double>().value_or(1 / std::sqrt(width));
  const Scoring scoring{
      .fill = static_cast<float>(settings[kFill].toDouble()),
      .scale = static_cast<float>(scale),
      .causal = settings[kCausal].toBool(),
      .dropout_p = settings[kDropout].toDouble(),
      .nan_if_empty = settings[kNanIfEmpty].toBool(),
      .softcap = settings[kSoftcap].toOptional<double>(),
      .window = settings[kWindow].toOptional<int64_t>(),
      .sink = settings[kSink].toBool(),
  };
  const float cap = scoring.softcap.value_or(1);
  const bool valid = 0 <= scoring.dropout_p && scoring.dropout_p <= 1 && cap > 0 &&
                     std::isnormal(cap) && scoring.window.value_or(0) >= 0;
  return valid ? std::optional(scoring) : std::nullopt;
}

inline ScoreOperand layout_of(const Tensor& tensor) {
  const auto stride = [&](int dim) { return tensor.size(dim) == 1 ? 0 : tensor.stride(dim); };
  return {.data = bytes_of(tensor),
          .sequence_stride = stride(0),
          .head_stride = stride(1),
          .query_stride = stride(2),
          .key_stride = stride(3)};
}

inline bool all_below(const int64_t* first, const int64_t* last, int64_t limit) {
  return std::all_of(first, last, [=](int64_t index) { return 0 <= index && index < limit; });
}

// Fills in an AttentionCall.
class AttentionParser {
 public:
  AttentionCall call;

  explicit AttentionParser(Arguments arguments) : arguments_(arguments) {}

  bool parse() {
    const auto dtype = dtype_of(tensor(kQuery));
    if (!dtype || !parse_heads(kQuery, call.query) || !parse_heads(kKey, call.key) ||
        !parse_heads(kValue, call.value) || call.key.width != call.query.width ||
        (call.key.rows != call.value.rows && !has(kValueRows))) {
      return false;
    }
    const auto scoring = parse_scoring(arguments_.slice(kOperands), call.query.width);
    if (!scoring) return false;
    call.dtype = *dtype;
    call.scoring = *scoring;
    return parse_tables() && parse_operand(kMask, call.mask) && parse_operand(kBias, call.bias) &&
           (scoring->dropout_p == 0 || parse_seeds());
  }

  bool has(int place) const { return arguments_[place].isTensor(); }
  Tensor tensor(int place) const { return arguments_[place].toTensor(); }

 private:
  bool parse_heads(int place, Heads& heads) {
    const int64_t rank = tensor(place).dim();
    if ((rank != 3 && rank != 4) || tensor(place).numel() == 0 ||
        tensor(place).scalar_type() != tensor(kQuery).scalar_type()) {
      return false;
    }
    Tensor source = tensor(place);
    if (source.stride(-1) != 1) source = source.contiguous();
    const int64_t page = source.size(-3), rows = rank == 4 ? source.size(0) * page : page;
    // Pages that follow one another are one page, which saves a division for each row.
    const bool flat = source.stride(0) == page * source.stride(-3);
    heads = {.data = bytes_of(source),
             .rows = rows,
             .page_size = flat ? rows : page,
             .heads = source.size(-2),
             .width = source.size(-1),
             .page_stride = source.stride(0),
             .slot_stride = source.stride(-3),
             .head_stride = source.stride(-2)};
    return call.query.heads % heads.heads == 0;
  }

  bool parse_table(int place, int64_t size, const int64_t*& table) {
    if (!has(place)) return true;
    const Tensor source = tensor(place);
    if (source.scalar_type() != kLong || source.dim() != 1 || source.numel() != size) return false;
    table = source.contiguous().const_data_ptr<int64_t>();
    return true;
  }

  bool parse_seeds() {
    if (!has(kSeeds) || tensor(kSeeds).scalar_type() != kLong ||
        tensor(kSeeds).numel() != call.sequences * call.query.heads) {
      return false;
    }
    call.seeds = tensor(kSeeds).contiguous().const_data_ptr<int64_t>();
    return true;
  }

  bool parse_offsets(int place, int64_t limit, const int64_t*& offsets) {
    if (!parse_table(place, call.sequences + 1, offsets) || !offsets) return false;
    return offsets[0] >= 0 && offsets[call.sequences] <= limit &&
           std::is_sorted(offsets, offsets + call.sequences + 1);
  }

  bool parse_tables() {
    call.sequences = tensor(kQueryOffsets).numel() - 1;
    const int64_t entries = has(kKeyRows) ? tensor(kKeyRows).numel() : call.key.rows;
    if (call.sequences < 0 || !parse_offsets(kQueryOffsets, call.query.rows, call.query_offsets) ||
        !parse_offsets(kKeyOffsets, entries, call.key_offsets) ||
        !parse_table(kKeyRows, entries, call.key_rows) ||
        !parse_table(kValueRows, entries, call.value_rows) ||
        !parse_table(kQueryPositions, call.query.rows, call.query_positions) ||
        !parse_table(kKeyPositions, entries, call.key_positions)) {
      return false;
    }
    if (call.key_rows && !indices_fit(call.key_offsets, call.key_rows, call.key.rows)) return false;
    if (call.value_rows) return indices_fit(call.key_offsets, call.value_rows, call.value.rows);
    call.value_rows = call.key_rows;
    return true;
  }

  // Without a table, the indices count up from 0 in each sequence.
  bool indices_fit(const int64_t* offsets, const int64_t* table, int64_t limit) const {
    if (table) return all_below(table + offsets[0], table + offsets[call.sequences], limit);
    for (int64_t i = 0; i < call.sequences; ++i) {
      if (offsets[i + 1] - offsets[i] > limit) return false;
    }
    return true;
  }

  bool parse_operand(int place, ScoreOperand& operand) const {
    if (!has(place)) return true;
    const Tensor source = tensor(place);
    const auto dtype = dtype_of(source);
    if (source.dim() != 4 || (place == kMask ? source.scalar_type() != kBool : !dtype))
      return false;
    operand = layout_of(source);
    operand.dtype = dtype.value_or(Dtype::Float);
    const auto size = source.sizes();
    return (size[0] == 1 || size[0] == call.sequences) &&
           (size[1] == 1 || size[1] == call.query.heads) &&
           (size[2] == 1 || indices_fit(call.query_offsets, call.query_positions, size[2])) &&
           (size[3] == 1 || indices_fit(call.key_offsets, call.key_positions, size[3]));
  }

  Arguments arguments_;
};

}  // namespace ragged
