// Runs a package from C++, with the checks of opsreg.export.load. Include this header alone.
//
//   opsreg::Package ranker("ranker.pt2");
//   std::vector<at::Tensor> outputs = ranker({items, actions, lengths, candidates, counts});
//
// A package holds native code, so load only those that you trust.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <sys/stat.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <mutex>

#include "archive.h"
#include "machine.h"
#include "rules.h"

namespace opsreg {

struct Options {
  bool check_values = true;  // Of offsets, lengths and ids. On a GPU that waits for the inputs.
  int gpu = 0;               // Its index, if the package was built for one.
};

// Threads may share it.
class Package {
 public:
  // Throws PackageError.
  explicit Package(const std::string& path, Options options = {}) : options_(options) {
    const auto before = identity(path);
    const detail::Archive archive(path);
    manifest_ = detail::read_manifest(path, archive.manifest());
    detail::check_machine(path, manifest_, options.gpu);
    archive.check(manifest_.checksum);
    try {
      const c10::DeviceGuard guard(device());
      loader_.emplace(path, "model", /*run_single_threaded=*/true, 1, device().index());
    } catch (const std::exception& error) {
      throw PackageError(path, " cannot be loaded: ", c10::GetExceptionString(error));
    }
    if (identity(path) != before) {
      throw PackageError(path, " was replaced while it was being loaded; load it again");
    }
  }

  // Takes the tensors of manifest().inputs, in order. Throws ArgumentError before any launch.
  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& inputs) {
    detail::check_kinds(manifest_, inputs, options_.gpu);
    const Sizes sizes = detail::check_sizes(manifest_, inputs);
    if (options_.check_values) detail::check_values(manifest_, inputs, sizes);
    std::vector<at::Tensor> usable, outputs;
    for (const at::Tensor& x : inputs) usable.push_back(as_compiled_for(x));
    detail::check_apart(manifest_, usable);
    {
      const std::lock_guard lock(mutex_);
      const c10::DeviceGuard guard(device());
      outputs = loader_->run(usable);
    }
    for (size_t n = 0; n < inputs.size(); ++n) {
      if (manifest_.inputs[n].written && inputs[n].data_ptr() != usable[n].data_ptr()) {
        inputs[n].detach().copy_(usable[n]);
      }
    }
    return outputs;
  }

  const Manifest& manifest() const { return manifest_; }

  c10::Device device() const {
    return manifest_.gpu ? c10::Device(c10::kCUDA, options_.gpu) : c10::Device(c10::kCPU);
  }

 private:
  static at::Tensor as_compiled_for(const at::Tensor& given) {
    const at::Tensor x = given.requires_grad() ? given.detach() : given;
    const bool aligned = x.is_contiguous() && reinterpret_cast<uintptr_t>(x.data_ptr()) % 16 == 0;
    return aligned ? x : x.clone(c10::MemoryFormat::Contiguous);
  }

  static std::tuple<ino_t, off_t, time_t, long> identity(const std::string& path) {
    struct stat status = {};
    stat(path.c_str(), &status);
    return {status.st_ino, status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
  }

  Options options_;
  Manifest manifest_;
  std::optional<torch::inductor::AOTIModelPackageLoader> loader_;
  std::mutex mutex_;
};

}  // namespace opsreg
