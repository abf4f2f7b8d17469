#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "zeropar/io/checkpoint/folder.hpp"
#include "zeropar/io/checkpoint/manifest_json.hpp"
#include "zeropar/io/safetensors.hpp"

namespace zeropar::detail {

/// Reads any elements of a checkpoint's whole tensors, however they were sharded when it was saved.
/// It holds at most one block for each tp shard of the tensor that it is reading.
class CheckpointReader {
 public:
  explicit CheckpointReader(std::string path)
      : path_(std::move(path)), manifest_(ManifestParser::read(path_ + manifest_name)) {
    for (auto& [name, parameter] : manifest_.parameters) {
      require(parameter.sort_and_check(), path_, manifest_name, " is damaged: the pieces of ", name,
              " do not make up its shape ", parameter.shape);
      for (const SavedPiece& piece : parameter.pieces) {
        require(manifest_.shards_of(parameter.frozen).contains(piece.rank), path_, manifest_name,
                " is damaged: a piece of ", name, " is in ",
                shard_name(piece.rank, parameter.frozen), ", which it does not list");
      }
    }
  }

  const Manifest& manifest() const { return manifest_; }

  /// Elements [first, first + count) of the flattened tensor, as fp32. If `to` is null, they are
  /// only checked.
  void read(const std::string& name, int array, Index first, Index count, float* to) {
    const SavedParameter& parameter = manifest_.parameters.at(name);
    if (&parameter != reading_ || array != array_) {
      for (Block& block : blocks_) block.piece = nullptr;
      reading_ = &parameter;
      array_ = array;
      tensor_ = array_name(name, array);
    }
    for (Index done = 0; done < count;) {
      done += read_run(first + done, count - done, to != nullptr ? to + done : nullptr);
    }
  }

 private:
  static constexpr std::size_t max_open_files = 64;

  struct Block {
    const SavedPiece* piece = nullptr;
    Index index = 0;
    DType dtype = DType::fp32;
    std::vector<std::byte> stored;
  };

  /// Reads as many as lie together, and returns how many.
  Index read_run(Index global, Index most, float* to) {
    const std::vector<SavedPiece>& pieces = reading_->pieces;
    const Index inner = reading_->inner();
    const Index stride = reading_->extent() * inner;
    const Index along = global % stride / inner;
    const auto in_shard = std::partition_point(
        pieces.begin(), pieces.end(), [&](const SavedPiece& p) { return p.split.end <= along; });
    const Range split = in_shard->split;
    const Index run = split.size() * inner;
    const Index within_run = (global % stride) - (split.begin * inner);
    const Index local = (global / stride * run) + within_run;
    const SavedPiece& piece = *std::partition_point(
        in_shard, pieces.end(),
        [&](const SavedPiece& p) { return p.split == split && p.local.end <= local; });

    const Index index = (local - piece.local.begin) / checkpoint_block;
    const Index offset = (local - piece.local.begin) % checkpoint_block;
    const Index size = std::min(checkpoint_block, piece.local.size() - (index * checkpoint_block));
    const Index count = std::min({most, size - offset, run == stride ? most : run - within_run});
    if (to != nullptr && count == size && shard(piece).dtype(tensor_) == DType::fp32) {
      fetch(piece, index, size, to);
      return count;
    }
    Block& block = block_for(split);
    if (block.piece != &piece || block.index != index) {
      block.piece = nullptr;
      if (std::ssize(block.stored) < size * bytes_of<float>) {
        block.stored = std::vector<std::byte>();  // so that it never holds both
        block.stored.resize(to_size(size * bytes_of<float>));
      }
      block.dtype = fetch(piece, index, size, block.stored.data());
      block.piece = &piece;
      block.index = index;
    }
    if (to == nullptr) return count;
    visit_dtype(block.dtype, [&]<class T>(T) {
      const T* stored = reinterpret_cast<const T*>(block.stored.data()) + offset;
      std::transform(stored, stored + count, to, [](T x) { return to_float(x); });
    });
    return count;
  }

  /// Runs of different tp shards alternate, unless the split is on the first dimension.
  Block& block_for(Range split) {
    const bool alternate = reading_->extent() * reading_->inner() < reading_->shape.elements();
    const auto found = std::find_if(blocks_.begin(), blocks_.end(), [&](const Block& block) {
      return !alternate || block.piece == nullptr || block.piece->split == split;
    });
    return found != blocks_.end() ? *found : blocks_.emplace_back();
  }

  const Safetensors& shard(const SavedPiece& piece) {
    const std::pair key{piece.rank, reading_->frozen};
    if (const auto open = shards_.find(key); open != shards_.end()) return open->second;
    if (shards_.size() == max_open_files) shards_.clear();
    const File file(concat(path_, "/", shard_name(piece.rank, reading_->frozen)));
    const SavedShard& saved = manifest_.shards_of(reading_->frozen).at(piece.rank);
    require(file.size() == saved.bytes, file.path(),
            file.size() < saved.bytes ? " is truncated" : " is damaged", ": it has ", file.size(),
            " bytes, but was saved with ", saved.bytes);
    require(checksum(file.read_text(0, saved.header_bytes).data(), saved.header_bytes) ==
                saved.header_checksum,
            file.path(), " is damaged: the checksum of its header does not match");
    return shards_.try_emplace(key, file.path()).first->second;
  }

  DType fetch(const SavedPiece& piece, Index index, Index size, void* to) {
    const Safetensors& file = shard(piece);
    require(file.shape(tensor_) == Shape{piece.local.size()}, file.path(),
            " is not of this checkpoint: its ", tensor_, " is ", file.shape(tensor_),
            ", but the manifest has ", piece.local.size(), " elements");
    const DType dtype = file.dtype(tensor_);
    file.read_stored(tensor_, index * checkpoint_block, size, to);
    require(
        piece.checksums[to_size(array_)].compare(to_size(index * checksum_digits), checksum_digits,
                                                 checksum(to, size * size_of(dtype))) == 0,
        file.path(), " is damaged: the checksum of ", tensor_, " does not match in block ", index);
    return dtype;
  }

  std::string path_;
  Manifest manifest_;
  std::map<std::pair<Index, bool>, Safetensors> shards_;  // by rank, and whether it is frozen
  const SavedParameter* reading_ = nullptr;
  int array_ = 0;
  std::string tensor_;
  std::vector<Block> blocks_;  // those in use first
};

}  // namespace zeropar::detail
