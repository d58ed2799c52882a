// All that needs CUDA's headers: graphs, and host memory that kernels address.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <functional>

#include "errors.h"

#ifdef OPSREG_CUDA
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#include <sys/mman.h>
#endif

namespace opsreg::detail {

#ifdef OPSREG_CUDA

// It mirrors pinned.py.
inline at::Tensor pinned_zeros(at::IntArrayRef shape, const at::TensorOptions& options) {
  if (!options.device().is_cuda()) return at::zeros(shape, options);
  const size_t size = c10::multiply_integers(shape) * options.dtype().itemsize();
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw PackageError("a table needs ", size, " bytes of host memory");
  madvise(memory, size, MADV_HUGEPAGE);
  madvise(memory, size, MADV_DONTFORK);
  if (cudaHostRegister(memory, size, cudaHostRegisterPortable | cudaHostRegisterMapped)) {
    munmap(memory, size);
    throw PackageError("a table cannot be pinned: ", cudaGetErrorString(cudaGetLastError()));
  }
  auto release = [size, device = options.device()](void* start) {
    const c10::cuda::CUDAGuard guard(device);
    cudaDeviceSynchronize();
    cudaHostUnregister(start);
    munmap(start, size);
  };
  return at::from_blob(memory, shape, release, options, options.device());
}

// They share their memory.
class Graphs {
 public:
  std::function<void()> captured(const std::function<void()>& work) {
    auto graph = std::make_shared<at::cuda::CUDAGraph>();
    if (!pool_) pool_ = at::cuda::graph_pool_handle();
    if (!capturing_) capturing_ = c10::cuda::getStreamFromPool();
    c10::cuda::device_synchronize();
    const c10::cuda::CUDAStreamGuard guard(*capturing_);
    graph->capture_begin(*pool_, cudaStreamCaptureModeThreadLocal);
    try {
      work();
    } catch (...) {
      graph->capture_end();
      throw;
    }
    graph->capture_end();
    return [graph] { graph->replay(); };
  }

  // Another thread's stream may still be using that memory.
  void follow_last_stream() {
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    if (last_ && *last_ != stream) {
      at::cuda::CUDAEvent done;
      done.record(*last_);
      done.block(stream);
    }
    last_ = stream;
  }

 private:
  std::optional<at::cuda::MempoolId_t> pool_;
  std::optional<c10::cuda::CUDAStream> capturing_, last_;
};

inline void require_cuda_headers(const char*) {}

#else

inline void require_cuda_headers(const char* feature) {
  throw PackageError(feature, " on a GPU needs a build with CUDA's headers; set CUDA_INCLUDE");
}

inline at::Tensor pinned_zeros(at::IntArrayRef shape, const at::TensorOptions& options) {
  if (options.device().is_cuda()) require_cuda_headers("gpu_budget");
  return at::zeros(shape, options);
}

struct Graphs {
  std::function<void()> captured(const std::function<void()>& work) { return work; }
  void follow_last_stream() {}
};

#endif

}  // namespace opsreg::detail
