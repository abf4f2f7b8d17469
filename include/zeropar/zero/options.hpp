#pragma once

#include <algorithm>
#include <numeric>
#include <optional>
#include <string>

#include "zeropar/comm/rank.hpp"

namespace zeropar {

/// A folder on a fast disk for each kind of offloaded state. If a path is empty, that state is
/// offloaded to host memory.
struct OffloadPaths {
  std::string optimizer{}, parameters{}, gradients{};
};

/// These options tune how ZeRO trades memory against communication and overlap. Sizes are counts of
/// elements. Only the dtypes change the results.
///
/// A unit is a set of parameters that ZeRO gathers and reduces together, such as one block of
/// `Blocks`. The replicas are the dp * cp ranks that train the same weights.
struct ZeroOptions {
  /// Finished units are queued until they hold this many gradient elements, and are then reduced in
  /// one launch. A unit is never split. The default is the size of an average unit.
  std::optional<Index> reduce_bucket{};
  /// Stage 3 prefetches upcoming units until this many weights are in flight; 0 turns that off. The
  /// default is the size of an average unit, or 0 without `overlap`.
  std::optional<Index> prefetch{};
  /// Whether reductions and gathers run on the side stream, overlapped with computation. The
  /// default is true on a GPU, unless the rank is attached to another program's communicator. On
  /// the CPU, overlap would compete for the same cores and only use more memory.
  std::optional<bool> overlap{};
  /// State is sharded within each group of this many consecutive replicas, and replicated across
  /// the groups (hybrid sharding). The default is one group of all replicas.
  std::optional<int> shard_size{};
  /// Stage 3 keeps a second partition of the weights within each group of this many consecutive
  /// replicas. Only a step's first gather of a unit then leaves the group. 1 turns this off.
  int secondary_size = 1;

  /// Stages 1 and 2 all-gather the updated weights in buckets of this many elements. By default
  /// each flat buffer of a unit is gathered in its own launch.
  std::optional<Index> gather_bucket{};
  /// If false, stages 1 to 3 all-reduce the gradients instead, which moves twice as much data.
  bool reduce_scatter = true;
  /// The optimizer updates at most this many elements at a time, which bounds its working memory.
  Index sub_group = Index{1} << 24;

  /// The next four options apply to stage 3. Tensors of at most `persistence_threshold` elements
  /// stay gathered, until their total size reaches `persistence_limit`.
  Index persistence_threshold = 0;
  std::optional<Index> persistence_limit{};
  /// Prefetching and keeping units for reuse stop once this many weights are gathered. The default
  /// is three quarters of the model, or all of it if `prefetch` or `reuse_distance` is set.
  std::optional<Index> live_limit{};
  /// A unit stays gathered if fewer than this many weights are used before it is needed again.
  Index reuse_distance = 0;

  /// Gradients accumulate over micro-batches in `gradient_dtype`, and are reduced across replicas
  /// in `reduce_dtype`.
  DType gradient_dtype = DType::fp32;
  DType reduce_dtype = DType::fp32;

  /// `offload_optimizer` moves the master weights, the optimizer state and the update to the host
  /// (stages 1 to 3). `offload_parameters` moves each rank's shard of the weights there (stage 3).
  /// On the CPU back end they have no effect, unless `offload_paths` puts the state on a disk.
  bool offload_optimizer = false;
  bool offload_parameters = false;
  /// Whether the host buffers of transfers are pinned, so that the transfers can overlap.
  bool pin_memory = true;
  /// Moves each rank's shard of the gradients to the host (stages 2 and 3).
  bool offload_gradients = false;
  OffloadPaths offload_paths{};
  /// The dtype of the optimizer's moments: fp32, or bf16 with stochastic rounding.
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

  /// Returns the groups for expert weights, which have fewer replicas. Each size shrinks to its
  /// greatest common divisor with that number of replicas.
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
