// opsreg_run: answers one request from a package, and times it.

#include <charconv>
#include <chrono>
#include <cmath>
#include <iostream>
#include <sstream>

#include "opsreg/package.h"

namespace {

namespace safetensors = opsreg::safetensors;
using opsreg::ArgumentError;
using Tensors = std::vector<at::Tensor>;

constexpr int kMostCalls = 10'000'000;
constexpr const char* kUsage =
    R"(usage: opsreg_run PACKAGE INPUTS OUTPUTS [OPTIONS]

Runs PACKAGE on the tensors in the safetensors file INPUTS, named as `opsreg inspect` shows them.
OUTPUTS gets the first call's results, and the inputs that it wrote to.

  --repeat N           timed calls (100); 0 times nothing
  --warmup N           untimed calls before those (10)
  --no-value-checks    trusts offsets, lengths and ids
  --buckets NAME=N,N   pads that size, for CUDA graphs; '' pads none
  --delta FILE         first applies a delta
  --weights FILE       first loads a state_dict from a safetensors file
  --spare-rows N       room in each dynamic table
  --gpu-budget BYTES   of those tables' rows

--buckets, --delta and --weights may be repeated.)";

struct Command {
  std::string package, inputs, outputs;
  int repeat = 100, warmup = 10;
  opsreg::Options options;
  std::vector<std::pair<std::string, std::string>> updates;  // Each option with its file.
};

template <typename Number>
Number number(const std::string& option, const std::string& text, Number most) {
  Number value = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, value).ptr != end || !(value >= 0 && value <= most)) {
    throw ArgumentError(option, " is '", text, "', but must be from 0 to ", most);
  }
  return value;
}

void add_buckets(std::optional<opsreg::Steps>& steps, const std::string& text) {
  if (!steps) steps.emplace();
  std::istringstream words(text);
  std::string name, size;
  if (!std::getline(words, name, '=')) return;
  auto& sizes = (*steps)[name];
  while (std::getline(words, size, ',')) sizes.push_back(number("a bucket", size, INT32_MAX));
}

Command parsed(const std::vector<std::string>& words) {
  Command command;
  std::vector<std::string> paths;
  for (size_t n = 0; n < words.size(); ++n) {
    const std::string& word = words[n];
    auto next = [&] { return ++n < words.size() ? words[n] : ""; };
    if (word == "--repeat" || word == "--warmup") {
      (word == "--repeat" ? command.repeat : command.warmup) = number(word, next(), kMostCalls);
    } else if (word == "--buckets") {
      add_buckets(command.options.buckets, next());
    } else if (word == "--delta" || word == "--weights") {
      command.updates.emplace_back(word, next());
    } else if (word == "--spare-rows") {
      command.options.spare_rows = number(word, next(), INT32_MAX);
    } else if (word == "--gpu-budget") {
      command.options.gpu_budget = number(word, next(), 1e18);
    } else if (word == "--no-value-checks") {
      command.options.check_values = false;
    } else if (word.starts_with("-")) {
      throw ArgumentError("there is no option ", word, "\n", kUsage);
    } else {
      paths.push_back(word);
    }
  }
  if (paths.size() != 3) throw ArgumentError("it takes three paths\n", kUsage);
  std::vector<std::string> read = {paths[0], paths[1]};
  for (const auto& update : command.updates) read.push_back(update.second);
  for (const std::string& given : read) {
    if (std::error_code absent; std::filesystem::equivalent(given, paths[2], absent)) {
      throw ArgumentError("the outputs would overwrite ", given);
    }
  }
  std::tie(command.package, command.inputs, command.outputs) = {paths[0], paths[1], paths[2]};
  return command;
}

Tensors request(const Command& command, const opsreg::Manifest& manifest) {
  safetensors::Tensors given = safetensors::read(command.inputs);
  Tensors inputs;
  for (const opsreg::Input& input : manifest.inputs) {
    const auto found = given.extract(input.name);
    if (!found) throw ArgumentError(command.inputs, " lacks ", input.name);
    inputs.push_back(found.mapped().to(opsreg::detail::device_of(input, command.options.gpu)));
  }
  if (!given.empty()) {
    throw ArgumentError(command.inputs, " has ", given.begin()->first,
                        ", which the package does not take");
  }
  return inputs;
}

safetensors::Tensors answer(opsreg::Package& package, const Tensors& inputs) {
  const opsreg::Manifest& manifest = package.manifest();
  const Tensors outputs = package(inputs);
  safetensors::Tensors named;
  for (size_t n = 0; n < inputs.size(); ++n) {
    if (manifest.inputs[n].written) named[manifest.inputs[n].name] = inputs[n];
  }
  for (size_t n = 0; n < outputs.size(); ++n) {
    std::string name = manifest.outputs.at(n);
    while (named.contains(name)) name += "_";
    if (outputs[n].defined()) named[name] = outputs[n];
  }
  return named;
}

// From the call until its results are ready, in milliseconds.
double latency(opsreg::Package& package, Tensors inputs) {
  auto now = [&] {
    if (package.device().is_cuda()) torch::cuda::synchronize(package.device().index());
    return std::chrono::steady_clock::now();
  };
  for (size_t n = 0; n < inputs.size(); ++n) {  // What one call writes must not change the next.
    if (package.manifest().inputs[n].written) inputs[n] = inputs[n].clone();
  }
  const auto start = now();
  package(inputs);
  return std::chrono::duration<double, std::milli>(now() - start).count();
}

void run(const Command& command) {
  opsreg::Package package(command.package, command.options);
  for (const auto& [option, path] : command.updates) {
    option == "--delta" ? package.apply(path) : package.load_state_dict(safetensors::read(path));
  }
  const Tensors inputs = request(command, package.manifest());
  safetensors::write(command.outputs, answer(package, inputs));
  if (!command.repeat) return;
  const Tensors again = request(command, package.manifest());
  std::vector<double> times;
  for (int call = 0; call < command.warmup; ++call) latency(package, again);
  for (int call = 0; call < command.repeat; ++call) times.push_back(latency(package, again));
  std::sort(times.begin(), times.end());
  auto at = [&](size_t percent) { return times[(percent * times.size() + 99) / 100 - 1]; };
  std::printf("%d calls, ms: p50 %.3f  p90 %.3f  p99 %.3f  max %.3f\n", command.repeat, at(50),
              at(90), at(99), at(100));
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (std::ranges::count(words, "--help") || std::ranges::count(words, "-h")) {
    std::cout << kUsage << "\n";
    return 0;
  }
  try {
    run(parsed(words));
    return 0;
  } catch (const c10::Error& error) {
    std::cerr << "error: " << error.what_without_backtrace() << "\n";
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
  }
  return 2;
}
