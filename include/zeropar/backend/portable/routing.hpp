#pragma once

// These kernels decide which experts each token goes to. They work on full sequences, so the
// routing is the same in every layout.

#include "zeropar/backend/noise.hpp"
#include "zeropar/backend/portable/ids.hpp"

namespace zeropar {

/// The rule by which a token chooses its experts.
enum class Gate : std::uint8_t {
  naive,        // the top k, weighted by their logits
  switch_top1,  // the top one, weighted by its probability
  gshard,       // the top two, weighted by their logits; the second is dropped at random
  softmax,      // the top k, weighted by their probabilities, as in Mixtral and Qwen3
};

namespace detail::kernels {

struct Choice {
  std::int32_t expert;
  std::int32_t wanted;  // 0 if it was dropped at random, though it still takes up capacity
  float weight;
};

/// What one sample asks of one expert.
struct Load {
  std::int32_t asked, admitted;
  std::int32_t sent;       // of the held tokens
  std::int32_t first_row;  // of those, among all that this rank sends
  float balance;           // the factor of this expert's probabilities in the balance loss
};

struct Routing {
  Gate gate;
  HeldPositions at;
  Index experts, top_k;
  Index capacity;             // of one expert, for one sample
  float* probabilities;       // [samples, sequence, experts]
  Choice* choices;            // [samples, sequence, top_k]
  Load* loads;                // [samples, experts]
  RowNumber* rows;            // [samples, held, top_k]: where each choice is sent
  float* weights;             // the same shape
  bool renormalizes = false;  // the softmax gate's weights of a token add up to 1

  ZEROPAR_HOST_DEVICE Index held_tokens() const { return at.samples * at.held; }
  /// A held token's place among all.
  ZEROPAR_HOST_DEVICE Index whole(Index token) const {
    return (token / at.held * at.sequence) + at.map.global(token % at.held);
  }
  ZEROPAR_HOST_DEVICE const Load* loads_of(Index token) const {
    return loads + (token / at.held * experts);
  }
  ZEROPAR_HOST_DEVICE float balance_of(Index token) const {
    float sum = 0.0F;
    for (Index e = 0; e < experts; ++e)
      sum += loads_of(token)[e].balance * probabilities[(whole(token) * experts) + e];
    return sum;
  }
};

/// Fills `probabilities` and `choices`. Of equal logits the first wins.
struct ChooseExperts : PerItem {
  static constexpr Index grain = 128;
  Routing r;
  const float* logits;  // [samples, sequence, experts]
  Noise noise;

  Index items() const { return r.at.samples * r.at.sequence; }
  ZEROPAR_HOST_DEVICE void operator()(Index token) const {
    const ElementMask mask(ElementMask::source(noise), token / r.at.sequence,
                           token % r.at.sequence);
    const auto uniform = [&](Index i) { return (static_cast<float>(mask.draw(i)) + 0.5F) / 65536; };
    const bool noisy = noise.threshold != 0;
    float* z = r.probabilities + (token * r.experts);
    for (Index e = 0; e < r.experts; ++e) {
      z[e] = logits[(token * r.experts) + e];
      if (noisy && r.gate == Gate::switch_top1) z[e] += 0.9F + (0.2F * uniform(e));
    }
    Choice* chosen = r.choices + (token * r.top_k);
    for (Index k = 0; k < r.top_k; ++k) {
      const std::int32_t best = best_of(z, chosen, k);
      const bool dropped = noisy && r.gate == Gate::gshard && k == 1 && 2 * z[best] < uniform(0);
      chosen[k] = {best, dropped ? 0 : 1, z[best]};
    }
    const float top = chosen[0].weight;
    float sum = 0.0F;
    for (Index e = 0; e < r.experts; ++e) sum += z[e] = expf(z[e] - top);
    for (Index e = 0; e < r.experts; ++e) z[e] /= sum;
    if (r.gate != Gate::switch_top1 && r.gate != Gate::softmax) return;
    float together = 0.0F;
    for (Index k = 0; k < r.top_k; ++k) together += chosen[k].weight = z[chosen[k].expert];
    for (Index k = 0; r.renormalizes && k < r.top_k; ++k) chosen[k].weight /= together;
  }

  ZEROPAR_HOST_DEVICE std::int32_t best_of(const float* z, const Choice* taken, Index count) const {
    std::int32_t best = -1;
    for (std::int32_t e = 0; e < r.experts; ++e) {
      if (best >= 0 && !(z[e] > z[best])) continue;
      bool free = true;
      for (Index k = 0; k < count; ++k) free = free && taken[k].expert != e;
      if (free) best = e;
    }
    return best;
  }

