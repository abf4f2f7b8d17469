#pragma once

// This header holds the registry of model families that can be imported and exported.

#include <deque>
#include <string>
#include <utility>

#include "zeropar/huggingface/families/gemma3.hpp"
#include "zeropar/huggingface/families/llama.hpp"
#include "zeropar/huggingface/families/mistral.hpp"
#include "zeropar/huggingface/families/mixtral.hpp"
#include "zeropar/huggingface/families/olmo2.hpp"
#include "zeropar/huggingface/families/phi3.hpp"
#include "zeropar/huggingface/families/qwen3.hpp"

namespace zeropar {
namespace detail {

/// A model with no source folder is exported as the first family that can represent it.
inline std::deque<Family>& known_families() {
  using namespace families;
  static std::deque<Family> all{llama(), mistral(), qwen2(),     qwen3(), gemma2(),   gemma3(),
                                phi3(),  mixtral(), qwen3_moe(), olmo2(), ministral()};
  return all;
}

/// By its own type or by its container's. Null if there is none.
inline const Family* family_named(const std::string& type) {
  for (const Family& family : known_families()) {
    if (!type.empty() && (family.model_type == type || family.container.model_type == type))
      return &family;
  }
  return nullptr;
}

/// For an error.
inline std::string known_model_types() {
  std::string all;
  for (const Family& family : known_families()) {
    for (const std::string& type : {family.model_type, family.container.model_type}) {
      if (!type.empty()) all += concat(all.empty() ? "\"" : ", \"", type, '"');
    }
  }
  return all;
}

}  // namespace detail

/// Adds a family, so that folders with its `model_type` can be imported and exported. Call it in
/// every process, before any rank starts. Throws if that type is already registered.
inline void register_family(Family family) {
  detail::require(!family.model_type.empty() && detail::family_named(family.model_type) == nullptr,
                  "register_family: the model_type \"", family.model_type, "\" is empty or taken");
  detail::known_families().push_back(std::move(family));
}

}  // namespace zeropar
