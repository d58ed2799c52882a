// Reads and writes safetensors files: a header's size in 8 bytes, the header as JSON, the data.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "manifest.h"

namespace opsreg::safetensors {

static_assert(std::endian::native == std::endian::little);

using opsreg::detail::Dtype;
using opsreg::detail::find_dtype;
using Json = nlohmann::json;
using Tensors = std::map<std::string, at::Tensor>;

inline constexpr uint64_t kLargestHeader = 100'000'000;  // The format's own limit.

inline at::Tensor read_tensor(std::istream& file, const std::string& name, const Json& entry,
                              uint64_t data_start, uint64_t data_size) {
  const std::string code = entry.at("dtype");
  const Dtype* dtype = find_dtype(&Dtype::code, code);
  if (!dtype) throw ArgumentError(name, " has the unknown dtype ", code);
  const uint64_t begin = entry.at("data_offsets").at(0), end = entry.at("data_offsets").at(1);
  if (begin > end || end > data_size) throw ArgumentError(name, " ends past the end of the file");
  const std::vector<int64_t> shape = entry.at("shape");
  uint64_t bytes = c10::elementSize(dtype->type);
  bool fits = true;
  for (int64_t size : shape) fits &= size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes);
  if (!fits || bytes != end - begin) throw ArgumentError(name, "'s shape does not fit its data");
  at::Tensor x = at::empty(shape, dtype->type);
  if (!file.seekg(data_start + begin).read(static_cast<char*>(x.data_ptr()), bytes)) {
    throw ArgumentError(name, " cannot be read");
  }
  return x;
}

// `what` is what the file should be, for the error.
inline Tensors read(const std::string& path, Json* metadata = nullptr,
                    const char* what = "safetensors file") {
  std::error_code failure;
  const uint64_t size = std::filesystem::file_size(path, failure);
  std::ifstream file(failure ? "" : path, std::ios::binary);
  if (!file) {
    throw ArgumentError(path, " cannot be read: ", failure ? failure.message() : strerror(errno));
  }
  try {
    uint64_t header_size = 0;
    file.read(reinterpret_cast<char*>(&header_size), 8);
    if (!file || header_size > std::min(size - 8, kLargestHeader)) {
      throw ArgumentError("it does not begin with a header's size");
    }
    std::string text(header_size, 0);
    file.read(text.data(), header_size);
    const Json header = Json::parse(text);
    if (!header.is_object()) throw ArgumentError("its header is no JSON object");
    if (metadata) *metadata = header.value("__metadata__", Json::object());
    Tensors tensors;
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") continue;
      tensors[name] = read_tensor(file, name, entry, 8 + header_size, size - 8 - header_size);
    }
    return tensors;
  } catch (const std::exception& error) {
    throw ArgumentError(path, " is damaged, or is no ", what, ": ", error.what());
  }
}

// The file takes the place of `path` whole or not at all.
inline void write(const std::string& path, const Tensors& tensors) {
  Json header = Json::object();
  uint64_t end = 0;
  for (const auto& [name, x] : tensors) {
    const Dtype* dtype = find_dtype(&Dtype::type, x.scalar_type());
    if (!dtype) throw ArgumentError(name, " is ", x.scalar_type(), ", which safetensors lacks");
    header[name] = {{"dtype", dtype->code},
                    {"shape", x.sizes().vec()},
                    {"data_offsets", {end, end + x.nbytes()}}};
    end += x.nbytes();
  }
  std::string text = header.dump();
  text.append(-text.size() % 8, ' ');
  const uint64_t header_size = text.size();

  const std::string scratch = c10::str(path, ".", getpid(), ".part");
  std::ofstream file(scratch, std::ios::binary);
  file.write(reinterpret_cast<const char*>(&header_size), 8) << text;
  for (const auto& [name, x] : tensors) {
    const at::Tensor dense = x.cpu().contiguous();
    file.write(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
  }
  file.close();
  if (!file || std::rename(scratch.c_str(), path.c_str())) {
    const std::string cause = strerror(errno);
    std::remove(scratch.c_str());
    throw ArgumentError(path, " cannot be written: ", cause);
  }
}

}  // namespace opsreg::safetensors
