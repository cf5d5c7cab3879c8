// A line of text that never allocates, for the path of every call.
#pragma once

#include <array>
#include <charconv>
#include <concepts>
#include <cstddef>
#include <string_view>

namespace warpfit::core {

/// Joins strings and numbers as `concat` does. What exceeds its capacity is cut off.
class Line {
 public:
  template <typename... Pieces>
  explicit Line(const Pieces&... pieces) {
    add(pieces...);
  }

  template <typename... Pieces>
  Line& add(const Pieces&... pieces) {
    (append(pieces), ...);
    return *this;
  }

  [[nodiscard]] std::string_view text() const { return {letters_.data(), size_}; }

 private:
  static constexpr std::size_t capacity = 320;

  void append(std::string_view piece) { size_ += piece.copy(letters_.data() + size_, capacity - size_); }
  void append(const Line& piece) { append(piece.text()); }
  void append(double piece) { print(piece, std::chars_format::general, 6); }
  void append(std::integral auto piece) { print(piece); }

  void print(auto... number) {
    const auto [end, error] = std::to_chars(letters_.data() + size_, letters_.data() + capacity, number...);
    if (error == std::errc()) size_ = static_cast<std::size_t>(end - letters_.data());
  }

  std::array<char, capacity> letters_{};
  std::size_t size_ = 0;
};

}  // namespace warpfit::core
