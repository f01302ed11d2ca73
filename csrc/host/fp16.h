// IEEE half precision, held as its bits. Conversions round to nearest even and keep subnormals.
#pragma once

#include <cstdint>
#include <cstring>

namespace ane_train {

using Half = std::uint16_t;

template <class To, class From>
inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float half_to_float(Half value) {
  const std::uint32_t sign = std::uint32_t(value & 0x8000u) << 16;
  const std::uint32_t magnitude = value & 0x7fffu;
  if (magnitude >= 0x7c00u) return bit_cast<float>(sign | 0x7f800000u | magnitude << 13);
  if (magnitude >= 0x0400u) return bit_cast<float>(sign | ((magnitude << 13) + (112u << 23)));
  return bit_cast<float>(sign | bit_cast<std::uint32_t>(float(magnitude) * 0x1p-24f));
}

inline Half float_to_half(float value) {
  const std::uint32_t bits = bit_cast<std::uint32_t>(value);
  const std::uint32_t sign = bits >> 16 & 0x8000u;
  const std::uint32_t magnitude = bits & 0x7fffffffu;
  if (magnitude > 0x7f800000u) return Half(sign | 0x7e00u);
  if (magnitude >= 0x477ff000u) return Half(sign | 0x7c00u);
  if (magnitude >= 0x38800000u) {
    const std::uint32_t rounded = magnitude + 0xfffu + (magnitude >> 13 & 1u);
    return Half(sign | (rounded - (112u << 23)) >> 13);
  }
  // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the sum does the rounding.
  return Half(sign | (bit_cast<std::uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000u));
}

}  // namespace ane_train
