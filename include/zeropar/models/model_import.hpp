#pragma once

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "zeropar/models/model_config.hpp"
#include "zeropar/models/stored_tensors.hpp"
#include "zeropar/train/sharded_model.hpp"

namespace zeropar {
namespace detail {

/// Some tools store a tied head twice.
inline void require_head_is_copy(const Safetensors& weights, const std::string& table) {
  constexpr Index piece = Index{1} << 20;
  const std::string head = "lm_head.weight";
  const Index count = weights.shape(table).elements();
  const auto read = [&](const std::string& name, Index first) {
    std::vector<float> values(to_size(std::min(piece, count - first)));
    weights.read(name, first, std::ssize(values), values.data());
    return values;
  };
  bool same = weights.shape(head) == weights.shape(table);
  for (Index first = 0; same && first < count; first += piece)
    same = read(head, first) == read(table, first);
  require(same, weights.path(), ": the config ties the head, but ", head, " differs from ", table,
          "; set tie_word_embeddings to false");
}

/// Fits `tensors` to the spellings of this file, and throws if it has others.
inline void match_file(std::vector<StoredTensor>& tensors, const Safetensors& weights,
                       const ModelConfig& config) {
  const std::vector<std::string> names = weights.names();
  const auto has = [&](const std::string& name) {
    return std::binary_search(names.begin(), names.end(), name);
  };
  const auto* gpt = std::get_if<GptConfig>(&config);
  const std::string body = "transformer.";
  std::set<std::string> expected;
  for (StoredTensor& tensor : tensors) {
    // GPT-2 was first released without the prefix.
    if (has("wpe.weight") && tensor.name.starts_with(body)) tensor.name.erase(0, body.size());
    expected.insert(tensor.name);
  }
  // A tied head and its table may be stored under either name.
  const bool tied = std::visit([](const auto& c) { return c.tied_head; }, config);
  if (tied && !has(tensors.front().name) && has("lm_head.weight"))
    expected.insert(tensors.front().name = "lm_head.weight");
  const bool classifies = gpt != nullptr && gpt->classes > 0;
  if (classifies && !has("score.weight"))  // a language model becomes a classifier with a new head
    std::erase_if(tensors,
                  [](const StoredTensor& tensor) { return tensor.name == "score.weight"; });

  for (const std::string& name : names) {
    if (expected.contains(name)) continue;
    const bool head = name == "lm_head.weight";
    if (head && !classifies) require_head_is_copy(weights, tensors.front().name);
    require(
        head || matches_any({"*rotary_emb.inv_freq", "*.attn.bias", "*.attn.masked_bias"}, name),
        weights.path(), " has the tensor ", name,
        ", which the model of its config.json does not have");
  }
}

}  // namespace detail

/// Loads a Hugging Face folder's weights into the `Llama` or `Gpt` of `config`, whose parameters
/// start with `prefix`, such as "teacher.". Each rank reads only its slices, or one matrix at a
/// time where the file has them transposed. Collective. Throws, with nothing changed, if a tensor
/// is missing, unexpected or of the wrong shape.
template <Backend B>
void load_model(ShardedModel<B>& model, const ModelConfig& config, const std::string& folder,
                const std::string& prefix = "") {
  const Safetensors weights(folder);
  std::vector<detail::StoredTensor> tensors =
      detail::stored_tensors(model.parameters(), prefix, std::holds_alternative<GptConfig>(config));
  detail::match_file(tensors, weights, config);
  const detail::StoredSource source(weights, tensors);
  model.load(source, source.names());
}

/// For an engine whose whole model it is.
template <class Sharded>
void load_model(Sharded& engine, const std::string& folder) {
  load_model(engine, engine.model().config, folder);
}

}  // namespace zeropar
