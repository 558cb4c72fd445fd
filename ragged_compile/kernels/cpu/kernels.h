// What ops.h hands to the kernels: checked arguments, as plain pointers and strides.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

namespace ragged {

enum class Dtype { Float, BFloat16, Half, Int8 };  // only a weight may be Int8

inline int64_t size_of(Dtype dtype) {
  return dtype == Dtype::Float ? 4 : dtype == Dtype::Int8 ? 1 : 2;
}

// Strides count elements, here and below.
struct Matrix {
  const char* data = nullptr;
  Dtype dtype = Dtype::Float;
  int64_t rows = 0, columns = 0, row_stride = 0, column_stride = 0;

  const char* at(int64_t row, int64_t column) const {
    return data + (row * row_stride + column * column_stride) * size_of(dtype);
  }
  Matrix block(int64_t row, int64_t column, int64_t height, int64_t width) const {
    return {at(row, column), dtype, height, width, row_stride, column_stride};
  }
  Matrix transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }
};

inline Matrix row_major(const void* data, Dtype dtype, int64_t rows, int64_t columns,
                        int64_t stride) {
  return {static_cast<const char*>(data), dtype, rows, columns, stride, 1};
}

enum class Activation { None, Gelu, GeluTanh, Relu, Silu };

enum class Precision { Full, Int8, BFloat16, Int4 };

// Which code multiplies a weight, and so which layout its prepacked copy has.
struct Arithmetic {
  enum Kind { Floats, RoundedFloats, Bf16x2, Int8, Int4, Library } kind;
  Dtype dtype = Dtype::Float;  // of the library's operands
};

// A weight in the layout that its arithmetic reads.
struct Prepacked {
  std::shared_ptr<const float> words;
  bool stored_as_bf16 = false;  // floats whose lower 16 bits are zero, and are left out
  bool has_nibbles = false;     // bytes that are stored in four bits
};

struct Projection {
  Matrix weight;        // [outputs, inputs]
  Matrix bias;          // [1, outputs], or no data
  Prepacked prepacked;  // from prepack_weight, or no words
};

struct LinearCall {
  Matrix x;
  std::vector<Projection> projections;
  Activation activation = Activation::None;
  bool gated = false;
  Arithmetic arithmetic;
  int64_t lone_rows = 0;   // sums are taken in the order of a call with this many rows
  char* output = nullptr;  // contiguous, of x's dtype
};

inline bool has_bf16_matrix_unit = false;  // set when the core is loaded

Arithmetic choose_arithmetic(const Matrix& x, Precision precision);
bool takes_a_copy(Arithmetic arithmetic, const Matrix& weight);
Prepacked prepack_weight(const Matrix& weight, Arithmetic arithmetic);
// Of two calls on the same weights: whether their rows may run as one, and keep their bits.
bool sum_alike(const LinearCall& one, const LinearCall& other);
void linear(const LinearCall& call);

// [pages, page_size, heads, width], contiguous along the width.
struct Heads {
  const char* data = nullptr;
  int64_t rows = 0, page_size = 0, heads = 0, width = 0;
  int64_t page_stride = 0, slot_stride = 0, head_stride = 0;
};

// A mask or bias over [sequence, head, query position, key position]. Broadcast strides are 0.
struct ScoreOperand {
  const char* data = nullptr;
  Dtype dtype = Dtype::Float;  // of a bias
  int64_t sequence_stride = 0, head_stride = 0, query_stride = 0, key_stride = 0;

  int64_t row(int64_t sequence, int64_t head, int64_t query_position) const {
    return sequence * sequence_stride + head * head_stride + query_position * query_stride;
  }
};

// The fields of `Scoring` in ops/scoring.py, which says what they mean.
struct Scoring {
  float fill, scale;
  bool causal;
  double dropout_p;
  bool nan_if_empty;
  std::optional<float> softcap;
  std::optional<int64_t> window;
  bool sink;
};

struct AttentionCall {
  Dtype dtype = Dtype::Float;
  Heads query, key, value;
  int64_t sequences = 0;
  const int64_t *query_offsets = nullptr, *key_offsets = nullptr;
  const int64_t *key_rows = nullptr, *value_rows = nullptr;
  const int64_t *query_positions = nullptr, *key_positions = nullptr;
  ScoreOperand mask, bias;
  Scoring scoring = {};
  const int64_t* seeds = nullptr;  // for dropout: [sequences, heads]
  char* output = nullptr;          // [query rows, heads, value width]
  float* stats = nullptr;  // [query rows, heads, 2]: largest score, 1 / softmax sum; or null

  // Whether the mask and the bias are the same for all queries of a sequence.
  bool keys_only() const { return !mask.query_stride && !bias.query_stride; }
};

// The results are contiguous and start as zeros.
struct AttentionGradients {
  const char* output = nullptr;
  float *query = nullptr, *key = nullptr, *value = nullptr, *bias = nullptr;
  ScoreOperand bias_layout;
};

void attention(const AttentionCall& call);
void attention_backward(const AttentionCall& call, const AttentionGradients& gradients);

}  // namespace ragged
