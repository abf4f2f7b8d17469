#pragma once

#include <algorithm>
#include <numeric>
#include <optional>
#include <string>

#include "zeropar/comm/rank.hpp"

namespace zeropar {

/// A folder on a fast disk for each kind of offloaded state. A kind with none stays in host memory.
struct OffloadPaths {
  std::string optimizer{}, parameters{}, gradients{};
};

/// How ZeRO trades memory for traffic and overlap. Sizes count elements; only the dtypes change
/// the results.
struct ZeroOptions {
  /// Finished units wait until they hold this many gradients, and are then reduced in one launch.
  /// A unit is never split. The default is the size of an average unit.
  std::optional<Index> reduce_bucket{};
  /// Stage 3 gathers the units that come next until this many weights are on their way; 0 is off.
  /// The default is the size of an average unit, or 0 without `overlap`.
  std::optional<Index> prefetch{};
  /// Whether reductions and gathers run beside the computation, on the side stream. By default they
  /// do on a GPU. On the CPU they would take the same cores, and only hold more memory.
  std::optional<bool> overlap{};
  /// Shards within each run of this many replicas, and copies across the runs. The default is all
  /// dp * cp of them.
  std::optional<int> shard_size{};
  /// Stage 3 keeps a second partition of the weights within each run of this many replicas, so that
  /// only a step's first gather of a unit leaves the run. 1 is off.
  int secondary_size = 1;

  /// Stages 1 and 2 gather updated weights in launches of this many. The default is one flat each.
  std::optional<Index> gather_bucket{};
  /// Without it, stages 1 to 3 all-reduce gradients, which moves twice as much.
  bool reduce_scatter = true;
  /// The update takes pieces of at most this many, which bounds its working memory.
  Index sub_group = Index{1} << 24;

  // Stage 3.
  /// Tensors of at most this many elements stay gathered, until they total `persistence_limit`.
  Index persistence_threshold = 0;
  std::optional<Index> persistence_limit{};
  /// Gathering ahead and keeping for reuse stop at this many gathered weights. The default is three
  /// quarters of the model, or all of it if `prefetch` or `reuse_distance` is set.
  std::optional<Index> live_limit{};
  /// A unit stays gathered if fewer than this many weights are used before it is needed again.
  Index reuse_distance = 0;

  /// In which gradients add up over micro-batches, and in which they travel between replicas.
  DType gradient_dtype = DType::fp32;
  DType reduce_dtype = DType::fp32;

  /// Master weights, optimizer state and the update move to the host (stages 1 to 3). So can each
  /// rank's shard of the weights (stage 3). On the CPU back end these change nothing, unless
  /// `offload_paths` puts the state on a disk.
  bool offload_optimizer = false;
  bool offload_parameters = false;
  /// Whether the host memory that copies read and write is pinned, so that they overlap.
  bool pin_memory = true;
  /// Each rank's shard of the gradients moves too (stages 2 and 3).
  bool offload_gradients = false;
  OffloadPaths offload_paths{};
  /// Of the optimizer's moments: fp32, or bf16 with stochastic rounding.
  DType state_dtype = DType::fp32;
};

namespace detail {

inline bool offloads(const ZeroOptions& options) {
  return options.offload_optimizer || options.offload_parameters || options.offload_gradients;
}

inline void validate(const ZeroOptions& options, int stage) {
  const auto not_negative = [](std::optional<Index> size, const char* name) {
    require(size.value_or(0) >= 0, "ZeroOptions: ", name, " cannot be negative, but is ",
            size.value_or(0));
  };
  not_negative(options.reduce_bucket, "reduce_bucket");
  not_negative(options.prefetch, "prefetch");
  not_negative(options.gather_bucket, "gather_bucket");
  not_negative(options.persistence_threshold, "persistence_threshold");
  not_negative(options.persistence_limit, "persistence_limit");
  not_negative(options.live_limit, "live_limit");
  not_negative(options.reuse_distance, "reuse_distance");
  require(options.sub_group > 0, "ZeroOptions: sub_group must be positive, not ",
          options.sub_group);
  require(options.gradient_dtype == options.reduce_dtype || options.gradient_dtype == DType::fp32 ||
              options.reduce_dtype == DType::fp32,
          "ZeroOptions: gradients in ", options.gradient_dtype, " cannot be reduced in ",
          options.reduce_dtype, "; use the same dtype, or fp32 for one of them");
  require(stage > 0 || !options.shard_size,
          "ZeroOptions: shard_size is set, but stage 0 shards nothing; use stage 1, 2 or 3");
  require(stage > 0 || !options.offload_optimizer,
          "offloading the optimizer needs ZeRO stage 1, 2 or 3, not 0");
  require(stage == 3 || options.secondary_size == 1,
          "ZeroOptions: secondary_size is for stage 3, not stage ", stage);
  require(stage == 3 || !options.offload_parameters,
          "offloading the parameters needs ZeRO stage 3, not ", stage);
  require(stage >= 2 || !options.offload_gradients,
          "offloading the gradients needs ZeRO stage 2 or 3, not ", stage);
  const OffloadPaths& paths = options.offload_paths;
  require((options.offload_optimizer || paths.optimizer.empty()) &&
              (options.offload_parameters || paths.parameters.empty()) &&
              (options.offload_gradients || paths.gradients.empty()),
          "ZeroOptions: offload_paths has a folder for state that is not offloaded");
  require(options.state_dtype != DType::fp16,
          "ZeroOptions: the optimizer's moments cannot be in fp16, whose range is too small for "
          "squared gradients; use bf16");
}

/// The groups that ZeRO works in. Stage 0 is sharding over one rank.
struct Sharding {
  const Group& shards;
  const Group& copies;     // the ranks that own the same shard
  const Group& secondary;  // of one rank if there is no second partition

  /// Collective over the whole job.
  template <Backend B>
  static Sharding of(Rank<B>& rank, int stage, const ZeroOptions& options) {
    const int replicas = rank.groups().replicas().size();
    const int shards = stage == 0 ? 1 : options.shard_size.value_or(replicas);
    require_divisor("shard_size", shards, replicas, "replicas (dp * cp)");
    require_divisor("secondary_size", options.secondary_size, shards,
                    "ranks that share the weights");
    return within(rank, rank.groups().replicas(), shards, options.secondary_size);
  }

  /// The same for experts, which have fewer replicas: the nearest sizes that divide those.
  template <Backend B>
  Sharding for_experts(Rank<B>& rank) const {
    const Group& replicas = rank.groups().expert_replicas();
    const int size = std::gcd(shards.size(), replicas.size());
    return within(rank, replicas, size, std::gcd(secondary.size(), size));
  }

 private:
  template <Backend B>
  static Sharding within(Rank<B>& rank, const Group& replicas, int shards, int secondary) {
    Groups<B>& groups = rank.groups();
    return {groups.run_of(replicas, shards), groups.across_runs_of(replicas, shards),
            groups.run_of(replicas, secondary < shards ? secondary : 1)};
  }

  static void require_divisor(const char* name, int size, int total, const char* what) {
    if (size >= 1 && total % size == 0) return;
    int fitting = std::clamp(size, 1, total);
    while (total % fitting != 0) --fitting;
    fail("ZeroOptions: ", name, " is ", size, ", but must divide the ", total, " ", what, ", as ",
         fitting, " does");
  }
};

}  // namespace detail
}  // namespace zeropar
