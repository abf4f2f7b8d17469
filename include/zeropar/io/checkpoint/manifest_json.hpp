#pragma once

#include <charconv>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "zeropar/backend/kernels.hpp"
#include "zeropar/io/checkpoint/manifest.hpp"
#include "zeropar/io/json.hpp"
#include "zeropar/io/safetensors.hpp"

namespace zeropar::detail {

/// A manifest ends in the checksum of all the text before this.
inline std::string manifest_ending(std::string_view text) {
  return concat(R"(,"checksum":")", checksum(text.data(), std::ssize(text)), "\"}\n");
}

inline boost::json::object json_of(const SavedParameter& parameter) {
  boost::json::array shape, pieces;
  for (int dim = 0; dim < parameter.shape.dims(); ++dim) shape.emplace_back(parameter.shape[dim]);
  for (const SavedPiece& piece : parameter.pieces) {
    pieces.emplace_back(boost::json::object{
        {"rank", piece.rank},
        {"split", boost::json::array{piece.split.begin, piece.split.end}},
        {"elements", boost::json::array{piece.local.begin, piece.local.end}},
        {"checksums", boost::json::array(piece.checksums.begin(), piece.checksums.end())}});
  }
  boost::json::object json{{"shape", shape}, {"arrays", parameter.arrays}, {"pieces", pieces}};
  if (parameter.split_dim) json["split_dim"] = *parameter.split_dim;
  if (parameter.segments > 1) json["segments"] = parameter.segments;
  if (parameter.frozen) json["frozen"] = true;
  return json;
}

inline boost::json::array json_of(const std::map<Index, SavedShard>& shards) {
  boost::json::array json;
  for (const auto& [rank, shard] : shards) {
    json.emplace_back(boost::json::object{{"rank", rank},
                                          {"bytes", shard.bytes},
                                          {"header_bytes", shard.header_bytes},
                                          {"header_checksum", shard.header_checksum}});
  }
  return json;
}

/// A path need not be UTF-8, as JSON must be. So each byte is stored as the character of its
/// number.
inline std::string bytes_as_characters(std::string_view bytes) {
  std::string text;
  for (const char c : bytes) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte >= 0x80) text += static_cast<char>(0xC0 | (byte >> 6));
    text += static_cast<char>(byte >= 0x80 ? byte & 0xBF : byte);
  }
  return text;
}

inline std::string characters_as_bytes(std::string_view text) {
  std::string bytes;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto first = static_cast<unsigned char>(text[i]);
    const bool pair = first >= 0xC0 && i + 1 < text.size();
    bytes += static_cast<char>(pair ? (first << 6) | (text[++i] & 0x3F) : first);
  }
  return bytes;
}

inline boost::json::object json_of(const std::map<std::string, std::string>& texts) {
  boost::json::object json;
  for (const auto& [key, text] : texts) json[bytes_as_characters(key)] = bytes_as_characters(text);
  return json;
}

inline boost::json::object json_of(const History& history) {
  boost::json::array legs;
  for (const Leg& leg : history.legs)
    legs.emplace_back(boost::json::object{{"id", leg.id}, {"saves", leg.saves}});
  return {{"legs", legs}, {"start", json_of(history.start)}, {"frozen", history.frozen}};
}

inline std::string manifest_text(const Manifest& manifest) {
  const SavedCounters& counters = manifest.counters;
  boost::json::object notes, parameters;
  for (const auto& [key, note] : manifest.position.notes) notes[key] = note;
  for (const auto& [name, parameter] : manifest.parameters) parameters[name] = json_of(parameter);
  boost::json::object json{{"format", checkpoint_format},
                           {"step", manifest.position.step},
                           {"samples", manifest.position.samples},
                           {"data", manifest.position.data},
                           {"notes", notes},
                           {"layout", manifest.layout},
                           {"optimizer", manifest.optimizer},
                           {"applied_updates", counters.applied_updates},
                           {"attempted_steps", counters.attempted_steps},
                           {"seed", concat(counters.seed)}};  // as text: JSON numbers lose 64 bits
  if (counters.loss_scale) {
    json["loss_scale"] = boost::json::object{{"scale", concat(*counters.loss_scale)},
                                             {"clean_steps", counters.clean_steps},
                                             {"overflows_tolerated", counters.overflows_tolerated}};
  }
  json["history"] = json_of(manifest.history);
  json["settings"] = json_of(manifest.settings);
  json["description"] = json_of(manifest.description);
  json["interim"] = manifest.interim;
  json["shards"] = json_of(manifest.shards);
  json["frozen_shards"] = json_of(manifest.frozen_shards);
  json["parameters"] = std::move(parameters);
  std::string text = boost::json::serialize(json);
  text.pop_back();
  return text + manifest_ending(text);
}

