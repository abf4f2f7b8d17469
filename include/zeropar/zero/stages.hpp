#pragma once

#include <memory>
#include <type_traits>

#include "zeropar/zero/gathered_weights.hpp"
#include "zeropar/zero/gradients.hpp"
#include "zeropar/zero/resident_weights.hpp"

namespace zeropar::detail {

/// The weights and gradients of one ZeRO stage, as the optimizer and the engine see them.
class Storage : public ParameterStore {
 public:
  /// Returns the weights in the range of the flat buffer that this rank owns.
  virtual Held owned_weights(const Flat& flat) const = 0;
  /// Returns the owned gradients on the device, for writing. `stow_gradients` then moves offloaded
  /// ones back.
  virtual Held owned_gradients(const Flat& flat) = 0;
  virtual void stow_gradients() = 0;
  /// Returns the owned gradients for reading only, in whichever tier holds them.
  virtual Held stored_gradients(const Flat& flat) = 0;
  /// From stage 2 on, this frees the last step's gradients, to make room for activations.
  virtual void drop_gradients() = 0;

  /// Shares the owned weights after they have changed. Call `await_published` before using them.
  virtual void publish(const Flat& flat) = 0;
  virtual void await_published() = 0;

  /// These two bracket all micro-batches of a step or an evaluation. After a training step's
  /// `end_step`, the gradients are reduced.
  virtual void begin_step(bool training) = 0;
  virtual void end_step() = 0;
  /// These two bracket each backward pass. `last` means that this step has no later backward pass
  /// in the same pipeline chunk.
  virtual void begin_backward(bool last) = 0;
  virtual void end_backward() = 0;
};

/// Stages 0 and 1 differ only in their sharding group, and so share their code.
template <Backend B, bool ShardsGradients, class Weights = ResidentWeights<B>>
class ResidentStorage : public Storage {
 public:
  explicit ResidentStorage(const ZeroSetup<B>& zero)
      : partition_(zero.partition), weights_(zero), gradients_(zero) {}

  Buffer value(const ParameterRecord& record) override { return weights_.value(record); }
  bool adjoins(const ParameterRecord& record, const ParameterRecord& next) const override {
    return record.borrowed == nullptr && partition_.adjoins(record, next);
  }
  void expect_gradient(const ParameterRecord& record) override { gradients_.expect(record); }
  GradientTarget<float> gradient(const ParameterRecord& record) override {
    return gradients_.target(record);
  }
  void gradient_done(const ParameterRecord& record) override { gradients_.done(record); }

  Held owned_weights(const Flat& flat) const override { return weights_.owned(flat); }
  Held owned_gradients(const Flat& flat) override { return gradients_.owned(flat); }
  void stow_gradients() override { gradients_.stow(); }
  Held stored_gradients(const Flat& flat) override { return gradients_.stored(flat); }
  void drop_gradients() override { gradients_.drop(); }
  void publish(const Flat& flat) override { weights_.publish(flat); }
  void await_published() override { weights_.await_published(); }

  void begin_step(bool training) override {
    training_ = training;
    if constexpr (requires { weights_.forget_copies(); }) weights_.forget_copies();
    if (training) gradients_.begin_step();
  }
  void end_step() override {
    if (training_) gradients_.end_step();
  }
  void begin_backward(bool last) override { gradients_.begin_backward(last); }
  void end_backward() override { gradients_.end_backward(); }

 protected:
  const Partition& partition() const { return partition_; }

 private:
  const Partition& partition_;
  bool training_ = false;
  Weights weights_;
  Gradients<B, ShardsGradients> gradients_;
};

/// Stage 3 works like stage 2, except that only the persistent weights are resident.
template <Backend B>
class GatheringStorage final : public ResidentStorage<B, true> {
  using Base = ResidentStorage<B, true>;

 public:
  explicit GatheringStorage(const ZeroSetup<B>& zero) : Base(zero), gathered_(zero) {}

  Buffer value(const ParameterRecord& record) override {
    return this->partition().flat_of(record).gathered ? gathered_.value(record)
                                                      : Base::value(record);
  }
  Fp8Matrix codes(const ParameterRecord& record, Index elements) override {
    return gathered_.codes(record, elements);
  }
  Held owned_weights(const Flat& flat) const override {
    return flat.gathered ? gathered_.owned(flat) : Base::owned_weights(flat);
  }
  void begin_step(bool training) override {
    gathered_.begin_step(training);
    Base::begin_step(training);
  }
  void end_step() override {
    gathered_.end_step();
    Base::end_step();
  }

 private:
  GatheredWeights<B> gathered_;
};

/// A ZeRO stage as a run-time value. Only the stages that a program names are compiled into it.
template <Backend B>
struct StageChoice {
  int stage;
  std::unique_ptr<Storage> (*make)(const ZeroSetup<B>&);
  bool borrows = false;  // the weights are the caller's
};

template <Backend B, int Stage>
StageChoice<B> choose_stage() {
  return {Stage, [](const ZeroSetup<B>& zero) -> std::unique_ptr<Storage> {
            using Chosen =
                std::conditional_t<Stage == 3, GatheringStorage<B>, ResidentStorage<B, Stage == 2>>;
            return std::make_unique<Chosen>(zero);
          }};
}

template <Backend B>
StageChoice<B> choose_stage(int stage) {
  switch (stage) {
    case 0: return {0, choose_stage<B, 1>().make};
    case 1: return choose_stage<B, 1>();
    case 2: return choose_stage<B, 2>();
    case 3: return choose_stage<B, 3>();
    default: fail("the ZeRO stage must be 0, 1, 2 or 3, not ", stage);
  }
}

}  // namespace zeropar::detail
