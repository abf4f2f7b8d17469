// Each rank's peak host memory in a save and a load. This replaces the program's allocator.

#include <atomic>
#include <cstdlib>
#include <new>

#include "support/checkpoints.hpp"
#include "zeropar/huggingface/model_export.hpp"
#include "zeropar/huggingface/model_import.hpp"

namespace {

struct Account {
  std::atomic<Index> live = 0, peak = 0;

  void add(Index bytes) {
    const Index now = live += bytes;
    for (Index known = peak; known < now && !peak.compare_exchange_weak(known, now);) {
    }
  }
};

std::array<Account, 4> ranks;
Account other_threads;
thread_local Account* account = &other_threads;

struct alignas(std::max_align_t) Label {
  Account* owner;
  Index bytes;
};

}  // namespace

void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept {
  void* memory = std::malloc(sizeof(Label) + bytes);
  if (memory == nullptr) return nullptr;
  account->add(static_cast<Index>(bytes));
  return new (memory) Label{account, static_cast<Index>(bytes)} + 1;
}
void* operator new(std::size_t bytes) {
  void* data = operator new(bytes, std::nothrow);
  if (data == nullptr) throw std::bad_alloc();
  return data;
}
void operator delete(void* data) noexcept {
  if (data == nullptr) return;
  Label* label = static_cast<Label*>(data) - 1;
  label->owner->add(-label->bytes);
  std::free(label);
}
void operator delete(void* data, std::size_t) noexcept { operator delete(data); }
// A sanitizer's own forms would not come here, so each is replaced.
void* operator new[](std::size_t bytes, const std::nothrow_t&) noexcept {
  return operator new(bytes, std::nothrow);
}
void* operator new[](std::size_t bytes) { return operator new(bytes); }
void operator delete[](void* data) noexcept { operator delete(data); }
void operator delete[](void* data, std::size_t) noexcept { operator delete(data); }

namespace test::memory_test {

TEST_SUITE_BEGIN("memory");

namespace {

/// The most that `action` adds on this rank: its heap, that of all helper threads, and its pool.
Index growth_in(Rank& rank, const std::function<void()>& action) {
  account = &ranks[zp::detail::to_size(rank.index())];
  rank.first_text("", "a barrier");
  for (Account* counted : {account, &other_threads}) counted->peak = counted->live.load();
  rank.memory().reset_peak();
  const Index before = account->live + other_threads.live + rank.memory().live().total;
  rank.first_text("", "a barrier");
  action();
  return account->peak + other_threads.peak + rank.memory().peak().total - before;
}

}  // namespace

TEST_CASE("under ZeRO-3 a rank needs a small buffer, and its own shard for a background save") {
  const TowerSize size{.layers = 32, .size = 512, .bias = false};
  const Index shard = size.layers * size.size * size.size * 12 / 4;  // 24 MiB
  constexpr Index tables = 1 << 20, block = 4 << 20;
  const TempFolder folder;
  const auto save = [&](Rank& rank, TowerEngine& engine) {
    for (const bool background : {false, true}) {
      Saver saver(rank, folder.path(), {.keep = 1, .background = background});
      const Index growth = growth_in(rank, [&] {
        saver.save(engine, {});
        saver.wait();
      });
      CHECK(growth > (background ? shard : 0));
      CHECK(growth <= (background ? shard : 0) + tables);
    }
  };
  with_tower({{.dp = 4}, 3}, save, size);
  for (const zp::Mesh mesh : {zp::Mesh{.dp = 4}, zp::Mesh{.dp = 2, .tp = 2}}) {
    const auto load = [&](Rank& rank, TowerEngine& engine) {
      const Index growth = growth_in(rank, [&] {
        for (int time = 0; time < 2; ++time)
          zp::load_checkpoint(engine, folder.path());  // new, then used
      });
      CHECK(growth <= block + tables);
    };
    with_tower({mesh, 3}, load, size);
  }
}

TEST_CASE("tensors of many blocks are read in blocks, however they were split") {
  struct Wide {
    zp::Parallel<zp::ColWise, zp::Linear> rows;
    zp::Parallel<zp::RowWise, zp::Linear> columns;

    explicit Wide(const zp::Scope& s)
        : rows(s / "rows", 2001, 3301), columns(s / "columns", 3301, 2001) {}
  };
  const TempFolder folder;
  Named saved;
  with_engine<Wide>({{.tp = 2}}, zp::Sgd{}, [&](Rank& rank, auto& engine) {
    Saver saver(rank, folder.path());
    CHECK(growth_in(rank, [&] { saver.save(engine, {}); }) <= 1 << 20);
    const Named weights = all_weights(engine);
    if (rank.index() == 0) saved = weights;
  });
  for (const zp::Mesh mesh : {zp::Mesh{.dp = 3}, zp::Mesh{.tp = 3}}) {
    with_engine<Wide>({mesh, 3, 1, {.seed = 1}}, zp::Sgd{}, [&](Rank& rank, auto& engine) {
      // One block for each of the two tp shards that were saved.
      CHECK(growth_in(rank, [&] { zp::load_checkpoint(engine, folder.path()); }) <= 9 << 20);
      const Named weights = all_weights(engine);
      if (rank.index() == 0) CHECK(weights == saved);
    });
  }
}

TEST_CASE("a Hugging Face folder is written and read one tensor at a time") {
  const zp::LlamaConfig config{
      .vocabulary = 512, .hidden = 256, .intermediate = 512, .layers = 8, .heads = 4};
  constexpr Index largest = Index{512} * 256 * 4;  // of a model of 21 MiB
  const TempFolder folder;
  const auto body = [&](Rank& rank, auto& engine) {
    const Index writing = growth_in(rank, [&] { zp::export_model(engine, folder.path()); });
    CHECK(writing >= largest);
    CHECK(writing <= 5 * largest);
    const Index reading = growth_in(rank, [&] { zp::load_model(engine, folder.path()); });
    CHECK(reading <= 5 * largest);
  };
  with_engine<zp::Llama<zp::LlamaTensorParallel>>({{.dp = 2, .tp = 2}, 3}, zp::Sgd{}, body, config);
}

}  // namespace test::memory_test
