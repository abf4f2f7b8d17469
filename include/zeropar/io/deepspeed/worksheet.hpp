#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "zeropar/io/deepspeed/config.hpp"

namespace zeropar::detail::ds {

/// A config on its way to being resolved. Each value that is decided on is written back, so that
/// what prints is what was used. `T` is bool, Index, double, std::string or DType.
class Worksheet {
 public:
  /// The config must outlive this.
  explicit Worksheet(const deepspeed::Config& config)
      : config_(config), warnings_(config.warnings()) {
    for (const deepspeed::Warning& refusal : config.refusals()) refuse(refusal.message);
    for (const auto& [path, entry] : config.entries()) {
      if (entry.value.is_null() || as_word(entry.value) == "auto") continue;
      const Type& type = key(path).type;
      Json value = normalized(entry.value, type);
      if (value.is_null()) {
        refuse(concat(entry.origin, ": ", entry.written, " must be ", described(type), ", but is ",
                      printable(spelled(entry.value))));
      } else {
        values_.emplace(path, std::move(value));
      }
    }
  }

  bool has_file() const { return config_.has_file(); }
  /// Whether it has a value that was set on top of a file.
  bool is_overridden(std::string_view path) const {
    const auto found = config_.entries().find(path);
    return has_file() && found != config_.entries().end() && found->second.overrides &&
           find(path) != nullptr;
  }
  /// Whether it says "auto".
  bool is_auto(std::string_view path) const { return config_.has(path) && find(path) == nullptr; }
  bool is_null(std::string_view path) const {
    return config_.entries().contains(path) && !config_.has(path);
  }
  /// Whether the caller's value applies: it says "auto", or there is no file to have a default.
  bool is_open(std::string_view path) const {
    return find(path) == nullptr && (config_.has(path) || !has_file());
  }

  const Json* find(std::string_view path) const {
    const auto found = values_.find(key(path).path);
    return found != values_.end() ? &found->second : nullptr;
  }

  template <class T>
  std::optional<T> given(std::string_view path) const {
    const Json* value = find(path);
    if (value == nullptr) return std::nullopt;
    if constexpr (std::is_same_v<T, bool>) {
      return value->as_bool();
    } else if constexpr (std::is_same_v<T, std::string>) {
      return std::string(value->as_string());
    } else if constexpr (std::is_same_v<T, DType>) {
      return as_dtype(*value);
    } else {
      return value->to_number<T>();
    }
  }

  /// What is given, or else `callers` if the key is open, or else `usual`.
  template <class T>
  T decide(std::string_view path, const T& usual,
           const std::optional<std::type_identity_t<T>>& callers = {}) {
    T value = given<T>(path).value_or(is_open(path) ? callers.value_or(usual) : usual);
    if constexpr (std::is_same_v<T, DType>) {
      write(path, Json(to_string(value)));
    } else {
      write(path, Json(value));
    }
    return value;
  }

  void write(std::string_view path, Json value) { values_[key(path).path] = std::move(value); }
  void forget(std::string_view path) { values_.erase(path); }

  /// Notes whether the run has something that keys need, and returns that.
  bool provide(std::string_view need, bool provided = true) {
    if (provided) provided_.insert(need);
    return provided;
  }

  /// The key with its value and where that came from, for a message.
  std::string cite(std::string_view path) const {
    const auto found = config_.entries().find(path);
    if (found == config_.entries().end() || found->second.value.is_null() ||
        as_word(found->second.value) == "auto") {
      return concat(path, " = ", spelled(*find(path)), " (filled in)");
    }
    const deepspeed::Config::Entry& entry = found->second;
    if (key(path).type.kind == Kind::feature) return concat(path, " (", entry.origin, ")");
    return concat(path, " = ", spelled(*find(path)), " (",
                  entry.written == path ? "" : entry.written + " in ", entry.origin, ")");
  }

  void pass_over(std::string_view path, std::string_view reason) {
    warnings_.push_back({std::string(path), concat(cite(path), " has no effect: ", reason)});
    forget(path);
  }

  /// The work goes on, so that one error can list all that must be mended.
  void refuse(const std::string& cause) { refusals_.push_back(cause); }

  void throw_refusals() const {
    if (refusals_.empty()) return;
    if (refusals_.size() == 1) fail(refusals_[0]);
    std::string all = concat(refusals_.size(), " keys are refused:");
    for (std::size_t i = 0; i < refusals_.size(); ++i)
      all += concat(" (", i + 1, ") ", refusals_[i], ".");
    fail(all);
  }

  /// Once all needs are known: refuses what cannot be honoured, and warns of what is idle.
  std::vector<deepspeed::Warning> review() {
    for (const Key& known : all_keys()) {
      const Json* value = find(known.path);
      if (value == nullptr || value->is_null()) continue;
      const bool idle = !known.needs.empty() && !provided_.contains(known.needs);
      if (is_on(*value, known.type)) {
        if (idle && contradicts_its_type(known.path)) {
          refuse(concat(cite(known.path), " needs ", known.needs, "; remove it"));
        } else if (idle) {
          pass_over(known.path, concat("it needs ", known.needs));
        } else if (known.treatment == Treatment::unused) {
          pass_over(known.path, known.why);
        } else if (known.treatment == Treatment::refused) {
          refuse(concat(cite(known.path), " is not supported: ", known.why, "; remove it"));
        }
      }
      if (idle || known.type.kind == Kind::feature) forget(known.path);
    }
    return std::move(warnings_);
  }

  /// Each key that has a value, as `Config::set` takes it.
  std::map<std::string, std::string> values() const {
    std::map<std::string, std::string> all;
    for (const auto& [path, value] : values_) all[std::string(path)] = spelled(value);
    return all;
  }

  std::string json() const { return json_of("", "") + '\n'; }

 private:
  static const Key& key(std::string_view path) {
    const Key* known = find_key(path);
    require(known != nullptr, "there is no DeepSpeed key ", path);
    return *known;
  }

  /// DeepSpeed passes an optimizer's or scheduler's parameters to its constructor, which fails on
  /// those of another type. They are only idle if an override has changed the type.
  bool contradicts_its_type(std::string_view path) const {
    if (name_of(parent_of(path)) != "params") return false;
    const auto type = config_.entries().find(concat(parent_of(parent_of(path)), ".type"));
    const auto own = config_.entries().find(path);
    return type != config_.entries().end() && own != config_.entries().end() &&
           !type->second.overrides && !own->second.overrides;
  }

  /// Empty if the block is.
  std::string json_of(std::string_view block, const std::string& indent) const {
    std::string members;
    for (const Key& known : all_keys()) {
      if (parent_of(known.path) != block) continue;
      std::string text;
      if (known.type.kind == Kind::block) {
        text = json_of(known.path, indent + "  ");
      } else if (const Json* value = find(known.path)) {
        text = spelled(*value);
      }
      if (text.empty()) continue;
      members +=
          concat(members.empty() ? "" : ",\n", indent, "  \"", name_of(known.path), "\": ", text);
    }
    return members.empty() ? members : concat("{\n", members, '\n', indent, '}');
  }

  const deepspeed::Config& config_;
  std::map<std::string_view, Json> values_;
  std::set<std::string_view> provided_;
  std::vector<deepspeed::Warning> warnings_;
  std::vector<std::string> refusals_;
};

}  // namespace zeropar::detail::ds
