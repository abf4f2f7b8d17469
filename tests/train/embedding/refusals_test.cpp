// What the sharded optimizer refuses of a caller, and that it goes on afterwards.

#include <sys/mman.h>

#include "support/runs.hpp"

namespace test::refusals_test {

TEST_SUITE_BEGIN("embedding");

namespace {

using Rank = zp::Rank<zp::Cpu>;
using List = std::vector<zp::BorrowedParameter>;
using Policy = zp::Policy<zp::Zero<1>>;

/// Rank 1 alone makes the change, and both must get the error.
void check_refused(const std::function<void(List&, float*)>& change,
                   std::initializer_list<std::string> words) {
  zp::launch<zp::Cpu>({.dp = 2}, [&](Rank& rank) {
    std::vector<float> memory(64);
    float* m = memory.data();
    List list{{"first", m, {}, {8}, m + 32}, {"second", m + 8, {}, {8}, m + 40}};
    if (rank.index() == 1) change(list, m);
    check_mentions(error_of([&] { zp::shard_optimizer<Policy>(rank, zp::AdamW{}, list); }), words);
  });
}

}  // namespace

TEST_CASE("a bad registration on one rank names its buffer on all") {
  check_refused([](List& l, float* m) { l[1].weights = m + 7; },
                {"weights of second overlaps", "first"});
  check_refused([](List& l, float* m) { l[1] = {"second", m, {}, {4}}; },
                {"second overlaps", "first"});
  check_refused([](List& l, float* m) { l[0].weights = m + 9, l[0].shape = {2}; },
                {"second overlaps"});
  check_refused([](List& l, float* m) { l[1].gradient = m + 32; }, {"gradient of second overlaps"});
  check_refused([](List& l, float* m) { l[1].gradient = m; },
                {"gradient of second", "weights of first"});
  check_refused([](List& l, float*) { l[1].name = "first"; }, {"first is registered twice"});
  check_refused([](List& l, float*) { l[1].weights = nullptr; }, {"weights of second is null"});
  check_refused([](List& l, float* m) { l[1].weights = reinterpret_cast<char*>(m + 8) + 2; },
                {"second is not aligned"});
  check_refused([](List& l, float* m) { l[1].moments = {m}; }, {"second comes with 1 moments"});
  check_refused([](List& l, float*) { l[1].split_dim = 1; }, {"second", "no dimension 1"});
  check_refused([](List& l, float*) { l[1].shape = {0}; }, {"second", "empty shape"});

  // A GPU's addresses are mapped like this on the host.
  void* elsewhere = mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  check_refused([&](List& l, float*) { l[1].weights = elsewhere; },
                {"second do not lie on the CPU"});
  munmap(elsewhere, 4096);
}

TEST_CASE("ranks that register different lists are told which buffer differs") {
  check_refused([](List& l, float*) { l.pop_back(); }, {"did not start alike", "second"});
  check_refused([](List& l, float*) { std::swap(l[0], l[1]); }, {"first", "second"});
  check_refused([](List& l, float*) { l[1].shape = {2, 4}; }, {"second [8]", "second [2, 4]"});
  check_refused([](List& l, float*) { l[1].dtype = zp::DType::bf16; }, {"second", "bf16"});
  check_refused([](List& l, float*) { l[1].block = "b"; }, {"second = in block b"});
  check_refused([](List& l, float* m) { l[1].weights = m; }, {"second"});
}

TEST_CASE("calls out of order are refused, and lose nothing") {
  zp::launch<zp::Cpu>({.dp = 2}, [](Rank& rank) {
    std::array<float, 3> w{};
    const float one = 1.0F;
    auto optimizer =
        zp::shard_optimizer<Policy>(rank, zp::Sgd{.lr = 1.0F},
                                    {{"a", w.data(), {}, {}, &one},
                                     {"b", &w[1]},
                                     {.name = "c", .weights = &w[2], .trainable = false}});
    const auto refused = [](const auto& call, const char* words) {
      check_mentions(error_of(call), {words});
    };
    refused([&] { optimizer.step(); }, "no gradients");
    refused([&] { optimizer.ready("a"); }, "a came outside a backward pass");
    refused([&] { optimizer.begin_backward(-1.0F); }, "not negative");
    refused([&] { optimizer.add_gradients(); }, "b was registered with no gradient");
    refused([&] { optimizer.release("a"); }, "a is not acquired");
    refused([&] { optimizer.data<float>("a"); }, "not acquired");
    optimizer.begin_backward();
    optimizer.ready("a");
    refused([&] { optimizer.ready("a"); }, "gradient of a was marked ready twice");
    refused([&] { optimizer.ready("b"); }, "needs a pointer");
    refused([&] { optimizer.ready("b", w.data()); },
            "gradient of b overlaps that of the weights of a");
    refused([&] { optimizer.ready("c", &one); }, "c is frozen");
    refused([&] { optimizer.ready("d"); }, "no parameter is registered as \"d\"");
    refused([&] { optimizer.weights("a"); }, "call step first");
    optimizer.ready("b", &one);
    refused([&] { optimizer.ready("b", &one); }, "b was marked ready twice");
    refused([&] { optimizer.begin_backward(); }, "has had its 1 micro-batches");
    optimizer.acquire("a");
    refused([&] { optimizer.acquire("a"); }, "already acquired");
    refused([&] { optimizer.step(); }, "block a is acquired");
    optimizer.release("a");
    optimizer.step();
    CHECK(w == std::array{-1.0F, -1.0F, 0.0F});
  });
}

}  // namespace test::refusals_test
