#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "zeropar/models/sampling.hpp"
#include "zeropar/ops/attention/key_value_cache.hpp"

namespace zeropar {

/// The text generated for one prompt.
struct Continuation {
  std::vector<Token> tokens;  // including the end token, if there was one
  bool ended = false;
  /// The tokens' mean log-probability, after the penalties and before the temperature.
  double score = 0.0;
};

namespace detail {

using NextLogits = std::function<HostTensor<float>(KeyValueCache&, const TokenRows&)>;

template <Backend B>
void check_generation(Rank<B>& rank, const TokenRows& prompts, const GenerationOptions& o) {
  Agreement all;
  all.state("generating ", o.min_new_tokens, " to ", o.max_new_tokens, " tokens",
            o.early_finish ? " or up to the last row's end" : "");
  for (const Token end : o.end_ids()) all.state("the end token ", end);
  all.state("sampling at ", o.temperature, " from the top ", o.top_k, " and ", o.top_p,
            " with a penalty of ", o.repetition_penalty, " and the seed ", o.seed);
  rank.require_agreement(all);
  rank.all_or_none("checking the prompts", [&] {
    validate(o);
    for (std::size_t r = 0; r < prompts.size(); ++r) {
      require(!prompts[r].empty(), "generation: prompt ", r, " of rank ", rank.index(),
              " is empty; start it with the model's first token");
    }
  });
}

template <Backend B>
std::vector<Continuation> generate_with(Rank<B>& rank, TokenRows rows,
                                        const GenerationOptions& options,
                                        const NextLogits& next_logits) {
  const Group& dp = rank.groups().along(Axis::dp);
  std::vector<Index> counts;
  rank.gather_counts(dp, std::ssize(rows), counts, "the numbers of prompts");
  const Index first_row = std::accumulate(counts.begin(), counts.begin() + dp.index, Index{0});

  Index longest = 1;
  for (const std::vector<Token>& row : rows) longest = std::max(longest, std::ssize(row));
  KeyValueCache cache(longest + options.max_new_tokens - 1);  // the last token never runs
  const std::vector<Token> ends = options.end_ids();
  std::vector<Continuation> made(rows.size());
  for (Index step = 0; step < options.max_new_tokens; ++step) {
    HostTensor<float> logits = next_logits(cache, rows);
    const Index vocabulary = logits.shape()[1];
    Index open = 0;
    for (Index r = 0; r < std::ssize(rows); ++r) {
      Continuation& own = made[to_size(r)];
      if (own.ended) continue;
      const std::uint32_t bits = philox(options.seed, static_cast<std::uint64_t>(first_row + r),
                                        static_cast<std::uint64_t>(step))
                                     .x;
      const Sampled next = sample({logits.data() + (r * vocabulary), to_size(vocabulary)},
                                  rows[to_size(r)], step, options, (bits + 0.5) * 0x1p-32);
      own.tokens.push_back(next.token);
      own.score += (next.log_probability - own.score) / static_cast<double>(step + 1);
      own.ended = std::ranges::count(ends, next.token) > 0;
      if (options.on_token) options.on_token(r, next.token);
      if (own.ended) continue;
      rows[to_size(r)].push_back(next.token);
      ++open;
    }
    if (!options.early_finish || ends.empty()) continue;
    rank.gather_counts(dp, open, counts, "the rows that go on");
    if (std::accumulate(counts.begin(), counts.end(), Index{0}) == 0) break;
  }
  return made;
}

}  // namespace detail

/// Generates a continuation for each of this data-parallel rank's `prompts`, with a key/value
/// cache. The prompts may differ in length, and a rank may have none. Ranks that differ only in tp,
/// cp or pp must pass the same prompts.
///
/// `engine` is an `Engine` or a `ParallelModel` of any layout, and `forward(model, tokens)` returns
/// the logits. All ranks must call this together. Throws on an empty prompt or an invalid option.
template <class Sharded, class Forward>
std::vector<Continuation> generate(Sharded& engine, const TokenRows& prompts,
                                   const GenerationOptions& options, const Forward& forward) {
  detail::check_generation(engine.rank(), prompts, options);
  const auto next_logits = [&](KeyValueCache& cache, const TokenRows& rows) {
    return engine.next_logits(cache, rows, forward);
  };
  try {
    return detail::generate_with(engine.rank(), prompts, options, next_logits);
  } catch (...) {
    // Its peers may not have seen the cause, and would wait for it.
    if (engine.rank().mesh().size() > 1) engine.rank().abort(std::current_exception());
    throw;
  }
}

/// This overload gets the logits from `model(tokens)`.
template <class Sharded>
std::vector<Continuation> generate(Sharded& engine, const TokenRows& prompts,
                                   const GenerationOptions& options = {}) {
  return generate(engine, prompts, options,
                  [](const auto& model, const auto& tokens) { return model(tokens); });
}

}  // namespace zeropar
