// Loading what is damaged or does not fit: every rank is told the file and the cause, and neither
// the engine nor the folder changes.

#include "support/checkpoints.hpp"

namespace test::damage_test {

namespace fs = std::filesystem;

TEST_SUITE_BEGIN("damage");

namespace {

const Layout two_by_two{{.dp = 2, .tp = 2}, 1};

/// A folder with the checkpoints of steps 1 and 2.
struct Saved {
  TempFolder folder;
  std::string older = folder.path() + "/000001-step-1";
  std::string newest = folder.path() + "/000002-step-2";
  std::string manifest = newest + "/manifest.json";
  std::string shard = newest + "/rank-3.safetensors";

  Saved() {
    with_tower(two_by_two, [&](Rank& rank, TowerEngine& engine) {
      Saver saver(rank, folder.path());
      for (Index step = 0; step < 2; ++step) {
        train_tower(engine, step, step + 1);
        saver.save(engine, {step + 1});
      }
    });
  }

  /// An engine that is refused, new or in mid-run, ends with the bits of one that never tried.
  void check_refused(std::initializer_list<std::string> parts) const {
    const Layout layout{{.dp = 3}, 2, 1, {.seed = 3}};
    const auto files = files_in(folder.path());
    for (const Index steps : {0, 2}) {
      State state;
      with_tower(layout, [&](Rank&, TowerEngine& engine) {
        train_tower(engine, 0, steps);
        check_mentions(error_of([&] { zp::load_checkpoint(engine, folder.path()); }), parts);
        train_tower(engine, steps, 3);
        state.add(training_of(engine));
      });
      CHECK(state == tower_after(layout, 3));
    }
    CHECK(files_in(folder.path()) == files);
    CHECK(load_tower(layout, older).second == tower_after(two_by_two, 1));
  }

