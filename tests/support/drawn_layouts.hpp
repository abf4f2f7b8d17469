#pragma once

// Random layouts of up to 16 ranks, for models of `drawn_layers` layers.

#include <cstdlib>
#include <random>

#include "support/runs.hpp"

namespace test {

inline constexpr int drawn_layers = 8;

struct Drawn {
  Layout layout;
  bool sequence_parallel;
  bool documents;

  /// What it exercises, for the failure message and for counting.
  std::vector<std::string> features() const {
    const zp::EngineOptions& options = layout.options;
    const zp::Mesh& mesh = layout.mesh;
    std::vector<std::string> all{concat("recompute ", *options.recompute.region)};
    if (mesh.dp * mesh.cp > 1)
      all.push_back(concat("ZeRO-", layout.stage, mesh.pp > 1 ? " piped" : ""));
    if (mesh.pp > 1) all.push_back(to_string(*options.pipeline.schedule));
    if (mesh.cp > 1) all.push_back(to_string(options.context));
    if (mesh.tp > 1) all.emplace_back(sequence_parallel ? "sequence parallel" : "tensor parallel");
    if (!options.zero.offload_paths.optimizer.empty()) all.emplace_back("on disk");
    if (options.zero.shard_size) all.emplace_back("hybrid");
    if (options.zero.secondary_size > 1) all.emplace_back("secondary");
    if (documents)
      all.push_back(concat("documents", mesh.cp > 1 ? " by " + to_string(options.context) : ""));
    if (documents && mesh.pp > 1) all.emplace_back("documents piped");
    return all;
  }
};

inline Drawn draw(unsigned seed) {
  std::mt19937 generator(seed);
  const auto below = [&](std::size_t count) { return generator() % count; };
  const auto one_of = [&]<class T>(std::initializer_list<T> values) {
    return values.begin()[below(values.size())];
  };
  Layout layout;
  zp::Mesh& mesh = layout.mesh;
  do {
    mesh = {one_of({1, 2, 2, 3, 4}), one_of({1, 2, 2, 4}), one_of({1, 2, 2, 3, 4}),
            one_of({1, 2, 2, 4})};
  } while (mesh.size() > 16 || mesh.size() == 1);
  for (std::size_t i = 1; i < mesh.order.size(); ++i)
    std::swap(mesh.order[i], mesh.order[below(i + 1)]);
  layout.stage = one_of({0, 1, 2, 3, 3});
  layout.micro_batches = one_of({1, 2, 3, 4, 5});

  zp::EngineOptions& options = layout.options;
  options.clip = 1.0F;
  options.pipeline.schedule = all_schedules[below(all_schedules.size())];
  if (mesh.tp * mesh.cp <= 4 && below(3) > 0) options.context = zp::ContextMode::all_to_all;
  options.recompute.region =
      one_of({zp::Region::none, zp::Region::core_attn, zp::Region::full_attn, zp::Region::full});
  if (below(3) == 0) options.recompute.exempt = {concat("model.layers.", below(drawn_layers))};
  options.zero.overlap = below(4) > 0;
  if (below(3) == 0) options.zero.reduce_bucket = one_of({1, 3000, 1'000'000});
  const int replicas = mesh.dp * mesh.cp;
  if (replicas % 2 == 0 && replicas > 2 && layout.stage > 0) {
    if (layout.stage == 3 && below(2) == 0) {
      options.zero.secondary_size = 2;
    } else if (below(2) == 0) {
      options.zero.shard_size = one_of({2, replicas / 2});
    }
  }
  return {layout, below(2) == 0, below(2) == 0};
}

/// ZEROPAR_LAYOUTS sets it.
inline unsigned layouts_to_draw(unsigned usual) {
  const char* asked = std::getenv("ZEROPAR_LAYOUTS");
  return asked != nullptr ? static_cast<unsigned>(std::stoul(asked)) : usual;
}

}  // namespace test
