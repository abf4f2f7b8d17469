// The surroundings that the manual's blocks of code assume. check.sh extracts and compiles them.

#include <iostream>
#include <zeropar/planner.hpp>
#include <zeropar/zeropar.hpp>

#pragma GCC diagnostic ignored "-Wshadow"
#pragma GCC diagnostic ignored "-Wunused"

namespace zeropar {
using Cuda = Cpu;  // a C++ unit has no other; tests/api names the real one
}  // namespace zeropar

namespace manual {

namespace zp = zeropar;
using Policy = zp::Policy<>;
using Model = zp::Llama<zp::LlamaTensorParallel>;
using Tensor = zp::Tensor<zp::Cpu, float, zp::Replicate>;
using Ids = zp::Ids<zp::Cpu, float>;

extern zp::Rank<zp::Cpu>& rank;
extern zp::Engine<Policy, zp::Cpu, Model>& engine;
extern const zp::Scope scope;
extern const zp::LlamaConfig config;
extern const zp::TokenBatch batch;
extern const std::vector<zp::TokenBatch> batches;
extern const zp::TokenSamples samples;
extern const std::string folder;
extern const Tensor x;
extern const Ids tokens;
extern const zp::Index hidden, vocabulary, steps;
const auto loss = [](auto& model, auto& micro) { return model.loss(micro.x, micro.y); };

struct Block {
  Block(const zp::Scope&, zp::Index);
  Tensor operator()(const Tensor&, const zp::Documents& = {}) const;
};

#include "own_batch.inc"
#include "own_rule.inc"
#include "plan.inc"
#include "plan_in_fp32.inc"
static_assert(!std::is_empty_v<Mlp<Split>>);

template <class Plan>
struct Classifier {
  Classifier(const zp::Scope&, int, int, int);
  Tensor operator()(const Tensor&) const;
};
struct Points {
  zp::Index size() const;
  zp::Batch<zp::HostTensor<float>, zp::HostTensor<zp::Token>> operator[](zp::Index) const;
};

void tutorial(const Points& points) {
  const auto loss = [](auto& model, auto& micro) {
    return zp::cross_entropy(model(micro.x), micro.y);
  };
#include "one_rank.inc"
}

void layers() {
#include "layers.inc"
}

void documents(Tensor x, const zp::Embedding& position_table, const zp::Blocks<Block>& blocks) {
  const zp::Token end_of_document = 0;
  const zp::RotaryOptions rotation;
  const zp::AttentionOptions options;
  const Tensor q = x, k = x, v = x;
#include "documents.inc"
}

void inspect() {
#include "inspect.inc"
}

zp::Loss experts(const Ids& labels, const zp::Linear& head) {
#include "experts.inc"
}

void parallelize() {
#include "parallelize.inc"
}

void all_axes() {
#include "all_axes.inc"
}

void axis_order(void (*body)(zp::Rank<zp::Cuda>&)) {
#include "axis_order.inc"
}

void checkpoints(zp::DataLoader<zp::TokenSamples>& loader) {
#include "checkpoints.inc"
}

void capture() {
#include "capture.inc"
}

void loader() {
#include "loader.inc"
}

void packed() {
#include "packed.inc"
}

void deepspeed(const zp::LlamaConfig& llama) {
#include "deepspeed.inc"
}

void distillation(const zp::LlamaConfig& teacher_config, const zp::LlamaConfig& student_config) {
  using Teacher = Model;
  using Student = Model;
#include "distillation.inc"
}

void dpo() {
#include "dpo.inc"
}

void lora() {
#include "lora.inc"
}

void generation(const zp::TokenRows& prompts) {
#include "generation.inc"
}

struct Speech {
  Tensor frames;
  Ids tokens, mask, labels;
};

zp::Loss splice(const Model& llm, const zp::Linear& encoder, const zp::Linear& adaptor,
                const Speech& batch) {
#include "splice.inc"
}

void folders() {
#include "folders.inc"
}

void optimizers(zp::EngineOptions options) {
#include "groups.inc"
#include "lr_schedule.inc"
#include "own_rule_in_use.inc"
}

void planning(const zp::Mesh& mesh, const zp::TokenBatch& batch_of_zeros) {
#include "dry_run.inc"
}

void trainer(const zp::TokenSamples& other_samples) {
#include "trainer.inc"
}

void statistics(double noise_level) {
#include "statistics.inc"
  zp::parallelize<Policy, zp::Linear>(rank, zp::AdamW{}, 1, 1)
      .step(zp::Batch{zp::HostTensor<float>(), zp::HostTensor<float>()}, loss);
}

#ifdef ZEROPAR_WITH_MPI
struct Host {
  struct Array {
    std::string name;
    void *data, *gradient;
    zp::Index rows, columns;
  };
  struct Batch {
    float tokens;
  };
  std::vector<Array> tensors;
  float forward_and_backward(const Batch&);
};

void sharded_optimizer(Host& model, const std::vector<Host::Batch>& batches) {
#include "sharded_optimizer.inc"
}
#endif

void standalone(zp::Rank<zp::Cpu>* rank, zp::Index rows, zp::Index in, zp::Index out,
                float* weight_shard, float* gradient_shard, std::span<float> x, std::span<float> y,
                std::span<float> dx, std::span<float> dy) {
#include "standalone.inc"
}

void hand_loop(const std::vector<zp::TokenBatch>& window) {
#include "hand_loop.inc"
}

}  // namespace manual
