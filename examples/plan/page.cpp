// One HTML page with no script and nothing from outside.

#include <algorithm>
#include <cmath>

#include "figures.hpp"

namespace plan {
namespace {

using zp::detail::concat;
using Moment = zp::StageEstimate::Moment;

constexpr double left = 76, width = 860;  // of both charts, which share their time axis

constexpr const char* style = R"(
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2430; background: #fff; max-width: 960px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 19px; overflow-wrap: anywhere } h2 { font-size: 16px; margin: 26px 0 6px }
table { border-collapse: collapse; font-variant-numeric: tabular-nums } code { font-size: 13px }
td, th { padding: 3px 10px; text-align: right; border-bottom: 1px solid #dde1e7; vertical-align: top; white-space: nowrap }
td:has(code) { text-align: left; white-space: normal } section { overflow-x: auto }
svg { width: 100%; font-size: 12px } line { stroke: #dde1e7 } text { fill: #4a5462 }
i { display: inline-block; width: 11px; height: 11px; margin: 0 5px 0 14px }
.c0 { fill: #3f7cc4; background: #3f7cc4 } .c1 { fill: #ee9b3a; background: #ee9b3a }
.c2 { fill: #3fa37a; background: #3fa37a } .c3 { fill: #6b7380; background: #6b7380 }
)";

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char c : text) {
    safe += std::string_view("&<>\"'").find(c) != std::string_view::npos ? concat("&#", int{c}, ";")
                                                                         : std::string(1, c);
  }
  return safe;
}

std::string element(const char* tag, std::string_view text) {
  return concat("<", tag, ">", escaped(text), "</", tag, ">");
}

std::string table_of(const Table& table) {
  std::string html = "<section><table>";
  for (const auto& row : table) {
    html += "<tr>";
    for (const std::string& cell : row) html += element(&row == table.data() ? "th" : "td", cell);
    html += "</tr>\n";
  }
  return html + "</table></section>\n";
}

std::string legend(std::initializer_list<std::pair<int, const char*>> entries) {
  std::string html;
  for (const auto& [colour, name] : entries) html += concat("<i class=c", colour, "></i>", name);
  return "<div>" + html + "</div>\n";
}

std::string label(double x, double y, const char* anchor, const std::string& text) {
  return concat("<text x=", fixed(x, 1), " y=", fixed(y, 1), " text-anchor=", anchor, ">", text,
                "</text>");
}

std::string chart(const char* name, double height, double duration, const std::string& marks) {
  std::string axis;
  for (int tick = 0; tick <= 4; ++tick)
    axis += label(left + (width * tick / 4), height + 16, tick == 4 ? "end" : "middle",
                  seconds(duration * tick / 4));
  return concat("<svg role=img aria-label='", name, "' viewBox='0 -10 ", left + width + 4, " ",
                height + 34, "'>", marks, axis, "</svg>\n");
}

/// The fullest moment of each column of pixels.
std::vector<Moment> columns_of(const std::vector<Moment>& moments, double duration) {
  std::vector<Moment> columns;
  std::size_t next = 0;
  for (int x = 1; x <= width; ++x) {
    Moment fullest = moments[std::max<std::size_t>(next, 1) - 1];
    for (; next < moments.size() && moments[next].time < duration * x / width; ++next) {
      if (moments[next].live > fullest.live) fullest = moments[next];
    }
    columns.push_back(fullest);
  }
  return columns;
}

std::string memory_chart(const zp::StageEstimate& stage, double duration) {
  constexpr double height = 200;
  const std::vector<Moment> columns = columns_of(stage.memory, duration);
  const Index top = std::ranges::max(columns, {}, &Moment::live).live;
  const auto y_of = [&](Index count) {
    return height * (1.0 - (static_cast<double>(count) / static_cast<double>(top)));
  };
  std::string marks;
  for (int tick = 0; tick <= 4; ++tick) {
    const std::string y = fixed(y_of(top / 4 * tick), 1);
    marks += concat("<line x1=", left, " x2=", left + width, " y1=", y, " y2=", y, " />",
                    label(left - 6, y_of(top / 4 * tick) + 4, "end", bytes(top / 4 * tick)));
  }
  // From the top layer down, each drawn over the one before.
  for (const int colour : {1, 0, 3}) {
    marks += concat("<path class=c", colour, " d='M", left, " ", height);
    for (const Moment& m : columns)
      marks += concat(
          "V",
          fixed(y_of(m.live - (colour != 1 ? m.buffers : 0) - (colour == 3 ? m.activations : 0)),
                1),
          "h1");
    marks += concat("V", height, "z' />");
  }
  return legend({{3, "parameters, gradients and optimizer"}, {0, "activations"}, {1, "buffers"}}) +
         chart("Memory over the step", height, duration, marks);
}

std::string timeline(const zp::Estimate& estimate) {
  namespace phases = zp::detail::phases;
  constexpr std::array<std::string_view, 4> names{phases::forward, phases::backward,
                                                  phases::weights, phases::update};
  const double row = estimate.stages.size() > 16 ? 13 : 22;
  double y = 0;
  int number = 0;
  std::string marks;
  for (const zp::StageEstimate& stage : estimate.stages) {
    marks += label(left - 6, y + (row / 2) + 3, "end", concat("stage ", number++));
    std::array<std::string, names.size()> paths;
    for (const zp::StageEstimate::Pass& pass : stage.passes) {
      const double length = width * (pass.end - pass.begin) / estimate.seconds;
      const std::string drawn = fixed(std::max(length * 0.9, length - 0.6), 2);
      paths[zp::detail::to_size(std::ranges::find(names, pass.name) - names.begin())] +=
          concat("M", fixed(left + (width * pass.begin / estimate.seconds), 2), " ", y, "h", drawn,
                 "v", row - 3, "h-", drawn, "z");
    }
    for (std::size_t colour = 0; colour < paths.size(); ++colour)
      marks += concat("<path class=c", colour, " d='", paths[colour], "' />");
    y += row;
  }
  return legend(
             {{0, "forward"}, {1, "backward"}, {2, "deferred weight gradients"}, {3, "update"}}) +
         chart("The passes of each stage", y, estimate.seconds, marks);
}

std::string ranking(const Question& question, const zp::SearchResult& search) {
  std::string html =
      "<h2>Layouts that fit</h2><section><table><tr><th>estimated "
      "step</th><th>peak</th><th></th></tr>\n";
  for (const zp::RatedLayout& layout : search.fitting) {
    html += concat("<tr>", element("td", seconds(layout.seconds)),
                   element("td", bytes(layout.peak.total)), "<td>",
                   element("code", question.flags_of(layout.choice)), "<br>",
                   element("code", question.policy_of(layout.choice)), "</td></tr>\n");
  }
  return html + "</table></section>\n";
}

}  // namespace

std::string as_page(const Question& question, const Answer& answer) {
  const zp::RankRun& fullest = answer.run.fullest();
  std::string html = concat(
      "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport "
      "content='width=device-width'>",
      element("title", "zeropar: a plan for " + question.model_name()), "<style>", style,
      "</style>\n", element("h1", headline(question, answer)),
      element("p", time_summary(question, answer)));
  if (!answer.shortfall.empty()) html += element("p", "Too large: " + answer.shortfall + ".");
  if (fullest.upper_bound) html += element("p", upper_bound_note);

  const zp::Estimate& estimate = *answer.estimate;
  const int stage = answer.run.mesh.index(fullest.rank, zp::Axis::pp);
  const zp::StageEstimate& shown = estimate.stages[zp::detail::to_size(stage)];
  html += concat(element("h2", concat("Memory of rank ", shown.rank, " over the estimated step")),
                 memory_chart(shown, estimate.seconds), "<h2>Estimated timeline</h2>",
                 timeline(estimate));
  if (answer.search && !answer.search->fitting.empty()) html += ranking(question, *answer.search);
  return concat(html, "<h2>The most that a rank holds</h2>", table_of(memory_table(answer.run)),
                element("h2", concat("Collectives of rank ", fullest.rank, " in a step")),
                table_of(traffic_table(fullest)), "</html>\n");
}

}  // namespace plan
