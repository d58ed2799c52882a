// The .pt2 as a zip file: its manifest and its checksum, which archive.py defines.
#pragma once

#include <c10/util/Exception.h>
#include <caffe2/serialize/inline_container.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <memory>

#include "errors.h"

namespace opsreg::detail {

// As zlib's. Torch does not export its own.
inline uint32_t crc32(uint32_t crc, std::string_view bytes) {
  static constexpr auto table = [] {
    std::array<uint32_t, 256> entries{};
    for (uint32_t n = 0; n < 256; ++n) {
      uint32_t& entry = entries[n] = n;
      for (int bit = 0; bit < 8; ++bit) entry = (entry >> 1) ^ (entry & 1 ? 0xEDB88320 : 0);
    }
    return entries;
  }();
  crc = ~crc;
  for (unsigned char byte : bytes) crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8);
  return ~crc;
}

inline std::string checksum_text(uint32_t crc) {
  char text[16];
  std::snprintf(text, sizeof text, "crc32:%08x", crc);
  return text;
}

class Archive {
 public:
  explicit Archive(std::string path) : path_(std::move(path)) {
    std::ifstream file(path_, std::ios::binary);
    char magic[2] = {};
    if (!file || file.read(magic, 2).bad()) {
      throw PackageError(path_, " cannot be read: ", std::strerror(errno));
    }
    try {
      zip_ = std::make_unique<caffe2::serialize::PyTorchStreamReader>(path_);
      if (!zip_->hasRecord(kEntry) || zip_->getRecordSize(kEntry) > kLargestManifest) {
        throw PackageError(path_, " was not written by opsreg.export.package");
      }
      auto [data, size] = zip_->getRecord(kEntry);
      manifest_.assign(static_cast<const char*>(data.get()), size);
    } catch (const c10::Error& error) {
      const std::string_view cause = error.what_without_backtrace();
      const bool has_no_end = cause.find("central directory") != cause.npos;
      throw damaged(!std::strncmp(magic, "PK", 2) && has_no_end ? "it is truncated" : cause);
    }
  }

  const std::string& manifest() const { return manifest_; }

  void check(const std::string& checksum) const {
    std::string blank = manifest_;
    if (size_t at = blank.find("crc32:"); at != blank.npos) blank.replace(at + 6, 8, 8, '0');
    std::string found;
    try {
      found = checksum_text(crc32(crc_of_entries(), blank));
    } catch (const c10::Error& error) {
      throw damaged(error.what_without_backtrace());
    }
    if (found != checksum) {
      throw PackageError(path_, " was altered: its checksum is ", found, ", but was ", checksum);
    }
  }

  void read_into(char* room, size_t size, const std::string& name, size_t offset) const {
    if (!zip_->hasRecord(name) || offset + size > zip_->getRecordSize(name)) {
      throw damaged("it lacks a table");
    }
    if (!size) return;
    std::string block(kBlock, 0);
    auto blocks = zip_->createChunkReaderIter(name, zip_->getRecordSize(name), kBlock);
    for (size_t start = 0, read = 1; read && start < offset + size; start += read) {
      read = blocks.next(block.data());
      const size_t from = std::max(start, offset), to = std::min(start + read, offset + size);
      if (from < to) std::memcpy(room + from - offset, block.data() + from - start, to - from);
    }
  }

 private:
  static constexpr const char* kEntry = "extra/opsreg.json";
  static constexpr size_t kLargestManifest = 1 << 24, kBlock = 1 << 22;

  uint32_t crc_of_entries() const {
    std::vector<std::string> names = zip_->getAllRecords();
    std::sort(names.begin(), names.end());
    std::string block(kBlock, 0);
    uint32_t crc = 0;
    for (const std::string& name : names) {
      if (name == kEntry || name.empty() || name.back() == '/') continue;
      const size_t size = zip_->getRecordSize(name);
      crc = crc32(crc, name + '\0' + std::to_string(size) + '\0');
      if (!size) continue;
      auto blocks = zip_->createChunkReaderIter(name, size, kBlock);
      while (size_t read = blocks.next(block.data())) crc = crc32(crc, {block.data(), read});
    }
    return crc;
  }

  PackageError damaged(std::string_view cause) const {
    return PackageError(path_, " is damaged, or is no package: ", cause.substr(0, cause.find(". ")));
  }

  std::string path_, manifest_;
  std::unique_ptr<caffe2::serialize::PyTorchStreamReader> zip_;
};

}  // namespace opsreg::detail
