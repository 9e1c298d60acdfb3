// `multiply` as an operator of torch, so that a compiled model reaches it without Python. It uses
// torch's stable C interface, whose functions torch_operator.py hands over: torch's headers would take
// longer to compile than the kernels do.
#pragma once

#include <omp.h>

#include <mutex>
#include <stdexcept>
#include <string>
#include <unordered_map>

#include "job.h"

using Tensor = void*;

// In the order of torch_operator.py's _FUNCTIONS. Each returns 0 unless it fails.
struct TorchFunctions {
  int32_t (*get_data_ptr)(Tensor, void**);
  int32_t (*get_numel)(Tensor, int64_t*);
  int32_t (*get_dtype)(Tensor, int32_t*);
  int32_t (*is_contiguous)(Tensor, bool*);
  int32_t (*empty_strided)(int64_t dimensions, const int64_t* sizes, const int64_t* strides,
                           int32_t dtype, int32_t device_type, int32_t device_index, Tensor*);
  int32_t (*delete_tensor_object)(Tensor);
};

struct Operator {
  struct Kernel {
    Layout layout;
    int32_t dtype;
    std::string variants;  // By token count. The last serves all beyond.
  };

  TorchFunctions torch;
  std::mutex mutex;
  std::unordered_map<int64_t, Kernel> kernels;

  // Owns a reference to a tensor.
  struct Held {
    const TorchFunctions& torch;
    Tensor tensor;

    ~Held() {
      if (tensor) torch.delete_tensor_object(tensor);
    }
    char* data() const {
      void* address = nullptr;
      bool contiguous = false;
      if (!tensor) return nullptr;
      if (torch.is_contiguous(tensor, &contiguous) || !contiguous ||
          torch.get_data_ptr(tensor, &address))
        throw std::invalid_argument("the CPU kernel needs contiguous tensors");
      return static_cast<char*>(address);
    }
  };

  // The stack has a kernel's number, then x, codes, scales, zeros, and perhaps a bias.
  template <class Multiply>
  void call(uint64_t* stack, uint64_t arguments, Multiply multiply) {
    const auto take = [&](uint64_t i) {
      return Held{torch, i < arguments ? load<Tensor>(stack + i) : nullptr};
    };
    const Held x = take(1), codes = take(2), scales = take(3), zeros = take(4), bias = take(5);
    const Kernel& kernel = find(stack[0]);
    const Layout& w = kernel.layout;
    int64_t elements = 0;
    int32_t dtype = -1;
    if (torch.get_numel(x.tensor, &elements) || torch.get_dtype(x.tensor, &dtype) ||
        elements % w.columns || dtype != kernel.dtype)
      throw std::invalid_argument("the inputs do not fit the CPU kernel's matmul");
    const int64_t count = elements / w.columns, sizes[] = {count, w.rows}, strides[] = {w.rows, 1};
    const int variant = kernel.variants[least(count, kernel.variants.size() - 1)];
    Held out{torch, nullptr};
    if (torch.empty_strided(2, sizes, strides, dtype, 0, -1, &out.tensor) ||
        multiply(&w, x.data(), out.data(), count, bias.data(), variant, omp_get_max_threads(),
                 codes.data(), scales.data(), w.zero_points ? zeros.data() : nullptr))
      throw std::bad_alloc();
    store(stack, out.tensor);
    out.tensor = nullptr;
  }

  const Kernel& find(int64_t number) {
    const std::lock_guard<std::mutex> lock(mutex);
    const auto found = kernels.find(number);
    if (found == kernels.end()) throw std::invalid_argument("no CPU kernel has this number");
    return found->second;
  }
};
