// Rounds requests up to a few sizes, and replays a CUDA graph for each. It mirrors buckets.py.
#pragma once

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <bit>

#include "gpu.h"
#include "shapes.h"

namespace opsreg {

// For each dynamic size that is padded, the sizes that it is padded to.
using Steps = std::map<std::string, std::vector<int64_t>>;

namespace detail {

inline std::vector<int64_t> shape_at(const Shape& shape, const Sizes& sizes) {
  std::vector<int64_t> result;
  for (const auto& size : shape) result.push_back(size->at(sizes));
  return result;
}

inline at::Tensor corner(at::Tensor x, at::IntArrayRef shape) {
  for (size_t axis = 0; axis < shape.size(); ++axis) x = x.narrow(axis, 0, shape[axis]);
  return x;
}

// What stands for nothing: 0, -1 where that is an id, and for offsets their last value.
inline at::Tensor filler(const Manifest& manifest, size_t n, const at::Tensor& x) {
  if (manifest.inputs[n].role.starts_with("offsets") && x.numel()) return x[-1];
  const bool takes_none = std::ranges::any_of(manifest.rules, [&](const Rule& rule) {
    const Term& term = rule.terms.at(0);
    const bool is_own = term.input == n && term.kind == "each" && term.is_whole();
    return rule.terms.size() == 1 && is_own && term.factor == 1 && rule.relation == ">=" &&
           rule.limit.constant == -1 && rule.limit.factors.empty();
  });
  return at::zeros({}, x.scalar_type()).fill_(-takes_none);
}

// `tolerance` is a share of each result's largest finite element.
inline bool agree(const Tensors& got, const Tensors& expected, double tolerance) {
  return std::ranges::equal(got, expected, [&](at::Tensor a, at::Tensor b) {
    if (!b.defined()) return true;
    if (a.sizes() != b.sizes()) return false;
    if (!(b.is_floating_point() || b.is_complex()) || !b.numel()) return a.equal(b);
    if (b.itemsize() < 4) a = a.to(c10::kFloat), b = b.to(c10::kFloat);
    const double largest = b.abs().nan_to_num(0, 0).max().item<double>();
    return a.allclose(b, 0, tolerance * largest, /*equal_nan=*/true);
  });
}

// For one thread at a time.
class Buckets {
 public:
  using Run = std::function<Tensors(const Tensors&)>;

  Buckets(const Manifest& manifest, Steps steps, Run run)
      : manifest_(manifest), steps_(std::move(steps)), run_(std::move(run)) {
    if (!manifest.capturable) {
      throw PackageError(
          "the package cannot use buckets: it reads a number or a size from a tensor's "
          "data, or has an input or output that is not on its GPU");
    }
    if (manifest.gpu) require_cuda_headers("buckets");
    for (auto& [symbol, sizes] : steps_) {
      check(symbol, sizes);
      std::ranges::sort(sizes);
    }
  }

  Tensors operator()(const Tensors& tensors, const Sizes& sizes) {
    const std::optional<Sizes> wide = rounded(sizes);
    if (!wide) return run_(tensors);
    Key key{*wide, {}};
    for (size_t n = 0; n < tensors.size(); ++n) {
      if (manifest_.inputs[n].written) key.second.push_back(tensors[n].data_ptr());
    }
    const auto found = buckets_.find(key);
    if (found == buckets_.end() ? buckets_.size() == kMostGraphs : found->second.is_wrong) {
      return run_(tensors);
    }
    Bucket& bucket = buckets_[key];
    const Tensors padded = filled(bucket, tensors, *wide);
    if (*wide == sizes || !is_due(bucket, sizes)) return padded_run(bucket, padded, sizes);
    return compared(bucket, padded, tensors, sizes);
  }

  // Other weights may let the padding show, so the comparisons start again.
  void doubt() {
    for (auto& bucket : buckets_) bucket.second.padded_requests = 0;
  }

  void clear() {
    buckets_.clear();
    graphs_ = {};
  }

 private:
  static constexpr size_t kMostGraphs = 64;
  // With the addresses of the inputs that are written, which a graph uses where they lie.
  using Key = std::pair<Sizes, std::vector<void*>>;

  struct Bucket {
    std::map<size_t, at::Tensor> inputs;
    std::function<void()> replay;
    Tensors results;
    uint64_t padded_requests = 0;
    Sizes least;  // Among the requests that were compared with their unpadded runs.
    bool is_wrong = false;
  };

