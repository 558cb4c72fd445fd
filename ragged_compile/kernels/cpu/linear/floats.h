// The linear layer in floating point.
//
// A task is a block of rows by a strip of one weight's outputs. It takes one of three forms:
//   Panels  many rows: the strip is transposed into the cache, or was prepacked
//   Dots    few rows: the weight's rows are read where they are
//   Stream  few rows, and a weight stored transposed: its columns are read where they are
#pragma once

#include "../common/functions.h"
#include "panels.h"

namespace ragged {
namespace {

// Words of a panel that stay in L2, and words that few rows take at a time, within L1.
constexpr int64_t kPanelDepth = kTileColumns > 16 ? 1024 : 2048;
constexpr int64_t kFewRowsDepth = 4096 / kTileColumns;
// Rows in a block: enough to share the cost of filling a panel, or few enough to stay in L2.
constexpr int64_t kBlockRows = 1024, kPrepackedBlockRows = 192;
constexpr int64_t kFewRows = 30;      // up to here, reading the weights sets the pace
constexpr int64_t kStreamDepth = 16;  // columns of a transposed weight read side by side
constexpr int64_t kSetBytes = 4096;   // addresses this far apart share a set of L1
constexpr int64_t kWorthACopy = 128;  // outputs that repay a copy of x
constexpr int64_t kDotsLead = 512;    // bytes in flight in each run of a dot tile
constexpr int64_t kWidestPanels = 64, kWidestDots = 128, kWidestStream = 512;  // outputs in a strip
// A wide strip of panels must fit L2, and leave each thread enough rows to even out the shares.
constexpr int64_t kWideDepth = 768, kWideRows = 96;
constexpr int64_t kIdleOneIn = 26;  // threads may idle for one task in so many

enum class Form { Panels, Dots, Stream };

// Panels and Stream add a row's products one after another. Dots add them in each lane first.
Form choose_form(const LinearCall& call, const Matrix& weight, bool bf16x2, bool prepacked) {
  if (prepacked || weight.dtype == Dtype::Int8) return Form::Panels;
  const bool readable = bf16x2 ? is_words(weight, bf16x2) : weight.column_stride == 1;
  if (call.lone_rows <= kFewRows && readable && weight.rows % kDotColumns == 0 &&
      count_words(weight.columns, bf16x2) % kLanes == 0) {
    return Form::Dots;
  }
  if (call.x.rows <= kFewRows && !bf16x2 && is_words(weight.transposed(), bf16x2) &&
      weight.rows % kTileColumns == 0) {
    return Form::Stream;
  }
  return Form::Panels;
}

// The outputs that fill whole tiles. The few others of a vocabulary get a strip of their own, so
// that they do not decide the form of all.
Matrix whole_tiles(const Matrix& weight) {
  const int64_t rest = weight.rows > kTileColumns ? weight.rows % kTileColumns : 0;
  return weight.block(0, 0, weight.rows - rest, weight.columns);
}

template <bool bf16x2>
class FloatLinear {
 public:
  explicit FloatLinear(const LinearCall& call)
      : call_(call), rows_(call.x.rows), depth_(count_words(call.x.columns, bf16x2)) {
    const size_t separate = call.gated ? 1 : call.projections.size();
    for (size_t i = 0; i < separate; ++i) add_strips(call.projections[i]);
  }

  void run() {
    const bool serial = max(rows_, kLanes) * width_ * depth_ < kSerialWork;
    const int64_t threads = serial ? 1 : usable_threads();
    Buffer converted;
    prepare_x(converted, threads);

    // More blocks of rows even out the threads' shares, but each block fills the panels again.
    const int64_t strips = strips_.size();
    const bool prepacked = call_.projections[0].prepacked.words != nullptr;
    const Projection& first = call_.projections[0];
    const bool dots = form_of(first, whole_tiles(first.weight)) == Form::Dots;
    int64_t blocks = ceil_div(rows_, dots        ? kFewRows
                                     : prepacked ? kPrepackedBlockRows
                                                 : kBlockRows);
    const auto uneven = [&](int64_t tasks) {
      const int64_t slots = round_up(tasks, threads), idle = slots - tasks;
      return idle * kIdleOneIn > slots;
    };
    while (uneven(blocks * strips) && rows_ / (blocks + 1) >= 4 * kTileRows) ++blocks;
    const int64_t height = round_up(ceil_div(rows_, blocks), kTileRows);
    const int64_t tasks = ceil_div(rows_, height) * strips;

    run_in_order(tasks, threads, [&](int64_t task, bool next_follows) {
      const int64_t row = task / strips * height;
      const Strip* next = next_follows ? &strips_[(task + 1) % strips] : nullptr;
      run_task(strips_[task % strips], next, row, min(height, rows_ - row));
    });
  }

