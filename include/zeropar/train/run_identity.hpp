#pragma once

// How a model's history changes when it is saved and loaded.

#include <string>

#include "zeropar/io/checkpoint/lineage.hpp"
#include "zeropar/io/checkpoint/manifest.hpp"
#include "zeropar/nn/model_description.hpp"

namespace zeropar::detail {

/// Of the frozen parameters' names and dtypes, or nothing if there are none. It ends the id of
/// their values, because the same checkpoint gives other values in another dtype.
inline std::string frozen_signature(const ModelDescription& model) {
  std::string all;
  for (const ParameterRecord& record : model.parameters()) {
    if (!record.trainable) all += concat(record.name, " ", record.dtype, "\n");
  }
  return all.empty() ? all : "-" + checksum(all.data(), std::ssize(all));
}

inline void note_save(Lineage& lineage, const ModelDescription& model) {
  count_save(lineage);
  bool in_callers_memory = false;  // where they can change unseen
  for (const ParameterRecord& record : model.parameters())
    in_callers_memory = in_callers_memory || (!record.trainable && record.borrowed != nullptr);
  const std::string signature = frozen_signature(model);
  if (!signature.empty() && (lineage.frozen.empty() || in_callers_memory))
    lineage.frozen = random_id() + signature;
}

/// With `resumes` the model goes on with the checkpoint's run, and otherwise it starts another.
inline void note_load(Lineage& lineage, const ModelDescription& model, const Manifest& loaded,
                      bool resumes) {
  static_cast<History&>(lineage) = loaded.history;
  lineage.owns_last_leg = false;
  const std::string signature = frozen_signature(model);
  if (!signature.empty() && lineage.frozen.ends_with(signature)) {
    if (!resumes) lineage.legs.clear();
    return;
  }
  lineage.frozen.clear();
  if (!resumes) {
    lineage.legs.clear();
    lineage.start = {
        {"", concat("the checkpoint ", loaded.checksum, " at step ", loaded.position.step)}};
  }
  // What is frozen now may have been trained since the start.
  for (const ParameterRecord& record : model.parameters()) {
    const auto saved = loaded.parameters.find(record.name);
    if (resumes && !record.trainable && saved != loaded.parameters.end() && !saved->second.frozen)
      lineage.replace_frozen(record.name);
  }
}

}  // namespace zeropar::detail