/// Reads a manifest. The pieces need not be complete, as they are not in one rank's own.
class ManifestParser {
 public:
  static Manifest parse(std::string_view text, const std::string& path) {
    const boost::json::object object = parse_json_object(text, path);
    const JsonView json(object, path);
    const Index format = json.integer("format", {1, counts.end});
    const std::size_t body = text.size() - std::min(text.size(), manifest_ending("").size());
    const bool intact = text.substr(body) == manifest_ending(text.substr(0, body));
    require(format <= checkpoint_format, path, " has format ", format,
            ", but this version of zeropar reads formats up to ", checkpoint_format,
            "; use a newer one",
            intact ? "" : ", unless the file is damaged: its checksum does not match");
    require(intact, path, " is damaged: its checksum does not match");

    Manifest manifest{
        {json.integer("step", counts), json.integer("samples", counts), json.text("data")},
        counters(json),
        json.text("optimizer"),
        json.text("layout")};
    manifest.checksum = json.text("checksum");
    manifest.format = format;
    manifest.shards = shards(json, "shards", path);
    // Format 1 does not say which of a folder's checkpoints are of one run, so each is its own.
    manifest.history.legs = {{manifest.checksum, 1}};
    if (format > 1) {
      manifest.history = history(json.child("history"), path);
      manifest.settings = texts(json.child("settings"));
      manifest.description = texts(json.child("description"));
      manifest.interim = json.flag("interim");
      manifest.frozen_shards = shards(json, "frozen_shards", path);
    }
    for_members(json.child("notes"), [&](const JsonView& notes, const std::string& key) {
      manifest.position.notes[key] = notes.text(key);
    });
    for_members(json.child("parameters"), [&](const JsonView& all, const std::string& name) {
      manifest.parameters[name] = parameter(all.child(name), concat(path, ": ", name));
    });
    return manifest;
  }

  static Manifest read(const std::string& path) {
    const File file(path);
    require(file.size() <= max_json_file_bytes, path, " has ", file.size(),
            " bytes, but a manifest may have at most ", max_json_file_bytes);
    return parse(file.read_text(0, file.size()), path);
  }

 private:
  static constexpr Range counts{0, Index{1} << 62};
  static constexpr Index max_header_bytes = 8 + Safetensors::max_header_bytes;

  template <class Visit>
  static void for_members(const JsonView& json, const Visit& visit) {
    for (const auto& member : json.members())
      visit(json, {member.key().data(), member.key().size()});
  }

  template <class Number>
  static Number number_in_text(const JsonView& json, std::string_view key) {
    const std::string digits = json.text(key);
    const char* end = digits.data() + digits.size();
    Number value{};
    const auto [stop, error] = std::from_chars(digits.data(), end, value);
    if (error != std::errc() || stop != end) json.refuse(key, "a number in quotes");
    return value;
  }

  static const boost::json::array& list(const JsonView& json, std::string_view key) {
    const boost::json::value* value = json.find(key);
    if (value == nullptr || !value->is_array()) json.refuse(key, "a list");
    return value->get_array();
  }

  static Range range(const JsonView& json, std::string_view key) {
    const boost::json::array& ends = list(json, key);
    const auto end = [&](std::size_t i) {
      return ends.size() == 2 ? JsonView::as_integer(ends[i]).value_or(-1) : -1;
    };
    const Range result{end(0), end(1)};
    if (result.begin < 0 || result.empty() || result.end > Shape::max_elements)
      json.refuse(key, "[begin, end]");
    return result;
  }

