#pragma once

#include <nccl.h>

#include <string>

#include "zeropar/core/error.hpp"

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 18, 0), "zeropar: NCCL 2.18 or newer is needed");

namespace zeropar::detail {

/// The version of the NCCL that the program has loaded, and what that version can do. It is often
/// not the header's, because a Python wheel or a cluster's module may come first on the path.
class NcclVersion {
 public:
  NcclVersion() {
    const ncclResult_t status = ncclGetVersion(&code_);
    require(status == ncclSuccess, "ncclGetVersion failed: ", ncclGetErrorString(status));
  }

  std::string name() const {
    const int major = code_ < 10000 ? 1000 : 10000;  // the encoding changed in 2.9
    return concat("NCCL ", code_ / major, ".", code_ % major / 100, ".", code_ % 100);
  }

  void require_supported() const {
    require(code_ >= NCCL_VERSION(2, 18, 0), "NCCL 2.18 or newer is needed, but the program has ",
            "loaded ", name(), "; put a newer libnccl.so.2 first in LD_LIBRARY_PATH");
  }

  /// Only a non-blocking communicator can be aborted during its start. NCCL 2.26 can hang at random
  /// in that mode, so there the communicators block, as PyTorch's do.
  ncclConfig_t config() const {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = code_ >= NCCL_VERSION(2, 26, 0) && code_ < NCCL_VERSION(2, 27, 0) ? 1 : 0;
    return config;
  }

  bool can_order_launches() const { return code_ >= NCCL_VERSION(2, 26, 0); }
  bool reports_network_errors() const { return code_ >= NCCL_VERSION(2, 19, 0); }
  bool abort_can_hang() const { return code_ < NCCL_VERSION(2, 26, 0); }

 private:
  int code_ = 0;
};

}  // namespace zeropar::detail
