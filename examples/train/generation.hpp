#pragma once

// --generate: continues each line of token ids on standard input. examples/chat.py drives it.

#include <algorithm>
#include <string>
#include <vector>

#include "console.hpp"
#include "trainee.hpp"
#include "weights.hpp"

namespace train {

/// The first rank's next line that is not blank, on every rank. It is empty once the input has
/// ended. The ranks meet often while a person types, so that waiting passes no deadline.
template <zp::Backend B>
std::vector<zp::Token> next_prompt(const Job& job, zp::Rank<B>& rank) {
  while (true) {
    std::string line;
    rank.all_or_none("reading a prompt", [&] {
      if (rank.index() == 0) line = read_line(100).value_or("\n");
    });
    line = rank.first_text(line, "a prompt");
    std::vector<zp::Token> prompt = job.prompt_in(line);
    if (line.empty() || !prompt.empty()) return prompt;
  }
}

template <class Policy, class Model, zp::Backend B>
int generate_on_rank(const Job& job, zp::Rank<B>& rank) {
  zp::EngineOptions frozen = job.settings.options;
  frozen.frozen = {"*"};  // Such weights need no gradients and no master copy.
  auto model = zp::parallelize_model<Policy, Model>(rank, frozen, job);
  load_weights<B>(job, model);

  zp::GenerationOptions options = *job.flags.generation;
  options.seed = job.flags.seed;
  if (rank.index() == 0)
    options.on_token = [](Index, zp::Token token) { print(zp::detail::concat(token, " ")); };
  const auto forward = [](const auto& trainee, const auto& tokens) {
    return trainee.logits(tokens);
  };
  for (auto prompt = next_prompt(job, rank); !prompt.empty(); prompt = next_prompt(job, rank)) {
    options.max_new_tokens =
        job.model.room_after(std::ssize(prompt), job.flags.generation->max_new_tokens);
    options.min_new_tokens = std::min(job.flags.generation->min_new_tokens, options.max_new_tokens);
    const zp::TokenRows rows(rank.index(zp::Axis::dp) == 0 ? 1 : 0, prompt);
    zp::generate(model, rows, options, forward);
    if (rank.index() == 0) print("\n");
    ++options.seed;
  }
  return 0;
}

}  // namespace train
