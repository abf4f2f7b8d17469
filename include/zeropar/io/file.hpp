#pragma once

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstddef>
#include <string>
#include <system_error>
#include <utility>

#include "zeropar/core/descriptor.hpp"
#include "zeropar/core/shape.hpp"

namespace zeropar::detail {

static_assert(std::endian::native == std::endian::little,
              "zeropar: its file formats are little-endian, and are read without swapping");

inline bool path_exists(const std::string& path) {
  struct stat status{};
  return ::lstat(path.c_str(), &status) == 0;  // a broken link exists, and fails by name when read
}

inline bool is_folder(const std::string& path) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode);
}

/// Lets the process keep so many more files open, as far as its hard limit allows.
inline void allow_more_open_files(std::size_t count) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur += std::min<rlim_t>(count, limit.rlim_max - limit.rlim_cur);
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

/// A regular file that is not empty, for reading at any offset from any thread.
class File {
 public:
  // Non-blocking, so that opening a pipe fails below and does not wait for a writer.
  explicit File(std::string path)
      : path_(std::move(path)),
        descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    struct stat status{};
    if (descriptor_.value < 0 || ::fstat(descriptor_.value, &status) != 0) fail_with_errno();
    require(S_ISREG(status.st_mode), path_, " is ",
            S_ISDIR(status.st_mode) ? "a folder, not a file" : "not a regular file");
    size_ = status.st_size;
    require(size_ > 0, path_, " is empty");
  }

  const std::string& path() const { return path_; }
  Index size() const { return size_; }

  void read(Index offset, Index bytes, void* to) const {
    for (Index done = 0; done < bytes;) {
      const ssize_t got = ::pread(descriptor_.value, static_cast<std::byte*>(to) + done,
                                  to_size(bytes - done), offset + done);
      if (got < 0 && errno == EINTR) continue;
      if (got < 0) fail_with_errno();
      require(got > 0, path_,
              offset + bytes <= size_ ? " was truncated while in use" : " is truncated",
              ": it ends before byte ", offset + bytes);
      done += got;
    }
  }

  std::string read_text(Index offset, Index bytes) const {
    std::string text(to_size(bytes), '\0');
    read(offset, bytes, text.data());
    return text;
  }

 private:
  [[noreturn]] void fail_with_errno() const {
    const int cause = errno;
    fail("cannot read ", path_, ": ", std::generic_category().message(cause),
         cause == EMFILE ? "; raise the hard limit with `ulimit -Hn`, or use fewer files" : "");
  }

  std::string path_;
  Descriptor descriptor_;
  Index size_ = 0;
};

/// The length of the UTF-8 byte-order mark that some editors put first: 3 or 0. Throws on UTF-16.
inline Index byte_order_mark(const File& file) {
  const std::string start = file.read_text(0, file.size() < 3 ? file.size() : 3);
  require(!start.starts_with("\xFF\xFE") && !start.starts_with("\xFE\xFF"), file.path(),
          " is saved as UTF-16; save it as UTF-8");
  return start == "\xEF\xBB\xBF" ? 3 : 0;
}

}  // namespace zeropar::detail
