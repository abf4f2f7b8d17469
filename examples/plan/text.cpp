#include <algorithm>

#include "figures.hpp"

namespace plan {
namespace {

using zp::detail::concat;

std::string aligned(const Table& table) {
  std::vector<std::size_t> widths(table[0].size());
  for (const auto& row : table) {
    for (std::size_t c = 0; c < row.size(); ++c) widths[c] = std::max(widths[c], row[c].size());
  }
  std::string text;
  for (const auto& row : table) {
    for (std::size_t c = 0; c < row.size(); ++c)
      text.append(widths[c] + 2 - row[c].size(), ' ').append(row[c]);
    text += '\n';
  }
  return text;
}

std::string ranking_text(const Question& question, const zp::SearchResult& search) {
  std::string text = concat("The fastest that fit in ",
                            bytes(static_cast<Index>(std::min(*question.memory(), 0x1p62))),
                            ", of ", search.sampled, " layouts sampled:\n");
  int place = 0;
  for (const zp::RatedLayout& layout : search.fitting) {
    text +=
        concat(++place, ". an estimated ", seconds(layout.seconds), " per step, with a peak of ",
               bytes(layout.peak.total), "\n   ", question.flags_of(layout.choice), "\n   ",
               question.policy_of(layout.choice), "\n");
  }
  return text + "\n";
}

}  // namespace

std::string as_text(const Question& question, const Answer& answer) {
  const zp::RankRun& fullest = answer.run.fullest();
  std::string text = answer.search && !answer.search->fitting.empty()
                         ? ranking_text(question, *answer.search)
                         : "";
  text += concat(headline(question, answer),
                 "\n\nThe most that a rank holds, and its work in a step:\n",
                 aligned(memory_table(answer.run)));
  if (fullest.upper_bound) text += concat(upper_bound_note, "\n");
  if (const Table traffic = traffic_table(fullest); traffic.size() > 1)
    text += concat("\nThe collectives of rank ", fullest.rank, " in a step:\n", aligned(traffic));
  if (answer.run.ranks.size() > 1)
    text += concat("The calls of ", answer.run.ranks.size(), " of the ", answer.run.mesh.size(),
                   " ranks were matched, and none hangs.\n");
  if (answer.estimate) text += concat("\n", time_summary(question, answer), "\n");
  if (!answer.shortfall.empty() && !answer.search)
    text += concat("\nToo large: ", answer.shortfall, ".\n");
  return text;
}

}  // namespace plan
