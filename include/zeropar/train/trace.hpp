#pragma once

#include <algorithm>
#include <array>
#include <boost/json/serialize.hpp>
#include <string>

#include "zeropar/comm/rank.hpp"
#include "zeropar/io/output_file.hpp"

namespace zeropar {

/// Records a timeline of each rank's two streams, from construction until `write`. It keeps the
/// first 100,000 spans of each stream, on the first 64 ranks. The constructor and `write` are
/// collective.
template <Backend B>
class Trace {
 public:
  /// Creates the file at once, so that a bad path fails before the run. An existing file is
  /// renamed.
  Trace(Rank<B>& rank, std::string path) : rank_(rank), path_(std::move(path)) {
    rank.all_or_none("creating a trace", [&] {
      if (rank.index() != 0) return;
      detail::set_aside(path_);
      detail::replace_file(path_, "{\"traceEvents\": []}\n", /*flush=*/false);
    });
    origin_ =
        std::stod(rank.first_text(detail::concat(detail::microseconds_now()), "a trace's start"));
    if (rank.index() >= max_ranks) return;
    rank.stream().start_trace();
    rank.side_stream().start_trace();
  }

  /// Writes the trace in Chrome's format, which Perfetto opens. Each rank appears as a process, and
  /// each stream as a thread.
  void write() {
    const std::string own = rank_.index() < max_ranks ? own_events() : "";
    std::string all;
    // Every rank gets each piece from every rank, so pieces shrink as the job grows.
    const std::size_t piece = (std::size_t{1} << 24) / detail::to_size(rank_.mesh().size());
    for (int r = 0; r < std::min(rank_.mesh().size(), max_ranks); ++r) {
      if (r > 0) all += ",\n";
      for (std::size_t done = 0, got = piece; got == piece; done += got) {
        const std::string part =
            rank_.first_text(r == rank_.index() ? own.substr(done, piece) : "", "a trace");
        got = part.size();
        if (rank_.index() == 0) all += part;
      }
    }
    rank_.all_or_none("writing a trace", [&] {
      if (rank_.index() == 0) detail::replace_file(path_, "{\"traceEvents\": [\n" + all + "\n]}\n");
    });
  }

 private:
  static constexpr int max_ranks = 64;

  std::string own_events() const {
    std::string label = detail::concat("rank ", rank_.index());
    for (const Axis axis : detail::all_axes) {
      if (rank_.size(axis) > 1) label += detail::concat(" ", axis, "=", rank_.index(axis));
    }
    std::string text = naming("process_name", 0, label);
    const std::array streams{&rank_.stream(), &rank_.side_stream()};
    for (int s = 0; s < 2; ++s) {
      text += ",\n" + naming("thread_name", s, s == 0 ? "compute" : "side");
      for (const detail::TimedSpan& span : streams[detail::to_size(s)]->finish_trace()) {
        text += detail::concat(",\n", start_of("X", s, span.name),
                               ", \"ts\": ", std::max(0.0, span.begin - origin_),
                               ", \"dur\": ", span.end - span.begin, "}");
      }
    }
    return text;
  }

  /// Perfetto reserves the number 0, and takes a thread's number to be unique.
  std::string start_of(const char* type, int stream, const std::string& name) const {
    return detail::concat(R"({"ph": ")", type, R"(", "pid": )", 1000 + rank_.index(),
                          R"(, "tid": )", 1 + (2 * rank_.index()) + stream, R"(, "name": )",
                          boost::json::serialize(boost::json::string_view(name)));
  }

  std::string naming(const char* what, int stream, const std::string& name) const {
    return detail::concat(start_of("M", stream, what), R"(, "args": {"name": ")", name, "\"}}");
  }

  Rank<B>& rank_;
  std::string path_;
  double origin_ = 0.0;
};

}  // namespace zeropar
