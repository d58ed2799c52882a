// Each dtype's name in a manifest and in a safetensors file.
#pragma once

#include <c10/core/ScalarType.h>

#include <algorithm>
#include <string>
#include <string_view>

namespace opsreg::detail {

struct Dtype {
  c10::ScalarType type;
  std::string_view name, code;
};

inline constexpr Dtype kDtypes[] = {
    {c10::kBool, "bool", "BOOL"},
    {c10::kByte, "uint8", "U8"},
    {c10::kChar, "int8", "I8"},
    {c10::kShort, "int16", "I16"},
    {c10::kInt, "int32", "I32"},
    {c10::kLong, "int64", "I64"},
    {c10::kUInt16, "uint16", "U16"},
    {c10::kUInt32, "uint32", "U32"},
    {c10::kUInt64, "uint64", "U64"},
    {c10::kHalf, "float16", "F16"},
    {c10::kBFloat16, "bfloat16", "BF16"},
    {c10::kFloat, "float32", "F32"},
    {c10::kDouble, "float64", "F64"},
    {c10::kComplexFloat, "complex64", "C64"},
    {c10::kFloat8_e4m3fn, "float8_e4m3fn", "F8_E4M3"},
    {c10::kFloat8_e5m2, "float8_e5m2", "F8_E5M2"},
};

// Null if no dtype has that value in that field.
template <typename Field, typename Value>
const Dtype* find_dtype(Field Dtype::*field, const Value& value) {
  auto found = std::find_if(std::begin(kDtypes), std::end(kDtypes),
                            [&](const Dtype& dtype) { return dtype.*field == value; });
  return found == std::end(kDtypes) ? nullptr : found;
}

inline std::string dtype_name(c10::ScalarType type) {
  const Dtype* known = find_dtype(&Dtype::type, type);
  return known ? std::string(known->name) : c10::toString(type);
}

}  // namespace opsreg::detail
