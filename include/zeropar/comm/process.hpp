#pragma once

// Ranks that are processes: where this one stands, and how they first find each other.

#include <array>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <random>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "zeropar/core/shape.hpp"

namespace zeropar::detail {

struct ProcessPlace {
  int rank, size, local_rank;
};

/// From the variables of torchrun, mpirun or srun. Nothing if this process is on its own.
inline std::optional<ProcessPlace> process_place() {
  const auto number = [](const char* name) {
    const char* text = std::getenv(name);
    require(text != nullptr, "the launcher's variable ", name, " is not set");
    const std::string_view digits(text);
    int value = -1;
    require(std::from_chars(digits.begin(), digits.end(), value).ptr == digits.end() && value >= 0,
            "the launcher's variable ", name, " is \"", digits, "\", not a number");
    return value;
  };
  constexpr std::array<std::array<const char*, 3>, 3> launchers{
      {{"RANK", "WORLD_SIZE", "LOCAL_RANK"},
       {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
       {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"}}};
  for (const auto& [rank, size, local_rank] : launchers) {
    if (std::getenv(rank) == nullptr || std::getenv(size) == nullptr) continue;
    if (number(size) == 1) break;
    require(number(rank) < number(size), rank, " is ", number(rank), ", but ", size, " is ",
            number(size));
    return ProcessPlace{number(rank), number(size), number(local_rank)};
  }
  return std::nullopt;
}

/// Hands a few bytes from rank 0 to every other process, through files named `<path>.<rank>.*` on
/// shared storage. Each rank asks with a fresh random word and takes only the answer that repeats
/// it, so files that a killed run left behind are harmless. A finished meeting leaves none.
class Rendezvous {
 public:
  Rendezvous(std::string path, std::chrono::milliseconds deadline)
      : path_(std::move(path)), deadline_(deadline) {}

  void offer(const std::string& bytes, int size) const {
    std::vector<std::string> answered(to_size(size));
    std::vector<int> waiting;
    for (int rank = size - 1; rank > 0; --rank) waiting.push_back(rank);
    while (true) {
      std::erase_if(waiting, [&](int rank) {
        const std::string word = read(file(rank, "asks"));
        std::string& last = answered[to_size(rank)];
        if (word.empty()) return !last.empty();  // it withdraws the question once it has the answer
        if (word != last) write(file(rank, "gets"), word + bytes);
        last = word;
        return false;
      });
      if (waiting.empty()) return;
      pause(0, waiting.back());
    }
  }

  std::string receive(int rank) const {
    std::random_device entropy;
    const std::string word = concat(entropy(), "-", entropy(), ":");
    write(file(rank, "asks"), word);
    std::string answer;
    while (!(answer = read(file(rank, "gets"))).starts_with(word)) pause(rank, 0);
    std::remove(file(rank, "gets").c_str());
    std::remove(file(rank, "asks").c_str());
    return answer.substr(word.size());
  }

 private:
  std::string file(int rank, const char* kind) const { return concat(path_, ".", rank, ".", kind); }

  static std::string read(const std::string& path) {
    std::ifstream in(path, std::ios::binary);
    std::array<char, 1024> bytes{};
    in.read(bytes.data(), bytes.size());
    return {bytes.data(), static_cast<std::size_t>(in.gcount())};
  }

  /// By renaming, so that a reader sees all of it or nothing.
  static void write(const std::string& path, const std::string& bytes) {
    const std::string draft = path + ".part";
    std::ofstream out(draft, std::ios::binary);
    out << bytes;
    out.close();
    require(out.good() && std::rename(draft.c_str(), path.c_str()) == 0,
            "cannot write the rendezvous file ", path);
  }

  void pause(int rank, int awaited) const {
    require(std::chrono::steady_clock::now() - start_ < deadline_, "rank ", rank, " waited ",
            deadline_.count(), " ms for rank ", awaited, " at the rendezvous ", path_,
            "; every process needs the same path, on storage that all can reach");
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }

  std::string path_;
  std::chrono::milliseconds deadline_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace zeropar::detail
