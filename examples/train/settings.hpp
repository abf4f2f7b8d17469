#pragma once

#include "flags.hpp"
#include "zeropar/train/deepspeed/settings.hpp"

namespace train {

struct ResolvedSettings : zeropar::deepspeed::Settings {
  bool decay_follows_length;
  std::optional<Index> inherited_decay_end{};  // if only the checkpoint fixes it
};

/// That of --mesh, the config or the checkpoint.
int tp_of(const Flags& flags);

/// Lays a resumed run's settings, the config file, the flags and the overrides over the caller's
/// defaults, in that order.
ResolvedSettings resolve_settings(const Flags& flags, const zeropar::deepspeed::Caller& caller);

}  // namespace train
