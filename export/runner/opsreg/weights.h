// Readies new weights for a loaded package. It mirrors weights.py.
#pragma once

#include <ATen/ops/empty_strided.h>

#include <set>

#include "deltas.h"

namespace opsreg::detail {

using Constants = std::unordered_map<std::string, at::Tensor>;

inline std::string listed(const std::vector<std::string>& names) {
  const size_t shown = std::min<size_t>(names.size(), 3);
  return c10::Join(", ", c10::ArrayRef(names).slice(0, shown)) +
         (shown < names.size() ? c10::str(" and ", names.size() - shown, " more") : "");
}

inline bool has_prefix(const StateDict& state, const std::string& prefix) {
  const auto next = state.lower_bound(prefix);
  return next != state.end() && next->first.starts_with(prefix);
}

// Floats of 16 bits or more are cast to one another. Anything else would need its scale.
inline bool is_cast(c10::ScalarType type) {
  return c10::isFloatingType(type) && c10::elementSize(type) > 1;
}

inline void check_weight(const Weight& weight, const StateDict& state) {
  const at::Tensor& x = state.at(weight.name);
  const c10::ScalarType type = read_dtype(weight.dtype, "a weight");
  if (!x.defined() || x.is_meta()) throw ArgumentError(weight.name, " must be a Tensor with data");
  if (x.sizes() != weight.shape) {
    throw ArgumentError(weight.name, " has shape ", x.sizes(), ", but must be ",
                        at::IntArrayRef(weight.shape));
  }
  if (x.scalar_type() != type && !(is_cast(type) && is_cast(x.scalar_type()))) {
    throw ArgumentError(weight.name, " is ", dtype_name(x.scalar_type()), ", but must be ",
                        weight.dtype);
  }
  if (state.contains(weight.tied_to) && !x.equal(state.at(weight.tied_to).to(x))) {
    throw ArgumentError(weight.name, " differs from ", weight.tied_to,
                        ", but the package ties them");
  }
}

// Copies of those that the package holds, in its dtype and layout, as it takes raw storages.
inline Constants staged(const StateDict& state, std::vector<Weight> weights,
                        const std::set<std::string>& held, c10::Device device) {
  // A package of format 2 has its tables among the weights.
  for (const Weight& weight : std::vector(weights)) {
    const std::string prefix = weight.name.substr(0, weight.name.rfind('.') + 1);
    if (!weight.name.ends_with("store.format") || has_prefix(state, prefix)) continue;
    std::erase_if(weights, [&](const Weight& other) { return other.name.starts_with(prefix); });
  }
  auto first_of = [](const Weight& w) { return w.tied_to.empty() ? w.name : w.tied_to; };
  std::set<std::string> names, reached;
  std::vector<std::string> missing, extra, folded;
  for (const Weight& weight : weights) {
    names.insert(weight.name);
    if (held.contains(weight.name)) reached.insert(first_of(weight));
    if (weight.used && !state.contains(weight.name)) missing.push_back(weight.name);
  }
  for (const auto& entry : state) {
    if (!names.contains(entry.first)) extra.push_back(entry.first);
  }
  if (!missing.empty()) throw ArgumentError("state_dict lacks ", listed(missing));
  if (!extra.empty()) {
    throw ArgumentError("state_dict has ", listed(extra), ", which the package lacks");
  }
  Constants copies;
  for (const Weight& weight : weights) {
    if (!state.contains(weight.name)) continue;
    check_weight(weight, state);
    if (weight.used && !reached.contains(first_of(weight))) folded.push_back(weight.name);
    if (!held.contains(weight.name)) continue;
    const auto options = at::device(device).dtype(read_dtype(weight.dtype, "a weight"));
    copies[weight.name] = at::empty_strided(weight.shape, weight.strides, options)
                              .copy_(state.at(weight.name).detach());
  }
  if (!folded.empty()) {
    throw PackageError(listed(folded), " was compiled into the code; package the model again");
  }
  return copies;
}

}  // namespace opsreg::detail
