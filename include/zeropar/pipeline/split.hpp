#pragma once

// Which chunk of a pipeline each block and parameter belongs to. A cut is a time in the model's
// construction: what was declared before it lies in earlier chunks.

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "zeropar/core/glob.hpp"
#include "zeropar/nn/model_description.hpp"
#include "zeropar/pipeline/options.hpp"

namespace zeropar::detail {

inline std::vector<Index> even_cuts(const ModelDescription& model,
                                    const std::vector<std::string>& dealt, int chunks) {
  require_matches(dealt, model.blocks(), "PipelineOptions: dealt", "block");
  std::vector<Index> ends;
  for (const BlockRecord& block : model.blocks()) {
    if (dealt.empty() || matches_any(dealt, block.name)) ends.push_back(block.time.end);
  }
  const Mesh& mesh = model.mesh();
  const Index own = chunks / mesh.pp;
  require(std::ssize(ends) >= chunks, "the model has ", ends.size(),
          " layers in Blocks, fewer than the ", own > 1 ? concat(chunks, " chunks of ") : "",
          mesh.pp, " pipeline stages; use the mesh ",
          mesh.narrowed(Axis::pp, [&](int pp) { return pp * own <= std::ssize(ends); }),
          own > 1 ? ", or fewer chunks per stage" : "");
  std::vector<Index> cuts;
  for (int chunk = 0; chunk + 1 < chunks; ++chunk) {
    cuts.push_back(ends[to_size(share_of(std::ssize(ends), chunks, chunk).end - 1)]);
  }
  return cuts;
}

inline Index cut_after(const ModelDescription& model, const std::string& layer) {
  Index end = -1;
  for (const ParameterUse& use : model.uses()) {
    const bool declares = end < 0 || use.time == end;  // and is no later tie to it
    if (declares && use.record->name.starts_with(layer + ".")) end = use.time + 1;
  }
  for (const BlockRecord& block : model.blocks()) {
    if (block.name == layer) return block.time.end;
    if (block.time.begin == end) return end;
  }
  fail("a pipeline cannot be split after \"", layer,
       "\", which is neither a block nor the layer declared just before one; ",
       model.blocks().empty() ? "the model has no Blocks"
                              : concat("blocks have names like ", model.blocks().front().name));
}

inline std::vector<Index> named_cuts(const ModelDescription& model,
                                     const std::vector<std::string>& layers, int chunks) {
  require(std::ssize(layers) == chunks - 1, chunks, " pipeline chunks need ", chunks - 1,
          " split points, but ", layers.size(), " are named");
  std::vector<Index> cuts;
  for (const std::string& layer : layers) {
    const Index cut = cut_after(model, layer);
    require(cuts.empty() || cut > cuts.back(), "the split point ", layer,
            " does not come after the one before it; name them in the model's order");
    cuts.push_back(cut);
  }
  return cuts;
}

/// Fills in the chunks and stages of all records, and numbers the units that `stage` holds.
inline void split_into_chunks(ModelDescription& model, const PipelineOptions& options, int chunks,
                              int stage) {
  if (chunks == 1) return;
  require_matches(options.shared, model.parameters(), "PipelineOptions: shared", "parameter");
  const std::vector<Index> cuts = options.split_after.empty()
                                      ? even_cuts(model, options.dealt, chunks)
                                      : named_cuts(model, options.split_after, chunks);
  const auto chunk_at = [&](Index time) {
    return static_cast<int>(std::upper_bound(cuts.begin(), cuts.end(), time) - cuts.begin());
  };
  for (BlockRecord& block : model.blocks()) {
    block.chunk = chunk_at(block.time.begin);
    block.next_chunk = chunk_at(block.time.end);
  }

  std::vector<std::set<int>> users(model.parameters().size());
  for (const ParameterUse& use : model.uses()) {
    users[to_size(use.record->index)].insert(chunk_at(use.time));
  }
  for (const ParameterRecord& record : model.parameters()) {
    std::set<int>& own = users[to_size(record.index)];
    if (!record.is_reference && matches_any(options.shared, record.name)) {
      for (int chunk = 0; chunk < chunks; ++chunk) own.insert(chunk);
    }
    if (record.reference != nullptr) users[to_size(record.reference->index)] = own;
  }
  // Parameters with different holders never share a unit, so a tied one lies alike on all of them.
  std::map<std::pair<int, std::vector<int>>, int> units;
  for (ParameterRecord& record : model.parameters()) {
    record.chunks.assign(users[to_size(record.index)].begin(), users[to_size(record.index)].end());
    std::set<int> stages;
    for (const int chunk : record.chunks) stages.insert(chunk % model.mesh().pp);
    record.stages.assign(stages.begin(), stages.end());
    record.on_every_stage = std::ssize(stages) == model.mesh().pp;
    record.held = record.held && stages.contains(stage);
    const auto next_unit = static_cast<int>(units.size());
    record.unit =
        record.held ? units.try_emplace({record.unit, record.chunks}, next_unit).first->second : -1;
  }
}

}  // namespace zeropar::detail
