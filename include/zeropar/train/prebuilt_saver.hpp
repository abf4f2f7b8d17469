#pragma once

#include <memory>
#include <string>
#include <vector>

#include "zeropar/hosted/prebuilt.hpp"
#include "zeropar/train/checkpoint_saver.hpp"

namespace zeropar {

/// The `CheckpointSaver` of a `PrebuiltRank`. It has the same members as the primary template.
template <>
class CheckpointSaver<PrebuiltCuda> {
 public:
  CheckpointSaver(PrebuiltRank& rank, const std::string& folder, const SaveOptions& options = {});

  template <class Model>
  void save(Model& model, const RunPosition& position, Save kind = Save::regular) {
    save_state(detail::StateAccess::of(model), position, kind);
  }
  template <class Model>
  std::string last_good(Model& model) {
    return last_good_of(detail::StateAccess::of(model));
  }
  void confirm();
  bool ready();
  const std::string& wait();
  void wait_for_copies();
  std::vector<std::string> failed_copies();

 private:
  void save_state(PrebuiltOptimizer& optimizer, const RunPosition& position, Save kind);
  std::string last_good_of(PrebuiltOptimizer& optimizer);

  struct Parts;
  std::shared_ptr<Parts> parts_;
};

/// This guide deduces that saver from a `PrebuiltRank`.
CheckpointSaver(PrebuiltRank&, const std::string&, const SaveOptions& = {})
    -> CheckpointSaver<PrebuiltCuda>;

}  // namespace zeropar
