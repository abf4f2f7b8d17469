#pragma once

// The manifest lists what a checkpoint holds, and in which files. docs/checkpoints.md describes the
// format.

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "zeropar/io/checkpoint/checksum.hpp"
#include "zeropar/io/checkpoint/history.hpp"

namespace zeropar {

/// The progress of a run. You pass it when you save a checkpoint, and get it back when you load
/// one.
struct RunPosition {
  Index step = 0;
  Index samples = 0;  // taken from the data so far
  /// Identifies the data and its order, so that a resumed run can tell whether they changed.
  std::string data{};
  /// Any other values that you want to store.
  std::map<std::string, std::string> notes{};

  bool operator==(const RunPosition&) const = default;
};

namespace detail {

inline constexpr Index checkpoint_format = 2;
inline constexpr const char* manifest_name = "/manifest.json";
/// Elements under one checksum. A reader takes whole blocks, so that all it uses is checked.
inline constexpr Index checkpoint_block = Index{1} << 20;

/// The part of a parameter that one rank wrote.
struct SavedPiece {
  Index rank;
  Range split;                           // its tp shard, along the split dimension
  Range local;                           // the elements within that shard
  std::vector<std::string> checksums{};  // by array: those of its blocks, joined

  bool operator==(const SavedPiece&) const = default;
};

/// Array 0 is the weights, and the others are the optimizer's states.
struct SavedParameter {
  Shape shape;
  std::optional<int> split_dim;
  int arrays = 1;
  std::vector<SavedPiece> pieces{};
  Index segments = 1;   // of `split_dim`, each split alike
  bool frozen = false;  // its pieces are in the files that checkpoints share

  bool operator==(const SavedParameter&) const = default;

  Index extent() const { return split_dim ? shape[*split_dim] / segments : 1; }
  Index inner() const { return split_dim ? shape.after(*split_dim) : shape.elements(); }
  Index shard_elements(Range split) const { return shape.elements() / extent() * split.size(); }

  /// Sorts the pieces, and says whether they hold each element once.
  bool sort_and_check() {
    std::sort(pieces.begin(), pieces.end(), [](const SavedPiece& a, const SavedPiece& b) {
      return std::tie(a.split.begin, a.local.begin) < std::tie(b.split.begin, b.local.begin);
    });
    Range split;
    Index covered = 0;
    for (const SavedPiece& piece : pieces) {
      if (covered == shard_elements(split)) {
        if (piece.split.begin != split.end || piece.split.end > extent()) return false;
        split = piece.split;
        covered = 0;
      }
      if (piece.split != split || piece.local.begin != covered) return false;
      covered = piece.local.end;
    }
    return split.end == extent() && covered == shard_elements(split);
  }
};

/// One rank's file. The pieces' checksums cover all of it but the header.
struct SavedShard {
  Index bytes, header_bytes;
  std::string header_checksum;

  bool operator==(const SavedShard&) const = default;
};

/// The engine's scalars.
struct SavedCounters {
  Index applied_updates = 0, attempted_steps = 0;
  std::uint64_t seed = 0;             // of dropout
  std::optional<float> loss_scale{};  // if it is dynamic
  Index clean_steps = 0, overflows_tolerated = 0;
};

struct Manifest {
  RunPosition position{};
  SavedCounters counters{};
  std::string optimizer{};  // empty if there is none
  std::string layout{};     // for people; loading needs only the pieces
  std::map<std::string, SavedParameter> parameters{};
  std::map<Index, SavedShard> shards{}, frozen_shards{};  // by rank
  History history{};
  /// Those that define the model's function, and that its parameters do not show.
  std::map<std::string, std::string> settings{};
  /// What the program needs to go on with the run.
  std::map<std::string, std::string> description{};
  bool interim = false;  // the next checkpoint replaces it
  Index format = checkpoint_format;
  std::string checksum{};  // of the text that it was read from

  std::map<Index, SavedShard>& shards_of(bool frozen) { return frozen ? frozen_shards : shards; }
  const std::map<Index, SavedShard>& shards_of(bool frozen) const {
    return frozen ? frozen_shards : shards;
  }

  std::map<std::string, SavedParameter> frozen_parameters() const {
    std::map<std::string, SavedParameter> frozen = parameters;
    std::erase_if(frozen, [](const auto& entry) { return !entry.second.frozen; });
    return frozen;
  }
};

inline std::string shard_name(Index rank, bool frozen = false) {
  return concat(frozen ? "frozen-" : "rank-", rank, ".safetensors");
}

inline std::string array_name(const std::string& parameter, int array) {
  return array == 0 ? parameter + ":weights" : concat(parameter, ":state", array - 1);
}

}  // namespace detail
}  // namespace zeropar
