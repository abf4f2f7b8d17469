#include "figures.hpp"
#include "zeropar/io/json_text.hpp"

namespace plan {
namespace {

namespace json = boost::json;

json::object of_memory(const zp::MemoryUsage& usage) {
  json::object object;
  for (std::size_t use = 0; use < use_names.size(); ++use)
    object[use_names[use]] = usage.bytes[use];
  object["peak"] = usage.total;
  return object;
}

json::array collectives_of(const zp::RankRun& rank) {
  json::array all;
  for (const auto& [call, count] : traffic_of(rank)) {
    all.push_back(json::object{{"kind", call.kind},
                               {"axis", call.axis},
                               {"ranks", call.ranks},
                               {"bytes", call.bytes},
                               {"dtype", call.dtype},
                               {"subject", call.subject},
                               {"calls", count}});
  }
  return all;
}

}  // namespace

std::string as_json(const Question& question, const Answer& answer) {
  const zp::RankRun& fullest = answer.run.fullest();
  json::object all{
      {"flags", question.flags_of(answer.choice)}, {"policy", question.policy_of(answer.choice)},
      {"bytes", of_memory(fullest.peak)},          {"host_bytes", of_memory(fullest.on_host)},
      {"upper_bound", fullest.upper_bound},        {"flops", fullest.flops},
      {"disk_bytes", of_memory(fullest.on_disk)}};
  if (question.memory()) all["fits"] = answer.shortfall.empty();
  if (const auto& estimate = answer.estimate) {
    all["estimate"] = json::object{{"hardware", question.hardware->name},
                                   {"step_seconds", estimate->seconds},
                                   {"computing", estimate->computing},
                                   {"communicating", estimate->communicating},
                                   {"idle", estimate->idle}};
  }
  json::array ranks;
  for (const zp::RankRun& rank : answer.run.ranks) {
    json::object own{{"rank", rank.rank},
                     {"bytes", of_memory(rank.peak)},
                     {"host_bytes", of_memory(rank.on_host)},
                     {"disk_bytes", of_memory(rank.on_disk)},
                     {"flops", rank.flops}};
    if (!rank.operations.empty()) own["collectives"] = collectives_of(rank);
    ranks.push_back(std::move(own));
  }
  all["ranks"] = std::move(ranks);
  if (answer.search) {
    json::array layouts;
    for (const zp::RatedLayout& layout : answer.search->fitting) {
      layouts.push_back(json::object{{"flags", question.flags_of(layout.choice)},
                                     {"policy", question.policy_of(layout.choice)},
                                     {"bytes", of_memory(layout.peak)},
                                     {"step_seconds", layout.seconds}});
    }
    all["layouts"] = std::move(layouts);
  }
  return zp::detail::json_lines(all) + "\n";
}

}  // namespace plan