  /// With a checksum to match, as a program that means it would write it.
  void edit_manifest(const std::string& from, const std::string& to) const {
    std::string text = contents_of(manifest);
    text.erase(text.rfind(R"(,"checksum":)"));
    REQUIRE(text.find(from) != std::string::npos);
    text.replace(text.find(from), from.size(), to);
    overwrite(manifest, text + zp::detail::manifest_ending(text));
  }
};

void flip(const std::string& path, std::size_t byte, std::size_t bit = 0) {
  std::string contents = contents_of(path);
  contents.at(byte) = static_cast<char>(contents[byte] ^ (1 << bit));
  overwrite(path, contents);
}

}  // namespace

TEST_CASE_FIXTURE(Saved, "a shard that is missing, cut short, too long or a folder") {
  const std::string whole = contents_of(shard);
  for (const std::size_t size : {std::size_t{3}, std::size_t{40}, whole.size() - 1}) {
    overwrite(shard, whole.substr(0, size));
    check_refused({shard, "is truncated", concat(size, " bytes"), concat(whole.size())});
  }
  overwrite(shard, whole + "x");
  check_refused({shard, "is damaged", concat(whole.size() + 1, " bytes")});
  overwrite(shard, "");
  check_refused({shard, "is empty"});
  fs::remove(shard);
  check_refused({shard, "No such file"});
  fs::create_directory(shard);
  check_refused({shard, "a folder"});
}

TEST_CASE_FIXTURE(Saved, "a shard of another step") {
  overwrite(shard, contents_of(older + "/rank-3.safetensors"));
  check_refused({shard, "is damaged", "checksum"});
}

TEST_CASE_FIXTURE(Saved, "a flipped bit in the data, in a header or in the manifest") {
  const auto check_flip = [&](const std::string& path, std::size_t byte, const char* cause) {
    flip(path, byte);
    check_refused({path, cause});
    flip(path, byte);
  };
  // The last that is read, so that all the rest would have been loaded by then.
  check_flip(shard, contents_of(shard).size() - 1, "the checksum of layers.1.linear.weight:state1");
  check_flip(shard, 5, "the checksum of its header");
  check_flip(shard, contents_of(shard).find("\"pt\"") + 1, "the checksum of its header");
  check_flip(manifest, contents_of(manifest).find("\"step\":2") + 7, "its checksum does not match");
}

TEST_CASE_FIXTURE(Saved, "damage costs no weights that were assigned, even on one stage alone") {
  flip(shard, contents_of(shard).size() - 1);
  State before, after;
  with_tower({{.pp = 2}}, [&](Rank&, TowerEngine& engine) {
    engine.assign("layers.0.linear.weight", random_floats({6, 6}, 1));
    before.add(training_of(engine));
    check_mentions(error_of([&] { zp::load_checkpoint(engine, newest); }), {shard, "checksum"});
    after.add(training_of(engine));
  });
  CHECK(after == before);
}

TEST_CASE_FIXTURE(Saved, "no byte of any file can change unnoticed") {
  with_tower({}, [&](Rank&, TowerEngine& engine) {
    for (const std::string& name : names_in(newest)) {
      const std::string path = concat(newest, "/", name);
      for (std::size_t byte = 0; byte < fs::file_size(path); ++byte) {
        flip(path, byte, byte % 8);
        CAPTURE(byte);
        check_mentions(error_of([&] { zp::load_checkpoint(engine, newest); }), {path});
        flip(path, byte, byte % 8);
      }
    }
    CHECK(zp::load_checkpoint(engine, newest).step == 2);
  });
}

TEST_CASE_FIXTURE(Saved, "a manifest that is missing, cut short or too large") {
  overwrite(manifest, contents_of(manifest).substr(0, 300));
  check_refused({manifest, "truncated"});
  fs::resize_file(manifest, Index{1} << 36);
  check_mentions(error_of([&] { load_tower({}, newest); }), {manifest, "at most 67108864"});
  fs::remove(manifest);
  check_refused({manifest, "No such file"});
  CHECK(zp::find_checkpoint(newest) == newest);  // or a run would silently start afresh
}

TEST_CASE_FIXTURE(Saved, "a newer format") {
  edit_manifest(R"("format":2)", R"("format":3)");
  check_refused({manifest, "has format 3", "reads formats up to 2"});
  overwrite(manifest, R"({"format": 7, "all else": "is new"})");
  check_refused({manifest, "has format 7", "reads formats up to 2"});
}

TEST_CASE_FIXTURE(Saved, "a manifest cannot point outside its folder, or beyond a tensor") {
  const std::string original = contents_of(manifest);
  const auto check_edit = [&](const char* from, const char* to, const char* cause) {
    edit_manifest(from, to);
    check_refused({manifest, cause});
    overwrite(manifest, original);
  };
  const char* piece = R"("pieces":[{"rank":0)";
  check_edit(piece, R"("pieces":[{"rank":"0/../../000001-step-1/rank-0")",
             "\"rank\" must be an integer");
  check_edit(R"("shards":[{"rank":0)", R"("shards":[{"rank":"../x")",
             "\"rank\" must be an integer");
  check_edit(piece, R"("pieces":[{"rank":-1)", "\"rank\" must be an integer");
  check_edit(piece, R"("pieces":[{"rank":9)", "rank-9.safetensors, which it does not list");
  check_edit(R"("header_bytes":)", R"("header_bytes":99999999)", "\"header_bytes\" must be");
  check_edit(R"("elements":[0,8])", R"("elements":[0,9])", "do not make up its shape");
  check_edit(R"("elements":[0,8])", R"("elements":[0,99999999999])", "\"checksums\" must be");
  check_edit(R"("split":[3,6])", R"("split":[3,7])", "do not make up its shape");
  check_edit(R"("shape":[6,6])", R"("shape":[6,999999999999999999])", "\"shape\" must be");
  check_edit(R"("split_dim":0)", R"("split_dim":2)", "\"split_dim\" must be");
}

TEST_CASE_FIXTURE(Saved, "another model's checkpoint names the tensor that differs") {
  const auto check_other = [&](const TowerSize& size, const char* cause) {
    State before, after;
    const auto body = [&](Rank&, TowerEngine& engine) {
      before.add(training_of(engine));
      for (const zp::Restore what : {zp::Restore::everything, zp::Restore::weights}) {
        check_mentions(error_of([&] { zp::load_checkpoint(engine, newest, what); }),
                       {manifest, "another model's", cause});
      }
      after.add(training_of(engine));
    };
    with_tower({{.dp = 2}, 3}, body, size);
    CHECK(after == before);
  };
  check_other({.layers = 3}, "lacks the parameter layers.2.linear.weight");
  check_other({.bias = false}, "unexpected parameter layers.0.linear.bias");
  check_other({.size = 5}, "layers.0.linear.weight is [6, 6], not [5, 5]");
}

TEST_CASE_FIXTURE(Saved,
                  "ranks that find different checkpoints under their paths do not mix them") {
  with_tower({{.dp = 2}, 3}, [&](Rank& rank, TowerEngine& engine) {
    const std::string& mine = rank.index() == 0 ? newest : older;
    check_mentions(error_of([&] { zp::load_checkpoint(engine, mine); }),
                   {older, "on rank 1 is not the one that rank 0 has"});
  });
}

TEST_CASE("a path with no checkpoint") {
  const TempFolder folder;
  const std::string absent = folder.path() + "/absent";
  const std::string file = folder.write("notes.txt", "x");
  CHECK(!zp::find_checkpoint(folder.path()));
  CHECK(!zp::find_checkpoint(absent));
  const auto error_for = [](const std::string& path) {
    return error_of([&] { load_tower({{.dp = 2}}, path); });
  };
  check_mentions(error_for(folder.path()), {folder.path(), "has no complete checkpoint"});
  check_mentions(error_for(absent), {absent, "is not a folder"});
  check_mentions(error_for(file), {file, "Not a directory"});
}

}  // namespace test::damage_test