 private:
  struct Scratch {
    Buffer panel, staging, bias, sums[2];
  };

  // One projection's part of a task: c = start + a @ weight.T
  struct Pass {
    Product product;
    int64_t rows;
    Matrix weight;
    const float* prepacked;
    bool stored_as_bf16;
  };

  Form form_of(const Projection& projection, const Matrix& part) const {
    return choose_form(call_, part, bf16x2, projection.prepacked.words != nullptr);
  }

  void add_strips(const Projection& projection) {
    const Matrix whole = whole_tiles(projection.weight);
    Form form = form_of(projection, whole);
    // Prepacked panels begin at whole tiles, so a pair of two forms takes their strips.
    const Projection& partner = call_.gated ? call_.projections[1] : projection;
    if (form != form_of(partner, whole_tiles(partner.weight))) form = Form::Panels;
    const int64_t all = projection.weight.rows, outputs = form == Form::Panels ? all : whole.rows;
    const bool wide = depth_ <= kWideDepth && rows_ >= kWideRows * usable_threads();
    int64_t step = wide ? kWidestPanels : kTileColumns;
    if (form != Form::Panels) {
      // Long runs of memory, and as many for each thread.
      const int64_t widest = form == Form::Dots ? kWidestDots : kWidestStream;
      const int64_t pieces = round_up(ceil_div(outputs, widest), usable_threads());
      step = round_up(ceil_div(outputs, pieces), form == Form::Dots ? kLanes : kTileColumns);
    }
    const auto add = [&](int64_t first, int64_t count) {
      strips_.push_back(
          {.projection = &projection, .first = first, .count = count, .column = width_ + first});
    };
    for (int64_t first = 0; first < outputs; first += step) add(first, min(step, outputs - first));
    if (outputs < all) add(outputs, all - outputs);
    width_ += all;
  }

  void prepare_x(Buffer& converted, int64_t threads) {
    const Matrix& x = call_.x;
    // A tile's rows would evict each other from L1, which costs a sixth of the speed.
    const auto collide = [&](int64_t words) {
      return rows_ > kFewRows && width_ >= kWorthACopy && words * sizeof(float) % kSetBytes == 0;
    };
    if (is_words(x, bf16x2) && !collide(as_words(x, bf16x2).row_stride)) {
      x_ = as_words(x, bf16x2);
      return;
    }
    int64_t stride = round_up(depth_, kLanes);
    if (collide(stride)) stride += kCacheLine / sizeof(float);
    const int64_t groups = ceil_div(rows_, kLanes);
    float* words = converted.reserve(rows_ * stride);
    in_parallel(groups, threads, [&](int64_t begin, int64_t end) {
      const int64_t row = begin * kLanes, count = min(end * kLanes, rows_) - row;
      copy_as_words(x.block(row, 0, count, x.columns), bf16x2, words + row * stride, stride);
    });
    x_ = row_major(words, Dtype::Float, rows_, depth_, stride);
  }

  // Where the weights of a strip begin, for prefetching; null unless they lie in one piece.
  static const char* weights_of(const Projection& projection, const Strip& strip) {
    const Matrix& weight = projection.weight;
    return weight.row_stride == weight.columns ? weight.at(strip.first, 0) : nullptr;
  }

