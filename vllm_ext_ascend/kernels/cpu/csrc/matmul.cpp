// What library.py calls: matmuls with quantized weights, shared out among torch's OpenMP threads.
#include <omp.h>

#include <atomic>
#include <memory>
#include <new>
#include <vector>

#include "pages.h"
#include "panel.h"
#include "rotation.h"
#include "stream.h"
#if USE_AMX
#include "amx.h"
#endif
#if USE_VNNI
#include "int8.h"
#endif

namespace {

enum Status { kDone, kNoMemory, kOutOfRange };
// In the order of library.py's Variant.
enum Variant { kStreamFp32, kStreamBf16, kPanelFp32, kPanelBf16, kPanelInt8, kAmx };
// Jobs run together until their packed inputs take this much.
constexpr int64_t kWaveBytes = 4 << 20;
// Less work than this, in multiplications or elements, does not repay waking the threads.
constexpr int64_t kSerialProducts = 1 << 17, kSerialElements = 1 << 15;

const Method* find(CodeType kind, int variant) {
  return with_codes(kind, [variant](auto codes) -> const Method* {
    using Codes = decltype(codes);
    if (variant == kStreamFp32) return &Stream<Codes, Fp32Math>::kMethod;
    if (variant == kPanelFp32) return &Panels<FloatTiles<Fp32Math>>::kMethod;
#if USE_BF16
    if (variant == kStreamBf16) return &Stream<Codes, Bf16Math>::kMethod;
    if (variant == kPanelBf16) return &Panels<FloatTiles<Bf16Math>>::kMethod;
#endif
#if USE_VNNI
    if (variant == kPanelInt8) return &Panels<Int8Tiles>::kMethod;
#endif
#if USE_AMX
    if (variant == kAmx && amx_permitted()) return &Amx<Codes>::kMethod;
#endif
    return nullptr;
  });
}

// Kept between calls, since fresh pages cost more than packing them does.
char* scratch(int64_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  static thread_local std::vector<Line> lines;
  if (int64_t(lines.size()) * 64 < bytes) lines.resize(ceil_div(bytes, 64));
  return lines.data()->bytes;
}

int64_t packed_bytes(const Job& job) {
  return job.method->whole_blocks(job.count) * job.method->token_bytes(job.w);
}

struct Task {
  const Job* job;
  int32_t row;
  int16_t first, end;
};

struct alignas(64) Share {
  std::atomic<size_t> next;
  size_t end;
};

void run_wave(Job* begin, Job* end, int64_t bytes, int threads) {
  char* packed = scratch(bytes);
  int64_t tokens = 0, count = 0;
  for (Job* job = begin; job < end; packed += packed_bytes(*job++)) {
    job->packed = packed;
    tokens += job->count, count += ceil_div(job->w.rows, job->method->rows);
  }
  const Layout& layout = begin->w;
  if (tokens * layout.rows * layout.columns < kSerialProducts) threads = 1;
  // The rows left over when each thread has had as many are shared out by token.
  const int64_t even = count - count % threads;
  std::vector<Task> tasks;
  tasks.reserve(even + threads * threads);
  for (const Job* job = begin; job < end; ++job) {
    const int64_t parts = std::clamp<int64_t>(job->count / 24, 1, threads);
    const int64_t part = job->method->whole_blocks(ceil_div(job->count, parts));
    for (int32_t row = 0; row < layout.rows; row += job->method->rows) {
      const int64_t step = int64_t(tasks.size()) < even ? job->count : part;
      for (int16_t t = 0; t < job->count; t += step)
        tasks.push_back({job, row, t, int16_t(least(t + step, job->count))});
    }
  }
  const bool pack_first = tokens * layout.columns < kSerialElements;
  for (const Job* job = begin; pack_first && job < end; ++job)
    for (int64_t t = 0; t < job->count; t += job->method->block) job->method->pack(*job, t);
  // Each thread works through its own run of tasks, which prefetching follows, then helps others.
  std::vector<Share> shares(threads);
  for (int i = 0; i < threads; ++i) {
    shares[i].next.store(tasks.size() * i / threads, std::memory_order_relaxed);
    shares[i].end = tasks.size() * (i + 1) / threads;
  }
#pragma omp parallel num_threads(threads)
  {
    if (!pack_first) {
      for (const Job* job = begin; job < end; ++job) {
#pragma omp for nowait
        for (int64_t t = 0; t < job->count; t += job->method->block) job->method->pack(*job, t);
      }
#pragma omp barrier
    }
    for (int i = 0; i < threads; ++i) {
      Share& share = shares[(omp_get_thread_num() + i) % threads];
      for (size_t n; share.next < share.end && (n = share.next++) < share.end;)
        tasks[n].job->method->run(*tasks[n].job, tasks[n].row, tasks[n].first, tasks[n].end);
    }
  }
}

void run(std::vector<Job>& jobs, int threads) {
  for (Job *begin = jobs.data(), *last = begin + jobs.size(), *end; begin < last; begin = end) {
    int64_t bytes = packed_bytes(*begin);
    for (end = begin + 1; end < last && bytes + packed_bytes(*end) <= kWaveBytes; ++end)
      bytes += packed_bytes(*end);
    run_wave(begin, end, bytes, threads);
  }
}

void add_jobs(std::vector<Job>& jobs, const Weight& w, const char* bias, const Token* tokens,
              int64_t count, int variant) {
  const Method* method = find(w.kind, variant);
  for (int64_t left = ceil_div(count, method->job_tokens); left; --left) {
    const int64_t share = least(method->whole_blocks(ceil_div(count, left)), count);
    jobs.push_back({w, bias, tokens, share, method, nullptr});
    tokens += share, count -= share;
  }
}

void prefer_huge_pages(const Layout& w, int64_t matrices, const char* codes, const char* scales) {
  ::prefer_huge_pages(codes, matrices * w.rows * w.row_bytes());
  ::prefer_huge_pages(scales, matrices * w.rows * w.groups * size_of(w.scale_dtype));
}

void rotate_tokens(const Layout& w, const char* x, char* out, int64_t count, int threads) {
  const int64_t bytes = w.columns * size_of(w.dtype);
#pragma omp parallel for num_threads(threads) if (count * w.columns >= kSerialElements)
  for (int64_t t = 0; t < count; ++t) rotate_token(w, x + t * bytes, out + t * bytes);
}

// If the layout has a rotation, points `x` at a rotated copy, which lasts as long as the result.
std::unique_ptr<char[]> use_rotated(const Layout& w, const char*& x, int64_t count, int threads) {
  if (!w.rotation) return nullptr;
  std::unique_ptr<char[]> copy(new char[count * w.columns * size_of(w.dtype)]);
  rotate_tokens(w, x, copy.get(), count, threads);
  x = copy.get();
  return copy;
}

template <class Codes>
void expand_row(const Weight w, int64_t row, char* out) {
  constexpr int bits = 32 / Codes::kCodes;
  const int shift = w.group_shift();
  const char* codes = w.codes + row * w.row_bytes();
  float scale = 0, zero = 0;
  for (int64_t column = 0, next = 0; column < w.columns; column += kLanes) {
    if (column == next) {
      const int64_t index = row * w.groups + (column >> shift);
      scale = w.load_scales(index, w.rows * w.groups)[0] * Codes::kUnit;
      zero = w.zeros ? int8_t(w.zeros[index]) / Codes::kUnit : 0;
      next += int64_t{1} << shift;
    }
    const int64_t at = column * bits / 8;
    Words words = (Words)widen(load_some<LaneBytes>(codes + at, w.row_bytes() - at));
    if (bits == 4)
      words = (Words)permute((Floats)words, lane_numbers() >> 1) >> (Words)(lane_numbers() % 2 * 4);
    Floats values[Codes::kCodes];
    Codes::floats(words, values);
    store_floats(out, w.dtype, column, w.columns, (values[0] - zero) * scale);
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int has_variant(int variant) { return find(kInt4, variant) != nullptr; }

void set_threads(int threads) { omp_set_num_threads(threads); }

// out = x @ R, for a layout that has a rotation.
void rotate(const Layout* layout, const char* x, char* out, int64_t count, int threads) {
  rotate_tokens(*layout, x, out, count, threads);
}

// out = x @ W.T + bias, with x rotated first if the layout has a rotation.
int multiply(const Layout* layout, const char* x, char* out, int64_t count, const char* bias,
             int variant, int threads, const char* codes, const char* scales,
             const char* zeros) try {
  const int64_t size = size_of(layout->dtype);
  prefer_huge_pages(*layout, 1, codes, scales);
  const auto rotated = use_rotated(*layout, x, count, threads);
  std::vector<Token> tokens(count);
  for (int64_t t = 0; t < count; ++t)
    tokens[t] = {x + t * layout->columns * size, out + t * layout->rows * size};
  std::vector<Job> jobs;
  add_jobs(jobs, {*layout, codes, scales, zeros}, bias, tokens.data(), count, variant);
  run(jobs, threads);
  return kDone;
} catch (const std::bad_alloc&) {
  return kNoMemory;
}

// Row i of `out` is row i / `sharing` of x, times expert ids[i]. An expert with n tokens takes
// variants[n], or the last of them.
int multiply_experts(const Layout* layout, const char* x, char* out, int64_t count,
                     const int64_t* ids, int64_t sharing, int64_t experts, const char* variants,
                     int64_t last, int threads, const char* codes, const char* scales,
                     const char* zeros) try {
  const int64_t size = size_of(layout->dtype), out_bytes = layout->rows * size;
  prefer_huge_pages(*layout, experts, codes, scales);
  std::vector<int64_t> starts(experts + 1);
  for (int64_t i = 0; i < count; ++i) {
    if (ids[i] >= experts) return kOutOfRange;
    if (ids[i] >= 0) ++starts[ids[i]];
    else std::memset(out + i * out_bytes, 0, out_bytes);
  }
  for (int64_t e = 0; e < experts; ++e) starts[e + 1] += starts[e];
  const auto rotated = use_rotated(*layout, x, count ? count / sharing : 0, threads);
  std::vector<Token> tokens(starts[experts]);
  for (int64_t i = count; i--;)
    if (ids[i] >= 0)
      tokens[--starts[ids[i]]] = {x + i / sharing * layout->columns * size, out + i * out_bytes};
  std::vector<Job> jobs;
  for (int64_t e = 0; e < experts; ++e) {
    const int64_t picks = starts[e + 1] - starts[e], group = e * layout->rows * layout->groups;
    const Weight w{*layout, codes + e * layout->rows * layout->row_bytes(),
                   scales + group * size_of(layout->scale_dtype), zeros ? zeros + group : nullptr};
    add_jobs(jobs, w, nullptr, tokens.data() + starts[e], picks, variants[least(picks, last)]);
  }
  run(jobs, threads);
  return kDone;
} catch (const std::bad_alloc&) {
  return kNoMemory;
}

// Writes the values of the rows that `ids` name.
int expand(const Layout* layout, const int64_t* ids, char* out, int64_t count, int threads,
           const char* codes, const char* scales, const char* zeros) {
  const Weight w{*layout, codes, scales, zeros};
  for (int64_t i = 0; i < count; ++i)
    if (ids[i] < 0 || ids[i] >= w.rows) return kOutOfRange;
  const auto write = with_codes(w.kind, [](auto kind) { return expand_row<decltype(kind)>; });
#pragma omp parallel for num_threads(threads) if (count * w.columns >= kSerialElements)
  for (int64_t i = 0; i < count; ++i) write(w, ids[i], out + i * w.columns * size_of(w.dtype));
  return kDone;
}
}
#pragma GCC visibility pop
