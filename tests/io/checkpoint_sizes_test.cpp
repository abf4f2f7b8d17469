// A parameter of 2^31 + 5 elements. With ZEROPAR_HUGE=AdamW (33 GiB of memory, 24 GiB of disk) or
// ZEROPAR_HUGE=Sgd (17 and 8) it is also really trained, saved and loaded.

#include <cstdlib>

#include "support/checkpoints.hpp"

namespace test::checkpoint_sizes_test {

namespace detail = zp::detail;
using zp::Range;

TEST_SUITE_BEGIN("sizes");

namespace {

constexpr Index elements = (Index{1} << 31) + 5;
const zp::Shape shape{49, 43'826'197};
constexpr std::array<Index, 4> watched{0, (Index{1} << 31) - 1, Index{1} << 31, elements - 1};

/// What each rank saves. At stage 0 each owns everything.
std::vector<Range> planned(int ranks, int stage, Index owned) {
  std::deque<zp::ParameterRecord> records(1);
  records[0].shape = shape;
  std::vector<Range> pieces;
  for (int rank = 0; rank < ranks; ++rank) {
    const zp::Group all{zp::Axis::dp, std::vector<int>(detail::to_size(ranks)), rank, 0};
    const zp::Group alone{zp::Axis::dp, {rank}, 0, 1};
    const detail::Sharding sharding{stage > 0 ? all : alone, stage > 0 ? alone : all, alone};
    const detail::Partition partition(records, 1, sharding, sharding, stage, {});
    CHECK(partition.flats()[0].owned.size() == owned);
    pieces.push_back(detail::saved_elements(partition.owned_piece(records[0])));
  }
  return pieces;
}

float mark(int array, std::size_t place) {
  return static_cast<float>((10 * array) + 1) + static_cast<float>(place);
}

/// A rank's files as `write_shard` makes them, but sparse: zeros, except for the watched elements.
void write_sparse(const std::string& draft, Index rank, Range piece) {
  std::vector<detail::TensorHeading> tensors;
  for (const char* name : {"w:weights", "w:state0", "w:state1"})
    tensors.push_back({name, {piece.size()}, zp::DType::fp32});
  const std::string header = detail::SafetensorsWriter::header_of(tensors);
  const std::string path = concat(draft, "/rank-", rank, ".safetensors");
  overwrite(path, header);
  std::filesystem::resize_file(path, header.size() + detail::to_size(12 * piece.size()));
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);

  constexpr Index block = 1 << 20;
  const std::string of_zeros = detail::checksum(std::vector<float>(block).data(), 4 * block);
  detail::SavedPiece saved{rank, {0, 1}, piece};
  for (int array = 0; array < 3; ++array) {
    std::string& checksums = saved.checksums.emplace_back();
    for (Index first = piece.begin; first < piece.end; first += block) {
      const Index count = std::min(block, piece.end - first);
      std::vector<float> values(count < block ? detail::to_size(count) : 0);
      for (std::size_t place = 0; place < watched.size(); ++place) {
        const Index at = watched[place];
        if (at < first || at >= first + count) continue;
        values.resize(detail::to_size(count));
        const float& value = values[detail::to_size(at - first)] = mark(array, place);
        file.seekp(std::ssize(header) + (4 * ((array * piece.size()) + at - piece.begin)));
        file.write(reinterpret_cast<const char*>(&value), 4);
      }
      checksums += values.empty() ? of_zeros : detail::checksum(values.data(), 4 * count);
    }
  }
  const detail::Manifest own{.parameters = {{"w", {shape, {}, 3, {saved}}}},
                             .shards = {{rank, detail::describe_shard(tensors)}},
                             .history = {{{"a run", 1}}}};
  overwrite(detail::own_manifest_path(draft, rank), detail::manifest_text(own));
}

}  // namespace

TEST_CASE("offsets and byte counts are exact on one rank and on three") {
  const std::vector<Range> whole{{0, 2'147'483'653}};
  const std::vector<Range> thirds{
      {0, 715'827'888}, {715'827'888, 1'431'655'776}, {1'431'655'776, 2'147'483'653}};
  CHECK(planned(1, 3, 2'147'483'656) == whole);
  CHECK(planned(3, 3, 715'827'888) == thirds);
  CHECK(planned(3, 0, 2'147'483'656) == thirds);
  for (const std::vector<Range>& pieces : {whole, thirds}) {
    const TempFolder temporary;
    const detail::CheckpointFolder folder(temporary.path());
    const std::string draft = folder.make_draft();
    for (Index rank = 0; rank < std::ssize(pieces); ++rank)
      write_sparse(draft, rank, pieces[detail::to_size(rank)]);
    detail::CheckpointReader reader(*detail::commit_draft(folder, draft, std::ssize(pieces), {}));

    Index bytes = 0;
    for (const auto& [rank, shard] : reader.manifest().shards)
      bytes += shard.bytes - shard.header_bytes;
    CHECK(bytes == 25'769'803'836);
    for (int array = 0; array < 3; ++array) {
      std::vector<float> read(7, -1.0F);
      reader.read("w", array, watched[1] - 1, 7, read.data());
      CHECK(read == std::vector<float>{0, mark(array, 1), mark(array, 2), 0, 0, 0, mark(array, 3)});
      reader.read("w", array, 0, 7, read.data());
      CHECK(read == std::vector<float>{mark(array, 0), 0, 0, 0, 0, 0, 0});
      reader.read("w", array, thirds[2].begin - 3, 7, read.data());
      CHECK(read == std::vector<float>(7));
    }
  }
}

TEST_CASE("one step changes the first, the last and the middle elements alike, and they reload" *
          doctest::skip(std::getenv("ZEROPAR_HUGE") == nullptr)) {
  const char* asked = std::getenv("ZEROPAR_HUGE");
  const zp::AnyOptimizer optimizer = asked != nullptr && std::string_view(asked) == "Sgd"
                                         ? zp::AnyOptimizer(zp::Sgd{.lr = 0.25F})
                                         : zp::AdamW{.lr = 0.25F};
  const TempFolder folder;
  std::array<std::vector<float>, 2> seen;
  for (const bool saves : {true, false}) {
    const auto body = [&](Rank& rank, auto& engine) {
      if (saves) {
        Regression batch{Floats({1, shape[1]}), Floats({1, 1})};
        std::fill(batch.x.begin(), batch.x.end(), 1.0F);
        engine.step(batch, [](auto& bag, auto& micro) {
          return zp::sum_loss(zp::linear(micro.x, bag["w"]), 1.0F);
        });
        Saver(rank, folder.path()).save(engine, {1});
      } else {
        zp::load_checkpoint(engine, folder.path());
      }
      const auto& shard = training_of(engine).update_plan()->shards()[0];
      for (const Index at : watched) {
        const float weight = *training_of(engine).state().master(*shard.flat).floats(at);
        CHECK(weight == doctest::Approx(0.75));
        seen[saves ? 0 : 1].push_back(weight);
        for (const detail::Held& moment : shard.states) {
          if (moment) seen[saves ? 0 : 1].push_back(*moment.floats(at));
        }
      }
    };
    with_engine<Bag>({}, optimizer, body,
                     Bag::Items{{"w", shape, zp::Init::constant(saves ? 1 : 0)}});
  }
  CHECK(seen[0] == seen[1]);
}

}  // namespace test::checkpoint_sizes_test
