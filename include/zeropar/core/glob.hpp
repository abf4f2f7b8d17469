#pragma once

#include <cstddef>
#include <string_view>

namespace zeropar {

/// Whether `pattern` covers all of `name`. `*` stands for any run of characters, dots included,
/// and `?` for one character.
constexpr bool glob_matches(std::string_view pattern, std::string_view name) {
  std::size_t p = 0;
  std::size_t n = 0;
  std::size_t after_star = 0;  // 0 until a star is met
  std::size_t star_covers = 0;
  while (n < name.size()) {
    if (p < pattern.size() && pattern[p] == '*') {
      after_star = ++p;
      star_covers = n;
    } else if (p < pattern.size() && (pattern[p] == '?' || pattern[p] == name[n])) {
      ++p;
      ++n;
    } else if (after_star > 0) {
      p = after_star;
      n = ++star_covers;
    } else {
      return false;
    }
  }
  while (p < pattern.size() && pattern[p] == '*') ++p;
  return p == pattern.size();
}

/// A string literal as a template argument.
template <std::size_t Size>
struct FixedString {
  char text[Size]{};

  constexpr FixedString(const char (&literal)[Size]) {
    for (std::size_t i = 0; i < Size; ++i) text[i] = literal[i];
  }
  constexpr std::string_view view() const { return {text, Size - 1}; }
};

}  // namespace zeropar