  KernelCost cost() const { return passes<float>(items() * r.experts, 2, 1); }
};

/// Admits a sample's tokens to an expert in the order of their positions. It leaves `rows` counted
/// within each load.
struct AdmitTokens : Scans {
  static constexpr Index grain = 1;
  Routing r;

  Index items() const { return r.at.samples * r.experts; }
  ZEROPAR_HOST_DEVICE void operator()(Index item) const { scan(item, Alone{}); }

  template <class Team>
  ZEROPAR_HOST_DEVICE void scan(Index item, Team team) const {
    const Index sample = item / r.experts;
    Load load{};
    for (Index first = 0; first < r.at.sequence; first += Team::size) {
      const Index position = first + team.member();
      const Choice* chosen = r.choices + (((sample * r.at.sequence) + position) * r.top_k);
      const Index k = position < r.at.sequence ? place_of(item % r.experts, chosen) : -1;
      const Index token = k >= 0 ? r.at.token(sample, position) : -1;
      const Count asking = team.count(k >= 0);
      const bool sends =
          token >= 0 && load.asked + asking.before < r.capacity && chosen[k].wanted != 0;
      const Count sending = team.count(sends);
      if (token >= 0) {
        r.rows[(token * r.top_k) + k] = sends ? load.sent + sending.before + 1 : 0;
        r.weights[(token * r.top_k) + k] = chosen[k].weight;
      }
      load.asked += asking.all;
      load.sent += sending.all;
    }
    load.admitted = load.asked < r.capacity ? load.asked : static_cast<std::int32_t>(r.capacity);
    if (team.member() == 0) r.loads[item] = load;
  }

  /// Among one token's choices, or -1.
  ZEROPAR_HOST_DEVICE Index place_of(Index expert, const Choice* chosen) const {
    for (Index k = 0; k < r.top_k; ++k) {
      if (chosen[k].expert == expert) return k;
    }
    return -1;
  }

  KernelCost cost() const { return passes<Choice>(items() * r.at.sequence * r.top_k, 1); }
};

/// Lays the loads end to end, expert by expert, each in `slots` rows or, if that is 0, in as many
/// as it sends.
struct PlaceLoads : Serial {
  Routing r;
  Index slots;
  Index* counts;  // [experts]: their rows

  ZEROPAR_HOST_DEVICE void operator()() const {
    Index row = 0;
    for (Index e = 0; e < r.experts; ++e) {
      const Index first = row;
      for (Index sample = 0; sample < r.at.samples; ++sample) {
        Load& load = r.loads[(sample * r.experts) + e];
        load.first_row = static_cast<std::int32_t>(row);
        row += slots > 0 ? slots : load.sent;
      }
      counts[e] = row - first;
    }
    if (r.gate == Gate::softmax) return;
    for (Index sample = 0; sample < r.at.samples; ++sample) weigh(r.loads + (sample * r.experts));
  }

  ZEROPAR_HOST_DEVICE void weigh(Load* loads) const {
    const bool by_admitted = r.gate == Gate::switch_top1;
    Index admitted = 0;
    for (Index e = 0; e < r.experts; ++e) admitted += loads[e].admitted;
    const auto tokens = static_cast<float>(by_admitted ? admitted : r.at.sequence);
    for (Index e = 0; e < r.experts; ++e) {
      const Index share = r.experts * (by_admitted ? loads[e].admitted : loads[e].asked);
      loads[e].balance = static_cast<float>(share) / (tokens * tokens);
    }
  }
};

/// Completes `rows`, and fills the tables of the way back, which must have been cleared.
struct PlaceTokens : PerItem {
  Routing r;
  RowNumber* token_of;  // by row
  float* weight_of;

  Index items() const { return r.held_tokens() * r.top_k; }
  ZEROPAR_HOST_DEVICE void operator()(Index own) const {
    if (r.rows[own] == 0) return;
    const Index token = own / r.top_k;
    const Choice choice = r.choices[(r.whole(token) * r.top_k) + (own % r.top_k)];
    r.rows[own] += r.loads_of(token)[choice.expert].first_row;
    token_of[r.rows[own] - 1] = static_cast<RowNumber>(token + 1);
    weight_of[r.rows[own] - 1] = choice.weight;
  }

