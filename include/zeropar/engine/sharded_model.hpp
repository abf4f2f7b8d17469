#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "zeropar/engine/runner.hpp"
#include "zeropar/nn/scope.hpp"
#include "zeropar/ops/attention/cached.hpp"

namespace zeropar {

/// The base class of `ParallelModel` and `Engine`. It reads and writes weights, and does not depend
/// on the model's type or the policy.
///
/// Every member but the accessors is collective: all ranks make the same calls in the same order.
template <Backend B>
class ShardedModel {
 public:
  /// Loads all weights of the base model, which excludes adapters. Each rank reads only its own
  /// shards. Names and shapes are checked before anything changes. The optimizer's moments are
  /// kept.
  template <WeightSource Source>
  void load(const Source& source) {
    std::vector<std::string> names;
    for (const ParameterRecord& record : parameters()) {
      if (record.is_of_base_model()) names.push_back(record.name);
    }
    load(source, names);
  }

  /// Loads only the named parameters.
  template <WeightSource Source>
  void load(const Source& source, const std::vector<std::string>& names) {
    for (const detail::AdaptedLayer& layer : adapted_layers()) {
      detail::require(!layer.first_up || runner_->awaits_pissa() ||
                          std::count(names.begin(), names.end(), layer.weight->name) == 0,
                      "PiSSA has taken its factors out of ", layer.weight->name,
                      "; load the weights before start_pissa");
    }
    runner_->load(source, names);
  }

  /// Under `EngineOptions::awaits_weights`: what has not been loaded gets its initial values.
  void finish_loading() { runner_->finish_loading(); }

  /// Replaces one parameter. Every rank passes the whole tensor.
  void assign(std::string_view name, const HostTensor<float>& values) {
    runner_->assign(parameter(name), values);
  }

  /// Returns a full parameter in fp32, on every rank. It reads the master weights if there are any.
  HostTensor<float> weights(std::string_view name) {
    return runner_->state().weights(parameter(name));
  }

  Rank<B>& rank() const { return runner_->rank(); }
  /// Returns all of the model's parameters, including those on other pipeline stages.
  const std::deque<ParameterRecord>& parameters() const { return description_->parameters(); }
  bool has_parameter(std::string_view name) const { return description_->has(name); }
  const ParameterRecord& parameter(std::string_view name) const { return description_->find(name); }
  const std::optional<LoraOptions>& lora() const { return description_->lora(); }
  const std::vector<detail::AdaptedLayer>& adapted_layers() const {
    return description_->adapted();
  }

 protected:
  ShardedModel(Rank<B>& rank, const EngineOptions& options, DType dtype)
      : description_(std::make_unique<detail::ModelDescription>(
            detail::SequenceSplit{rank.mesh(), rank.index(Axis::cp), options.context}, rank.index(),
            dtype, options.lora)) {}

  Scope root_scope() const { return Scope(*description_); }
  detail::Runner<B>& runner() const { return *runner_; }

  /// Call this after the model has been constructed.
  void create_shards(Rank<B>& rank, const EngineOptions& complete,
                     const detail::Autocaster<B>* autocaster, detail::StageChoice<B> stage,
                     int optimizer_states) {
    runner_ =
        detail::make_runner(rank, *description_, complete, autocaster, stage, optimizer_states);
  }

  /// Runs the last token of each row. The first call also prefills the cache with the tokens before
  /// it. Padding on the right has no effect under a causal mask, and later tokens overwrite it.
  HostTensor<float> continue_rows(KeyValueCache& cache, detail::SequenceHook<B>& hook,
                                  const TokenRows& rows,
                                  const typename detail::Runner<B>::Predictor& predictor) {
    runner_->together([&] { cache.advance_to(rows); });
    const auto run = [&](Index length) {
      HostTensor<Token> tokens({std::ssize(rows), length});
      for (std::size_t r = 0; r < rows.size(); ++r) {
        Token* to = tokens.data() + (static_cast<Index>(r) * length);
        const auto last = rows[r].end() - 1;
        cache.is_primed() ? std::copy_n(last, 1, to) : std::copy(rows[r].begin(), last, to);
      }
      const detail::HostField field{tokens.data(), tokens.shape(), false};
      return runner_->predict({&field, 1}, predictor, &hook);
    };
    if (!cache.is_primed()) run(std::max<Index>(1, cache.longest() - 1));
    cache.mark_primed();
    const HostTensor<float> logits = run(1);
    detail::require(
        logits.shape().dims() == 3 && logits.shape().before(feature) == std::ssize(rows),
        "next_logits: expected [", rows.size(), ", 1, vocabulary], but got ", logits.shape());
    return {{std::ssize(rows), logits.shape()[feature]}, {logits.begin(), logits.end()}};
  }

 private:
  friend struct detail::StateAccess;

  detail::TrainingState<B>& training() const { return *runner_; }

  // The description is on the heap, so that its records keep their addresses when this moves.
  std::unique_ptr<detail::ModelDescription> description_;
  std::shared_ptr<detail::Runner<B>> runner_;
};

}  // namespace zeropar
