#pragma once

#include <poll.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <iostream>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

namespace train {

inline void print(const std::string& text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) < text.size() || std::fflush(stdout) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot write to standard output");
}

/// The count with its noun, as in "1 row" or "2 rows".
inline std::string counted(std::int64_t count, const std::string& noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

/// The next line of standard input, or nothing if none begins within so many `milliseconds`. It
/// ends in a line break, so only the end of the input is empty.
inline std::optional<std::string> read_line(int milliseconds) {
  // A line that lay in the stream's buffer would be hidden from poll.
  [[maybe_unused]] static const int unbuffered = std::setvbuf(stdin, nullptr, _IONBF, 0);
  pollfd input{.fd = fileno(stdin), .events = POLLIN, .revents = 0};
  if (poll(&input, 1, milliseconds) <= 0) return std::nullopt;
  std::string line;
  return std::getline(std::cin, line) ? line + "\n" : "";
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
