#pragma once

#include <array>
#include <charconv>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace zeropar {

/// The exception that the library throws. Its message names the operation and the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

namespace detail {

template <class Part>
void append(std::string& text, const Part& part) {
  if constexpr (std::is_same_v<Part, char>) {
    text += part;
  } else if constexpr (std::is_arithmetic_v<Part>) {
    std::array<char, 32> digits{};
    text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), part).ptr);
  } else if constexpr (std::is_convertible_v<const Part&, std::string_view>) {
    text += std::string_view(part);
  } else {
    text += to_string(part);
  }
}

/// A reference to anything printable. With it, a message costs its caller one small array rather
/// than code of its own, which is a good part of a model's compile time.
struct MessagePart {
  MessagePart(const char* literal)
      : value(literal), append_to([](std::string& text, const void* erased) {
          text += static_cast<const char*>(erased);
        }) {}

  template <class Part>
    requires(!std::is_array_v<Part>)
  MessagePart(const Part& part)
      : value(static_cast<const void*>(&part)),
        append_to([](std::string& text, const void* erased) {
          append(text, *static_cast<const Part*>(erased));
        }) {}

  const void* value;
  void (*append_to)(std::string&, const void*);
};

__attribute__((noinline)) inline std::string join(std::initializer_list<MessagePart> parts) {
  std::string text;
  for (const MessagePart& part : parts) part.append_to(text, part.value);
  return text;
}

[[noreturn]] __attribute__((cold, noinline)) inline void raise(
    std::initializer_list<MessagePart> parts) {
  throw Error("zeropar: " + join(parts));
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  return join({MessagePart(parts)...});
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  raise({MessagePart(parts)...});
}

/// The message is only built on failure, so a passing check allocates nothing.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) raise({MessagePart(parts)...});
}

}  // namespace detail
}  // namespace zeropar
