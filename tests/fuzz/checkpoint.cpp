// Files: a manifest, then the shards of up to four ranks. A manifest that does not end in "}\n"
// gets its checksum here, and one that lists no shards gets their list. If there are no shards,
// they are made to fit it, with each element its own position in the whole tensor, so that what is
// read can be checked.

#include <array>

#include "fuzz/target.hpp"
#include "zeropar/io/checkpoint/reader.hpp"

namespace fuzz {
namespace {

using namespace zp::detail;

constexpr Index ranks = 4;
constexpr Index most_elements = 2048;
using Shards = std::array<std::string, ranks>;

/// Of an element of a tp shard. It is at most 255, so every dtype holds it.
float value_of(const SavedParameter& parameter, zp::Range split, Index local) {
  const Index inner = parameter.inner();
  const Index row = local / inner / split.size();
  const Index along = split.begin + (local / inner % split.size());
  return static_cast<float>(((((row * parameter.extent()) + along) * inner) + (local % inner)) %
                            251);
}

/// Also fills in the manifest's checksums. Array 0 is fp32, and the others are bf16.
Shards make_shards(Manifest& manifest) {
  std::array<boost::json::object, ranks> headers;
  Shards data;
  for (auto& [name, parameter] : manifest.parameters) {
    if (parameter.shape.elements() > most_elements) continue;
    for (SavedPiece& piece : parameter.pieces) {
      if (piece.rank >= ranks || std::max(piece.local.end, piece.split.end) > most_elements)
        continue;
      std::string& bytes = data[to_size(piece.rank)];
      piece.checksums.clear();
      for (int array = 0; array < parameter.arrays; ++array) {
        const Index start = std::ssize(bytes);
        for (Index i = piece.local.begin; i < piece.local.end; ++i) {
          const auto value =
              std::bit_cast<std::array<char, 4>>(value_of(parameter, piece.split, i));
          bytes.append(value.begin() + (array == 0 ? 0 : 2), value.end());
        }
        piece.checksums.push_back(checksum(bytes.data() + start, std::ssize(bytes) - start));
        headers[to_size(piece.rank)][array_name(name, array)] =
            boost::json::object{{"dtype", array == 0 ? "F32" : "BF16"},
                                {"shape", boost::json::array{piece.local.size()}},
                                {"data_offsets", boost::json::array{start, std::ssize(bytes)}}};
      }
    }
  }
  for (std::size_t rank = 0; rank < data.size(); ++rank) {
    if (!data[rank].empty()) data[rank].insert(0, boost::json::serialize(headers[rank]) + '\f');
  }
  return data;
}

/// Makes the manifest expect these files, so that their headers get past its checksums.
void list_shards(Manifest& manifest, const Shards& shards) {
  for (Index rank = 0; rank < ranks; ++rank) {
    const std::string file = with_header_length(shards[to_size(rank)]);
    if (file.empty()) continue;
    const std::size_t json = std::min(shards[to_size(rank)].find('\f'), file.size());
    const auto header = static_cast<Index>(std::min(8 + json, file.size()));
    manifest.frozen_shards[rank] =
        manifest.shards[rank] = {std::ssize(file), header, checksum(file.data(), header)};
  }
}

/// Both ends of a large tensor, or all of a small one, in runs that cross its pieces.
void read_array(CheckpointReader& reader, const std::string& name, int array, bool made_here) {
  const Index size = reader.manifest().parameters.at(name).shape.elements();
  for (const Index run : {Index{5}, most_elements}) {
    std::vector<float> values(to_size(std::min(run, size)));
    for (const Index first :
         {size - std::ssize(values), (size - std::ssize(values)) / 2, Index{0}}) {
      reader.read(name, array, first, std::ssize(values), values.data());
      for (Index i = 0; made_here && i < std::ssize(values); ++i) {
        expect(values[to_size(i)] == static_cast<float>((first + i) % 251),
               "each element in place");
      }
    }
  }
}

std::string without_ending(const Manifest& manifest) {
  const std::string text = manifest_text(manifest);
  return text.substr(0, text.size() - manifest_ending("").size());
}

}  // namespace

void read_input(std::string_view input) {
  std::string text = next_file(input);
  if (!text.ends_with("}\n")) text += manifest_ending(text);
  const bool made_here = input.empty();
  Manifest manifest = ManifestParser::parse(text, "the manifest");
  Shards shards;
  if (made_here) {
    shards = make_shards(manifest);
  } else {
    for (std::string& shard : shards) shard = next_file(input);
  }
  if (manifest.shards.empty()) list_shards(manifest, shards);
  text = manifest_text(manifest);
  const Manifest again = ManifestParser::parse(text, "the manifest");
  expect(again.description == manifest.description && again.settings == manifest.settings &&
             again.history.legs == manifest.history.legs && again.parameters == manifest.parameters,
         "a manifest to read as it was written");
  put(std::string(manifest_name).substr(1), text);
  for (Index rank = 0; rank < ranks; ++rank) {
    for (const bool frozen : {false, true})
      put(shard_name(rank, frozen), with_header_length(shards[to_size(rank)]));
  }

  CheckpointReader reader(folder().path());
  for (const auto& [name, parameter] : reader.manifest().parameters) {
    const bool known = made_here && parameter.shape.elements() <= most_elements;
    for (int array = 0; array < parameter.arrays; ++array) read_array(reader, name, array, known);
  }
}

std::vector<std::string> seeds() {
  const SavedParameter whole{{3}, {}, 1, {{0, {0, 1}, {0, 3}}}, 1, true};
  const SavedParameter sharded{{2, 3}, {}, 3, {{0, {0, 1}, {0, 4}}, {1, {0, 1}, {4, 6}}}};
  const SavedParameter split{
      {2, 3, 2}, 1, 2, {{0, {0, 2}, {0, 5}}, {1, {0, 2}, {5, 8}}, {2, {2, 3}, {0, 4}}}};
  std::vector<std::string> all;
  for (const SavedParameter& parameter : {whole, sharded, split}) {
    Manifest manifest{{2, 8, "data", {{"a", "b"}}}, {1, 2, 7}, "AdamW", "dp=2", {{"w", parameter}}};
    manifest.history = {{{"first", 2}, {"second", 1}}, {{"", "the weights 0"}}, "frozen"};
    manifest.settings = {{"heads", "2"}};
    manifest.description = {{"data.0", "/caf\xE9"}};
    if (parameter.arrays == 1) manifest.counters.loss_scale = 1024.0F;
    const Shards shards = make_shards(manifest);
    all.push_back(without_ending(manifest));
    all.push_back(joined({without_ending(manifest), shards[0], shards[1], shards[2]}));
    list_shards(manifest, shards);
    if (parameter.arrays == 1) all.push_back(joined({manifest_text(manifest), shards[0]}));
  }
  return all;
}

std::vector<std::string> words() {
  return with_json_words({"F16", "I64", "1048576", "1048577", "0123456789abcdef", "nan", "inf",
                          "\"format\":1", "\"segments\":2,"});
}

}  // namespace fuzz
