#pragma once

#include <algorithm>
#include <concepts>
#include <deque>
#include <functional>
#include <memory>
#include <string_view>
#include <type_traits>

#include "zeropar/engine/sharded_model.hpp"
#include "zeropar/nn/const_forward.hpp"
#include "zeropar/tensor/redistribute.hpp"

namespace zeropar {

namespace detail {

template <class Model, class... Arguments>
std::unique_ptr<Model> construct([[maybe_unused]] const Scope& scope,
                                 const Arguments&... arguments) {
  constexpr bool fits = std::is_constructible_v<Model, const Scope&, const Arguments&...>;
  static_assert(fits,
                "zeropar: the model has no constructor for these arguments; it gets a Scope, and "
                "then what follows the optimizer and any EngineOptions, as const references");
  if constexpr (fits) {
    return std::make_unique<Model>(scope, arguments...);
  } else {
    return nullptr;
  }
}

inline Loss as_loss(Loss loss) { return loss; }

template <class Other>
Loss as_loss(const Other& /*other*/) {
  static_assert(std::is_same_v<Other, Loss>,
                "zeropar: a loss function must return a Loss; end it with mse, cross_entropy, "
                "mean_loss or sum_loss");
  return Loss(LossTerm{});
}

template <Backend B, Real T, class P>
Prediction as_prediction(const Tensor<B, T, P>& x) {
  const auto y = redistribute<Replicate>(x);
  const Buffer wide = y.context().converted(y.buffer(), dtype_of<T>, DType::fp32, y.size());
  return {y.context().computes() ? wide : Buffer(), y.shape()};
}

}  // namespace detail

/// One rank's part of a model, without an optimizer. Create one with `parallelize_model`.
///
/// Every member but the accessors is collective: all ranks make the same calls in the same order.
template <class ThePolicy, Backend B, class Model>
class ParallelModel : public ShardedModel<B> {
  static constexpr bool has_policy = requires { typename ThePolicy::Compute; };
  static_assert(has_policy,
                "zeropar: the first template argument must be a Policy; write "
                "parallelize<Policy<...>, Model>");
  using Compute = typename std::conditional_t<has_policy, ThePolicy, Policy<>>::Compute;

 public:
  /// `optimizer_states` is the number of floats per weight that an optimizer will add later. The
  /// constructor throws at once if the model and that state would not fit in memory.
  template <class... Arguments>
  ParallelModel(Rank<B>& rank, int optimizer_states, const EngineOptions& options,
                const Arguments&... arguments)
      : ShardedModel<B>(rank, options, dtype_of<Compute>),
        model_(detail::construct<Model>(this->root_scope(), arguments...)) {
    const EngineOptions complete = detail::with_policy<ThePolicy>(options);
    this->create_shards(rank, complete, autocaster(), stage(*complete.zero_stage),
                        optimizer_states);
  }

  const Model& model() const { return *model_; }

  /// Returns the loss and statistics of the global batch, without dropout, gradients or an update.
  template <class TheBatch, class LossFunction>
  Averages evaluate(const TheBatch& batch, LossFunction&& loss) {
    auto bound = bind<TheBatch>(loss);
    return this->runner().evaluate(erase(batch), std::ref(bound));
  }

  /// Runs `forward(model, batch)` on this data-parallel rank's samples, and returns the full result
  /// on the host.
  template <class TheBatch, class Forward>
  HostTensor<float> predict(const TheBatch& batch, Forward&& forward) {
    return this->runner().predict(erase(batch), [&](Context<B>& context, Fields fields) {
      auto all = detail::BatchTraits<TheBatch>::template micro_batch<Compute>(context, fields);
      return detail::as_prediction(forward(model(), all));
    });
  }

  /// Returns the next-token logits [rows, vocabulary] for this data-parallel rank's `rows`.
  /// `forward(model, tokens)` must return [batch, seq, vocabulary]. Between two calls with the same
  /// `cache`, each row must stay unchanged or gain one token. Only that token is then computed.
  template <class Forward>
  HostTensor<float> next_logits(KeyValueCache& cache, const TokenRows& rows, Forward&& forward) {
    detail::CacheHook<B, Compute> hook(cache);
    return this->continue_rows(cache, hook, rows, [&](Context<B>& context, Fields fields) {
      const detail::DeviceField& field = fields[0];
      const Ids<B, Compute> ids(context, field.shape, field.data,
                                static_cast<const Token*>(field.host), 0, field.whole);
      const auto logits = forward(model(), ids);
      return cache.is_primed() ? detail::as_prediction(logits) : detail::Prediction{{}, {0}};
    });
  }

 protected:
  using Fields = typename detail::Runner<B>::Fields;

  template <class TheBatch>
  static auto erase(const TheBatch& batch) {
    detail::check_batch<TheBatch>();
    if constexpr (detail::BatchTraits<TheBatch>::valid) {
      return detail::BatchTraits<TheBatch>::erase(batch);
    } else {
      return std::span<const detail::HostField>();
    }
  }

  /// Wraps the user's loss function in a callable whose signature the runner knows.
  template <class TheBatch, class LossFunction>
  auto bind(LossFunction& loss) const {
    return [this, &loss]([[maybe_unused]] Context<B>& context,
                         [[maybe_unused]] Fields fields) -> Loss {
      if constexpr (detail::BatchTraits<TheBatch>::valid && detail::check_const_forward<Model>()) {
        auto micro = detail::BatchTraits<TheBatch>::template micro_batch<Compute>(context, fields);
        return detail::as_loss(loss(model(), micro));
      } else {
        return Loss(detail::LossTerm{});  // An assertion has refused the batch or the model.
      }
    };
  }

 private:
  static const detail::Autocaster<B>* autocaster() {
    if constexpr (ThePolicy::products == dtype_of<Compute>) {
      return nullptr;
    } else {
      return &detail::autocaster<B, typename ThePolicy::Product>;
    }
  }

  static detail::StageChoice<B> stage([[maybe_unused]] int chosen) {
    if constexpr (ThePolicy::zero_stage == dynamic) {
      return detail::choose_stage<B>(chosen);
    } else {
      return detail::choose_stage<B, ThePolicy::zero_stage>();
    }
  }

  // The model is on the heap, so that its layers keep their addresses when this object moves.
  std::unique_ptr<Model> model_;
};

/// Constructs `Model(scope, arguments...)`, then allocates and initialises this rank's shards of
/// it. All ranks must call this together. Throws if the model, its plan or a setting does not fit
/// the mesh.
template <class ThePolicy, class Model, Backend B, class... Arguments>
ParallelModel<ThePolicy, B, Model> parallelize_model(Rank<B>& rank, const EngineOptions& options,
                                                     const Arguments&... arguments) {
  return {rank, 0, options, arguments...};
}

template <class ThePolicy, class Model, Backend B, class... Arguments>
ParallelModel<ThePolicy, B, Model> parallelize_model(Rank<B>& rank, const Arguments&... arguments) {
  return {rank, 0, EngineOptions{}, arguments...};
}

}  // namespace zeropar
