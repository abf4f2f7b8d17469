#include "memory/history.hpp"

#include "core/violation.hpp"

namespace gpusim {

History::Spans::iterator History::split_at(std::uint64_t address) {
  const auto after = spans_.upper_bound(address);
  const auto holder = std::prev(after);
  return holder->first == address ? holder : spans_.emplace_hint(after, address, holder->second);
}

void History::record(Range range, bool is_write, const StampPtr& stamp, const Clock& clock) {
  const auto first = split_at(range.begin);
  const auto last = split_at(range.end);
  for (auto span = first; span != last; ++span) {
    const auto require_ordered = [&](const StampPtr& earlier, const char* verb) {
      if (!earlier || clock.at(earlier->stream) >= earlier->tick) return;
      reject("stream hazard: it ", is_write ? "writes " : "reads ",
             std::next(span)->first - span->first, " bytes at ", hex(span->first), " that ",
             earlier->name, " on stream ", earlier->stream, verb, ", with no event between them");
    };
    auto& [writer, readers] = span->second;
    require_ordered(writer, " wrote");
    if (is_write) {
      for (const StampPtr& reader : readers) require_ordered(reader, " read");
    } else {
      // Whatever must follow this read then also follows the reads that it follows.
      std::erase_if(readers, [&](const StampPtr& r) { return clock.at(r->stream) >= r->tick; });
      readers.push_back(stamp);
    }
  }
  if (is_write) {
    spans_.erase(std::next(first), last);
    first->second = Span{stamp, {}};
  }
}

}  // namespace gpusim
