#pragma once

// The library's GPT, alone or with a teacher, compiled once for all tests.

#include "support/cpu.hpp"
#include "zeropar/zeropar.hpp"

namespace test {

using Sharded = zp::ShardedModel<zp::Cpu>;
using SplitGpt = zp::Gpt<zp::GptTensorParallel>;

enum class GptPlan : std::uint8_t { tensor, sequence, replicated_embedding };

struct GptJob {
  zp::GptConfig config;
  std::vector<Text> batches;
  std::optional<zp::LoraOptions> lora{};
  std::optional<zp::GptConfig> teacher{};
  zp::DistillationOptions distill{};
  /// The batches must then be `as_pairs`, and `before` must take the reference.
  std::optional<zp::DpoOptions> dpo{};
  GptPlan plan = GptPlan::tensor;
  bool bf16 = false;  // with the sequence plan
  zp::AnyOptimizer optimizer = zp::AdamW{.epsilon = 1e-5F, .weight_decay = 0.1F};
  std::function<void(Sharded&)> before{}, after{};
  /// Receives the first batch's, after the last step.
  Floats* logits = nullptr;
};

Run run_gpt(Layout layout, const GptJob& job);

/// Gives the adapters' factors values, so that none has a gradient of zero.
void randomize_adapters(Sharded& model);

/// Takes the reference, and then moves the trained weights away from it.
void leave_reference(Sharded& model);

/// Makes the ids 1 the ends of texts, so that the tokens serve as `ends` too. Rows get up to two
/// pairs, with labels that are ignored after the last.
std::vector<Text> as_pairs(std::vector<Text> batches);

/// A file or folder of tests/fixtures/gpt.
std::string gpt_fixture(const std::string& name);

/// What make_gpt_fixtures.py recorded.
struct GptReference {
  explicit GptReference(const std::string& name);

  Tokens ids(const std::string& name) const;
  /// Those whose names start with `prefix`, without it.
  Named under(const std::string& prefix) const;
  void assign_starts(Sharded& model) const;
  /// The first step's loss and gradients.
  void check(const Run& run) const;

  Named all;
};

/// One step on the fixtures' batch, from the weights of that folder.
GptJob fixture_job(const std::string& folder);

/// One rank, and two layouts that have every axis between them. With `ep`, the last has that too.
std::vector<Layout> fixture_layouts(int ep = 1);

}  // namespace test
