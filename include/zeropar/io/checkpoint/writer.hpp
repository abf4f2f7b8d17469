#pragma once

// A save in two parts: every rank writes its shard and a manifest of it into a draft, and the first
// rank joins those. They meet only through the files, so a save can finish in the background.

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <memory>
#include <new>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "zeropar/io/checkpoint/folder.hpp"
#include "zeropar/io/checkpoint/manifest_json.hpp"
#include "zeropar/io/safetensors_writer.hpp"

namespace zeropar::detail {

/// One array of one of this rank's pieces.
struct ShardArray {
  std::string parameter;
  int array;
  DType dtype;
  Index count;
  /// Host memory with `count` elements from `first`, valid until the next call.
  std::function<const void*(Index first, Index count)> view;
};

/// Points the arrays at a copy of what they hold now.
inline void detach(std::vector<ShardArray>& arrays) {
  Index bytes = 0;
  for (const ShardArray& array : arrays) bytes += array.count * size_of(array.dtype);
  const std::shared_ptr<std::byte[]> copy(new (std::nothrow) std::byte[to_size(bytes)]);
  require(copy != nullptr, "the host lacks the ", bytes,
          " bytes for a save in the background; one in the foreground needs none");
  // With small pages, their faults would be most of the pause.
  constexpr std::size_t huge_page = 2 << 20;
  void* aligned = copy.get();
  std::size_t space = to_size(bytes);
  if (std::align(huge_page, huge_page, aligned, space) != nullptr)
    ::madvise(aligned, space / huge_page * huge_page, MADV_HUGEPAGE);

  std::byte* own = copy.get();
  for (ShardArray& array : arrays) {
    const Index width = size_of(array.dtype);
    for (Index first = 0; first < array.count; first += checkpoint_block) {
      const Index count = std::min(checkpoint_block, array.count - first);
      std::memcpy(own + (first * width), array.view(first, count), to_size(count * width));
    }
    array.view = [copy, own, width](Index first, Index /*count*/) { return own + (first * width); };
    own += array.count * width;
  }
}

inline std::string own_manifest_path(const std::string& draft, Index rank) {
  return concat(draft, "/rank-", rank, ".json");
}

/// What a manifest says of the file with these tensors.
inline SavedShard describe_shard(const std::vector<TensorHeading>& tensors) {
  const std::string header = SafetensorsWriter::header_of(tensors);
  SavedShard shard{std::ssize(header), std::ssize(header),
                   checksum(header.data(), std::ssize(header))};
  for (const TensorHeading& tensor : tensors) shard.bytes += tensor.bytes();
  return shard;
}

/// Writes those of `arrays` that are frozen, or those that are not, and notes that in `own`.
inline void write_arrays(const std::string& draft, Index rank, bool frozen, Manifest& own,
                         std::vector<ShardArray> arrays) {
  std::erase_if(
      arrays, [&](const ShardArray& a) { return own.parameters.at(a.parameter).frozen != frozen; });
  if (arrays.empty()) return;
  std::vector<TensorHeading> headings;
  headings.reserve(arrays.size());
  for (const ShardArray& a : arrays)
    headings.push_back({array_name(a.parameter, a.array), {a.count}, a.dtype});
  own.shards_of(frozen)[rank] = describe_shard(headings);
  SafetensorsWriter file(concat(draft, "/", shard_name(rank, frozen)), headings);
  for (const ShardArray& a : arrays) {
    std::string& checksums = own.parameters.at(a.parameter).pieces[0].checksums.emplace_back();
    for (Index first = 0; first < a.count; first += checkpoint_block) {
      const Index count = std::min(checkpoint_block, a.count - first);
      const void* block = a.view(first, count);
      checksums += checksum(block, count * size_of(a.dtype));
      file.append(block, count * size_of(a.dtype));
    }
  }
  file.finish();
}

/// `own` lists this rank's pieces, without their checksums.
inline void write_shard(const std::string& draft, Index rank, Manifest own,
                        const std::vector<ShardArray>& arrays) {
  for (const bool frozen : {false, true}) write_arrays(draft, rank, frozen, own, arrays);
  replace_file(own_manifest_path(draft, rank), manifest_text(own), /*flush=*/false);
}

/// Gives the draft the frozen weights of the checkpoint `earlier`, as hard links to its files. If
/// the file system has none, or a file is not as it was saved, the draft is left as it was.
inline bool link_frozen(const std::string& draft, const std::string& earlier,
                        const Manifest& of_earlier) {
  std::vector<std::string> links;
  for (const auto& [rank, shard] : of_earlier.frozen_shards) {
    const std::string name = "/" + shard_name(rank, /*frozen=*/true);
    std::error_code error;
    const bool whole = std::filesystem::file_size(earlier + name, error) == to_size(shard.bytes);
    if (whole) std::filesystem::create_hard_link(earlier + name, draft + name, error);
    if (!whole || error) {
      for (const std::string& link : links) std::filesystem::remove(link);
      return false;
    }
    links.push_back(draft + name);
  }
  return true;
}

/// False if it was stopped first.
inline bool await_file(const std::string& path, const std::stop_token& stop) {
  for (std::chrono::microseconds pause(100); !path_exists(path);) {
    if (stop.stop_requested()) return false;
    std::this_thread::sleep_for(pause);
    pause = std::min<std::chrono::microseconds>(2 * pause, std::chrono::milliseconds(50));
  }
  return true;
}

/// Waits for every rank's part, and makes the draft a checkpoint. Returns its path, or nothing if
/// it was stopped while a part was missing.
inline std::optional<std::string> commit_draft(const CheckpointFolder& folder,
                                               const std::string& draft, Index ranks,
                                               const std::stop_token& stop) {
  Manifest all;
  for (Index rank = 0; rank < ranks; ++rank) {
    const std::string path = own_manifest_path(draft, rank);
    if (!await_file(path, stop)) return std::nullopt;
    Manifest own = ManifestParser::read(path);
    CheckpointFolder::discard(path);
    if (rank == 0) {
      all = std::move(own);
      continue;
    }
    all.shards.merge(own.shards);
    all.frozen_shards.merge(own.frozen_shards);
    for (auto& [name, parameter] : own.parameters) {
      const auto [known, added] = all.parameters.try_emplace(name, parameter);
      if (!added) known->second.pieces.push_back(std::move(parameter.pieces[0]));
    }
  }
  for (auto& [name, parameter] : all.parameters) {
    require(parameter.sort_and_check(), "the ranks' pieces of ", name, " in ", draft,
            " do not make up its shape");
  }
  const std::string text = manifest_text(all);
  require(std::ssize(text) <= max_json_file_bytes, "the manifest in ", draft, " would have ",
          text.size(), " bytes, but may have at most ", max_json_file_bytes);
  replace_file(draft + manifest_name, text);
  return folder.commit(draft, all.position.step);
}

}  // namespace zeropar::detail
