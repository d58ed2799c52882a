// The part of a package's manifest that serving needs. It mirrors manifest/__init__.py.
#pragma once

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "dtypes.h"
#include "errors.h"

namespace opsreg {

inline constexpr int kFormat = 4;

// Each dynamic size of a request, by name.
using Sizes = std::map<std::string, int64_t>;

// constant + sum of factor * symbol.
struct Size {
  int64_t constant;
  std::vector<std::pair<std::string, int64_t>> factors;

  // A symbol that `sizes` lacks counts as zero.
  int64_t at(const Sizes& sizes) const {
    int64_t total = constant;
    for (const auto& [symbol, factor] : factors) {
      if (auto found = sizes.find(symbol); found != sizes.end()) total += factor * found->second;
    }
    return total;
  }
};

using Shape = std::vector<std::optional<Size>>;

struct Input {
  std::string name, device;
  c10::ScalarType dtype;
  Shape shape;
  bool written;
  std::string role;
};

struct Weight {
  std::string name, dtype, tied_to;
  std::vector<int64_t> shape, strides;
  bool used;
};

// The archive's entry, and an offset in it.
using Place = std::pair<std::string, size_t>;

struct Table {
  std::vector<std::string> prefixes;
  std::vector<int64_t> names;
  int64_t seed, version, digest, dim, size;
  c10::ScalarType dtype;
  Place ids, rows;
  bool is_embedded;
};

// An input, sliced as Python would. Its kind is "each", "running" or "sum".
struct Term {
  size_t input;
  std::string kind;
  int64_t axis, start;
  std::optional<int64_t> stop;
  int64_t factor;

