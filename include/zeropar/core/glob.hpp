#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "zeropar/core/error.hpp"

namespace zeropar::detail {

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

inline bool matches_any(const std::vector<std::string>& patterns, std::string_view name) {
  return std::any_of(patterns.begin(), patterns.end(),
                     [&](const std::string& pattern) { return glob_matches(pattern, name); });
}

/// A pattern that matches the `name` of none of `items` is a misspelling, and would be silent.
template <class Items>
void require_matches(const std::vector<std::string>& patterns, const Items& items, const char* what,
                     const char* kind) {
  for (const std::string& pattern : patterns) {
    const auto matches = [&](const auto& item) { return glob_matches(pattern, item.name); };
    require(std::any_of(items.begin(), items.end(), matches), what, " \"", pattern,
            "\" matches no ", kind,
            items.empty() ? "" : "; a pattern covers a whole name, such as " + items.back().name);
  }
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

}  // namespace zeropar::detail
