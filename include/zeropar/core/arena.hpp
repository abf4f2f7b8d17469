#pragma once

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <vector>

#include "zeropar/core/shape.hpp"

namespace zeropar::detail {

/// Allocates from the segments that it was given. It takes the first fit in the oldest segment.
///
/// That order is what ends the warm-up: when a step starts with everything free and repeats the
/// requests of the step before, each lands where it did then, so no further segment is needed.
class Arena {
 public:
  struct Piece {
    std::byte* data = nullptr;  // null when nothing fits
    std::size_t segment = 0;
  };

  void add_segment(std::byte* data, Index bytes) {
    segments_.push_back({data, bytes, {Range{0, bytes}}});
  }

  Piece take(Index bytes) {
    for (std::size_t s = 0; s < segments_.size(); ++s) {
      std::vector<Range>& gaps = segments_[s].gaps;
      for (auto gap = gaps.begin(); gap != gaps.end(); ++gap) {
        if (gap->size() < bytes) continue;
        std::byte* data = segments_[s].data + gap->begin;
        gap->begin += bytes;
        if (gap->empty()) gaps.erase(gap);
        return {data, s};
      }
    }
    return {};
  }

  /// The size of the first free gap, or 0.
  Index first_gap() const {
    for (const Segment& segment : segments_) {
      if (!segment.gaps.empty()) return segment.gaps.front().size();
    }
    return 0;
  }

  void give_back(Piece piece, Index bytes) {
    Segment& segment = segments_[piece.segment];
    Range freed{piece.data - segment.data, piece.data - segment.data + bytes};
    auto next = std::find_if(segment.gaps.begin(), segment.gaps.end(),
                             [&](Range gap) { return gap.begin >= freed.end; });
    if (next != segment.gaps.end() && next->begin == freed.end) {
      freed.end = next->end;
      next = segment.gaps.erase(next);
    }
    if (next != segment.gaps.begin() && std::prev(next)->end == freed.begin) {
      std::prev(next)->end = freed.end;
    } else {
      segment.gaps.insert(next, freed);
    }
  }

  /// Passes each wholly free segment to `release(data, bytes)` and stops using it.
  template <class Release>
  void drop_free_segments(Release&& release) {
    for (Segment& segment : segments_) {
      if (segment.gaps.empty() || segment.gaps.front().size() != segment.bytes) continue;
      release(segment.data, segment.bytes);
      segment = {};  // the entry stays, because pieces refer to segments by position
    }
  }

 private:
  struct Segment {
    std::byte* data = nullptr;
    Index bytes = 0;
    std::vector<Range> gaps;  // sorted, never adjacent
  };

  std::vector<Segment> segments_;
};

}  // namespace zeropar::detail
