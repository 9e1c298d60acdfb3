// Weights on huge pages are read about a fifth faster in a virtual machine.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <mutex>
#include <unordered_set>

// Asks Linux, once for each array, to move it to huge pages where it lies. Contents and addresses
// stay. A kernel before 6.1 refuses, as does one that has no such pages left.
inline void prefer_huge_pages(const char* array, int64_t bytes) {
#ifdef __linux__
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack.
  constexpr uintptr_t kPage = 2 << 20;
  if (bytes < int64_t{kPage / 8}) return;
  static std::mutex mutex;
  static std::unordered_set<const char*> asked;
  if (std::lock_guard<std::mutex> lock(mutex); !asked.insert(array).second) return;
  const auto start = reinterpret_cast<uintptr_t>(array);
  for (uintptr_t page = start & -kPage; page < start + bytes; page += kPage)
    madvise(reinterpret_cast<void*>(page), kPage, kCollapse);
#endif
}
