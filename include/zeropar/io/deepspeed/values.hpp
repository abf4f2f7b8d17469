#pragma once

// The spellings of each type of value, in and out.

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <string>
#include <string_view>

#include "zeropar/io/deepspeed/keys.hpp"
#include "zeropar/io/json.hpp"

namespace zeropar::detail::ds {

using Json = boost::json::value;

inline std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t") + 1);
}

inline std::string lowered(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

/// A string without case or outer spaces; empty for any other value.
inline std::string as_word(const Json& value) {
  return value.is_string() ? lowered(trimmed(value.get_string())) : std::string();
}

inline std::optional<double> as_number(const Json& value) {
  if (value.is_number()) return value.to_number<double>();
  const std::string word = as_word(value);
  double number = 0.0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
  if (error != std::errc() || end != word.data() + word.size()) return std::nullopt;
  return number;
}

inline std::optional<bool> as_flag(const Json& value) {
  if (value.is_bool()) return value.get_bool();
  const std::string word = as_word(value);
  if (word == "true" || word == "yes" || word == "on" || as_number(value) == 1.0) return true;
  if (word == "false" || word == "no" || word == "off" || as_number(value) == 0.0) return false;
  return std::nullopt;
}

inline std::optional<DType> as_dtype(const Json& value) {
  std::string word = as_word(value);
  if (word.starts_with("torch.")) word.erase(0, word.find('.') + 1);
  if (word == "fp32" || word == "float32" || word == "float") return DType::fp32;
  if (word == "fp16" || word == "float16" || word == "half") return DType::fp16;
  if (word == "bf16" || word == "bfloat16" || word == "bfp16") return DType::bf16;
  return std::nullopt;
}

inline std::optional<std::string_view> as_choice(const Json& value, std::string_view choices) {
  while (!choices.empty()) {
    const std::string_view choice = choices.substr(0, choices.find(','));
    if (lowered(choice) == as_word(value)) return choice;
    choices.remove_prefix(std::min(choice.size() + 2, choices.size()));
  }
  return std::nullopt;
}

/// Whether a feature is on, by the outermost `enabled` keys in it. Nothing if it has none.
inline std::optional<bool> switches_in(const Json& value) {
  if (!value.is_object()) return std::nullopt;
  if (const Json* enabled = value.get_object().if_contains("enabled"))
    return as_flag(*enabled).value_or(false);
  std::optional<bool> any;
  for (const auto& member : value.get_object()) any = std::max(any, switches_in(member.value()));
  return any;
}

inline bool feature_is_on(const Json& value) {
  if (value.is_object()) return switches_in(value).value_or(!value.get_object().empty());
  return value.is_array() ? !value.get_array().empty() : as_flag(value).value_or(true);
}

/// The plain spelling of a value, or null if it is not of this type. A feature becomes a flag.
inline Json normalized(const Json& value, const Type& type) {
  const double number = as_number(value).value_or(std::nan(""));
  switch (type.kind) {
    case Kind::block: break;
    case Kind::feature: return feature_is_on(value);
    case Kind::flag:
      if (const auto flag = as_flag(value)) return *flag;
      break;
    case Kind::integer:
      if (number != std::floor(number) || number < type.low) break;
      if (number <= type.high || type.high == endless)
        return static_cast<Index>(std::min(number, endless));
      break;
    case Kind::number:
      if (number >= type.low && number <= type.high) return number;
      break;
    case Kind::betas:
      if (value.is_array() && value.get_array().size() == 2) {
        const double first = as_number(value.get_array()[0]).value_or(-1.0);
        const double second = as_number(value.get_array()[1]).value_or(-1.0);
        if (first >= 0.0 && first < 1.0 && second >= 0.0 && second < 1.0)
          return boost::json::array{first, second};
      }
      break;
    case Kind::choice:
      if (const auto choice = as_choice(value, type.choices)) return boost::json::string(*choice);
      break;
    case Kind::dtype:
      if (const auto dtype = as_dtype(value)) return boost::json::string(to_string(*dtype));
      break;
    case Kind::path:
      if (value.is_string() && value.get_string().find('\0') == boost::json::string::npos)
        return value;
      break;
  }
  return nullptr;
}

/// Whether a normalized value asks for anything.
inline bool is_on(const Json& value, const Type& type) {
  if (value.is_bool()) return value.get_bool();
  if (value.is_number()) {
    const auto number = value.to_number<double>();
    return number != type.off && (type.kind != Kind::integer || number != 0.0);
  }
  return as_word(value) != "none" && as_word(value) != "mean";
}

inline std::string described(const Type& type) {
  switch (type.kind) {
    case Kind::flag: return "true or false";
    case Kind::integer:
      if (type.high == endless) return concat("an integer of ", type.low, " or more");
      return concat("an integer from ", type.low, " to ", static_cast<Index>(type.high));
    case Kind::number: return concat("a number from ", type.low, " to ", type.high);
    case Kind::betas: return "a list of two numbers from 0 to below 1";
    case Kind::choice: return concat("one of ", type.choices);
    case Kind::dtype: return "one of fp32, bf16, fp16";
    case Kind::path: return "a path in quotes";
    default: return "an object";
  }
}

/// As JSON, but with 0.001 where Boost.JSON writes 1E-3.
inline std::string spelled(const Json& value) {
  if (value.is_double()) return concat(value.get_double());
  if (!value.is_array()) return boost::json::serialize(value);
  std::string text;
  for (const Json& item : value.get_array()) text += (text.empty() ? "" : ", ") + spelled(item);
  return concat('[', text, ']');
}

}  // namespace zeropar::detail::ds
