#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "zeropar/hosted/registry.hpp"
#include "zeropar/nn/scope.hpp"
#include "zeropar/tensor/tensor.hpp"

namespace zeropar {
namespace detail {

/// Weights and gradients in the caller's memory.
template <Backend B>
class BoundParameters final : public ParameterStore {
 public:
  explicit BoundParameters(Rank<B>& rank) : rank_(rank) {}

  void bind(const ParameterRecord& record, float* gradient) {
    gradients_.resize(std::max(gradients_.size(), to_size(record.index) + 1));
    gradients_[to_size(record.index)] = {&record, gradient};
  }

  Buffer value(const ParameterRecord& record) override { return Buffer::borrow(record.borrowed); }
  bool adjoins(const ParameterRecord& /*record*/, const ParameterRecord& /*next*/) const override {
    return false;
  }
  void expect_gradient(const ParameterRecord& /*record*/) override {}
  void gradient_done(const ParameterRecord& /*record*/) override {}

  GradientTarget<float> gradient(const ParameterRecord& record) override {
    Gradient& own = gradients_[to_size(record.index)];
    if (rank_.size(Axis::tp) == 1 || !record.fans_out.value_or(false)) return {own.total, true};
    const bool exists = static_cast<bool>(own.part);
    if (!exists) own.part = rank_.memory().template allocate<float>(record.shape.elements());
    return {own.part.template data<float>(), exists};
  }

  /// Adds the gradients of which each tp rank has computed a part.
  void sum_parts() {
    for (Gradient& own : gradients_) {
      const Buffer part = std::exchange(own.part, {});
      if (!part) continue;
      const Index count = own.record->shape.elements();
      rank_.communicate(Axis::tp, {Collective::Kind::all_reduce, part.data(), part.data(), count,
                                   DType::fp32, own.record->name.c_str()});
      rank_.stream().run(kernels::Add<float>{own.total, own.total, part.data<float>(), count});
    }
  }

 private:
  struct Gradient {
    const ParameterRecord* record = nullptr;
    float* total = nullptr;
    Buffer part{};
  };

  Rank<B>& rank_;
  std::vector<Gradient> gradients_;  // by parameter
};

}  // namespace detail

/// Holds what one forward pass of a `StandaloneLayer` saved for its backward pass. Destroying it
/// frees those activations.
class SavedPass {
  template <class Layer, Backend B, Real T>
  friend class StandaloneLayer;

  detail::Tape tape_;
  const void* layer_ = nullptr;
  NodeRef input_, output_;
  Index input_size_ = 0, output_size_ = 0;
};

/// Runs a zeropar layer on your own memory, inside your own training loop. `Layer` may be any model
/// with one floating-point input. Create one with `standalone`.
///
/// Every array is this rank's shard on its device, and work is ordered on the rank's stream.
/// `forward`, `evaluate` and `backward` are collective over tp and cp.
template <class Layer, Backend B, Real T>
class StandaloneLayer {
 public:
  template <class... Arguments>
  explicit StandaloneLayer(Rank<B>& rank, const Arguments&... arguments)
      : parts_(std::make_unique<Parts>(rank, arguments...)) {}

  /// Returns the layer's parameters. `local_shape()` gives the shape of the arrays that `bind`
  /// takes.
  const std::deque<ParameterRecord>& parameters() const { return parts_->model.parameters(); }

  /// Gives a parameter its memory. `backward` adds to `gradient`, which you must then sum over dp
  /// and cp. Without a gradient, the parameter is frozen.
  template <Real Weight>
  void bind(std::string_view name, const Weight* weights, float* gradient = nullptr) {
    Parts& p = *parts_;
    ParameterRecord& record = p.model.parameters()[detail::to_size(p.model.find(name).index)];
    detail::require(dtype_of<Weight> == record.dtype, name, " is in ", record.dtype, ", not ",
                    dtype_of<Weight>);
    const Index count = record.local_shape().elements();
    detail::require_usable(rank().device(), weights, count, record.dtype, "weights", name);
    if (gradient != nullptr)
      detail::require_usable(rank().device(), gradient, count, DType::fp32, "gradient", name);
    record.borrowed = const_cast<Weight*>(weights);
    record.trainable = gradient != nullptr;
    p.store.bind(record, gradient);
  }

  /// Computes y = layer(x). x is this rank's part of a tensor with the full shape `shape` and the
  /// placement `P`. x and the weights must not change until `backward`.
  template <PlacementTag P = Replicate>
  SavedPass forward(const Shape& shape, std::span<const T> x, std::span<T> y) {
    const std::less_equal<const T*> precedes;
    detail::require(x.empty() || y.empty() || precedes(x.data() + x.size(), y.data()) ||
                        precedes(y.data() + y.size(), x.data()),
                    "forward: the output overlaps the input, which backward still needs");
    SavedPass saved;
    run<P>(detail::Pass::train, shape, x, y, saved);
    return saved;
  }

