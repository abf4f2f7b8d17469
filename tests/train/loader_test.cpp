#include <condition_variable>
#include <mutex>
#include <numeric>
#include <set>
#include <thread>

#include "support/cpu.hpp"
#include "support/temp_folder.hpp"

namespace test::loader_test {

TEST_SUITE_BEGIN("train");

namespace {

using Numbers = zp::Batch<Tokens, Floats>;

/// Sample i is {i, i, i} with the label i / 2. It notes what is read, and by which thread.
struct Counting {
  Index count;
  Index broken = -1;
  mutable std::mutex mutex{};
  mutable std::condition_variable changed{};
  mutable std::vector<Index> read{};
  mutable std::set<std::thread::id> readers{};

  Index size() const { return count; }

  Numbers operator[](Index i) const {
    if (i == broken) throw std::runtime_error("unreadable");
    const std::lock_guard lock(mutex);
    read.push_back(i);
    readers.insert(std::this_thread::get_id());
    changed.notify_all();
    const auto id = static_cast<zp::Token>(i);
    return {Tokens({3}, {id, id, id}), Floats({}, {static_cast<float>(i) / 2})};
  }
};

using Steps = std::vector<std::vector<Index>>;

/// The samples of each step, joined over the data-parallel ranks.
Steps taken_by(const zp::Mesh& mesh, const Counting& data, const zp::LoaderOptions& options,
               std::size_t steps, Index start = 0) {
  std::vector<Steps> shares(zp::detail::to_size(mesh.dp), Steps(steps));
  zp::launch<zp::Cpu>(mesh, {.threads = 1}, [&](auto& rank) {
    zp::DataLoader loader(rank, data, options);
    loader.seek(start);
    for (std::size_t step = 0; step < steps; ++step) {
      const Numbers batch = loader.next();
      const Index rows = batch.y.size();
      CHECK(batch.x.shape() == zp::Shape{rows, 3});
      for (Index row = 0; row < rows && rank.index(zp::Axis::tp) == 0; ++row) {
        CHECK(static_cast<float>(batch.x[(3 * row) + 2]) == 2 * batch.y[row]);
        shares[zp::detail::to_size(rank.index(zp::Axis::dp))][step].push_back(batch.x[3 * row]);
      }
    }
  });
  Steps all(steps);
  for (const Steps& share : shares) {
    for (std::size_t step = 0; step < steps; ++step)
      all[step].insert(all[step].end(), share[step].begin(), share[step].end());
  }
  return all;
}

template <class Body>
void on_one_rank(const Body& body) {
  zp::launch<zp::Cpu>({}, {.threads = 1}, body);
}

}  // namespace

// Samples refer to their files, so temporary ones would dangle.
static_assert(std::is_constructible_v<zp::TokenSamples, zp::TokenFiles&, Index> &&
              !std::is_constructible_v<zp::TokenSamples, zp::TokenFiles, Index>);

TEST_CASE("an epoch's last samples are kept, dropped or filled up") {
  const Counting data{5};
  const auto taken = [&](zp::LastBatch last) {
    return taken_by({.dp = 2}, data, {.global_batch = 2, .last_batch = last}, 4);
  };
  CHECK(taken(zp::LastBatch::keep) == Steps{{0, 1}, {2, 3}, {4}, {0, 1}});
  CHECK(taken(zp::LastBatch::drop) == Steps{{0, 1}, {2, 3}, {0, 1}, {2, 3}});
  CHECK(taken(zp::LastBatch::fill) == Steps{{0, 1}, {2, 3}, {4, 0}, {1, 2}});
}

TEST_CASE("the steps that an order predicts are those that it takes, from any position") {
  for (const auto last : {zp::LastBatch::keep, zp::LastBatch::drop, zp::LastBatch::fill}) {
    for (Index samples = 1; samples <= 9; ++samples) {
      for (Index batch = 1; batch <= (last == zp::LastBatch::drop ? samples : 20); ++batch) {
        const zp::SampleOrder order(samples, batch, last, std::nullopt);
        for (Index start = 0; start <= 4 * samples; ++start) {
          Index steps = 0;
          for (Index at = order.resumed_at(start); at < 3 * samples; ++steps)
            at = order.resumed_at(order.step_from(at).end);
          CHECK(order.steps_until(3, start) == steps);
        }
      }
    }
  }
  const zp::SampleOrder huge(Index{1} << 50, 1, zp::LastBatch::keep, 1);
  CHECK(huge.steps_until(Index{1} << 40) == zp::SampleOrder::endless);
}

TEST_CASE("a shuffled epoch has each sample once, in an order of its own that is fixed for good") {
  for (const Index count : {1, 2, 3, 66, 199}) {
    const zp::SampleOrder order(count, 1, zp::LastBatch::keep, 7);
    std::vector<Index> in_order(zp::detail::to_size(count));
    std::iota(in_order.begin(), in_order.end(), 0);
    Steps epochs(2);
    for (Index at = 0; at < 2 * count; ++at)
      epochs[at < count ? 0 : 1].push_back(order.sample_at(at));
    for (const auto& epoch : epochs) CHECK(std::ranges::is_permutation(epoch, in_order));
    if (count > 10) CHECK((epochs[0] != epochs[1] && epochs[0] != in_order));
  }
  // Checkpoints hold only a position, so this is part of their format.
  const zp::SampleOrder order(1000, 1, zp::LastBatch::keep, 7);
  CHECK(std::vector{order.sample_at(0), order.sample_at(1), order.sample_at(1000)} ==
        std::vector<Index>{43, 635, 737});
}

TEST_CASE("no layout changes the order, and a rank reads only its share") {
  const zp::LoaderOptions options{.global_batch = 6, .shuffle_seed = 3};
  const Steps alone = taken_by({}, Counting{20}, options, 9);
  CHECK(taken_by({.dp = 4, .tp = 2}, Counting{20}, options, 9) == alone);
  CHECK(taken_by({.dp = 3}, Counting{20}, options, 4, 26) == Steps(alone.begin() + 5, alone.end()));
  CHECK(taken_by({}, Counting{20}, {.global_batch = 6, .shuffle_seed = 4}, 9) != alone);

  for (const bool all : {false, true}) {
    const Counting data{20};
    CHECK(taken_by({.dp = 3}, data, {6, 3, zp::LastBatch::keep, false, all}, 3) ==
          Steps(alone.begin(), alone.begin() + 3));
    CHECK(data.read.size() == (all ? 54 : 18));
  }
}

TEST_CASE("the next batch is read in the background, and its error waits for its turn") {
  const Counting data{8, 5};
  on_one_rank([&](auto& rank) {
    zp::DataLoader loader(rank, data, {.global_batch = 2});
    loader.next();
    {
      std::unique_lock lock(data.mutex);
      REQUIRE(data.changed.wait_for(lock, std::chrono::seconds(60),
                                    [&] { return data.read.size() == 4; }));
      CHECK(data.readers.size() == 2);
    }
    CHECK(loader.next().x[0] == 2);
    CHECK(error_of([&] { loader.next(); }) == "unreadable");
    CHECK(loader.position() == 4);
    loader.seek(6);
    CHECK(loader.next().x[0] == 6);
    loader.seek(2);  // not where it has read ahead
    CHECK(loader.next().x[0] == 2);
  });
}

TEST_CASE("a collate function pads samples of any type, by the global batch if asked") {
  const std::vector<std::string> words{"a", "bb", "cccc"};
  const auto pad = [](std::span<const std::string> some) {
    const Index length = std::ssize(*std::ranges::max_element(some, {}, &std::string::size));
    zp::TokenBatch batch{Tokens({std::ssize(some), length}), Tokens({std::ssize(some)})};
    for (Index row = 0; const std::string& word : some) {
      std::ranges::copy(word, &batch.x[row * length]);
      batch.y[row++] = static_cast<zp::Token>(word.size());
    }
    return batch;
  };
  zp::launch<zp::Cpu>({.dp = 4}, {.threads = 1}, [&](auto& rank) {
    const Index rows = rank.index() < 3 ? 1 : 0;
    const Index own_length = rank.index() < 3 ? 1 << rank.index() : 1;
    const zp::TokenBatch own =
        zp::DataLoader(rank, words, {.global_batch = 4, .collates_all = false}, pad).next();
    CHECK(own.x.shape() == zp::Shape{rows, own_length});
    const zp::TokenBatch cut = zp::DataLoader(rank, words, {.global_batch = 4}, pad).next();
    CHECK(cut.x == zp::own_rows(rank, pad(words)).x);
    CHECK(cut.x.shape() == zp::Shape{rows, 4});
    CHECK(cut.y == own.y);
  });
}

TEST_CASE("a loader refuses what makes no batch") {
  on_one_rank([&](auto& rank) {
    const std::vector<Numbers> ragged{{Tokens({2}), Floats({1})}, {Tokens({3}), Floats({1})}}, none;
    check_mentions(error_of([&] { zp::DataLoader(rank, ragged, {.global_batch = 2}).next(); }),
                   {"field 0", "[2]", "[3]", "collate"});
    const auto first = [](std::span<const Numbers> some) { return zp::Stack{}(some.first(1)); };
    check_mentions(
        error_of([&] { zp::DataLoader(rank, ragged, {.global_batch = 2}, first).next(); }),
        {"1 rows of 2 samples"});
    check_mentions(error_of([&] { zp::DataLoader(rank, none, {.global_batch = 2}).next(); }),
                   {"needs samples"});
    check_mentions(error_of([&] { zp::DataLoader(rank, ragged, {}).next(); }), {"global batch"});
    check_mentions(error_of([&] { zp::own_rows(rank, ragged[0]); }), {"one row per sample"});
  });
}

TEST_CASE("token samples overlap by one token, and take their labels through the mask") {
  const TempFolder folder;
  const std::string path =
      folder.write("ids.bin", std::string("\1\0\2\0\3\0\4\0\5\0\6\0\7\0\10\0", 16));
  const zp::TokenFiles files({path}, 9);
  const zp::TokenSamples samples(files, 3);
  CHECK(samples.size() == 2);
  CHECK(samples[1].x == Tokens({3}, {4, 5, 6}));
  CHECK(samples[1].y == Tokens({3}, {5, 6, 7}));
  check_mentions(error_of([&] { zp::TokenSamples(files, 8).size(); }),
                 {"ids.bin", "8 tokens", "9"});

  folder.write("ids.mask", std::string("\1\1\1\1\0\1\0\1", 8));
  const zp::TokenFiles masked({path}, 9);
  CHECK(zp::TokenSamples(masked, 3)[1].x == samples[1].x);
  CHECK(zp::TokenSamples(masked, 3)[1].y == Tokens({3}, {zp::ignored_label, 6, zp::ignored_label}));
  CHECK(zp::TokenSamples(masked, 3).identity() != samples.identity());
}

}  // namespace test::loader_test
