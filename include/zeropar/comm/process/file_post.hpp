#pragma once

// Processes that have no MPI meet and talk through files on shared storage.

#include <dirent.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <map>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "zeropar/comm/deadline.hpp"
#include "zeropar/comm/process/place.hpp"
#include "zeropar/comm/process/post.hpp"

namespace zeropar::detail {

/// Empty if there is no such file.
inline std::string read_whole(const std::string& path) {
  std::string bytes;
  if (std::FILE* file = std::fopen(path.c_str(), "rbe")) {
    std::array<char, 4096> block{};
    while (std::feof(file) == 0 && std::ferror(file) == 0) {
      bytes.append(block.data(), std::fread(block.data(), 1, block.size(), file));
    }
    std::fclose(file);
  }
  return bytes;
}

/// Writes the file through a rename, so that a reader sees all of it or nothing.
inline bool write_whole(const std::string& path, const std::string& bytes) {
  const std::string draft = path + ".part";
  std::FILE* file = std::fopen(draft.c_str(), "wbe");
  if (file == nullptr) return false;
  const bool written = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size();
  return std::fclose(file) == 0 && written && std::rename(draft.c_str(), path.c_str()) == 0;
}

inline std::string random_word() {
  std::random_device entropy;
  return concat(entropy(), "-", entropy(), "_");
}

/// Where the processes of a job on one host meet, in a folder that only this user can enter.
inline std::string local_rendezvous(const ProcessPlace& place) {
  const std::string folder = std::filesystem::temp_directory_path() / concat("zeropar-", geteuid());
  mkdir(folder.c_str(), S_IRWXU);
  struct stat found{};
  require(lstat(folder.c_str(), &found) == 0 && S_ISDIR(found.st_mode) && found.st_uid == geteuid(),
          "the processes cannot meet in ", folder,
          ", which is no folder of this user's; set TMPDIR, or name a rendezvous (--rendezvous)");
  struct stat network{};  // Containers that share the folder may use the same port.
  stat("/proc/self/ns/net", &network);
  return concat(folder, "/", place.job, "-", place.by_torch ? network.st_ino : 0);
}

/// Broadcasts a few bytes from process 0, through files named `<path>.<process>.*`. Each process
/// sends a fresh random nonce and accepts only the answer that repeats it, so files that a killed
/// run left behind are harmless. A successful rendezvous leaves no files.
class Rendezvous {
 public:
  Rendezvous(std::string path, std::chrono::milliseconds deadline)
      : path_(std::move(path)), deadline_(deadline) {}

  /// Returns once every process has the bytes.
  void offer(const std::string& bytes, int size) {
    std::vector<std::string> answered(to_size(size));
    std::vector<int> waiting;
    for (int process = size - 1; process > 0; --process) waiting.push_back(process);
    while (true) {
      std::erase_if(waiting, [&](int process) {
        const std::string word = read_whole(file(process, "asks"));
        std::string& last = answered[to_size(process)];
        if (word.empty()) return !last.empty();  // it withdraws the question once it has the answer
        if (word != last) write(file(process, "gets"), word + bytes);
        last = word;
        return false;
      });
      if (waiting.empty()) return;
      pause(0, waiting.back());
    }
  }

  std::string receive(int process) {
    const std::string word = random_word();
    write(file(process, "asks"), word);
    std::string answer;
    while (!(answer = read_whole(file(process, "gets"))).starts_with(word)) pause(process, 0);
    std::remove(file(process, "gets").c_str());
    std::remove(file(process, "asks").c_str());
    return answer.substr(word.size());
  }

 private:
  std::string file(int process, const char* kind) const {
    return concat(path_, ".", process, ".", kind);
  }

  static void write(const std::string& path, const std::string& bytes) {
    require(write_whole(path, bytes), "cannot write the rendezvous file ", path);
  }

  void pause(int process, int awaited) {
    require(!limit_.expired(), "process ", process, " waited ", deadline_.count(),
            " ms for process ", awaited, " at the rendezvous ", path_,
            "; every process needs the same path, on storage that all can reach");
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }

  std::string path_;
  std::chrono::milliseconds deadline_;
  Deadline limit_{deadline_};
};

/// Delivers each message as a file in its receiver's folder, `<path>.<process>.mail`. File names
/// start with this launch's nonce, so that messages of another launch are never read.
class FilePost final : public Post {
 public:
  FilePost(const ProcessPlace& place, std::string path, std::chrono::milliseconds deadline)
      : place_(place), path_(std::move(path)), own_(folder(place.process)) {
    Rendezvous meeting(path_, deadline);
    if (place.process == 0) {
      word_ = random_word();
      meeting.offer(word_, place.size);
    } else {
      word_ = meeting.receive(place.process);
    }
  }

  void send(int process, const Letter& letter) override {
    unsent_[process].push_back(letter.bytes());
    write_unsent();
  }

  bool poll() override {
    const std::set<std::string> names = own_.names();
    for (const std::string& listed : names) {
      int from = -1;
      if (!listed.starts_with(word_)) continue;
      std::from_chars(listed.data() + word_.size(), listed.data() + listed.size(), from);
      for (Index& next = taken_[from]; names.contains(name(from, next)); ++next) {
        const std::string file = own_.path + name(from, next);
        std::string bytes = read_whole(file);
        if (bytes.empty()) break;
        inbox.push_back({from, Letter(std::move(bytes))});
        std::remove(file.c_str());
      }
    }
    write_unsent();
    return unsent_.empty();
  }

  /// Whatever the job's size, the storage sees at most 250 listings a second.
  std::chrono::milliseconds period() const override {
    return std::chrono::milliseconds(std::max(20, 4 * place_.size));
  }

 private:
  struct Folder {
    explicit Folder(std::string location) : path(std::move(location)) {
      mkdir(path.c_str(), S_IRWXU);
      require(access(path.c_str(), W_OK) == 0, "cannot write the rendezvous file ", path);
    }
    Folder(const Folder&) = delete;
    Folder& operator=(const Folder&) = delete;
    ~Folder() {
      for (const std::string& name : names()) unlink((path + name).c_str());
      rmdir(path.c_str());
    }

    std::set<std::string> names() const {
      std::set<std::string> found;
      if (DIR* listing = opendir(path.c_str())) {
        while (const dirent* entry = readdir(listing)) found.emplace(&entry->d_name[0]);
        closedir(listing);
      }
      return found;
    }

    std::string path;
  };

  std::string folder(int process) const { return concat(path_, ".", process, ".mail/"); }
  std::string name(int from, Index number) const { return concat(word_, from, ".", number); }

  /// If the storage is full or unreachable for a while, the messages are only delayed.
  void write_unsent() {
    for (auto& [process, letters] : unsent_) {
      for (Index& next = written_[process]; !letters.empty(); ++next, letters.pop_front()) {
        if (write_whole(folder(process) + name(place_.process, next), letters.front())) continue;
        if (errno == ENOENT) letters.clear();  // the receiver has left
        break;
      }
    }
    std::erase_if(unsent_, [](const auto& queue) { return queue.second.empty(); });
  }

  ProcessPlace place_;
  std::string path_;
  Folder own_;  // exists before the meeting, and so before anyone writes to it
  std::string word_;
  std::map<int, Index> written_, taken_;
  std::map<int, std::deque<std::string>> unsent_;
};

}  // namespace zeropar::detail