  KernelCost cost() const { return passes<float>(items(), 4); }
};

/// terms[held tokens], whose sum over a whole sample is its balance loss.
struct BalanceTerms : PerItem {
  Routing r;
  float* terms;

  Index items() const { return r.held_tokens(); }
  ZEROPAR_HOST_DEVICE void operator()(Index token) const { terms[token] = r.balance_of(token); }

  KernelCost cost() const { return passes<float>(items() * r.experts, 1); }
};

/// counts[held tokens]: how many of each one's choices found their expert full.
struct CountDropped : PerItem {
  Routing r;
  float* counts;

  Index items() const { return r.held_tokens(); }
  ZEROPAR_HOST_DEVICE void operator()(Index token) const {
    counts[token] = 0.0F;
    for (Index k = 0; k < r.top_k; ++k) {
      const bool wanted = r.choices[(r.whole(token) * r.top_k) + k].wanted != 0;
      if (wanted && r.rows[(token * r.top_k) + k] == 0) counts[token] += 1.0F;
    }
  }

  KernelCost cost() const { return passes<float>(items() * r.top_k, 2); }
};

/// shares[samples, experts]: how often a sample chose each expert, per token. peaks[samples]: the
/// most that it asks of one expert, as a multiple of an even load, times `counted`.
struct MeasureLoads : PerItem {
  Routing r;
  float* shares;
  float* peaks;
  float counted;

  Index items() const { return r.at.samples; }
  ZEROPAR_HOST_DEVICE void operator()(Index sample) const {
    float most = 0.0F;
    for (Index at = sample * r.experts; at < (sample + 1) * r.experts; ++at) {
      shares[at] = static_cast<float>(r.loads[at].asked) / static_cast<float>(r.at.sequence);
      most = fmaxf(most, shares[at]);
    }
    peaks[sample] = counted * most * static_cast<float>(r.experts) / static_cast<float>(r.top_k);
  }

  KernelCost cost() const { return passes<Load>(items() * r.experts, 1); }
};

/// dlogits[held tokens, experts], from those of these gradients that are not null.
struct GateBackward : PerItem {
  static constexpr Index grain = 256;
  Routing r;
  float* dlogits;
  const float* dweights;
  const float* dbalance;
  const float* dmeans = nullptr;  // [samples, experts], of the probabilities' means
  float balance_part = 1.0F;      // of the last two, that this rank answers for

  Index items() const { return r.held_tokens(); }
  ZEROPAR_HOST_DEVICE void operator()(Index token) const {
    const float* p = r.probabilities + (r.whole(token) * r.experts);
    float* dz = dlogits + (token * r.experts);
    float mean = 0.0F;
    for (Index e = 0; e < r.experts; ++e) mean += p[e] * (dz[e] = pull_on(token, e));
    for (Index e = 0; e < r.experts; ++e) dz[e] = balance_part * p[e] * (dz[e] - mean);
    if (dweights != nullptr) add_choices(token, p, dz);
  }

  /// The balance loss's gradient for one probability.
  ZEROPAR_HOST_DEVICE float pull_on(Index token, Index e) const {
    if (dbalance != nullptr) return *dbalance * r.loads_of(token)[e].balance;
    if (dmeans == nullptr) return 0.0F;
    return dmeans[(token / r.at.held * r.experts) + e] / static_cast<float>(r.at.sequence);
  }

  /// Renormalised weights are a softmax over the chosen logits alone.
  ZEROPAR_HOST_DEVICE void add_choices(Index token, const float* p, float* dz) const {
    const Choice* chosen = r.choices + (r.whole(token) * r.top_k);
    const bool by_logits = r.gate == Gate::naive || r.gate == Gate::gshard;
    float together = 0.0F;
    for (Index k = 0; k < r.top_k; ++k) {
      const float pull = dweights[(token * r.top_k) + k] * (by_logits ? 1.0F : chosen[k].weight);
      dz[chosen[k].expert] += pull;
      together += pull;
    }
    if (r.renormalizes) {
      for (Index k = 0; k < r.top_k; ++k) dz[chosen[k].expert] -= together * chosen[k].weight;
    } else if (!by_logits) {
      for (Index e = 0; e < r.experts; ++e) dz[e] -= together * p[e];
    }
  }

  KernelCost cost() const { return passes<float>(items() * r.experts, 2); }
};

}  // namespace detail::kernels
}  // namespace zeropar
