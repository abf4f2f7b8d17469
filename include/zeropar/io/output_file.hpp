#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "zeropar/io/file.hpp"

namespace zeropar::detail {

[[noreturn]] inline void fail_to(const char* action, const std::string& path, int cause = errno) {
  fail("cannot ", action, " ", path, ": ", std::generic_category().message(cause));
}

/// A new file, written from front to back. It is on the disk once `finish` has returned.
class OutputFile {
 public:
  explicit OutputFile(std::string path)
      : path_(std::move(path)),
        descriptor_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
    if (descriptor_.value < 0) fail_to("write", path_);
  }

  void append(const void* data, Index bytes) {
    for (Index done = 0; done < bytes;) {
      const ssize_t wrote = ::write(descriptor_.value, static_cast<const std::byte*>(data) + done,
                                    to_size(bytes - done));
      if (wrote < 0 && errno != EINTR) fail_to("write", path_);
      done += wrote < 0 ? 0 : wrote;
    }
  }
  void append(std::string_view text) { append(text.data(), std::ssize(text)); }

  /// Sets the disk to work on what has been appended, so that `finish` has less to wait for.
  void start_flushing() const {
#ifdef __linux__
    ::sync_file_range(descriptor_.value, 0, 0, SYNC_FILE_RANGE_WRITE);  // `finish` gets any error
#endif
  }

  void finish() {
    if (::fsync(descriptor_.value) != 0) fail_to("write", path_);
    close();
  }

  /// In place of `finish`, for a file that need not survive a power cut.
  void close() {
    if (::close(std::exchange(descriptor_.value, -1)) != 0) fail_to("write", path_);
  }

 private:
  std::string path_;
  Descriptor descriptor_;
};

/// Makes the names in a folder as durable as its files.
inline void flush_folder(const std::string& path) {
  const Descriptor folder(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network file systems cannot flush a folder, and need not.
  if (folder.value < 0 || (::fsync(folder.value) != 0 && errno != EINVAL)) fail_to("flush", path);
}

inline void make_folder(const std::string& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error) fail_to("create the folder", path, error.value());
}

inline void rename_path(const std::string& from, const std::string& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) fail_to("rename", concat(from, " to ", to));
}

/// `path`.1, or the first name like it that is free.
inline std::string numbered_name(const std::string& path) {
  int number = 1;
  while (path_exists(concat(path, ".", number))) ++number;
  return concat(path, ".", number);
}

/// Makes room for a new log by renaming the file at `path`, if there is one with any contents.
/// Returns its new name, or nothing.
inline std::string set_aside(const std::string& path) {
  namespace fs = std::filesystem;
  std::error_code absent;
  if (!fs::is_regular_file(path, absent) || fs::file_size(path, absent) == 0) return {};
  const std::string file = fs::canonical(path);
  std::string name = numbered_name(file);
  rename_path(file, name);
  return name;
}

/// By content, and on the disk when it returns.
inline void copy_file(const std::string& from, const std::string& to) {
  constexpr Index piece = Index{1} << 20;
  OutputFile copy(to);
  if (std::error_code unreadable; std::filesystem::file_size(from, unreadable) != 0) {
    const File original(from);
    for (Index done = 0; done < original.size(); done += piece) {
      copy.append(original.read_text(done, std::min(piece, original.size() - done)));
    }
  }
  copy.finish();
}

/// A reader sees all of `text` at `path`, or what was there before.
inline void replace_file(const std::string& path, std::string_view text, bool flush = true) {
  OutputFile draft(path + ".part");
  draft.append(text);
  flush ? draft.finish() : draft.close();
  rename_path(path + ".part", path);
}

}  // namespace zeropar::detail
