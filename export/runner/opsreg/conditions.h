// Checks what tracing assumed of the sizes beyond their ranges. It mirrors conditions.py.
#pragma once

#include <cmath>

#include "manifest.h"

namespace opsreg::detail {

inline double operate(const std::string& name, double a) {
  if (name == "not") return !a;
  if (name == "abs") return std::abs(a);
  if (name == "floor") return std::floor(a);
  if (name == "ceil") return std::ceil(a);
  if (name == "trunc") return std::trunc(a);
  throw PackageError("a condition has the unknown operation ", name);
}

inline double operate(const std::string& name, double a, double b) {
  if (name == "+") return a + b;
  if (name == "*") return a * b;
  if (name == "/") return a / b;
  if (name == "//") return std::floor(a / b);
  if (name == "%") return a - b * std::floor(a / b);
  if (name == "**") return std::pow(a, b);
  if (name == "==") return a == b;
  if (name == "!=") return a != b;
  if (name == "<") return a < b;
  if (name == "<=") return a <= b;
  if (name == ">") return a > b;
  if (name == ">=") return a >= b;
  if (name == "min") return std::min(a, b);
  if (name == "max") return std::max(a, b);
  if (name == "and") return a && b;
  if (name == "or") return a || b;
  throw PackageError("a condition has the unknown operation ", name);
}

// NaN where Python would raise, as on dividing by zero.
inline double value_of(const Json& tree, const Sizes& sizes) {
  if (tree.is_number()) return tree;
  if (tree.is_string()) return sizes.at(tree);
  const std::string name = tree.at(0);
  double total = value_of(tree.at(1), sizes);
  if (tree.size() == 2) return std::isnan(total) ? total : operate(name, total);
  for (size_t n = 2; n < tree.size(); ++n) {
    const double next = value_of(tree[n], sizes);
    if (!std::isfinite(total) || !std::isfinite(next)) return NAN;
    total = operate(name, total, next);
  }
  return std::isfinite(total) ? total : NAN;
}

inline void check_conditions(const Manifest& manifest, const Sizes& sizes) {
  for (const Condition& condition : manifest.conditions) {
    if (value_of(condition.tree, sizes) == 1) continue;
    std::string given;
    for (const auto& [name, size] : sizes) given += c10::str(", ", name, " = ", size);
    throw ArgumentError("the model was traced for ", condition.text, ", but", given.substr(1));
  }
}

}  // namespace opsreg::detail
