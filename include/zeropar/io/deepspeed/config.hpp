#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "zeropar/io/deepspeed/spelling.hpp"
#include "zeropar/io/deepspeed/syntax.hpp"
#include "zeropar/io/deepspeed/warning.hpp"

namespace zeropar::deepspeed {

/// The contents of a DeepSpeed config and its overrides, with deprecated keys translated to their
/// current names. Values are checked only by `resolve`, so an override can still correct a bad one.
class Config {
 public:
  static constexpr Index max_bytes = Index{1} << 20;
  static constexpr std::size_t max_warnings = 100;

  struct Entry {
    boost::json::value value;
    std::string written;  // the path as it was given
    std::string origin;
    bool overrides = false;  // it came from `set`
  };
  using Entries = std::map<std::string_view, Entry>;

  /// Constructs a config with no file. Its unset keys take the `Caller`'s values, not DeepSpeed's
  /// defaults.
  Config() = default;

  static Config read(const std::string& path) {
    const detail::File file(path);
    require_size(file.size(), path);
    const Index start = detail::byte_order_mark(file);
    return parse(file.read_text(start, file.size() - start), path);
  }

  /// Parses a config from text. `origin` names that text in messages.
  static Config parse(std::string_view text, const std::string& origin = "the config") {
    require_size(std::ssize(text), origin);
    const Json root = detail::ds::LenientText::parse(text, origin);
    detail::require(root.is_object(), origin, " must hold a JSON object");
    Config config;
    config.has_file_ = true;
    config.add_members("", "", root.get_object(), origin);
    return config;
  }

  /// Replaces a key or a whole block. `value` is JSON, but a string needs no quotes.
  void set(std::string_view path, std::string_view value, const std::string& origin = "-o") {
    value = detail::ds::trimmed(value);
    require_size(std::ssize(value), origin);
    const std::string written(detail::ds::trimmed(path));
    const bool json = value == "null" || value.find_first_of("{[\"'") == 0;
    const Json parsed = json ? detail::ds::LenientText::parse(value, origin + " " + written)
                             : Json(boost::json::string(value));
    std::string current = written;
    if (const auto* old = old_name(detail::ds::parent_of(written)); old && old->if_true.empty())
      current = detail::concat(old->current, '.', detail::ds::name_of(written));
    Config changes;
    changes.add(current, written, parsed, origin);
    for (auto& change : changes.entries_) change.second.overrides = true;

    const auto* old = old_name(current);
    erase(old != nullptr ? old->current : current);
    for (auto& [key, entry] : changes.entries_) {
      // A block that was given as a plain value is no longer one.
      for (auto outer = key; !outer.empty(); outer = detail::ds::parent_of(outer))
        entries_.erase(outer);
      entries_.emplace(key, std::move(entry));
    }
    warnings_.insert(warnings_.end(), changes.warnings_.begin(), changes.warnings_.end());
    refusals_.insert(refusals_.end(), changes.refusals_.begin(), changes.refusals_.end());
  }

  /// Applies all entries of `later` on top of these. An "auto" in `later` does not replace an
  /// existing value.
  void overlay(const Config& later) {
    for (const auto& [path, entry] : later.entries_) {
      if (!has(path) || detail::ds::as_word(entry.value) != "auto") entries_[path] = entry;
    }
    warnings_.insert(warnings_.end(), later.warnings_.begin(), later.warnings_.end());
    refusals_.insert(refusals_.end(), later.refusals_.begin(), later.refusals_.end());
    has_file_ = has_file_ || later.has_file_;
  }

  /// Calls `set` for an assignment of the form "key.path=value".
  void assign(std::string_view assignment, const std::string& origin = "-o") {
    const std::size_t equals = assignment.find('=');
    detail::require(equals != std::string_view::npos && equals > 0, origin, " ",
                    detail::ds::printable(std::string(assignment)),
                    ": write key.path=value, as in zero_optimization.stage=2");
    set(assignment.substr(0, equals), assignment.substr(equals + 1), origin);
  }

  /// Removes a key or a whole block, given by its current name.
  void erase(std::string_view path) {
    const auto within = [&](std::string_view key) {
      return key == path || key.starts_with(detail::concat(path, '.'));
    };
    std::erase_if(entries_, [&](const auto& entry) { return within(entry.first); });
    std::erase_if(refusals_, [&](const Warning& refusal) { return within(refusal.path); });
  }

