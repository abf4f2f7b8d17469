// All that is compiled for each policy and plan.

#include "../train/trainee.hpp"
#include "answer.hpp"

void plan::take_steps(const Question& question, const zp::LayoutChoice& choice,
                      zp::Rank<zp::Meta>& rank) {
  const Index rows = choice.micro_batch * choice.micro_batches;
  constexpr Index most = Index{1} << 26;
  zp::detail::require(rows <= most / question.flags.seq, rows, " samples of ", question.flags.seq,
                      " tokens exceed the limit of ", most, " tokens per rank and step");
  const zp::HostTensor<zp::Token> zeros({rows, question.flags.seq});
  const zp::PackedTokens batch{zeros, zeros, zeros};
  train::select_types(
      question.settings, question.splits_sequence(choice), [&]<class Policy, class Model>() {
        auto engine =
            zp::parallelize<Policy, Model>(rank, question.settings.optimizer,
                                           choice.applied_to(question.settings.options), question);
        for (int step = 0; step < (choice.zero_stage == 3 ? 2 : 1); ++step)
          engine.step(batch, train::NextTokenLoss{});
      });
}