  static std::map<std::string, std::string> texts(const JsonView& json) {
    std::map<std::string, std::string> all;
    for_members(json, [&](const JsonView& object, const std::string& key) {
      all[characters_as_bytes(key)] = characters_as_bytes(object.text(key));
    });
    return all;
  }

  static History history(const JsonView& json, const std::string& path) {
    History saved{.start = texts(json.child("start")), .frozen = json.text("frozen")};
    for (const boost::json::value& item : list(json, "legs")) {
      if (!item.is_object()) json.refuse("legs", "a list of objects");
      const JsonView leg(item.get_object(), path);
      saved.legs.push_back({leg.text("id"), leg.integer("saves", counts)});
    }
    if (saved.legs.empty()) json.refuse("legs", "a list of one object or more");
    return saved;
  }

  static std::map<Index, SavedShard> shards(const JsonView& json, std::string_view key,
                                            const std::string& path) {
    std::map<Index, SavedShard> all;
    for (const boost::json::value& item : list(json, key)) {
      if (!item.is_object()) json.refuse(key, "a list of objects");
      const JsonView shard(item.get_object(), path);
      const Index bytes = shard.integer("bytes", counts);
      all[shard.integer("rank", counts)] = {
          bytes, shard.integer("header_bytes", {0, std::min(bytes, max_header_bytes) + 1}),
          shard.text("header_checksum")};
    }
    return all;
  }

  static SavedCounters counters(const JsonView& json) {
    SavedCounters saved{json.integer("applied_updates", counts),
                        json.integer("attempted_steps", counts),
                        number_in_text<std::uint64_t>(json, "seed")};
    if (json.find("loss_scale") == nullptr) return saved;
    const JsonView scale = json.child("loss_scale");
    const auto value = number_in_text<float>(scale, "scale");
    if (!std::isfinite(value) || value <= 0.0F) scale.refuse("scale", "positive");
    saved.loss_scale = value;
    saved.clean_steps = scale.integer("clean_steps", counts);
    saved.overflows_tolerated = scale.integer("overflows_tolerated", {0, Index{1} << 30});
    return saved;
  }

  static SavedParameter parameter(const JsonView& json, const std::string& origin) {
    SavedParameter saved;
    try {
      for (const boost::json::value& extent : list(json, "shape")) {
        saved.shape.push_back(JsonView::as_integer(extent).value_or(-1));
      }
      require(saved.shape.elements() > 0, "empty");
    } catch (const Error&) {
      json.refuse("shape", "a list of up to 6 positive extents, with at most 2^48 elements in all");
    }
    if (json.find("split_dim") != nullptr) {
      saved.split_dim = static_cast<int>(json.integer("split_dim", {0, saved.shape.dims()}));
      const Index extent = saved.shape[*saved.split_dim];
      saved.segments = json.integer("segments", {1, extent + 1}, 1);
      if (extent % saved.segments != 0) json.refuse("segments", concat("a divisor of ", extent));
    }
    saved.frozen = json.flag("frozen");
    saved.arrays = static_cast<int>(json.integer("arrays", {1, 2 + kernels::max_rule_states}));
    for (const boost::json::value& item : list(json, "pieces")) {
      if (!item.is_object()) json.refuse("pieces", "a list of objects");
      saved.pieces.push_back(piece({item.get_object(), origin}, saved.arrays));
    }
    return saved;
  }

  static SavedPiece piece(const JsonView& json, int arrays) {
    SavedPiece saved{json.integer("rank", counts), range(json, "split"), range(json, "elements")};
    const Index digits = ceil_div(saved.local.size(), checkpoint_block) * checksum_digits;
    for (const boost::json::value& item : list(json, "checksums")) {
      const boost::json::string* text = item.if_string();
      if (text == nullptr || std::ssize(*text) != digits)
        json.refuse("checksums", concat("texts of ", digits, " digits"));
      saved.checksums.emplace_back(text->data(), text->size());
    }
    if (std::ssize(saved.checksums) != arrays) json.refuse("checksums", "one text for each array");
    return saved;
  }
};

/// Nothing if the checkpoint's manifest cannot be read, for those who only ask whose it is.
inline std::optional<Manifest> readable_manifest(const std::string& checkpoint) {
  try {
    return ManifestParser::read(checkpoint + manifest_name);
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace zeropar::detail
