#pragma once

// The zero_optimization block of a DeepSpeed config.

#include <algorithm>
#include <optional>
#include <string>
#include <type_traits>

#include "zeropar/io/deepspeed/worksheet.hpp"
#include "zeropar/train/deepspeed/settings.hpp"

namespace zeropar::detail::ds {

/// Changes `zero`, which starts as the caller's.
class ZeroBlock {
 public:
  ZeroBlock(Worksheet& sheet, ZeroOptions& zero) : sheet_(sheet), zero_(zero) {}

  /// Returns the stage.
  int resolve(const deepspeed::Caller& caller) {
    const auto stage = static_cast<int>(
        sheet_.decide(path("stage"), Index{0}, caller.options.zero_stage.value_or(0)));
    sheet_.provide(need::sharding, stage > 0);
    sheet_.provide(need::stage_2, stage >= 2);
    sheet_.provide(need::stage_3, stage == 3);
    resolve_sizes(stage, caller.hidden_size);
    resolve_hybrid(stage, caller.mesh.dp * caller.mesh.cp);
    resolve_offload(stage);
    zero_.overlap =
        setting<bool>("overlap_comm", zero_.overlap, stage == 3, zero_.overlap.value_or(true));
    zero_.reduce_scatter = sheet_.decide(path("reduce_scatter"), true, zero_.reduce_scatter);
    return stage;
  }

 private:
  static std::string path(const char* name) { return concat("zero_optimization.", name); }

  /// One that is null, or absent with no file, stays `own`: perhaps for the engine to choose.
  template <class T = Index>
  std::optional<T> setting(const char* name, std::optional<std::type_identity_t<T>> own,
                           std::type_identity_t<T> usual,
                           std::optional<std::type_identity_t<T>> automatic = {}) {
    const std::string key = path(name);
    const bool absent = sheet_.find(key) == nullptr && !sheet_.is_auto(key);
    if (!sheet_.is_null(key) && (sheet_.has_file() || !absent))
      return sheet_.decide(key, usual, automatic);
    sheet_.write(key, own ? Json(*own) : Json());
    return own;
  }

  void resolve_sizes(int stage, std::optional<Index> hidden) {
    const auto by_model = [&](Index size) { return hidden ? std::optional(size) : std::nullopt; };
    const Index h = hidden.value_or(0);
    zero_.reduce_bucket =
        setting("reduce_bucket_size", zero_.reduce_bucket, 500'000'000, by_model(h * h));
    zero_.gather_bucket = setting("allgather_bucket_size", zero_.gather_bucket, 500'000'000);
    // DeepSpeed has sub-groups at stage 3 only, where 0 means one tensor each.
    const Index own_piece = zero_.sub_group;
    if (sheet_.given<Index>(path("sub_group_size")) == 0)
      sheet_.write(path("sub_group_size"), own_piece);
    zero_.sub_group = *setting("sub_group_size", own_piece, stage == 3 ? 1'000'000'000 : own_piece);
    if (stage < 3) return;

    zero_.prefetch = setting("stage3_prefetch_bucket_size", zero_.prefetch, 50'000'000,
                             by_model(h * h * 9 / 10));
    zero_.persistence_threshold = *setting("stage3_param_persistence_threshold",
                                           zero_.persistence_threshold, 100'000, by_model(10 * h));
    zero_.live_limit = setting("stage3_max_live_parameters", zero_.live_limit, 1'000'000'000);
    zero_.reuse_distance =
        *setting("stage3_max_reuse_distance", zero_.reuse_distance, 1'000'000'000);
    const std::string limit = path("stage3_model_persistence_threshold");
    if (sheet_.find(limit) != nullptr || zero_.persistence_limit)
      zero_.persistence_limit = sheet_.decide(limit, zero_.persistence_limit.value_or(0));
  }

  void resolve_hybrid(int stage, int replicas) {
    const std::string mics = path("mics_shard_size"), hpz = path("zero_hpz_partition_size");
    const auto run = static_cast<int>(sheet_.decide(mics, Index{zero_.shard_size.value_or(-1)}));
    const auto second = static_cast<int>(sheet_.decide(hpz, Index{zero_.secondary_size}));
    zero_.shard_size = stage > 0 && run > 0 ? std::optional(run) : std::nullopt;
    zero_.secondary_size = stage == 3 ? std::max(second, 1) : 1;
    const int shards = zero_.shard_size.value_or(replicas);
    require(replicas % shards == 0, sheet_.cite(mics), " must divide the ", replicas,
            " replicas (dp * cp)");
    zero_.secondary_size = std::min(zero_.secondary_size, shards);  // as DeepSpeed does
    require(shards % zero_.secondary_size == 0, sheet_.cite(hpz), " must divide the ", shards,
            " ranks that share the weights");
  }

  /// Sets `moves` and `folder`, which start as the caller's.
  void resolve_tier(const char* block, bool stage_can, bool& moves, std::string& folder) {
    const std::string device = path(block) + ".device", place = path(block) + ".nvme_path";
    const char* callers = folder.empty() ? "cpu" : "nvme";
    const std::string where = sheet_.decide<std::string>(device, "none", moves ? callers : "none");
    moves = where != "none" && stage_can;
    folder = moves && where == "nvme" ? sheet_.decide<std::string>(place, "", folder) : "";
    if (moves && where == "nvme" && folder.empty())
      sheet_.refuse(concat(sheet_.cite(device), " needs a folder in ", place));
    if (folder.empty()) sheet_.forget(place);
  }

  void resolve_offload(int stage) {
    OffloadPaths& paths = zero_.offload_paths;
    resolve_tier("offload_optimizer", stage > 0, zero_.offload_optimizer, paths.optimizer);
    resolve_tier("offload_param", stage == 3, zero_.offload_parameters, paths.parameters);
    resolve_tier("offload_gradient", stage >= 2, zero_.offload_gradients, paths.gradients);
    // DeepSpeed would fail on this block of ours.
    const std::string own = path("offload_gradient.device");
    if (sheet_.given<std::string>(own) == "none") sheet_.forget(own);
    sheet_.provide(need::optimizer_offload, zero_.offload_optimizer);

    // The engine has one setting for both, so a block that leaves it out follows the other.
    const std::string first = path("offload_optimizer.pin_memory");
    const std::string second = path("offload_param.pin_memory");
    if (zero_.offload_parameters)
      zero_.pin_memory = sheet_.given<bool>(second).value_or(zero_.pin_memory);
    if (zero_.offload_optimizer) zero_.pin_memory = sheet_.decide(first, zero_.pin_memory);
    if (!zero_.offload_parameters) return;
    if (sheet_.decide(second, zero_.pin_memory) != zero_.pin_memory) {
      sheet_.pass_over(second, concat("both offloads follow ", sheet_.cite(first)));
      sheet_.write(second, zero_.pin_memory);
    }
  }

  Worksheet& sheet_;
  ZeroOptions& zero_;
};

}  // namespace zeropar::detail::ds