  void run_task(const Strip& strip, const Strip* next, int64_t row, int64_t rows) const {
    static thread_local Scratch scratch;
    const int64_t stride = round_up(strip.count, kLanes), parts = call_.gated ? 2 : 1;
    const Matrix output = row_major(call_.output, call_.x.dtype, rows_, width_, width_)
                              .block(row, strip.column, rows, strip.count);
    const bool sums_are_output = output.dtype == Dtype::Float && stride == strip.count &&
                                 call_.activation == Activation::None && !call_.gated;
    float* sums[2] = {};
    // output = activation(sums[0]), times sums[1] if gated
    const auto epilogue = [&](int64_t first, int64_t count) {
      if (sums_are_output) return;
      apply_activation(call_.activation, sums[0] + first * stride, count * stride / kLanes);
      write_rows(sums[0] + first * stride, call_.gated ? sums[1] + first * stride : nullptr, stride,
                 output.block(first, 0, count, strip.count));
    };

    for (int64_t part = 0; part < parts; ++part) {
      const Projection& projection = strip.projection[part];
      const bool last = part + 1 == parts;
      float* bias = scratch.bias.reserve(stride);
      copy_bias(projection, strip.first, strip.count, bias, stride);
      sums[part] = sums_are_output ? const_cast<float*>(words_at(output, 0))
                                   : scratch.sums[part].reserve(rows * stride);
      const auto& [words, stored_as_bf16, _] = projection.prepacked;
      // sums[rows, strip] = bias + x[rows, :] @ weight[strip, :].T
      const Pass pass{
          .product = {.a = words_at(x_, row),
                      .a_row = x_.row_stride,
                      .depth = depth_,
                      .c = sums[part],
                      .c_row = sums_are_output ? width_ : stride,
                      .start = bias,
                      .destination = output.data,
                      .destination_row = width_ * size_of(output.dtype)},
          .rows = rows,
          .weight = projection.weight.block(strip.first, 0, strip.count, call_.x.columns),
          .prepacked =
              words ? words.get() + strip.first * depth_ / (stored_as_bf16 ? 2 : 1) : nullptr,
          .stored_as_bf16 = stored_as_bf16};
      const Form form = form_of(projection, pass.weight);
      if (form == Form::Panels) {
        const char* following = !last  ? weights_of(strip.projection[1], strip)
                                : next ? weights_of(*next->projection, *next)
                                       : nullptr;
        run_panels(pass, following, scratch, [&](int64_t first, int64_t count) {
          if (last) epilogue(first, count);
        });
      } else {
        form == Form::Dots ? run_dots(pass) : run_stream(pass);
        if (last) epilogue(0, rows);
      }
    }
  }

  // Each tile of rows meets all the strip's panels while it is in the cache. Meanwhile the weights
  // that come next are fetched, a little at each step: the rest of a prepacked copy, or else those
  // at `following`.
  template <typename Epilogue>
  void run_panels(const Pass& pass, const char* following, Scratch& scratch,
                  const Epilogue& epilogue) const {
    const int64_t tiles = ceil_div(pass.rows, kTileRows), per_word = bf16x2 ? 2 : 1;
    const int64_t outputs = pass.weight.rows, panels = ceil_div(outputs, kTileColumns);
    const bool streaming = pass.prepacked && rows_ <= kFewRows;
    const int64_t pieces = ceil_div(depth_, streaming ? kFewRowsDepth : kPanelDepth);
    const int64_t step = round_up(ceil_div(depth_, pieces), kLanes);
    const int64_t prepacked_row = pass.stored_as_bf16 ? kTileColumns / 2 : kTileColumns;
    const int64_t row_bytes = pass.prepacked ? prepacked_row * sizeof(float)
                                             : kTileColumns * per_word * size_of(pass.weight.dtype);
    // Many rows share the cost of widening a bfloat16 panel; few read it as it is.
    const bool reads_bf16 = pass.stored_as_bf16 && streaming && outputs > kTileColumns - kLanes;
    const bool in_place = pass.prepacked && reads_bf16 == pass.stored_as_bf16;
    const auto find_tile = [&](int64_t rows, int64_t columns) {
      const int64_t vectors = ceil_div(columns, kLanes);
      if (vectors < kTileVectors) return find_outer_tile<bf16x2>(rows, vectors);
      if (reads_bf16) return find_wide_tile<false, Prefetch::Streaming, true>(rows);
      return streaming ? find_wide_tile<bf16x2, Prefetch::Streaming>(rows)
                       : find_wide_tile<bf16x2, Prefetch::L2>(rows);
    };
    Product product = pass.product;
    product.b_stride = reads_bf16 ? prepacked_row : kTileColumns;
    product.ahead = following ? following : reinterpret_cast<const char*>(product.a);
    if (pass.prepacked) {
      // The first tile reads a whole piece, so a shorter lead would leave it waiting.
      const int64_t lead = (streaming ? kFewRowsDepth : panels * depth_) * row_bytes;
      product.ahead = reinterpret_cast<const char*>(pass.prepacked) + lead;
    }
    product.ahead_step = following || pass.prepacked ? ceil_div(row_bytes, tiles) : 0;
    if (!streaming) product.ahead_step = min(product.ahead_step, kCacheLine);
    product.ahead_gap = product.ahead_step / (product.b_stride / kLanes);
    const int64_t panel_words = in_place ? depth_ * prepacked_row : step * kTileColumns;
    float* copies = in_place ? nullptr : scratch.panel.reserve(panels * panel_words);

    // c += a[:, piece] @ panels[piece, :], for one piece of the depth after another
    for (int64_t word = 0; word < depth_; word += step) {
      product.depth = min(step, depth_ - word);
      product.b = in_place ? pass.prepacked + word * prepacked_row : copies;
      for (int64_t i = 0; i < panels && !in_place; ++i) {
        float* panel = copies + i * panel_words;
        if (pass.prepacked) {
          widen_panel(pass.prepacked + (i * depth_ + word) * prepacked_row, product.depth, panel);
        } else {
          const int64_t first = i * kTileColumns, count = min(kTileColumns, outputs - first);
          const int64_t inputs = min(step * per_word, pass.weight.columns - word * per_word);
          fill_panel(pass.weight.block(first, word * per_word, count, inputs), bf16x2, panel,
                     scratch.staging);
        }
      }
      for_tiles<kTileRows>(pass.rows, [&](int64_t first, int64_t count) {
        Product tile = product;
        tile.a += word;
        tile.skip_rows(first);
        for (int64_t column = 0; column < outputs; column += kTileColumns) {
          find_tile(count, outputs - column)(tile);
          tile.skip_columns(kTileColumns, panel_words);
          tile.destination += kTileColumns * size_of(call_.x.dtype);
          tile.ahead += tile.ahead_step * tile.depth;
        }
        product.ahead = tile.ahead;
        if (word + step >= depth_) epilogue(first, count);
      });
      product.accumulate();
    }
  }

