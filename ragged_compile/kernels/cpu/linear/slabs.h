// Memory for prepacked weights.
//
// A call streams through all of them. On small pages, that would also empty the TLB of whatever
// runs between the calls. So copies share slabs of huge pages, and a slab goes with its last copy.
#pragma once

#include <sys/mman.h>

#include <mutex>

#include "../common/workers.h"

namespace ragged {
namespace {

constexpr int64_t kHugePage = 2 << 20;
#if defined(__SANITIZE_ADDRESS__)
constexpr int64_t kSlabBytes = 0;  // a slab would hide a read past the end of a copy
#else
constexpr int64_t kSlabBytes = 8 * kHugePage;
#endif
constexpr int64_t kLeastSlabBytes = 1 << 16;  // a smaller copy is not worth a huge page

std::shared_ptr<float> map_pages(int64_t bytes) {
  const int64_t size = bytes + kHugePage;
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  auto* aligned = reinterpret_cast<float*>(round_up(reinterpret_cast<int64_t>(start), kHugePage));
#if defined(MADV_HUGEPAGE)
  madvise(aligned, bytes, MADV_HUGEPAGE);
#endif
  return {aligned, [=](float*) { munmap(start, size); }};
}

std::shared_ptr<float> allocate_prepacked(int64_t words) {
  const int64_t bytes = round_up(words * sizeof(float), kCacheLine);
  if (bytes < kLeastSlabBytes || !kSlabBytes) return {allocate(words), std::free};
  if (bytes > kSlabBytes / 4) return map_pages(bytes);
  static std::mutex mutex;
  static std::weak_ptr<float> current;
  static int64_t used;
  std::lock_guard lock(mutex);
  std::shared_ptr<float> slab = current.lock();
  if (!slab || used + bytes > kSlabBytes) current = slab = map_pages(kSlabBytes), used = 0;
  return {slab, slab.get() + std::exchange(used, used + bytes) / sizeof(float)};
}

}  // namespace
}  // namespace ragged
