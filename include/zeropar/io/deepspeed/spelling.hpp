#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "zeropar/core/edit_distance.hpp"
#include "zeropar/io/deepspeed/values.hpp"

namespace zeropar::detail::ds {

/// The key that was probably meant. The last name counts most, so a misplaced key finds its place.
inline std::string_view nearest_key(std::string_view unknown) {
  const std::string path = lowered(unknown);
  const std::string_view name = name_of(path);
  // These are the names that Hugging Face's trainer has for them.
  if (name == "max_grad_norm") return "gradient_clipping";
  if (name == "learning_rate") return "optimizer.params.lr";
  std::string_view nearest;
  double least = 1e9;
  const auto consider = [&](std::string_view spelling, std::string_view key) {
    const std::string_view other = name_of(spelling);
    const auto share = [](std::string_view a, std::string_view b) {
      return static_cast<double>(edit_distance(a, b)) /
             static_cast<double>(std::max({a.size(), b.size(), std::size_t{1}}));
    };
    const double distance =
        share(name, other) + (0.2 * share(parent_of(path), parent_of(spelling)));
    if (distance >= least) return;
    least = distance;
    nearest = key;
  };
  for (const Key& key : all_keys()) {
    if (key.treatment != Treatment::refused) consider(key.path, key.path);
  }
  for (const OldName& old : old_names) consider(old.path, old.current);
  return nearest;
}

}  // namespace zeropar::detail::ds
