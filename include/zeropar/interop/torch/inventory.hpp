#pragma once

// A module's parameters, and the units in which they are gathered.

#include <torch/nn/module.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "zeropar/hosted/parameter.hpp"
#include "zeropar/interop/torch/gathered.hpp"

namespace zeropar::detail {

inline BorrowedParameter borrowed(const std::string& name, const torch::Tensor& tensor,
                                  const std::string& block) {
  const torch::ScalarType type = tensor.scalar_type();
  require(type == torch::kFloat || type == torch::kBFloat16 || type == torch::kHalf, name, " is ",
          c10::toString(type), ", not fp32, bf16 or fp16");
  require(tensor.is_contiguous(), name, " is not contiguous");
  Shape shape;
  for (const std::int64_t extent : tensor.sizes()) shape.push_back(extent);
  return {.name = name,
          .weights = tensor.data_ptr(),
          .dtype = type == torch::kFloat  ? DType::fp32
                   : type == torch::kHalf ? DType::fp16
                                          : DType::bf16,
          .shape = shape,
          .block = block,
          .trainable = tensor.requires_grad()};
}

struct ModuleParameter {
  std::string name;
  torch::Tensor tensor;
  bool trainable = tensor.requires_grad();  // when the optimizer was made
};

struct ModuleUnit {
  std::string block;
  GatherPoint* wrapper = nullptr;  // Without one, its weights stay whole.
  std::vector<ModuleParameter> parameters{};
};

/// A tensor that several modules register counts once, since autograd sums its gradients.
class ModuleInventory {
 public:
  explicit ModuleInventory(torch::nn::Module& module) { add(module, "", {}); }

  /// Below stage 3, each layer is a unit.
  std::vector<ModuleUnit> by_layer() const {
    std::vector<ModuleUnit> units;
    for (const Found& found : found_) {
      const std::string& name = found.parameter.name;
      const std::string layer = name.substr(0, name.rfind('.'));
      if (units.empty() || units.back().block != layer) units.push_back({layer});
      units.back().parameters.push_back(found.parameter);
    }
    return units;
  }

  /// A parameter belongs to the innermost wrapper around all modules that register it. Those with
  /// none come first, because they include the embeddings, whose gradients are the last to arrive.
  std::vector<ModuleUnit> by_wrapper() const {
    std::vector<ModuleUnit> units{{"the unwrapped parameters"},
                                  {"the frozen unwrapped parameters"}};
    for (const Found& found : found_) {
      auto unit = units.begin() + (found.parameter.trainable ? 0 : 1);
      if (!found.around.empty()) {
        GatherPoint* wrapper = found.around.back();
        unit = std::ranges::find(units, wrapper, &ModuleUnit::wrapper);
        if (unit == units.end()) unit = units.insert(unit, {paths_.at(wrapper), wrapper});
      }
      unit->parameters.push_back(found.parameter);
    }
    require(units.size() > 2,
            "stage 3 needs submodules that are wrapped in zeropar::Gathered, and this module has "
            "none with parameters of their own; wrap its blocks, or use stage 2");
    std::erase_if(units, [](const ModuleUnit& unit) { return unit.parameters.empty(); });
    return units;
  }

 private:
  struct Found {
    ModuleParameter parameter;
    std::vector<GatherPoint*> around;  // outermost first
  };

  void add(torch::nn::Module& module, const std::string& path, std::vector<GatherPoint*> around) {
    if (auto* wrapper = dynamic_cast<GatherPoint*>(&module)) {
      around.push_back(wrapper);
      paths_.try_emplace(wrapper, path.empty() ? "the whole module" : path);
    }
    const std::string prefix = path.empty() ? "" : path + ".";
    for (const auto& item : module.named_parameters(false)) {
      const torch::Tensor& tensor = item.value();
      if (!tensor.defined() || tensor.numel() == 0) continue;
      const auto [place, is_new] = places_.try_emplace(tensor.unsafeGetTensorImpl(), found_.size());
      if (is_new) found_.push_back({{prefix + item.key(), tensor}, around});
      std::erase_if(found_[place->second].around,
                    [&](GatherPoint* wrapper) { return std::ranges::count(around, wrapper) == 0; });
    }
    for (const auto& child : module.named_children())
      add(*child.value(), prefix + child.key(), around);
  }

  std::vector<Found> found_;
  std::map<const void*, std::size_t> places_;
  std::map<GatherPoint*, std::string> paths_;
};

}  // namespace zeropar::detail
