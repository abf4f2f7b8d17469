#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "zeropar/engine/sharded_model.hpp"
#include "zeropar/huggingface/model_config.hpp"
#include "zeropar/huggingface/stored_tensors.hpp"
#include "zeropar/io/checkpoint/checksum.hpp"

namespace zeropar {
namespace detail {

/// Some tools store a tied head twice.
inline void require_head_is_copy(const Safetensors& weights, const std::string& head,
                                 const std::string& table) {
  constexpr Index piece = Index{1} << 20;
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

/// The one under which the file has the most of the parameters.
inline Spelling spelling_of(const Safetensors& weights,
                            const std::deque<ParameterRecord>& parameters,
                            const std::string& prefix) {
  const std::vector<std::string> names = weights.names();
  const auto found_under = [&](const Spelling& spelled) {
    return std::count_if(parameters.begin(), parameters.end(), [&](const ParameterRecord& record) {
      return record.name.starts_with(prefix) &&
             std::binary_search(names.begin(), names.end(),
                                spelled(record.name.substr(prefix.size())));
    });
  };
  Spelling best;
  auto most = found_under(best);
  const auto consider = [&](const Spelling& spelling) {
    const auto found = spelling.renamings.empty() ? 0 : found_under(spelling);
    if (found > most) best = spelling;
    most = std::max(most, found);
  };
  for (const Family& family : known_families()) {
    consider(family.spelling);
    for (const Spelling& other : family.other_spellings) consider(other);
  }
  return best;
}

/// Fits `tensors` to the spellings of this file, and throws if it has others.
inline void match_file(std::vector<StoredTensor>& tensors, const Safetensors& weights,
                       const ModelConfig& config, const Spelling& spelled, bool compares_head) {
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
  const std::string head_name = spelled(std::string(head_weight));
  if (tied && !has(tensors.front().name) && has(head_name))
    expected.insert(tensors.front().name = head_name);
  for (StoredTensor& tensor : tensors) {  // LoRA may have given a tied head a weight of its own.
    if (tied && tensor.name == head_name && !has(head_name)) tensor.name = tensors.front().name;
  }
  const bool classifies = gpt != nullptr && gpt->classes > 0;
  if (classifies && !has("score.weight"))  // a language model becomes a classifier with a new head
    std::erase_if(tensors,
                  [](const StoredTensor& tensor) { return tensor.name == "score.weight"; });

  for (const std::string& name : names) {
    if (expected.contains(name) || matches_any(spelled.others, name)) continue;
    const bool head = name == head_name;
    if (head && !classifies && compares_head)
      require_head_is_copy(weights, head_name, tensors.front().name);
    require(
        head || matches_any({"*rotary_emb.inv_freq", "*.attn.bias", "*.attn.masked_bias"}, name),
        weights.path(), " has the tensor ", name,
        ", which the model of its config.json does not have");
  }
}

/// A folder's weights, matched to the parameters under `prefix`. All calls are collective.
template <Backend B>
class FolderWeights {
 public:
  /// `opened` is that folder, if the caller has read its headers.
  FolderWeights(ShardedModel<B>& model, const ModelConfig& config, const std::string& folder,
                const std::string& prefix, std::shared_ptr<const Safetensors> opened = nullptr)
      : rank_(model.rank()), file_(std::move(opened)) {
    rank_.all_or_none("opening a model's weights", [&] {
      const bool gpt = std::holds_alternative<GptConfig>(config);
      if (!file_) file_ = std::make_shared<Safetensors>(folder);
      const Spelling spelling =
          gpt ? gpt_spelling() : spelling_of(*file_, model.parameters(), prefix);
      tensors_ = stored_tensors(model.parameters(), prefix, spelling, gpt);
      match_file(tensors_, *file_, config, spelling, rank_.index() == 0);
      source_.emplace(*file_, tensors_);
    });
  }
  FolderWeights(const FolderWeights&) = delete;
  FolderWeights& operator=(const FolderWeights&) = delete;
  ~FolderWeights() = default;

  const StoredSource& source() const { return *source_; }

  void load_into(ShardedModel<B>& model, const std::string& prefix) const {
    model.load(*source_, source_->names());
    StateAccess::of(model).lineage().start[prefix] = identity();
  }

  /// A checksum of every stored value. The ranks share the blocks, whose checksums add up.
  std::string identity() const {
    Index sum = 0;
    rank_.all_or_none("reading a model's weights", [&] { sum = sum_of_own_blocks(); });
    std::vector<Index> sums;
    for (const Axis axis : all_axes) {
      rank_.gather_counts(rank_.groups().along(axis), sum, sums, "the weights' checksum");
      sum = 0;
      for (const Index part : sums) sum = wrapping_sum(sum, static_cast<std::uint64_t>(part));
    }
    return "the weights " + checksum(&sum, bytes_of<Index>);
  }

 private:
  static Index wrapping_sum(Index a, std::uint64_t b) {
    return static_cast<Index>(static_cast<std::uint64_t>(a) + b);
  }

  Index sum_of_own_blocks() const {
    constexpr Index block = Index{1} << 18;
    std::vector<float> stored(to_size(block));
    Index sum = 0;
    Index blocks = 0;
    for (const StoredTensor& tensor : tensors_) {
      const Index elements = tensor.shape().elements();
      for (Index first = 0; first < elements; first += block) {
        if (blocks++ % rank_.mesh().size() != rank_.index()) continue;
        const Index count = std::min(block, elements - first);
        file_->read_stored(tensor.name, first, count, stored.data());
        const std::size_t bytes = to_size(count * size_of(file_->dtype(tensor.name)));
        const std::uint64_t place = hash_name(concat(tensor.name, " ", first));
        sum = wrapping_sum(sum, XXH3_64bits_withSeed(stored.data(), bytes, place));
      }
    }
    return sum;
  }

  Rank<B>& rank_;
  std::shared_ptr<const Safetensors> file_;
  std::vector<StoredTensor> tensors_;
  std::optional<StoredSource> source_;
};

}  // namespace detail

/// Loads a Hugging Face folder's weights into the `Llama` or `Gpt` of `config`, whose parameters
/// start with `prefix`, such as "teacher.". Each rank reads only its slices, or one matrix at a
/// time where the file has them transposed. Collective. Throws, with nothing changed, if a tensor
/// is missing, unexpected or of the wrong shape.
template <Backend B>
void load_model(ShardedModel<B>& model, const ModelConfig& config, const std::string& folder,
                const std::string& prefix = "") {
  detail::FolderWeights<B>(model, config, folder, prefix).load_into(model, prefix);
}

/// For an engine whose whole model it is. A model of your own takes the tensors that have its
/// parameters' names.
template <class Sharded>
void load_model(Sharded& engine, const std::string& folder) {
  if constexpr (requires { ModelConfig(engine.model().config); }) {
    load_model(engine, engine.model().config, folder);
  } else {
    std::optional<Safetensors> weights;
    engine.rank().all_or_none("opening a model's weights", [&] { weights.emplace(folder); });
    engine.load(*weights);
  }
}

}  // namespace zeropar
