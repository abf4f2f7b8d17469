// The back end's interface to cuDNN, implemented with cudnn-frontend.

// cuDNN is opened at its first use, so a program starts without it and without a driver.
#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#define CUDNN_FRONTEND_SKIP_JSON_LIB
// The program may hold another version of the frontend, as LibTorch does. Under another name,
// their inline functions cannot be merged.
#define cudnn_frontend zeropar_cudnn_frontend
#include <cudnn_frontend.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "without_device.hpp"

// Where the build found the two libraries.
#ifndef ZEROPAR_CUDNN_PATH
#define ZEROPAR_CUDNN_PATH ""
#endif
#ifndef ZEROPAR_NVRTC_PATH
#define ZEROPAR_NVRTC_PATH ""
#endif

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace zeropar::detail::cudnn {
namespace {

namespace fe = cudnn_frontend;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

/// The frontend reports some failures by a status, and others by exceptions of its own.
template <class Work>
auto guarded(const Work& work) {
  try {
    return work();
  } catch (const Failure&) {
    throw;
  } catch (const std::exception& error) {
    throw Failure(concat("cuDNN failed: ", error.what()));
  }
}

/// cuDNN lists every engine that it tried, on many lines.
std::string one_line(std::string message) {
  constexpr std::size_t longest = 600;
  if (message.size() > longest) message.replace(longest, std::string::npos, "...");
  std::replace(message.begin(), message.end(), '\n', ' ');
  return message;
}

void check(fe::error_t status, const char* step) {
  if (status.is_bad())
    throw Failure(concat("cuDNN failed to ", step, ": ", one_line(status.get_message())));
}

void check(cudnnStatus_t status, const char* call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  throw Failure(concat(call, " failed: ", fe::detail::get_error_string(status), " ",
                       one_line(fe::detail::get_last_error_string_())));
}

/// Prefers a copy that the program already has, since two versions would mix their parts. Then it
/// tries the build's, and then the loader's search path.
void* open_library(const std::string& name, const char* path) {
  void* library = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr && *path != '\0') library = dlopen(path, RTLD_LAZY);
  return library != nullptr ? library : dlopen(name.c_str(), RTLD_LAZY);
}

/// libcudnn finds its own parts beside itself. It opens NVRTC by name alone, as NVRTC opens its
/// builtins, which succeeds outside the search path only if they are loaded already.
void load() {
  static const std::string failure = [] {
    fe::cudnn_dlhandle = open_library(concat("libcudnn.so.", CUDNN_MAJOR), ZEROPAR_CUDNN_PATH);
    if (fe::cudnn_dlhandle == nullptr)
      return concat("cuDNN cannot be loaded (", dlerror(), "); add its folder to LD_LIBRARY_PATH");
    open_library(concat("libnvrtc.so.", CUDART_VERSION / 1000), ZEROPAR_NVRTC_PATH);
    const std::string builtins =
        concat("libnvrtc-builtins.so.", CUDART_VERSION / 1000, '.', CUDART_VERSION % 1000 / 10);
    open_library(builtins,
                 std::filesystem::path(ZEROPAR_NVRTC_PATH).replace_filename(builtins).c_str());
    return std::string();
  }();
  if (!failure.empty()) throw Failure(failure);
}

/// The names of a graph's tensors.
enum class Id : std::uint8_t {
  q = 1,
  k,
  v,
  out,
  log_sum_exp,
  dout,
  dq,
  dk,
  dv,
  scale,
  query_lengths,
  key_lengths,
  query_offsets,
  key_offsets,
  log_sum_exp_offsets,
};

/// Adds the operation of a problem to a graph. cuDNN's dimensions are always in the order
/// [batch, heads, sequence, head_size], and the strides give the layout.
class Description {
 public:
  Description(fe::graph::Graph& graph, const Problem& problem) : graph_(graph), p_(problem) {
    graph
        .set_io_data_type(p_.dtype == DType::bf16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    if (!p_.packed()) return;
    query_offsets_ = column(Id::query_offsets, p_.batch + 1, fe::DataType_t::INT64);
    key_offsets_ = column(Id::key_offsets, p_.batch + 1, fe::DataType_t::INT64);
    log_sum_exp_offsets_ = column(Id::log_sum_exp_offsets, p_.batch + 1, fe::DataType_t::INT64);
  }

  void add_forward() {
    auto attributes = masked<fe::graph::SDPA_attributes>();
    attributes.set_generate_stats(true);
    const auto [out, statistics] = graph_.sdpa(queries(input(), Id::q), keys(input(), Id::k),
                                               keys(input(), Id::v), attributes);
    queries(out, Id::out)->set_output(true);
    log_sum_exp(statistics)->set_output(true);
  }

  /// With `stores_scores`, dq is a product of its own over the stored gradients of the scores.
  /// Otherwise the blocks add their shares of it, and the engine decides in what order.
  void add_backward(bool stores_scores) {
    auto attributes = masked<fe::graph::SDPA_backward_attributes>();
    attributes.set_deterministic_algorithm(stores_scores);
    if (p_.packed()) {
      attributes.set_max_total_seq_len_q(p_.packed_tokens)
          .set_max_total_seq_len_kv(p_.packed_tokens);
    }
    const auto [dq, dk, dv] = graph_.sdpa_backward(
        queries(input(), Id::q), keys(input(), Id::k), keys(input(), Id::v),
        queries(input(), Id::out), queries(input(), Id::dout), log_sum_exp(input()), attributes);
    queries(dq, Id::dq)->set_output(true);
    keys(dk, Id::dk)->set_output(true);
    keys(dv, Id::dv)->set_output(true);
  }

 private:
  Tensor input() { return graph_.tensor(fe::graph::Tensor_attributes()); }

  static Tensor shaped(Tensor tensor, Id id, const std::vector<std::int64_t>& sizes,
                       const std::vector<std::int64_t>& strides, const Tensor& offsets = nullptr) {
    tensor->set_uid(static_cast<std::int64_t>(id)).set_dim(sizes).set_stride(strides);
    if (offsets) tensor->set_ragged_offset(offsets);
    return tensor;
  }

  Tensor column(Id id, Index count, fe::DataType_t type) {
    Tensor tensor = shaped(input(), id, {count, 1, 1, 1}, {1, 1, 1, 1});
    tensor->set_data_type(type);
    return tensor;
  }

  Tensor by_token(const Tensor& tensor, Id id, Index heads, Index stride,
                  const Tensor& offsets) const {
    return shaped(tensor, id, {p_.batch, heads, p_.sequence, p_.head_size},
                  {p_.sequence * stride, p_.head_size, stride, 1}, offsets);
  }
  Tensor queries(const Tensor& tensor, Id id) const {
    return by_token(tensor, id, p_.heads, p_.query_stride, query_offsets_);
  }
  Tensor keys(const Tensor& tensor, Id id) const {
    return by_token(tensor, id, p_.kv_heads, p_.key_stride, key_offsets_);
  }

  Tensor log_sum_exp(const Tensor& tensor) const {
    tensor->set_data_type(fe::DataType_t::FLOAT);
    const Index head_stride = p_.packed() ? 1 : p_.sequence;
    const Index token_stride = p_.packed() ? p_.heads : 1;
    return shaped(tensor, Id::log_sum_exp, {p_.batch, p_.heads, p_.sequence, 1},
                  {p_.heads * p_.sequence, head_stride, token_stride, 1}, log_sum_exp_offsets_);
  }

  template <class Attributes>
  Attributes masked() {
    const Tensor scale = column(Id::scale, 1, fe::DataType_t::FLOAT);
    scale->set_is_pass_by_value(true);
    Attributes attributes;
    attributes.set_attn_scale(scale);
    if (p_.causal) {
      attributes.set_diagonal_alignment(fe::DiagonalAlignment_t::TOP_LEFT)
          .set_diagonal_band_right_bound(0);
    }
    if (p_.packed()) {
      attributes.set_padding_mask(true)
          .set_seq_len_q(column(Id::query_lengths, p_.batch, fe::DataType_t::INT32))
          .set_seq_len_kv(column(Id::key_lengths, p_.batch, fe::DataType_t::INT32));
    }
    return attributes;
  }

  fe::graph::Graph& graph_;
  const Problem& p_;
  Tensor query_offsets_, key_offsets_, log_sum_exp_offsets_;
};

/// The GPU that plans are built for: a handle's, or else a described one.
struct Target {
  int capability;
  cudnnHandle_t handle = nullptr;
  std::shared_ptr<const fe::DeviceProperties> properties{};
};

class FrontendPlan final : public Plan {
 public:
  FrontendPlan(const Target& target, const Problem& problem) : handle_(target.handle) {
    // On sm_90 the stored gradients of the scores take a whole square for every slot. Since 9.25
    // its engine can add the shares of dq in a fixed order instead. The frontend selects that only
    // by an environment variable, so the same engine and knobs are named here.
    const bool ordered = problem.pass == Pass::backward && problem.packed() &&
                         target.capability == 90 && fe::detail::get_backend_version() >= 92500;
    graph_.set_sm_version(target.capability);
    graph_.set_cuda_graph_retention(fe::CudaGraphRetention_t::NONE);  // the session keeps plans
    if (target.properties) graph_.set_device_properties(target.properties);
    Description description(graph_, problem);
    problem.pass == Pass::forward ? description.add_forward() : description.add_backward(!ordered);

    check(graph_.validate(), "accept the problem");
    check(graph_.build_operation_graph(handle_), "build the graph");
    using Knob = fe::KnobType_t;
    check(ordered ? graph_.create_execution_plan(6, {{Knob::STAGES, 4},
                                                     {Knob::KERNEL_CFG, 2},
                                                     {Knob::TILE_M, 2},
                                                     {Knob::TILE_N, 1},
                                                     {Knob::TILE_CGA_M, 0},
                                                     {Knob::STREAM_K, 0}})
                  : graph_.create_execution_plans({fe::HeurMode_t::A}),
          "find an engine");
    graph_.deselect_numeric_notes({fe::NumericalNote_t::NONDETERMINISTIC});
    check(graph_.check_support(), "find a deterministic engine");
    check(graph_.build_plans(fe::BuildPlanPolicy_t::HEURISTICS_CHOICE), "compile a plan");
    check(graph_.get_workspace_size(workspace_bytes_), "size the workspace");

    // A tensor that `run` forgets would otherwise show only on a GPU.
    bind({});
    for (const std::int64_t id : graph_.get_variant_pack_uids_sorted()) {
      if (!addresses_.contains(id)) throw Failure(concat("cuDNN wants an unknown tensor ", id));
    }
  }

  Index workspace_bytes() const override { return workspace_bytes_; }

  void run(const Arguments& arguments) override {
    bind(arguments);
    guarded([&] { check(graph_.execute(handle_, addresses_, arguments.workspace), "run a plan"); });
  }

 private:
  /// The frontend takes from the map only the tensors that the graph has.
  void bind(const Arguments& a) {
    scale_ = a.scale;
    const std::pair<Id, const void*> all[] = {
        {Id::q, a.q},
        {Id::k, a.k},
        {Id::v, a.v},
        {Id::out, a.out},
        {Id::log_sum_exp, a.log_sum_exp},
        {Id::dout, a.dout},
        {Id::dq, a.dq},
        {Id::dk, a.dk},
        {Id::dv, a.dv},
        {Id::scale, &scale_},
        {Id::query_lengths, a.slots.lengths},
        {Id::key_lengths, a.slots.lengths},
        {Id::query_offsets, a.slots.query_offsets},
        {Id::key_offsets, a.slots.key_offsets},
        {Id::log_sum_exp_offsets, a.slots.log_sum_exp_offsets}};
    for (const auto& [id, address] : all)
      addresses_[static_cast<std::int64_t>(id)] = const_cast<void*>(address);
  }

  cudnnHandle_t handle_;
  fe::graph::Graph graph_;
  std::int64_t workspace_bytes_ = 0;
  float scale_ = 0;  // cuDNN reads it during the call
  std::unordered_map<std::int64_t, void*> addresses_;
};

class FrontendHandle final : public Handle {
 public:
  explicit FrontendHandle(Target target) : target_(std::move(target)) {}
  FrontendHandle(const FrontendHandle&) = delete;
  FrontendHandle& operator=(const FrontendHandle&) = delete;
  ~FrontendHandle() override {
    if (target_.handle != nullptr) fe::detail::destroy_handle(target_.handle);
  }

  std::unique_ptr<Plan> plan(const Problem& problem) override {
    return guarded([&] { return std::make_unique<FrontendPlan>(target_, problem); });
  }

 private:
  Target target_;
};

class FrontendLibrary final : public Library {
 public:
  int version() override {
    load();
    return guarded([] { return static_cast<int>(fe::detail::get_backend_version()); });
  }

  std::unique_ptr<Handle> open(cudaStream_t stream, int capability) override {
    load();
    return guarded([&] {
      Target target{capability};
      check(fe::detail::create_handle(&target.handle), "cudnnCreate");
      auto handle = std::make_unique<FrontendHandle>(target);
      check(fe::detail::set_stream(target.handle, stream), "cudnnSetStream");
      return handle;
    });
  }
};

}  // namespace

Library* zeropar_cudnn_library() {
  static FrontendLibrary library;
  return &library;
}

std::unique_ptr<Handle> open_without_device(int capability, const std::string& properties) {
  load();
  return guarded([&] {
    auto device = std::make_shared<fe::DeviceProperties>();
    check(device->deserialize({properties.begin(), properties.end()}), "read a GPU's properties");
    return std::make_unique<FrontendHandle>(Target{capability, nullptr, std::move(device)});
  });
}

}  // namespace zeropar::detail::cudnn
