#pragma once

#include <sys/file.h>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "zeropar/io/output_file.hpp"

namespace zeropar::detail {

/// The one folder within a model's that is part of it.
inline constexpr const char* chat_templates_folder = "additional_chat_templates";

/// Sorted.
inline std::vector<std::string> names_in(const std::string& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) fail_to("list", folder, error.value());
  std::sort(names.begin(), names.end());
  return names;
}

/// The folder is another's.
struct FolderTaken : Error {
  using Error::Error;
};

/// Replaces some files of a folder as a set, and leaves the others alone.
///
/// Several names cannot change at once, so the `key` file, without which the folder does not load,
/// leaves first and arrives last. Old files wait in a subfolder until the new set is on the disk.
class FolderUpdate {
 public:
  static constexpr const char* set_aside = "zeropar-replaced-";

  FolderUpdate(std::string folder, std::string key)
      : folder_(std::move(folder)), key_(std::move(key)), lock_(lock(folder_)) {
    remove(drafts);  // of an update that was killed
    make_folder(in_folder(drafts));
  }
  FolderUpdate(const FolderUpdate&) = delete;
  FolderUpdate& operator=(const FolderUpdate&) = delete;
  ~FolderUpdate() { remove(drafts); }

  /// Where to write the file that `commit` will give this name.
  std::string draft(const std::string& name) const {
    return concat(folder_, "/", drafts, "/", name);
  }

  /// Also removes the old files that are `stale`. If it throws, the folder is as it was.
  void commit(const std::function<bool(const std::string&)>& stale) {
    std::string aside = concat(set_aside, 1);
    // Those of a killed update may be the only copy of what the folder held.
    for (int n = 2; path_exists(in_folder(aside)); ++n) aside = concat(set_aside, n);
    make_folder(in_folder(aside));
    try {
      exchange(in_folder(aside), stale);
    } catch (const Error& error) {
      if (!undo())
        throw Error(concat(error.what(), "; the earlier files are in ", in_folder(aside)));
      remove(aside);
      throw;
    }
    for (const std::string& name : names_in(folder_)) {
      if (name.starts_with(set_aside)) remove(name);
    }
  }

 private:
  static constexpr const char* drafts = "zeropar-unfinished";

  static Descriptor lock(const std::string& folder) {
    make_folder(folder);
    Descriptor opened(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (opened.value < 0) fail_to("open", folder);
    // Any other failure is a file system without locks.
    if (::flock(opened.value, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
      throw FolderTaken("zeropar: another export is writing to " + folder);
    return opened;
  }

  std::string in_folder(const std::string& name) const { return concat(folder_, "/", name); }

  void remove(const std::string& name) const {
    std::error_code left_for_next_time;
    std::filesystem::remove_all(in_folder(name), left_for_next_time);
  }

  void exchange(const std::string& aside, const std::function<bool(const std::string&)>& stale) {
    const auto retire = [&](const std::string& name) {
      const std::string path = in_folder(name);
      if (path_exists(path) && (!is_folder(path) || name == chat_templates_folder))
        move(path, concat(aside, "/", name));
    };
    retire(key_);
    // An export of the other kind has the other key.
    for (const char* key : {"config.json", "adapter_config.json"}) retire(key);
    flush_folder(folder_);
    for (const std::string& name : names_in(folder_)) {
      if (path_exists(draft(name)) || stale(name)) retire(name);
    }
    flush_folder(aside);
    for (const std::string& name : names_in(in_folder(drafts))) {
      if (name != key_) move(draft(name), in_folder(name));
    }
    flush_folder(folder_);
    move(draft(key_), in_folder(key_));
    flush_folder(folder_);
  }

  void move(const std::string& from, const std::string& to) {
    rename_path(from, to);
    moves_.emplace_back(from, to);
  }

  /// Stops at a failure, so that the old key never returns to a mixture.
  bool undo() const {
    return std::all_of(moves_.rbegin(), moves_.rend(), [](const auto& moved) {
      return std::rename(moved.second.c_str(), moved.first.c_str()) == 0;
    });
  }

  std::string folder_;
  std::string key_;
  Descriptor lock_;
  std::vector<std::pair<std::string, std::string>> moves_;
};

}  // namespace zeropar::detail
