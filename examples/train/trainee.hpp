#pragma once

// One model type for all that the flags can ask for. It chooses at run time, so that teachers and
// students of either family do not multiply the code.

#include <optional>

#include "design.hpp"
#include "zeropar/train/deepspeed.hpp"
#include "zeropar/training.hpp"

namespace train {

namespace zp = zeropar;

template <class LlamaPlan, class GptPlan>
struct Decoder {
  std::optional<zp::Llama<LlamaPlan>> llama;
  std::optional<zp::Gpt<GptPlan>> gpt;

  Decoder(const zp::Scope& s, const ModelSource& source) {
    if (const auto* config = std::get_if<zp::GptConfig>(&source.config)) {
      gpt.emplace(s, *config);
    } else {
      llama.emplace(s, std::get<zp::LlamaConfig>(source.config));
    }
  }

  auto operator()(const auto& tokens, const zp::Documents& given) const {
    const auto end = llama ? llama->config.end_of_document : gpt->config.end_of_document;
    const zp::Documents packed = given.or_cut_at(tokens, end);
    return llama ? (*llama)(tokens, packed) : (*gpt)(tokens, packed);
  }

  auto log_probabilities(const auto& tokens, const auto& labels,
                         const zp::Documents& packed) const {
    return llama ? llama->log_probabilities(tokens, labels, packed)
                 : gpt->log_probabilities(tokens, labels, packed);
  }
};

template <class Model>
struct Trainee {
  std::optional<Model> alone;
  std::optional<zp::Distillation<Model, Model>> taught;
  bool packs;
  zp::HeadLossOptions scoring;
  std::optional<zp::DpoOptions> dpo;

  Trainee(const zp::Scope& s, const Design& design)
      : packs(design.flags.packing == Packing::documents),
        scoring{.label_smoothing = static_cast<float>(design.flags.label_smoothing),
                .z_loss = static_cast<float>(design.flags.z_loss),
                .accuracy = true},
        dpo(design.flags.dpo) {
    if (dpo) s.compare_across_ranks("dpo", dpo->beta, zp::Setting::training);
    if (design.teacher) {
      zp::DistillationOptions losses = design.flags.distill;
      losses.accuracy = true;
      taught.emplace(s, losses, design.model, *design.teacher);
    } else {
      alone.emplace(s, design.model);
    }
  }

  auto logits(const auto& tokens) const {
    return alone ? (*alone)(tokens, zp::Documents()) : (*taught)(tokens, zp::Documents());
  }

  zp::Loss loss(const auto& tokens, const auto& next, const auto& ends) const {
    if (dpo) return zp::dpo_loss(*alone, tokens, next, ends, *dpo);
    const zp::Documents packed = packs ? zp::documents(ends, 1) : zp::Documents();
    if (alone) {
      return alone->gpt ? alone->gpt->loss(tokens, next, packed, scoring)
                        : alone->llama->loss(tokens, next, packed, scoring);
    }
    const auto& gpt = taught->student().gpt;
    return taught->loss(
        tokens, zp::ignore_where(next, tokens, gpt ? gpt->config.unscored_id : std::nullopt),
        packed);
  }
};

// At tp=1 a plan communicates nothing, so no serial one is needed.
using TensorParallel = Trainee<Decoder<zp::LlamaTensorParallel, zp::GptTensorParallel>>;
using SequenceParallel = Trainee<Decoder<zp::LlamaSequenceParallel, zp::GptSequenceParallel>>;

struct NextTokenLoss {
  auto operator()(auto& trainee, auto& micro) const {
    return trainee.loss(micro.x, micro.y, micro.ends);
  }
};

template <class Precision>
using PolicyIn = zp::Policy<zp::Zero<zp::dynamic>, Precision, zp::Accumulate<zp::dynamic>>;

/// Calls `use.operator()<Policy, Model>()` with the pair that is asked for.
template <class Use>
void select_types(const zp::deepspeed::Settings& settings, bool sequence_parallel, const Use& use) {
  zp::deepspeed::select_policy<PolicyIn<zp::Fp32>, PolicyIn<zp::Bf16>, PolicyIn<zp::Fp16>,
                               PolicyIn<zp::Autocast<zp::Bf16>>, PolicyIn<zp::Autocast<zp::Fp16>>>(
      settings, [&]<class Policy>(Policy) {
        sequence_parallel ? use.template operator()<Policy, SequenceParallel>()
                          : use.template operator()<Policy, TensorParallel>();
      });
}

}  // namespace train
