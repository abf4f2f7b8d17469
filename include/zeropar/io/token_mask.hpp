#pragma once

#include <algorithm>
#include <array>
#include <boost/crc.hpp>
#include <cstdint>
#include <string>

#include "zeropar/core/host_tensor.hpp"
#include "zeropar/io/token_formats.hpp"

namespace zeropar::detail {

/// zlib's CRC-32 of 64 evenly spaced windows of 4096 bytes, or of all the file if it is no larger.
inline std::uint32_t sampled_crc(const File& file) {
  constexpr Index windows = 64, window = 4096;
  const bool whole = file.size() <= windows * window;
  boost::crc_32_type crc;
  for (Index i = 0; i < (whole ? 1 : windows); ++i) {
    const Index start = i * (file.size() - window) / (windows - 1);
    const std::string bytes = file.read_text(start, whole ? file.size() : window);
    crc.process_bytes(bytes.data(), bytes.size());
  }
  return crc.checksum();
}

/// A byte for each token of a file: 1 if it counts as a label, and 0 if not. A stamp may follow,
/// "MASK" and the file's `sampled_crc`, which tells the file from another of the same length.
class TokenMask {
 public:
  static constexpr Index block = 4096;

  TokenMask(const std::string& path, const File& tokens, Index count) : file_(path) {
    const File& mask = file_;
    const bool stamped = mask.size() >= 8 && mask.read_text(mask.size() - 8, 4) == "MASK";
    const Index covered = mask.size() - (stamped ? 8 : 0);
    require(covered == count, mask.path(), " is not the mask of ", tokens.path(), ": it covers ",
            covered, " tokens, not ", count);
    require(!stamped || read_value<std::uint32_t>(mask, count + 4) == sampled_crc(tokens),
            mask.path(), " was made for other tokens than ", tokens.path(),
            " has now; make it again, or delete it to count every token");
  }

  /// `labels` holds tokens [first, first + count) of the file, at most a block of them.
  void apply(Index first, Index count, Token* labels) const {
    std::array<std::uint8_t, block> bytes;
    file_.read(first, count, bytes.data());
    for (Index i = 0; i < count; ++i) {
      const int counts = bytes[to_size(i)];
      if (counts > 1) fail(file_.path(), ": byte ", first + i, " is ", counts, ", not 0 or 1");
      if (counts == 0) labels[i] = ignored_label;
    }
  }

 private:
  File file_;
};

}  // namespace zeropar::detail
