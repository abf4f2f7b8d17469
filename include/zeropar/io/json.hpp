#pragma once

#include <algorithm>
#include <boost/json/parser.hpp>
#include <boost/json/serialize.hpp>
#include <boost/json/value.hpp>
#include <cmath>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "zeropar/io/file.hpp"

namespace zeropar::detail {

inline constexpr Index max_json_file_bytes = Index{64} << 20;
inline constexpr std::size_t max_json_depth = 32;

inline boost::json::parse_options json_options() {
  boost::json::parse_options options;
  options.max_depth = max_json_depth;
  options.allow_comments = true;
  options.allow_trailing_commas = true;
  return options;
}

/// Where the character after `before` is.
inline std::string line_and_column(std::string_view before) {
  return concat("line ", std::count(before.begin(), before.end(), '\n') + 1, ", column ",
                before.size() - (before.rfind('\n') + 1) + 1);
}

[[noreturn]] inline void fail_to_parse(const std::string& origin, std::string_view accepted,
                                       const boost::system::error_code& error) {
  require(error != boost::json::error::too_deep, origin, " nests deeper than the limit of ",
          max_json_depth);
  fail(origin, " is not valid JSON: ",
       error == boost::json::error::incomplete ? "it is truncated" : error.message(), " at ",
       line_and_column(accepted));
}

/// `origin` names the text in errors. Comments and trailing commas are accepted.
inline boost::json::object parse_json_object(std::string_view text, const std::string& origin) {
  boost::json::parser parser({}, json_options());
  boost::system::error_code error;
  const std::string_view accepted = text.substr(0, parser.write(text.data(), text.size(), error));
  if (error) fail_to_parse(origin, accepted, error);
  boost::json::value value = parser.release();
  require(value.is_object(), origin, " must hold a JSON object");
  return std::move(value.get_object());
}

inline boost::json::object read_json_object(const std::string& path) {
  const File file(path);
  require(file.size() <= max_json_file_bytes, path, " has ", file.size(),
          " bytes, but a JSON file may have at most ", max_json_file_bytes);
  const Index start = byte_order_mark(file);
  return parse_json_object(file.read_text(start, file.size() - start), path);
}

/// Typed access to an object's members, with errors that name the file and the key. A member that
/// is null counts as absent.
class JsonView {
 public:
  JsonView(const boost::json::object& object, std::string origin)
      : object_(object), origin_(std::move(origin)) {}

  const boost::json::object& members() const { return object_; }
  const std::string& origin() const { return origin_; }

  const boost::json::value* find(std::string_view key) const {
    const boost::json::value* value = object_.if_contains({key.data(), key.size()});
    return value != nullptr && !value->is_null() ? value : nullptr;
  }

  /// 512, 512.0 and 5.12e2 are all the same integer.
  Index integer(std::string_view key, Range allowed, std::optional<Index> fallback = {}) const {
    const boost::json::value* value = find(key);
    if (value == nullptr && fallback) return *fallback;
    const std::optional<Index> number = value != nullptr ? as_integer(*value) : std::nullopt;
    if (!number || *number < allowed.begin || *number >= allowed.end) {
      refuse(key, concat("an integer from ", allowed.begin, " to ", allowed.end - 1));
    }
    return *number;
  }

  double positive(std::string_view key, std::optional<double> fallback = {}) const {
    const boost::json::value* value = find(key);
    if (value == nullptr && fallback) return *fallback;
    const double number = value != nullptr && value->is_number() ? value->to_number<double>() : 0.0;
    if (number < 1e-30 || number > 1e30) refuse(key, "a positive number");
    return number;
  }

  /// In [0, 1), and 0 if absent.
  double fraction(std::string_view key) const {
    const boost::json::value* value = find(key);
    if (value == nullptr) return 0.0;
    const double number = value->is_number() ? value->to_number<double>() : -1.0;
    if (number < 0.0 || number >= 1.0) refuse(key, "a number from 0 to below 1");
    return number;
  }

  bool flag(std::string_view key) const {
    const boost::json::value* value = find(key);
    if (value != nullptr && !value->is_bool()) refuse(key, "true or false");
    return value != nullptr && value->get_bool();
  }

  std::string text(std::string_view key, const std::optional<std::string>& fallback = {}) const {
    const boost::json::value* value = find(key);
    if (value == nullptr && fallback) return *fallback;
    if (value == nullptr || !value->is_string()) refuse(key, "a string");
    return {value->get_string().data(), value->get_string().size()};
  }

  JsonView child(std::string_view key) const {
    const boost::json::value* value = find(key);
    if (value == nullptr || !value->is_object()) refuse(key, "an object");
    return {value->get_object(), concat(origin_, ": ", key)};
  }

  [[noreturn]] void refuse(std::string_view key, std::string_view expected) const {
    const boost::json::value* value = find(key);
    fail(origin_, ": \"", key, "\" must be ", expected, ", but is ",
         value != nullptr ? boost::json::serialize(*value).substr(0, 80) : "missing");
  }

  static std::optional<Index> as_integer(const boost::json::value& value) {
    if (value.is_int64()) return value.get_int64();
    if (!value.is_double()) return std::nullopt;
    const double number = value.get_double();
    if (std::abs(number) > 0x1p53 || number != std::floor(number)) return std::nullopt;
    return static_cast<Index>(number);
  }

 private:
  const boost::json::object& object_;
  std::string origin_;
};

/// `config.resolved()`, with the file's name in any error.
template <class Config>
Config resolved_in(const std::string& path, const Config& config) {
  try {
    return config.resolved();
  } catch (const Error& error) {
    throw Error(concat(error.what(), " (in ", path, ")"));
  }
}

}  // namespace zeropar::detail
