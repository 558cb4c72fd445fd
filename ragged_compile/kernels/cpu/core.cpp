// The kernels and the checks of their arguments. This unit includes nothing of torch and links to
// none of it, so it is built once for each instruction set and serves every release of torch.
#include "attention/backward.h"
#include "attention/forward.h"
#include "fused/rows.h"
#include "linear/linear.h"
#include "ops.h"
#include "snapshot.h"

namespace ragged {

EXPORTED const interface::Op* ragged_start(decltype(parallel_for) torch_parallel_for,
                                           decltype(get_num_threads) torch_get_num_threads,
                                           int bf16_matrix_unit) {
  parallel_for = torch_parallel_for;
  get_num_threads = torch_get_num_threads;
  has_bf16_matrix_unit = bf16_matrix_unit;
  return kOps;
}

EXPORTED void ragged_with_team(void (*body)(void*), void* context, int64_t has_bf16) {
  // Products in torch's library need its threads.
  const Matrix many{.dtype = has_bf16 ? Dtype::BFloat16 : Dtype::Float, .rows = kFewRows + 1};
  if (choose_arithmetic(many, Precision::Full).kind == Arithmetic::Library) return body(context);
  with_team(body, context);
}

EXPORTED void ragged_forget_prepacked(int64_t storage) {
  PrepackedWeights::instance().forget(storage);
}

EXPORTED int64_t ragged_count_prepacked() { return PrepackedWeights::instance().count(); }

EXPORTED int ragged_snapshot_holds(const snapshot::Python* python, snapshot::Record* records,
                                   intptr_t count, const snapshot::Object* contents) {
  return snapshot::holds(*python, records, count, contents);
}

}  // namespace ragged
