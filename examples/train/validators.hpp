#pragma once

#include <CLI/CLI.hpp>
#include <charconv>
#include <string>

#include "zeropar/core/error.hpp"

namespace train {

/// Decimal only: left to itself, CLI11 reads 010 as octal and clamps what overflows.
template <class T>
CLI::Validator whole_number(T lowest, T highest) {
  const auto check = [=](std::string& text) {
    T value = 0;
    const char* end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data(), end, value);
    if (error != std::errc() || stop != end || value < lowest || value > highest) {
      return zeropar::detail::concat("expected a whole number from ", lowest, " to ", highest,
                                     ", but got ", text);
    }
    text = zeropar::detail::concat(value);
    return std::string();
  };
  return {check, ""};
}

inline CLI::Validator not_negative() {
  const auto check = [](const std::string& text) {
    double value = -1.0;
    const bool valid = CLI::detail::lexical_cast(text, value) && value >= 0.0 && value < 1e30;
    return valid ? std::string()
                 : zeropar::detail::concat("expected a finite number of 0 or more, but got ", text);
  };
  return {check, ""};
}

inline std::string not_empty(const std::string& text) { return text.empty() ? "it is empty" : ""; }

}  // namespace train