  /// Like `forward`, but without dropout, and it saves nothing for a backward pass.
  template <PlacementTag P = Replicate>
  void evaluate(const Shape& shape, std::span<const T> x, std::span<T> y) {
    SavedPass unused;
    run<P>(detail::Pass::evaluate, shape, x, y, unused);
  }

  /// Runs the backward pass of `saved`, and writes the input's gradient to `dx` unless that is
  /// empty. Saved passes may be used in any order.
  void backward(SavedPass saved, std::span<const T> dy, std::span<T> dx = {}) {
    Parts& p = *parts_;
    detail::require(saved.layer_ == &p && saved.output_,
                    "backward needs what a forward pass of the same layer has saved");
    require_size(dy, saved.output_size_, "the output's gradient");
    if (!dx.empty()) require_size(dx, saved.input_size_, "the input's gradient");
    p.context.begin_backward(0, saved.tape_);
    saved.output_->gradient = Buffer::borrow(dy.data());
    saved.output_.reset();
    saved.tape_.run_backward(p.store, false);
    p.store.sum_parts();
    const Index bytes = std::ssize(dx) * bytes_of<T>;
    if (const Buffer& result = saved.input_->gradient) {
      p.context.run(detail::kernels::Copy{dx.data(), result.data(), bytes});
    } else {
      p.context.run(detail::kernels::Clear{dx.data(), bytes});
    }
  }

  /// Sets the seed of dropout, which must be the same on all tp and cp ranks. The default is the
  /// layer's number in the order of creation on this rank.
  void set_seed(std::uint64_t seed) { parts_->seed = seed; }

  /// Sets the index of this rank's first row in the global batch, on which dropout's masks depend.
  /// The default assumes that all dp ranks have the same number of rows.
  void set_first_row(Index row) { parts_->first_row = row; }

 private:
  struct Parts {
    template <class... Arguments>
    explicit Parts(Rank<B>& rank, const Arguments&... arguments)
        : model(detail::SequenceSplit{rank.mesh(), rank.index(Axis::cp)}, rank.index(),
                dtype_of<T>),
          layer(Scope(model), arguments...),
          store(rank),
          counters(
              detail::allocate_cleared(rank, bytes_of<detail::kernels::StepState>, Use::buffers)),
          seed(rank.next_ordinal()),
          context(rank, store, model.sequence(),
                  {rank, counters.data<detail::kernels::StepState>(), seed}, nullptr) {
      detail::require(rank.mesh().ep == 1, "a standalone layer needs ep=1, but the mesh is ",
                      rank.mesh());
    }

    detail::ModelDescription model;
    Layer layer;
    detail::BoundParameters<B> store;
    Buffer counters;
    std::uint64_t seed;
    std::optional<Index> first_row;
    std::uint32_t draws = 0;
    Context<B> context;
  };

  Rank<B>& rank() const { return parts_->context.rank(); }

  void require_size(std::span<const T> array, Index expected, const char* what) const {
    detail::require(std::ssize(array) == expected, "this rank's part of ", what, " has ", expected,
                    " elements, but its array has ", array.size());
    // On the host that check is a system call, too slow for every pass.
    if (!B::is_host)
      detail::require_usable(rank().device(), array.data(), expected, dtype_of<T>, "array", what);
  }

  template <class P>
  void run(detail::Pass pass, const Shape& shape, std::span<const T> x, std::span<T> y,
           SavedPass& saved) {
    Parts& p = *parts_;
    for (const ParameterRecord& record : parameters()) {
      detail::require(record.borrowed != nullptr || record.local_shape().elements() == 0,
                      "the parameter ", record.name, " has no memory; call bind first");
    }
    Context<B>& context = p.context;
    context.begin_forward(pass, 0, &saved.tape_);
    const Index rows = shape.dims() > 0 ? shape[0] : 1;
    context.state().noise = {pass == detail::Pass::train,
                             p.first_row.value_or(rows * rank().index(Axis::dp)), p.draws};
    context.noise().skip_locating();
    const Tensor<B, T, P> input(context, shape, Buffer::borrow(x.data()), true);
    require_size(x, input.size(), "the input");
    const auto output = p.layer(input);
    require_size(y, output.size(), "the output");
    context.run(detail::kernels::Copy{y.data(), output.data(), output.size() * bytes_of<T>});
    context.end_forward();
    p.draws = context.state().noise.calls;
    saved.layer_ = &p;
    saved.input_ = input.node();
    saved.output_ = output.node();
    saved.input_size_ = input.size();
    saved.output_size_ = output.size();
  }

  std::unique_ptr<Parts> parts_;  // on the heap, because a saved pass points into it
};

/// Constructs `Layer(scope, arguments...)` as a standalone layer that computes in `T`. It allocates
/// no weights; supply them with `bind`.
template <class Layer, Real T = float, Backend B, class... Arguments>
StandaloneLayer<Layer, B, T> standalone(Rank<B>& rank, const Arguments&... arguments) {
  return StandaloneLayer<Layer, B, T>(rank, arguments...);
}

}  // namespace zeropar
