#pragma once

#include <algorithm>
#include <concepts>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <type_traits>

#include "zeropar/tensor/redistribute.hpp"
#include "zeropar/train/policy.hpp"
#include "zeropar/train/step_graph.hpp"

namespace zeropar {

/// Named tensors to load, such as a `Safetensors` folder. `shape` throws if the name is unknown;
/// `read(name, first, count, to)` gives some elements of the flattened tensor, in fp32.
template <class Source>
concept WeightSource = requires(const Source& source, const std::string& name, Index n, float* to) {
  { source.shape(name) } -> std::convertible_to<Shape>;
  source.read(name, n, n, to);
};

namespace detail {

inline int resolve_setting(int fixed, std::optional<int> requested, const char* name) {
  require(fixed != dynamic || requested.has_value(), "the Policy leaves ", name,
          " to run time, so EngineOptions must set it");
  require(fixed == dynamic || requested.value_or(fixed) == fixed, "EngineOptions sets ", name,
          " to ", requested.value_or(fixed), ", but the Policy fixes it at ", fixed);
  return requested.value_or(fixed);
}

inline Loss as_loss(Loss loss) { return loss; }

template <class Other>
Loss as_loss(const Other& /*other*/) {
  static_assert(std::is_same_v<Other, Loss>,
                "zeropar: a loss function must return a Loss; end it with mse, cross_entropy, "
                "mean or weighted_sum");
  return Loss(LossTerm{});
}

inline void freeze(ModelDescription& model, const std::vector<std::string>& patterns) {
  for (const std::string& pattern : patterns) {
    require_match(pattern, model.parameters(), "the frozen pattern");
    for (ParameterRecord& record : model.parameters()) {
      if (glob_matches(pattern, record.name)) record.trainable = false;
    }
  }
}

}  // namespace detail

/// One rank's share of a model and its optimizer. Made by `parallelize`.
///
/// Everything but the accessors is collective: all ranks make the same calls in the same order.
template <class ThePolicy, Backend B, class Model>
class Engine {
  using Compute = typename ThePolicy::Compute;

 public:
  template <class... Arguments>
  Engine(Rank<B>& rank, const AdamW& optimizer, const EngineOptions& options,
         const Arguments&... arguments)
      : description_(std::make_unique<detail::ModelDescription>(rank.mesh(), rank.index(Axis::tp))),
        model_(Scope(*description_), arguments...) {
    description_->require_complete();
    detail::freeze(*description_, options.frozen);
    detail::validate(optimizer, parameters());
    detail::require_finite_nonnegative(options.clip, "EngineOptions: clip");
    const int micro_batches =
        detail::resolve_setting(ThePolicy::micro_batches, options.micro_batches, "micro_batches");
    detail::require(micro_batches >= 1, "micro_batches must be at least 1, not ", micro_batches);
    runner_ = std::make_unique<detail::Runner<B>>(rank, *description_, optimizer, options,
                                                  dtype_of<Compute>, stage(options), micro_batches);
  }

  /// One optimizer step. `batch` holds this data-parallel rank's samples, perhaps none, and is the
  /// same across tp. `loss(model, micro_batch)` returns a `Loss`.
  ///
  /// With accumulation, `loss` is also called on shapes alone, to count the batch's weights, so it
  /// should have no side effects.
  template <class TheBatch, class LossFunction>
  StepReport step(const TheBatch& batch, LossFunction&& loss) {
    auto bound = bind<TheBatch>(loss);
    return runner_->step(erase(batch), std::ref(bound));
  }

  /// `step` with this loss function, as a callable that takes batches of one shape. From its third
  /// call on, it replays the step as one graph; `loss` then only checks each batch, so it must
  /// always do the same. Throws, with the reason, where graphs cannot work. The engine must outlive
  /// the callable and stay where it is.
  template <class LossFunction>
  auto capture(LossFunction loss) {
    return [this, loss, graph = std::make_unique<detail::StepGraph<B>>(*runner_)]<class TheBatch>(
               const TheBatch& batch) {
      auto bound = this->template bind<TheBatch>(loss);
      return graph->step(erase(batch), std::ref(bound));
    };
  }

  /// The loss of the global batch, with no gradients and no update.
  template <class TheBatch, class LossFunction>
  float evaluate(const TheBatch& batch, LossFunction&& loss) {
    auto bound = bind<TheBatch>(loss);
    return runner_->evaluate(erase(batch), std::ref(bound));
  }

