// The errors that opsreg throws, named as in Python.
#pragma once

#include <c10/util/StringUtil.h>

#include <stdexcept>

namespace opsreg {

struct Error : std::runtime_error {
  template <typename... Words>
  explicit Error(const char* first, const Words&... rest)
      : std::runtime_error(c10::str(first, rest...)) {}

  template <typename... Words>
  explicit Error(const std::string& first, const Words&... rest) : Error(first.c_str(), rest...) {}
};

// A request was refused before any launch. The package can go on serving.
struct ArgumentError : Error {
  using Error::Error;
};

// The file cannot be loaded here.
struct PackageError : Error {
  using Error::Error;
};

// A delta is damaged, or does not follow from what the package holds. Nothing has changed.
struct DeltaError : PackageError {
  using PackageError::PackageError;
};

}  // namespace opsreg