  bool has(std::string_view path) const {
    const auto found = entries_.find(path);
    return found != entries_.end() && !found->second.value.is_null();
  }

  bool has_file() const { return has_file_; }
  const Entries& entries() const { return entries_; }
  /// Returns the warnings about unknown keys. `resolve` passes them on in `Settings::warnings`.
  const std::vector<Warning>& warnings() const { return warnings_; }
  /// Returns the unknown keys that DeepSpeed itself would reject. `resolve` throws if there are
  /// any.
  const std::vector<Warning>& refusals() const { return refusals_; }

 private:
  using Json = boost::json::value;

  static void require_size(Index bytes, const std::string& origin) {
    detail::require(bytes <= max_bytes, origin, " has ", bytes,
                    " bytes, but the limit for a DeepSpeed config is ", max_bytes);
  }

  static const detail::ds::OldName* old_name(std::string_view path) {
    for (const detail::ds::OldName& old : detail::ds::old_names) {
      if (old.path == path) return &old;
    }
    return nullptr;
  }

  void add_members(const std::string& prefix, const std::string& written_prefix,
                   const boost::json::object& members, const std::string& origin) {
    for (const auto& member : members) {
      const std::string name(member.key());
      if (name.starts_with('_')) continue;  // a remark, such as _comment
      if (name.find('.') != std::string::npos) {
        warn_of_unknown(detail::concat(written_prefix, '"', name, '"'), prefix + name, origin);
      } else if (prefix + name == "bfloat16" && members.contains("bf16")) {
        warnings_.push_back({name, origin + ": bfloat16 is ignored, because bf16 is there too"});
      } else {
        add(prefix + name, written_prefix + name, member.value(), origin);
      }
    }
  }

  void add(std::string path, const std::string& written, Json value, const std::string& origin) {
    const std::optional<bool> flag = detail::ds::as_flag(value);
    if (const auto* old = old_name(path)) {
      path = old->current;
      if (flag && !old->if_true.empty()) value = *flag ? old->if_true : old->if_false;
    } else if (path == "zero_optimization" && flag) {
      path += ".stage";
      value = *flag ? 1 : 0;
    }
    const detail::ds::Key* key = detail::ds::find_key(path);
    if (key == nullptr && detail::ds::is_closed_block(detail::ds::parent_of(path))) {
      refuse_unknown(written, path, value, origin);
    } else if (key == nullptr) {
      warn_of_unknown(written, path, origin);
    } else if (key->type.kind == detail::ds::Kind::block && value.is_object()) {
      add_members(path + '.', written + '.', value.get_object(), origin);
    } else if (const auto [first, added] =
                   entries_.emplace(key->path, Entry{value, written, origin});
               !added) {
      detail::fail(origin, " sets one thing twice, as ", first->second.written, " = ",
                   detail::ds::printable(detail::ds::spelled(first->second.value)), " and as ",
                   written, " = ", detail::ds::printable(detail::ds::spelled(value)), "; keep one");
    }
  }

  void refuse_unknown(const std::string& written, const std::string& path, const Json& value,
                      const std::string& origin) {
    const bool unset = value.is_null() || detail::ds::as_word(value) == "auto";
    if (unset || refusals_.size() == max_warnings) return;
    refusals_.push_back(
        {path, detail::concat(origin, ": DeepSpeed has no key ", detail::ds::printable(written),
                              "; remove it, or use the nearest valid key, ",
                              detail::ds::nearest_key(detail::ds::printable(path)))});
  }

  void warn_of_unknown(const std::string& written, const std::string& path,
                       const std::string& origin) {
    if (warnings_.size() == max_warnings)
      warnings_.push_back({"", origin + " has more unknown keys, which are not listed"});
    if (warnings_.size() > max_warnings) return;
    warnings_.push_back(
        {written, detail::concat(origin, ": unknown key ", detail::ds::printable(written),
                                 " is ignored; the nearest valid key is ",
                                 detail::ds::nearest_key(detail::ds::printable(path)))});
  }

  Entries entries_;
  std::vector<Warning> warnings_, refusals_;
  bool has_file_ = false;
};

}  // namespace zeropar::deepspeed
