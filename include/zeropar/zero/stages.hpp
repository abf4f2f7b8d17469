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
  /// The flat's owned range, in the compute dtype and in fp32.
  virtual Buffer owned_weights(const Flat& flat) const = 0;
  virtual Buffer owned_gradients(const Flat& flat) const = 0;

  /// The owned weights have changed. `await_published` must follow before they are used.
  virtual void publish(const Flat& flat) = 0;
  virtual void await_published() = 0;

  virtual void begin_evaluation() = 0;
  virtual void end_evaluation() = 0;
  virtual void begin_micro_batch(bool first, bool last) = 0;
  virtual void end_micro_batch() = 0;
};

template <Backend B, int Stage>
class StageStorage final : public Storage {
 public:
  StageStorage(Rank<B>& rank, const Partition& partition, DType dtype, const ZeroOptions& options)
      : weights_(rank, partition, dtype, options), gradients_(rank, partition, options) {}

  Buffer value(const ParameterRecord& record) override { return weights_.value(record); }
  void expect_gradient(const ParameterRecord& record) override { gradients_.expect(record); }
  GradientTarget<float> gradient(const ParameterRecord& record) override {
    return gradients_.target(record);
  }
  void gradient_done(const ParameterRecord& record) override { gradients_.done(record); }

  Buffer owned_weights(const Flat& flat) const override { return weights_.owned(flat); }
  Buffer owned_gradients(const Flat& flat) const override { return gradients_.owned(flat); }
  void publish(const Flat& flat) override { weights_.publish(flat); }
  void await_published() override { weights_.await_published(); }

  void begin_evaluation() override { weights_.begin_pass(false); }
  void end_evaluation() override { weights_.end_pass(); }
  void begin_micro_batch(bool first, bool last) override {
    weights_.begin_pass(true);
    gradients_.begin_micro_batch(first, last);
  }
  void end_micro_batch() override {
    weights_.end_pass();
    gradients_.end_micro_batch();
  }

 private:
  std::conditional_t<Stage == 3, GatheredWeights<B>, ResidentWeights<B>> weights_;
  Gradients<B, Stage> gradients_;
};

/// A stage as a value. Only the stages that a program names are compiled into it.
template <Backend B>
struct StageChoice {
  int stage;
  std::unique_ptr<Storage> (*make)(Rank<B>&, const Partition&, DType, const ZeroOptions&);
};

template <Backend B, int Stage>
StageChoice<B> choose_stage() {
  return {Stage,
          [](Rank<B>& rank, const Partition& partition, DType dtype,
             const ZeroOptions& options) -> std::unique_ptr<Storage> {
            // With one data rank every stage holds everything, and stage 0 does so with no copies.
            if (rank.size(Axis::dp) == 1) {
              return std::make_unique<StageStorage<B, 0>>(rank, partition, dtype, options);
            }
            return std::make_unique<StageStorage<B, Stage>>(rank, partition, dtype, options);
          }};
}

template <Backend B>
StageChoice<B> choose_stage(int stage) {
  switch (stage) {
    case 0: return choose_stage<B, 0>();
    case 1: return choose_stage<B, 1>();
    case 2: return choose_stage<B, 2>();
    case 3: return choose_stage<B, 3>();
    default: fail("the ZeRO stage must be 0, 1, 2 or 3, not ", stage);
  }
}

}  // namespace zeropar::detail