  bool is_whole() const { return start == 0 && !stop; }
};

struct Rule {
  std::vector<Term> terms;
  std::string relation;
  Size limit;
  std::string why;
};

struct Condition {
  std::string text;
  nlohmann::ordered_json tree;
};

struct Manifest {
  std::string torch_version, processor, cpu_capability, checksum;
  std::optional<std::string> gpu;
  std::vector<Input> inputs;  // The tensors alone. Other arguments were compiled in.
  std::vector<std::string> outputs;
  std::map<std::string, std::pair<int64_t, std::optional<int64_t>>> ranges;
  std::vector<Condition> conditions;
  std::vector<Rule> rules;
  std::vector<Shape> output_shapes;
  std::vector<Weight> weights;
  std::vector<Table> tables;
  std::vector<std::string> paddable;
  int format;
  bool capturable, repeatable;
  double epsilon;
};

namespace detail {

using Json = nlohmann::ordered_json;

template <typename T>
std::optional<T> nullable(const Json& value) {
  return value.is_null() ? std::nullopt : std::optional<T>(value.get<T>());
}

inline Size read_size(const Json& fields) {
  Size size{fields.at("constant"), {}};
  for (const auto& item : fields.at("factors").items()) {
    if (item.value() == 0) throw std::invalid_argument("a size has a factor of 0");
    size.factors.emplace_back(item.key(), item.value());
  }
  return size;
}

inline Shape read_shape(const Json& sizes) {
  Shape shape;
  for (const Json& size : sizes) {
    shape.push_back(size.is_null() ? std::nullopt : std::optional(read_size(size)));
  }
  return shape;
}

inline c10::ScalarType read_dtype(const std::string& name, const char* whose) {
  const Dtype* known = find_dtype(&Dtype::name, name);
  if (!known) throw PackageError(whose, " is ", name, ", which only the Python loader takes");
  return known->type;
}

inline Input read_input(const Json& fields) {
  return {fields.at("name"),
          fields.at("device"),
          read_dtype(fields.at("dtype"), "an input"),
          read_shape(fields.at("shape")),
          fields.at("written"),
          nullable<std::string>(fields.at("role")).value_or("")};
}

inline Weight read_weight(const Json& fields) {
  return {fields.at("name"),  fields.at("dtype"),
          nullable<std::string>(fields.at("tied_to")).value_or(""),
          fields.at("shape"), fields.at("strides"),
          fields.at("used")};
}

inline Table read_table(const Json& fields) {
  return {fields.at("prefixes"), fields.at("names"),
          fields.at("seed"),     fields.at("version"),
          fields.at("digest"),   fields.at("dim"),
          fields.at("size"),     read_dtype(fields.at("dtype"), "a table"),
          fields.at("ids"),      fields.at("rows"),
          fields.at("is_embedded")};
}

// For a manifest that lacks it: the largest among the dtypes that it names.
inline double epsilon_of(const Json& fields) {
  const std::map<std::string, int> bits = {
      {"float64", 52}, {"float32", 23}, {"float16", 10}, {"bfloat16", 7}};
  double epsilon = 0;
  for (const char* part : {"inputs", "outputs", "weights"}) {
    for (const Json& x : fields.value(part, Json::array())) {
      const auto found = bits.find(nullable<std::string>(x.at("dtype")).value_or(""));
      if (found != bits.end()) epsilon = std::max(epsilon, std::ldexp(1.0, -found->second));
    }
  }
  return epsilon;
}

inline Rule read_rule(const Json& fields, const std::map<std::string, size_t>& inputs) {
  Rule rule{{}, fields.at("relation"), read_size(fields.at("limit")), fields.at("why")};
  for (const Json& term : fields.at("terms")) {
    const Json& part = term.at(0);
    rule.terms.push_back({inputs.at(part.at("input")), part.at("kind"), part.at("axis"),
                          part.at("start"), nullable<int64_t>(part.at("stop")), term.at(1)});
  }
  return rule;
}

inline Manifest read_fields(const Json& fields) {
  Manifest manifest;
  fields.at("torch_version").get_to(manifest.torch_version);
  fields.at("processor").get_to(manifest.processor);
  fields.at("cpu_capability").get_to(manifest.cpu_capability);
  manifest.gpu = nullable<std::string>(fields.at("gpu"));
  std::map<std::string, size_t> positions;
  for (const Json& input : fields.at("inputs")) {
    if (input.at("dtype").is_null()) continue;
    positions[input.at("name")] = manifest.inputs.size();
    manifest.inputs.push_back(read_input(input));
  }
  for (const auto& range : fields.at("ranges").items()) {
    manifest.ranges[range.key()] = {range.value().at(0), nullable<int64_t>(range.value().at(1))};
  }
  manifest.checksum = fields.at("checksum").get<std::string>();
  for (const Json& output : fields.at("outputs")) {
    manifest.outputs.push_back(output.at("name"));
    manifest.output_shapes.push_back(read_shape(output.at("shape")));
  }
  for (const Json& weight : fields.at("weights")) manifest.weights.push_back(read_weight(weight));
  for (const Json& table : fields.value("tables", Json::array())) {
    manifest.tables.push_back(read_table(table));
  }
  manifest.format = fields.at("format");
  manifest.paddable = fields.value("paddable", manifest.paddable);
  manifest.capturable = fields.value("capturable", false);
  manifest.repeatable = fields.value("repeatable", false);
  manifest.epsilon = nullable<double>(fields.value("epsilon", Json())).value_or(epsilon_of(fields));
  for (const Json& condition : fields.value("conditions", Json::array())) {
    manifest.conditions.push_back({condition.at("text"), condition.at("tree")});
  }
  for (const Json& rule : fields.at("rules")) manifest.rules.push_back(read_rule(rule, positions));
  return manifest;
}

inline Manifest read_manifest(const std::string& path, const std::string& text) {
  try {
    const Json fields = Json::parse(text);
    if (int64_t format = fields.at("format"); format > kFormat) {
      throw PackageError(path, " has format ", format, ", but this opsreg reads up to ", kFormat,
                         "; upgrade");
    }
    return read_fields(fields);
  } catch (const PackageError&) {
    throw;
  } catch (const std::exception& error) {
    throw PackageError(path, " is damaged, or is no package: ", error.what());
  }
}

}  // namespace detail
}  // namespace opsreg
