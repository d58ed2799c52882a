// Runs a package from C++, with the checks of opsreg.export.load. Include this header alone.
//
//   opsreg::Package ranker("ranker.pt2");
//   std::vector<at::Tensor> outputs = ranker({items, actions, lengths, candidates, counts});
//
// A package holds native code, so load only those that you trust.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <sys/stat.h>
#include <torch/cuda.h>

#include <atomic>
#include <mutex>

#include "buckets.h"
#include "machine.h"
#include "rules.h"
#include "updates.h"

namespace opsreg {

struct Options {
  bool check_values = true;  // Of offsets, lengths and ids. On a GPU that waits for the inputs.
  int gpu = 0;               // Its index, if the package was built for one.
  std::optional<Steps> buckets = {};       // Turns on CUDA graphs, as {{"tokens", {512, 1024}}}.
  std::optional<int64_t> spare_rows = {};  // For each dynamic table, before it is built anew.
  std::optional<double> gpu_budget = {};   // The most bytes of those tables' rows on the GPU.
};

// Threads may share it.
class Package {
 public:
  // Throws PackageError, or ArgumentError for an option.
  explicit Package(const std::string& path, Options options = {}) : options_(options) {
    if (options.spare_rows.value_or(0) < 0 || !(options.gpu_budget.value_or(0) >= 0)) {
      throw ArgumentError("spare_rows and gpu_budget must be at least 0");
    }
    const auto before = identity(path);
    const detail::Archive archive(path);
    manifest_ = detail::read_manifest(path, archive.manifest());
    detail::check_machine(path, manifest_, options.gpu);
    archive.check(manifest_.checksum);
    const Scope scope(device());
    try {
      loader_.emplace(path, "model", /*run_single_threaded=*/true, 1, device().index());
    } catch (const std::exception& error) {
      throw PackageError(path, " cannot be loaded: ", c10::GetExceptionString(error));
    }
    const detail::Room room = {device(), options.spare_rows, options.gpu_budget};
    updates_.emplace(manifest_, *loader_, path, archive, room);
    if (options.buckets) {
      auto run = [this](const std::vector<at::Tensor>& inputs) { return loader_->run(inputs); };
      buckets_.emplace(manifest_, *options.buckets, run);
    }
    wait();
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
      // Compiled code launches through the driver, which gives a new thread no context.
      thread_local bool has_context = false;
      if (manifest_.gpu && !std::exchange(has_context, true)) wait();
      outputs = buckets_ ? (*buckets_)(usable, sizes) : loader_->run(usable);
    }
    for (size_t n = 0; n < inputs.size(); ++n) {
      if (manifest_.inputs[n].written && inputs[n].data_ptr() != usable[n].data_ptr()) {
        inputs[n].detach().copy_(usable[n]);
      }
    }
    return outputs;
  }

  // Copies in new weights. Any dynamic table may be left out, and so may all the other weights.
  void load_state_dict(const StateDict& state) {
    update([&] { return updates_->of_state_dict(state); });
  }

  // Takes a file of a DeltaWriter, or throws DeltaError and changes nothing. Requests go on
  // meanwhile, and each sees all of it or none.
  void apply(const std::string& delta) {
    update([&] { return updates_->of_delta(delta); });
  }

  // How many deltas and state dicts it has taken.
  int64_t weights_version() const { return weights_version_; }

  const Manifest& manifest() const { return manifest_; }

  c10::Device device() const {
    return manifest_.gpu ? c10::Device(c10::kCUDA, options_.gpu) : c10::Device(c10::kCPU);
  }

 private:
  // What is made in it outlives the call, so may not be a tensor of inference mode.
  struct Scope {
    explicit Scope(c10::Device device) : on_device(device) {}
    c10::DeviceGuard on_device;
    c10::InferenceMode ordinary{false};
  };

  void update(const std::function<detail::Update()>& staged) {
    const std::lock_guard alone(updating_);
    const Scope scope(device());
    detail::Update update = staged();
    const std::lock_guard lock(mutex_);
    wait();
    const bool has_moved = updates_->commit(update);
    wait();
    if (buckets_) has_moved ? buckets_->clear() : buckets_->doubt();
    ++weights_version_;
  }

  void wait() const {
    if (manifest_.gpu) torch::cuda::synchronize(options_.gpu);
  }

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
  std::optional<detail::Updates> updates_;
  std::optional<detail::Buckets> buckets_;
  std::mutex mutex_, updating_;
  std::atomic<int64_t> weights_version_ = 0;
};

}  // namespace opsreg
