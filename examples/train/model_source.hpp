#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "flags.hpp"
#include "zeropar/huggingface/model_config.hpp"
#include "zeropar/io/safetensors.hpp"

namespace train {

/// The name of a tokenizer's file in a model's folder, or null.
const char* tokenizer_in(const std::string& folder);

/// A folder or a preset, with the flags applied to its config.
struct ModelSource {
  static ModelSource student(const Flags& flags);
  static std::optional<ModelSource> teacher(const Flags& flags);

  /// `named`, completed for a checkpoint.
  ModelName described(const ModelName& named) const;
  std::string family() const;
  std::string block_name(Index layer) const;
  /// Throws if the model cannot take so many tokens, and warns if it was not made for them.
  void check_length(Index length, std::vector<std::string>& warnings) const;
  /// How many of the `wanted` tokens the model's positions allow after a prompt. Throws if none.
  Index room_after(Index prompt, Index wanted) const;

  zeropar::ModelConfig config;
  std::string folder;                                   // empty for a preset
  std::shared_ptr<const zeropar::Safetensors> weights;  // null if none are to be loaded
  std::string prefix;                                   // of its parameters' names
  Index vocabulary, hidden, heads, kv_heads, head_size, layers;
};

}  // namespace train
