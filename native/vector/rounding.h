// How a result is stored: the port's dtype and the chip's overflow rule.
#pragma once

#include "simd.h"

namespace ge {

enum class Rounding { kFloat, kFloatSaturate, kHalf, kHalfSaturate, kBfloat, kBfloatSaturate };

inline Rounding parse_rounding(const std::string& name) {
  if (name == "float32") return Rounding::kFloat;
  if (name == "float32.saturate") return Rounding::kFloatSaturate;
  if (name == "float16") return Rounding::kHalf;
  if (name == "float16.saturate") return Rounding::kHalfSaturate;
  if (name == "bfloat16") return Rounding::kBfloat;
  if (name == "bfloat16.saturate") return Rounding::kBfloatSaturate;
  throw std::invalid_argument("unknown rounding '" + name + "'");
}

// Calls body(round), so that a loop is compiled once for each rounding, with no branch inside.
template <class Body>
GE_INLINE void with_rounding(Rounding rounding, Body body) {
  switch (rounding) {
    case Rounding::kFloat:
      return body([](Vec x) { return x; });
    case Rounding::kFloatSaturate:
      return body([](Vec x) { return saturate(x, std::numeric_limits<float>::max()); });
    case Rounding::kHalf:
      return body([](Vec x) { return round_to_half(x); });
    case Rounding::kHalfSaturate:
      return body([](Vec x) { return round_to_half(saturate(x, 65504.0f)); });
    case Rounding::kBfloat:
      return body([](Vec x) { return round_to_bfloat(x); });
    case Rounding::kBfloatSaturate:
      return body([](Vec x) { return round_to_bfloat(saturate(x, 0x1.fep127f)); });
  }
}

}  // namespace ge
