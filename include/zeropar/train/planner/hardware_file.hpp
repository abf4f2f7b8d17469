#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "zeropar/io/json_text.hpp"
#include "zeropar/train/planner/hardware.hpp"

namespace zeropar {
namespace detail {

using HardwareFigure = double Hardware::*;

inline constexpr std::array<std::pair<const char*, HardwareFigure>, 14> hardware_figures{
    {{"memory", &Hardware::memory},
     {"products16", &Hardware::products16},
     {"products32", &Hardware::products32},
     {"attention16", &Hardware::attention16},
     {"attention32", &Hardware::attention32},
     {"exponentials", &Hardware::exponentials},
     {"memory_bandwidth", &Hardware::memory_bandwidth},
     {"kernel_latency", &Hardware::kernel_latency},
     {"link_bandwidth", &Hardware::link_bandwidth},
     {"link_latency", &Hardware::link_latency},
     {"network_bandwidth", &Hardware::network_bandwidth},
     {"network_latency", &Hardware::network_latency},
     {"copy_bandwidth", &Hardware::copy_bandwidth},
     {"host_bandwidth", &Hardware::host_bandwidth}}};

inline boost::json::object hardware_object(const Hardware& hardware) {
  boost::json::object object{{"format", 1},
                             {"name", hardware.name},
                             {"is_cpu", hardware.is_cpu},
                             {"ranks_per_host", hardware.ranks_per_host},
                             {"groups_overlap", hardware.groups_overlap},
                             {"disk_bandwidth", hardware.disk_bandwidth}};
  if (hardware.products8 > 0) object["products8"] = hardware.products8;
  for (const auto& [key, figure] : hardware_figures) object[key] = hardware.*figure;
  return object;
}

}  // namespace detail

/// Returns the hardware as JSON text that `read_hardware` can read from a file.
inline std::string to_json(const Hardware& hardware) {
  return detail::json_lines(detail::hardware_object(hardware)) + "\n";
}

/// Returns the preset "a100" or "h100", or reads the file `name` in the format of `to_json`. A file
/// with `"like": "h100"` needs only the figures that differ from that preset. Throws on an unknown
/// key or an invalid figure.
inline Hardware read_hardware(const std::string& name) {
  const auto is_preset = [](const std::string& text) { return text == "a100" || text == "h100"; };
  const auto preset = [](const std::string& text) {
    return text == "a100" ? a100_cluster() : h100_cluster();
  };
  if (is_preset(name)) return preset(name);
  detail::require(detail::path_exists(name), "the hardware ", name,
                  " is neither a100, h100 nor a file");
  const boost::json::object object = detail::read_json_object(name);
  const detail::JsonView file(object, name);
  file.integer("format", {1, 2}, 1);
  const bool derived = file.find("like") != nullptr;
  if (derived && !is_preset(file.text("like"))) file.refuse("like", "a100 or h100");
  Hardware hardware = derived ? preset(file.text("like")) : Hardware{};
  const boost::json::object known = detail::hardware_object(hardware);
  for (const auto& member : object) {
    detail::require(
        member.key() == "like" || member.key() == "products8" || known.contains(member.key()), name,
        " has the unknown key ", boost::json::serialize(member.key()).substr(0, 80));
  }
  hardware.name = file.text("name", name);
  hardware.is_cpu = file.flag("is_cpu");
  if (file.find("groups_overlap") != nullptr) hardware.groups_overlap = file.flag("groups_overlap");
  hardware.disk_bandwidth = file.positive("disk_bandwidth", hardware.disk_bandwidth);
  if (file.find("products8") != nullptr) hardware.products8 = file.positive("products8");
  hardware.ranks_per_host = static_cast<int>(
      file.integer("ranks_per_host", {1, 1 << 20},
                   derived ? std::optional<Index>(hardware.ranks_per_host) : std::nullopt));
  for (const auto& [key, figure] : detail::hardware_figures)
    hardware.*figure = file.positive(key, derived ? std::optional(hardware.*figure) : std::nullopt);
  return hardware;
}

}  // namespace zeropar