  void check(const std::string& symbol, const std::vector<int64_t>& sizes) const {
    auto listed = [](const std::vector<std::string>& names, const char* none) {
      return names.empty() ? none : c10::Join(", ", names);
    };
    if (!manifest_.ranges.contains(symbol)) {
      std::vector<std::string> known;
      for (const auto& range : manifest_.ranges) known.push_back(range.first);
      throw ArgumentError("buckets names '", symbol, "', but the dynamic sizes are ",
                          listed(known, "none"));
    }
    if (!std::ranges::count(manifest_.paddable, symbol)) {
      throw ArgumentError("buckets names '", symbol, "', but packaging did not find that padding ",
                          "it leaves the results alone; it did for ",
                          listed(manifest_.paddable, "no size"));
    }
    const auto [low, high] = manifest_.ranges.at(symbol);
    if (sizes.empty() || std::ranges::min(sizes) < low ||
        (high && std::ranges::max(sizes) > *high)) {
      throw ArgumentError("the buckets of ", symbol, " are ", at::IntArrayRef(sizes),
                          ", but must be sizes from ", low, high ? c10::str(" to ", *high) : " up");
    }
  }

  std::optional<Sizes> rounded(Sizes sizes) const {
    for (auto& [symbol, size] : sizes) {
      if (!size) return std::nullopt;
      if (const auto steps = steps_.find(symbol); steps != steps_.end()) {
        const auto step = std::ranges::lower_bound(steps->second, size);
        if (step == steps->second.end()) return std::nullopt;
        size = *step;
      }
    }
    auto holds = [&](const Condition& condition) { return value_of(condition.tree, sizes) == 1; };
    return std::ranges::all_of(manifest_.conditions, holds) ? std::optional(sizes) : std::nullopt;
  }

  Tensors filled(Bucket& bucket, Tensors tensors, const Sizes& wide) {
    if (manifest_.gpu) graphs_.follow_last_stream();
    for (size_t n = 0; n < tensors.size(); ++n) {
      if (manifest_.inputs[n].written) continue;
      at::Tensor &room = bucket.inputs[n], &x = tensors[n];
      if (!room.defined()) {
        const c10::InferenceMode ordinary(false);
        room = at::empty(shape_at(manifest_.inputs[n].shape, wide), x.options());
      }
      if (room.sizes() != x.sizes()) {
        const at::Tensor fill = filler(manifest_, n, x);
        fill.dim() ? room.copy_(fill) : room.fill_(fill);
      }
      corner(room, x.sizes()).copy_(x);
      x = room;
    }
    return tensors;
  }

  // Each smallest request is compared, and the 1st, 2nd, 4th, ..., as some are blanks.
  static bool is_due(Bucket& bucket, const Sizes& sizes) {
    auto is_least = [&](const auto& size) {
      return !bucket.least.contains(size.first) || size.second < bucket.least[size.first];
    };
    return std::has_single_bit(++bucket.padded_requests) || std::ranges::any_of(sizes, is_least);
  }

  // Copies, since the next request overwrites a graph's results.
  Tensors cut(Tensors results, const Sizes& sizes) const {
    for (size_t n = 0; n < results.size(); ++n) {
      if (!results[n].defined()) continue;
      results[n] = corner(results[n], shape_at(manifest_.output_shapes[n], sizes)).clone();
    }
    return results;
  }

  Tensors padded_run(Bucket& bucket, const Tensors& padded, const Sizes& sizes) {
    if (bucket.replay) {
      bucket.replay();
      return cut(bucket.results, sizes);
    }
    // This run loads the kernels, which a capture may not. The capture itself runs nothing.
    Tensors results = cut(run_(padded), sizes);
    if (manifest_.gpu) bucket.replay = graphs_.captured([&] { bucket.results = run_(padded); });
    return results;
  }

  // If the bucket's results are not the unpadded run's, it gives those, and retires.
  Tensors compared(Bucket& bucket, const Tensors& padded, const Tensors& tensors,
                   const Sizes& sizes) {
    Tensors written, before, after;
    for (size_t n = 0; n < tensors.size() && !manifest_.repeatable; ++n) {
      if (manifest_.inputs[n].written) written.push_back(tensors[n]);
    }
    for (const at::Tensor& x : written) before.push_back(x.clone());
    Tensors got = padded_run(bucket, padded, sizes);
    for (size_t n = 0; n < written.size(); ++n) {
      after.push_back(written[n].clone());
      written[n].copy_(before[n]);
    }
    Tensors expected = run_(tensors);
    const double tolerance = std::pow(manifest_.epsilon, 2.0 / 3);
    bucket.is_wrong = !agree(got, expected, tolerance) || !agree(after, written, tolerance);
    for (const auto& [symbol, size] : sizes) {
      int64_t& least = bucket.least.try_emplace(symbol, size).first->second;
      least = std::min(least, size);
    }
    return bucket.is_wrong ? expected : got;
  }

  const Manifest& manifest_;
  Steps steps_;
  Run run_;
  Graphs graphs_;
  std::map<Key, Bucket> buckets_;
};

}  // namespace detail
}  // namespace opsreg
