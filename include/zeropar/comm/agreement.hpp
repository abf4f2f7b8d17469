#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "zeropar/comm/communicator.hpp"
#include "zeropar/core/memory.hpp"
#include "zeropar/core/philox.hpp"

namespace zeropar::detail {

/// Gathers `bytes` bytes of `mine` from every rank into `all`, in rank order. `bytes` is a multiple
/// of 4. Both buffers are on the host, and both streams must be idle.
template <Backend B>
void gather_bytes(Communicator<B>& world, MemoryPool& memory, typename B::Stream& stream,
                  const void* mine, Index bytes, void* all, const char* subject) {
  const Buffer slots = memory.allocate(bytes * world.size(), Use::buffers);
  std::byte* slot = slots.data() + (bytes * world.rank());
  stream.upload(slot, mine, bytes);
  // A gather copies bits, whatever their dtype.
  const Collective call{Collective::Kind::all_gather, slots.data(), slot,
                        bytes / bytes_of<float>,      DType::fp32,  subject};
  if (world.size() > 1) world.run({&call, 1}, stream);
  stream.download(all, slots.data(), bytes * world.size());
  stream.synchronize();
}

/// Collects statements that must be identical on every rank, such as "ZeRO stage 3".
class Agreement {
 public:
  template <class... Parts>
  void state(const Parts&... parts) {
    text_ += concat(parts..., "\n");
  }

  /// Throws on every rank, with the first statement in which two of them differ. Collective; both
  /// streams must be idle.
  template <Backend B>
  void require_of(Communicator<B>& world, MemoryPool& memory, typename B::Stream& stream) const {
    if (world.size() == 1) return;
    const auto gather = [&](const void* mine, Index bytes, void* all) {
      gather_bytes(world, memory, stream, mine, bytes, all, "the job's settings");
    };
    using Digest = std::array<std::uint64_t, 2>;
    const Digest mine{hash_name(text_), text_.size()};
    std::vector<Digest> all(to_size(world.size()));
    gather(&mine, bytes_of<Digest>, all.data());
    const auto other = std::find_if(all.begin(), all.end(), [&](Digest d) { return d != all[0]; });
    if (other == all.end()) return;

    // Line by line, so that memory does not grow with ranks times parameters.
    const auto odd = to_size(other - all.begin());
    std::vector<Line> lines(all.size());
    for (std::size_t start = 0; start < std::max(all[0][1], all[odd][1]);) {
      const Line line = line_at(start);
      gather(&line, bytes_of<Line>, lines.data());
      require(lines[0].hash == lines[odd].hash, "the ranks did not start alike: rank 0 has ",
              lines[0].text.data(), ", but rank ", odd, " has ", lines[odd].text.data(),
              "; give every rank the same model and settings");
      start = lines[0].end;
    }
  }

 private:
  struct Line {
    std::uint64_t hash, end;
    std::array<char, 240> text;
  };

  Line line_at(std::size_t start) const {
    const std::string_view text = start < text_.size() ? std::string_view(text_).substr(
                                                             start, text_.find('\n', start) - start)
                                                       : "nothing more";
    Line line{hash_name(text), start + text.size() + 1, {}};
    text.copy(line.text.data(), line.text.size() - 1);
    return line;
  }

  std::string text_;
};

}  // namespace zeropar::detail
