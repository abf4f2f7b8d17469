#pragma once

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <random>
#include <string>
#include <vector>

#include "zeropar/io/checkpoint/manifest.hpp"
#include "zeropar/io/output_file.hpp"

namespace zeropar::detail {

/// A folder of checkpoints named `<serial>-step-<step>`. Each gets its name by one rename once it
/// is whole, and loses it by one before it is deleted, so whatever has such a name is complete.
/// Serials only grow: a save never replaces anything, and the newest is the last one saved.
class CheckpointFolder {
 public:
  explicit CheckpointFolder(std::string path) : path_(std::move(path)) {}

  const std::string& path() const { return path_; }

  /// Their paths, oldest first.
  std::vector<std::string> checkpoints() const {
    std::vector<std::string> names = entries();
    std::erase_if(names, [](const std::string& name) { return serial_of(name) < 0; });
    std::sort(names.begin(), names.end(), [](const std::string& a, const std::string& b) {
      return serial_of(a) < serial_of(b);
    });
    for (std::string& name : names) name = concat(path_, "/", name);
    return names;
  }

  /// Whether it is one checkpoint, perhaps one that has lost its manifest.
  bool is_checkpoint() const {
    const std::vector<std::string> names = entries();
    return std::any_of(names.begin(), names.end(), [](const std::string& name) {
      return "/" + name == manifest_name ||
             (name.starts_with("rank-") && name.ends_with(".safetensors"));
    });
  }

  /// The folders that it makes are on the disk afterwards, or a power cut could take them away with
  /// all that was saved in them.
  void create() const {
    std::vector<std::string> parents;
    for (std::filesystem::path missing = path_; !missing.empty() && !path_exists(missing);) {
      missing = missing.parent_path();
      parents.emplace_back(missing.empty() ? "." : missing);
    }
    make_folder(path_);
    for (const std::string& parent : parents) flush_folder(parent);
  }

  std::string make_draft() const {
    std::string draft = unused_name();
    make_folder(draft);
    return draft;
  }

  /// The draft's files must be on the disk. Returns its new path.
  std::string commit(const std::string& draft, Index step) const {
    Index last = 0;
    for (const std::string& name : entries()) last = std::max(last, serial_of(name));
    std::string serial = concat(last + 1);
    serial.insert(0, 6 - std::min<std::size_t>(serial.size(), 6), '0');
    std::string checkpoint = concat(path_, "/", serial, "-step-", step);
    flush_folder(draft);
    rename_path(draft, checkpoint);
    flush_folder(path_);
    return checkpoint;
  }

  void remove(const std::string& checkpoint) const {
    const std::string doomed = unused_name();
    rename_path(checkpoint, doomed);
    flush_folder(path_);
    discard(doomed);
  }

  /// What killed runs left. Each is renamed first, so that a run that is in fact still alive fails,
  /// and cannot commit a half-deleted draft.
  void discard_drafts() const {
    for (const std::string& name : entries()) {
      if (!name.starts_with(unfinished)) continue;
      const std::string draft = concat(path_, "/", name);
      const std::string doomed = unused_name();
      discard(std::rename(draft.c_str(), doomed.c_str()) == 0 ? doomed : draft);
    }
  }

  /// What it fails to delete is tried again by the next `discard_drafts`.
  static void discard(const std::string& draft) {
    std::error_code ignored;
    std::filesystem::remove_all(draft, ignored);
  }

 private:
  static constexpr const char* unfinished = ".zeropar-unfinished-";

  std::string unused_name() const {
    std::random_device entropy;
    return concat(path_, "/", unfinished, entropy(), "-", entropy());
  }

  /// -1 for a name that is no checkpoint's.
  static Index serial_of(std::string_view name) {
    const auto number = [](std::string_view digits) {
      Index value = -1;
      const bool whole = std::from_chars(digits.begin(), digits.end(), value).ptr == digits.end();
      return whole && digits.size() < 19 ? value : -1;
    };
    const std::size_t middle = name.find("-step-");
    if (middle == std::string_view::npos || number(name.substr(middle + 6)) < 0) return -1;
    return number(name.substr(0, middle));
  }

  std::vector<std::string> entries() const {
    std::vector<std::string> names;
    std::error_code error;
    for (std::filesystem::directory_iterator entry(path_, error), end; !error && entry != end;
         entry.increment(error)) {
      names.push_back(entry->path().filename());
    }
    if (error && error != std::errc::no_such_file_or_directory)
      fail_to("list", path_, error.value());
    return names;
  }

  std::string path_;
};

}  // namespace zeropar::detail
