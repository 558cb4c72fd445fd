// The boundary between the core, which knows nothing of torch, and a bridge, which does.
//
// The two may come from different compilers. So only 64-bit words and C functions cross it, and no
// exception.
#pragma once

#include <cstdint>

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace ragged::interface {

enum ScalarType : int64_t { kFloat, kBFloat16, kHalf, kLong, kBool, kInt8, kOtherType };

// Valid until the op returns. Strides count elements.
struct Tensor {
  ScalarType type;
  int64_t rank;
  char* data;
  const int64_t *shape, *strides;
  int64_t handle;  // how the bridge finds its own tensor again
};

struct Value {
  enum Kind : int64_t { kNone, kInteger, kReal, kText, kList, kTensor } kind;
  union {
    int64_t integer;  // or a bool
    double real;
    struct {
      const void* start;  // characters, or values
      int64_t size;
    } items;
    Tensor tensor;
  };
};

// What the core asks of the bridge during one call.
struct Host {
  int64_t answered;  // set by a request that succeeds
  // These two give a contiguous tensor. The second gives the source itself if that will do.
  void (*empty)(Host*, ScalarType, int64_t rank, const int64_t* shape, Tensor* result);
  void (*convert)(Host*, int64_t handle, ScalarType, Tensor* result);
  // The address of a tensor's storage object, and its version counter.
  void (*identify)(Host*, int64_t handle, int64_t* storage, int64_t* version);
  // Arranges for ragged_forget_prepacked to be called when that storage dies. These bytes of it
  // now have a narrow copy, and are not read again.
  void (*watch)(Host*, int64_t handle, const char* start, int64_t bytes);
  // product[rows, outputs] = x[rows, inputs] @ weight[outputs, inputs].T, each contiguous
  void (*multiply)(Host*, ScalarType, int64_t rows, int64_t inputs, int64_t outputs, const void* x,
                   const void* weight, void* product);
};

constexpr int64_t kMostResults = 4;  // or one for each value given, if an op returns a list
constexpr int64_t kDeclined = 0, kHostFailed = -1, kOutOfMemory = -2;

// `run` writes the handles of the results and returns their number, or one of the codes above.
// A table of ops ends with a null name.
struct Op {
  const char* name;
  int64_t (*run)(Host*, const Value* arguments, int64_t count, int64_t* results);
};

// Calls `body`, which must not throw, with threads at hand for the kernels. See common/team.h.
using WithTeam = void (*)(void (*body)(void*), void* context, int64_t has_bf16);

}  // namespace ragged::interface
