#include "mesh_flags.hpp"

#include <CLI/CLI.hpp>
#include <charconv>
#include <set>
#include <stdexcept>

namespace train {
namespace {

namespace zp = zeropar;
using zp::detail::concat;

std::optional<zp::Axis> axis_named(const std::string& name) {
  for (const zp::Axis axis : zp::detail::all_axes) {
    if (to_string(axis) == name) return axis;
  }
  return std::nullopt;
}

}  // namespace

void parse_mesh(const std::string& text, Flags& flags) {
  const auto refuse = [&](const std::string& cause) {
    throw std::runtime_error(
        concat("--mesh ", text, ": ", cause, "; write it as in dp=2,tp=2, or auto"));
  };
  zp::Mesh& mesh = flags.mesh;
  mesh = {.order = mesh.order};
  std::set<std::string> seen;
  for (const std::string& item : CLI::detail::split(text, ',')) {
    const std::size_t equals = item.find('=');
    if (equals == std::string::npos) refuse(concat('"', item, "\" has no ="));
    const std::string axis = CLI::detail::trim_copy(item.substr(0, equals));
    const std::string digits = CLI::detail::trim_copy(item.substr(equals + 1));
    int extent = 0;
    const char* end = digits.data() + digits.size();
    if (std::from_chars(digits.data(), end, extent).ptr != end || extent < 1) {
      refuse(concat("the extent of ", axis, " must be a positive integer"));
    }
    if (!seen.insert(axis).second) refuse(concat(axis, " is given twice"));
    if (const std::optional<zp::Axis> known = axis_named(axis)) {
      mesh.size(*known) = extent;
    } else if (axis == "ep") {
      mesh.ep = extent;
    } else {
      refuse(concat("there is no axis ", axis, ", only dp, tp, pp, cp and ep"));
    }
  }
  for (const std::string& axis : seen) flags.named.insert("--mesh " + axis);
  zp::Mesh least = mesh;  // A launcher's processes may fill a dp that is left out.
  if (!seen.contains("dp") && flags.launcher()) least.dp = mesh.ep;
  least.validate();
  if (!seen.contains("tp")) return;
  flags.keys.push_back(
      {"--mesh", "tensor_parallel.autotp_size", concat(std::exchange(mesh.tp, 1))});
}

void parse_axis_order(const std::vector<std::string>& names, zp::Mesh& mesh) {
  std::set<std::string> seen;
  for (const std::string& name : names) {
    const std::optional<zp::Axis> axis = axis_named(CLI::detail::trim_copy(name));
    if (!axis || !seen.insert(to_string(*axis)).second) {
      throw std::runtime_error(
          concat("--axis-order takes dp, tp, pp and cp, each at most once, but got ",
                 CLI::detail::join(names, ",")));
    }
    auto* const place = std::find(mesh.order.begin(), mesh.order.end(), *axis);
    std::rotate(place, place + 1, mesh.order.end());
  }
}

}  // namespace train
