// Reads a delta's file, which deltas.py defines.
#pragma once

#include "archive.h"
#include "safetensors.h"
#include "table.h"

namespace opsreg {

using StateDict = std::map<std::string, at::Tensor>;

namespace detail {

inline constexpr int kDeltaFormat = 1;

struct Change {
  std::vector<int64_t> names;
  std::optional<int64_t> since;  // None if the delta has the whole table.
  int64_t seed, until, digest, untouched;
  Listing listing;
};

struct Delta {
  int64_t written;
  std::map<std::string, Change> changes;
  StateDict dense;
};

inline std::string checksum_of(const std::string& header, const StateDict& tensors) {
  uint32_t crc = crc32(0, header);
  for (const auto& [name, x] : tensors) {
    crc = crc32(crc, name + '\0' + dtype_name(x.scalar_type()) + '\0');
    crc = crc32(crc, c10::Join(",", x.sizes()) + '\0');
    crc = crc32(crc, {static_cast<const char*>(x.const_data_ptr()), x.nbytes()});
  }
  return checksum_text(crc);
}

inline Delta read_delta(const std::string& path) {
  try {
    nlohmann::json metadata;
    StateDict tensors = safetensors::read(path, &metadata, "delta");
    if (!metadata.contains("delta")) throw std::runtime_error("it was not written by a DeltaWriter");
    const std::string text = metadata.at("delta");
    const Json header = Json::parse(text);
    if (int64_t format = header.at("format"); format > kDeltaFormat) {
      throw ArgumentError(path, " has format ", format, ", but this opsreg reads up to ",
                          kDeltaFormat, "; upgrade");
    }
    if (checksum_of(text, tensors) != metadata.at("checksum").get<std::string>()) {
      throw std::runtime_error("it fails its checksum");
    }
    Delta delta{header.at("written"), {}, {}};
    for (const auto& item : header.at("changes").items()) {
      const Json& fields = item.value();
      auto part = [&](const std::string& name) { return tensors.at(name + "/" + item.key()); };
      delta.changes[item.key()] = {fields.at("names"),  nullable<int64_t>(fields.at("since")),
                                   fields.at("seed"),   fields.at("until"),
                                   fields.at("digest"), fields.at("untouched"),
                                   {part("ids"), part("tables"), part("rows")}};
    }
    for (const auto& [name, x] : tensors) {
      if (name.starts_with("dense/")) delta.dense[name.substr(name.find('/') + 1)] = x;
    }
    return delta;
  } catch (const ArgumentError& error) {
    throw DeltaError(error.what());
  } catch (const std::exception& error) {
    throw DeltaError(path, " is damaged, or is no delta: ", error.what());
  }
}

}  // namespace detail
}  // namespace opsreg