  /// The whole tensor that `forward(model, batch)` returns for this rank's samples.
  template <class TheBatch, class Forward>
  HostTensor<float> predict(const TheBatch& batch, Forward&& forward) {
    HostTensor<float> result;
    runner_->predict(erase(batch), [&](Context<B>& context, Fields fields) {
      auto all = detail::BatchTraits<TheBatch>::template micro_batch<Compute>(context, fields);
      const auto y = redistribute<Replicate>(forward(model(), all));
      result = HostTensor<float>(y.shape());
      const Buffer wide = context.template allocate<float>(y.size());
      context.run(kernels::Convert<Compute, float>{wide.data<float>(), y.data(), y.size()});
      context.rank().stream().download(result.data(), wide.data(), y.size() * bytes_of<float>);
      context.rank().stream().synchronize();
    });
    return result;
  }

  /// For the steps from now on.
  void set_learning_rate(float lr) { runner_->set_learning_rate(lr); }

  /// Replaces all weights, each rank reading only what it owns. Names and shapes are checked before
  /// anything changes. The optimizer's moments stay.
  template <WeightSource Source>
  void load(const Source& source) {
    for (const ParameterRecord& record : parameters())
      require_shape(record, source.shape(record.name));
    runner_->together([&] {
      for (const ParameterRecord& record : parameters()) {
        runner_->state().load(record, [&](Index first, Index count, float* to) {
          source.read(record.name, first, count, to);
        });
      }
      runner_->state().publish();
    });
  }

  /// Replaces one parameter. Every rank passes the whole tensor.
  void assign(std::string_view name, const HostTensor<float>& values) {
    const ParameterRecord& record = parameter(name);
    require_shape(record, values.shape());
    runner_->together([&] {
      runner_->state().load(record, [&](Index first, Index count, float* to) {
        std::copy_n(values.data() + first, count, to);
      });
      runner_->state().publish(&runner_->state().partition().flat_of(record));
    });
  }

  /// A whole parameter in fp32 (its master weights, if it has them), on every rank.
  HostTensor<float> weights(std::string_view name) {
    return runner_->state().weights(parameter(name));
  }

  /// Its whole gradient in the last step, before clipping.
  HostTensor<float> gradient(std::string_view name) {
    return runner_->state().gradient(parameter(name));
  }

  const Model& model() const { return model_; }
  const std::deque<ParameterRecord>& parameters() const { return description_->parameters(); }
  const ParameterRecord& parameter(std::string_view name) const { return description_->find(name); }

 private:
  using Fields = typename detail::Runner<B>::Fields;

  template <class TheBatch>
  static auto erase(const TheBatch& batch) {
    constexpr bool valid = detail::BatchTraits<TheBatch>::valid;
    static_assert(valid,
                  "zeropar: this is not a batch; use zeropar::Batch{x, y}, or a struct template "
                  "with one parameter per field, each a HostTensor of float or Token");
    if constexpr (valid) {
      return detail::BatchTraits<TheBatch>::erase(batch);
    } else {
      return std::span<const detail::HostField>();
    }
  }

  /// The user's function with its types erased, for the runner.
  template <class TheBatch, class LossFunction>
  auto bind(LossFunction& loss) const {
    return [this, &loss]([[maybe_unused]] Context<B>& context, [[maybe_unused]] Fields fields) {
      if constexpr (detail::BatchTraits<TheBatch>::valid) {
        auto micro = detail::BatchTraits<TheBatch>::template micro_batch<Compute>(context, fields);
        return detail::as_loss(loss(model_, micro));
      } else {
        return Loss(LossTerm{});  // never compiled into a program: `erase` has refused the batch
      }
    };
  }

  static detail::StageChoice<B> stage(const EngineOptions& options) {
    [[maybe_unused]] const int chosen =
        detail::resolve_setting(ThePolicy::zero_stage, options.zero_stage, "zero_stage");
    if constexpr (ThePolicy::zero_stage == dynamic) {
      return detail::choose_stage<B>(chosen);
    } else {
      return detail::choose_stage<B, ThePolicy::zero_stage>();
    }
  }

  static void require_shape(const ParameterRecord& record, const Shape& given) {
    detail::require(given == record.shape, "the parameter ", record.name, " is ", record.shape,
                    ", but the tensor to load into it is ", given);
  }

  std::unique_ptr<detail::ModelDescription> description_;
  Model model_;
  std::unique_ptr<detail::Runner<B>> runner_;
};

/// Constructs `Model(scope, arguments...)`, then creates and initialises this rank's shards of it.
/// Collective. Throws if the model, its plan or a setting does not fit the mesh.
template <class ThePolicy, class Model, Backend B, class... Arguments>
Engine<ThePolicy, B, Model> parallelize(Rank<B>& rank, const AdamW& optimizer,
                                        const EngineOptions& options,
                                        const Arguments&... arguments) {
  return {rank, optimizer, options, arguments...};
}

template <class ThePolicy, class Model, Backend B, class... Arguments>
Engine<ThePolicy, B, Model> parallelize(Rank<B>& rank, const AdamW& optimizer,
                                        const Arguments&... arguments) {
  return {rank, optimizer, EngineOptions{}, arguments...};
}

}  // namespace zeropar
