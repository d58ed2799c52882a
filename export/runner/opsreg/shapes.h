// Checks a request's devices, dtypes, sizes and overlaps. It mirrors checks.py and sizes.py.
#pragma once

#include <ATen/core/Tensor.h>

#include "conditions.h"
#include "manifest.h"

namespace opsreg::detail {

using Tensors = std::vector<at::Tensor>;

inline c10::Device device_of(const Input& input, int gpu) {
  return input.device == "cuda" ? c10::Device(c10::kCUDA, gpu) : c10::Device(input.device);
}

inline void check_kinds(const Manifest& manifest, const Tensors& tensors, int gpu) {
  if (tensors.size() != manifest.inputs.size()) {
    throw ArgumentError("the package takes ", manifest.inputs.size(), " tensors, but was given ",
                        tensors.size());
  }
  for (size_t n = 0; n < tensors.size(); ++n) {
    const Input& input = manifest.inputs[n];
    const at::Tensor& x = tensors[n];
    if (!x.defined()) throw ArgumentError(input.name, " is undefined, but must be a Tensor");
    if (c10::Device device = device_of(input, gpu); x.device() != device) {
      throw ArgumentError(input.name, " is on ", x.device(), ", but must be on ", device);
    }
    if (x.scalar_type() != input.dtype) {
      throw ArgumentError(input.name, " is ", dtype_name(x.scalar_type()), ", but must be ",
                          dtype_name(input.dtype));
    }
    if (x.layout() != c10::kStrided || x.is_nested()) {
      throw ArgumentError(input.name, " is sparse or nested, but must be dense");
    }
  }
}

struct Axis {
  const Input* input;
  size_t index;
  const Size* size;
  int64_t actual;

  std::string name() const { return c10::str(input->name, ".shape[", index, "]"); }
};

// Those of fewer symbols come first, so that each later one has at most one unknown.
inline std::vector<Axis> axes_of(const Manifest& manifest, const Tensors& tensors) {
  std::vector<Axis> axes;
  for (size_t n = 0; n < tensors.size(); ++n) {
    const Input& input = manifest.inputs[n];
    const auto shape = tensors[n].sizes();
    if (shape.size() != input.shape.size()) {
      throw ArgumentError(input.name, " has shape ", shape, ", but must have ", input.shape.size(),
                          " axes");
    }
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (input.shape[axis]) axes.push_back({&input, axis, &*input.shape[axis], shape[axis]});
    }
  }
  std::stable_sort(axes.begin(), axes.end(), [](const Axis& a, const Axis& b) {
    return a.size->factors.size() < b.size->factors.size();
  });
  return axes;
}

inline Sizes check_sizes(const Manifest& manifest, const Tensors& tensors) {
  Sizes sizes;
  std::map<std::string, Axis> sources;
  for (const Axis& axis : axes_of(manifest, tensors)) {
    auto unknown = axis.size->factors;
    std::erase_if(unknown, [&](const auto& term) { return sizes.contains(term.first); });
    const int64_t known = axis.size->at(sizes);
    if (unknown.empty() && axis.actual != known) {
      std::string why;
      for (const auto& term : axis.size->factors) {
        why += (why.empty() ? "to agree with " : " and ") + sources.at(term.first).name();
      }
      throw ArgumentError(axis.name(), " is ", axis.actual, ", but must be ", known, " ",
                          why.empty() ? "as in the example; declare it in dynamic_shapes" : why);
    }
    if (unknown.size() != 1) continue;
    const auto& [symbol, factor] = unknown[0];
    const auto range = manifest.ranges.find(symbol);
    const auto [low, high] =
        range == manifest.ranges.end() ? decltype(range->second){} : range->second;
    const int64_t value = (axis.actual - known) / factor;
    if ((axis.actual - known) % factor || value < low || (high && value > *high)) {
      throw ArgumentError(axis.name(), " is ", axis.actual, ", but must be from ",
                          known + factor * low,
                          high ? c10::str(" to ", known + factor * *high) : " up",
                          factor == 1 ? "" : c10::str(" in steps of ", factor));
    }
    sizes[symbol] = value;
    sources.emplace(symbol, axis);
  }
  check_conditions(manifest, sizes);
  return sizes;
}

// Of contiguous tensors: the compiler took it that what is written overlaps nothing.
inline void check_apart(const Manifest& manifest, const Tensors& tensors) {
  auto start = [&](size_t n) { return reinterpret_cast<uintptr_t>(tensors[n].const_data_ptr()); };
  auto end = [&](size_t n) { return start(n) + tensors[n].nbytes(); };
  for (size_t a = 0; a < tensors.size(); ++a) {
    for (size_t b = a + 1; b < tensors.size(); ++b) {
      const Input &first = manifest.inputs[a], &second = manifest.inputs[b];
      if ((first.written || second.written) &&
          std::max(start(a), start(b)) < std::min(end(a), end(b))) {
        throw ArgumentError(first.name, " and ", second.name,
                            " share memory, but the package writes to one");
      }
    }
  }
}

}  // namespace opsreg::detail
