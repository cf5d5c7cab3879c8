// A hash that is the same on every machine and in every release. It catches accidents, and no attack.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/line.hpp"

namespace warpfit::core {

/// FNV-1a. Given the hash of earlier bytes, it goes on from there.
inline std::uint64_t hash_of(std::string_view bytes, std::uint64_t hash = 0xcbf29ce484222325) {
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return hash;
}

/// Always 16 digits.
inline Line hexadecimal(std::uint64_t number) {
  constexpr std::string_view digits = "0123456789abcdef";
  Line line;
  for (int shift = 60; shift >= 0; shift -= 4) line.add(digits.substr((number >> shift) % 16, 1));
  return line;
}

}  // namespace warpfit::core
