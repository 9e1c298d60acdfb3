// What library.py calls: matmuls with quantized weights, shared out among torch's OpenMP threads.
#include <omp.h>

#include <atomic>
#include <memory>
#include <new>
#include <vector>

#include "direct.h"
#include "operator.h"
#include "pages.h"
#include "panel.h"
#include "rotation.h"
#include "stream.h"
#if USE_AMX
#include "amx.h"
#endif
#if USE_VNNI
#include "rounded_fp8.h"
#endif

namespace {

enum Status { kDone, kNoMemory, kOutOfRange };
// In the order of library.py's Variant.
enum Variant {
  kStreamFp32, kStreamBf16, kDirectFp32, kDirectBf16, kDirectInt16, kDirectInt8,
  kPanelFp32, kPanelBf16, kPanelInt8, kAmxBf16, kAmxInt8
};
// Jobs run together until their packed inputs take this much.
constexpr int64_t kWaveBytes = 4 << 20, kSurplusBytes = kSurplusTokens << 10;
// Less work than this, in multiplications or elements, does not repay waking the threads.
constexpr int64_t kSerialProducts = 1 << 17, kSerialElements = 1 << 15;

// Returns null if this processor has no such variant for the layout.
template <class Codes>
const Method* find(const Layout& w, int variant) {
  [[maybe_unused]] constexpr bool integers = Codes::kBias, fp8 = std::is_same_v<Codes, Fp8>;
  if constexpr (kSorted<Codes>)
    if (variant == kStreamFp32 && !w.in_strips && 1ll << w.group_shift() >= kVector)
      return &Stream<UnsortedFp8, Fp32Math>::kMethod;
  if (variant == kStreamFp32 && !w.in_strips) return &Stream<Codes, Fp32Math>::kMethod;
  if (variant == kPanelFp32) return &Panels<Codes, FloatTiles<Fp32Math>>::kMethod;
  if constexpr (Codes::kCodes > 2) {
    if (variant == kDirectFp32) return &Direct<Codes, FloatTerms<Codes, Fp32Math>>::kMethod;
#ifdef MM
    if constexpr (integers)
      if (variant == kDirectInt16 && w.dtype != kFloat32)
        return &Direct<Codes, Int16Terms<Codes>>::kMethod;
#if USE_VNNI
    if constexpr (fp8)
      if (variant == kPanelInt8) return &Panels<Codes, RoundedFp8Tiles>::kMethod;
    if constexpr (integers)
#else
    if constexpr (Codes::kCodes == 8)
#endif
      if (variant == kDirectInt8) return &Direct<Codes, Int8Terms<Codes>>::kMethod;
#endif
#if USE_AMX
    if constexpr (integers)
      if (variant == kAmxInt8 && w.rotation && w.groups == 1 && !w.zero_points && amx_permitted())
        return &Panels<Codes, AmxInt8Tiles>::kMethod;
    if (variant == kAmxBf16 && w.dtype == kBFloat16 && amx_permitted())
      return &Panels<Codes, AmxBf16Tiles>::kMethod;
#endif
#if USE_BF16
    if (w.dtype != kBFloat16) return nullptr;
    if (variant == kPanelBf16) return &Panels<Codes, FloatTiles<Bf16Math>>::kMethod;
    if constexpr (fp8)
      if (variant == kDirectBf16) return &Direct<Codes, FloatTerms<Codes, Bf16Math>>::kMethod;
    if (variant == kStreamBf16 && !w.in_strips) return &Stream<Codes, Bf16Math>::kMethod;
#endif
  }
  return nullptr;
}

const Method* find(const Layout& w, int variant) {
  return with_codes(w, [&](auto codes) { return find<decltype(codes)>(w, variant); });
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
  return round_up(job.count * job.method->token_bytes(job.w), 64);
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
  const Layout& layout = begin->w;
  const int64_t spare = layout.in_strips ? 0 : threads * StripBytes(layout).all();
  char* const spare_strips = scratch(spare + bytes + kSurplusBytes);
  char* packed = spare_strips + spare;
  int64_t tokens = 0, count = 0;
  for (Job* job = begin; job < end; packed += packed_bytes(*job++)) {
    job->packed = packed, job->spare_strips = spare_strips;
    tokens += job->count, count += ceil_div(job->w.rows, job->method->rows);
  }
  if (tokens * layout.rows * layout.columns < kSerialProducts) threads = 1;
  // The rows left over when each thread has had as many are shared out by token.
  const int64_t even = count - count % threads;
  std::vector<Task> tasks;
  tasks.reserve(even + threads * threads);
  for (const Job* job = begin; job < end; ++job) {
    const int64_t parts = std::clamp<int64_t>(job->count / 24, 1, threads);
    const int64_t part = ceil_div(job->count, parts);
    for (int32_t row = 0; row < layout.rows; row += job->method->rows) {
      const int64_t step = int64_t(tasks.size()) < even ? job->count : part;
      for (int16_t t = 0; t < job->count; t += step)
        tasks.push_back({job, row, t, int16_t(least(t + step, job->count))});
    }
  }
  const bool pack_first = tokens * layout.columns < kSerialElements;
  for (const Job* job = begin; pack_first && job < end; ++job)
    for (int64_t t = 0; t < job->count; ++t) job->method->pack(*job, t);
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
        for (int64_t t = 0; t < job->count; ++t) job->method->pack(*job, t);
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

void add_jobs(std::vector<Job>& jobs, const Weight& w, const char* bias, Token* tokens,
              int64_t count, int variant) {
  for (int64_t left = ceil_div(count, kJobTokens); left; --left) {
    const int64_t share = ceil_div(count, left);
    jobs.push_back({w, bias, tokens, share, find(w, variant), nullptr, nullptr});
    tokens += share, count -= share;
  }
}

void run(std::vector<Job>& jobs, int threads) {
  for (Job *begin = jobs.data(), *last = begin + jobs.size(), *end; begin < last; begin = end) {
    int64_t bytes = packed_bytes(*begin);
    for (end = begin + 1; end < last && bytes + packed_bytes(*end) <= kWaveBytes; ++end)
      bytes += packed_bytes(*end);
    run_wave(begin, end, bytes, threads);
  }
  std::vector<Job> again;
  for (const Job& job : jobs) {
    int64_t count = 0;
    for (const Token* token = job.tokens; token < job.tokens + job.count; ++token)
      if (token->again) job.tokens[count++] = {token->x, token->out};
    add_jobs(again, job.w, job.bias, job.tokens, count, count > 8 ? kPanelFp32 : kDirectFp32);
  }
  if (!again.empty()) run(again, threads);
}

// Returns one of the matrices that lie one after another from `first` on.
Weight matrix(const Weight& first, int64_t index) {
  const StripBytes strip(first);
  const int64_t rows = index * (first.in_strips ? round_up(first.rows, kStripRows) : first.rows);
  const int64_t row_bytes = first.in_strips ? strip.codes / kStripRows : first.row_bytes();
  return {first, first.codes + rows * row_bytes, first.scales + rows * strip.scales / kStripRows,
          first.zeros + rows * strip.zeros / kStripRows};
}

void prefer_huge_pages(const Weight& w, int64_t matrices) {
  const Weight end = matrix(w, matrices);
  ::prefer_huge_pages(w.codes, end.codes - w.codes);
  ::prefer_huge_pages(w.scales, end.scales - w.scales);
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

// Writes a strip's values, with `stride` elements from one column's to the next's.
template <class Codes>
void expand_strip(const Weight w, const Strip strip, char* out, int64_t stride) {
  Sums scales;
  strip.load_scales(0, scales);
  const auto write = [&](int64_t i, int v, const Floats* values, Floats scale) INLINED {
    if (w.groups == 1) scale *= scales[v];
    for (int j = 0; j < Codes::kCodes; ++j) {
      const int64_t index = (i * Codes::kCodes + j) * stride + v * kLanes;
      store_floats(out, w.dtype, index, w.columns * stride, values[j] * scale);
    }
  };
  strip.decode<Codes>(w, 0, padded_columns(w), write);
}

Operator torch_operator;

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int has_variant(const Layout* layout, int variant) { return find(*layout, variant) != nullptr; }

int strip_rows() { return kStripRows; }

int strip_columns() { return kStripColumns; }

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
  const Weight w{*layout, codes, scales, zeros};
  prefer_huge_pages(w, 1);
  const auto rotated = use_rotated(*layout, x, count, threads);
  std::vector<Token> tokens(count);
  for (int64_t t = 0; t < count; ++t)
    tokens[t] = {x + t * layout->columns * size, out + t * layout->rows * size};
  std::vector<Job> jobs;
  add_jobs(jobs, w, bias, tokens.data(), count, variant);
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
  const Weight first{*layout, codes, scales, zeros};
  prefer_huge_pages(first, experts);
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
    const int64_t picks = starts[e + 1] - starts[e];
    const int variant = variants[least(picks, last)];
    add_jobs(jobs, matrix(first, e), nullptr, tokens.data() + starts[e], picks, variant);
  }
  run(jobs, threads);
  return kDone;
} catch (const std::bad_alloc&) {
  return kNoMemory;
}

// Writes the values of `count` rows from `row` on, transposed. Both are multiples of a strip.
int expand(const Layout* layout, int64_t row, int64_t count, char* out, int threads,
           const char* codes, const char* scales, const char* zeros) try {
  const Weight w{*layout, codes, scales, zeros};
  char* spares = scratch(threads * StripBytes(w).all());
  const auto write = with_codes(w, [](auto kind) { return expand_strip<decltype(kind)>; });
#pragma omp parallel for num_threads(threads) if (count * w.columns >= kSerialElements)
  for (int64_t i = 0; i < count; i += kStripRows)
    write(w, Strip(w, row + i, spares), out + i * size_of(w.dtype), count);
  return kDone;
} catch (const std::bad_alloc&) {
  return kNoMemory;
}

// Copies matrices that are stored by rows into strips.
void lay_out(const Layout* layout, int64_t matrices, char* to_codes, char* to_scales,
             char* to_zeros, int threads, const char* codes, const char* scales,
             const char* zeros) {
  Weight first{*layout, codes, scales, zeros};
  first.in_strips = false;
  const StripBytes bytes(first);
  const int64_t strips = ceil_div(first.rows, kStripRows);
  const bool large = matrices * first.rows * first.columns >= kSerialProducts;
#pragma omp parallel for num_threads(threads) if (large)
  for (int64_t i = 0; i < matrices * strips; ++i)
    lay_strip(matrix(first, i / strips), i % strips * kStripRows, to_codes + i * bytes.codes,
              to_scales + i * bytes.scales, to_zeros + i * bytes.zeros);
}

void set_torch_functions(const TorchFunctions* functions) { torch_operator.torch = *functions; }

void add_kernel(int64_t number, const Layout* layout, int32_t dtype, const char* variants,
                int64_t count) {
  const std::lock_guard<std::mutex> lock(torch_operator.mutex);
  torch_operator.kernels.insert({number, {*layout, dtype, std::string(variants, count)}});
}

void call_operator(uint64_t* stack, uint64_t arguments, uint64_t) {
  torch_operator.call(stack, arguments, multiply);
}
}
#pragma GCC visibility pop
