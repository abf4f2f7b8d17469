#pragma once

#include <string>

namespace zeropar::deepspeed {

/// A warning about a config key that was ignored because it is unknown, is misplaced or has no
/// effect.
struct Warning {
  std::string path;
  std::string message;  // one line, which names the file and the path
};

}  // namespace zeropar::deepspeed
