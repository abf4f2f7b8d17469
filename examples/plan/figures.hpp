#pragma once

// Numbers and tables as all three outputs give them.

#include <array>
#include <cstdio>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "answer.hpp"

namespace plan {

inline constexpr std::array<const char*, 5> use_names{"parameters", "gradients", "optimizer",
                                                      "activations", "buffers"};

inline std::string fixed(double value, int decimals) {
  std::array<char, 64> text{};
  std::snprintf(text.data(), text.size(), "%.*f", decimals, value);
  return text.data();
}

inline std::string bytes(Index count) {
  constexpr std::array units{" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"};
  std::size_t unit = 0;
  for (Index rest = count; rest >= 1024; rest /= 1024) ++unit;
  const double value = static_cast<double>(count) / static_cast<double>(Index{1} << (10 * unit));
  return fixed(value, unit == 0 ? 0 : value < 10.0 ? 2 : 1) + units[unit];
}

inline std::string seconds(double time) {
  return time < 1.0 ? fixed(1e3 * time, 1) + " ms" : fixed(time, 2) + " s";
}

inline double tokens_per_step(const Question& question, const zp::LayoutChoice& choice) {
  return zp::detail::times(choice.mesh.dp, choice.micro_batch, choice.micro_batches,
                           question.flags.seq);
}

inline std::string time_summary(const Question& question, const Answer& answer) {
  const zp::Estimate& e = *answer.estimate;
  const auto percent = [](double share) { return fixed(100.0 * share, 0) + "%"; };
  return zp::detail::concat("Estimated step on ", question.hardware->name, ": ", seconds(e.seconds),
                            ", or ", fixed(tokens_per_step(question, answer.choice) / e.seconds, 0),
                            " tokens/s; ", percent(e.computing), " computing, ",
                            percent(e.communicating), " waiting for transfers, ", percent(e.idle),
                            " idle in the pipeline.");
}

/// Equal calls of a step. Its bytes are those of the whole tensor.
struct Traffic {
  std::string kind, axis;
  Index ranks, bytes;
  std::string dtype, subject;

  auto key() const { return std::tie(axis, kind, ranks, bytes, dtype, subject); }
  bool operator<(const Traffic& other) const { return key() < other.key(); }
};

/// How often the rank makes each.
inline std::map<Traffic, Index> traffic_of(const zp::RankRun& rank) {
  std::map<Traffic, Index> counts;
  for (const zp::RecordedLaunch* launch : rank.launches()) {
    for (const zp::Collective& call : launch->calls) {
      const Index ranks = call.is_transfer() ? 2 : std::ssize(*launch->members);
      const bool in_parts = !call.is_transfer() && call.kind != zp::Collective::Kind::all_reduce;
      ++counts[{to_string(call.kind), to_string(launch->axis), ranks,
                call.count * size_of(call.dtype) * (in_parts ? ranks : 1), to_string(call.dtype),
                call.subject}];
    }
  }
  return counts;
}

/// The first row is the heading.
using Table = std::vector<std::vector<std::string>>;

/// The first rank of each stage, and the fullest.
inline Table memory_table(const zp::DryRun& run) {
  Table table{{"rank"}};
  table[0].insert(table[0].end(), use_names.begin(), use_names.end());
  table[0].insert(table[0].end(), {"peak", "on host", "on disk", "TFLOP"});
  for (const zp::RankRun& rank : run.ranks) {
    if (rank.operations.empty() && &rank != &run.fullest()) continue;
    std::vector<std::string>& row = table.emplace_back(1, std::to_string(rank.rank));
    for (const Index count : rank.peak.bytes) row.push_back(bytes(count));
    row.insert(row.end(), {bytes(rank.peak.total), bytes(rank.on_host.total),
                           bytes(rank.on_disk.total), fixed(rank.flops / 1e12, 3)});
  }
  return table;
}

inline Table traffic_table(const zp::RankRun& rank) {
  struct Sum {
    Index calls = 0, largest = 0;
    double total = 0.0;
  };
  std::map<std::tuple<std::string, std::string, Index>, Sum> sums;
  for (const auto& [call, count] : traffic_of(rank)) {
    Sum& sum = sums[{call.axis, call.kind, call.ranks}];
    sum = {sum.calls + count, std::max(sum.largest, call.bytes),
           sum.total + zp::detail::times(count, call.bytes)};
  }
  Table table{{"axis", "collective", "ranks", "calls", "largest", "total"}};
  for (const auto& [key, sum] : sums) {
    table.push_back({std::get<0>(key), std::get<1>(key), std::to_string(std::get<2>(key)),
                     std::to_string(sum.calls), bytes(sum.largest),
                     bytes(static_cast<Index>(std::min(sum.total, 0x1p62)))});
  }
  return table;
}

inline std::string headline(const Question& question, const Answer& answer) {
  return zp::detail::concat(question.model_name(), " in ", question.settings.products,
                            question.settings.options.fp8 ? " with FP8 products" : "",
                            " with sequences of ", question.flags.seq, ": ",
                            question.flags_of(answer.choice));
}

inline constexpr const char* upper_bound_note =
    "Upper bounds: the experts' loads depend on the data, and are taken at their worst.";

}  // namespace plan
