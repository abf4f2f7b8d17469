#pragma once

// The kinds of flag that the programs have, each with its check and its type in --help.

#include <CLI/CLI.hpp>
#include <charconv>
#include <chrono>
#include <cmath>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "flags.hpp"
#include "keyed_flags.hpp"
#include "validators.hpp"

namespace train {

template <class T>
struct Unwrapped : std::type_identity<T> {};
template <class T>
struct Unwrapped<std::optional<T>> : std::type_identity<T> {};

/// `T` without `std::optional`.
template <class T>
using Plain = typename Unwrapped<T>::type;

inline std::chrono::milliseconds parse_duration(const char* flag, const std::string& text) {
  if (text == "0") return {};
  const std::map<std::string, double> units{{"s", 1e3}, {"m", 60e3}, {"h", 3600e3}};
  double number = -1.0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  const auto unit = units.find(end);
  const bool in_range = number >= 0.0 && number <= 1e6;  // A NaN is not.
  if (unit == units.end() || !in_range)
    throw std::runtime_error(
        zeropar::detail::concat(flag, " ", text, ": write a duration as in 90s, 30m or 1.5h"));
  return std::chrono::milliseconds(static_cast<Index>(std::ceil(number * unit->second)));
}

/// Declares flags to CLI11. The app keeps references to `flags` and to each value.
struct FlagSet {
  CLI::App& app;
  Flags& flags;

  /// The heading in --help of the flags that follow.
  void group(const char* title) const { app.option_defaults()->group(title); }

  template <class T>
  CLI::Option* count(const char* name, T& value, Plain<T> lowest, Plain<T> highest,
                     const char* help) const {
    return app.add_option(name, value, help)
        ->type_name("N")
        ->transform(whole_number(lowest, highest));
  }

  template <class T>
  void amount(const char* name, T& value, const char* help) const {
    app.add_option(name, value, help)->type_name("X")->check(not_negative());
  }

  template <class T>
  void duration(const char* name, T& value, const char* help) const {
    const auto take = [name, &value](const std::string& text) {
      value = parse_duration(name, text);
    };
    app.add_option_function<std::string>(name, take, help)->type_name("DURATION");
  }

  void layers(const char* name, std::vector<int>& value, const char* help) const {
    app.add_option(name, value, help)
        ->type_name("N,...")
        ->delimiter(',')
        ->take_all()
        ->transform(whole_number(0, 1 << 20));
  }

  CLI::Option* folder(const char* name, std::string& value, const char* help) const {
    return app.add_option(name, value, help)->type_name("DIR")->check(not_empty);
  }

  void choice(const char* name, std::string& value, const std::vector<std::string>& names,
              const char* help) const {
    restrict_to(names, app.add_option(name, value, help));
  }

  template <class T>
  void one_of(const char* name, T& value, const std::map<std::string, Plain<T>>& meanings,
              const char* help) const {
    std::vector<std::string> names;
    names.reserve(meanings.size());
    for (const auto& meaning : meanings) names.push_back(meaning.first);
    const auto take = [&value, meanings](const std::string& text) { value = meanings.at(text); };
    restrict_to(names, app.add_option_function<std::string>(name, take, help));
  }

  /// A flag whose value is a list such as r=8,alpha=16, which `apply(text)` reads.
  template <class Apply>
  CLI::Option* keyed(const char* name, const Apply& apply, const char* help) const {
    const auto take = [&named = flags.named, name, apply](const std::string& text) {
      for (const std::string& given : keys_in(name, text))
        named.insert(zeropar::detail::concat(name, " ", given));
      apply(text);
    };
    return app.add_option_function<std::string>(name, take, help)->type_name("KEY=VALUE,...");
  }

  // These set the key of a DeepSpeed config that `path` names.

  void count_key(const char* name, const char* path, Index lowest, Index highest,
                 const char* help) const {
    key(name, path, help)->type_name("N")->transform(whole_number(lowest, highest));
  }
  void amount_key(const char* name, const char* path, const char* help) const {
    key(name, path, help)->type_name("X")->check(not_negative());
  }
  void choice_key(const char* name, const char* path, const std::vector<std::string>& names,
                  const char* help) const {
    restrict_to(names, key(name, path, help));
  }

 private:
  CLI::Option* key(const char* name, const char* path, const char* help) const {
    const auto note = [&keys = flags.keys, name, path](const std::string& text) {
      keys.push_back({name, path, text});
    };
    return app.add_option_function<std::string>(name, note, help);
  }

  static void restrict_to(const std::vector<std::string>& names, CLI::Option* option) {
    option->type_name(CLI::detail::join(names, "|"))->check(CLI::IsMember(names).description(""));
  }
};

}  // namespace train
