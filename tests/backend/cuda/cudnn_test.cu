// cuDNN's attention against the CPU, and the choice between it and the builtin kernels.

#include <doctest/doctest.h>

#include <cmath>
#include <numeric>
#include <string>
#include <vector>

#include "harness.hpp"
#include "support/packed.hpp"
#include "zeropar/backend/cpu/attention.hpp"
#include "zeropar/backend/cuda/attention.hpp"

#ifdef ZEROPAR_GPUSIM
#include "gpusim/control.hpp"
#include "gpusim/cudnn.hpp"
#endif

namespace zeropar::kernel_test::cudnn_test {
namespace {

namespace cudnn = detail::cudnn;
using detail::cuda::AttentionPath;
using test::Packed;

struct Case {
  kernels::AttentionShape shape{2, 128, 2, 1, 32, 0.25F, true};
  Packed packed{};
  Index first_query = 0, first_key = 0;
  std::uint32_t dropout = 0;
  Alignment alignment = Alignment::aligned;
};

/// The first five arrays are the results. As in a ring, backward gets another output and a larger
/// log-sum-exp than forward gave. They derive from `reference`, which is null on the CPU.
template <class S, class T, class Run>
void issue(Arrays<S, T>& arrays, const Case& c, const std::vector<Block>* reference,
           const Run& run) {
  const kernels::AttentionShape& s = c.shape;
  const Index weights = s.batch * s.sequence * s.heads;
  const Index queries = weights * s.head_size;
  const Index keys = s.batch * s.sequence * s.kv_heads * s.head_size;
  kernels::AttentionForward<S> f{arrays.output(queries), arrays.floats(weights)};
  kernels::AttentionBackward<S> b{arrays.output(queries), arrays.output(keys), arrays.output(keys)};
  b.shape = f.shape = s;
  b.q = f.q = arrays.input(queries, uniform(1));
  b.k = f.k = arrays.input(keys, uniform(2));
  b.v = f.v = arrays.input(keys, uniform(3));
  b.dout = arrays.input(queries, uniform(4));
  b.dropout.noise = f.dropout.noise = noise_in(arrays, c.dropout);
  if (c.packed.rows() > 0) {
    b.documents = f.documents = kernels::AttentionDocuments{
        {arrays.copy_of(c.packed.spans()), c.packed.length()}, c.first_query, c.first_key};
  }
  if (reference == nullptr) run(f);
  const auto result = [&](std::size_t array, Index i) {
    if (reference != nullptr) return (*reference)[array][i];
    return array == 0 ? to_float(f.out[i]) : f.log_sum_exp[i];
  };
  b.out = arrays.input(queries, [&](Index i) { return result(0, i) / 2; });
  b.log_sum_exp =
      arrays.floats(weights, [&](Index i) { return std::max(result(1, i), -9.0F) + 1; });
  reference == nullptr ? run(b) : run(f, b);
}

/// The GPU rounds the weights, their gradients, and perhaps each head's share of dk and dv.
void check_close(const Block& actual, const Block& expected, DType dtype) {
  const double rounding = dtype == DType::bf16 ? 0x1p-8 : 0x1p-11;
  double squares = 0;
  double errors = 0;
  double largest = 0;
  double largest_error = 0;
  for (Index i = 0; i < expected.count(); ++i) {
    if (actual[i] == -infinity && expected[i] == -infinity) continue;
    const double error = std::fabs(actual[i] - expected[i]);
    squares += expected[i] * expected[i];
    errors += error * error;
    largest = std::max<double>(largest, std::fabs(expected[i]));
    largest_error = std::max(largest_error, error);
  }
  CHECK(std::sqrt(errors) <= 2 * rounding * std::sqrt(squares));
  CHECK(largest_error <= 4 * rounding * largest);
}

/// Compares both passes with the CPU, and with themselves when replayed from a graph.
template <class T = BFloat16>
void compare(Queue& queue, const Case& c) {
  INFO(c.shape.batch, " x ", c.shape.sequence, ", causal ", c.shape.causal);
  detail::cpu::Workers workers(1, detail::cpu::chosen_isa());
  Arrays<float, T> host(nullptr, Alignment::aligned);
  issue(host, c, nullptr, [&](const auto&... passes) { (compute(workers, passes), ...); });
  const std::vector<Block> expected = std::move(host).finish();
  const auto on_gpu = [&](bool captured) {
    Arrays<T, T> device(&queue, c.alignment);
    issue(device, c, &expected, [&](const auto&... passes) {
      run_on(queue, [&] { (compute(queue, passes), ...); }, captured);
    });
    return std::move(device).finish();
  };
  const std::vector<Block> actual = on_gpu(false);
  const std::vector<Block> replayed = on_gpu(true);
  for (std::size_t array = 0; array < 5; ++array) {
    CAPTURE(array);
    check_close(actual[array], expected[array], dtype_of<T>);
    CHECK((actual[array].bytes == replayed[array].bytes));
  }
}

template <class Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

void check_mentions(const std::string& text, const std::string& part) {
  CHECK_MESSAGE(text.find(part) != std::string::npos, text, " lacks ", part);
}

/// The simulator poses as a GPU of this capability.
struct Machine {
#ifdef ZEROPAR_GPUSIM
  explicit Machine(int capability, std::size_t mebibytes = 8192)
      : scope({.seed = gpusim::settings().seed,
               .compute_capability = capability,
               .memory_bytes = mebibytes << 20}) {}
  gpusim::ScopedSettings scope;
#else
  explicit Machine(int) {}
#endif
};

/// False, with a message, on a real machine whose cuDNN lacks the backward pass of such a case.
bool can_run(Queue& queue, bool packed) {
  const cudnn::Installation found = cudnn::installation();
  const cudnn::Request request{
      cudnn::Pass::backward, {DType::bf16, 2, 1, 32, true, packed, false}, 2, 100};
  const cudnn::Platform platform{found.version, queue.gpu.capability(), queue.gpu.memory()};
  const std::string why = found.version == 0 ? found.why_none : obstacle(request, platform);
#ifdef ZEROPAR_GPUSIM
  REQUIRE(why == "");
#endif
  if (!why.empty()) MESSAGE("skipped, because ", why);
  return why.empty();
}

}  // namespace

TEST_SUITE_BEGIN("cudnn");

TEST_CASE_TEMPLATE("cuDNN agrees with the CPU, masked or not", T, BFloat16, Float16) {
  Queue queue(AttentionKernels::cudnn);
  if (!can_run(queue, false)) return;
  compare<T>(queue, {{3, 128, 4, 2, 32, 0.25F, true}});
  compare<T>(queue, {{2, 37, 1, 1, 64, 0.1F, false}});
  CHECK(queue.gpu.attention_paths().size() == 4);
}

TEST_CASE("cuDNN takes packed documents, and leaves too many of them to the builtin kernels") {
  const Machine machine(90);
  Queue queue(AttentionKernels::cudnn);
  if (!can_run(queue, true)) return;
  const auto with_documents = [](Index count) {
    std::vector<Index> ends(to_size(count - 2));
    std::iota(ends.begin(), ends.end(), 0);
    return Case{.shape = {2, 100, 2, 1, 32, 0.25F, true}, .packed = {100, {{}, ends}}};
  };
  const Index slots = cudnn::document_slots(2, 100);
  for (const Index count : {Index{2}, slots, slots + 1, Index{101}}) {
    CAPTURE(count);
#ifdef ZEROPAR_GPUSIM
    gpusim::reset_statistics();
#endif
    compare(queue, with_documents(count));
#ifdef ZEROPAR_GPUSIM
    const bool builtin_ran = gpusim::kernel_statistics("attention::").global_bytes_written > 0;
    CHECK(builtin_ran == (count == 2 || count > slots));  // the first case brings the trial
#endif
  }
  compare(queue, {{5, 300, 2, 1, 32, 0.25F, true}, Packed::edge_cases(300)});
  // A piece of a ring, whose edges cut documents.
  compare(queue, {{5, 40, 2, 1, 32, 0.25F, true}, Packed::edge_cases(160), 30, 30});

  // Every token is a document, with a head size that has no builtin kernel for tensor cores.
  Case singles{{1, 50, 1, 1, 8, 0.5F, false}, {50, {{}}}};
  compare<Float16>(queue, singles);
  for (Index i = 0; i < 50; ++i) singles.packed.tokens[i] = Packed::end;
  compare<Float16>(queue, singles);
}

TEST_CASE(
    "what cuDNN cannot do goes to the builtin kernels, or is an error if cuDNN was asked for") {
  const Machine machine(90);
  Queue automatic(AttentionKernels::automatic);
  Queue insisting(AttentionKernels::cudnn);
  if (!can_run(automatic, true)) return;
  const auto check_refused = [&](auto element, const Case& c, const char* cause) {
    compare<decltype(element)>(automatic, c);
    CHECK(!automatic.gpu.attention_paths().back().on_cudnn);
    check_mentions(automatic.gpu.attention_paths().back().why_not, cause);
    check_mentions(error_of([&] { compare<decltype(element)>(insisting, c); }), cause);
  };
  const kernels::AttentionShape small{1, 9, 1, 1, 32, 0.25F, false};
  check_refused(float{}, {small}, "fp32");
  check_refused(BFloat16{}, {.shape = small, .dropout = 9000}, "dropout");
  check_refused(BFloat16{}, {.shape = small, .alignment = Alignment::shifted}, "aligned");
  check_refused(BFloat16{}, {{1, 9, 1, 1, 12, 0.25F, true}}, "head size 12");
  check_refused(BFloat16{}, {{1, 1, 1, 1, 32, 0.25F, true}}, "one token");
  check_refused(BFloat16{}, {small, {18, {{3, 12}}}, 9, 0}, "ring");

  compare(automatic, {small});
  check_mentions(automatic.gpu.attention_paths().back().why_not, "multiple of 128");
}

#ifdef ZEROPAR_GPUSIM

TEST_CASE("a backward pass that would exceed the workspace goes to cuDNN in parts") {
  const Machine machine(80, 32);
  Queue queue(AttentionKernels::cudnn);
  compare(queue, {});
  const auto calls_of = [&](Index batch, Index sequence) {
    const gpusim::ScopedCudnn counted({});
    compare(queue, {{batch, sequence, 2, 1, 32, 0.25F, true}});
    return counted.calls() / 2;
  };
  CHECK(calls_of(6, 128) == 1 + 1);
  CHECK(calls_of(9, 128) == 1 + 3);
  check_mentions(error_of([&] { calls_of(1, 512); }), "1 MiB of workspace");

  const Case by_heads{{2, 256, 6, 3, 32, 0.25F, true}};
  compare(queue, by_heads);
  const gpusim::ScopedCudnn counted({});
  compare(queue, by_heads);
  CHECK(counted.calls() / 2 == 1 + (2 * 3));
  CHECK(counted.plans_built() == 0);
}

TEST_CASE("calls that take some of the heads are compared too") {
  const Machine machine(80, 32);
  const gpusim::ScopedCudnn library({.defect = gpusim::CudnnDefect::some_heads});
  Queue queue(AttentionKernels::automatic);
  compare(queue, {{1, 256, 6, 3, 32, 0.25F, true}});
  const std::vector<AttentionPath>& paths = queue.gpu.attention_paths();
  CHECK(paths.at(0).on_cudnn);
  CHECK(paths.at(1).disagreement);
}

TEST_CASE("the GPU and the version decide which passes cuDNN serves") {
  const auto passes_on_cudnn = [](int capability, int version, bool packed, const char* cause) {
    const Machine machine(capability, 512);
    const gpusim::ScopedCudnn library({.version = version});
    Queue queue(AttentionKernels::automatic);
    Case c{{1, packed ? 512 : 128, 1, 1, 32, 0.25F, true}};
    if (packed) c.packed = {512, {{50, 100, 200, 300, 400}}};
    compare(queue, c);
    const std::vector<AttentionPath>& paths = queue.gpu.attention_paths();
    check_mentions(paths.at(1).why_not, cause);
    return int{paths[0].on_cudnn} + int{paths[1].on_cudnn};
  };
  CHECK(passes_on_cudnn(80, 0, false, "cannot be loaded") == 0);
  CHECK(passes_on_cudnn(80, 91001, false, "9.10.2 or newer") == 0);
  CHECK(passes_on_cudnn(100, 91700, false, "9.18.1 or newer") == 1);
  CHECK(passes_on_cudnn(120, 91900, false, "no deterministic backward") == 1);
  CHECK(passes_on_cudnn(80, 91900, true, "sm_90") == 0);
  CHECK(passes_on_cudnn(90, 91900, true, "9.25 needs far less") == 1);
  CHECK(passes_on_cudnn(90, 92500, true, "") == 2);
}

TEST_CASE("each planted defect is caught before cuDNN's results are used") {
  using gpusim::CudnnDefect;
  const std::pair<CudnnDefect, const char*> defects[] = {
      {CudnnDefect::out, "the output differs"},
      {CudnnDefect::log_sum_exp, "the log-sum-exp differs"},
      {CudnnDefect::dq, "gradient of q differs"},
      {CudnnDefect::dk, "gradient of k differs"},
      {CudnnDefect::dv, "gradient of v differs"},
      {CudnnDefect::one_element, "largest element"},
      {CudnnDefect::unwritten, "gradient of k is not finite"},
      {CudnnDefect::unrepeatable, "from one run to the next"},
      {CudnnDefect::refusal, "building a cuDNN plan failed"},
      {CudnnDefect::failure, "running a cuDNN plan failed"}};
  for (const auto& [defect, cause] : defects) {
    const gpusim::ScopedCudnn library({.defect = defect});
    Queue queue(AttentionKernels::automatic);
    compare(queue, {{1, 128, 1, 1, 32, 0.25F, true}});
    REQUIRE(queue.gpu.attention_paths().size() == 2);
    for (const AttentionPath& path : queue.gpu.attention_paths()) {
      CHECK(!path.on_cudnn);
      CHECK(path.disagreement == (defect < CudnnDefect::refusal));
      check_mentions(path.why_not, cause);
    }
  }
}

TEST_CASE("a capture cannot be the first to meet a problem") {
  Queue queue(AttentionKernels::automatic);
  Arrays<BFloat16, BFloat16> device(&queue, Alignment::aligned);
  BFloat16* array = device.output(Index{128} * 32);
  const kernels::AttentionForward<BFloat16> forward{
      array, device.floats(128), array, array, array, {1, 128, 1, 1, 32, 0.25F, true}};
  std::string error;
  run_on(queue, [&] { error = error_of([&] { compute(queue, forward); }); }, true);
  check_mentions(error, "warm-up");
}

#endif

TEST_SUITE_END();

}  // namespace zeropar::kernel_test::cudnn_test
