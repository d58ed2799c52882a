// Checks a request's offsets, lengths and ids. It mirrors rules.py and checks.py.
#pragma once

#include <ATen/ops/aminmax.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <numeric>

#include "shapes.h"

namespace opsreg::detail {

// Of a longer input whose range is all that counts, only the ends go to the host.
inline constexpr int64_t kLongInput = 4096;

// The inputs that rules name, as contiguous doubles, in which no sum wraps around.
inline Tensors on_host(const Manifest& manifest, const Tensors& tensors, bool brief) {
  std::map<size_t, bool> needs_all;
  for (const Rule& rule : manifest.rules) {
    for (const Term& term : rule.terms) {
      needs_all[term.input] |= rule.terms.size() > 1 || term.kind != "each" || !term.is_whole();
    }
  }
  Tensors values(tensors.size()), remote;
  for (const auto& [n, all] : needs_all) {
    values[n] = tensors[n];
    if (brief && !all && tensors[n].numel() > kLongInput) {
      auto [least, most] = at::aminmax(tensors[n]);
      values[n] = at::stack({least, most});
    }
    if (!values[n].is_cpu()) remote.push_back(values[n].reshape(-1));
  }
  const at::Tensor joined = remote.empty() ? at::Tensor() : at::cat(remote).cpu();
  int64_t start = 0;
  for (at::Tensor& x : values) {
    if (!x.defined()) continue;
    if (!x.is_cpu()) {
      x = joined.narrow(0, start, x.numel()).view(x.sizes());
      start += x.numel();
    }
    x = x.to(c10::kDouble).contiguous();
  }
  return values;
}

inline at::Tensor sliced(const Term& term, const at::Tensor& x) {
  return term.is_whole() ? x : x.slice(term.axis, term.start, term.stop);
}

inline std::vector<double> elements(const Term& term, const at::Tensor& input) {
  const at::Tensor x = sliced(term, input).contiguous();
  std::vector<double> all(x.const_data_ptr<double>(), x.const_data_ptr<double>() + x.numel());
  if (term.kind == "sum") return {std::accumulate(all.begin(), all.end(), 0.0)};
  if (term.kind == "running") std::partial_sum(all.begin(), all.end(), all.begin());
  return all;
}

inline std::string element_name(const Term& term, std::string name, const at::Tensor& input,
                                int64_t index) {
  if (term.kind == "each") {
    const at::Tensor x = sliced(term, input);
    int64_t place = x.storage_offset() - input.storage_offset();
    for (int64_t axis = x.dim(); axis--; index /= x.size(axis)) {
      place += index % x.size(axis) * x.stride(axis);
    }
    std::vector<int64_t> at(x.dim());
    for (int64_t axis = x.dim(); axis--; place /= input.size(axis)) {
      at[axis] = place % input.size(axis);
    }
    return at.empty() ? name : c10::str(name, c10::IntArrayRef(at));
  }
  if (!term.is_whole()) {
    name += "[";
    for (int64_t axis = 0; axis < term.axis; ++axis) name += ":, ";
    const std::string start = std::to_string(term.start);
    name += term.start + 1 == term.stop.value_or(0)
                ? start + "]"
                : (term.start ? start : "") + ":" + (term.stop ? c10::str(*term.stop) : "") + "]";
  }
  return term.kind == "sum" ? name + ".sum()" : c10::str(name, ".cumsum()[", index, "]");
}

inline std::string message(const Manifest& manifest, const Rule& rule, const Tensors& values,
                           int64_t index, double total, int64_t limit) {
  std::string text;
  for (const Term& term : rule.terms) {
    text += term.factor < 0 ? (text.empty() ? "-" : " - ") : (text.empty() ? "" : " + ");
    if (std::abs(term.factor) != 1) text += c10::str(std::abs(term.factor), " * ");
    text += element_name(term, manifest.inputs[term.input].name, values[term.input], index);
  }
  const char* need = rule.relation == "<=" ? "at most " : rule.relation == ">=" ? "at least " : "";
  char digits[64];
  std::snprintf(digits, sizeof digits, "%.0f", total);
  return c10::str(text, " is ", digits, ", but must be ", need, limit, " (", rule.why, ")");
}

// The first that there is.
inline std::optional<std::string> breach(const Manifest& manifest, const Tensors& values,
                                         const Sizes& sizes) {
  for (const Rule& rule : manifest.rules) {
    std::vector<double> total = {0};
    for (const Term& term : rule.terms) {  // One of a single element stands beside every other.
      const std::vector<double> x = elements(term, values[term.input]);
      if (total.size() == 1 || x.empty()) total.resize(x.size(), total.empty() ? 0 : +total[0]);
      for (size_t n = 0; n < total.size(); ++n) total[n] += term.factor * x.at(x.size() > 1 ? n : 0);
    }
    const int64_t limit = rule.limit.at(sizes);
    const bool may_be_less = rule.relation == "<=", may_be_more = rule.relation == ">=";
    for (size_t n = 0; n < total.size(); ++n) {
      if ((total[n] < limit && !may_be_less) || (total[n] > limit && !may_be_more)) {
        return message(manifest, rule, values, n, total[n], limit);
      }
    }
  }
  return std::nullopt;
}

// On a GPU it waits for one copy to the host.
inline void check_values(const Manifest& manifest, const Tensors& tensors, const Sizes& sizes) {
  if (breach(manifest, on_host(manifest, tensors, true), sizes)) {
    const auto found = breach(manifest, on_host(manifest, tensors, false), sizes);
    throw ArgumentError(found.value_or("an input is changing"));
  }
}

}  // namespace opsreg::detail
