#pragma once

#include <sys/file.h>

#include <array>
#include <chrono>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "zeropar/io/output_file.hpp"

namespace zeropar::detail {

/// Keeps other jobs from writing checkpoints to a folder. It is a lock on a file, which the system
/// releases however the process ends. The folder itself is not locked, because NFS would show that
/// lock to one host only.
class FolderClaim {
 public:
  /// One `job`, which is any address that tells jobs of a process apart, may hold a folder twice.
  static std::shared_ptr<FolderClaim> take(const std::string& folder, const void* job) {
    static std::mutex mutex;
    static std::map<std::pair<std::string, const void*>, std::weak_ptr<FolderClaim>> claims;
    const std::lock_guard lock(mutex);
    std::erase_if(claims, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<FolderClaim>& known = claims[{std::filesystem::weakly_canonical(folder), job}];
    std::shared_ptr<FolderClaim> claim = known.lock();
    if (!claim) known = claim = std::make_shared<FolderClaim>(folder);
    return claim;
  }

  explicit FolderClaim(const std::string& folder)
      : path_(std::filesystem::absolute(folder) / ".zeropar-lock") {
    // A job that has just been killed may take a moment to end.
    for (int tries = 1; !try_to_lock(); ++tries) {
      require(tries < 50, "another job is saving to ", folder, holder(),
              "; stop it, or save elsewhere");
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    std::array<char, 256> host{};
    ::gethostname(host.data(), host.size() - 1);
    const std::string text = concat("process ", ::getpid(), " on ", host.data());
    if (::ftruncate(file_->value, 0) != 0 || ::write(file_->value, text.data(), text.size()) < 0)
      fail_to("write", path_);
  }
  FolderClaim(const FolderClaim&) = delete;
  FolderClaim& operator=(const FolderClaim&) = delete;
  ~FolderClaim() {
    if (holds_named_file()) ::unlink(path_.c_str());
  }

 private:
  bool try_to_lock() {
    file_.emplace(::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
    if (file_->value < 0) fail_to("write", path_);
    // Any other failure is a file system without locks.
    if (::flock(file_->value, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return false;
    return holds_named_file();  // Its last holder may have deleted it meanwhile.
  }

  bool holds_named_file() const {
    struct stat held{}, named{};
    return ::fstat(file_->value, &held) == 0 && ::stat(path_.c_str(), &named) == 0 &&
           held.st_ino == named.st_ino;
  }

  std::string holder() const {
    std::array<char, 300> text{};
    const bool named = ::pread(file_->value, text.data(), text.size() - 1, 0) > 0;
    return named ? concat(" (", text.data(), ")") : "";
  }

  std::string path_;
  std::optional<Descriptor> file_;
};

}  // namespace zeropar::detail
