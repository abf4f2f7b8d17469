#pragma once

#include <cerrno>
#include <cstdio>
#include <exception>
#include <iostream>
#include <string>
#include <string_view>
#include <system_error>

#include "zeropar/comm/process/place.hpp"

namespace train {

inline bool is_first_process() {
  const auto place = zeropar::detail::process_place();
  return !place || place->process == 0;
}

inline void print(const std::string& text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) < text.size() || std::fflush(stdout) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot write to standard output");
}

/// The next line of standard input that is not blank, or nothing at its end.
inline std::string read_line() {
  std::string line;
  std::getline(std::cin >> std::ws, line);
  return line;
}

/// Prints it as one line, and returns the status to exit with.
inline int report_error(const char* program, const std::exception& error) {
  constexpr std::string_view library = "zeropar: ";
  const char* message = error.what();
  if (std::string_view(message).starts_with(library)) message += library.size();
  std::fflush(stdout);
  std::fprintf(stderr, "%s: error: %s\n", program, message);
  return 1;
}

}  // namespace train
