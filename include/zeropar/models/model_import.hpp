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

/// Some tools store a tied head twice. A head that was trained apart differs in every row, so a
/// sample from the middle tells, and no rank has to read either tensor whole.
inline void require_head_is_copy(const Safetensors& weights, const std::string& table) {
  const std::string head = "lm_head.weight";
  const Index middle = weights.shape(table).elements() / 2;
  const auto sample = [&](const std::string& name) {
    std::vector<float> values(to_size(std::min<Index>(middle, 1 << 16)));
    weights.read(name, middle, static_cast<Index>(values.size()), values.data());
    return values;
  };
  require(weights.shape(head) == weights.shape(table) && sample(head) == sample(table),
          weights.path(), ": the config ties the head, but ", head, " differs from ", table,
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
    if (has("wte.weight") && tensor.name.starts_with(body)) tensor.name.erase(0, body.size());
    expected.insert(tensor.name);
  }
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