  // c[i][j] = start[j] + a[i] . weight[j]
  // A tile's columns lie far apart, so that each moves along a long run of memory.
  void run_dots(const Pass& pass) const {
    const Matrix weight = as_words(pass.weight, bf16x2);
    const int64_t run = weight.rows / kDotColumns, tiles = ceil_div(pass.rows, kDotRows);
    Product product = pass.product;
    product.b_stride = run * weight.row_stride;
    product.c_step = run;
    product.ahead_gap = product.b_stride * size_of(weight.dtype);
    product.ahead_step = ceil_div(kLanes * size_of(weight.dtype), tiles);
    for (int64_t column = 0; column < run; ++column) {
      if (column) product.skip_columns(1, 0);
      product.b = words_at(weight, column);
      product.ahead = tiles == 1 ? weight.at(column, 0) + kDotsLead : weight.at(column + 1, 0);
      for_tiles<kDotRows>(pass.rows, [&](int64_t first, int64_t count) {
        Product tile = product;
        tile.skip_rows(first);
        find_dot_tile<bf16x2>(count, weight.dtype)(tile);
        product.ahead += product.ahead_step * (depth_ / kLanes);
      });
    }
  }

  // c += a[:, k] * weight.T[k, :], for a few k at a time
  void run_stream(const Pass& pass) const {
    Product product = pass.product;
    product.b_stride = pass.weight.column_stride;
    product.ahead_step = product.b_stride * sizeof(float);
    product.ahead_gap = sizeof(Vec);
    for (int64_t word = 0; word < depth_; word += kStreamDepth) {
      product.a = pass.product.a + word;
      product.b = words_at(pass.weight, 0, word);
      product.depth = min(kStreamDepth, depth_ - word);
      for (int64_t column = 0; column < pass.weight.rows; column += kTileColumns) {
        for_tiles<kTileRows>(pass.rows, [&](int64_t first, int64_t count) {
          Product tile = product;
          tile.skip_rows(first);
          tile.skip_columns(column, column);
          tile.ahead = pass.weight.at(column, word + kStreamDepth);
          find_wide_tile<bf16x2, Prefetch::Streaming>(count)(tile);
        });
      }
      product.accumulate();
    }
  }

  const LinearCall& call_;
  const int64_t rows_, depth_;
  int64_t width_ = 0;
  Matrix x_;
  std::vector<Strip> strips_;
};

}  // namespace
}  // namespace ragged
